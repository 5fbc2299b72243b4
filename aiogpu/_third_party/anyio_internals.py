"""Tells whether another task is inside one of anyio's shields.

Starlette and FastAPI shield their threads and their cleanup, and `Task.cancel` ignores shields.
Cancelling through an anyio scope would respect them, but it repeats at every `await`, and so
breaks the `finally: await connection.close()` of plain asyncio code. One cancel that waits for the
shield to end suits both. Neither library has a public way to time that, so the private names are
all in this file, where a missing one raises.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from anyio._backends._asyncio import _task_states


def innermost_scope(task: "asyncio.Task[Any]") -> Any:
    state = _task_states.get(task)
    return None if state is None else state.cancel_scope


def is_shielded(task: "asyncio.Task[Any]", *, within: Any) -> bool:
    """Only the scopes that the task entered inside the scope `within` count."""
    scope = innermost_scope(task)
    while scope is not within and scope is not None:
        if scope.shield:
            return True
        scope = scope._parent_scope
    return False


def call_after_next_step(task: "asyncio.Task[Any]", callback: Callable[[], None]) -> None:
    """Call back once the task has been resumed and has reached another `await`, or its end."""
    awaited = task._fut_waiter  # type: ignore[attr-defined]
    if awaited is None:
        task.get_loop().call_soon(callback)
    else:  # callbacks run in order, and the task's own came first
        awaited.add_done_callback(lambda _: callback())
