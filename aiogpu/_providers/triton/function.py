"""A `@triton.jit` function, and a `Kernel` for each specialization that has been launched."""

import dataclasses
from typing import Any

from aiogpu._devices.device import Device
from aiogpu._errors import ArgumentError
from aiogpu._program.arguments import Arg
from aiogpu._program.module import BoundKernel, Kernel
from aiogpu._providers.provider import module_of
from aiogpu._providers.triton.arguments import Key, Rule, constant_key, specializer_for
from aiogpu._providers.triton.source import SCRATCH_NAMES, Specialization, TritonSource
from aiogpu._work.values import Mismatch

_NULL_SCRATCH = (0,) * len(SCRATCH_NAMES)
_NOT_COMPILED = (None, 0)


class JitFunction:
    def __init__(self, function: Any) -> None:
        self.name: str = function.__name__
        self.parameter_names: tuple[str, ...] = tuple(function.arg_names)
        self._function = function
        self._rules = [Rule.of(each) for each in function.params]
        self._defaults = {each.name: each.default for each in function.params if each.has_default}
        self._kernels: dict[tuple[Key, ...], Kernel] = {}

    def bind(self, named: dict[str, Any], grid: Any, device: Device) -> BoundKernel:
        """`named` holds the arguments and the options."""
        if self._function.pre_run_hooks:
            raise unsupported(self.name, "has a pre-run hook")
        if self._defaults:
            named = self._defaults | named
        keys, passed = self._specialize(named, device)
        kernel = self._kernels.get(keys) or self._add_kernel(keys, named)
        if self._function.used_global_vals:
            self._check_globals()
        if callable(grid):
            grid = grid(unwrapped(named))
        if "num_ctas" in named:
            grid = _in_blocks(grid, named)
        # Until the code is loaded, these are left for the binder to fill in.
        plan = kernel._plans.get(device.key)
        block, shared = _NOT_COMPILED if plan is None else plan.function.compiled_shape
        return BoundKernel(kernel, (*passed, *_NULL_SCRATCH), None, grid, block, shared)

    def _specialize(self, named: dict[str, Any], device: Device) -> tuple[tuple[Key, ...], Any]:
        keys: list[Key] = []
        passed: list[Any] = []
        try:
            for rule in self._rules:
                name = rule.name
                if name not in named:
                    raise Mismatch("is missing. Pass each parameter once.")
                value = named[name]
                if rule.is_constexpr:
                    keys.append(constant_key(value))
                else:
                    keys.append(specializer_for(type(value))(value, rule, passed, device))
            if len(named) > len(self._rules):
                for name in named:
                    if name not in self.parameter_names:
                        keys.append((name, constant_key(named[name])))
        except Mismatch as mismatch:
            raise ArgumentError(f"{self.name}: argument {name!r} {mismatch}") from None
        return tuple(keys), passed

    def _add_kernel(self, keys: tuple[Key, ...], named: dict[str, Any]) -> Kernel:
        from triton.backends.nvidia.compiler import CUDAOptions

        wanted, known = Specialization(), [each.name for each in dataclasses.fields(CUDAOptions)]
        for name, value in named.items():
            if name not in self.parameter_names and name not in known:
                raise ArgumentError(
                    f"{self.name} has no parameter {name!r}, and Triton has no such option. "
                    f"Its parameters are {', '.join(self.parameter_names)}."
                )
            # As in Triton, a parameter that is called num_warps is the option too.
            if name in known and value is not None:
                wanted.options[name] = getattr(value, "value", value)
        values = unwrapped(named)
        for parameter, key in zip(self._function.params, keys, strict=False):
            wanted.add(parameter.name, key, values[parameter.name], const=parameter.is_const)
        source = TritonSource(self.name, function=self._function, specialization=wanted)
        return self._kernels.setdefault(keys, module_of(source)._kernel(self.name))

    def _check_globals(self) -> None:
        for (name, _), (compiled, namespace) in self._function.used_global_vals.items():
            if (value := namespace.get(name)) is not compiled and value != compiled:
                raise ArgumentError(
                    f"{self.name} was compiled with the global {name} = {compiled}, which is now "
                    f"{value}. Pass it as a tl.constexpr argument instead."
                )


def unwrapped(named: dict[str, Any]) -> dict[str, Any]:
    """The arguments as the user's own functions expect to see them."""
    if Arg not in map(type, named.values()):
        return named
    return {name: each.value if type(each) is Arg else each for name, each in named.items()}


def unsupported(name: str, what: str) -> ArgumentError:
    return ArgumentError(
        f"The Triton kernel {name} {what}, which launch does not support. "
        "Call it inside capture or run."
    )


def _in_blocks(grid: Any, named: dict[str, Any]) -> Any:
    """Triton's grid counts programs, each of which is a cluster of `num_ctas` blocks."""
    blocks = named["num_ctas"] or 1
    if blocks == 1:
        return grid
    if isinstance(grid, tuple | list) and grid:
        return grid[0] * blocks, *grid[1:]
    return grid * blocks
