"""What the runtime needs from asyncio and trio."""

import asyncio
import sys

from aiogpu._errors import AiogpuError
from aiogpu._loops.asyncio_loop import AsyncioLoop
from aiogpu._loops.loop import Loop


def running_identity() -> object:
    """What `Loop.identity` would be here. Raises outside an event loop."""
    identity: object = asyncio._get_running_loop()
    if "trio" in sys.modules and (identity is None or asyncio.current_task() is None):
        from aiogpu._loops import trio_loop

        # Both run on one thread when trio is a guest of asyncio, and then the task decides.
        if identity is None or trio_loop.in_task():
            identity = trio_loop.running_token()
    if identity is None:
        raise AiogpuError("No event loop is running. Call this from asyncio or trio code.")
    return identity


def running_loop() -> Loop:
    identity = running_identity()
    if isinstance(identity, asyncio.AbstractEventLoop):
        return AsyncioLoop(identity)
    from aiogpu._loops.trio_loop import TrioLoop

    return TrioLoop()
