"""Remembers what was worked out for a launch, for later launches whose arguments are alike."""

from collections.abc import Iterable
from typing import Any, TypeVar

T = TypeVar("T")

_MOST_ENTRIES = 4096


class Memo(dict[bytes | None, T]):
    """By `fingerprint(named, self.passed)`, which is None for unusual arguments."""

    def __init__(self, passed: Iterable[str]) -> None:
        self.passed = frozenset(passed)
        """The parameters whose exact values do not matter."""
        self._alive: list[object] = []

    def remember(self, mark: bytes | None, named: dict[str, Any], result: T) -> T:
        if mark is not None and mark not in self:
            if len(self) >= _MOST_ENTRIES:
                self.clear()
                self._alive.clear()
            # A fingerprint holds these objects' addresses, which no others may get.
            for name, value in named.items():
                kept = getattr(value, "dtype", None) if name in self.passed else value
                self._alive += name, type(value), kept
            self[mark] = result
        return result
