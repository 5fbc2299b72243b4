"""A `@triton.jit` function, and a `Kernel` for each specialization that has been launched."""

from typing import Any

from aiogpu._devices.device import Device
from aiogpu._errors import ArgumentError
from aiogpu._program.arguments import Arg
from aiogpu._program.module import BoundKernel, Kernel
from aiogpu._providers.provider import module_of
from aiogpu._providers.triton.arguments import DIVISOR, Key, Rule, constant_key, specializer_for
from aiogpu._providers.triton.source import Specialization, TritonSource
from aiogpu._third_party.triton_internals import SCRATCH_NAMES, Jit, option_names
from aiogpu._work.values import Mismatch

_NULL_SCRATCH = (0,) * len(SCRATCH_NAMES)
_NOT_COMPILED = (None, 0)


class JitFunction:
    def __init__(self, jit: Jit) -> None:
        self.name, self._jit = jit.name, jit
        self.parameter_names = tuple(each.name for each in jit.parameters)
        self._rules = [Rule(each) for each in jit.parameters]
        self._kernels: dict[tuple[Key, ...], Kernel] = {}

    def bind(
        self, named: dict[str, Any], wrapped: dict[str, Arg], grid: Any, device: Device
    ) -> BoundKernel:
        """`named` holds the arguments and the options, and `wrapped` any `Arg` around them."""
        self._jit.check()
        if self._jit.defaults:
            named = self._jit.defaults | named
        keys, passed = self._specialize(named | wrapped, device)
        kernel = self._kernels.get(keys) or self._add_kernel(keys, named)
        if callable(grid):
            grid = grid(named)
        if (blocks := named.get("num_ctas") or 1) != 1:
            grid = _in_blocks(grid, blocks)
        # Until the code is loaded, these are left for the binder to fill in.
        plan = kernel._plans.get(device.key)
        block, shared = _NOT_COMPILED if plan is None else plan.function.compiled_shape
        return BoundKernel(kernel, (*passed, *_NULL_SCRATCH), None, grid, block, shared)

    def _specialize(self, unused: dict[str, Any], device: Device) -> tuple[tuple[Key, ...], Any]:
        """Most arguments are small integers, so those are dealt with in line."""
        keys: list[Key] = []
        passed: list[Any] = []
        try:
            for rule in self._rules:
                value = unused.pop(name := rule.name)
                kind = type(value)
                if rule.is_constexpr:
                    keys.append(value if kind is int else constant_key(value))
                elif kind is int and 1 < value < 2**31:
                    passed.append(value)
                    keys.append(rule.int32[not value % DIVISOR])
                else:
                    keys.append(specializer_for(kind)(value, rule, passed, device))
            for name, value in unused.items():
                keys += name, value if type(value) is int else constant_key(value)
        except KeyError:
            raise ArgumentError(f"{self.name}: argument {name!r} is missing. Pass it.") from None
        except Mismatch as mismatch:
            raise ArgumentError(f"{self.name}: argument {name!r} {mismatch}") from None
        return tuple(keys), passed

    def _add_kernel(self, keys: tuple[Key, ...], named: dict[str, Any]) -> Kernel:
        wanted, known = Specialization(), option_names()
        for name, value in named.items():
            if name not in self.parameter_names and name not in known:
                raise ArgumentError(
                    f"{self.name} has no parameter {name!r}, and Triton has no such option. "
                    f"Its parameters are {', '.join(self.parameter_names)}."
                )
            # As in Triton, a parameter that is called num_warps is the option too.
            if name in known and value is not None:
                wanted.options[name] = getattr(value, "value", value)
        for parameter, key in zip(self._jit.parameters, keys, strict=False):
            wanted.add(parameter.name, key, named[parameter.name], const=parameter.is_const)
        source = TritonSource(self.name, jit=self._jit, specialization=wanted)
        return self._kernels.setdefault(keys, module_of(source)._kernel(self.name))


def _in_blocks(grid: Any, blocks: int) -> Any:
    """Triton's grid counts programs, each of which is a cluster of `num_ctas` blocks."""
    if isinstance(grid, tuple | list) and grid:
        return grid[0] * blocks, *grid[1:]
    return grid * blocks
