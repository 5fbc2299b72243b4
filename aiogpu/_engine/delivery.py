"""Hands the pump's messages to futures, to listeners and to held operations."""

import asyncio
from collections.abc import Callable
from typing import Any

from aiogpu._engine.held import Held
from aiogpu._loops.loop import Loop, Waiter
from aiogpu._pump import Cause, Frontend, Ticket
from aiogpu._tags import tag


class Delivery:
    """The native frontend resolves futures that simply finished. The rest comes here."""

    def __init__(
        self,
        frontend: Frontend,
        loop: Loop,
        *,
        error_for: Callable[[Ticket], BaseException],
        on_overdue: Callable[[Ticket], None],
    ) -> None:
        self._frontend, self._loop = frontend, loop
        self._error_for, self._on_overdue = error_for, on_overdue

    def deliver(self, messages: list[tuple[str, Ticket, Any]], unused: list[object]) -> None:
        """Empties `messages`, whatever is raised. Results that nobody wants join `unused`."""
        while messages:
            kind, ticket, detail = messages[0]
            del messages[0]  # not `pop`: a signal's handler may raise as any call returns
            try:
                self._handle(kind, ticket, detail, unused)
            except BaseException as error:
                self.raise_on_loop(error)
                if kind == "settled":
                    self._settle(ticket, detail, unused)  # whatever is left of it

    def raise_on_loop(self, error: BaseException) -> None:
        """Delivery may be inside some request's `await`, where a server would catch an exit."""

        def throw() -> None:
            raise error

        if self._loop.is_closed():
            throw()
        self._loop.call_soon(throw)

    def _handle(self, kind: str, ticket: Ticket, detail: Any, unused: list[object]) -> None:
        if kind == "settled":
            self._settle(ticket, detail, unused)
        elif kind == "outdated":
            self._repeat(ticket, unused, *detail)
        elif kind == "raised":  # by set_result
            resolved_by_hand = isinstance(detail, asyncio.InvalidStateError)
            if not (resolved_by_hand or (isinstance(detail, Exception) and self._loop.is_closed())):
                raise detail
        elif kind == "batch":  # whatever has become of this one of its requests
            detail(0)
        elif ticket.reaped:
            return
        elif kind == "overdue":
            self._on_overdue(ticket)
        elif ticket.on_grant is None:
            Held(self._frontend, ticket).drop()
        else:
            ticket.on_grant(detail)

    def _repeat(
        self,
        ticket: Ticket,
        unused: list[object],
        future: Any,
        repeat: Callable[..., Any],
        *request: object,
    ) -> None:
        """The future of a request that `repeat` submits again goes on to the new ticket."""
        unused.append(request)
        if not future.done() and not self._loop.is_closed():
            try:
                with tag(ticket.tag):
                    again = repeat(*request)
            except Exception as error:
                ticket.lose_step()
                future.set_exception(error)
            else:
                if again is not None:
                    future._ticket = new = again._ticket
                    new.future, new.listeners = (
                        future,
                        [*(new.listeners or ()), *(ticket.listeners or ())] or None,
                    )
                    unused += (ticket.result, ticket.error)
                    ticket.result = ticket.error = ticket.listeners = None
                    return
        self._settle(ticket, future, unused)

    def _settle(self, ticket: Ticket, future: Waiter, unused: list[object]) -> None:
        is_open = not self._loop.is_closed()
        if is_open and not future.done():
            self._resolve(ticket, future)
        unused += (each for each in (ticket.result, ticket.error) if each is not None)
        ticket.result = ticket.error = None
        while is_open and ticket.listeners:
            try:
                ticket.listeners.pop(0)(ticket)
            except BaseException as error:
                self.raise_on_loop(error)
        ticket.listeners = None

    def _resolve(self, ticket: Ticket, future: Waiter) -> None:
        if ticket.state == "finished" and not ticket.incomplete:
            future.set_result(ticket.result)
            ticket.result = None
        else:
            future.set_exception(self._error_for(ticket))
            ticket.error = None
            was_cancelled = ticket.cancel_requested and ticket.cause is not Cause.FAULT
            if ticket.internal or was_cancelled or ticket.cause is Cause.STEP_LOST:
                future.exception()  # we dropped it ourselves, so there is nothing to log
