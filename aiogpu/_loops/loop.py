"""The interface to an event loop, and what every loop's `LaunchFuture` has in common."""

from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Protocol

from aiogpu._errors import AiogpuError
from aiogpu._pump import Ticket
from aiogpu._stats import State, Timing, timing_of

Job = Callable[..., Coroutine[Any, Any, None]]


class Waiter(Protocol):
    """Part of `asyncio.Future`. It is done from the moment that its awaiting task is cancelled."""

    def done(self) -> bool: ...
    def cancel(self, msg: Any = None) -> bool: ...
    def set_result(self, result: Any, /) -> None: ...
    def set_exception(self, error: BaseException, /) -> None: ...
    def exception(self) -> BaseException | None: ...
    def __await__(self) -> Any: ...


class Tasks(Protocol):
    """Background jobs that see the context variables of their owner, and handle their own errors.

    anyio's task groups would do, but on asyncio they must be left by the task that entered them,
    which a web framework's start and stop hooks do not promise.
    """

    new_waiter: Callable[[], Waiter]
    time: Callable[[], float]

    def start(self, job: Job, *args: Any) -> None: ...

    async def stop(self) -> None:
        """Cancel the jobs and wait for them to end."""


class Loop(Protocol):
    @property
    def running(self) -> Callable[[], object]:
        """Returns `identity` when called from this loop."""

    @property
    def identity(self) -> object: ...

    @property
    def new_launch_future(self) -> Callable[[], object]: ...

    @property
    def lets_us_run_callbacks(self) -> bool:
        """Whether delivery may take a future's callbacks and run them at once."""

    async def open_tasks(self) -> Tasks:
        """The caller must `await stop()` on the result."""

    def new_waiter(self) -> Waiter: ...
    def watch(self, descriptor: int, callback: Callable[[], None]) -> None: ...
    def unwatch(self, descriptor: int) -> None: ...
    def call_soon(self, callback: Callable[[], object]) -> None: ...
    def call_later(self, delay: float, callback: Callable[[], object]) -> None: ...

    def call_from_thread(self, callback: Callable[[], object]) -> None:
        """Does nothing once the loop has closed."""

    @property
    def ready_callbacks(self) -> Callable[[], int]:
        """Counts how many things the loop would run before it sleeps, or 0 if it cannot tell."""

    @property
    def shows_ready_callbacks(self) -> bool:
        """If not, a task must always yield for its result, or it could hold others up."""

    def is_watching(self) -> bool:
        """False once a loop that is shutting down no longer serves the descriptor."""

    def is_closed(self) -> bool: ...


class WorkView:
    """What a future says about its work, apart from whether anyone still waits for it."""

    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def _ticket(self) -> Ticket: ...

        def _new_waiter(self) -> Waiter: ...

    @property
    def state(self) -> State:
        """Where the work is. After a cancel, "dropped" means that it did not run."""
        return self._ticket.state

    @property
    def timing(self) -> Timing:
        return timing_of(self._ticket)

    async def settled(self) -> None:
        """Wait until the device is done with the work, even if this future was cancelled.

        This never raises the work's error, and cancelling it leaves the work alone.
        """
        ticket = self._ticket
        if ticket.reaped:
            return
        waiter = self._new_waiter()
        listeners = listen(ticket, listener := lambda _: resolve(waiter))
        try:
            await waiter
        finally:
            if not ticket.reaped:
                listeners.remove(listener)


def wrong_loop(operation: str) -> AiogpuError:
    return AiogpuError(
        f"{operation}: this runtime belongs to another event loop or thread. Open one here, or "
        "hand the call to its loop, as with asyncio.run_coroutine_threadsafe."
    )


def listen(ticket: Ticket, listener: Callable[[Ticket], None]) -> list[Callable[[Ticket], None]]:
    """Call `listener` on the loop once the work has settled."""
    if ticket.listeners is None:
        ticket.listeners = []
    ticket.listeners.append(listener)
    return ticket.listeners


def resolve(waiter: Waiter, result: object = None, error: BaseException | None = None) -> None:
    if waiter.done():
        return
    if error is None:
        waiter.set_result(result)
    else:
        waiter.set_exception(error)
