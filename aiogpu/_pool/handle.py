"""The pool's view of one worker: whether it takes calls, and which calls it has."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from typing import NamedTuple

from aiogpu._errors import AiogpuError, DeviceFault, RuntimeClosed, WorkerLost
from aiogpu._loops.loop import resolve
from aiogpu._pool.pickling import Failure, Pickled
from aiogpu._pool.transport import GraceOver, Identity, Placement, Reply, Transport, Unfinished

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


class WorkerHandle:
    def __init__(
        self, recipe: Recipe, placement: Placement, on_retired: Callable[[], None]
    ) -> None:
        self._recipe, self._placement, self._on_retired = recipe, placement, on_retired
        self._loop = asyncio.get_running_loop()
        self.pid, self.device, self.node = Identity(0, placement.device)
        """The pid is 0 until it has opened."""
        self.restarts = 0
        self.calls: dict[int, asyncio.Future[Answer]] = {}
        """A cancelled call stays until the worker has ended it."""
        self.has_answered = self.outlasted_grace = False
        self.end: AiogpuError | None = None
        """Why it takes no more calls."""
        self.retired: asyncio.Future[None] = self._loop.create_future()
        self._deadlines: dict[int, asyncio.TimerHandle] = {}
        self._idle = asyncio.Event()
        self._process = recipe.transport.start(placement, self)

    def __str__(self) -> str:
        of_node = f" of node {self.node[:8]}" if self.node else ""
        return f"worker {self.pid} ({self.device}){of_node}" if self.pid else "a new worker"

    async def open(self) -> None:
        transport, timeout = self._recipe.transport, self._recipe.start_timeout
        opening = asyncio.create_task(self._process.open(self._recipe.settings))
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

    async def call(self, call: Pickled) -> Answer:
        number = next(_numbers)
        answer: asyncio.Future[Answer] = self._loop.create_future()
        self.calls[number] = answer
        try:
            self._process.call(number, call)
        except BaseException:
            del self.calls[number]
            raise
        try:
            return await answer
        except asyncio.CancelledError:
            if number in self.calls:
                if (grace := self._recipe.grace) is not None:
                    self._deadlines[number] = self._loop.call_later(grace, self._on_grace_over)
                self._process.cancel(number)
            raise

    def _on_grace_over(self) -> None:
        grace = self._recipe.grace
        self.on_end(GraceOver(f"it was killed, since a cancelled call outlasted {grace=:g} s"))

    def on_reply(self, number: int, reply: Reply | WorkerLost) -> None:
        if (answer := self.calls.pop(number, None)) is None:
            return
        if (deadline := self._deadlines.pop(number, None)) is not None:
            deadline.cancel()
        resolve(answer, Answer(reply, self.end))
        if self.end is None:
            self.has_answered |= isinstance(reply, Pickled | Failure)
        elif not self.calls:
            self._idle.set()

    def on_end(self, reason: DeviceFault | WorkerLost) -> None:
        self.outlasted_grace |= isinstance(reason, GraceOver)
        # Only the log gets these, since they may quote one caller's data.
        for details in getattr(reason, "__notes__", ()):
            _log.error("%s failed:\n%s", str(self).capitalize(), details)
        if isinstance(reason, DeviceFault):
            self._retire(reason)  # its calls can still report their own outcomes
        else:
            self._retire(WorkerLost(f"Lost {self}: {reason}."))
            self.kill()

    def _retire(self, reason: AiogpuError) -> None:
        if self.end is None:
            self.end = reason
            self.retired.set_result(None)
            self._on_retired()

    async def finish_calls(self, timeout: float) -> None:
        """Give the calls of a retired worker time to end."""
        if self.calls:
            timer = self._loop.call_later(timeout, self._idle.set)
            await self._idle.wait()
            timer.cancel()

    async def close(self, timeout: float) -> None:
        """Give a working worker the time to leave its setup and its runtime."""
        if self.end is not None or not self.pid:
            return
        self._retire(RuntimeClosed("the pool closed before the call ended."))
        try:
            async with asyncio.timeout(timeout):
                failure = await self._process.close()
        except TimeoutError:
            _log.warning("Killing %s, which did not close within %g s.", self, timeout)
        else:
            if failure is not None:
                _log.error("Closing %s failed:\n%s", self, failure.traceback)

    def kill(self) -> None:
        """End the process, and answer the calls that it still has."""
        self._retire(RuntimeClosed("the pool closed before the call ended."))
        self._process.kill()
        for number in tuple(self.calls):
            self.on_reply(number, Unfinished.CANCELLED)

    async def exited(self, timeout: float) -> None:
        try:
            async with asyncio.timeout(timeout):
                await self._process.exited()
        except TimeoutError:  # a process that is stuck in the driver can be unkillable
            _log.warning("%s is still there %g s after it was killed.", self, timeout)
