"""Has the threads that call a function, and one that moves its modules, take turns."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from aiogpu._engine.captures import WeakMembers
from aiogpu._libraries.interception.invocation import current
from aiogpu._third_party import torch_state

# A call that takes this long may be waiting for the thread that wants its turn.
_MOST_SECONDS_TO_WAIT = 10.0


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


class Caller(Protocol):
    calls: FairLock

    def depends_on(self, things: list[object]) -> bool: ...


_callers: WeakMembers[Caller] = WeakMembers()
_moving = threading.RLock()
_met: set[Caller] = set()  # by the move under way, which goes on to the module's children


def keep_moves_from(caller: Caller) -> None:
    """`to`, `half` and the like swap a tensor's memory. In mid-operator that faults the device."""
    _callers.add(caller)
    torch_state.wrap_module_moves(_move_between_calls)


def _move_between_calls(module: object, move: Callable[[], Any]) -> Any:
    if current.invocation is not None or not any(each.depends_on([module]) for each in _callers):
        return move()
    with _moving, contextlib.ExitStack() as stack:
        for each in _callers:
            if each not in _met and each.depends_on([module]):
                _met.add(each)
                stack.callback(_met.remove, each)
                stack.enter_context(each.calls.held(_MOST_SECONDS_TO_WAIT))
        return move()
