"""Takes back the random numbers that a function drew from PyTorch before it was refused."""

import contextlib
from collections.abc import Iterator
from typing import Any


class Draws:
    """Other threads share the generator, and taking back their draws would repeat them.

    So it is put back only if it moved in several calls of the function, and never in between.
    """

    def __init__(self, generator: Any) -> None:
        self._generator = generator
        self._first = self._last = self._state()
        self._calls_that_drew = 0
        self._is_shared = False

    @contextlib.contextmanager
    def during_call(self) -> Iterator[None]:
        self._is_shared |= not self._is_at(self._last)
        before = self._state()
        yield
        self._calls_that_drew += not self._is_at(before)
        self._last = self._state()

    def take_back(self) -> None:
        if self._calls_that_drew > 1 and not self._is_shared and self._is_at(self._last):
            self._generator.set_state(self._first)

    def _state(self) -> Any:
        return None if self._generator is None else self._generator.get_state()

    def _is_at(self, state: Any) -> bool:
        return state is None or bool(state.equal(self._state()))
