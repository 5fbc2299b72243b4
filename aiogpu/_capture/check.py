"""Finds the shapes of a function's results, and whether batches or replays would change them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from aiogpu._capture.failures import explaining
from aiogpu._capture.function import Element, Function, Host
from aiogpu._capture.samples import Samples, as_numbers
from aiogpu._capture.settings import Settings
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


@dataclass(frozen=True, slots=True)
class Results:
    """What a function returns for one family of shapes."""

    template: Any
    elements: list[Element]
    shapes: list[Shape]
    """With -1 for an axis that follows the rows or the length."""

    def shapes_for(self, rows: int, length: int) -> list[Shape]:
        return [
            tuple((rows, length)[axis] if size < 0 else size for axis, size in enumerate(shape))
            for shape in self.shapes
        ]


class Checker:
    """Making one calls the function, and refuses it if it fails the checks that need no graph."""

    def __init__(self, function: Function, settings: Settings, examples: list[Host]) -> None:
        self._function, self._settings = function, settings
        self.samples = samples = Samples(settings, examples, function.elements)
        # The user's own example comes first, so that its errors are reported as they are.
        outputs, self._first = function.call_on_host(samples.examples(1, samples.length))
        self._elements = [*outputs.elements, *function.state_elements]
        self._count = len(outputs.arrays)
        shapes = self._find_free_axes([each.shape for each in outputs.arrays])
        self.results = Results(outputs.template, outputs.elements, shapes)
        if settings.check:
            self._check_function()

    def _check_function(self) -> None:
        """Whether it may be batched and padded, and repeats its results."""
        settings = self._settings
        again = self._call(self.samples.examples(1, self.samples.length))
        if difference := self._difference(again, self._first, same_kernels=True):
            is_joined = settings.max_batch or settings.lengths
            remedy = "pass eager=True and check=False" if is_joined else "pass eager=True"
            self._refuse(
                f"two calls with the same arguments disagree ({difference}), so it draws random "
                "numbers, changes state, or has work on another stream. Turn dropout off with "
                "model.eval(), declare the state in writes=, keep to the current stream, or "
                f"{remedy}."
            )
        if settings.max_batch:
            self._check_rows()
        if settings.lengths:
            self._check_padding()

    def check_shapes(self, found: Sequence[Shape], rows: int, length: int) -> None:
        for index, (shape, wanted) in enumerate(
            zip(found, self.results.shapes_for(rows, length), strict=False)
        ):
            if shape != wanted or len(found) != self._count:
                self._refuse(
                    f"result {index} has the shape {shape}, where {wanted} was expected. Only its "
                    "axis 0 may follow the rows, and only its axis 1 the length. Return it in "
                    "another shape, or leave out max_batch and lengths."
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

    def _find_free_axes(self, shapes: list[Shape]) -> list[Shape]:
        settings, length = self._settings, self.samples.length
        if settings.max_batch:
            found = self._call(self.samples.examples(2, length))
            for index, (one, two) in enumerate(zip(shapes, found, strict=False)):
                if one[:1] != (1,) or two.shape[:1] != (2,):
                    self._refuse(
                        f"with max_batch, axis 0 of every result must be the rows, but result "
                        f"{index} has the shape {one} for one row and {two.shape} for two. Keep "
                        "that axis, or leave out max_batch."
                    )
            shapes = [(-1, *shape[1:]) for shape in shapes]
        if settings.lengths and (other := self._other_length()) != length:
            found = self._call(self.samples.examples(1, other))
            shapes = [
                (shape[0], -1, *shape[2:])
                if (shape[1:2], each.shape[1:2]) == ((length,), (other,))
                else shape
                for shape, each in zip(shapes, found, strict=False)
            ]
        return shapes

    def _other_length(self) -> int:
        longest, length = self._settings.lengths[-1], self.samples.length
        return longest if longest > length else max(length // 2, 1)

    def _check_rows(self) -> None:
        samples, rows = self.samples, min(_ROWS, self._settings.max_batch or 1)
        batch, others = (samples.varied(rows, samples.length) for _ in range(2))
        together = self._call(batch)
        for row in {0, rows - 1}:
            own = slice(row, row + 1)
            for other, mine in zip(others, batch, strict=True):
                other[own] = mine[own]
            alone = self._call([each[own] for each in batch])
            wanted = [each[own] for each in together[: self._count]]
            beside_others = [each[own] for each in self._call(others)[: self._count]]
            if difference := self._difference(beside_others, wanted, same_kernels=True) or (
                self._difference(alone[: self._count], wanted, same_kernels=False)
            ):
                self._refuse(
                    f"a row's result depends on the other rows of its batch ({difference}). "
                    "Reduce along other axes than 0, call model.eval(), or leave out max_batch."
                )
            others = samples.varied(rows, samples.length)
        if len(self._elements) > self._count:
            repeated = self._call(samples.repeated([each[own] for each in batch], 2))
            repeated[: self._count] = alone[: self._count]
            if difference := self._difference(repeated, alone, same_kernels=False):
                self._refuse(
                    f"the rows that pad a batch would change its state ({difference}). Leave out "
                    "max_batch."
                )

    def _check_padding(self) -> None:
        """With as much padding as there can be, which shows a small dependence best."""
        if self.samples.is_ragged and (
            difference := self._difference(
                self._first, self._call(self.samples.unpadded()), same_kernels=False
            )
        ):
            self._refuse(
                f"its result changes when axis 1 of the shorter arguments is padded with zeros "
                f"({difference}). Pass a mask for each and apply it. Give a value that is "
                "broadcast no axis 1, and add that axis in the function."
            )
        longest = self._settings.lengths[-1]
        length = min(self.samples.length, max(longest // 2, 1))
        short = self.samples.varied(1, length)
        wanted, padded = self._call(short), self._call(self.samples.padded(short, longest))
        self.check_shapes([each.shape for each in padded[: self._count]], 1, longest)
        for index, shape in enumerate(self.results.shapes):
            if shape[1:2] == (-1,):
                padded[index] = padded[index][:, :length]
        if difference := self._difference(padded, wanted, same_kernels=False):
            self._refuse(
                f"its result changes when axis 1 is padded with zeros from {length} to {longest} "
                f"({difference}). Pass a mask and apply it, also when pooling, or leave out "
                "lengths."
            )

    def _call(self, arguments: list[Host]) -> list[Host]:
        with explaining(self._function.label, arguments):
            return self._function.call_on_host(arguments)[1]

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
