"""Lays rows of any lengths end to end, for a function with a packed `Axis`.

A request has the same shapes as for a padded axis. The function gets each packed array with its
first two axes merged into one of a *total* of positions. The pump does the same for a replay.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from aiogpu._capture.axes import Axis, padded
from aiogpu._capture.elements import Element, Host
from aiogpu._devices.device import Shape
from aiogpu._devices.graphs import Arrays
from aiogpu._errors import CaptureError
from aiogpu._libraries import ArrayLibrary

T = TypeVar("T")
PACKED = 1
"""Among a signature's free axes, and among a packed array's own."""


class Packing(NamedTuple):
    """Where the rows of a packed batch lie. A captured function gets it as `packing=`.

    Every position belongs to a row. The callers' rows come first, then rows of zeros that fill the
    total, and then empty rows. The arrays are on the device, in the function's own library.
    """

    offsets: Any
    """int32, one more than there are rows: row `i` is `offsets[i]:offsets[i + 1]`."""
    row_ids: Any
    """int64: the row of each position."""
    positions: Any
    """int64: the place of each position in its row."""
    longest: int
    """No row is longer."""


@dataclass(frozen=True, slots=True)
class Packer:
    label: str
    totals: Axis
    longest: int
    max_rows: int
    """Of callers."""
    rows: int
    """How many the function always gets. It is no total, so a result's size tells its kind."""
    is_packed: tuple[bool, ...]
    """For each of the function's arrays."""

    @classmethod
    def of(cls, label: str, axis: Axis, max_rows: int, is_packed: Sequence[bool]) -> "Packer":
        below = [each for each in axis.sizes if each < max_rows * axis.longest]
        totals = axis.sizes[: len(below) + 1]  # no batch could need the others
        most_padding = int(np.diff(totals, prepend=0).max())
        rows = max_rows + -(-most_padding // axis.longest)
        while rows in totals:
            rows += 1
        return cls(label, Axis(*totals), axis.longest, max_rows, rows, (*is_packed,))

    def elements(self, library: ArrayLibrary) -> list[Element]:
        """Those of a `Packing`'s arrays."""
        return [Element(np.dtype(name), name, library) for name in ("int32", "int64", "int64")]

    def shapes(self, total: int) -> list[Shape]:
        return [(self.rows + 1,), (total,), (total,)]

    def arrays(self, lengths: Sequence[int]) -> list[Host]:
        """Those of the `Packing` for a batch with such rows."""
        used = sum(lengths)
        total = padded(self.totals, used)
        spare = used + self.longest * np.arange(1, self.rows - len(lengths) + 1)
        offsets = np.concatenate([np.cumsum([0, *lengths]), spare.clip(max=total)])
        row_ids = np.arange(self.rows).repeat(np.diff(offsets))
        return [offsets.astype(np.int32), row_ids, np.arange(total) - offsets[row_ids]]

    def is_by_position(self, index: int, shape: Shape, total: int) -> bool:
        """Or else that result is by row."""
        if shape[:1] not in ((total,), (self.rows,)):
            raise CaptureError(
                f"{self.label}: with a packed Axis, axis 0 of every result must be the positions "
                f"or the rows, but result {index} has the shape {shape} for {total} positions in "
                f"{self.rows} rows. There are len(packing.offsets) - 1 rows."
            )
        return shape[0] == total

    def call(
        self,
        arrays: Arrays,
        function: Callable[[list[Any]], tuple[T, list[Any]]],
        inputs: list[Any],
        lengths: list[int],
    ) -> tuple[T, list[Any]]:
        """A plain call for rows of these lengths. Its inputs and results are padded, not packed."""
        wholes: list[Any] = []
        for part in self._parts(lengths):
            packing = list(map(arrays.upload, self.arrays(lengths[part])))
            rows, used, total = len(lengths[part]), sum(lengths[part]), len(packing[1])
            places = packing[1][:used] + part.start, packing[2][:used].copy()
            given = []
            for array, is_packed in zip(inputs, self.is_packed, strict=True):
                own = array[places if is_packed else part]
                shape = (total if is_packed else self.rows, *own.shape[1:])
                given.append(batch := arrays.empty(shape, own.dtype))
                batch[: len(own)] = own
                batch[len(own) :] = 0 if is_packed or not rows else own[-1]
            form, results = function(given + packing)
            for index, result in enumerate(results):
                by_position = self.is_by_position(index, result.shape, total)
                if not part.start:
                    outer = inputs[self.is_packed.index(True)].shape[: 1 + by_position]
                    wholes.append(arrays.empty((*outer, *result.shape[1:]), result.dtype))
                where, count = (places, used) if by_position else (part, rows)
                wholes[index][where] = result[:count]
        return form, wholes

    def _parts(self, lengths: Sequence[int]) -> Iterator[slice]:
        """As many rows at a time as a batch holds."""
        start = used = 0
        for row, length in enumerate(lengths):
            if row - start == self.max_rows or used + length > self.totals.sizes[-1]:
                yield slice(start, row)
                start, used = row, 0
            used += length
        yield slice(start, len(lengths))
