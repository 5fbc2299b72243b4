"""Decides which of the calls without graphs form the next batch."""

import heapq
import threading
from dataclasses import dataclass

from aiogpu._capture.settings import CallShape
from aiogpu._engine.held import Held
from aiogpu._pump import MAX_SKIPS
from aiogpu._work.arrays import Array


@dataclass(slots=True, eq=False)
class Call:
    held: Held
    shape: CallShape
    priority: int
    tag: str | None

    @property
    def arguments(self) -> list[Array]:
        """Only the ticket holds them, so that a cancel releases them."""
        arguments: list[Array] = self.held.ticket.keep[0]
        return arguments


class WaitingCalls:
    """A fair queue: a call's round is the one after its tag's last, and low rounds go first."""

    def __init__(self, max_batch: int) -> None:
        self._max_batch = max_batch
        self._lock = threading.Lock()
        # A heap of (round, id, call) for each priority and shape.
        self._heaps: dict[tuple[int, object], list[tuple[int, int, Call]]] = {}
        # For each tag that has calls here: the round of its last one, and how many there are.
        self._tags: dict[str | None, tuple[int, int]] = {}

    def __len__(self) -> int:
        with self._lock:
            return sum(not call.held.unwanted for heap in self._heaps.values() for *_, call in heap)

    def add(self, call: Call) -> None:
        key = call.priority, (call.shape.family, call.shape.padded_length)
        with self._lock:
            current = min((heap[0][0] for heap in self._heaps.values()), default=0)
            last, count = self._tags.get(call.tag, (current - 1, 0))
            self._tags[call.tag] = last + 1, count + 1
            heapq.heappush(self._heaps.setdefault(key, []), (last + 1, call.held.ticket.id, call))

    def take_batch(self) -> list[Call]:
        """The most urgent calls of one shape, unless others have been waiting far longer."""

        def rank(key: tuple[int, object]) -> int:
            return self._heaps[key][0][0] + key[0] * MAX_SKIPS * self._max_batch

        with self._lock:
            if not self._heaps:
                return []
            heap = self._heaps[key := min(self._heaps, key=rank)]
            calls, rows = list[Call](), 0
            while heap and (not calls or rows + heap[0][2].shape.rows <= self._max_batch):
                *_, call = heapq.heappop(heap)
                last, count = self._tags.pop(call.tag)
                if count > 1:
                    self._tags[call.tag] = last, count - 1
                calls.append(call)
                rows += call.shape.rows
            if not heap:
                del self._heaps[key]
            return calls
