"""The kernels that aiogpu and its peers both run."""

import functools

import aiogpu

SOURCE = r"""
__device__ long long nanoseconds() {
    long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

extern "C" __global__ void increment(float* x, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] += 1;
}

extern "C" __global__ void accumulate(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += x[i];
}

extern "C" __global__ void spin(long long duration) {
    const long long start = nanoseconds();
    while (nanoseconds() - start < duration) {}
}
"""

module = aiogpu.Module(SOURCE)
increment, accumulate, spin = module["increment"], module["accumulate"], module["spin"]


@functools.cache
def cupy_kernel(name):
    """The loaded function, which is a little cheaper to call than its `RawKernel`."""
    import cupy

    return cupy.RawModule(code=SOURCE).get_function(name).kernel
