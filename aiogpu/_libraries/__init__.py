"""One adapter for each library whose arrays aiogpu takes. None imports its library."""

import functools
from typing import Any

from aiogpu._libraries.cpu import CPU_DEVICE
from aiogpu._libraries.cupy import CUPY
from aiogpu._libraries.exported import EXPORTED
from aiogpu._libraries.host import HOST
from aiogpu._libraries.jax import JAX
from aiogpu._libraries.library import CPU, ArrayLibrary
from aiogpu._libraries.torch import TORCH
from aiogpu._work.arrays import Array
from aiogpu._work.values import Mismatch

__all__ = [
    "CPU",
    "LIBRARIES",
    "TORCH",
    "ArrayLibrary",
    "Mismatch",
    "describe",
    "describe_result",
    "library_of",
    "wait_for",
]

LIBRARIES: tuple[ArrayLibrary, ...] = (HOST, CUPY, TORCH, CPU_DEVICE, JAX, EXPORTED)


@functools.lru_cache(1024)
def _library_of_type(kind: type) -> ArrayLibrary:
    return next(each for each in LIBRARIES if each.owns(kind))


def library_of(value: object) -> ArrayLibrary:
    """A value of no known library, which need not be an array, gives `EXPORTED`."""
    kind: Any = type(value)
    return _library_of_type(kind)


def describe(value: object, ordinal: int) -> Array | None:
    """None if `value` is no array. Raises `Mismatch` if that device cannot use it."""
    return library_of(value).describe(value, ordinal)


def describe_result(value: object, ordinal: int) -> Array | None:
    """What a function returned, or a packed copy. None if it is not on the device. Blocks."""
    library = library_of(value)
    if (packed := library.packed(value)) is None:
        return None
    array = library.describe(packed, ordinal)
    assert array is not None
    # On the CPU device, host tensors stand in for a GPU's.
    array.on_device |= ordinal == CPU
    return array if array.on_device else None


def wait_for(result: Any) -> Any:
    """Returns a function's result, once the libraries with streams of their own have made it."""
    for library in LIBRARIES:
        library.wait_for(result)
    return result
