"""Bounds the memory of the requests in progress, which `max_pending` cannot: it counts GPU work."""

import contextlib
from collections.abc import Callable, Iterator

import aiogpu

BUDGET = 128 << 20
# Requests up to this size have as much again to themselves, so that large ones never shut them out.
SMALL = 256 << 10


class Admission:
    def __init__(self) -> None:
        self._used = 0

    @contextlib.contextmanager
    def request(self) -> Iterator[Callable[[int], None]]:
        """Gives a function that reserves more bytes for this request, or raises `Overloaded`."""
        reserved = 0

        def reserve(size: int) -> None:
            nonlocal reserved
            if self._used + size > BUDGET * (2 if reserved + size <= SMALL else 1):
                raise aiogpu.Overloaded("Too many requests are in progress.")
            reserved += size
            self._used += size

        try:
            yield reserve
        finally:
            self._used -= reserved
