"""Where the requests of one bucket go: to its graphs, or to calls of the function."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from aiogpu._capture.elements import Element, Host
from aiogpu._capture.results import Results
from aiogpu._capture.signature import Family, Sizes
from aiogpu._devices.device import Shape
from aiogpu._pump import Bucket

_ALIGNMENT = 256


@dataclass(eq=False, slots=True)
class Route:
    """Each pending request holds its route."""

    family: Family
    bucket: Bucket
    padded: Sizes | None = None
    """None if each request is served alone, in its own shapes."""
    results: Results | None = None
    """None until the family has been checked."""
    recording: object = None
    """What owns its graphs, if it has any."""
    may_grow: bool = False
    """Its graphs are for fewer rows than a batch may have."""
    is_empty: bool = False
    """Its one request has no rows, although the pump counts it as one."""
    examples: list[Host] | None = None
    """If it is a list, a request that ends well leaves a copy of its arrays there."""


def layouts(
    shapes: Sequence[Shape], elements: Sequence[Element], is_packed: Sequence[bool] = ()
) -> list[tuple[Any, int, bool]]:
    """The rows of some arrays, as the pump wants them."""
    sizes = (each.dtype.itemsize for each in elements)
    return list(zip(shapes, sizes, is_packed or [False] * len(shapes), strict=True))


def side_by_side(shapes: Sequence[Shape], elements: Sequence[Element]) -> list[int]:
    """Where each of a batch's inputs starts, and then where the last ends."""
    sizes = map(Element.nbytes, elements, shapes)
    return [0, *itertools.accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)]
