"""Compares the numbers in a dtype with those that the compiler found in a struct."""

import functools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from aiogpu._program.signature import Members, Parameter

INTEGER = "integer"
# Classes that hide their one number, or their few, from the compiler's probe.
_NUMBER_CLASS = re.compile(r"(b?float16)|__nv_fp8(?:x[24])?_(e4m3|e5m2|e8m0)")
_FLOAT8 = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "e8m0": "float8_e8m0fnu"}


class Number(NamedTuple):
    offset: int
    size: int
    format: str
    """A float's dtype name, `INTEGER`, or "" for bytes that may hold anything."""

    def __str__(self) -> str:
        what = f"an integer of {8 * self.size} bits" if self.format == INTEGER else self.format
        return f"{what} at byte {self.offset}"


def element_name(parameter: Parameter) -> str:
    return parameter.type_name.removeprefix("const ").rstrip("*")


def class_format(parameter: Parameter) -> str:
    """The format of CuPy's `float16` or `bfloat16` or of one of CUDA's 8-bit floats, else ""."""
    match = _NUMBER_CLASS.fullmatch(element_name(parameter))
    if match is None or parameter.kind != "struct":
        return ""
    if match[2]:
        return _FLOAT8[match[2]]
    return match[1] if parameter.element_size == 2 else ""


@functools.lru_cache(maxsize=256)
def struct_numbers(parameter: Parameter) -> tuple[Number, ...]:
    """Empty if the struct's contents are not known."""
    if name := class_format(parameter):
        size = 1 if name in _FLOAT8.values() else 2
        return tuple(Number(at, size, name) for at in range(0, parameter.element_size, size))
    numbers = []
    for offset, kind, size, length in parameter.fields:
        names = {"float": f"float{8 * size}", "bfloat16": "bfloat16", "struct": "", "token": ""}
        name = names.get(kind, INTEGER)
        numbers += [Number(offset + index * size, size, name) for index in range(length)]
    return tuple(numbers)


def uniform_number(parameter: Parameter) -> Number | None:
    """The struct's first number, if all the others are like it."""
    numbers = struct_numbers(parameter)
    kinds = {(each.size, each.format) for each in numbers}
    return numbers[0] if len(kinds) == 1 and numbers[0].format else None


@functools.lru_cache(maxsize=256)
def contradiction(parameter: Parameter, dtype: np.dtype[Any], dtype_name: str = "") -> str:
    """How a struct's worth of `dtype` differs from the struct, or "" if it may not differ.

    The dtype's size divides the struct's. `dtype_name` is as in `Array`.
    """
    if misplaced := misplaced_field(parameter.members, dtype):
        return f"has the field {misplaced!r} in another place than {element_name(parameter)} has"
    wanted = struct_numbers(parameter)
    if not wanted:
        return ""
    starts = range(0, parameter.element_size, dtype.itemsize)
    given = sorted(each for start in starts for each in _numbers(dtype, start, dtype_name))
    # The probe does not see `alignas` on a member, which can only move later members on.
    if len(given) == len(wanted) and all(
        (ours.offset >= theirs.offset > 0 or ours.offset == theirs.offset)
        and ours[1:] == theirs[1:]
        for ours, theirs in zip(given, wanted, strict=True)
    ):
        return ""
    by_byte = {each.offset + byte: each for each in wanted for byte in range(each.size)}
    for number in given:
        for byte in range(number.offset, number.offset + number.size):
            if (member := by_byte.get(byte)) and not _may_hold(number, member):
                return f"has {number}, where {element_name(parameter)} has {member}"
    return ""


def misplaced_field(members: Members, dtype: np.dtype[Any]) -> str:
    """A field that is named after a member but is not in that member's place, or "".

    Other names prove nothing: `("xy", "f4", 2)` may well stand for `float x, y`.
    """
    given, inner = dtype.names or (), dict(members)
    ours, theirs = [name for name in given if name in inner], [n for n in inner if n in given]
    is_flat = all(dtype[name].kind != "V" for name in given)
    if is_flat and len(given) == len(inner):
        ours, theirs = list(given), list(inner)
    for name, expected in zip(ours, theirs, strict=True):
        if name in inner and name != expected:
            return name
        if found := misplaced_field(inner.get(name, ()), dtype[name].base):
            return f"{name}.{found}"
    return ""


def _may_hold(number: Number, member: Number) -> bool:
    if number == member or not number.format or not member.format:
        return True
    if number.format != INTEGER:
        return False
    # Integers also stand for an array of bytes, and for the bits of the floats that NumPy lacks.
    return member.size == 1 or (member.format == "bfloat16" and number[:2] == member[:2])


def _numbers(dtype: np.dtype[Any], offset: int, dtype_name: str = "") -> Iterator[Number]:
    if dtype.fields is not None:
        for name in dtype.names or ():
            yield from _numbers(dtype.fields[name][0], offset + dtype.fields[name][1])
    elif dtype.shape:
        for index in range(math.prod(dtype.shape)):
            yield from _numbers(dtype.base, offset + index * dtype.base.itemsize)
    elif (name := dtype_name or dtype.name).startswith("complex"):
        size = dtype.itemsize // 2
        yield from (Number(offset + part, size, f"float{8 * size}") for part in (0, size))
    elif "float" in name:
        yield Number(offset, dtype.itemsize, name)
    else:
        yield Number(offset, dtype.itemsize, INTEGER if dtype.kind in "biumM" else "")
