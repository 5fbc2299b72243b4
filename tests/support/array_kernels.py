"""Kernels for the tests of data, arguments and other libraries. One module, so one compile."""

import numpy as np

import aiogpu

MODULE = aiogpu.Module(r"""
#define FOR_MY_INDEX(i, n) \
    const long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x; if (i < (n))

extern "C" __global__ void saxpy(float a, const float* x, float* y, int n) {
    FOR_MY_INDEX(i, n) y[i] += a * x[i];
}

extern "C" __global__ void affine(int* x, int times, int plus, int n) {
    FOR_MY_INDEX(i, n) x[i] = x[i] * times + plus;
}

extern "C" __global__ void add(const int* x, const int* y, int* sum, int n) {
    FOR_MY_INDEX(i, n) sum[i] = x[i] + y[i];
}

extern "C" __global__ void gather(const int* x, int step, int* out, int n) {
    FOR_MY_INDEX(i, n) out[i] = x[i * step];
}

// One thread, in index order, so the result is defined even if the arrays overlap.
extern "C" __global__ void add_serially(const int* x, int* y, int n) {
    for (int i = 0; i < n; ++i) y[i] += x[i];
}

extern "C" __global__ void count(int* total) { atomicAdd(total, 1); }

extern "C" __global__ void address_of(const void* pointer, unsigned long long* out) {
    *out = (unsigned long long)pointer;
}

extern "C" __global__ void shape(int* out) {
    if (threadIdx.x + threadIdx.y + threadIdx.z + blockIdx.x + blockIdx.y + blockIdx.z) return;
    out[0] = gridDim.x, out[1] = gridDim.y, out[2] = gridDim.z;
    out[3] = blockDim.x, out[4] = blockDim.y, out[5] = blockDim.z;
}

__device__ long long nanoseconds() {
#ifdef __CUDA_ARCH__
    long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
#else
    return clock64();
#endif
}

// Says in flags[1] that it has begun, waits up to 10 s for flags[0], and then fills x.
extern "C" __global__ void gated_fill(volatile int* flags, int* x, int value, int n) {
    flags[1] = 1;
    __threadfence_system();
    const long long start = nanoseconds();
    while (!flags[0] && nanoseconds() - start < 10000000000LL) __nanosleep(100000);
    for (int i = 0; i < n; ++i) x[i] = flags[0] ? value : -1;
}

extern "C" __global__ void count_slowly(int* total, long long duration) {
    const long long start = nanoseconds();
    while (nanoseconds() - start < duration) __nanosleep(100000);
    atomicAdd(total, 1);
}
""")

saxpy = MODULE["saxpy"]
affine = MODULE["affine"]
add = MODULE["add"]
gather = MODULE["gather"]
add_serially = MODULE["add_serially"]
count = MODULE["count"]
address_of = MODULE["address_of"]
shape = MODULE["shape"]
gated_fill = MODULE["gated_fill"]
count_slowly = MODULE["count_slowly"]

ONE_THREAD = {"grid": 1, "block": 1}


_modules = []


def lasting(module):
    """Keep a module from the collector: unloading it would wait for some later test's latch."""
    _modules.append(module)
    return module


def ints(n):
    return np.arange(n, dtype="i4")


def library_of(gpu):
    """What a function given to `run` computes with."""
    if gpu.device == "cpu":
        return np
    import cupy

    return cupy


async def keep_queued(latch, array):
    """Keep work on `array` on the host. Behind a single hold it would be put on the stream."""
    holds = [latch.hold(writes=[array[:1]]), latch.hold(writes=[array[1:]])]
    await latch.entered()
    return holds


async def listed(gpu, array):
    return (await gpu.download(array)).tolist()
