"""What a captured function takes: a tree of arrays and constants. It is plain data.

Each axis of an array is either free or fixed. A free axis is padded to the next of its sizes. The
first free axis is the rows, along which requests are joined. Requests whose fixed axes and
constants agree are of one *family*, and those of a family whose padded sizes agree are of one
*bucket*.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiogpu._capture.axes import Axis, axes_by_path, padded, rows_axis
from aiogpu._capture.elements import Element
from aiogpu._capture.packing import PACKED, Packer, Packing
from aiogpu._capture.table import SlotRows, Table
from aiogpu._capture.tree import Path, Tree, flatten, leaves_like, unflatten
from aiogpu._checks import check_count
from aiogpu._devices.device import Shape
from aiogpu._errors import ArgumentError
from aiogpu._pump import SlotHandle
from aiogpu._work.arrays import Array, Space
from aiogpu._work.transfers import require_array
from aiogpu._work.values import Mismatch

ROWS = 0
Sizes = tuple[int, ...]
"""One for each free axis of a signature."""

CONSTANT_TYPES = (bool, int, float, complex, str, type(None))
_OUR_KEYWORDS = ("priority", "after")
_MOST_DEVICE_RUNS = 256


@dataclass(frozen=True, slots=True)
class Leaf:
    name: str
    element: Element
    axes: tuple[int | None, ...]
    """For each of its axes, which free axis that is."""
    is_value: bool = False
    """A call passes one number, and the function gets it for each row."""


@dataclass(frozen=True, slots=True)
class Family:
    shapes: tuple[Shape, ...]
    """With -1 for each free axis."""
    constants: tuple[Any, ...]
    constant_types: tuple[type, ...]  # since 1 == 1.0 == True


@dataclass(frozen=True, slots=True)
class Request:
    arrays: list[Array]
    family: Family
    sizes: Sizes
    bucket: Sizes
    """The padded sizes, with one row."""
    slot: SlotHandle | None = None


@dataclass(frozen=True, slots=True)
class Signature:
    label: str
    tree: Tree
    """Of (args, kwargs)."""
    is_constant: tuple[bool, ...]
    """For each of the tree's leaves. The others are `leaves`."""
    leaves: tuple[Leaf, ...]
    axes: tuple[Axis, ...]
    joins: bool
    """Whether every leaf has the rows for its first axis. If not, a request is one row."""
    ragged: frozenset[int] = frozenset()
    """Free axes on which the arguments of one call may differ."""
    declared: "Signature | None" = None
    """For an `exact` one, what calls are still checked against."""
    slots: SlotRows | None = None
    packer: Packer | None = None
    """For a packed axis, which to a request is like one that is padded to its longest."""

    @classmethod
    def of_examples(
        cls,
        space: Space,
        label: str,
        fn: Callable[..., Any],
        examples: tuple[tuple[Any, ...], dict[str, Any]],
        *,
        max_batch: Any,
        lengths: Any,
        axes: Any,
    ) -> "Signature":
        for name in _OUR_KEYWORDS:
            if name in examples[1]:
                raise ArgumentError(f"{label}: a call's {name}= is aiogpu's own. Rename that one.")
        found: list[tuple[Path, Any]] = []
        tree = flatten(examples, found)
        assert tree is not None
        tables = [value for _, value in found if isinstance(value, Table)]
        if len(tables) > 1:
            raise ArgumentError(
                f"{label}: a function takes one slot. Put all its state in one Slots."
            )
        max_batch, slots = 1 if tables and max_batch is None else max_batch, None
        joins = max_batch is not None
        most = check_count("capture: max_batch", max_batch, most=2**20) if joins else 1
        free, length = [rows_axis(most)], _length_axis(lengths, axes)
        given = axes_by_path(fn, {} if axes is None else axes, len(examples[0]), [*examples[1]])

        leaves, lengths_seen, unused = list[Leaf](), set(), set(given)
        for path, value in found:
            if type(value) in CONSTANT_TYPES:
                continue
            name = _name(path)
            if isinstance(value, Table):
                slots, value = SlotRows(value, len(leaves)), np.int64(0)
            array = _describe(space, f"{label}: an example for {name}", value)
            rank, chosen = len(array.shape), {}
            if length is not None and rank > 1:
                chosen = {1: length}
                lengths_seen.add(array.shape[1])
            for end in range(len(path) + 1):
                chosen |= given.get(path[:end], {})
                unused.discard(path[:end])
            own: list[int | None] = [ROWS, *[None] * (rank - 1)] if joins else [None] * rank
            for place, axis in chosen.items():
                if place not in range(-rank, rank) or own[place] is not None:
                    raise ArgumentError(
                        f"{label}: axis {place!r} of {name}, which has the shape {array.shape}, "
                        "cannot be padded. With max_batch, axis 0 is the rows."
                    )
                free += [] if axis in free else [axis]
                own[place] = free.index(axis)
            leaves.append(Leaf(name, Element.of(array, value), (*own,), joins and not rank))
        for path in unused:
            raise ArgumentError(f"{label}: axes names {_name(path)}, which has no array.")
        if length is not None and length not in free:
            raise ArgumentError(f"{label}: no argument has an axis 1 to pad. Leave out lengths.")
        packer = None
        if any(each.packed for each in free):
            _check_packable(label, free, leaves, examples[1], joins=joins and not slots)
            packer = Packer.of(label, free[PACKED], most, [PACKED in each.axes for each in leaves])
            free[PACKED], lengths_seen = Axis(packer.longest), set()
        return cls(
            label,
            tree,
            tuple(type(value) in CONSTANT_TYPES for _, value in found),
            _in_one_library(leaves, [v for _, v in found if type(v) not in CONSTANT_TYPES], slots),
            tuple(free),
            joins,
            frozenset({len(free) - 1} if len(lengths_seen) > 1 else ()),
            slots=slots,
            packer=packer,
        )

    @property
    def max_rows(self) -> int:
        return self.axes[ROWS].sizes[-1]

    @property
    def padded_axes(self) -> range:
        return range(ROWS + 1, len(self.axes))

    @property
    def shares_rows(self) -> bool:
        """Whether the function gets anything but one request's own arrays."""
        return self.joins or bool(self.padded_axes)

    @property
    def totals(self) -> tuple[int, ...]:
        return self.packer.totals.sizes if self.packer else ()

    @property
    def batch_elements(self) -> list[Element]:
        """Those of the arrays that the function gets."""
        own = [each.element for each in self.leaves]
        if self.packer is None:
            return own
        return own + self.packer.elements(own[self.packer.is_packed.index(True)].library)

    def batch_shapes(self, family: Family, sizes: Sizes) -> list[Shape]:
        """Likewise. For a packed axis, `sizes` has the total."""
        shapes, packer = self.shapes(family, sizes), self.packer
        if packer is None:
            return shapes
        own = [each[merged:] for each, merged in zip(shapes, packer.is_packed, strict=True)]
        return own + packer.shapes(sizes[PACKED])

    def graph_sizes(self, bucket: Sizes, most_rows: int) -> list[Sizes]:
        """The largest first, so that the rest fit in the memory that it leaves."""
        if self.packer is not None:
            return [(self.packer.rows, total) for total in reversed(self.totals)]
        counts = reversed(self.axes[ROWS].sizes)
        return [(rows, *bucket[ROWS + 1 :]) for rows in counts if rows <= most_rows]

    def exact(self) -> "Signature":
        """One that neither joins nor pads, so that each shape is a family."""
        leaves = (dataclasses.replace(each, axes=(None,) * len(each.axes)) for each in self.leaves)
        return dataclasses.replace(
            self, leaves=(*leaves,), axes=(Axis(1),), joins=False, ragged=frozenset(), declared=self
        )

    def shapes(self, family: Family, sizes: Sizes) -> list[Shape]:
        return [
            tuple(
                n if axis is None else sizes[axis] for n, axis in zip(shape, leaf.axes, strict=True)
            )
            for shape, leaf in zip(family.shapes, self.leaves, strict=True)
        ]

    def row_shape(self, shape: Shape) -> Shape:
        """That of an argument or a result, without the rows."""
        return shape[1:] if self.joins else shape

    def row_shapes(self, extents: Sequence[int]) -> list[Shape]:
        """Those of a request's arguments, which the pump keeps in one list."""
        sizes = iter(extents)
        return [(*itertools.islice(sizes, len(leaf.axes) - self.joins),) for leaf in self.leaves]

    def with_rows(self, rows: int, row_shape: Sequence[int]) -> Shape:
        return (rows, *row_shape) if self.joins else (*row_shape,)

    def describe_axis(self, axis: int) -> str:
        places = [
            f"axis {place} of {leaf.name}"
            for leaf in self.leaves
            for place, each in enumerate(leaf.axes)
            if each == axis
        ]
        return " and ".join(places)

    def arguments(self, arrays: Sequence[Any], constants: Sequence[Any]) -> Any:
        """(args, kwargs) for the function."""
        sources = iter(arrays), iter(constants)
        args, kwargs = unflatten(self.tree, (next(sources[each]) for each in self.is_constant))
        if self.packer is not None:
            kwargs["packing"] = Packing._make([*sources[0], self.packer.longest])
        return args, kwargs

    def bind(
        self,
        space: Space,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        *,
        are_examples: bool = False,
    ) -> Request:
        """Has all the rules, and all the messages. The native binder takes the plain cases."""
        if self.declared is not None:
            request = self.declared.bind(space, args, kwargs)
            shapes = tuple(each.shape for each in request.arrays)
            family = dataclasses.replace(request.family, shapes=shapes)
            return Request(request.arrays, family, (1,), (1,), request.slot)
        try:
            values = leaves_like(self.tree, (args, kwargs), _name, ())
        except Mismatch as mismatch:
            raise ArgumentError(f"{self.label}: {mismatch}") from None
        constants = tuple(v for v, is_one in zip(values, self.is_constant, strict=True) if is_one)
        for value in constants:
            if type(value) not in CONSTANT_TYPES:
                raise ArgumentError(
                    f"{self.label}: a {type(value).__name__} stands where the example was a "
                    "constant. Pass a number, a bool, a string or None, or capture with an array."
                )
        given = [v for v, is_one in zip(values, self.is_constant, strict=True) if not is_one]
        slot = None
        if self.slots is not None:
            slot = None if are_examples else self._open_slot(self.slots, given[self.slots.leaf])
            given[self.slots.leaf] = np.int64(slot.index if slot else 0)
        arrays = [self._checked(space, *each) for each in zip(self.leaves, given, strict=True)]
        request = self.request_of(arrays, constants)
        if self.slots is not None and request.sizes[ROWS] != 1:
            raise ArgumentError(
                f"{self.label}: a call with a slot has one row, but this has {request.sizes[ROWS]}."
            )
        return dataclasses.replace(request, slot=slot) if slot else request

    def _open_slot(self, slots: SlotRows, value: object) -> SlotHandle:
        if not isinstance(value, SlotHandle) or value._table != id(slots.table):
            problem = "is no slot of the Slots that were its example"
        elif not value._is_open:
            problem = "is a slot whose block has been left"
        else:
            return value
        raise ArgumentError(
            f"{self.label}: {self.leaves[slots.leaf].name} {problem}. Make the call inside "
            "`async with slots.open() as slot`."
        )

    def request_of(self, arrays: list[Array], constants: tuple[Any, ...]) -> Request:
        sizes = self._sizes(arrays)
        for array, leaf in zip(arrays, self.leaves, strict=True):
            if leaf.is_value:
                array.shape, array.strides = (sizes[ROWS],), (0,) if sizes[ROWS] > 1 else None
        shapes = tuple(
            tuple(n if axis is None else -1 for n, axis in zip(array.shape, leaf.axes, strict=True))
            for array, leaf in zip(arrays, self.leaves, strict=True)
        )
        bucket = (1, *(padded(self.axes[axis], sizes[axis]) for axis in self.padded_axes))
        return Request(arrays, Family(shapes, constants, (*map(type, constants),)), sizes, bucket)

    def _checked(self, space: Space, leaf: Leaf, value: Any) -> Array:
        where, rank = f"{self.label}: {leaf.name}", 0 if leaf.is_value else len(leaf.axes)
        if not rank and isinstance(value, int | float | complex | np.generic):
            value = as_number(where, value, leaf.element)
        array = _describe(space, where, value)
        found = Element.of(array, None).name
        if found != leaf.element.name or len(array.shape) != rank:
            raise ArgumentError(
                f"{where} is {found} with {len(array.shape)} axes, but its example was "
                f"{leaf.element.name} with {rank}. Convert it, or reshape it."
            )
        if array.on_device and array.nbytes > array.runs()[0] * _MOST_DEVICE_RUNS:
            raise ArgumentError(f"{where} is a device view with many gaps. Pass a contiguous copy.")
        return array

    def _sizes(self, arrays: Sequence[Array]) -> Sizes:
        seen: list[list[int]] = [[] for _ in self.axes]
        for array, leaf in zip(arrays, self.leaves, strict=True):
            for size, axis in zip(array.shape, leaf.axes, strict=False):
                if axis is not None:
                    seen[axis].append(size)
        for axis, sizes in enumerate(seen):
            if len(set(sizes)) > 1 and axis not in self.ragged:
                remedy = "Give each the same number of rows" if axis == ROWS else "Make them alike"
                raise ArgumentError(
                    f"{self.label}: {self.describe_axis(axis)} must have one size, but have "
                    f"{sizes}. {remedy}, or give each an Axis of its own in axes=."
                )
            if axis != ROWS and max(sizes) > (most := self.axes[axis].sizes[-1]):
                raise ArgumentError(
                    f"{self.label}: {self.describe_axis(axis)} has {max(sizes)} elements, but the "
                    f"longest of lengths or of its Axis is {most}. Cut it, or capture with more."
                )
        return tuple(max(sizes, default=1) for sizes in seen)


