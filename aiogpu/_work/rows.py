"""Copies between device arrays of any strides, as the rows with a pitch that a device can move."""

import itertools
import math
import operator
from dataclasses import replace
from typing import NamedTuple

from aiogpu._errors import ArgumentError
from aiogpu._pump import IssueMode, Work
from aiogpu._work.arrays import Array

# As many commands as the pump issues in one go, so that a cancel never leaves a copy half done.
_MAX_PLANES = 256
_MAX_PITCH = 2**31 - 1


class _Axis(NamedTuple):
    length: int
    target_step: int
    source_step: int


def copy_rows(work: Work, where: str, source: Array, target: Array) -> None:
    """The arrays have one shape and one item size, and do not overlap."""
    width, axes = _merged_axes(source, target)
    if any(min(each.target_step, each.source_step) <= 0 for each in axes):
        raise _refusal(where, "is reversed or broadcast")
    pitched = [each for each in axes if width <= min(each[1:]) and max(each[1:]) <= _MAX_PITCH]
    rows = max(pitched, default=_Axis(1, width, width))
    planes = [each for each in axes if each is not rows]
    if (count := math.prod(each.length for each in planes)) > _MAX_PLANES:
        raise _refusal(where, f"would take {count} copies of evenly spaced rows")
    for index in itertools.product(*(range(each.length) for each in planes)):
        to = target.address + sum(map(operator.mul, index, (p.target_step for p in planes)))
        start = source.address + sum(map(operator.mul, index, (p.source_step for p in planes)))
        work.copy_rows(to, start, width, *rows)
    work.issue_mode = IssueMode.WHOLE


def check_rows(where: str, source: Array) -> None:
    """Raise now what copying into a packed array would, once that is allocated."""
    if source.on_device and source.strides is not None:
        copy_rows(Work(where), where, source, replace(source, strides=None))


def _merged_axes(source: Array, target: Array) -> tuple[int, list[_Axis]]:
    """The bytes that lie side by side in both arrays, and the fewest axes that repeat them."""
    listed = map(_Axis, source.shape, target.steps, source.steps)
    merged = [_Axis(source.dtype.itemsize, 1, 1)]
    for axis in sorted((each for each in listed if each.length > 1), key=lambda each: each[1:]):
        length, target_step, source_step = merged[-1]
        if axis[1:] == (length * target_step, length * source_step):
            merged[-1] = _Axis(length * axis.length, target_step, source_step)
        else:
            merged.append(axis)
    return merged[0].length, merged[1:]


def _refusal(where: str, problem: str) -> ArgumentError:
    return ArgumentError(
        f"{where}: the strided device view {problem}. Copy it to or from a C-contiguous array "
        "with run()."
    )
