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


def shielded_task(future: Any, *, within: Any) -> "asyncio.Task[Any] | None":
    """One that is in a shield, and that cancelling `future` would cancel.

    Only the scopes that were entered inside the scope `within` count.
    """
    if not isinstance(future, asyncio.Task):
        gathered = getattr(future, "_children", ())
        return next(filter(None, (shielded_task(each, within=within) for each in gathered)), None)
    scope = innermost_scope(future)
    while scope is not within and scope is not None:
        if scope.shield:
            return future
        scope = scope._parent_scope
    return shielded_task(future._fut_waiter, within=within)  # type: ignore[attr-defined]


def call_after_next_step(task: "asyncio.Task[Any]", callback: Callable[[], None]) -> None:
    """Call back once the task has been resumed and has reached another `await`, or its end."""
    awaited = task._fut_waiter  # type: ignore[attr-defined]
    if awaited is None:
        task.get_loop().call_soon(callback)
    else:  # callbacks run in order, and the task's own came first
        awaited.add_done_callback(lambda _: callback())
