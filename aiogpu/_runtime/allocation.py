"""Gets device memory for an operation without blocking the loop, and without losing its turn."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from aiogpu._devices.device import Shape
from aiogpu._loops.asyncio_loop import LaunchFuture
from aiogpu._pump import Mode, Work
from aiogpu._runtime.admission import Admission
from aiogpu._runtime.engine import Engine
from aiogpu._runtime.held import Held
from aiogpu._runtime.outcomes import out_of_memory
from aiogpu._work.arrays import Array, External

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
        work = Work(label)
        write(work, _describe(engine, array))
        return work

    if (array := engine.device.memory.allocate_cached(shape, dtype)) is not None:
        return engine.submit(admission, work_for(array), keep, external, result=array)

    def allocated(array: Any) -> None:
        admission.mark(work := work_for(array))
        held.amend(work)
        held.proceed(array, after=engine.device.default_stream)

    placeholder = Work(label)
    if source is not None:
        source.record_access(placeholder, Mode.READ)
    future = engine.submit(admission, placeholder, keep, external, held=True)
    held = engine.held(future)
    _allocate_in_worker(engine, held, shape, dtype, allocated)
    return future


def supply_scratch(engine: Engine, held: Held, nbytes: int) -> None:
    """Allocate for a launch's large host arrays, but only once it has a stream.

    That bounds this memory by the number of streams rather than by the length of the queue.
    """

    def proceed(last_users: External, array: Any) -> None:
        held.keep(array)
        held.proceed(scratch=_describe(engine, array).address, after=last_users)

    def allocate(_stream: int) -> None:
        # The pool hands out memory that work on the allocating stream may still be using.
        device = engine.device
        if (array := device.memory.allocate_cached((nbytes,), _BYTE)) is not None:
            proceed(device.caller_streams(), array)
        else:
            then = functools.partial(proceed, device.default_stream)
            _allocate_in_worker(engine, held, (nbytes,), _BYTE, then)

    held.on_grant(allocate)


def _allocate_in_worker(
    engine: Engine, held: Held, shape: Shape, dtype: np.dtype[Any], then: Callable[[Any], None]
) -> None:
    def allocate() -> Any:
        try:
            return engine.device.memory.allocate(shape, dtype)
        except MemoryError as error:
            nbytes = math.prod(shape) * dtype.itemsize
            raise out_of_memory(held.ticket.label, nbytes, error) from error.with_traceback(None)

    held.in_worker(engine.allocators, allocate, then)


def _describe(engine: Engine, array: Any) -> Array:
    described = engine.device.describe(array)
    assert described is not None
    return described
