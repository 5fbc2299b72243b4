"""Decides whether two observations of a function differ by more than rounding."""

import enum
import math
from collections.abc import Iterator, Sequence
from typing import Any

from aiogpu._capture.elements import Element
from aiogpu._capture.function import Function, Observation
from aiogpu._devices.graphs import Comparison


class Strictness(enum.Enum):
    EXACT = 0
    """The same kernels ran."""
    ROUNDING = 1
    """Other shapes choose other kernels, and atomic sums come in any order."""
    GROSS = 2
    """An exact test has passed, and has left only large faults to find."""


# As shares of a result's largest value, by the coarsest numbers that the function uses. Between
# shapes, right models differ by 5e-3 in bfloat16, and by 8e-4 in float16 and with TensorFloat-32.
_TOLERANCES = {
    "bfloat16": (1e-5, 2e-2, 2e-1),
    "float16": (1e-5, 5e-3, 4e-2),
    "float32": (1e-5, 2e-3, 5e-3),
}
_FLOATS = {"complex64": "float32", "complex128": "float64"} | {
    name: name for name in ("bfloat16", "float16", "float32", "float64")
}
# Rounding may flip a comparison, and so a few of the integers that come from one.
_FLIPPED_SHARE = 1 / 8


def is_float(element: Element) -> bool:
    return element.name in _FLOATS


class Comparer:
    def __init__(self, function: Function) -> None:
        self._function = function
        self.magnitudes: Sequence[float] = ()
        """Those that its results reach for other values. One score may happen to be near zero."""

    def difference(self, found: Observation, wanted: Observation, strictness: Strictness) -> str:
        """Describes the first array that differs, if any does."""
        if [a.shape for a in found.results] != [a.shape for a in wanted.results]:
            return "a result changes its shape"
        share = self._tolerances(wanted)[strictness.value]
        for index, (name, element, one, other) in enumerate(self._pairs(found, wanted)):
            compared = self._compare(one, other, element)
            if is_float(element):
                scale = max([compared.magnitude, *self.magnitudes[index : index + 1]])
                if math.isinf(compared.difference):
                    return f"{name} is finite in only one"
                if compared.difference > share * scale or compared.masked_share > share:
                    return (
                        f"{name} is off by {compared.difference:.3g} among values up to {scale:.3g}"
                    )
            elif compared.count > (strictness is not Strictness.EXACT) * one.size * _FLIPPED_SHARE:
                return f"{compared.count} of {one.size} elements of {name} differ"
        return ""

    def describe(self, observed: Observation) -> list[Comparison]:
        return list(map(self._compare, observed.results, observed.results, observed.form.elements))

    def _compare(self, found: Any, wanted: Any, element: Element) -> Comparison:
        return self._function.arrays.compare(found, wanted, _FLOATS.get(element.name))

    def _pairs(
        self, found: Observation, wanted: Observation
    ) -> Iterator[tuple[str, Element, Any, Any]]:
        results = zip(wanted.form.elements, found.results, wanted.results, strict=True)
        for index, each in enumerate(results):
            yield f"result {index}", *each
        for region, *pair in zip(
            self._function.observed_regions, found.state, wanted.state, strict=False
        ):
            yield region.path, region.element, pair[0], pair[1]

    def _tolerances(self, observed: Observation) -> tuple[float, ...]:
        function = self._function
        reached = (each.element for each in function.footprint.regions)
        elements = (*function.elements, *observed.form.elements, *reached)
        names = {each.name for each in elements} | function.cast_to | {"float32"}
        names |= {"bfloat16" for each in names if each.startswith("float8")}
        return next(shares for name, shares in _TOLERANCES.items() if name in names)
