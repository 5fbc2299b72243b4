"""The kernels that tests share. One module, so one compile."""

import aiogpu
from aiogpu.testing import Latch

ONE_THREAD = {"grid": 1, "block": 1}

_SCALARS = """
extern "C" __global__ void nothing() {}

extern "C" __global__ void put(int* out, int value) { *out = value; }

extern "C" __global__ void copy_one(const int* in, int* out) { *out = *in; }

extern "C" __global__ void append(int* log, int value) { log[1 + atomicAdd(log, 1)] = value; }

// For one thread. No two of these commute, so any wrong order shows.
extern "C" __global__ void mix(const unsigned* in, unsigned* out, int n, unsigned salt) {
    for (int i = 0; i < n; ++i) out[i] = out[i] * 31u + in[i] + salt;
}
"""

_ARRAYS = r"""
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
"""

_WAITING = """
extern "C" __global__ void count_slowly(int* total, long long duration) {
    const long long start = aiogpu_latch::nanoseconds();
    while (aiogpu_latch::nanoseconds() - start < duration) __nanosleep(100000);
    atomicAdd(total, 1);
}

// Writes -1 instead if the latch was not released in time.
extern "C" __global__ void fill_late(aiogpu_latch* latch, int* x, int value, int n) {
    latch->wait();
    for (int i = 0; i < n; ++i) x[i] = latch->expired ? -1 : value;
}

// Writes 1 if the token stopped it, and 2 otherwise.
extern "C" __global__ void stoppable(aiogpu_latch* latch, aiogpu::cancel_token token, int* out) {
    const long long start = latch->enter();
    while (!token.cancelled() && latch->held(start)) {}
    *out = token.cancelled() ? 1 : 2;
}

// Writes the round in which each thread was stopped, or -1.
extern "C" __global__ void stoppable_rounds(aiogpu::cancel_token token, aiogpu_latch* latch,
                                            int* out) {
    const long long start = latch->enter();
    int round = 1;
    for (; !token.block_cancelled(); ++round) {
        if (__syncthreads_or(threadIdx.x == 0 && !latch->held(start))) {
            round = -1;
            break;
        }
    }
    out[blockIdx.x * blockDim.x + threadIdx.x] = round;
}

extern "C" __global__ void crash(aiogpu_latch* latch, int how, long long address) {
    latch->wait();
    assert(how != 1);
    if (how == 2) *(volatile int*)address = 1;
}
"""

MODULE = aiogpu.Module(Latch.SOURCE + _SCALARS + _ARRAYS + _WAITING)

nothing = MODULE["nothing"]
put = MODULE["put"]
copy_one = MODULE["copy_one"]
append = MODULE["append"]
mix = MODULE["mix"]
saxpy = MODULE["saxpy"]
affine = MODULE["affine"]
add = MODULE["add"]
gather = MODULE["gather"]
add_serially = MODULE["add_serially"]
count = MODULE["count"]
address_of = MODULE["address_of"]
shape = MODULE["shape"]
count_slowly = MODULE["count_slowly"]
fill_late = MODULE["fill_late"]
stoppable = MODULE["stoppable"]
stoppable_rounds = MODULE["stoppable_rounds"]
crash = MODULE["crash"]

_lasting = []


def lasting(module):
    """Keep a module from the collector: unloading it would wait for some later test's latch."""
    _lasting.append(module)
    return module


def cold_module(source=_SCALARS):
    """A module that no device has loaded."""
    return lasting(aiogpu.Module(source))
