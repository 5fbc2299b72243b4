"""A `@triton.jit` function, and a `Kernel` for each specialization that has been launched."""

from typing import Any

from aiogpu._devices.device import Device
from aiogpu._errors import ArgumentError
from aiogpu._program.module import Kernel
from aiogpu._providers.provider import module_of
from aiogpu._providers.triton.arguments import Key, Place, constant_key, specialize
from aiogpu._providers.triton.routes import Route, Routes, picker
from aiogpu._providers.triton.source import Specialization, TritonSource
from aiogpu._pump import fingerprint
from aiogpu._third_party.triton_internals import Jit, option_names
from aiogpu._work.values import Mismatch


class JitFunction:
    def __init__(self, jit: Jit) -> None:
        self.name, self._jit = jit.name, jit
        self.parameter_names = tuple(each.name for each in jit.parameters)
        # As in Triton, a parameter that is called num_warps is the option too.
        passed = {each.name for each in jit.parameters if not each.is_constexpr}
        self.routes = Routes(passed.difference(option_names()))
        self._kernels: dict[tuple[Key, ...], Kernel] = {}

    def route(self, named: dict[str, Any], device: Device) -> Route:
        """`named` holds the arguments and the options."""
        mark, _ = fingerprint((), self.routes.passed, named) or (None, None)
        return self.routes.get(mark) or self.routes.remember(mark, named, self._find(named, device))

    def _find(self, given: dict[str, Any], device: Device) -> Route:
        defaults = {name: each for name, each in self._jit.defaults.items() if name not in given}
        named = given | defaults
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
        return Route(self._jit, kernel, defaults, picker(places), named.get("num_ctas") or 1)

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
