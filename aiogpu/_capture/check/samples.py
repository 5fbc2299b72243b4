"""Makes inputs of other sizes and other values from the user's examples.

An integer may be an index, so none is invented: each is the example's own, or a smaller one from
the same array. That keeps upper bounds, lower bounds and sorted order.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from aiogpu._capture.elements import Element, Host
from aiogpu._capture.signature import ROWS, Family, Signature, Sizes

# Further rows repeat these, since making large ones is slow.
_DISTINCT_ROWS = 4


def as_numbers(stored: Host, element: Element) -> Host:
    """bfloat16 is the upper half of a float32. Other formats that NumPy lacks stay integers."""
    return (
        (stored.astype(np.int32) << 16).view(np.float32) if element.name == "bfloat16" else stored
    )


def resized(sizes: Sizes, axis: int, size: int) -> Sizes:
    return (*sizes[:axis], size, *sizes[axis + 1 :])


class Samples:
    def __init__(self, signature: Signature, family: Family, examples: list[Host]) -> None:
        self._signature, self.family, self._examples = signature, family, examples
        self._random = np.random.default_rng(0)
        sizes = [1] * len(signature.axes)
        for leaf, example in zip(signature.leaves, examples, strict=True):
            for axis, size in zip(leaf.axes, example.shape, strict=True):
                if axis is not None and axis != ROWS:
                    sizes[axis] = max(sizes[axis], size)
        self.sizes = tuple(sizes)
        """The examples' own, with one row."""

    def unpadded(self) -> list[Host]:
        return self.repeated(self._examples, 1)

    def examples(self, sizes: Sizes) -> list[Host]:
        return self.fitted(self._examples, sizes)

    def varied(self, sizes: Sizes) -> list[Host]:
        """Other values at every call, and in neighbouring rows."""
        own = tuple(map(min, sizes, resized(self.sizes, ROWS, _DISTINCT_ROWS)))
        elements = (each.element for each in self._signature.leaves)
        return self.fitted(list(map(self._vary, self.examples(own), elements)), sizes)

    def repeated(self, arrays: Sequence[Host], rows: int) -> list[Host]:
        if not self._signature.joins:
            return list(arrays)
        return [each[np.arange(rows) % len(each)] for each in arrays]

    def fitted(self, arrays: Sequence[Host], sizes: Sizes) -> list[Host]:
        """With their rows repeated, and their other free axes cut or padded with zeros."""
        rows, fitted = self.repeated(arrays, sizes[ROWS]), []
        for array, shape in zip(rows, self._signature.shapes(self.family, sizes), strict=True):
            common = tuple(map(slice, map(min, array.shape, shape)))
            fitted.append(np.zeros(shape, array.dtype))
            fitted[-1][common] = array[common]
        return fitted

    def _vary(self, stored: Host, element: Element) -> Host:
        numbers = as_numbers(stored, element)
        varied: Any = stored
        if numbers.dtype.kind in "fc":
            factors: Any = self._random.uniform(0.25, 1, numbers.shape)
            varied = (numbers * factors if numbers.any() else factors).astype(numbers.dtype)
            if numbers is not stored:
                varied = (varied.view(np.int32) >> 16).astype(stored.dtype)
        # A mask would be left with zeros alone.
        elif element.name == stored.dtype.name and not set(known := np.unique(stored)) <= {0, 1}:
            each_row = (len(stored), *[1] * (stored.ndim - 1)) if self._signature.joins else ()
            ceilings = self._random.choice(known[1:-1] if len(known) > 2 else known[:1], each_row)
            varied = np.minimum(stored, ceilings)
            if each_row and len(stored) > 1:
                varied[-1] = stored[-1]  # so that rows differ even if there is one ceiling
        return np.asarray(varied)
