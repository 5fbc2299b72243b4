"""Launches are ordered on memory that is no argument: globals, and arrays behind pointers."""

import numpy as np
import pytest
from support.arrays import listed
from support.holding import keep_queued, stays_queued
from support.kernels import MODULE, ONE_THREAD, address_of, cold_module, lasting

import aiogpu
from aiogpu import Arg, ArgumentError
from aiogpu._program.compiling import nvrtc

pytestmark = pytest.mark.anyio

GLOBALS = """
__device__ int scale;
__constant__ int gain = 3;
extern "C" __global__ void find(const int* x) { scale = x[0]; }
extern "C" __global__ void apply(int* y) { *y = scale; }
extern "C" __global__ void amplify(int* y) { *y = gain; }
"""
SIGNATURES = {"find": "const int* x", "apply": "int* y", "amplify": "int* y"}
TABLES = aiogpu.Module("""
struct Span { int* data; int length; };
struct Job { Span span; double weight; };
__global__ void by_table(int* const* table) { *table[0] = 42; }
__global__ void by_struct(Span span) { *span.data = 42; }
__global__ void by_nested(const Job* jobs) { *jobs->span.data = 42; }
""")


def cubin_of(gpu, text):
    module, arch = aiogpu.Module(text), "sm_{}{}".format(*gpu.properties.compute_capability)
    return nvrtc.compile_images(module._source, list(module), arch)[1].data


@pytest.mark.parametrize("kind", ["source", "batch", "ptx", "cubin", "cupy"])
async def test_kernels_that_share_a_global_run_in_order_and_others_go_by(gpu, latch, kind):
    if kind in ("source", "batch"):
        module = cold_module(GLOBALS)
    elif gpu.device == "cpu":
        pytest.skip("needs a GPU")
    elif kind == "cupy":
        module = pytest.importorskip("cupy").RawModule(code=GLOBALS)
    elif kind == "ptx":
        module = lasting(aiogpu.Module(aiogpu.Module(GLOBALS).ptx()))
    else:
        module = lasting(aiogpu.Module(cubin_of(gpu, GLOBALS), signatures=SIGNATURES))
    get = module.get_function if kind == "cupy" else module.__getitem__
    find, apply, amplify = (aiogpu.as_kernel(get(name)) for name in SIGNATURES)
    x, y, z = [await gpu.upload(np.full(2, value, "i4")) for value in (42, 0, 0)]
    await gpu.load(MODULE)
    await gpu.launch_batch([each.bind((z,), **ONE_THREAD) for each in (find, apply, amplify)])
    await keep_queued(latch, x)
    launches = [find.bind((x,), **ONE_THREAD), apply.bind((y,), **ONE_THREAD)]
    if kind == "batch":
        futures = [gpu.launch_batch(launches, ordered=False)]
    else:
        futures = [gpu.launch(each.kernel, each.args, **ONE_THREAD) for each in launches]
        assert await stays_queued(gpu, *futures)
    if kind != "cubin":  # which shows its globals, but not who uses them
        await gpu.launch(amplify, (z,), **ONE_THREAD)
    latch.release()
    assert await listed(gpu, y) == [42, 0]


@pytest.mark.slow
async def test_cold_launches_keep_their_order_on_a_global_but_not_each_others_errors(gpu):
    module, x, y = cold_module(GLOBALS), np.full(1, 42, "i4"), np.zeros(2, "i4")
    bad = gpu.launch(module["amplify"], (np.zeros(1),), **ONE_THREAD)
    slow = gpu.run(lambda: None)
    gpu.launch(module["find"], (x,), **ONE_THREAD, after=slow, priority="low")
    await gpu.launch(module["apply"], (y,), **ONE_THREAD, priority="high")
    assert y[0] == 42
    with pytest.raises(ArgumentError, match="float64"):
        await bad


@pytest.mark.parametrize("name", ["by_table", "by_struct", "by_nested"])
async def test_pointers_must_name_the_arrays_behind_them(gpu, name):
    y, table = await gpu.zeros(1, "i4"), np.zeros(1, "u8")
    await gpu.load(TABLES)
    await gpu.launch(address_of, (y, table), **ONE_THREAD)
    span = np.dtype("u8,i4", align=True)
    value = {
        "by_table": table,
        "by_struct": np.array([(table[0], 1)], span)[0],
        "by_nested": np.array([((table[0], 1), 0)], [("span", span), ("weight", "f8")]),
    }[name]
    for undeclared in (value, Arg(value, access="read")):
        with pytest.raises(ArgumentError, match=r"holds pointers.*writes="):
            gpu.launch(TABLES[name], (undeclared,), **ONE_THREAD)
    gpu.launch(TABLES[name], (Arg(value, writes=[y]),), **ONE_THREAD)
    assert await listed(gpu, y) == [42]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
async def test_a_cubin_is_refused_until_declared_and_its_grid_barrier_runs(gpu):
    text = """#include <cooperative_groups.h>
    extern "C" __global__ void step(int* x) { cooperative_groups::this_grid().sync(); *x = 1; }"""
    step, x = lasting(aiogpu.Module(cubin_of(gpu, text)))["step"], np.zeros(1, "i4")
    with pytest.raises(ArgumentError, match=r'as_kernel\(kernel, signature="float\* arg1"\)'):
        await gpu.launch(step, (x,), grid=2, block=32)
    await gpu.launch(aiogpu.as_kernel(step, signature="int* x"), (x,), grid=2, block=32)
    assert x[0] == 1
