"""Decides whose turn it is to lease a stream."""

import collections
from typing import get_args

from aiogpu._loops.asyncio_loop import LaunchFuture
from aiogpu._loops.loop import listen
from aiogpu._pump import MAX_EXPRESS_LANES, Ticket, Verdict, Work
from aiogpu._runtime.engine import Engine, Priority
from aiogpu._scheduler.snapshots import LEASE


class Leases:
    """Keeps one stream from being leased, since those who hold the rest may wait for the pool."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        streams = engine.options.max_streams
        self._free = {"express": min(streams, MAX_EXPRESS_LANES), "pool": max(streams - 1, 1)}
        self._taken: dict[int, str] = {}
        self._waiting: dict[Priority, collections.OrderedDict[int, Ticket]] = {
            priority: collections.OrderedDict() for priority in get_args(Priority)
        }

    def request(self, priority: Priority) -> LaunchFuture[None]:
        route, work = self._engine.route("stream", priority, (), None), Work(LEASE)
        work.borrows_stream = True
        source = self._source_for(priority)
        future = self._engine.submit(route, work, (), held=source is None)
        ticket = future._ticket
        if source is None:
            self._waiting[priority][ticket.id] = ticket
        else:
            self._take(source, ticket)
        listen(ticket, self._on_settled)
        return future

    def _source_for(self, priority: Priority) -> str | None:
        sources = ("express", "pool") if priority == "high" else ("pool",)
        return next((each for each in sources if self._free[each]), None)

    def _take(self, source: str, ticket: Ticket) -> None:
        self._free[source] -= 1
        self._taken[ticket.id] = source

    def _on_settled(self, ticket: Ticket) -> None:
        if ticket.id in self._taken:
            self._free[self._taken.pop(ticket.id)] += 1
        for priority, queue in self._waiting.items():
            queue.pop(ticket.id, None)
            if queue and (source := self._source_for(priority)):
                # If this one has been cancelled, it passes the turn on when it settles.
                _, successor = queue.popitem(last=False)
                self._take(source, successor)
                self._engine.frontend.resume(successor, Verdict.PROCEED, 0, ())
