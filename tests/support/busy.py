"""Keeps a device behind the host. An idle GPU finishes each call before the next begins, which
hides every mistake about streams."""

import contextlib
import functools

import anyio
import numpy as np

import aiogpu

_SOURCE = """
__device__ long long nanoseconds() {
#ifdef __CUDA_ARCH__
    long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
#else
    return clock64();
#endif
}

__device__ void wait_for(long long duration) {
    const long long start = nanoseconds();
    while (nanoseconds() - start < duration) __nanosleep(20000);
}

extern "C" __global__ void linger(long long duration) { wait_for(duration); }

extern "C" __global__ void put_late(int* out, int value, long long duration) {
    wait_for(duration);
    *out = value;
}
"""
_MODULE = aiogpu.Module(_SOURCE)
_CLIENTS = 3


@functools.cache
def _raw_kernel(name):
    import cupy

    return cupy.RawKernel(_SOURCE, name)


def pause(milliseconds):
    """Hold up what comes later on the current CuPy stream."""
    _raw_kernel("linger")((1,), (1,), (np.int64(milliseconds * 1e6),))


def put_late(out, value, milliseconds):
    """Write one int after a while, on the current CuPy stream."""
    _raw_kernel("put_late")((1,), (1,), (out, np.int32(value), np.int64(milliseconds * 1e6)))


@contextlib.asynccontextmanager
async def kept_busy(gpu):
    """Has other tasks launch kernels for as long as the block runs. None of those may fail."""
    await gpu.load(_MODULE)
    blocks = 1 if gpu.device == "cpu" else 2 * gpu.properties.multiprocessors
    running, errors = True, []

    async def client():
        try:
            while running:
                await gpu.launch(_MODULE["linger"], (500_000,), grid=blocks, block=min(blocks, 256))
        except aiogpu.AiogpuError as error:  # raised here, it would cancel pytest's own task
            errors.append(error)

    async with anyio.create_task_group() as tasks:
        for _ in range(_CLIENTS):
            tasks.start_soon(client)
        try:
            yield
        finally:
            running = False
    assert errors == []
