"""Kernels and helpers for the tests of scheduling, cancelling, failing and closing."""

import contextlib
import threading

import anyio
import numpy as np

import aiogpu
from aiogpu.testing import Latch

PATIENCE = 20

_WAITING = """
__device__ long long nanoseconds() {
#ifdef __CUDA_ARCH__
    long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
#else
    return clock64();
#endif
}

// Says that the kernel has begun. Then true, with a pause, until it is let go or time is up.
__device__ bool must_wait(volatile int* flags, long long start) {
    flags[1] = 1;
    __threadfence_system();
    __nanosleep(100000);
    return !flags[0] && nanoseconds() - start < flags[2] * 1000000LL;
}
"""

_PLAIN = """
extern "C" __global__ void nothing() {}

extern "C" __global__ void put(int* out, int value) { *out = value; }

extern "C" __global__ void copy_one(const int* in, int* out) { *out = *in; }

extern "C" __global__ void append(int* log, int value) { log[1 + atomicAdd(log, 1)] = value; }

// For one thread. No two of these commute, so any wrong order shows.
extern "C" __global__ void mix(const unsigned* in, unsigned* out, int n, unsigned salt) {
    for (int i = 0; i < n; ++i) out[i] = out[i] * 31u + in[i] + salt;
}
"""

MODULE = aiogpu.Module(
    _WAITING
    + _PLAIN
    + """
extern "C" __global__ void write_late(volatile int* flags, int* out, int n) {
    for (const long long start = nanoseconds(); must_wait(flags, start);) {}
    for (int i = 0; i < n; ++i) out[i] = 7;
}

// Writes 1 if the token stopped it, and 2 otherwise.
extern "C" __global__ void stoppable(volatile int* flags, aiogpu::cancel_token token, int* out) {
    const long long start = nanoseconds();
    while (!token.cancelled() && must_wait(flags, start)) {}
    *out = token.cancelled() ? 1 : 2;
}

// Writes the round in which each thread was stopped, or -1.
extern "C" __global__ void stoppable_rounds(aiogpu::cancel_token token, volatile int* flags,
                                            int* out) {
    const long long start = nanoseconds();
    int round = 1;
    for (; !token.block_cancelled(); ++round) {
        if (__syncthreads_or(threadIdx.x == 0 && !must_wait(flags, start))) {
            round = -1;
            break;
        }
    }
    out[blockIdx.x * blockDim.x + threadIdx.x] = round;
}

extern "C" __global__ void crash(volatile int* flags, int how, long long address) {
    for (const long long start = nanoseconds(); must_wait(flags, start);) {}
    assert(how != 1);
    if (how == 2) *(volatile int*)address = 1;
}"""
)

ONE = {"grid": 1, "block": 1}
nothing, put, copy_one = MODULE["nothing"], MODULE["put"], MODULE["copy_one"]
append, mix, write_late = MODULE["append"], MODULE["mix"], MODULE["write_late"]
stoppable, stoppable_rounds = MODULE["stoppable"], MODULE["stoppable_rounds"]
crash = MODULE["crash"]

# Unloading code waits for running kernels, so it must not happen during somebody's latch.
_kept = []


def cold_module(source=_PLAIN):
    _kept.append(aiogpu.Module(source))
    return _kept[-1]


@contextlib.asynccontextmanager
async def opened(device, **options):
    """A runtime with the kernels loaded, and a latch."""
    async with aiogpu.Runtime(device, **{"close_timeout": PATIENCE, **options}) as gpu:
        await gpu.load(MODULE)
        async with Latch(gpu) as latch:
            yield gpu, latch


async def until(condition):
    with anyio.fail_after(PATIENCE):
        while not condition():
            await anyio.sleep(0.001)


async def ints(gpu, *values):
    return await gpu.upload(np.array(values, np.int32))


async def read(gpu, array):
    return (await gpu.download(array)).tolist()


async def new_log(gpu, capacity):
    return await gpu.upload(np.zeros(capacity + 1, np.int32))


async def read_log(gpu, log):
    count, *entries = await read(gpu, log)
    return entries[:count]


def note(gpu, log, value, **options):
    """Append to the log without being ordered by it."""
    return gpu.launch(append, (aiogpu.Arg(log, access="none"), value), **ONE, **options)


async def hold(latch, **uses):
    """At low priority, so that normal work waits for it on the host and not on its stream."""
    future = latch.hold(priority="low", **uses)
    await latch.entered()
    return future


async def stays_queued(gpu, *futures):
    """Whether they are still queued once later work has come and gone."""
    await gpu.launch(nothing, **ONE)
    return all(future.state == "queued" for future in futures)


class Gate:
    """The flags of a kernel that calls `must_wait`."""

    @classmethod
    async def make(cls, gpu, seconds=PATIENCE):
        gate = cls()
        gate._flags = flags = await gpu.empty_pinned(3, np.int32)
        flags[:] = 0, 0, int(seconds * 1000)
        gate.arg = aiogpu.Arg(aiogpu.Pointer(flags.ctypes.data, owner=flags), access="none")
        return gate

    async def entered(self):
        await until(lambda: self._flags[1])

    def open(self):
        self._flags[0] = 1


@contextlib.contextmanager
def slow_compiler(gpu):
    """Holds every compile until the block ends. Gives their sources, and an event to go on."""
    loader, compiles, go = gpu._engine.device.library.loader, [], threading.Event()
    real = loader.load

    def load(source, names):
        compiles.append(source)
        go.wait(PATIENCE)
        return real(source, names)

    loader.load = load
    try:
        yield compiles, go
    finally:
        del loader.load
        go.set()
