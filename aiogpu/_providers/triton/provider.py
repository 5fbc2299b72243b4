"""Follows a Triton launch through the kernel's decorators, down to one specialization."""

import functools
from collections.abc import Mapping
from typing import Any

from aiogpu._devices.device import Device
from aiogpu._errors import ArgumentError
from aiogpu._program.module import BoundKernel, Kernel
from aiogpu._providers.provider import Provider, Untuned, cached_by_type, is_subclass
from aiogpu._providers.triton.autotuning import UntunedLaunch, chosen_config, configured
from aiogpu._providers.triton.function import JitFunction, unsupported, unwrapped

# Ours is stored on Triton's object, so that the loaded code lives just as long as that does.
_ATTRIBUTE = "_aiogpu_function"


class TritonProvider(Provider):
    def recognizes(self, kind: type) -> bool:
        return is_subclass(kind, "triton", "KernelInterface") or is_subclass(
            kind, "triton.runtime.interpreter", "InterpretedFunction"
        )

    def kernel(self, candidate: Any) -> Kernel:
        raise ArgumentError(
            "A Triton kernel is compiled for the arguments of a launch, so it cannot be used "
            "here. Pass it to launch, with options such as num_ctas and launch_cooperative_grid "
            "among its args."
        )

    def translate(self, launch: BoundKernel, device: Device) -> BoundKernel | Untuned:
        kernel, args, size, grid, block, shared_mem = launch
        function = _function_of(kernel)
        if device.key == "cpu":
            raise ArgumentError(
                f"The CPU device cannot run {function.name}, which is a Triton kernel. Use a GPU."
            )
        if grid is None or size is not None or block is not None or shared_mem:
            raise ArgumentError(
                f"{function.name}: give a Triton kernel grid= alone. Its block and shared memory "
                "follow from num_warps and the code."
            )
        return _bind(function, kernel, _named(function, args), grid, device)


def _bind(
    function: JitFunction, kernel: Any, named: dict[str, Any], grid: Any, device: Device
) -> BoundKernel | Untuned:
    while (role := _role(type(kernel))) != "jit":
        if role == "heuristics":
            for name, heuristic in kernel.values.items():
                named[name] = heuristic(unwrapped(named))
        elif (config := chosen_config(function.name, kernel, named)) is not None:
            named = configured(function.name, named, config)
        else:
            bind = functools.partial(_bind, function, kernel.fn, grid=grid, device=device)
            return UntunedLaunch(function.name, kernel, named, bind)
        kernel = kernel.fn
    return function.bind(named, grid, device)


def _function_of(kernel: Any) -> JitFunction:
    function: JitFunction | None = getattr(kernel, _ATTRIBUTE, None)
    if function is None:
        roles, inner = [], kernel
        while (role := _role(type(inner))) in ("autotune", "heuristics"):
            roles.append(role)
            inner = inner.fn
        name = getattr(inner, "__name__", type(inner).__name__)
        if role != "jit" or inner.is_gluon():
            raise unsupported(name, f"has type {type(inner).__name__}")
        if roles.count("autotune") > 1:
            raise unsupported(name, "is autotuned twice")
        function = JitFunction(inner) if inner is kernel else _function_of(inner)
        setattr(kernel, _ATTRIBUTE, function)
    return function


@cached_by_type
def _role(kind: Any) -> str | None:
    """None for a class with a way of launching of its own, which we would bypass."""
    from triton.runtime import Autotuner, Heuristics, JITFunction

    roles = {JITFunction.run: "jit", Autotuner.run: "autotune", Heuristics.run: "heuristics"}
    return roles.get(getattr(kind, "run", None))


def _named(function: JitFunction, args: Any) -> dict[str, Any]:
    names = function.parameter_names
    if isinstance(args, tuple | list):
        if len(args) > len(names):
            raise ArgumentError(
                f"{function.name}({', '.join(names)}) takes {len(names)} arguments, but got "
                f"{len(args)}. To give options such as num_warps, pass a dict."
            )
        return dict(zip(names, args, strict=False))
    if isinstance(args, Mapping):
        return dict(args)
    raise ArgumentError(
        f"{function.name}: args has type {type(args).__name__}. Pass a tuple, as in (x,), or a "
        "dict by parameter name."
    )
