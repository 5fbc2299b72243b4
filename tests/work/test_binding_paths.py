"""A tuple of plain values is bound by native code, and a dict by Python. The two must agree."""

import random

import numpy as np
import pytest
from support.arrays import ints

import aiogpu
from aiogpu import Arg, ArgumentError
from aiogpu._pump._native import Work

pytestmark = pytest.mark.anyio

TYPES = {
    "signed char": "i1",
    "double": "f8",
    "unsigned short": "u2",
    "bool": "?",
    "long long": "i8",
    "float": "f4",
    "unsigned char": "u1",
    "unsigned long long": "u8",
    "short": "i2",
    "unsigned": "u4",
    "int": "i4",
}
NAMES = [*(f"v{index}" for index in range(len(TYPES))), "x", "y", "out"]
PARAMETERS = ", ".join(f"{kind} v{index}" for index, kind in enumerate(TYPES))
STORES = " ".join(f"*({kind}*)(out + {i}) = v{i};" for i, kind in enumerate(TYPES))
report = aiogpu.Module(f"""
__global__ void report({PARAMETERS}, const int* x, int* y, long long* out) {{
    if (threadIdx.x + threadIdx.y + threadIdx.z + blockIdx.x + blockIdx.y + blockIdx.z) return;
    {STORES}
    out[11] = gridDim.x, out[12] = gridDim.y, out[13] = gridDim.z;
    out[14] = blockDim.x, out[15] = blockDim.y, out[16] = blockDim.z;
    if (x && y) y[0] += 100, y[1] += x[0] + x[1];
}}""")["report"]

EDGES = [
    sign * 2**bits + step
    for bits in (0, 7, 8, 15, 16, 24, 31, 32, 53, 63, 64)
    for sign in (1, -1)
    for step in (-1, 0, 1)
]
ODD = [*EDGES, 0.0, -0.0, 0.1, 1e-46, 3.4028235e38, 3.5e38, 1e308, np.inf, np.nan, True, None, "1"]
ODD += [np.int8(-1), np.uint64(2**63), np.float32(0.1), np.float64(1e39), np.True_, 1j, 10**400]
ODD_SHAPES = [0, -1, True, 2.0, np.int64(2), 2**64, (), [2, 2], (1, 0), (1, 1, 1, 1), None]


@pytest.fixture
def anyio_backend():
    return "asyncio"


def random_scalar(rng, dtype, odd):
    if odd:
        return rng.choice(ODD)
    if dtype == "?":
        value = rng.random() < 0.5
    elif dtype[0] == "f":
        value = rng.choice([rng.gauss(0, 10) ** 9, rng.randrange(-(2**63), 2**63)])
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        value = rng.choice([low, high, rng.randint(low, high), rng.randint(0, 127)])
    return np.dtype(dtype).type(value) if rng.random() < 0.3 else value


def random_array(rng, host, device, odd):
    start = rng.randrange(0, 40, 2)
    array = rng.choice([host, device, device])[start : start + rng.choice([2, 8, 16])]
    if not odd:
        array = rng.choice([array, array, array.reshape(2, -1)])
        access = rng.choice([None, "write", "atomic"])
        wrapped = Arg(array, access=access, strided=rng.random() < 0.5, reads=[device[::3]])
        return rng.choice([array, array, wrapped])
    frozen = host[start:]
    frozen.flags.writeable = False
    whole = rng.choice([host, device])
    views = [whole[::2], whole.view("f4"), whole.view("u4"), whole.reshape(8, 8).T]
    value = rng.choice([None, frozen, *views, 0])
    return rng.choice([value, value, Arg(value, strided=True), Arg(array, writes=[value])])


def random_geometry(rng, odd):
    def axes(most):
        return rng.choice(
            [rng.randint(1, most), tuple(rng.randint(1, 4) for _ in range(rng.randint(1, 3)))]
        )

    geometry = rng.choice(
        [
            {"size": axes(20)},
            {"size": axes(20), "block": axes(8)},
            {"grid": axes(3), "block": axes(64)},
        ]
    )
    if odd:
        name = rng.choice(["size", "grid", "block", "shared_mem"])
        too_large = {
            "block": [1025, (1, 1, 65)],
            "grid": [2**31, (1, 2**16)],
            "shared_mem": [2**20],
        }
        geometry[name] = rng.choice(ODD_SHAPES + too_large.get(name, [2**50]))
    return geometry


async def outcome(gpu, seed, device, by_name):
    """What one random launch does, and whether native code can bind it."""
    rng, host, out = random.Random(seed), ints(64), np.zeros(17, "i8")
    await gpu.upload(-host, out=device)
    odd = rng.randrange(24)  # at most one thing is odd, so that it decides the outcome
    values = [random_scalar(rng, dtype, odd == i) for i, dtype in enumerate(TYPES.values())]
    values += [random_array(rng, host, device, odd in at) for at in ((11, 12), (13, 14))]
    args = dict(zip(NAMES, [*values, out], strict=True)) if by_name else (*values, out)
    geometry = random_geometry(rng, odd in (15, 16, 17))
    native = Work("report").bind_all(gpu.device, (report.bind(args, **geometry),)) is not None
    try:
        await gpu.launch(report, args, **geometry)
    except ArgumentError as error:
        return native, str(error)
    arrays = out, host, await gpu.download(device)
    return native, [each.tolist() for each in arrays]


@pytest.mark.slow
async def test_both_binders_give_the_same_results_and_errors(gpu):
    await gpu.load(report)
    device, natives, errors = await gpu.empty(64, "i4"), 0, 0
    for seed in range(1000):
        native, by_position = await outcome(gpu, seed, device, by_name=False)
        assert (False, by_position) == await outcome(gpu, seed, device, by_name=True), seed
        natives += native
        errors += isinstance(by_position, str)
    assert natives > 150
    assert errors > 150
