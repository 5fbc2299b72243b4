"""Makes inputs of other sizes and other values from the user's examples.

An integer may be an index, so none is invented: each is the example's own, or a smaller one from
the same array. That keeps upper bounds, lower bounds and sorted order.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from aiogpu._capture.function import Element, Host
from aiogpu._capture.settings import Settings

# Further rows repeat these, since making large ones is slow.
_DISTINCT_ROWS = 4


def as_numbers(stored: Host, element: Element) -> Host:
    """bfloat16 is the upper half of a float32. Other formats that NumPy lacks stay integers."""
    return (
        (stored.astype(np.int32) << 16).view(np.float32) if element.name == "bfloat16" else stored
    )


class Samples:
    def __init__(self, settings: Settings, examples: list[Host], elements: list[Element]) -> None:
        self._settings, self._examples, self._elements = settings, examples, elements
        self._random = np.random.default_rng(0)
        self.length = max((each.shape[1] for each in examples if each.ndim > 1), default=1)
        self.is_ragged = settings.is_ragged([each.shape for each in examples])

    def unpadded(self) -> list[Host]:
        return self.repeated(self._examples, 1)

    def examples(self, rows: int, length: int) -> list[Host]:
        """The examples' rows, repeated, and cut or padded with zeros."""
        return self.repeated(self.padded(self._examples, length), rows)

    def varied(self, rows: int, length: int) -> list[Host]:
        """Other values at every call, and in neighbouring rows."""
        examples = self.examples(min(rows, _DISTINCT_ROWS), min(length, self.length))
        varied = map(self._vary, examples, self._elements)
        return self.repeated(self.padded(list(varied), length), rows)

    def repeated(self, arrays: Sequence[Host], rows: int) -> list[Host]:
        if not self._settings.max_batch:
            return list(arrays)
        return [each[np.arange(rows) % len(each)] for each in arrays]

    def padded(self, arrays: Sequence[Host], length: int) -> list[Host]:
        def fit(array: Host) -> Host:
            if not self._settings.has_length(array.shape):
                return array
            fitted = np.zeros((len(array), length, *array.shape[2:]), array.dtype)
            fitted[:, : array.shape[1]] = array[:, :length]
            return fitted

        return list(map(fit, arrays))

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
            each_row = (len(stored), *[1] * (stored.ndim - 1)) if self._settings.max_batch else ()
            ceilings = self._random.choice(known[1:-1] if len(known) > 2 else known[:1], each_row)
            varied = np.minimum(stored, ceilings)
            if each_row and len(stored) > 1:
                varied[-1] = stored[-1]  # so that rows differ even if there is one ceiling
        return np.asarray(varied)
