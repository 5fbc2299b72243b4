"""Decides whose turn it is to lease a stream."""

import collections
from typing import Literal, get_args

from aiogpu._loops.asyncio_loop import LaunchFuture
from aiogpu._loops.loop import listen
from aiogpu._pump import MAX_RESERVED_LANES, MAX_SKIPS, Ticket, Work, WorkKind
from aiogpu._runtime.admission import Priority
from aiogpu._runtime.engine import Engine
from aiogpu._runtime.held import Held
from aiogpu._stats import LEASE

_Source = Literal["reserved", "pool"]


class Leases:
    """Lets as many leases reach the pump as there are streams for them. It picks the streams."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        streams = engine.options.max_streams
        self._free = {"reserved": min(streams, MAX_RESERVED_LANES), "pool": max(streams - 1, 1)}
        self._taken: dict[int, _Source] = {}
        self._waiting: dict[Priority, collections.OrderedDict[int, Held]] = {
            priority: collections.OrderedDict() for priority in get_args(Priority)
        }
        self._passed_over = dict.fromkeys(self._waiting, 0)

    def request(self, priority: Priority) -> LaunchFuture[None]:
        admission, work = self._engine.admit("stream", priority, (), None), Work(LEASE)
        work.kind = WorkKind.LEASE
        source = self._source_for(priority)
        future = self._engine.submit(admission, work, (), internal=True, held=source is None)
        ticket = future._ticket
        ticket.uncount()  # or waiting leases would leave no room for the holders' work
        if source is None:
            self._waiting[priority][ticket.id] = self._engine.held(future)
        else:
            self._take(source, ticket)
        listen(ticket, self._on_settled)
        return future

    def _source_for(self, priority: Priority) -> _Source | None:
        if priority == "high" and self._free["reserved"]:
            return "reserved"
        return "pool" if self._free["pool"] else None

    def _take(self, source: _Source, ticket: Ticket) -> None:
        self._free[source] -= 1
        self._taken[ticket.id] = source

    def _on_settled(self, ticket: Ticket) -> None:
        if ticket.id in self._taken:
            self._free[self._taken.pop(ticket.id)] += 1
        for queue in self._waiting.values():
            queue.pop(ticket.id, None)
        if self._free["reserved"] and self._waiting["high"]:
            self._admit("high", "reserved")
        if self._free["pool"] and any(self._waiting.values()):
            self._admit(self._next_in_turn(), "pool")

    def _next_in_turn(self) -> Priority:
        chosen, *less_urgent = (priority for priority, queue in self._waiting.items() if queue)
        for priority in less_urgent:
            self._passed_over[priority] += 1
            if self._passed_over[priority] > MAX_SKIPS:
                chosen = priority
        self._passed_over[chosen] = 0
        return chosen

    def _admit(self, priority: Priority, source: _Source) -> None:
        # If this one has been cancelled, it passes the turn on when it settles.
        _, held = self._waiting[priority].popitem(last=False)
        self._take(source, held.ticket)
        held.proceed()
