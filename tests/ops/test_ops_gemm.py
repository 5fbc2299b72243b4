import itertools

import numpy as np
import pytest

import aiogpu
from aiogpu import ops

pytestmark = pytest.mark.anyio

one_loop = pytest.mark.parametrize("anyio_backend", ["asyncio"])
TOLERANCE = {"float32": 1e-4, "float64": 1e-12}


def matrices(*shapes, dtype="float32"):
    random = np.random.default_rng(0)
    return [random.normal(size=shape).astype(dtype) for shape in shapes]


def assert_close(found, expected):
    assert found.shape == expected.shape
    tolerance = TOLERANCE[found.dtype.name]
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


@one_loop
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(
    "sizes", [(33, 17, 5), (1, 7, 3), (3, 1, 7), (7, 3, 1), (3, 0, 2), (0, 2, 3)]
)
async def test_products_match_the_reference(gpu, sizes, dtype):
    rows, inner, columns = sizes
    a, b, c = matrices((rows, inner), (inner, columns), (rows, columns), dtype=dtype)
    product = a.astype("f8") @ b.astype("f8")
    for flip_a, flip_b in itertools.product([False, True], repeat=2):
        left = await gpu.upload(a.T.copy() if flip_a else a)
        right = await gpu.upload(b.T.copy() if flip_b else b)
        flips, out = {"transpose_a": flip_a, "transpose_b": flip_b}, await gpu.upload(c)
        assert await ops.gemm(gpu, left, right, out, alpha=0.5, beta=-2, **flips) is out
        assert_close(await gpu.download(out), 0.5 * product - 2 * c)
        fresh = await ops.gemm(gpu, left, right, **flips)
        assert (type(fresh), fresh.dtype) == (type(left), dtype)
        assert_close(await gpu.download(fresh), product)


@one_loop
async def test_views_with_gaps_offsets_and_transposes(gpu):
    host = matrices((9, 9), (9, 9), (9, 9))
    views = [lambda x: x[1:5, 2:6], lambda x: x.ravel()[1:17].reshape(4, 4).T]
    for chosen in itertools.product(views, repeat=3):
        wholes, expected = [await gpu.upload(each) for each in host], host[2].copy()
        await ops.gemm(gpu, *(view(x) for view, x in zip(chosen, wholes, strict=True)), beta=1)
        chosen[2](expected)[...] += chosen[0](host[0]) @ chosen[1](host[1])
        assert_close(await gpu.download(wholes[2]), expected)


@one_loop
@pytest.mark.parametrize("alpha", [0, 2])
async def test_beta_zero_ignores_what_out_held(gpu, alpha):
    a, out = (
        await gpu.upload(np.eye(3, dtype="f4")),
        await gpu.upload(np.full((3, 3), np.nan, "f4")),
    )
    await ops.gemm(gpu, a, a, out, alpha=alpha)
    assert_close(await gpu.download(out), alpha * np.eye(3))


async def test_products_keep_their_order_without_awaits(gpu):
    (host,) = matrices((5, 5), dtype="float64")
    x, y, z = await gpu.upload(host), await gpu.empty((5, 5), "f8"), await gpu.empty((5, 5), "f8")
    ops.gemm(gpu, x, x, y)
    ops.gemm(gpu, y, x, z)
    async with gpu.stream() as stream:
        ops.gemm(stream, z, y, x, alpha=0.01)
    assert_close(await gpu.download(x), 0.01 * np.linalg.matrix_power(host, 5))


@one_loop
async def test_bad_arguments_are_named(gpu):
    a, b = await gpu.zeros((2, 3)), await gpu.zeros((3, 3))
    for change, words in [
        ({"gpu": a}, "Pass a Runtime"),
        ({"a": np.zeros((2, 3), "f4")}, "a is a host array"),
        ({"a": await gpu.zeros(3)}, "two axes"),
        ({"a": await gpu.empty((0, 2**31))}, "in slices"),
        ({"b": await gpu.zeros((3, 3), "f8")}, "b is float64, but a is float32"),
        ({"a": await gpu.zeros((2, 3), "i4")}, "a is int32"),
        ({"transpose_a": True}, "a is 3 by 2 and b is 3 by 3"),
        ({"out": await gpu.zeros((3, 2))}, r"product's, \(2, 3\)"),
        ({"out": a}, "overlaps a"),
        ({"beta": 1}, "no out"),
        ({"alpha": 1j}, "alpha is 1j"),
    ]:
        with pytest.raises(aiogpu.ArgumentError, match=words):
            ops.gemm(**{"gpu": gpu, "a": a, "b": b, **change})


@one_loop
@pytest.mark.gpu
async def test_pytorch_tensors():
    torch = pytest.importorskip("torch")
    host = matrices((7, 5), (3, 5), (7, 3))
    a, b, out = (torch.from_numpy(each).cuda() for each in host)
    async with aiogpu.Runtime("cuda") as gpu:
        fresh = await ops.gemm(gpu, torch.nn.Parameter(a), b, transpose_b=True)
        assert await ops.gemm(gpu, a, b.T, out, beta=1) is out
    assert_close(fresh.cpu().numpy(), host[0] @ host[1].T)
    assert_close(out.cpu().numpy(), host[0] @ host[1].T + host[2])
