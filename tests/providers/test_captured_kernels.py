"""Kernels that only their own library can launch: `launch` points to `capture`, which works."""

import asyncio

import numpy as np
import pytest

import aiogpu

cupy = pytest.importorskip("cupy")

N = 256


def elementwise():
    kernel = cupy.ElementwiseKernel("T x", "T y", "y = 2 * x", "doubled")
    return kernel, kernel


def cupyx_jit():
    from cupyx import jit

    @jit.rawkernel()
    def kernel(x, y):
        y[jit.threadIdx.x] = x[jit.threadIdx.x] * 2

    def doubled(x):
        kernel[1, N](x, y := cupy.empty_like(x))
        return y

    return kernel, doubled


def numba():
    from numba import cuda

    @cuda.jit
    def kernel(x, y):
        y[cuda.threadIdx.x] = x[cuda.threadIdx.x] * 2

    def doubled(x):
        stream, y = cuda.external_stream(cupy.cuda.get_current_stream().ptr), cupy.empty_like(x)
        views = [cuda.as_cuda_array(each, sync=False) for each in (x, y)]
        kernel[1, N, stream](*views)
        return y

    return kernel, doubled


@pytest.mark.gpu
@pytest.mark.asyncio
@pytest.mark.filterwarnings("ignore:cupyx.jit.* is experimental", "ignore:.*Grid size 1")
@pytest.mark.parametrize("make", [elementwise, cupyx_jit, numba])
async def test_launch_refuses_and_capture_works(make, request):
    if make is numba:
        request.getfixturevalue("numba_cuda")
    kernel, doubled = make()
    async with aiogpu.Runtime("cuda") as gpu:
        with pytest.raises(aiogpu.ArgumentError, match=r"Only \w+ can launch that.*gpu\.capture"):
            gpu.launch(kernel, (), size=N)
        captured = await gpu.capture(doubled, np.ones(N, "i4"))
        inputs = np.arange(32 * N, dtype="i4").reshape(32, N)
        np.testing.assert_array_equal(await asyncio.gather(*map(captured, inputs)), 2 * inputs)
