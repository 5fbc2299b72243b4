"""trio. Imported only once trio is running."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import logging
from collections.abc import Callable, Generator
from typing import Any, Self

import trio

from aiogpu._loops.loop import Job, Tasks, Waiter, WorkView, wrong_loop
from aiogpu._pump import Ticket

_log = logging.getLogger("aiogpu")


class TrioWaiter:
    """The part of `asyncio.Future` that makes sense on trio, with the same meaning."""

    def __init__(self) -> None:
        self._awaiting: list[trio.lowlevel.Task] = []
        self._result: Any = None
        self._error: BaseException | None = None
        self._done = self._cancelled = self._unretrieved = False
        self._callbacks: list[Callable[[Any], object]] = []

    def done(self) -> bool:
        return self._done

    def cancelled(self) -> bool:
        return self._cancelled

    def cancel(self, msg: Any = None) -> bool:
        if self.done():
            return False
        self._cancelled, self._result = True, msg
        self._finish()
        return True

    def exception(self) -> BaseException | None:
        if not self.done():
            raise asyncio.InvalidStateError("The future is not done. Await it first.")
        self._unretrieved = False
        if self._cancelled:
            # Only trio itself may raise trio.Cancelled.
            raise concurrent.futures.CancelledError(self._result or "The future was cancelled.")
        return self._error

    def result(self) -> Any:
        if (error := self.exception()) is not None:
            raise error
        return self._result

    def set_result(self, result: Any) -> None:
        self._result = result
        self._finish()

    def set_exception(self, error: BaseException) -> None:
        self._error, self._unretrieved = error, True
        self._finish()

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        self._callbacks.append(callback)
        if self.done():
            self._finish()

    def _finish(self) -> None:
        self._done = True
        while self._awaiting:
            trio.lowlevel.reschedule(self._awaiting.pop())
        callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            trio.lowlevel.current_trio_token().run_sync_soon(_guarded, callback, self)

    async def _wait(self) -> Any:
        if self._done:
            await trio.lowlevel.checkpoint()
            return self.result()

        def abort(_: object) -> trio.lowlevel.Abort:
            self._awaiting.remove(task)
            self.cancel()
            return trio.lowlevel.Abort.SUCCEEDED

        self._awaiting.append(task := trio.lowlevel.current_task())
        await trio.lowlevel.wait_task_rescheduled(abort)
        if self._cancelled:  # perhaps through another task, by a scope that this one is in too
            await trio.lowlevel.checkpoint_if_cancelled()
        return self.result()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._wait().__await__()

    def __del__(self) -> None:
        if self._unretrieved:
            _log.error(
                "%r failed, and its exception was never retrieved", self, exc_info=self._error
            )


class TrioLaunchFuture(WorkView, TrioWaiter):
    _ticket: Ticket

    def __init__(self, token: object) -> None:
        super().__init__()
        self._token = token

    def __await__(self) -> Generator[Any, None, Any]:
        self._check_loop("await")
        return super().__await__()

    def _check_loop(self, operation: str) -> None:
        # trio checks nothing itself, and waking a task from another thread wrecks its run.
        if not self._ticket.reaped and running_token() is not self._token:
            raise wrong_loop(operation)

    def cancel(self, msg: Any = None) -> bool:
        self._check_loop("cancel")
        if not super().cancel(msg):
            return False
        self._ticket.cancel()
        return True

    def _new_waiter(self) -> Waiter:
        self._check_loop("settled")
        return TrioWaiter()

    def __repr__(self) -> str:
        return f"<LaunchFuture {self._ticket.label} {self.state}>"


class TrioLoop:
    def __init__(self) -> None:
        self.identity = trio.lowlevel.current_trio_token()
        self.running = running_token
        self.lets_us_run_callbacks = self.shows_ready_callbacks = False
        self.new_launch_future = functools.partial(TrioLaunchFuture, self.identity)
        self._watching = trio.CancelScope()
        self._ending = False  # trio cancels system tasks first, and finalizes generators later

    async def open_tasks(self) -> Tasks:
        manager = trio.open_nursery()
        return _TrioTasks(manager, await manager.__aenter__())

    def new_waiter(self) -> Waiter:
        return TrioWaiter()

    def watch(self, descriptor: int, callback: Callable[[], None]) -> None:
        async def serve() -> None:
            try:
                with self._watching, contextlib.suppress(trio.ClosedResourceError):
                    while not self._watching.cancel_called:
                        await trio.lowlevel.wait_readable(descriptor)
                        _guarded(callback)
            finally:
                self._ending = not self._watching.cancel_called

        trio.lowlevel.spawn_system_task(serve, name="aiogpu")

    def unwatch(self, descriptor: int) -> None:
        if not self._ending and running_token() is self.identity:
            trio.lowlevel.notify_closing(descriptor)
            self._watching.cancel()

    def call_soon(self, callback: Callable[[], object]) -> None:
        self.call_from_thread(callback)

    def call_later(self, delay: float, callback: Callable[[], object]) -> None:
        async def wait() -> None:
            await trio.sleep(delay)
            _guarded(callback)

        with contextlib.suppress(RuntimeError):  # the run is ending
            trio.lowlevel.spawn_system_task(wait)

    def call_from_thread(self, callback: Callable[[], object]) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self.identity.run_sync_soon(_guarded, callback)

    def ready_callbacks(self) -> int:
        return trio.lowlevel.current_statistics().tasks_runnable

    def is_watching(self) -> bool:
        return not self._ending

    def is_closed(self) -> bool:
        if not self._ending or running_token() is self.identity:
            return False
        try:
            self.identity.run_sync_soon(int)
        except trio.RunFinishedError:
            return True
        return False


class _TrioTasks:
    def __init__(
        self, manager: contextlib.AbstractAsyncContextManager[trio.Nursery], nursery: trio.Nursery
    ) -> None:
        self._manager, self._nursery = manager, nursery
        self.new_waiter: Callable[[], Waiter] = TrioWaiter
        self.time: Callable[[], float] = trio.current_time
        self._context = contextvars.copy_context()

    def start(self, job: Job, *args: Any) -> None:
        self._context.copy().run(lambda: self._nursery.start_soon(job, *args))

    async def stop(self) -> None:
        # The nursery is not told of the owner's error, which it would wrap in a group. The shield
        # keeps an outer cancel from replacing that error.
        self._nursery.cancel_scope.shield = True
        self._nursery.cancel_scope.cancel()
        await self._manager.__aexit__(None, None, None)


def running_token() -> object:
    try:
        return trio.lowlevel.current_trio_token()
    except RuntimeError:
        return None


def in_task() -> bool:
    try:
        trio.lowlevel.current_task()
    except RuntimeError:
        return False
    return True


def _guarded(callback: Callable[..., object], *args: object) -> None:
    # An exception in a system task would end the whole of trio.run.
    try:
        callback(*args)
    except Exception:
        _log.exception("Exception in callback %r", callback)
