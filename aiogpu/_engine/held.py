"""Operations that keep their turn in the queue while Python does a part of them.

An operation is held when it is submitted with `held=True`, and again when the pump grants it a
stream. It stays held until `proceed`, `drop` or `fail`. A step that raises fails its own operation
and no other, so none is left held for ever.

A call is granted no stream, only leave to begin. The thread that makes it then uses `begin_call`,
and `end_call` or `fail_call`, without going back to the loop.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from aiogpu._engine.workers import Workers
from aiogpu._pump import Frontend, Ticket, Verdict, Work, begin_call, end_call
from aiogpu._work.arrays import External

T = TypeVar("T")


class Held:
    """The only caller of the pump's `amend` and `resume`. Use it on the loop's thread."""

    __slots__ = ("_frontend", "_is_calling", "ticket")

    def __init__(self, frontend: Frontend, ticket: Ticket) -> None:
        self._frontend, self.ticket = frontend, ticket
        self._is_calling = False

    @property
    def unwanted(self) -> bool:
        """Whether it was cancelled or has ended. Any thread may ask."""
        return self.ticket.cancel_requested or self.ticket.reaped

    def run(self, step: Callable[..., object], *args: object) -> None:
        """Call `step` now, unless the operation is unwanted."""
        try:
            self.drop() if self.unwanted else step(*args)
        except Exception as error:
            self.fail(error)
        except BaseException as interrupt:
            self.fail(interrupted(self.ticket, interrupt))
            raise

    def on_grant(self, step: Callable[[int], object]) -> None:
        """Run `step` with the handle of the stream that the pump grants."""
        if self.ticket.granted:
            self.run(step, 0)
        else:
            self.ticket.on_grant = functools.partial(self.run, step)

    def in_worker(
        self, workers: Workers, job: Callable[[], T], then: Callable[[T], None], key: object = None
    ) -> None:
        """Run `job` on a thread, and `then` with its result. Jobs with one `key` take turns."""

        def done(result: Any, error: BaseException | None) -> None:
            self.run(then, result) if error is None else self.run(self.fail, error)

        workers.submit(lambda: None if self.unwanted else job(), done, key)

    def keep(self, objects: object) -> None:
        """Keep more alive until the device is done."""
        self.ticket.keep = [self.ticket.keep, objects]

    def amend(self, work: Work) -> None:
        """Replace the work of an operation that has no stream yet."""
        self._frontend.amend(self.ticket, work)

    def proceed(self, result: object = None, *, scratch: int = 0, after: External = ()) -> None:
        """Let it go on once `after` has run, and resolve to `result` in the end."""
        if result is not None and not self.ticket.reaped:
            self.ticket.result = result
        self._frontend.resume(self.ticket, Verdict.PROCEED, scratch, after)

    def drop(self) -> None:
        self._frontend.resume(self.ticket, Verdict.DROP, 0, ())

    def fail(self, error: BaseException) -> None:
        self._set_error(error)
        self._frontend.resume(self.ticket, Verdict.FAIL, 0, ())

    # These are for the thread that makes a call, and may block.

    def begin_call(self) -> bool:
        """False if the call is no longer wanted."""
        self._is_calling = begin_call(self.ticket)
        return self._is_calling

    def end_call(self, result: object) -> None:
        """Resolve to `result` once the device has run what is now on the call's stream."""
        if not self.ticket.reaped:
            self.ticket.result = result
        self._is_calling = False
        end_call(self.ticket, False)

    def fail_call(self, error: BaseException) -> None:
        """Does nothing to a call that has ended."""
        if self._is_calling or self.begin_call():
            self._set_error(error)
            self._is_calling = False
            end_call(self.ticket, True)

    def _set_error(self, error: BaseException) -> None:
        if not self.ticket.reaped:
            self.ticket.error = carriable(self.ticket.label, error)


def carriable(label: str, error: BaseException) -> BaseException:
    """A future cannot carry `StopIteration`."""
    if not isinstance(error, StopIteration):
        return error
    replacement = RuntimeError(f"{label} raised StopIteration")
    replacement.__cause__ = error
    return replacement


def interrupted(ticket: Ticket, interrupt: BaseException) -> RuntimeError:
    """For the operation's own caller. The interrupt itself goes on to the loop."""
    return RuntimeError(f"{ticket.label} was interrupted by {interrupt!r}")
