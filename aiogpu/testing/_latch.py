"""A kernel that runs until a test lets it go, so that "still running" is a fact and not a race."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import anyio
import numpy as np

from aiogpu import Arg, LaunchFuture, Module, Pointer, Runtime, Stream

_SOURCE = """
struct aiogpu_latch {
    volatile long long entered, released, expired, deadline;

    __device__ static long long nanoseconds() {
#ifdef __CUDA_ARCH__
        long long now;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
        return now;
#else
        return clock64();
#endif
    }

    // Tells the host that the kernel has begun. Returns the time, for held().
    __device__ long long enter() {
        entered = 1;
        __threadfence_system();
        return nanoseconds();
    }

    // Pauses, then says whether to go on waiting.
    __device__ bool held(long long start) {
        if (released) return false;
        __nanosleep(200000);
        if (nanoseconds() - start < deadline) return true;
        if (!released) expired = 1;
        return false;
    }

    __device__ void wait() {
        for (const long long start = enter(); held(start);) {}
    }
};
"""
_MODULE = Module(_SOURCE + 'extern "C" __global__ void latch(aiogpu_latch* hold) { hold->wait(); }')

_HOLD = np.dtype([(field, np.int64) for field in ("entered", "released", "expired", "deadline")])
_MAX_HOLDS = 1022


class Latch:
    """Holds streams, and the work ordered after them, until released.

    Use it as `async with Latch(gpu) as latch`. Leaving releases it. A hold that is not released
    within `deadline` seconds ends by itself, and leaving then raises `TimeoutError`. On a GPU,
    load your modules first: a load waits for every running kernel, this one too.
    """

    SOURCE = _SOURCE
    """CUDA source that declares `aiogpu_latch`, for kernels that take `argument()`."""

    def __init__(self, gpu: Runtime, *, deadline: float = 20.0) -> None:
        self._gpu, self._deadline = gpu, deadline
        self._holds = 0

    async def __aenter__(self) -> Self:
        await self._gpu.load(_MODULE)
        self._flags = await self._gpu.empty_pinned(_MAX_HOLDS, _HOLD)
        self._flags[:] = (0, 0, 0, int(self._deadline * 1e9))
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        self.release()
        if error is None and self._flags["expired"].any():
            raise TimeoutError(f"The latch was not released within {self._deadline} s.")

    def hold(
        self,
        *,
        reads: Sequence[Any] = (),
        writes: Sequence[Any] = (),
        priority: Literal["high", "normal", "low"] = "normal",
        stream: Stream | None = None,
    ) -> LaunchFuture[None]:
        """Launch a kernel named "latch" that counts as reading and writing these device arrays."""
        args = (self.argument(reads=reads, writes=writes),)
        target = self._gpu if stream is None else stream
        try:
            return target.launch(_MODULE["latch"], args, grid=1, block=1, priority=priority)
        except BaseException:
            self._holds -= 1  # or `entered` would wait for a hold that was refused
            raise

    def argument(self, *, reads: Sequence[Any] = (), writes: Sequence[Any] = ()) -> Arg:
        """A hold for a kernel of your own, which takes an `aiogpu_latch*` and calls `wait()`."""
        if self._holds == _MAX_HOLDS:
            raise ValueError(f"A latch has at most {_MAX_HOLDS} holds. Make another.")
        address = Pointer(self._flags[self._holds :].ctypes.data, owner=self._flags)
        argument = Arg(address, access="none", reads=reads, writes=writes)
        self._holds += 1
        return argument

    async def entered(self, count: int | None = None) -> None:
        """Wait until `count` holds, or all so far, have begun to run on the device."""
        with anyio.fail_after(self._deadline):
            while self._flags["entered"].sum() < (self._holds if count is None else count):
                await anyio.sleep(0.001)

    def release(self) -> None:
        """Let every hold end, now and from now on."""
        self._flags["released"] = 1
