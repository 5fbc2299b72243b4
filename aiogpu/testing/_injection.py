"""Real faults and real overload, on demand. Nothing is mocked."""

import contextlib
from collections.abc import AsyncIterator

import anyio
import numpy as np

from aiogpu import ArgumentError, DeviceFault, LaunchFuture, Module, Overloaded, Runtime
from aiogpu.testing._latch import Latch

_MODULE = Module("""
extern "C" __global__ void injected_fault() { __trap(); }
extern "C" __global__ void injected_overload(int* turn) {}
""")

# Ten times the default max_pending. A longer queue takes gigabytes to fill.
_MOST_FILLERS = 1_000_000


async def inject_fault(gpu: Runtime) -> None:
    """Run a kernel that traps. Pending work fails with `DeviceFault`, and so does all later work.

    Only the CPU device allows it, since on a GPU the fault would outlive the runtime.
    """
    if gpu.device != "cpu":
        raise ArgumentError(
            f"inject_fault: the runtime is on {gpu.device}, where a fault breaks the GPU for the "
            'whole process. Use Runtime("cpu").'
        )
    with contextlib.suppress(DeviceFault):
        await gpu.load(_MODULE)
        # High priority has a stream in reserve, so this runs although a latch holds the others.
        await gpu.launch(_MODULE["injected_fault"], grid=1, block=1, priority="high")


@contextlib.asynccontextmanager
async def overloaded(gpu: Runtime, *, deadline: float = 20.0) -> AsyncIterator[None]:
    """Fill the queue, so that inside the block each new operation raises `Overloaded`.

    Work that was pending already frees its place when it ends. `deadline` is that of a `Latch`.
    """
    await gpu.load(_MODULE)
    fillers: list[LaunchFuture[None]] = []
    try:
        async with Latch(gpu, deadline=deadline) as latch:
            turn = await gpu.empty(1, np.int32, priority="high")
            fillers.append(latch.hold(writes=[turn]))
            try:
                _fill(gpu, turn, fillers)
                yield
            finally:
                # Newest first, so that nothing starts in the place of what is dropped.
                for filler in reversed(fillers):
                    if not filler.cancel():
                        filler.exception()  # a fault inside the block is no news to log
    finally:
        with anyio.move_on_after(deadline, shield=True):
            for filler in fillers:
                await filler.settled()


def _fill(gpu: Runtime, turn: object, fillers: list[LaunchFuture[None]]) -> None:
    kernel = _MODULE["injected_overload"]
    try:
        for _ in range(_MOST_FILLERS):
            fillers.append(gpu.launch(kernel, (turn,), grid=1, block=1))
    except Overloaded:
        return
    raise ArgumentError(
        f"overloaded: the queue is not full after {_MOST_FILLERS:,} operations. Open the runtime "
        "with a smaller max_pending."
    )
