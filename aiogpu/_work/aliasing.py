"""Finds the few pairs that may share memory among many strided views, without trying every pair.

Views whose address ranges do not meet are apart. The columns or tiles of one table do meet, but
they are apart within a row, so their ranges are compared again modulo the row's pitch.
"""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from aiogpu._work.arrays import Array


class _Footprint(NamedTuple):
    begin: int
    end: int
    axes: list[tuple[int, int]]
    """The count and the positive step of each axis."""
    writes: bool
    position: int


def suspects(arrays: Sequence[tuple[Array, bool]]) -> Iterator[tuple[int, int]]:
    """Positions of pairs of (array, is written) that may overlap, with one of the two written."""
    footprints = []
    for position, (array, writes) in enumerate(arrays):
        begin, nbytes = array.extent
        steps = zip(array.shape, array.strides or (), strict=False)
        axes = [(count, abs(step)) for count, step in steps if count > 1 and step]
        footprints.append(_Footprint(begin, begin + nbytes, axes, writes, position))
    return _suspects(footprints)


def _suspects(footprints: list[_Footprint]) -> Iterator[tuple[int, int]]:
    for group in _meeting(footprints):
        if len(group) == 1 or not any(each.writes for each in group):
            continue
        if pitch := _common_pitch(group):
            group = [_within_row(each, group[0].begin, pitch) for each in group]
            narrow = [each for each in group if each.end <= pitch]
        else:  # most are contiguous, and may meet only through the others
            contiguous = [each for each in group if not each.axes]
            narrow = contiguous if len(contiguous) < len(group) else []
        yield from _suspects(narrow)
        others, done = narrow.copy(), {each.position for each in narrow}
        for wide in (each for each in group if each.position not in done):
            for other in others:
                if wide.writes or other.writes:
                    yield other.position, wide.position
            others.append(wide)


def _common_pitch(group: list[_Footprint]) -> int:
    """A few odd views, such as a diagonal, are left out. They are compared with all the rest."""
    counts = collections.Counter(max((s for _, s in each.axes), default=0) for each in group)
    return math.gcd(*([pitch for pitch, n in counts.items() if n * n > len(group)] or counts))


def _meeting(footprints: list[_Footprint]) -> list[list[_Footprint]]:
    """Groups whose ranges form one unbroken run, each in order of address."""
    groups: list[list[_Footprint]] = []
    end = 0
    for each in sorted(footprints, key=lambda each: each.begin):
        if each.begin >= end:
            groups.append([])
        groups[-1].append(each)
        end = max(end, each.end)
    return groups


def _within_row(footprint: _Footprint, origin: int, pitch: int) -> _Footprint:
    """Without the axes that only move from row to row. It may end past the row."""
    between_rows = sum((count - 1) * step for count, step in footprint.axes if step % pitch == 0)
    begin = (footprint.begin - origin) % pitch
    end = begin + footprint.end - footprint.begin - between_rows
    axes = [(count, step) for count, step in footprint.axes if step % pitch]
    return _Footprint(begin, end, axes, footprint.writes, footprint.position)
