"""asyncio, and loops such as uvloop that follow its interface."""

import asyncio
import contextlib
import contextvars
from collections.abc import Callable
from typing import Any, TypeVar

import anyio

from aiogpu._loops.loop import Job, Tasks, Waiter, WorkView, wrong_loop
from aiogpu._pump import Ticket, await_natively

T = TypeVar("T")


class _OnAnyLoop(type):
    """Makes `isinstance(future, LaunchFuture)` hold on trio too, as the annotations say."""

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, WorkView)


class LaunchFuture(WorkView, asyncio.Future[T], metaclass=_OnAnyLoop):
    """Queued GPU work. On asyncio this is a real `asyncio.Future`.

    Cancelling returns at once. Queued work then never runs; running work keeps its arguments and
    its stream until the device is done, which `settled()` waits for.
    """

    __slots__ = ("_ticket",)
    _ticket: Ticket

    def cancel(self, msg: Any = None) -> bool:
        if not super().cancel(msg):
            return False
        self._ticket.cancel()
        return True

    def _new_waiter(self) -> Waiter:
        if asyncio._get_running_loop() is not self.get_loop():
            raise wrong_loop("settled")
        return self.get_loop().create_future()

    def __repr__(self) -> str:
        outcome = ", cancelled" if self.cancelled() else ""
        return f"<LaunchFuture {self._ticket.label} {self.state}{outcome}>"


await_natively(LaunchFuture)


class AsyncioLoop:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.identity = loop
        self.running = asyncio._get_running_loop
        # Futures are made only while this loop runs, and finding it is cheaper than passing it.
        self.new_launch_future = LaunchFuture
        # In debug mode the loop names slow callbacks, and should name the task rather than us.
        self.lets_us_run_callbacks = not loop.get_debug()
        # Our callbacks serve every task, so they should not keep any one task's context alive.
        self._context = contextvars.Context()
        self.ready_callbacks: Callable[[], int] = getattr(loop, "_ready", ()).__len__
        self.shows_ready_callbacks = hasattr(loop, "_ready")

    async def open_tasks(self) -> Tasks:
        return _AsyncioTasks(self.identity)

    def new_waiter(self) -> Waiter:
        return self.identity.create_future()

    def watch(self, descriptor: int, callback: Callable[[], None]) -> None:
        contextvars.Context().run(self.identity.add_reader, descriptor, callback)

    def unwatch(self, descriptor: int) -> None:
        if not self.is_closed():
            self.identity.remove_reader(descriptor)

    def call_soon(self, callback: Callable[[], object]) -> None:
        self.identity.call_soon(callback, context=self._context)

    def call_later(self, delay: float, callback: Callable[[], object]) -> None:
        self.identity.call_later(delay, callback, context=self._context)

    def call_from_thread(self, callback: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):
            self.identity.call_soon_threadsafe(callback, context=self._context)

    def is_watching(self) -> bool:
        return not self.is_closed()

    def is_closed(self) -> bool:
        return self.identity.is_closed()


class _AsyncioTasks:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self.new_waiter: Callable[[], Waiter] = loop.create_future
        self.time: Callable[[], float] = loop.time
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
