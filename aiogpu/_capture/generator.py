"""Takes back the random numbers that a function drew before it was refused."""

import contextlib
from collections.abc import Iterator

from aiogpu._libraries import LIBRARIES, ArrayLibrary


class Draws:
    """Other threads share the generator, and taking back their draws would repeat them.

    So it is put back only if it moved in several calls of the function, and never in between.
    """

    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal
        self._first: dict[ArrayLibrary, bytes] = {}
        self._last = self._first
        self._calls_that_drew = 0
        self._is_shared = False

    @contextlib.contextmanager
    def during_call(self) -> Iterator[None]:
        before = self._state()
        self._is_shared |= bool(self._first) and before != self._last
        self._first = self._first or before
        yield
        self._last = self._state()
        self._calls_that_drew += self._last != before

    def take_back(self) -> None:
        if self._calls_that_drew > 1 and not self._is_shared and self._state() == self._last:
            for library, state in self._first.items():
                library.set_random_state(state, self._ordinal)

    def _state(self) -> dict[ArrayLibrary, bytes]:
        states = {each: each.random_state(self._ordinal) for each in LIBRARIES}
        return {library: state for library, state in states.items() if state is not None}
