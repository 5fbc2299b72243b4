"""Follows a Triton launch through the kernel's decorators, down to one specialization."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from aiogpu._devices.device import Device
from aiogpu._errors import ArgumentError
from aiogpu._program.arguments import Arg
from aiogpu._program.module import BoundKernel, Kernel
from aiogpu._providers.provider import Provider, Untuned
from aiogpu._providers.triton.autotuning import UntunedLaunch
from aiogpu._providers.triton.function import JitFunction
from aiogpu._providers.triton.memo import Memo
from aiogpu._pump import fingerprint
from aiogpu._third_party.triton_internals import Heuristics, Jit, Tuner, is_kernel_type, take_apart

Layers = Sequence[tuple[Tuner, Memo[Hashable]] | Heuristics]
"""Each tuner has its keys beside it."""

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
        function, layers = getattr(kernel, _ATTRIBUTE, None) or _parts(kernel)
        if not device.has_cuda_streams:
            raise ArgumentError(
                f"The CPU device cannot run {function.name}, which is a Triton kernel. Use a GPU."
            )
        if grid is None or size is not None or block is not None or shared_mem:
            raise ArgumentError(
                f"{function.name}: give a Triton kernel grid= alone. Its block and shared memory "
                "follow from num_warps and the code."
            )
        named, wrapped = _named(function, args), {}
        if Arg in map(type, named.values()):
            # A grid function, a heuristic and the tuner expect the values themselves.
            wrapped = {name: each for name, each in named.items() if type(each) is Arg}
            named |= {name: each.value for name, each in wrapped.items()}
        if not layers:
            return function.bind(named, wrapped, grid, device)
        return _bind(function, layers, wrapped, grid, device, named)


def _bind(
    function: JitFunction,
    layers: Layers,
    wrapped: dict[str, Arg],
    grid: Any,
    device: Device,
    named: dict[str, Any],
) -> BoundKernel | Untuned:
    for layer in layers:
        if not isinstance(layer, tuple):
            for name, heuristic in layer.items():
                named[name] = heuristic(named)
            continue
        tuner, keys = layer
        mark = fingerprint(named, keys.passed)
        config = tuner.chosen(keys.get(mark) or keys.remember(mark, named, tuner.key(named)))
        if config is None:
            inner = layers[layers.index(layer) + 1 :]
            bind = functools.partial(_bind, function, inner, wrapped, grid, device)
            return UntunedLaunch(function.name, tuner, named, grid, bind)
        named = tuner.configured(named, config)
    return function.bind(named, wrapped, grid, device)


def _parts(kernel: Any) -> tuple[JitFunction, Layers]:
    parts: tuple[JitFunction, Layers] | None = getattr(kernel, _ATTRIBUTE, None)
    if parts is None:
        decorators, inner = take_apart(kernel)
        function = _parts(inner)[0] if decorators else JitFunction(Jit(inner))
        parts = (
            function,
            [
                (each, Memo(function.passed - each.key_names)) if isinstance(each, Tuner) else each
                for each in decorators
            ],
        )
        setattr(kernel, _ATTRIBUTE, parts)
    return parts


def _named(function: JitFunction, args: Any) -> dict[str, Any]:
    names = function.parameter_names
    if isinstance(args, (tuple, list)):
        if len(args) > len(names):
            raise ArgumentError(
                f"{function.name}({', '.join(names)}) takes {len(names)} arguments, but got "
                f"{len(args)}. To give options such as num_warps, pass a dict."
            )
        return dict(zip(names, args))  # noqa: B905, since a keyword would slow every launch
    if isinstance(args, (dict, Mapping)):
        return dict(args)
    raise ArgumentError(
        f"{function.name}: args has type {type(args).__name__}. Pass a tuple, as in (x,), or a "
        "dict by parameter name."
    )
