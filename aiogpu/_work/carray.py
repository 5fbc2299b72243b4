"""Fills in CuPy's `CArray<T, ndim>`, which a kernel takes by value in place of a pointer."""

import functools
import math
import re
import struct
from dataclasses import dataclass, replace

from aiogpu._errors import ArgumentError
from aiogpu._program.binary import declared
from aiogpu._program.signature import Parameter
from aiogpu._work.arrays import Array
from aiogpu._work.values import Mismatch

# The last parameter came with CuPy 14.3.
_TYPE = re.compile(r"(?:const )?CArray<(.+), (\d+), (true|false), (true|false)(?:, 0)?>")
_HALVES = {"float16": "__half", "bfloat16": "__nv_bfloat16"}


@dataclass(frozen=True, slots=True)
class CArray:
    pointer: Parameter
    """The pointer inside it."""
    ndim: int
    contiguous: bool
    short_indices: bool

    def pack(self, array: Array) -> bytes:
        if len(array.shape) != self.ndim:
            raise Mismatch(
                f"has {len(array.shape)} axes, but the kernel's CArray has {self.ndim}. Reshape it."
            )
        if self.contiguous and array.strides is not None:
            raise Mismatch("is not C-contiguous, as the kernel's CArray is. Pass a copy that is.")
        if self.short_indices and array.extent[1] > 2**31:
            raise Mismatch("spans over 2 GiB, but the kernel's CArray has 32-bit indices.")
        numbers = math.prod(array.shape), *array.shape, *array.steps
        return struct.pack(f"<Q{len(numbers)}q", array.address, *numbers)


@functools.lru_cache(maxsize=256)
def as_carray(parameter: Parameter) -> CArray | None:
    match = _TYPE.fullmatch(parameter.type_name)
    if match is None or parameter.size != 16 + 16 * int(match[2]):
        return None
    pointer = replace(_pointer_to(match[1]), name=parameter.name)
    return CArray(pointer, int(match[2]), match[3] == "true", match[4] == "true")


def _pointer_to(element: str) -> Parameter:
    element = re.sub(r"^(b?float16)\b", lambda match: _HALVES[match[1]], element)
    try:
        return declared.parse("CArray", f"{element}*").parameters[0]
    except ArgumentError:  # a struct, of which the name tells nothing
        return Parameter(None, f"{element}*", "struct", 0, 1, 1, 1, element.endswith(" const"))
