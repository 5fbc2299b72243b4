"""Calls a function at several sizes, to learn how its results' shapes follow the free axes."""

import functools
from collections.abc import Callable
from typing import NoReturn

from aiogpu._capture.axes import padded
from aiogpu._capture.check.samples import resized
from aiogpu._capture.function import Outputs
from aiogpu._capture.results import Extent, Results, fit_extent
from aiogpu._capture.signature import ROWS, Signature, Sizes
from aiogpu._devices.device import Shape
from aiogpu._errors import AiogpuError, CaptureError


def find_results(
    signature: Signature, sizes: Sizes, call: Callable[[Sizes], Outputs], *, eager: bool
) -> Results:
    """`sizes` are those of the examples, with one row."""
    first = call(sizes)
    extents = [[Extent(size) for size in each.shape] for each in first.arrays]
    if signature.joins:
        two = call(
            (2, *map(padded, signature.axes[1:], sizes[1:]))
        )  # a shape that will be recorded
        trees = [first.form.tree, two.form.tree]
        if eager and [t and t.kind is list and len(t.children) for t in trees] == [1, 2]:
            return Results(first.form, None)
        for index, (one, other) in enumerate(zip(first.arrays, two.arrays, strict=False)):
            if one.shape[:1] != (1,) or other.shape[:1] != (2,):
                _refuse(
                    signature,
                    f"with max_batch, axis 0 of every result must be the rows, but result "
                    f"{index} has the shape {one.shape} for one row and {other.shape} for two. "
                    "Keep that axis, or leave out max_batch.",
                )
            extents[index][0] = Extent(0, ROWS)
    for axis in signature.padded_axes:

        @functools.cache
        def shapes_at(size: int, axis: int = axis) -> list[Shape]:
            found = first if size == sizes[axis] else call(resized(sizes, axis, size))
            return [each.shape for each in found.arrays]

        _follow_axis(signature, axis, sizes[axis], shapes_at, extents)
    return Results(first.form, tuple(map(tuple, extents)))


def _follow_axis(
    signature: Signature,
    axis: int,
    example: int,
    shapes_at: Callable[[int], list[Shape]],
    extents: list[list[Extent]],
) -> None:
    high, name = signature.axes[axis].sizes[-1], signature.describe_axis(axis)
    low = min(example, max(high // 2, 1))
    if list(map(len, shapes_at(low))) != list(map(len, shapes_at(high))):
        _refuse(signature, f"its results change their axes with {name}.")
    for index, own in enumerate(extents):
        for place, known in enumerate(own):

            def size_at(size: int, index: int = index, place: int = place) -> int:
                return shapes_at(size)[index][place]

            if size_at(low) == size_at(high):
                continue
            try:
                extent = fit_extent(axis, low, high, size_at)
            except AiogpuError:  # it takes only some sizes, such as multiples of its stride
                stride = max((high - low) // (size_at(high) - size_at(low)), 1)
                extent = Extent(size_at(high), axis, stride - 1 - high, stride)
                if extent.at(low) != size_at(low):
                    raise
            if extent is None or known.axis is not None:
                _refuse(
                    signature,
                    f"axis {place} of result {index} depends on {name}, and its padding cannot "
                    "be cut off, as when two free axes are flattened into one. Pool or reshape "
                    "that result, or do not return it.",
                )
            own[place] = extent


def _refuse(signature: Signature, reason: str) -> NoReturn:
    raise CaptureError(f"{signature.label}: {reason}")
