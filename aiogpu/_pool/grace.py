"""A worker's part in `grace`: which work is a call's, and whether it has a reason to be late."""

import asyncio
import contextvars
import math
from collections.abc import Callable, Container
from typing import Any

from aiogpu._engine.engine import Engine
from aiogpu._loops.asyncio_loop import LaunchFuture
from aiogpu._loops.loop import listen
from aiogpu._pool.transport import GraceOver

_CHECKS_IN_A_GRACE = 4


class SubmittedWork:
    """The unsettled operations of one call, and of the tasks that it started."""

    def __init__(self) -> None:
        self.futures: set[LaunchFuture[Any]] = set()
        self.is_open = True

    def add(self, future: LaunchFuture[Any]) -> None:
        if self.is_open:
            self.futures.add(future)
            listen(future._ticket, lambda _: self.futures.discard(future))

    async def settled(self) -> None:
        for future in tuple(self.futures):
            await future.settled()

    def has_work_running(self, *, besides: Container[str]) -> bool:
        """Other than a capture, and work with those labels."""
        labels = (each._ticket.label for each in self.futures if each.state == "running")
        return any(not each.startswith("capture(") and each not in besides for each in labels)


submitted: contextvars.ContextVar[SubmittedWork] = contextvars.ContextVar("aiogpu pool call")


class Grace:
    def __init__(
        self,
        engine: Engine,
        seconds: float,
        longest: float | None,
        on_over: Callable[[GraceOver], None],
    ) -> None:
        self._seconds, self._on_over = seconds, on_over
        self._preparers = engine.loaders, engine.call_queue("capture")
        self._unrecorded = engine.unrecorded_calls  # a shape's first call loads its kernels
        self._longest = math.inf if longest is None else longest
        self._watchers: set[asyncio.Task[None]] = set()
        engine.observe(_note_submission)

    def extend_until_done(
        self, task: asyncio.Task[Any], work: SubmittedWork, restart: Callable[[], object]
    ) -> None:
        """Keep calling `restart` while a capture or a compile holds `work` up."""
        extending = asyncio.create_task(self._extend(task, work, restart))
        task.add_done_callback(lambda _: extending.cancel())

    async def _extend(
        self, task: asyncio.Task[Any], work: SubmittedWork, restart: Callable[[], object]
    ) -> None:
        clock = asyncio.get_running_loop().time
        end = clock() + self._longest  # a capture can be endless too
        while clock() < end and not task.done():
            is_preparing = self._unrecorded or any(each.is_busy for each in self._preparers)
            # Loading waits for running kernels, so it must not excuse one of them.
            if is_preparing and not work.has_work_running(besides=self._unrecorded):
                restart()
            await asyncio.sleep(self._seconds / _CHECKS_IN_A_GRACE)

    def watch_abandoned(self, work: SubmittedWork) -> None:
        """End the worker if the work that `fn` itself cancelled outlasts the grace."""
        work.futures = {each for each in work.futures if each.cancelled()}
        if work.futures:
            self._watchers.add(watcher := asyncio.create_task(self._watch(work)))
            watcher.add_done_callback(self._watchers.discard)

    async def _watch(self, work: SubmittedWork) -> None:
        clock, grace = asyncio.get_running_loop().time, self._seconds
        task = asyncio.current_task()
        assert task is not None

        def restart() -> None:
            if not timeout.expired():
                timeout.reschedule(clock() + grace)

        try:
            async with asyncio.timeout(grace) as timeout:
                self.extend_until_done(task, work, restart)
                await work.settled()
        except TimeoutError:
            self._on_over(GraceOver(f"it was killed, since cancelled work outlasted {grace=:g} s"))


def _note_submission(future: LaunchFuture[Any]) -> None:
    if (work := submitted.get(None)) is not None:
        work.add(future)
