"""Spins for work that is about to end, rather than let the loop sleep.

How long is decided in `_pump/python/spin_policy.hpp`.
"""

import functools
from collections.abc import Callable

from aiogpu._loops.loop import Loop, Waiter
from aiogpu._pump import Frontend


def allow_spinning(frontend: Frontend, loop: Loop, collect: Callable[[], None]) -> None:
    def spin_once(*, inside_await: bool) -> bool:
        found = True  # so that a Ctrl-C right after the spin leaves no messages behind
        try:
            found = frontend.spin(inside_await)
        finally:
            if found:
                collect()
        return found

    def each_turn() -> None:
        try:
            if not loop.ready_callbacks():
                spin_once(inside_await=False)
        finally:
            if frontend.should_spin_again():
                loop.call_soon(each_turn)

    def spin_in_await(future: Waiter) -> None:
        """Spin inside `await`, if the loop has nothing to run but `each_turn`. It saves a turn."""
        while not future.done() and loop.ready_callbacks() <= 1 and loop.running() is loop.identity:
            if not spin_once(inside_await=True):
                break

    schedule = functools.partial(loop.call_soon, each_turn)
    frontend.allow_spinning(schedule, loop.new_spinning_future, spin_in_await)
