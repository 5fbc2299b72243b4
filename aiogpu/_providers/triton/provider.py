"""Follows a Triton launch through the kernel's decorators, down to one specialization."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from aiogpu._devices.device import Device
from aiogpu._errors import ArgumentError
from aiogpu._program.arguments import Arg
from aiogpu._program.module import BoundKernel, Kernel
from aiogpu._providers.provider import Provider, Untuned
from aiogpu._providers.triton.autotuning import UntunedLaunch
from aiogpu._providers.triton.function import JitFunction
from aiogpu._providers.triton.routes import Route, Routes
from aiogpu._pump import fingerprint
from aiogpu._third_party.triton_internals import Heuristics, Jit, Tuner, is_kernel_type, take_apart

Layers = Sequence[Tuner | Heuristics]

# Ours is stored on Triton's object, so that the loaded code lives just as long as that does.
_ATTRIBUTE = "_aiogpu_parts"


class TritonProvider(Provider):
    def recognizes(self, kind: type) -> bool:
        return is_kernel_type(kind)

    def kernel(self, candidate: Any) -> Kernel:
        raise ArgumentError(
            "A Triton kernel is compiled for the arguments of a launch, so it cannot be used "
            "here. Pass it to launch, with options such as num_ctas and launch_cooperative_grid "
            "among its args."
        )

    def translate(self, launch: BoundKernel, device: Device) -> BoundKernel | Untuned:
        kernel, args, size, grid, block, shared_mem = launch
        function, layers, routes = getattr(kernel, _ATTRIBUTE, None) or _parts(kernel)
        if not device.has_cuda_streams:
            raise ArgumentError(
                f"The CPU device cannot run {function.name}, which is a Triton kernel. Use a GPU."
            )
        if grid is None or size is not None or block is not None or shared_mem:
            raise ArgumentError(
                f"{function.name}: give a Triton kernel grid= alone. Its block and shared memory "
                "follow from num_warps and the code."
            )
        names, wrapped = function.parameter_names, {}
        mark, named = fingerprint(names, routes.passed, args) or (None, _named(function, args))
        if mark is None and Arg in map(type, named.values()):
            # A grid function, a heuristic and the tuner expect the values themselves.
            wrapped = {name: each for name, each in named.items() if type(each) is Arg}
            named |= {name: each.value for name, each in wrapped.items()}
            mark, _ = fingerprint(names, routes.passed, named) or (None, None)
        route = routes.get(mark)
        if route is not None and (route.choice is None or route.choice() is route.config):
            return route.bind(named, wrapped, grid, device)
        remember = functools.partial(routes.remember, mark, named)
        return _bind(function, layers, wrapped, grid, device, named, remember)


def _bind(
    function: JitFunction,
    layers: Layers,
    wrapped: dict[str, Arg],
    grid: Any,
    device: Device,
    given: dict[str, Any],
    remember: Callable[[Route], object] | None = None,
) -> BoundKernel | Untuned:
    named, choice, config = given, None, None
    for index, layer in enumerate(layers):
        if isinstance(layer, Tuner):
            choice = functools.partial(layer.chosen, layer.key(named))
            if (config := choice()) is None:
                inner = layers[index + 1 :]
                bind = functools.partial(_bind, function, inner, wrapped, grid, device)
                return UntunedLaunch(function.name, layer, named, grid, bind)
            named = layer.configured(named, config)
        else:
            remember = None  # a heuristic may look at anything, such as an array's shape
            for name, heuristic in layer.items():
                named[name] = heuristic(named)
    route = function.route(named, device)
    if remember is not None and choice is not None:
        settings = {name: each for name, each in named.items() if name not in given}
        remember(replace(route, added=settings | route.added, choice=choice, config=config))
    return route.bind(named, wrapped, grid, device)


def _parts(kernel: Any) -> tuple[JitFunction, Layers, Routes]:
    parts: tuple[JitFunction, Layers, Routes] | None = getattr(kernel, _ATTRIBUTE, None)
    if parts is None:
        layers, inner = take_apart(kernel)
        function = _parts(inner)[0] if layers else JitFunction(Jit(inner))
        keys = [each.key_names for each in layers if isinstance(each, Tuner)]
        routes = Routes(function.routes.passed.difference(*keys)) if layers else function.routes
        setattr(kernel, _ATTRIBUTE, parts := (function, layers, routes))
    return parts


def _named(function: JitFunction, args: Any) -> dict[str, Any]:
    names = function.parameter_names
    if isinstance(args, Mapping):
        return dict(args)
    if not isinstance(args, tuple | list):
        raise ArgumentError(
            f"{function.name}: args has type {type(args).__name__}. Pass a tuple, as in (x,), or a "
            "dict by parameter name."
        )
    if len(args) > len(names):
        raise ArgumentError(
            f"{function.name}({', '.join(names)}) takes {len(names)} arguments, but got "
            f"{len(args)}. To give options such as num_warps, pass a dict."
        )
    return dict(zip(names, args, strict=False))
