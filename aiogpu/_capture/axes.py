"""`Axis`, and the ways to say which axes of which arguments are free."""

import bisect
import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from aiogpu._capture.tree import Path
from aiogpu._checks import check_count
from aiogpu._errors import ArgumentError


class Axis:
    """A free axis of a captured function's arguments, padded with zeros to the next of `sizes`.

    Axes that are given the same `Axis` have the same size in a call.

    If it is `packed`, rows of up to `longest` positions are laid end to end instead, and `sizes`
    are the totals of a batch. The function then gets a `Packing` too.
    """

    __slots__ = ("longest", "packed", "sizes")

    def __init__(self, *sizes: int, packed: bool = False, longest: int | None = None) -> None:
        if not sizes:
            raise ArgumentError("Axis: pass some sizes, as in Axis(32, 128).")
        if longest is not None and not packed:
            raise ArgumentError("Axis: longest is for packed=True. Pass that too, or leave it out.")
        self.sizes = tuple(sorted({check_count("Axis: a size", n, most=2**31 - 1) for n in sizes}))
        self.packed, most = bool(packed), self.sizes[-1]
        self.longest = most if longest is None else check_count("Axis: longest", longest, most=most)

    def __repr__(self) -> str:
        packing = f", packed=True, longest={self.longest}" if self.packed else ""
        return f"aiogpu.Axis({', '.join(map(str, self.sizes))}{packing})"


def padded(axis: Axis, size: int) -> int:
    return axis.sizes[bisect.bisect_left(axis.sizes, size)]


def rows_axis(most: int) -> Axis:
    """The numbers of rows that get a graph. Beyond 16, at most a third of a batch is padding."""
    powers = [1 << shift for shift in range(most.bit_length())]
    between = [3 * power // 2 for power in powers if power >= 16]
    return Axis(most, *(count for count in (*powers, *between) if count < most))


def axes_by_path(
    fn: Callable[..., Any], axes: object, positional: int, keywords: Sequence[str]
) -> dict[Path, Mapping[int, Axis]]:
    """`axes=` by the path of an argument, or of a container that it applies to all through."""
    if not isinstance(axes, Mapping):
        raise ArgumentError(
            f"capture: axes is {axes!r}. Pass a dict, as in {{'x': {{1: Axis(8)}}}}."
        )
    paths: dict[object, Path] = {name: (1, name) for name in keywords}
    paths |= {index: (0, index) for index in range(positional)}
    with contextlib.suppress(TypeError, ValueError):  # no signature to be had
        parameters = inspect.signature(getattr(fn, "forward", fn)).parameters
        paths |= {name: (0, index) for index, name in enumerate(parameters) if index < positional}
    found: dict[Path, Mapping[int, Axis]] = {}

    def visit(path: Path, given: object) -> None:
        if isinstance(given, Mapping) and all(isinstance(each, Axis) for each in given.values()):
            found[path] = given
        elif isinstance(given, Mapping | list | tuple):
            for key, each in given.items() if isinstance(given, Mapping) else enumerate(given):
                visit((*path, key), each)
        elif given is not None:
            raise ArgumentError(f"capture: axes has {given!r}, where {{axis: Axis(...)}} belongs.")

    for key, given in axes.items():
        if key not in paths:
            known = ", ".join(map(repr, paths))
            raise ArgumentError(f"capture: axes names {key!r}, but the arguments are {known}.")
        visit(paths[key], given)
    return found
