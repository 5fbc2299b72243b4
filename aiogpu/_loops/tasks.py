"""Background tasks and wake-ups for the batcher and pipelines, on asyncio and on trio.

anyio's task groups would do, but on asyncio they must be left by the task that entered them,
which a web framework's start and stop hooks do not promise, and its events cost several times a
bare future for each request.
"""

import asyncio
import contextvars
import numbers
import sys
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Protocol

import anyio

from aiogpu._errors import ArgumentError, DependencyError

Job = Callable[..., Coroutine[Any, Any, None]]


class Waiter(Protocol):
    """One value for one task. It is done from the moment that the task is cancelled."""

    def done(self) -> bool: ...
    def set_result(self, result: Any, /) -> None: ...
    def __await__(self) -> Generator[Any, None, Any]: ...


class Tasks(Protocol):
    """Jobs that see the context variables of their owner. A job handles its own errors."""

    new_waiter: Callable[[], Waiter]
    time: Callable[[], float]

    def start(self, job: Job, *args: Any) -> None: ...

    async def stop(self) -> None:
        """Cancel the jobs and wait for them to end."""


class _AsyncioTasks:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.new_waiter: Callable[[], Waiter] = self._loop.create_future
        self.time: Callable[[], float] = self._loop.time
        self._context = contextvars.copy_context()
        self._running: set[asyncio.Task[None]] = set()

    def start(self, job: Job, *args: Any) -> None:
        task = self._loop.create_task(job(*args), context=self._context.copy())
        self._running.add(task)
        task.add_done_callback(self._running.discard)

    async def stop(self) -> None:
        for task in self._running:
            task.cancel()
        if self._running:
            with anyio.CancelScope(shield=True):
                await asyncio.wait(self._running)


class _TrioWaiter:
    def __init__(self) -> None:
        self._lowlevel = sys.modules["trio"].lowlevel
        self._done, self._result = False, None
        self._task: object = None

    def done(self) -> bool:
        return self._done

    def set_result(self, result: Any, /) -> None:
        self._done, self._result = True, result
        if self._task is not None:
            self._lowlevel.reschedule(self._task)

    def __await__(self) -> Generator[Any, None, Any]:
        if not self._done:
            self._task = self._lowlevel.current_task()
            yield from self._lowlevel.wait_task_rescheduled(self._abort).__await__()
        return self._result

    def _abort(self, _: object) -> object:
        self._done = True
        return self._lowlevel.Abort.SUCCEEDED


class _TrioTasks:
    async def open(self) -> Tasks:
        trio = sys.modules["trio"]
        self.new_waiter: Callable[[], Waiter] = _TrioWaiter
        self.time: Callable[[], float] = trio.current_time
        self._context = contextvars.copy_context()
        self._manager = trio.open_nursery()
        self._nursery = await self._manager.__aenter__()
        return self

    def start(self, job: Job, *args: Any) -> None:
        self._context.copy().run(self._nursery.start_soon, job, *args)

    async def stop(self) -> None:
        # The nursery is not told of the owner's error, which it would wrap in a group. The shield
        # keeps an outer cancel from replacing that error.
        self._nursery.cancel_scope.shield = True
        self._nursery.cancel_scope.cancel()
        await self._manager.__aexit__(None, None, None)


async def open_tasks() -> Tasks:
    """The caller must `await stop()` on the result."""
    trio = sys.modules.get("trio")
    if trio is not None and anyio.get_cancelled_exc_class() is trio.Cancelled:
        return await _TrioTasks().open()
    return _AsyncioTasks()


class Signal:
    """Wakes the tasks that wait for a condition, which then look at it again."""

    def __init__(self, tasks: Tasks) -> None:
        self._new_waiter = tasks.new_waiter
        self._waiters: list[Waiter] = []

    def wait(self) -> Waiter:
        self._waiters = [each for each in self._waiters if not each.done()]
        self._waiters.append(self._new_waiter())
        return self._waiters[-1]

    def notify(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)


class Failure:
    """A job's error, on its way to the tasks that will raise it."""

    def __init__(self, owner: str, error: BaseException) -> None:
        if not isinstance(error, Exception):
            # Raised as it is, a CancelledError would pass for a cancel of the receiving task.
            cause = error
            error = DependencyError(f"{owner}: the work for this item ended with {cause!r}.")
            error.__cause__ = cause
        self._error, self._traceback = error, error.__traceback__

    def exception(self) -> BaseException:
        """With its first traceback, which would otherwise grow with each task that raises it."""
        return self._error.with_traceback(self._traceback)


def check_bound(where: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ArgumentError(f"{where} is {value!r}. Pass an integer of 1 or more.")
    return int(value)
