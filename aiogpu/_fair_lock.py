"""A lock that a thread cannot take again ahead of one that waits."""

import contextlib
import threading
from collections.abc import Iterator


class FairLock:
    """Reentrant. With a plain lock, steady calls would keep a recording waiting for seconds."""

    def __init__(self) -> None:
        self._lock, self._next_in_line = threading.Lock(), threading.Lock()
        self._owner: int | None = None

    @contextlib.contextmanager
    def held(self, timeout: float = -1) -> Iterator[None]:
        """After `timeout`, the block runs without it."""
        if self._owner == threading.get_ident() or not self._acquire(timeout):
            yield
            return
        try:
            self._owner = threading.get_ident()
            yield
        finally:
            self._owner = None
            self._lock.release()

    def _acquire(self, timeout: float) -> bool:
        if not self._next_in_line.acquire(timeout=timeout):
            return False
        try:
            return self._lock.acquire(timeout=timeout)
        finally:
            self._next_in_line.release()
