"""The arrays behind a `Slots`, with a row for each slot, and what calls do about them.

After the callers' rows come some for warm-ups and checks, and then one for padding.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiogpu._capture.elements import Element, Host
from aiogpu._capture.memory.regions import Region
from aiogpu._devices.device import Device
from aiogpu._devices.graphs import Range
from aiogpu._work.named import Holder

CHECK_ROWS = 4
SPARE_ROWS = CHECK_ROWS + 1


@dataclass(frozen=True, slots=True)
class Column:
    name: str
    element: Element
    rows: Any
    first: Any
    """Both are the device's own arrays. This is one row: the state in which a caller begins."""

    def range_of(self, start: int, count: int) -> Range:
        return self.rows.data.ptr + start * self.first.nbytes, count * self.first.nbytes


class Table(Holder):
    def __init__(self, device: Device, count: int, columns: list[Column], progress: Host) -> None:
        self._device, self._count, self._columns = device, count, columns
        self._progress = progress
        """A word in pinned memory for each row. See `SlotFaults`."""
        self._held = {each.name: each.element.wrap(each.rows) for each in columns}
        self._in_use = 0

    def _regions(self, start: int, count: int) -> list[Region]:
        return [
            Region(*each.range_of(start, count), f"slots[{each.name!r}]", each.element, False, ())
            for each in self._columns
        ]


class SlotRows:
    """What a function that takes a slot needs of the table. Its methods may block."""

    def __init__(self, table: Table, leaf: int) -> None:
        """`leaf` tells which of the function's arrays holds the slots."""
        self.table, self.leaf, self.progress = table, leaf, table._progress
        self._count, self._columns = table._count, table._columns
        self.whole = table._regions(0, self._count + SPARE_ROWS)
        self.of_callers = table._regions(0, self._count)
        self.of_checks = table._regions(self._count, CHECK_ROWS)
        self.of_other_checks = table._regions(self._count + 1, CHECK_ROWS - 1)
        # One array's spare rows stand for all, since every function of the table names the same.
        self.spare = table._regions(self._count, SPARE_ROWS)[:1]

    @property
    def has_callers(self) -> bool:
        return self.table._in_use > 0

    def for_a_check(self, arguments: list[Host], *, goes_on: bool = False) -> list[Host]:
        """The same arguments with spare slots, which are as new unless the check `goes_on`."""
        for each in () if goes_on else self._columns:
            each.rows[self._count : self._count + CHECK_ROWS] = each.first
        slots = self._count + np.arange(len(arguments[self.leaf])) % CHECK_ROWS
        return [slots if index == self.leaf else each for index, each in enumerate(arguments)]

    def set_padding_aside(self, slots: Any) -> None:
        """Rows that no request fills repeat the last, and no slot is twice in a batch otherwise."""
        if len(slots) > 1:
            padding = self._count + CHECK_ROWS
            slots[1:] = np.where(slots[1:] == slots[:-1], padding, slots[1:])
            for each in self._columns:
                each.rows[padding] = each.first

    @contextlib.contextmanager
    def undoing_failures(self, slots: Any) -> Iterator[None]:
        """For a call that may raise halfway, after which each of its requests is tried alone."""
        slots = slots.copy()
        saved = [each.rows[slots] for each in self._columns]
        try:
            yield
        except BaseException:
            for each, rows in zip(self._columns, saved, strict=True):
                each.rows[slots] = rows
            raise
