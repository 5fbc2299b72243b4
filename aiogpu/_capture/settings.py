"""How the calls of a captured function are joined and padded, checked."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiogpu._checks import check_count
from aiogpu._devices.device import Shape
from aiogpu._errors import ArgumentError

_MOST_COPIES = 128


@dataclass(frozen=True, slots=True)
class CallShape:
    rows: int
    """1 without `max_batch`."""
    length: int
    """Its longest axis 1, and 1 without `lengths`."""
    padded_length: int
    family: tuple[Shape, ...]
    """The arguments' shapes, with -1 for rows and lengths. Each family has graphs of its own."""


@dataclass(frozen=True, slots=True)
class Settings:
    max_batch: int | None
    lengths: tuple[int, ...]
    copies: int
    check: bool
    eager: bool

    @classmethod
    def checked(
        cls, max_batch: Any, lengths: Any, copies: Any, check: Any, eager: Any
    ) -> "Settings":
        if lengths is not None and (
            not isinstance(lengths, Sequence | np.ndarray) or not len(lengths)
        ):
            raise ArgumentError(f"capture: lengths is {lengths!r}. Pass some, as in (32, 128).")
        return cls(
            None if max_batch is None else check_count("capture: max_batch", max_batch, most=2**20),
            ()
            if lengths is None
            else tuple(sorted({check_count("capture: a length", n, most=2**31) for n in lengths})),
            check_count("capture: copies", copies, most=_MOST_COPIES),
            bool(check),
            bool(eager),
        )

    @property
    def row_counts(self) -> list[int]:
        """The sizes that get a graph. Beyond 16 rows, at most a third of a batch is padding."""
        most = self.max_batch or 1
        powers = [1 << shift for shift in range(most.bit_length())]
        between = [3 * power // 2 for power in powers if power >= 16]
        return sorted({most, *(count for count in (*powers, *between) if count < most)})

    def has_length(self, shape: Shape) -> bool:
        return bool(self.lengths) and len(shape) > 1

    def is_ragged(self, shapes: Sequence[Shape]) -> bool:
        """Whether the arguments that are padded have different lengths."""
        return len({shape[1] for shape in shapes if self.has_length(shape)}) > 1

    def resized(self, shape: Shape, rows: int, length: int) -> Shape:
        """An argument's shape for other rows and another length."""
        if self.max_batch:
            shape = (rows, *shape[1:])
        return (shape[0], length, *shape[2:]) if self.has_length(shape) else shape

    def shape_of(self, where: str, shapes: Sequence[Shape]) -> CallShape:
        rows = length = padded_length = 1
        if self.max_batch:
            counts = {shape[0] if shape else None for shape in shapes}
            if len(counts) != 1 or None in counts:
                raise ArgumentError(
                    f"{where}: with max_batch, axis 0 of every argument is its rows, but the "
                    f"shapes are {list(shapes)}. Give each the same number of rows."
                )
            rows = shapes[0][0]
        if self.lengths:
            length = max((shape[1] for shape in shapes if len(shape) > 1), default=-1)
            if length < 0:
                raise ArgumentError(
                    f"{where}: no argument has an axis 1 to pad. Leave out lengths."
                )
            if length > self.lengths[-1]:
                raise ArgumentError(
                    f"{where}: axis 1 has {length} elements, but the longest of lengths is "
                    f"{self.lengths[-1]}. Cut it, or capture with a greater length."
                )
            padded_length = self.lengths[bisect.bisect_left(self.lengths, length)]
        family = tuple(self.resized(shape, -1, -1) for shape in shapes)
        return CallShape(rows, length, padded_length, family)
