"""Gets device memory for an operation without blocking the loop, and without losing its turn."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from aiogpu._devices.device import Shape
from aiogpu._engine.admission import Admission
from aiogpu._engine.engine import Engine
from aiogpu._engine.held import Held
from aiogpu._engine.outcomes import out_of_memory
from aiogpu._loops.asyncio_loop import LaunchFuture
from aiogpu._pump import Mode, Work
from aiogpu._work.arrays import Array, External
from aiogpu._work.binding import Uses

Layout = tuple[Shape, np.dtype[Any]]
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
    placeholder, uses = Work(label), Uses(engine.device)
    if source is not None:
        uses.add(source, None)
        source.record_access(placeholder, Mode.READ)
        if not source.on_device:
            source.record_use(placeholder, writes=False)

    def build(arrays: list[Any]) -> tuple[Work, object]:
        work = Work(label)
        write(work, _describe(engine, arrays[0]))
        return work, arrays[0]

    return produce_several(engine, admission, placeholder, uses, [(shape, dtype)], build)


def produce_several(
    engine: Engine,
    admission: Admission,
    placeholder: Work,
    uses: Uses,
    layouts: Sequence[Layout],
    build: Callable[[list[Any]], tuple[Work, object]],
) -> LaunchFuture[Any]:
    """Queue the work that `build` makes for new device arrays, and resolve to the result it gives.

    That result must keep the arrays alive. If they cannot be had at once, `placeholder` keeps the
    turn meanwhile.
    """
    arrays = [engine.device.memory.allocate_cached(*layout) for layout in layouts]
    if all(each is not None for each in arrays):
        work, result = build(arrays)
        return engine.submit(admission, work, uses.keep, uses.external, result=result)

    def allocated(arrays: list[Any]) -> None:
        work, result = build(arrays)
        admission.mark(work)
        held.amend(work)
        held.proceed(result, after=engine.device.default_stream)

    future = engine.submit(admission, placeholder, uses.keep, uses.external, held=True)
    held = engine.held(future)
    _allocate_in_worker(engine, held, layouts, allocated)
    return future


def supply_scratch(engine: Engine, held: Held, nbytes: int) -> None:
    """Allocate for an operation's large host arrays, but only once it has a stream.

    That bounds this memory by the number of streams rather than by the length of the queue.
    """

    def proceed(last_users: External, arrays: list[Any]) -> None:
        held.keep(arrays)
        held.proceed(scratch=_describe(engine, arrays[0]).address, after=last_users)

    def allocate(_stream: int) -> None:
        # The pool hands out memory that work on the allocating stream may still be using.
        device = engine.device
        if (array := device.memory.allocate_cached((nbytes,), _BYTE)) is not None:
            proceed(device.caller_streams(), [array])
        else:
            then = functools.partial(proceed, device.default_stream)
            _allocate_in_worker(engine, held, [((nbytes,), _BYTE)], then)

    held.on_grant(allocate)


def _allocate_in_worker(
    engine: Engine, held: Held, layouts: Sequence[Layout], then: Callable[[list[Any]], None]
) -> None:
    def allocate(shape: Shape, dtype: np.dtype[Any]) -> Any:
        try:
            return engine.device.memory.allocate(shape, dtype)
        except MemoryError as error:
            nbytes = math.prod(shape) * dtype.itemsize
            raise out_of_memory(held.ticket.label, nbytes, error) from error.with_traceback(None)

    held.in_worker(engine.allocators, lambda: [allocate(*each) for each in layouts], then)


def _describe(engine: Engine, array: Any) -> Array:
    described = engine.device.describe(array)
    assert described is not None
    return described
