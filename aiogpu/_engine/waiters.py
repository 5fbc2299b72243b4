"""The tasks that wait for the queue to drain, or for room in it."""

import collections
import itertools
from collections.abc import Callable
from typing import Protocol

from aiogpu._engine.captures import WeakMembers
from aiogpu._loops.loop import Loop, Waiter, resolve
from aiogpu._pump import PendingWork


class Queue(Protocol):
    def _end_waits(self) -> None: ...


class Waiters:
    def __init__(self, pending: PendingWork, loop: Loop, max_pending: int) -> None:
        self._pending, self._loop, self._max_pending = pending, loop, max_pending
        self._drains: list[tuple[int, Waiter]] = []
        # Those who wait for room, in turn. Each stays here until its task has resumed.
        self._room: collections.OrderedDict[object, Waiter] = collections.OrderedDict()
        self._offer_due = self._ended = False
        self.on_end = WeakMembers[Queue]()

    async def drain(self) -> None:
        newest = self._pending.newest_id
        if self._drained(newest):
            return
        self._pending.watched = True
        self._drains.append(entry := (newest, self._loop.new_waiter()))
        try:
            await entry[1]
        finally:
            self._drains.remove(entry)

    async def room(self, check_usable: Callable[[], None]) -> None:
        check_usable()
        if self._free_count() > len(self._room):
            return
        turn = object()
        try:
            while True:  # a caller who did not wait may take the place first
                self._room[turn] = waiter = self._loop.new_waiter()
                self._pending.watched = True
                await waiter
                check_usable()
                if self._free_count() > 0:
                    return
        finally:
            del self._room[turn]
            # If this caller does not take the place after all, the next one should.
            if self._room and not self._offer_due and not self._loop.is_closed():
                self._offer_due = True
                self._loop.call_soon(self._offer_room)

    def review(self) -> None:
        """Call this when work has settled or been cancelled, if the pending work is `watched`."""
        for newest, waiter in self._drains:
            if self._drained(newest):
                resolve(waiter)
        if self._room:
            self._offer_room()
        self._pending.watched = bool(self._drains or self._room)

    def end(self) -> None:
        """No more work will be taken, which those who wait for room must hear."""
        self._ended = True
        for queue in self.on_end:
            queue._end_waits()
        self._offer_room()

    def _drained(self, newest: int) -> bool:
        return not 0 < self._pending.oldest_id <= newest

    def _free_count(self) -> int:
        return self._max_pending - self._pending.count

    def _offer_room(self) -> None:
        self._offer_due = False
        free = len(self._room) if self._ended else self._free_count()
        for waiter in itertools.islice(self._room.values(), max(free, 0)):
            resolve(waiter)
