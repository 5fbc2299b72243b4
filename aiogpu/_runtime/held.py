"""Operations that keep their turn in the queue while Python does a part of them.

An operation is held when it is submitted with `held=True`, and again when the pump grants it a
stream. It stays held until `proceed`, `drop` or `fail`. A step that raises fails its own operation
and no other, so none is left held for ever.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from aiogpu._pump import Frontend, Ticket, Verdict, Work
from aiogpu._runtime.workers import Workers
from aiogpu._work.arrays import External

T = TypeVar("T")


class Held:
    """The only caller of the pump's `amend` and `resume`. Use it on the loop's thread."""

    __slots__ = ("_frontend", "ticket")

    def __init__(self, frontend: Frontend, ticket: Ticket) -> None:
        self._frontend, self.ticket = frontend, ticket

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
            self.fail(RuntimeError(f"{self.ticket.label} was interrupted by {interrupt!r}"))
            raise

    def on_grant(self, step: Callable[[int], object]) -> None:
        """Run `step` with the handle of the stream that the pump grants."""
        self.ticket.on_grant = functools.partial(self.run, step)

    def in_worker(self, workers: Workers, job: Callable[[], T], then: Callable[[T], None]) -> None:
        """Run `job` on a thread, and `then` with its result."""

        def done(result: Any, error: BaseException | None) -> None:
            self.run(then, result) if error is None else self.run(self.fail, error)

        workers.submit(lambda: None if self.unwanted else job(), done)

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
        if isinstance(error, StopIteration):  # which a future cannot carry
            error, cause = RuntimeError(f"{self.ticket.label} raised StopIteration"), error
            error.__cause__ = cause
        if not self.ticket.reaped:
            self.ticket.error = error
            self._frontend.resume(self.ticket, Verdict.FAIL, 0, ())
