"""What the rest of a runtime knows of its captured functions."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Generic, NamedTuple, Protocol, TypeVar

T = TypeVar("T")


class Turn(NamedTuple):
    """Lets a call of `run` change a function's state between two of its requests."""

    stand_in: int
    """What the requests are ordered by."""
    during: Callable[[], AbstractContextManager[None]]


class Capture(Protocol):
    def _turn_for(self, things: list[object]) -> Turn | None:
        """None unless its state includes one of these."""

    def _held_bytes(self) -> int: ...


class WeakMembers(Generic[T]):
    """Like a `WeakSet`, which raises if one thread adds to it while another goes through it."""

    def __init__(self) -> None:
        self._references: set[weakref.ref[T]] = set()

    def add(self, member: T) -> None:
        self._references.add(weakref.ref(member, self._references.discard))

    def __iter__(self) -> Iterator[T]:
        return (member for each in list(self._references) if (member := each()) is not None)
