"""Gets device memory for an operation without blocking the loop, and without losing its turn."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from aiogpu._devices.device import Shape
from aiogpu._loops.asyncio_loop import LaunchFuture
from aiogpu._pump import Mode, Ticket, Verdict, Work
from aiogpu._runtime.engine import Admission, Engine
from aiogpu._runtime.outcomes import out_of_memory
from aiogpu._work.arrays import Array

_BYTE = np.dtype(np.uint8)


def produce(
    engine: Engine,
    admission: Admission,
    label: str,
    shape: Shape,
    dtype: np.dtype[Any],
    source: Array | None,
    write: Callable[[Work, Array], None],
) -> LaunchFuture[Any]:
    """Queue work that `write`s a new device array, perhaps from `source`, and resolves to it."""
    keep, external = ([], ()) if source is None else ([source.owner], source.external)

    def work_for(array: Any) -> Work:
        work, target = Work(label), engine.device.describe(array)
        assert target is not None
        write(work, target)
        return work

    def proceed(ticket: Ticket, array: Any) -> None:
        admission.mark(work := work_for(array))
        ticket.result = array
        engine.frontend.amend(ticket, work)
        engine.frontend.resume(ticket, Verdict.PROCEED, 0, engine.device.default_stream)

    if (array := engine.device.memory.allocate_cached(shape, dtype)) is not None:
        future = engine.submit(admission, work_for(array), keep, external)
        future._ticket.result = array
        return future
    placeholder = Work(label)
    if source is not None:
        source.record_access(placeholder, Mode.READ)
    future = engine.submit(admission, placeholder, keep, external, held=True)
    _allocate_later(engine, future._ticket, shape, dtype, proceed)
    return future


def supply_scratch(engine: Engine, ticket: Ticket, nbytes: int) -> None:
    """Allocate for a launch's large host arrays, but only once it has a stream.

    That bounds this memory by the number of streams rather than by the length of the queue.
    """
    if not nbytes:
        return

    def proceed(ticket: Ticket, array: Any, cached: bool = False) -> None:
        scratch = engine.device.describe(array)
        assert scratch is not None
        ticket.keep = [ticket.keep, array]
        # The pool hands out memory that work on the allocating stream may still be using.
        last_users = engine.device.caller_streams() if cached else engine.device.default_stream
        engine.frontend.resume(ticket, Verdict.PROCEED, scratch.address, last_users)

    def on_grant(ticket: Ticket, _stream: int) -> None:
        if (array := engine.device.memory.allocate_cached((nbytes,), _BYTE)) is not None:
            proceed(ticket, array, cached=True)
        else:
            _allocate_later(engine, ticket, (nbytes,), _BYTE, proceed)

    ticket.on_grant = on_grant


def _allocate_later(
    engine: Engine,
    ticket: Ticket,
    shape: Shape,
    dtype: np.dtype[Any],
    proceed: Callable[[Ticket, Any], None],
) -> None:
    def allocate() -> Any:
        return None if ticket.cancel_requested else engine.device.memory.allocate(shape, dtype)

    engine.allocators.submit(
        allocate,
        functools.partial(_allocated, engine, ticket, math.prod(shape) * dtype.itemsize, proceed),
    )


def _allocated(
    engine: Engine,
    ticket: Ticket,
    nbytes: int,
    proceed: Callable[[Ticket, Any], None],
    array: Any,
    error: BaseException | None,
) -> None:
    if ticket.cancel_requested or ticket.reaped:
        engine.frontend.resume(ticket, Verdict.DROP, 0, ())
    elif error is not None:
        engine.fail(ticket, out_of_memory(ticket.label, nbytes, error))
    else:
        proceed(ticket, array)
