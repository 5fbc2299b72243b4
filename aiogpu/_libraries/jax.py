"""JAX, whose arrays never change, and which works on streams of its own."""

import sys
from typing import Any

from aiogpu._libraries.exported import describe_on_gpu, describe_on_host, is_on_gpu
from aiogpu._libraries.library import ArrayLibrary, imported
from aiogpu._work.arrays import Array, loaded


class _Jax(ArrayLibrary):
    def owns(self, kind: type) -> bool:
        return issubclass(kind, loaded("jax", "Array"))

    def describe(self, value: Any, ordinal: int) -> Array:
        array = describe_on_gpu(value, ordinal) if is_on_gpu(value) else describe_on_host(value)
        # A capsule from before DLPack 1 has no flag for this.
        array.forbid_writes("is a JAX array, which is read-only")
        array.immutable = not array.on_device
        return array

    def is_on_device(self, value: Any) -> bool:
        return is_on_gpu(value)

    def wrap(self, array: Any, dtype_name: str) -> Any:
        return sys.modules["jax"].numpy.from_dlpack(array).view(dtype_name)

    def memory_of(self, value: Any) -> object:
        return value

    def packed(self, value: Any) -> Any:
        return value.block_until_ready()

    def wait_for(self, result: object) -> None:
        if (jax := imported("jax")) is not None:
            jax.block_until_ready(result)  # which knows the arrays inside JAX's own containers


JAX = _Jax()
