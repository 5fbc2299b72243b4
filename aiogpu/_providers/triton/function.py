"""A `@triton.jit` function, and a `Kernel` for each specialization that has been launched."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from aiogpu._devices.device import Device
from aiogpu._errors import ArgumentError
from aiogpu._program.arguments import Arg
from aiogpu._program.module import BoundKernel, Kernel
from aiogpu._providers.provider import module_of
from aiogpu._providers.triton.arguments import Key, Place, constant_key, specialize
from aiogpu._providers.triton.memo import Memo
from aiogpu._providers.triton.source import Specialization, TritonSource
from aiogpu._pump import fingerprint
from aiogpu._third_party.triton_internals import SCRATCH_NAMES, Jit, option_names
from aiogpu._work.values import Mismatch

_NULL_SCRATCH = (0,) * len(SCRATCH_NAMES)
_NOT_COMPILED = (None, 0)


class _Route(NamedTuple):
    """How the arguments get to the kernel that suits them."""

    kernel: Kernel
    pick: Callable[[dict[str, Any]], tuple[Any, ...]]
    """Gives those that are passed."""
    blocks: int
    """In each of Triton's programs."""


class JitFunction:
    def __init__(self, jit: Jit) -> None:
        self.name, self._jit = jit.name, jit
        self.parameter_names = tuple(each.name for each in jit.parameters)
        # As in Triton, a parameter that is called num_warps is the option too.
        passed = (each.name for each in jit.parameters if not each.is_constexpr)
        self._routes = Memo[_Route](set(passed).difference(option_names()))
        self.passed = self._routes.passed
        self._kernels: dict[tuple[Key, ...], Kernel] = {}

    def bind(
        self, named: dict[str, Any], wrapped: dict[str, Arg], grid: Any, device: Device
    ) -> BoundKernel:
        """`named` holds the arguments and the options, and `wrapped` any `Arg` around them."""
        self._jit.check()
        if self._jit.defaults:
            named = self._jit.defaults | named
        mark = fingerprint(named, self.passed)
        kernel, pick, blocks = self._routes.get(mark) or self._route(mark, named, device)
        args = pick(named | wrapped if wrapped else named) + _NULL_SCRATCH
        if callable(grid):
            grid = grid(named)
        if blocks != 1:
            grid = _in_blocks(grid, blocks)
        # Until the code is loaded, these are left for the binder to fill in.
        plan = kernel._plans.get(device.key)
        block, shared = _NOT_COMPILED if plan is None else plan.function.compiled_shape
        return tuple.__new__(BoundKernel, (kernel, args, None, grid, block, shared))

    def _route(self, mark: bytes | None, named: dict[str, Any], device: Device) -> _Route:
        keys: list[Key] = []
        places: list[Place] = []
        try:
            for parameter in self._jit.parameters:
                if (name := parameter.name) not in named:
                    raise Mismatch("is missing. Pass it.")
                if parameter.is_constexpr:
                    keys.append(constant_key(named[name]))
                else:
                    keys.append(specialize(named[name], parameter, (), places, device))
            for name, value in named.items():
                if name not in self.parameter_names:
                    keys += name, constant_key(value)
        except Mismatch as mismatch:
            raise ArgumentError(f"{self.name}: argument {name!r} {mismatch}") from None
        kernel = self._kernels.get(tuple(keys)) or self._add_kernel(tuple(keys), named)
        route = _Route(kernel, _picker(places), named.get("num_ctas") or 1)
        return self._routes.remember(mark, named, route)

    def _add_kernel(self, keys: tuple[Key, ...], named: dict[str, Any]) -> Kernel:
        wanted, known = Specialization(), option_names()
        for name, value in named.items():
            if name not in self.parameter_names and name not in known:
                raise ArgumentError(
                    f"{self.name} has no parameter {name!r}, and Triton has no such option. "
                    f"Its parameters are {', '.join(self.parameter_names)}."
                )
            if name in known and value is not None:
                wanted.options[name] = getattr(value, "value", value)
        for parameter, key in zip(self._jit.parameters, keys, strict=False):
            wanted.add(parameter.name, key, named[parameter.name], const=parameter.is_const)
        source = TritonSource(self.name, jit=self._jit, specialization=wanted)
        return self._kernels.setdefault(keys, module_of(source)._kernel(self.name))


def _picker(places: list[Place]) -> Callable[[dict[str, Any]], tuple[Any, ...]]:
    if len(places) > 1 and not any(each.path or each.strided for each in places):
        return operator.itemgetter(*(each.name for each in places))
    return lambda named: tuple(
        [
            _find(named[name], path, gaps) if path or gaps else named[name]
            for name, path, gaps in places
        ]
    )


def _find(value: Any, path: tuple[int, ...], strided: bool) -> Any:
    """Triton's kernels take their strides as arguments, so a view with gaps is no mistake."""
    if type(value) is not Arg:
        if path:
            return _find(value[path[0]], path[1:], strided)
        return Arg(value, strided=True) if strided else value
    inner = _find(value.value, path, strided=False)
    return replace(value, value=inner, strided=strided or value.strided)


def _in_blocks(grid: Any, blocks: int) -> Any:
    """Triton's grid counts programs, each of which is a cluster of `num_ctas` blocks."""
    if isinstance(grid, tuple | list) and grid:
        return grid[0] * blocks, *grid[1:]
    return grid * blocks
