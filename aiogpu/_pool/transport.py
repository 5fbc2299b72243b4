"""What a pool needs in order to start workers and talk to them: local processes, or Ray actors.

Everything here runs on the pool's one asyncio loop.
"""

import enum
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

from aiogpu._errors import DeviceFault, WorkerLost
from aiogpu._pool.pickling import Failure, Packer, Pickled


class GraceOver(WorkerLost):
    """Cancelled work is the caller's doing, so this end is no sign of a crash loop."""


class Unfinished(enum.Enum):
    NOT_STARTED = enum.auto()
    """So it is safe to send the call elsewhere."""
    CANCELLED = enum.auto()
    PREPARING = enum.auto()
    """The cancelled call waits for a capture or a compile, so its grace begins again."""


class Item(NamedTuple):
    pickled: Pickled


Reply = Pickled | Item | Failure | Unfinished
"""A worker's answer to a call: its result, an item of its stream, its error, or none of those."""


def is_final(reply: Reply | WorkerLost) -> bool:
    """After any other reply, the worker says no more about the call until `Process.resume`."""
    return not isinstance(reply, Item) and reply is not Unfinished.PREPARING


class Placement(NamedTuple):
    """A device, and how many processes to keep on it."""

    device: str
    workers: int = 1
    spares: int = 0
    node: str = ""


class Identity(NamedTuple):
    pid: int
    device: str
    node: str = ""


class Listener(Protocol):
    def on_reply(self, number: int, reply: Reply | WorkerLost) -> None: ...

    def on_end(self, reason: DeviceFault | WorkerLost) -> None:
        """The worker is of no more use. This comes before the replies that it explains."""


class Process(Protocol):
    """A `Worker` in another process. It reports to the `Listener` that it was started with.

    Until `open` it may import the setup's code, but it leaves the device alone.
    """

    async def open(self) -> Identity | Failure:
        """Need not return if the process dies, since the listener hears of that."""

    def call(self, number: int, call: Pickled) -> None: ...
    def cancel(self, number: int) -> None: ...

    def resume(self, number: int, cancel: bool) -> None:
        """Ask for the next reply. With `cancel`, the call is cancelled first."""

    async def close(self) -> Failure | None: ...
    def kill(self) -> None: ...

    async def exited(self) -> None:
        """After `kill`, wait until another process can have the device's memory."""


class Transport(Protocol):
    packer: Packer
    blocks: bool
    """Whether its methods block, so that the pool needs a loop of its own."""
    warning: str | None
    """For the user, once connected."""

    def connect(self) -> AbstractAsyncContextManager[list[Placement]]: ...
    def start(self, placement: Placement, settings: Pickled, listener: Listener) -> Process: ...
    def slow_start_advice(self, placement: Placement) -> str: ...
