"""The CPU device's headers give what the real ones give, so each test runs on both devices."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from support.cpu_harness import KERNELS, load
from support.kernels import ONE_THREAD

import aiogpu
from aiogpu._devices import cpu

MODULE = aiogpu.Module.from_file(KERNELS / "library_headers.cu")
INCLUDE = Path(cpu.__file__).parent / "include"


@pytest.fixture
def anyio_backend():
    return "asyncio"


def every_pair(values, dtype):
    return np.array(list(itertools.product(values, repeat=2)), dtype).T.copy()


@pytest.mark.anyio
@pytest.mark.slow
async def test_constants(gpu):
    out, single = np.zeros(10), np.finfo("f4")
    await gpu.launch(MODULE["constants"], (out,), **ONE_THREAD)
    reals = [np.nan, np.inf, np.pi, single.max, single.tiny, 2.0**-52]
    np.testing.assert_array_equal(out, [*reals, -(2**31), 2**32 - 1, 2.0**63, 65535])


@pytest.mark.anyio
async def test_complex_numbers_are_ordered_by_real_part_first(gpu):
    x, y = every_pair([1, 1 + 2j, 1 - 2j, 2 - 9j, -3 + 9j, complex(np.nan, 0)], "c8")
    compared, out = np.zeros((len(x), 5), bool), np.zeros((len(x), 2), "c8")
    await gpu.launch(MODULE["order_complex"], (x, y, compared, out), grid=1, block=len(x))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(compared.T, [x < y, x <= y, x > y, x >= y, x > 1])
    np.testing.assert_array_equal(out.T, [np.fmin(x, y), np.fmax(x, y)])


@pytest.mark.anyio
async def test_cupys_complex_functions(gpu):
    x, out = np.array([1.5 - 2.25j]), np.zeros(4, "c16")
    await gpu.launch(MODULE["complex_functions"], (x, out), **ONE_THREAD)
    np.testing.assert_allclose(out, [f(x[0]) for f in (np.log1p, np.log2, np.expm1, np.rint)])


@pytest.mark.anyio
async def test_cupys_float16(gpu):
    x, y = every_pair([0.0, 0.1, -0.1, 3, -7.5, 65504, np.nan], "f2")
    out = np.zeros((len(x), 6), "f4")
    await gpu.launch(MODULE["halves"], (x.view("u2"), y.view("u2"), out), grid=1, block=len(x))
    with np.errstate(all="ignore"):
        expected = [x + y, x * y, np.fmax(x, y), np.copysign(x, y), np.nextafter(x, y)]
    np.testing.assert_array_equal(
        out.T, [*expected, np.signbit(x) + 2 * (x == 0) + 8 * np.isnan(x)]
    )


@pytest.mark.anyio
async def test_cupys_strided_array(gpu):
    x, out = np.arange(6, dtype="i4").reshape(2, 3), np.zeros((3, 3, 2), "i4")
    await gpu.launch(MODULE["transposes"], (x, out), grid=2, block=2)
    np.testing.assert_array_equal(out, [x.T] * 3)


@pytest.mark.anyio
async def test_a_tile_reduces_a_struct_and_scans(gpu):
    x, out = np.random.default_rng(0).random((8, 8)), np.zeros((8, 8, 3), "i4")
    await gpu.launch(MODULE["tiles"], (x, out), grid=1, block=64)
    lanes = np.arange(64).reshape(8, 8)
    assert (lanes[:, 0] + x.argmin(1) == out[..., 0].T).all()
    np.testing.assert_array_equal(out[..., 1], lanes.cumsum(1))
    np.testing.assert_array_equal(out[..., 2], lanes.cumsum(1) - lanes)


@pytest.mark.parametrize("standard", ["c++14", "c++17", "c++20"])
@pytest.mark.slow
def test_a_compile_error_comes_with_no_noise_from_the_headers(standard):
    headers = [path.relative_to(INCLUDE) for path in INCLUDE.rglob("*") if path.is_file()]
    text = "".join(f"#include <{each}>\n" for each in headers if "aiogpu" not in str(each))
    with pytest.raises(aiogpu.CompileError, match="typo") as caught:
        load(text + "__global__ void k() { typo; }", "k", options=(f"--std={standard}",))
    assert "warning" not in caught.value.log
    assert str(INCLUDE) not in caught.value.log
