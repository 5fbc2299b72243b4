"""Finds the shapes of a function's results, and whether batches or replays would change them."""

import functools
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from aiogpu._capture.check.samples import Samples, as_numbers, resized
from aiogpu._capture.elements import Element, Host
from aiogpu._capture.failures import explaining
from aiogpu._capture.function import Function, Outputs
from aiogpu._capture.results import Extent, Results, fit_extent
from aiogpu._capture.signature import ROWS, Sizes
from aiogpu._devices.device import Shape
from aiogpu._errors import CaptureError

# As shares of a result's largest value. The same kernels differ only in the order of their atomic
# sums. Other shapes choose other kernels, which round differently, perhaps in half precision.
_SAME_KERNELS, _SAME_KERNELS_HALF, _OTHER_KERNELS = 1e-3, 1e-2, 3e-2
# Rounding may flip a comparison, and so a few of the integers that come from one.
_FLIPPED_SHARE = 1 / 8
# A logit that is masked out with this or less is no measure of the others.
_MASKED = -1e4
_ROWS = 4


class Checker:
    """Making one calls the function, to learn the shapes of its results."""

    def __init__(self, function: Function, samples: Samples, *, eager: bool) -> None:
        self._function, self._signature, self.samples = function, function.signature, samples
        self._constants = samples.family.constants
        outputs, self._first = self._first_call()
        self._count = len(outputs.arrays)
        self._elements: Sequence[Element] = [*outputs.form.elements, *function.state_elements]
        self.results = Results(outputs.form, self._find_extents(outputs, eager))

    def check_function(self) -> None:
        """Whether it may be batched and padded, and repeats its results."""
        signature, samples = self._signature, self.samples
        again = self._call(samples.examples(samples.sizes))
        if difference := self._difference(again, self._first, same_kernels=True):
            shares = signature.joins or signature.padded_axes
            remedy = "pass eager=True and check=False" if shares else "pass eager=True"
            self._refuse(
                f"two calls with the same arguments disagree ({difference}), so it draws random "
                "numbers, changes state, or has work on another stream. Turn dropout off with "
                "model.eval(), declare the state in writes=, keep to the current stream, or "
                f"{remedy}."
            )
        if signature.joins:
            self._check_rows()
        if signature.ragged:
            self._check_ragged()
        for axis in signature.padded_axes:
            self._check_padding(axis)

    def check_shapes(self, found: Sequence[Shape], sizes: Sizes) -> None:
        wanted = self.results.shapes(sizes)
        if self.results.extents is not None and list(found) != wanted:
            self._refuse(
                f"its results have the shapes {list(found)}, where {wanted} was expected. An axis "
                "of a result may follow one free axis, and not the data. Return it in another "
                "shape, or leave out max_batch, lengths and axes."
            )

    def check_replay(self, replayed: list[Host], plain: list[Host]) -> None:
        if difference := self._difference(replayed, plain, same_kernels=False):
            self._refuse(
                f"a replay disagrees with a plain call ({difference}), so some of its work was not "
                "captured. It ran on another stream or on the host, was chosen by the data, or "
                "runs only when the size changes. "
                "Launch every kernel on the current stream (numba needs it passed), or pass "
                "eager=True."
            )

    def _first_call(self) -> tuple[Outputs, list[Host]]:
        """With the user's own example, so that its errors are reported as they are."""
        function, samples = self._function, self.samples
        if not self._signature.ragged:
            return function.call_on_host(samples.examples(samples.sizes), self._constants)
        function.call_on_host(samples.unpadded(), self._constants)
        return self._observe(samples.examples(samples.sizes))

    def _find_extents(self, first: Outputs, eager: bool) -> tuple[tuple[Extent, ...], ...] | None:
        signature, sizes = self._signature, self.samples.sizes
        extents = [[Extent(size) for size in each.shape] for each in first.arrays]
        if signature.joins:
            two, _ = self._observe(self.samples.examples(resized(sizes, ROWS, 2)))
            trees = [first.form.tree, two.form.tree]
            if eager and [t and t.kind is list and len(t.children) for t in trees] == [1, 2]:
                return None
            for index, (one, other) in enumerate(zip(first.arrays, two.arrays, strict=False)):
                if one.shape[:1] != (1,) or other.shape[:1] != (2,):
                    self._refuse(
                        f"with max_batch, axis 0 of every result must be the rows, but result "
                        f"{index} has the shape {one.shape} for one row and {other.shape} for two. "
                        "Keep that axis, or leave out max_batch."
                    )
                extents[index][0] = Extent(0, ROWS)
        for axis in signature.padded_axes:
            self._follow_axis(axis, extents)
        return tuple(map(tuple, extents))

    def _follow_axis(self, axis: int, extents: list[list[Extent]]) -> None:
        sizes, high = self.samples.sizes, self._signature.axes[axis].sizes[-1]
        low = min(sizes[axis], max(high // 2, 1))

        @functools.cache
        def shapes_at(size: int) -> list[Shape]:
            found = self._first
            if size != sizes[axis]:
                found = self._call(self.samples.examples(resized(sizes, axis, size)))
            return [each.shape for each in found]

        if list(map(len, shapes_at(low))) != list(map(len, shapes_at(high))):
            self._refuse(
                f"its results change their axes with {self._signature.describe_axis(axis)}."
            )
        for index, own in enumerate(extents):
            for place, known in enumerate(own):

                def size_at(size: int, index: int = index, place: int = place) -> int:
                    return shapes_at(size)[index][place]

                if size_at(low) == size_at(high):
                    continue
                try:
                    extent = fit_extent(axis, low, high, size_at)
                except CaptureError:  # it takes only some sizes, such as multiples of its stride
                    stride = max((high - low) // (size_at(high) - size_at(low)), 1)
                    extent = Extent(size_at(high), axis, stride - 1 - high, stride)
                    if extent.at(low) != size_at(low):
                        raise
                if extent is None or known.axis is not None:
                    self._refuse(
                        f"axis {place} of result {index} depends on "
                        f"{self._signature.describe_axis(axis)}, and its padding cannot be cut "
                        "off, as when two free axes are flattened into one. Pool or reshape that "
                        "result, or do not return it."
                    )
                own[place] = extent

    def _check_rows(self) -> None:
        samples, rows = self.samples, min(_ROWS, self._signature.max_rows)
        sizes = resized(samples.sizes, ROWS, rows)
        batch = samples.varied(sizes)
        together = self._observe(batch)
        for row in {0, rows - 1}:
            own, others = slice(row, row + 1), samples.varied(sizes)
            for other, mine in zip(others, batch, strict=True):
                other[own] = mine[own]
            wanted = self._row_of(together, row)
            alone = self._row_of(self._observe([each[own] for each in batch]), 0)
            beside_others = self._row_of(self._observe(others), row)
            if difference := self._difference(beside_others, wanted, same_kernels=True) or (
                self._difference(alone, wanted, same_kernels=False)
            ):
                self._refuse(
                    f"a row's result depends on the other rows of its batch ({difference}). "
                    "Reduce along other axes than 0, call model.eval(), or leave out max_batch."
                )

    def _row_of(self, observed: tuple[Outputs, list[Host]], row: int) -> list[Host]:
        outputs, values = observed
        if self.results.extents is None:
            return values[outputs.form.items(row, row + 1)[1]]
        return [each[row : row + 1] for each in values[: self._count]]

    def _check_ragged(self) -> None:
        unpadded = self._call(self.samples.unpadded())
        if difference := self._difference(self._first, unpadded, same_kernels=False):
            self._refuse(
                f"its result changes when axis 1 of the shorter arguments is padded with zeros "
                f"({difference}). Pass a mask for each and apply it. For a value that is "
                "broadcast, name the axes to pad in axes=."
            )

    def _check_padding(self, axis: int) -> None:
        """With as much padding as there can be, which shows a small dependence best."""
        samples, longest = self.samples, self._signature.axes[axis].sizes[-1]
        sizes = resized(samples.sizes, axis, min(samples.sizes[axis], max(longest // 2, 1)))
        short, padded_sizes = samples.varied(sizes), resized(sizes, axis, longest)
        wanted, padded = self._call(short), self._call(samples.fitted(short, padded_sizes))
        self.check_shapes([each.shape for each in padded[: self._count]], padded_sizes)
        for index, cut in enumerate(self.results.cuts(sizes)):
            padded[index] = padded[index][cut]
        if difference := self._difference(padded, wanted, same_kernels=False):
            self._refuse(
                f"its result changes when {self._signature.describe_axis(axis)} is padded with "
                f"zeros from {sizes[axis]} to {longest} ({difference}). Pass a mask and apply it, "
                "also when pooling, or do not pad that axis."
            )

    def _observe(self, arguments: list[Host]) -> tuple[Outputs, list[Host]]:
        with explaining(self._signature, arguments):
            return self._function.call_on_host(arguments, self._constants)

    def _call(self, arguments: list[Host]) -> list[Host]:
        return self._observe(arguments)[1]

    def _difference(self, found: list[Host], wanted: list[Host], *, same_kernels: bool) -> str:
        """Describes the first array that differs by more than rounding, if any does."""
        for index, element in enumerate(self._elements[: len(wanted)]):
            name = f"result {index}" if index < self._count else f"writes[{index - self._count}]"
            if len(found) != len(wanted) or found[index].shape != wanted[index].shape:
                return f"{name} changes its shape"
            one, other = as_numbers(found[index], element), as_numbers(wanted[index], element)
            if one.dtype.kind not in "fc":
                count = np.count_nonzero(one != other)
                if count > (0 if same_kernels else one.size * _FLIPPED_SHARE):
                    return f"{count} of {one.size} elements of {name} differ"
                continue
            is_half = element.dtype.itemsize == 2
            share = (
                (_SAME_KERNELS_HALF if is_half else _SAME_KERNELS)
                if same_kernels
                else _OTHER_KERNELS
            )
            scale = float(np.abs(other[np.isfinite(other) & (other.real > _MASKED)]).max(initial=0))
            with np.errstate(all="ignore"):
                allowed = share * np.fmax(np.nan_to_num(np.abs(other)), scale)
                wrong = ~np.isclose(one, other, rtol=0, atol=allowed, equal_nan=True)
            if wrong.any():
                return f"{name} has {one[wrong][0]:.4g} for {other[wrong][0]:.4g}"
        return ""

    def _refuse(self, reason: str) -> NoReturn:
        raise CaptureError(f"{self._function.label}: {reason}")
