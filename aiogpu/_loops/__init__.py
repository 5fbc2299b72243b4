"""What the runtime needs from asyncio and trio."""

import asyncio
import sys

from aiogpu._errors import AiogpuError
from aiogpu._loops.asyncio_loop import AsyncioLoop
from aiogpu._loops.loop import Loop


def running_identity() -> object:
    """What `Loop.identity` would be here. Raises outside an event loop."""
    identity: object = asyncio._get_running_loop()
    if identity is None and "trio" in sys.modules:
        from aiogpu._loops.trio_loop import running_token

        identity = running_token()
    if identity is None:
        raise AiogpuError("No event loop is running. Call this from asyncio or trio code.")
    return identity


def running_loop() -> Loop:
    identity = running_identity()
    if isinstance(identity, asyncio.AbstractEventLoop):
        return AsyncioLoop(identity)
    from aiogpu._loops.trio_loop import TrioLoop

    return TrioLoop()
