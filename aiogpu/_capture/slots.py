"""`Slots`: state for each caller of a captured function, and the queue for a free slot."""

import collections
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import numpy as np

from aiogpu._capture.elements import Element
from aiogpu._capture.signature import as_number
from aiogpu._capture.table import SPARE_ROWS, Column, Table
from aiogpu._checks import check_count
from aiogpu._engine.engine import Engine
from aiogpu._errors import ArgumentError, Overloaded
from aiogpu._loops.asyncio_loop import LaunchFuture
from aiogpu._loops.loop import Waiter, resolve
from aiogpu._pump import SlotHandle
from aiogpu._work.arrays import Array
from aiogpu._work.transfers import require_array

Write = Callable[[Array, Any], LaunchFuture[Any]]
"""Queues a copy of any array into a device array, or with None into a new one."""
_NUMBERS = (bool, int, float, complex, np.generic)


@dataclasses.dataclass(frozen=True, slots=True)
class SlotsStats:
    count: int
    in_use: int
    waiting: int
    """Callers that wait for a free slot."""


class Slot(SlotHandle):
    """One caller's rows of a `Slots`. Pass it to a captured function. `index` is the rows'."""

    def __repr__(self) -> str:
        return f"<aiogpu.Slot {self.index}{'' if self._is_open else ', closed'}>"


class Slots(Table):
    """Device arrays with a row for each caller. Get them with `await gpu.slots(...)`."""

    def __init__(
        self, engine: Engine, write: Write, count: int, columns: list[Column], progress: Any
    ) -> None:
        super().__init__(engine.device, count, columns, progress)
        self._engine, self._write = engine, write
        self._free = collections.deque(range(count))
        self._waiters: collections.OrderedDict[Waiter, None] = collections.OrderedDict()
        self._handed: dict[Waiter, int] = {}
        engine.waiters.on_end.add(self)

    def __getitem__(self, name: str) -> Any:
        """That array. Axis 0 has the slots, and then some spare rows."""
        return self._held[name]

    def stats(self) -> SlotsStats:
        """Any thread may ask."""
        return SlotsStats(self._count, self._in_use, len(self._waiters))

    @contextlib.asynccontextmanager
    async def open(self, /, **values: Any) -> AsyncIterator[Slot]:
        """Wait for a free slot, and give it with the first state, or with `values`, in its rows.

        Raises `Overloaded` if `max_pending` callers are waiting already.
        """
        sources = self._sources(values)
        index, slot = await self._take(), None
        try:
            # These follow the last steps of the slot's earlier caller, which may still be running.
            pairs = zip(sources, self._columns, strict=True)
            writes = [self._write(source, column.rows[index, ...]) for source, column in pairs]
            for each in writes:
                await each
            self._progress[index] = 0
            rows = [each.range_of(index, 1) for each in self._columns]
            slot = Slot(index, id(self), rows, self._progress[index:].ctypes.data)
            yield slot
        finally:
            if slot is not None:
                slot._is_open = False
            self._give_back(index)

    def __repr__(self) -> str:
        return f"<aiogpu.Slots {self._in_use} of {self._count} in use: {', '.join(self._held)}>"

    def _sources(self, values: Mapping[str, Any]) -> list[Array]:
        for name in values.keys() - self._held.keys():
            raise ArgumentError(f"open: there is no array {name!r}, only {', '.join(self._held)}.")
        sources = []
        for column in self._columns:
            where, value = f"open: {column.name}", values.get(column.name, column.first)
            if isinstance(value, _NUMBERS):
                value = np.full(column.first.shape, as_number(where, value, column.element))
            elif isinstance(value, np.ndarray) and not self._free:
                value = value.copy()  # another task may refill it during the wait
            array = require_array(self._device, value, where, on_device=None, strided=True)
            found = column.element.name if value is column.first else Element.of(array, None).name
            if (found, array.shape) != (column.element.name, column.first.shape):
                raise ArgumentError(
                    f"{where} is {found} of the shape {array.shape}, but a slot holds "
                    f"{column.element.name} of the shape {column.first.shape}."
                )
            sources.append(_as_stored(array, column.element))
        return sources

    async def _take(self) -> int:
        engine = self._engine
        engine.check_usable("open")
        if self._free:
            self._in_use += 1
            return self._free.popleft()
        if len(self._waiters) >= engine.options.max_pending:
            raise Overloaded(
                f"open: {len(self._waiters)} callers wait for a slot, which is max_pending. Shed "
                "load, or make more slots."
            )
        self._waiters[waiter := engine.loop.new_waiter()] = None
        try:
            await waiter
            engine.check_usable("open")
            return self._handed.pop(waiter)
        finally:
            self._waiters.pop(waiter, None)
            if waiter in self._handed:  # just as it was cancelled
                self._give_back(self._handed.pop(waiter))

    def _give_back(self, index: int) -> None:
        if self._waiters:
            waiter, _ = self._waiters.popitem(last=False)
            self._handed[waiter] = index
            resolve(waiter)
        else:
            self._in_use -= 1
            self._free.append(index)

    def _end_waits(self) -> None:
        for waiter in list(self._waiters):
            resolve(waiter)


async def new_slots(
    gpu: Any, engine: Engine, write: Write, count: object, first: Mapping[str, Any]
) -> Slots:
    count = check_count("slots: count", count, most=2**24)
    if not first:
        raise ArgumentError("slots: pass each caller's first state, as in length=np.int64(0).")
    arrays = {
        name: require_array(
            engine.device,
            np.asarray(v) if isinstance(v, _NUMBERS) else v,
            f"slots: {name}",
            on_device=None,
            strided=True,
        )
        for name, v in first.items()
    }
    elements = {name: Element.of(arrays[name], v) for name, v in first.items()}
    # A number says nothing of the function's library, so it follows the arrays.
    libraries = [elements[name].library for name, v in first.items() if not isinstance(v, _NUMBERS)]
    columns, copies = [], {}
    for name, array in arrays.items():
        if not array.nbytes:
            raise ArgumentError(f"slots: {name} is empty.")
        copies[name] = write(_as_stored(array, elements[name]), None)
    for name, element in elements.items():
        if libraries and isinstance(first[name], _NUMBERS):
            element = dataclasses.replace(element, library=libraries[0])
        row = await copies[name]
        rows = await gpu.zeros((count + SPARE_ROWS, *row.shape), row.dtype)
        columns.append(Column(name, element, rows, row))
    return Slots(
        engine, write, count, columns, await gpu.empty_pinned(count + SPARE_ROWS, np.uint64)
    )


def _as_stored(array: Array, element: Element) -> Array:
    if not array.dtype.isnative:
        return array
    return dataclasses.replace(array, dtype=element.dtype, dtype_name="")
