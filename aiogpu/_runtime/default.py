"""The functions that use the current runtime, and the default one that opens and closes itself."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from aiogpu._engine.admission import After, Priority
from aiogpu._engine.lifecycle import ABORT_TIMEOUT
from aiogpu._loops import running_identity
from aiogpu._loops.asyncio_loop import LaunchFuture
from aiogpu._program.module import Arguments, Dimensions, GridFunction
from aiogpu._runtime import registry
from aiogpu._runtime.runtime import Runtime


def launch(
    kernel: Any,
    args: Arguments = (),
    *,
    size: Dimensions = None,
    grid: Dimensions | GridFunction = None,
    block: Dimensions = None,
    shared_mem: int = 0,
    cooperative: bool = False,
    cluster: Dimensions = None,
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
        cooperative=cooperative,
        cluster=cluster,
        priority=priority,
        after=after,
    )


async def current_runtime() -> Runtime:
    """The enclosing runtime, else the one open on this loop, else a default.

    The default opens at its first use and closes when the loop shuts down.
    """
    runtime = _current()
    await runtime._wait_until_open()
    return runtime


def _current() -> Runtime:
    runtime: Runtime | None = registry.find(running_identity())
    if runtime is None:
        runtime = Runtime()
        entry = runtime._begin_opening()
        entry.runtime, entry.closer = runtime, _close_with_loop(entry)
        with contextlib.suppress(StopIteration):
            entry.closer.asend(None).send(None)
    return runtime


async def _close_with_loop(entry: registry.Entry) -> AsyncGenerator[None, None]:
    # Loops close their unfinished async generators when they shut down. Unlike a task, this one
    # does not show in all_tasks(), where it would hang those who wait for every task.
    try:
        yield
    finally:
        try:
            await entry.lifecycle.close(ABORT_TIMEOUT, drop=True)
        finally:
            registry.leave(entry)
