"""Kernels that `cuda.core` has loaded."""

import gc

import numpy as np
import pytest
from support.arrays import ints, listed
from support.kernels import ONE_THREAD, affine

import aiogpu
from aiogpu import ArgumentError

core = pytest.importorskip("cuda.core")

pytestmark = [pytest.mark.anyio, pytest.mark.gpu]
SOURCE = """
__device__ int calls;
template <class T> __global__ void add(const T* x, T* y, int n) {
    if (threadIdx.x < n) y[threadIdx.x] += x[threadIdx.x];
}
extern "C" __global__ void count(int* out, int step) { *out = calls += step; }
"""


@pytest.fixture
def device():
    return "cuda"


def compiled(kind="cubin"):
    gpu = core.Device()
    gpu.set_current()
    program = core.Program(SOURCE, "c++", core.ProgramOptions(arch=f"sm_{gpu.arch}"))
    return program.compile(kind, name_expressions=["add<int>"])


@pytest.mark.parametrize("kind", ["cubin", "ptx"])
async def test_a_mangled_name_gives_the_types_and_the_code_outlives_its_owner(gpu, kind):
    x, y, code = await gpu.upload(ints(8)), await gpu.zeros(8, "i4"), compiled(kind)
    for _ in range(3):
        gpu.launch(code.get_kernel("add<int>"), (x, y, 8), size=8)
        gpu.launch(affine, (y, 2, 0, 8), size=8)
    assert aiogpu.as_kernel(code.get_kernel("add<int>")).name == "add<int>"
    with pytest.raises(ArgumentError, match=r"add<int>\(const int\*, int\*, int\).* float64"):
        await gpu.launch(code.get_kernel("add<int>"), (np.zeros(8), np.zeros(8), 8), size=8)
    gpu.launch(code.get_kernel("add<int>"), (y, y, 8), size=8)
    del code
    gc.collect()
    assert await listed(gpu, y) == (28 * ints(8)).tolist()
    assert gpu.stats().kernels["add<int>"].launches == 4


async def test_a_plain_name_needs_a_declaration_and_shares_its_globals_with_cuda_core(gpu):
    code, out = compiled(), await gpu.zeros(1, "i4")
    kernel, stream = code.get_kernel("count"), core.Device().create_stream()
    core.launch(stream, core.LaunchConfig(grid=1, block=1), kernel, out.data.ptr, np.int32(100))
    stream.sync()
    with pytest.raises(ArgumentError, match="as_kernel"):
        await gpu.launch(kernel, (out, np.int32(10)), **ONE_THREAD)
    for step in (10, 10, 1):
        declared = aiogpu.as_kernel(code.get_kernel("count"), signature="int*, int")
        await gpu.launch(declared, (out, step), **ONE_THREAD)
    assert await listed(gpu, out) == [121]
    with pytest.raises(ArgumentError, match="get_kernel"):
        gpu.launch(code, **ONE_THREAD)
    async with aiogpu.Runtime("cpu") as cpu:
        with pytest.raises(aiogpu.CompileError, match="CPU device cannot run count"):
            await cpu.launch(kernel, (np.zeros(1, "i4"), np.int32(1)), **ONE_THREAD)
