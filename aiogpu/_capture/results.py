"""What a function returns: its containers, and how the arrays' shapes follow the free axes."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from aiogpu._capture.elements import Element
from aiogpu._capture.signature import Sizes
from aiogpu._capture.tree import Tree, unflatten
from aiogpu._devices.device import Shape


@dataclass(frozen=True, slots=True)
class Form:
    tree: Tree | None
    is_array: tuple[bool, ...]
    """For each of the tree's leaves. The others are None."""
    elements: tuple[Element, ...]

    def build(self, arrays: Sequence[Any]) -> Any:
        each = iter(arrays)
        return unflatten(self.tree, (next(each) if is_one else None for is_one in self.is_array))

    def build_on_host(self, where: str, arrays: Sequence[Any]) -> Any:
        return self.build([e.on_host(where, a) for e, a in zip(self.elements, arrays, strict=True)])

    def build_on_device(self, arrays: Sequence[Any]) -> Any:
        return self.build(list(map(Element.wrap, self.elements, arrays)))

    def items(self, start: int, stop: int) -> tuple["Form", slice]:
        """Some items of a list, and which of the arrays they hold."""
        assert self.tree is not None
        children = self.tree.children
        ends = [0, *itertools.accumulate(1 if c is None else c.leaf_count for c in children)]
        own = slice(*(sum(self.is_array[: ends[index]]) for index in (start, stop)))
        tree = Tree(list, None, children[start:stop], list)
        return Form(tree, self.is_array[ends[start] : ends[stop]], self.elements[own]), own


class Extent(NamedTuple):
    """The size of one axis of a result. Slices, strides and stacks of convolutions all fit this."""

    extra: int
    axis: int | None = None
    """The free axis that it follows."""
    offset: int = 0
    stride: int = 1
    scale: int = 1

    def size(self, sizes: Sizes) -> int:
        return self.extra if self.axis is None else self.at(sizes[self.axis])

    def at(self, size: int) -> int:
        return max((size + self.offset) // self.stride * self.scale + self.extra, 0)


@dataclass(frozen=True, slots=True)
class Results:
    """Those of one family."""

    form: Form
    extents: tuple[tuple[Extent, ...], ...] | None
    """None for a list with an item of any shape for each row."""
    is_packed: tuple[bool, ...] = ()
    """With a packed axis, whether each is by position."""

    def batch_shapes(self, sizes: Sizes) -> list[Shape]:
        """As the function returns them. For a packed axis, `sizes` has the total."""
        pairs = itertools.zip_longest(self.shapes(sizes), self.is_packed)
        return [shape[merged:] for shape, merged in pairs]

    def shapes(self, sizes: Sizes) -> list[Shape]:
        return [tuple(each.size(sizes) for each in extents) for extents in self.extents or ()]

    def cuts(self, sizes: Sizes) -> list[Any]:
        """For each array, the part that is no padding."""
        return [
            (*(slice(None if each.axis is None else each.size(sizes)) for each in extents), ...)
            for extents in self.extents or ()
        ]


def fit_extent(axis: int, low: int, high: int, size_at: Callable[[int], int]) -> Extent | None:
    """For a result's axis that is longer at `high` than at `low`. `size_at` calls the function."""
    growth = size_at(high) - size_at(low)
    if growth == high - low and size_at(low + 1) == size_at(low) + 1:
        return Extent(size_at(low) - low, axis)
    if growth <= 0:
        return None
    first = _first_beyond(size_at(low), low, high, size_at)
    scale, stride = size_at(first) - size_at(low), high - low
    if size_at(first) < size_at(high):
        stride = _first_beyond(size_at(first), first, high, size_at) - first
    extent = Extent(size_at(first), axis, -first, stride, scale)
    probes = (low, first, (low + high) // 2, high)
    return extent if all(extent.at(each) == size_at(each) for each in probes) else None


def _first_beyond(size: int, low: int, high: int, size_at: Callable[[int], int]) -> int:
    """It gallops, since the answer is usually near `low`."""
    step = 1
    while high - low > 1:
        middle = min(low + step, (low + high) // 2)
        low, high, step = (
            (low, middle, high) if size_at(middle) > size else (middle, high, 2 * step)
        )
    return high
