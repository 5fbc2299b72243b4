"""A kernel that runs until a test lets it go, so that "still running" is a fact and not a race."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import anyio
import numpy as np

from aiogpu import Arg, LaunchFuture, Module, Pointer, Runtime, Stream

_MODULE = Module("""
__device__ long long nanoseconds() {
#ifdef __CUDA_ARCH__
    long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
#else
    return clock64();
#endif
}

extern "C" __global__ void latch(volatile int* flags, int index, long long deadline) {
    flags[index] = 1;
    __threadfence_system();
    const long long start = nanoseconds();
    while (!flags[0] && nanoseconds() - start < deadline) __nanosleep(200000);
    if (!flags[0]) flags[1] = 1;
}""")

_RELEASED, _EXPIRED, _FIRST_HOLD = 0, 1, 2
_MAX_HOLDS = 1022


class Latch:
    """Holds streams, and the work ordered after them, until released.

    Use it as `async with Latch(gpu) as latch`. Leaving releases it. A hold that is not released
    within `deadline` seconds ends by itself, and leaving then raises `TimeoutError`. On a GPU,
    load your modules first: a load waits for every running kernel, this one too.
    """

    def __init__(self, gpu: Runtime, *, deadline: float = 20.0) -> None:
        self._gpu, self._deadline = gpu, deadline
        self._holds = 0

    async def __aenter__(self) -> Self:
        await self._gpu.load(_MODULE)
        self._flags = await self._gpu.empty_pinned(_FIRST_HOLD + _MAX_HOLDS, np.int32)
        self._flags[:] = 0
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        self.release()
        if error is None and self._flags[_EXPIRED]:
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
        if self._holds == _MAX_HOLDS:
            raise ValueError(f"A latch has at most {_MAX_HOLDS} holds. Make another.")
        address = Pointer(self._flags.ctypes.data, owner=self._flags)
        flags = Arg(address, access="none", reads=reads, writes=writes)
        args = (flags, _FIRST_HOLD + self._holds, int(self._deadline * 1e9))
        target = self._gpu if stream is None else stream
        future = target.launch(_MODULE["latch"], args, grid=1, block=1, priority=priority)
        self._holds += 1
        return future

    async def entered(self, count: int | None = None) -> None:
        """Wait until `count` holds, or all so far, have begun to run on the device."""
        with anyio.fail_after(self._deadline):
            while self._flags[_FIRST_HOLD:].sum() < (self._holds if count is None else count):
                await anyio.sleep(0.001)

    def release(self) -> None:
        """Let every hold end, now and from now on."""
        self._flags[_RELEASED] = 1
