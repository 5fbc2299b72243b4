"""Launching PTX, cubins, saved modules and CuPy's own kernels."""

import numpy as np
import pytest
from support.arrays import listed
from support.holding import keep_queued
from support.kernels import ONE_THREAD, lasting

import aiogpu
from aiogpu import ArgumentError, CompileError

pytestmark = [pytest.mark.anyio, pytest.mark.gpu]

PARAMETERS = "float a, const float* x, float* y, int n"
SOURCE = f"""
__device__ int calls;
extern "C" __global__ void saxpy({PARAMETERS}) {{
    if (threadIdx.x < n) y[threadIdx.x] += a * x[threadIdx.x];
    if (threadIdx.x == 0) atomicAdd(&calls, 1);
}}
template <class T> __global__ void store(T* x, T value) {{ *x = value; }}
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def device():
    return "cuda"


def compiled(gpu, kind):
    from aiogpu._program.compiling.nvrtc import compile_images

    arch = "sm_{}{}".format(*gpu.properties.compute_capability)
    ptx, cubin = compile_images(aiogpu.Module(SOURCE)._source, ["saxpy"], arch)
    return ptx.data.decode() if kind == "ptx" else cubin.data


async def doubled(gpu, kernel, a=2, n=4):
    y = np.zeros(4, "f4")
    await gpu.launch(kernel, (a, np.arange(4, dtype="f4"), y, n), size=4)
    return y.tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize("kind", ["ptx", "cubin"])
async def test_compiled_code_with_no_signature_is_refused_with_a_declaration(gpu, kind):
    kernel = lasting(aiogpu.Module(compiled(gpu, kind)))["saxpy"]
    for _ in range(2):  # cold, and then loaded
        with pytest.raises(ArgumentError, match=r'as_kernel.*float\* arg3, int arg4"'):
            await doubled(gpu, kernel, np.float32(2), np.int32(4))
    assert await doubled(gpu, aiogpu.as_kernel(kernel, signature=PARAMETERS))
    assert (await gpu.read_global(kernel.module, "calls", "i4")).tolist() == [1]


@pytest.mark.parametrize("kind", ["ptx", "cubin"])
async def test_a_declared_signature_gives_compiled_code_the_full_checks(gpu, kind):
    kernel = lasting(aiogpu.Module(compiled(gpu, kind), signatures={"saxpy": PARAMETERS}))["saxpy"]
    assert await doubled(gpu, kernel)
    with pytest.raises(ArgumentError, match="the kernel reads float32"):
        gpu.launch(kernel, {"a": 2, "x": np.ones(4), "y": None, "n": 0}, size=4)


async def test_bad_ptx_fails_with_the_log_and_the_runtime_goes_on(gpu):
    ptx = compiled(gpu, "ptx")
    with pytest.raises(CompileError, match="nonsense"):
        await gpu.launch(aiogpu.Module(ptx.replace("ret;", "nonsense;"))["saxpy"], size=1)
    assert await doubled(
        gpu, lasting(aiogpu.Module(ptx, signatures={"saxpy": PARAMETERS}))["saxpy"]
    )


async def test_a_modules_own_ptx_needs_no_declaration(gpu):
    kernel = lasting(aiogpu.Module(aiogpu.Module(SOURCE).ptx()))["saxpy"]
    assert await doubled(gpu, kernel)
    with pytest.raises(ArgumentError, match="the kernel reads float32"):
        gpu.launch(kernel, {"a": 2, "x": np.ones(4), "y": None, "n": 0}, size=4)


async def test_a_saved_module_launches_with_its_signatures(gpu, tmp_path):
    arch = "sm_{}{}".format(*gpu.properties.compute_capability)
    aiogpu.Module(SOURCE).save(tmp_path / "saxpy.aiogpu", arch=arch)
    assert await doubled(gpu, lasting(aiogpu.Module.load(tmp_path / "saxpy.aiogpu"))["saxpy"])


async def test_a_raw_kernel_is_checked_and_ordered_like_any_other(gpu, latch, cp):
    kernel = cp.RawKernel(SOURCE, "saxpy")
    assert await doubled(gpu, kernel)
    assert str((await gpu.inspect(kernel)).signature) == f"saxpy({PARAMETERS})"
    with pytest.raises(ArgumentError, match="the kernel reads float32"):
        gpu.launch(kernel, (2, np.ones(4), None, 0), size=4)
    x, y = await gpu.upload(np.ones(4, "f4")), await gpu.zeros(4)
    await keep_queued(latch, y)
    future = gpu.launch(kernel, {"a": 3, "x": x, "y": y, "n": 4}, size=4)
    assert future.state == "queued"
    latch.release()
    assert await listed(gpu, y) == [3] * 4


async def test_a_raw_modules_functions_launch_and_share_its_globals(gpu, cp):
    module = cp.RawModule(code=SOURCE, name_expressions=["store<short>"])
    x, before = np.zeros(1, "i2"), await gpu.read_global(module, "calls", "i4")
    assert await doubled(gpu, module.get_function("saxpy"))
    assert await gpu.read_global(module, "calls", "i4") == before + 1
    await gpu.launch(module.get_function("store<short>"), (x, -3), **ONE_THREAD)
    assert x[0] == -3
    with pytest.raises(ArgumentError, match="Another library owns"):
        await gpu.reload(module, SOURCE)
