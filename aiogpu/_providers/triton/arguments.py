"""Sorts a Triton launch's arguments into what is compiled in and what is passed.

Triton compiles a kernel again for each combination of constants and types, and for whether each
integer and address is a multiple of 16. `None`, and an integer equal to 1, become constants. These
are Triton's own rules, written out because its binder takes only PyTorch's tensors, and its
first call would stall the loop while it imports PyTorch.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from aiogpu._program.arguments import Arg
from aiogpu._providers.provider import is_subclass
from aiogpu._third_party.triton_internals import Declared, is_constant_type
from aiogpu._work.arrays import Space
from aiogpu._work.values import Mismatch

DIVISOR = 16
DIVISIBLE = f":{DIVISOR}"

Key = object
"""What the compiled code depends on in one argument.

For one that is passed, this is its type as a str, such as "i32" or "*fp16:16". For a tuple it is a
`TupleKey`, and for a constant anything else.
"""

_ELEMENT_TYPES = {
    "bool": "u1",
    "bfloat16": "bf16",
    "float8_e4m3fn": "fp8e4nv",
    "float8_e5m2": "fp8e5",
    **{f"float{bits}": f"fp{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
}


class TupleKey(NamedTuple):
    items: tuple[Key, ...]
    kind: type


class Place(NamedTuple):
    """Where a value that is passed stands among the arguments."""

    name: str
    path: tuple[int, ...]
    """Its indexes in nested tuples."""
    strided: bool = False


def specialize(
    value: Any, parameter: Declared, path: tuple[int, ...], places: list[Place], space: Space
) -> Key:
    """The key of an argument that is not declared constexpr. Adds what is passed to `places`."""
    value = value.value if isinstance(value, Arg) else value
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    if isinstance(value, tuple):
        items = [
            specialize(each, parameter, (*path, i), places, space) for i, each in enumerate(value)
        ]
        return TupleKey(tuple(items), type(value))
    is_foldable = value is None or (type(value) is int and value == 1 and parameter.specializes)
    if (is_foldable and not parameter.annotation) or is_constant_type(type(value)):
        return constant_key(value)
    inferred, number, strided = _describe(value, space)
    places.append(Place(parameter.name, path, strided))
    name = parameter.annotation or inferred
    is_whole = number is not None and name != "u1" and not name.startswith(("fp", "bf"))
    return (
        name + DIVISIBLE if is_whole and parameter.on_alignment and not number % DIVISOR else name
    )


def constant_key(value: Any) -> Key:
    """Tells apart what Python holds equal and Triton does not: 1, 1.0 and True, or 0.0 and -0.0."""
    kind = type(value)
    if kind is int:
        return int(value)
    if isinstance(value, float):
        return kind, value.hex()
    if isinstance(value, tuple):
        return kind, *map(constant_key, value)
    if is_subclass(kind, "triton.language", "constexpr"):
        return constant_key(value.value)
    if kind.__hash__ is None:
        raise Mismatch(f"is a {kind.__name__}, which cannot be a constant. Pass a hashable value.")
    return kind, value


def _describe(value: Any, space: Space) -> tuple[str, Any, bool]:
    """Its type, the integer or address that may be a multiple of 16, and whether it has gaps."""
    if value is None or isinstance(value, bool | float):
        return "u1" if isinstance(value, bool) else "fp32", None, False
    if isinstance(value, int):
        name = "i32" if -(2**31) <= value < 2**31 else "i64" if value < 2**63 else "u64"
        return name, value, False
    if (array := space.describe(value)) is not None:
        pointer = _pointer_type(array.dtype_name or array.native_dtype)
        return pointer, array.address, array.strides is not None
    if type(value).__name__ == "TensorDescriptor":
        raise Mismatch("is a TensorDescriptor. Call this kernel inside capture or run.")
    raise Mismatch(
        f"has type {type(value).__name__}. Pass an array, a number, None or a tuple of them, or "
        "declare the parameter tl.constexpr."
    )


@functools.lru_cache(maxsize=256)
def _pointer_type(dtype: object) -> str:
    if str(dtype) not in _ELEMENT_TYPES:
        raise Mismatch(f"is an array of {dtype}, which Triton lacks. View it as another dtype.")
    return "*" + _ELEMENT_TYPES[str(dtype)]