def cells(sizes: Sizes) -> int:
    """The measure of one row's work, for the statistics of padding."""
    return math.prod(sizes[ROWS + 1 :])


def _name(path: Path) -> str:
    is_keyword, first, *rest = path
    own = f"keyword argument {first!r}" if is_keyword else f"argument {first + 1}"
    return own + "".join(f"[{key!r}]" for key in rest)


def _describe(space: Space, where: str, value: Any) -> Array:
    value = np.asarray(value) if isinstance(value, np.generic) else value
    return require_array(space, value, where, on_device=None, strided=True)


def as_number(where: str, value: Any, element: Element) -> Any:
    """Floats are rounded, but no other conversion may change the value."""
    dtype = element.host_dtype or element.dtype
    try:
        with np.errstate(over="raise"):
            number = np.array(value, dtype)
        if dtype.kind not in "biu" or number.item() == value:
            return number
    except (ArithmeticError, TypeError, ValueError):
        pass
    raise ArgumentError(f"{where} is {value!r}, which {element.name} cannot hold.")


def _length_axis(lengths: Any, axes: Any) -> Axis | None:
    if lengths is None:
        return None
    if axes is not None:
        raise ArgumentError("capture: lengths is short for axes. Pass only one of them.")
    if isinstance(lengths, Axis):
        return lengths
    if not isinstance(lengths, Sequence | np.ndarray) or not len(lengths):
        raise ArgumentError(f"capture: lengths is {lengths!r}. Pass some, as in (32, 128).")
    return Axis(*(check_count("capture: a length", each, most=2**31) for each in lengths))


