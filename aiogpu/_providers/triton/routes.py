"""What was worked out for a Triton launch, kept for later launches with the same fingerprint."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from aiogpu._devices.device import Device
from aiogpu._program.arguments import Arg
from aiogpu._program.module import BoundKernel, Kernel
from aiogpu._providers.triton.arguments import Place
from aiogpu._third_party.triton_internals import SCRATCH_NAMES, Jit

_MOST_ROUTES = 4096
_NULL_SCRATCH = (0,) * len(SCRATCH_NAMES)
_NOT_COMPILED = (None, 0)

Picker = Callable[[dict[str, Any]], tuple[Any, ...]]


@dataclass(frozen=True, slots=True)
class Route:
    """The specialization that suits some arguments, and how they get to it."""

    jit: Jit
    kernel: Kernel
    added: dict[str, Any]
    """Defaults, and the autotuner's settings."""
    pick: Picker
    """Gives the values that are passed."""
    blocks: int
    """In each of Triton's programs, which is a cluster if there are several."""
    choice: Callable[[], object] | None = None
    """Gives the autotuner's config. The route holds while that is `config`."""
    config: object = None

    def bind(
        self, named: dict[str, Any], wrapped: dict[str, Arg], grid: Any, device: Device
    ) -> BoundKernel:
        """Adds to `named`. `wrapped` has any `Arg` that was around one of its values."""
        self.jit.check()
        if self.added:
            named |= self.added
        args = self.pick(named | wrapped if wrapped else named) + _NULL_SCRATCH
        if callable(grid):
            grid = grid(named)
        if self.blocks != 1:
            grid = _in_blocks(grid, self.blocks)
        # Until the code is loaded, these are left for the binder to fill in.
        plan = self.kernel._plans.get(device.key)
        block, shared = _NOT_COMPILED if plan is None else plan.function.compiled_shape
        return tuple.__new__(BoundKernel, (self.kernel, args, None, grid, block, shared))


class Routes(dict[bytes | None, Route]):
    """By the mark that `fingerprint` gives."""

    __slots__ = ("_alive", "passed")

    def __init__(self, passed: Iterable[str]) -> None:
        self.passed = frozenset(passed)
        """The parameters whose exact values do not matter."""
        self._alive: list[object] = []

    def remember(self, mark: bytes | None, named: dict[str, Any], route: Route) -> Route:
        if mark is None:
            return route
        if len(self) >= _MOST_ROUTES:
            self.clear()
            self._alive.clear()
        if mark not in self:
            # A mark holds these objects' addresses, which no others may get.
            for name, value in named.items():
                kept = getattr(value, "dtype", None) if name in self.passed else value
                self._alive += name, type(value), kept
        self[mark] = route
        return route


def picker(places: list[Place]) -> Picker:
    if len(places) > 1 and not any(each.path or each.strided for each in places):
        return operator.itemgetter(*(each.name for each in places))
    return lambda named: tuple(
        [_find(named[n], path, gaps) if path or gaps else named[n] for n, path, gaps in places]
    )


def _find(value: Any, path: tuple[int, ...], strided: bool) -> Any:
    """Triton's kernels take their strides as arguments, so a view with gaps is no mistake."""
    if type(value) is Arg:
        inner = _find(value.value, path, strided=False)
        return replace(value, value=inner, strided=strided or value.strided)
    if path:
        return _find(value[path[0]], path[1:], strided)
    return Arg(value, strided=True) if strided else value


def _in_blocks(grid: Any, blocks: int) -> Any:
    if isinstance(grid, tuple | list) and grid:
        return grid[0] * blocks, *grid[1:]
    return grid * blocks
