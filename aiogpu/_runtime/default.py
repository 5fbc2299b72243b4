"""The functions that use the current runtime, and the default one that opens and closes itself."""

import contextlib
import os
from collections.abc import AsyncGenerator
from typing import Any

from aiogpu._loops import running_identity
from aiogpu._loops.asyncio_loop import LaunchFuture
from aiogpu._program.module import Arguments, Dimensions
from aiogpu._runtime import registry
from aiogpu._runtime.engine import Priority
from aiogpu._runtime.lifecycle import ABORT_TIMEOUT, Lifecycle
from aiogpu._runtime.operations import After
from aiogpu._runtime.runtime import Runtime

_defaults: dict[object, tuple[Runtime, AsyncGenerator[None, None]]] = {}


def launch(
    kernel: Any,
    args: Arguments = (),
    *,
    size: Dimensions = None,
    grid: Dimensions = None,
    block: Dimensions = None,
    shared_mem: int = 0,
    priority: Priority = "normal",
    after: After = (),
) -> LaunchFuture[None]:
    """`Runtime.launch` on the current runtime: see `current_runtime`."""
    return _current().launch(
        kernel,
        args,
        size=size,
        grid=grid,
        block=block,
        shared_mem=shared_mem,
        priority=priority,
        after=after,
    )


async def current_runtime() -> Runtime:
    """The enclosing runtime, else the one open on this loop, else a default.

    The default opens at its first use and closes when the loop shuts down.
    """
    runtime = _current()
    assert runtime._lifecycle is not None
    if not runtime._engine.started:
        await runtime._lifecycle.wait_until_open()
    return runtime


def _current() -> Runtime:
    loop = running_identity()
    if (runtime := registry.find(loop)) is not None:
        return runtime
    if (default := _defaults.get(loop)) is not None and not default[0]._engine.stopped:
        return default[0]

    runtime = Runtime()
    keeper = _close_with_loop(loop, runtime, runtime._begin_opening())
    with contextlib.suppress(StopIteration):
        keeper.asend(None).send(None)
    for key, (other, _) in _defaults.copy().items():
        if key is loop or (other._engine.stopped and other._engine.loop.is_closed()):
            _retire(key)
    _defaults[loop] = runtime, keeper
    return runtime


def _retire(loop: object) -> None:
    """Forget a default that has stopped. Loops complain of a generator that is just dropped."""
    _, keeper = _defaults.pop(loop, (None, None))
    if keeper is not None:
        with contextlib.suppress(StopIteration, RuntimeError):  # the latter if it is closing
            keeper.aclose().send(None)


async def _close_with_loop(
    loop: object, runtime: Runtime, lifecycle: Lifecycle
) -> AsyncGenerator[None, None]:
    # Loops close their unfinished async generators when they shut down. Unlike a task, this one
    # does not show in all_tasks(), where it would hang those who wait for every task.
    try:
        yield
    finally:
        try:
            await lifecycle.close(ABORT_TIMEOUT, drop=True)
        finally:
            if _defaults.get(loop, (None,))[0] is runtime:
                _defaults.pop(loop, None)


_inherited: list[object] = []


def _forget_in_child() -> None:
    _inherited.extend(_defaults.values())  # collecting a keeper would wake the parent's loop
    _defaults.clear()


os.register_at_fork(after_in_child=_forget_in_child)