def _check_packable(
    label: str, free: list[Axis], leaves: list[Leaf], keywords: Mapping[str, Any], *, joins: bool
) -> None:
    if not joins:
        problem = "needs max_batch, and a function that takes no slot"
    elif len(free) > PACKED + 1:
        problem = "must be the only Axis. Pad the other axes yourself"
    elif any(PACKED in each.axes[PACKED + 1 :] for each in leaves):
        problem = "must be axis 1 of its arguments, after the rows. Transpose them"
    elif "packing" in keywords:
        problem = "gives the function packing=, which is an example too. Rename that one"
    else:
        return
    raise ArgumentError(f"{label}: a packed Axis {problem}.")


def _in_one_library(
    leaves: list[Leaf], examples: list[Any], slots: SlotRows | None
) -> tuple[Leaf, ...]:
    """A NumPy scalar or a slot says nothing of the function's library, so it follows the arrays."""
    pairs = [
        (leaf, isinstance(v, Table) or (isinstance(v, np.generic | np.ndarray) and not v.ndim))
        for leaf, v in zip(leaves, examples, strict=True)
    ]
    elements = [leaf.element for leaf, is_scalar in pairs if not is_scalar]
    elements += [each.element for each in slots.whole] if slots else []
    library = elements[0].library if elements else None
    return tuple(
        dataclasses.replace(leaf, element=dataclasses.replace(leaf.element, library=library))
        if is_scalar and library
        else leaf
        for leaf, is_scalar in pairs
    )
