"""Makes inputs of other sizes and other values from the user's examples.

An integer may be an index, which a raw kernel would not check. So each is the example's own or a
smaller one, which keeps upper bounds and sorted order. Only PyTorch's zeros become ones.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from aiogpu._capture.elements import Element, Host, widened
from aiogpu._capture.signature import ROWS, Family, Signature, Sizes
from aiogpu._libraries import TORCH

T = TypeVar("T")
# Further rows repeat these, since making large ones is slow.
_DISTINCT_ROWS = 4


class _Integers(enum.IntEnum):
    KEPT = 0
    REUSED = 1
    """From the same example."""
    INVENTED = 2


def resized(sizes: Sizes, axis: int, size: int) -> Sizes:
    return (*sizes[:axis], size, *sizes[axis + 1 :])


class Samples:
    def __init__(
        self, signature: Signature, family: Family, examples: list[Host], *, are_fixed: bool
    ) -> None:
        """If they `are_fixed`, the function gets no values but the examples' and zeros."""
        self._signature, self.family, self._examples = signature, family, examples
        self._elements, self.are_fixed = [each.element for each in signature.leaves], are_fixed
        self._random = np.random.default_rng(0)
        # Two writes to one place in the state would land in either order.
        self._integers = _Integers.KEPT if signature.declared else _Integers.INVENTED
        # One argument alone has nothing to mask.
        self._are_masks = [
            len(examples) > 1 and _is_mask(_numbers(*each)) for each in self._pairs(examples)
        ]
        sizes = [1] * len(signature.axes)
        for leaf, example in zip(signature.leaves, examples, strict=True):
            for axis, size in zip(leaf.axes, example.shape, strict=True):
                if axis is not None and axis != ROWS:
                    sizes[axis] = max(sizes[axis], size)
        self.sizes = tuple(sizes)
        """The examples' own, with one row."""

    def trying(self, trial: Callable[[], T]) -> T:
        """If it raises, the function may not take our integers, so it gets less varied ones."""
        has_integers = any(
            _numbers(a, e).dtype.kind in "biu" for a, e in self._pairs(self._examples)
        )
        while has_integers and self._integers > _Integers.KEPT:
            try:
                return trial()
            except Exception:
                self._integers = _Integers(self._integers - 1)
        return trial()

    def as_given(self) -> list[Host]:
        most = self._signature.max_rows if self._signature.joins else None
        return [each[:most] if most else each for each in self._examples]

    def elsewhere(self) -> list[Host]:
        """Like `as_given`, with other floats, and with indices that leave some places out."""
        varied = self.vary(self.as_given())
        if self.are_fixed or self._integers < _Integers.INVENTED:
            return varied
        return [
            _halved(a) if _are_integers(a, e) and not _is_mask(a) else a
            for a, e in self._pairs(varied)
        ]

    def unpadded(self) -> list[Host]:
        return self._repeated(self._examples, 1)

    def examples(self, sizes: Sizes) -> list[Host]:
        return self.fitted(self._examples, sizes)

    def varied(self, sizes: Sizes) -> list[Host]:
        """Other values at every call, and in neighbouring rows."""
        own = tuple(map(min, sizes, resized(self.sizes, ROWS, _DISTINCT_ROWS)))
        return self.fitted(self.vary(self.examples(own)), sizes)

    def others(self, sizes: Sizes) -> tuple[list[Host], list[Host]]:
        """Two batches that differ in every row. Masks and examples of one integer vary too."""
        first, second = self.varied(sizes), self.varied(sizes)
        for index, (array, element) in enumerate(self._pairs(self.examples(sizes))):
            if not _are_integers(array, element) or self._integers is _Integers.KEPT:
                continue
            if not _is_mask(array) and np.ptp(array) > 0:
                first[index], second[index] = array, np.minimum(array, self._ceilings(array))
            elif self._integers is _Integers.INVENTED:
                is_checked = element.library is TORCH and not array.any()
                other = np.ones_like(array) if is_checked else _halved(array)
                # Masks of two lengths. Libraries take another path for one that is all ones.
                width = array.shape[-1] if array.ndim > 1 else 1
                for batch, kept in (
                    (first, width - 1 or 1),
                    (second, (width - 1) // 2 or width // 2),
                ):
                    batch[index] = np.where(np.arange(width) < kept, array, other)
                if width == 2:
                    first[index] = array
        return first, second

    def vary(self, arrays: Sequence[Host]) -> list[Host]:
        return list(arrays if self.are_fixed else map(self._vary, arrays, self._elements))

    def scaled(self, arrays: Sequence[Host], scale: float) -> list[Host]:
        """The floats that are padded and are no masks get one sign, and keep away from zero."""
        scaled = list(arrays)
        for index, leaf in enumerate(self._signature.leaves):
            numbers = _numbers(arrays[index], leaf.element)
            if numbers.dtype.kind in "fc" and any(leaf.axes) and not self._are_masks[index]:
                sizes = np.abs(numbers)
                halfway = (sizes / 2 + sizes.max() / 2).astype(numbers.dtype)
                scaled[index] = _times(_stored(halfway, arrays[index]), leaf.element, scale)
        return scaled

    def fitted(
        self, arrays: Sequence[Host], sizes: Sizes, *, repeats_values: bool = False
    ) -> list[Host]:
        """With their rows repeated, and their other free axes cut or padded with zeros.

        With `repeats_values`, only masks get zeros.
        """
        rows, fitted = self._repeated(arrays, sizes[ROWS]), []
        shapes = self._signature.shapes(self.family, sizes)
        for array, shape, is_mask in zip(rows, shapes, self._are_masks, strict=True):
            part = array[_corner(shape)]
            padding = [(0, wanted - size) for wanted, size in zip(shape, part.shape, strict=True)]
            if repeats_values and part.ndim and not is_mask:
                fitted.append(np.pad(part, padding, "wrap"))
            else:
                fitted.append(np.zeros(shape, array.dtype))
                fitted[-1][_corner(part.shape)] = part
        return fitted

    def _pairs(self, arrays: Sequence[Host]) -> "zip[tuple[Host, Element]]":
        return zip(arrays, self._elements, strict=True)

    def _repeated(self, arrays: Sequence[Host], rows: int) -> list[Host]:
        if not self._signature.joins:
            return list(arrays)
        return [each[np.arange(rows) % len(each)] for each in arrays]

    def _vary(self, stored: Host, element: Element) -> Host:
        numbers = _numbers(stored, element)
        if numbers.dtype.kind in "fc":
            factors: Any = self._random.uniform(0.25, 1, numbers.shape)
            return _times(
                stored if numbers.any() else _stored(np.ones_like(numbers), stored),
                element,
                factors,
            )
        # A mask would be left with zeros alone.
        if (
            not _are_integers(stored, element)
            or _is_mask(stored)
            or self._integers is _Integers.KEPT
        ):
            return stored
        varied: Host = np.asarray(np.minimum(stored, self._ceilings(stored)))
        if self._signature.joins and len(stored) > 1:
            varied[-1] = stored[-1]  # so that rows differ even if there is one ceiling
        return varied

    def _ceilings(self, integers: Host) -> Any:
        known = np.unique(integers)
        each_row = (len(integers), *[1] * (integers.ndim - 1)) if self._signature.joins else ()
        return self._random.choice(known[1:-1] if len(known) > 2 else known[:1], each_row)


def _corner(shape: tuple[int, ...]) -> Any:
    return (*map(slice, shape), ...)


def _numbers(stored: Host, element: Element) -> Host:
    """Other formats that NumPy lacks stay integers."""
    return widened(stored) if element.name == "bfloat16" else stored


def _stored(numbers: Host, like: Host) -> Host:
    is_half = numbers.dtype != like.dtype
    return np.asarray(numbers.view(np.int32) >> 16).astype(like.dtype) if is_half else numbers


def _times(stored: Host, element: Element, factors: Any) -> Host:
    numbers = _numbers(stored, element)
    with np.errstate(all="ignore"):
        return _stored(np.asarray(numbers * factors).astype(numbers.dtype), stored)


def _are_integers(stored: Host, element: Element) -> bool:
    return stored.dtype.kind in "biu" and element.name == stored.dtype.name


def _is_mask(numbers: Host) -> bool:
    return numbers.dtype.fields is None and bool(((numbers == 0) | (numbers == 1)).all())


def _halved(integers: Host) -> Host:
    return np.asarray(np.maximum(integers, 0) // 2 + np.minimum(integers, 0)).astype(integers.dtype)
