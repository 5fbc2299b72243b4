"""Has the threads that call a function, and one that moves its modules, take turns."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, Protocol

from aiogpu._engine.captures import WeakMembers
from aiogpu._fair_lock import FairLock
from aiogpu._libraries.interception.invocation import current
from aiogpu._third_party import torch_state

# A call that takes this long may be waiting for the thread that wants its turn.
_MOST_SECONDS_TO_WAIT = 10.0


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
