"""The pool's view of one worker: whether it takes calls, and which calls it has."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from typing import NamedTuple

from aiogpu._errors import AiogpuError, DeviceFault, RuntimeClosed, WorkerLost
from aiogpu._loops.loop import resolve
from aiogpu._pool.pickling import Failure, Pickled
from aiogpu._pool.transport import (
    GraceOver,
    Identity,
    Item,
    Placement,
    Process,
    Reply,
    Transport,
    Unfinished,
    is_final,
)

_numbers = itertools.count(1)  # 0 is for messages that belong to no call
_log = logging.getLogger("aiogpu")


class Recipe(NamedTuple):
    """How to make each of a pool's workers."""

    transport: Transport
    settings: Pickled
    start_timeout: float | None
    grace: float | None


class Answer(NamedTuple):
    reply: Reply | WorkerLost
    end: AiogpuError | None
    """Why the worker took no more calls by then."""


class RemoteCall:
    """A call that a worker has. It gives one answer, or for a stream one at a time."""

    def __init__(self, worker: "WorkerHandle", number: int) -> None:
        self.worker, self._number = worker, number
        self._answer: asyncio.Future[Answer] = worker.loop.create_future()
        self._is_suspended = self._is_cancelled = False
        self._deadline: asyncio.TimerHandle | None = None

    async def answer(self) -> Answer:
        try:
            if self._is_suspended:
                self._resume()
            return await self._answer
        except asyncio.CancelledError:
            self.cancel()
            raise

    def cancel(self) -> None:
        if self._number in self.worker.calls and not self._is_cancelled:
            self._is_cancelled = True
            self._start_grace()
            self._resume() if self._is_suspended else self.worker.process.cancel(self._number)

    def on_reply(self, reply: Reply | WorkerLost) -> None:
        if is_final(reply):
            self._is_suspended = False
            self._stop_grace()
            resolve(self._answer, Answer(reply, self.worker.end))
        elif self._is_cancelled:
            if reply is Unfinished.PREPARING:
                self._start_grace()
            self._resume()
        else:
            resolve(self._answer, Answer(reply, self.worker.end))
            self._answer, self._is_suspended = self.worker.loop.create_future(), True

    def _resume(self) -> None:
        self.worker.process.resume(self._number, self._is_cancelled)
        self._is_suspended = False

    def _start_grace(self) -> None:
        self._stop_grace()
        if (grace := self.worker.recipe.grace) is not None:
            over = GraceOver(f"it was killed, since a cancelled call outlasted {grace=:g} s")
            self._deadline = self.worker.loop.call_later(grace, self.worker.on_end, over)

    def _stop_grace(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()


class WorkerHandle:
    def __init__(
        self, recipe: Recipe, placement: Placement, on_retired: Callable[[], None]
    ) -> None:
        self.recipe, self._placement, self._on_retired = recipe, placement, on_retired
        self.loop = asyncio.get_running_loop()
        self.pid, self.device, self.node = Identity(0, placement.device)
        """The pid is 0 until it has opened."""
        self.restarts = 0
        self.calls: dict[int, RemoteCall] = {}
        """A cancelled call stays until the worker has ended it."""
        self.has_answered = self.ended_on_purpose = False
        self.end: AiogpuError | None = None
        """Why it takes no more calls."""
        self.retired: asyncio.Future[None] = self.loop.create_future()
        self._idle = asyncio.Event()
        self.process: Process = recipe.transport.start(placement, recipe.settings, self)

    def __str__(self) -> str:
        of_node = f" of node {self.node[:8]}" if self.node else ""
        return f"worker {self.pid} ({self.device}){of_node}" if self.pid else "a new worker"

    async def open(self) -> None:
        transport, timeout = self.recipe.transport, self.recipe.start_timeout
        opening = asyncio.create_task(self.process.open())
        either: list[asyncio.Future[object]] = [opening, self.retired]  # type: ignore[list-item]
        try:
            await asyncio.wait(either, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            if isinstance(self.end, DeviceFault):  # the setup's own error says more
                await asyncio.wait((opening,), timeout=1)
        finally:
            opening.cancel()
        if opening.done() and isinstance(failure := opening.result(), Failure):
            raise failure.error(str(self))
        if self.end is not None:
            raise type(self.end)(f"Pool: {self} did not start. {self.end}")
        if not opening.done():
            raise WorkerLost(
                f"Pool: {self} did not start within {timeout:g} s. "
                + transport.slow_start_advice(self._placement)
            )
        identity = opening.result()
        assert isinstance(identity, Identity)
        self.pid, self.device, self.node = identity

    def send(self, request: Pickled) -> RemoteCall:
        number = next(_numbers)
        self.process.call(number, request)
        call = self.calls[number] = RemoteCall(self, number)
        return call

    def on_reply(self, number: int, reply: Reply | WorkerLost) -> None:
        if (call := self.calls.get(number)) is None:
            return
        if is_final(reply):
            del self.calls[number]
        call.on_reply(reply)
        if self.end is None:
            self.has_answered |= isinstance(reply, Pickled | Item | Failure)
        elif not self.calls:
            self._idle.set()

    def on_end(self, reason: DeviceFault | WorkerLost) -> None:
        self.ended_on_purpose |= isinstance(reason, GraceOver)
        # Only the log gets these, since they may quote one caller's data.
        for details in getattr(reason, "__notes__", ()):
            _log.error("%s failed:\n%s", str(self).capitalize(), details)
        if isinstance(reason, DeviceFault):
            self._retire(reason)  # its calls can still report their own outcomes
        else:
            self._retire(WorkerLost(f"Lost {self}: {reason}."))
            self.kill()

    def dismiss(self, why: str) -> None:
        """Have it replaced. As after a fault, its calls get a moment to end."""
        self.ended_on_purpose |= self.end is None
        self._retire(WorkerLost(f"Lost {self}: {why}."))

    def _retire(self, reason: AiogpuError) -> None:
        if self.end is None:
            self.end = reason
            self.retired.set_result(None)
            self._on_retired()

    async def finish_calls(self, timeout: float) -> None:
        """Give the calls of a retired worker time to end."""
        if self.calls:
            timer = self.loop.call_later(timeout, self._idle.set)
            await self._idle.wait()
            timer.cancel()

    async def close(self, timeout: float) -> None:
        """Give a working worker the time to leave its setup and its runtime."""
        if self.end is not None or not self.pid:
            return
        self._retire(RuntimeClosed("the pool closed before the call ended."))
        try:
            async with asyncio.timeout(timeout):
                failure = await self.process.close()
        except TimeoutError:
            _log.warning("Killing %s, which did not close within %g s.", self, timeout)
        else:
            if failure is not None:
                _log.error("Closing %s failed:\n%s", self, failure.traceback)

    def kill(self) -> None:
        """End the process, and answer the calls that it still has."""
        self._retire(RuntimeClosed("the pool closed before the call ended."))
        self.process.kill()
        for number in tuple(self.calls):
            self.on_reply(number, Unfinished.CANCELLED)

    async def exited(self, timeout: float) -> None:
        try:
            async with asyncio.timeout(timeout):
                await self.process.exited()
        except TimeoutError:  # a process that is stuck in the driver can be unkillable
            _log.warning("%s is still there %g s after it was killed.", self, timeout)
