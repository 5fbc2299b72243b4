"""Sorts a Triton launch's arguments into what is compiled in and what is passed.

Triton compiles a kernel again for each combination of constants and types, and for whether each
integer and address is a multiple of 16. `None`, and an integer equal to 1, become constants. These
are Triton's own rules, written out because its binder takes only PyTorch's tensors.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from aiogpu._program.arguments import Arg, Pointer
from aiogpu._providers.provider import cached_by_type, is_subclass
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


@dataclass(frozen=True, slots=True)
class Rule:
    """What a kernel's definition says about one parameter."""

    name: str
    is_constexpr: bool
    annotation: str
    """The type that it has whatever is passed, or ""."""
    specializes: bool
    on_alignment: bool

    @classmethod
    def of(cls, parameter: Any) -> "Rule":
        specializes = not parameter.do_not_specialize
        return cls(
            parameter.name,
            parameter.is_constexpr,
            parameter.annotation_type.replace("*k", "*"),
            specializes,
            specializes and not parameter.do_not_specialize_on_alignment,
        )


def specialize(value: Any, rule: Rule, passed: list[Any], space: Space) -> Key:
    """The key of an argument that is not declared constexpr. Adds what is passed to `passed`."""
    return specializer_for(type(value))(value, rule, passed, space)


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


@cached_by_type
def specializer_for(kind: type) -> Callable[[Any, Rule, list[Any], Space], Key]:
    if is_subclass(kind, "torch", "Tensor"):
        return _tensor
    if is_subclass(kind, "cupy", "ndarray"):
        return _cupy_array
    if is_subclass(kind, "triton.language", "constexpr") or is_subclass(
        kind, "triton", "JITFunction"
    ):
        return _constant
    for base, specializer in _BY_BASE_CLASS.items():
        if issubclass(kind, base):
            return specializer
    return _any_array


def _constant(value: Any, rule: Rule, passed: list[Any], space: Space) -> Key:
    if value is None and rule.annotation:
        passed.append(None)
        return rule.annotation
    return constant_key(value)


def _bool(value: bool, rule: Rule, passed: list[Any], space: Space) -> Key:
    passed.append(value)
    return rule.annotation or "u1"


def _float(value: float, rule: Rule, passed: list[Any], space: Space) -> Key:
    passed.append(value)
    return rule.annotation or "fp32"


def _integer(value: int, rule: Rule, passed: list[Any], space: Space) -> Key:
    name = rule.annotation
    if not name:
        if value == 1 and rule.specializes:
            return 1
        name = "i32" if -(2**31) <= value < 2**31 else "i64" if value < 2**63 else "u64"
    passed.append(value)
    if value % DIVISOR or not rule.on_alignment or name.startswith(("fp", "bf")) or name == "u1":
        return name
    return name + DIVISIBLE


def _numpy_scalar(value: np.generic, rule: Rule, passed: list[Any], space: Space) -> Key:
    return specialize(value.item(), rule, passed, space)


def _tuple(value: tuple[Any, ...], rule: Rule, passed: list[Any], space: Space) -> Key:
    return TupleKey(tuple([specialize(each, rule, passed, space) for each in value]), type(value))


# Triton's kernels take strides as arguments of their own, so a view with gaps is no mistake.


def _tensor(value: Any, rule: Rule, passed: list[Any], space: Space) -> Key:
    try:
        address, is_contiguous = value.data_ptr(), value.is_contiguous()
    except RuntimeError as error:
        raise Mismatch(f"is not a dense tensor ({error}). Pass x.to_dense().") from None
    passed.append(value if is_contiguous else Arg(value, strided=True))
    return _pointer_key(rule, value.dtype, address)


def _cupy_array(value: Any, rule: Rule, passed: list[Any], space: Space) -> Key:
    passed.append(value if value.flags.c_contiguous else Arg(value, strided=True))
    return _pointer_key(rule, value.dtype, value.data.ptr)


def _any_array(value: Any, rule: Rule, passed: list[Any], space: Space) -> Key:
    array = space.describe(value)
    if array is None:
        if type(value).__name__ == "TensorDescriptor":
            raise Mismatch("is a TensorDescriptor. Call this kernel inside capture or run.")
        raise Mismatch(
            f"has type {type(value).__name__}. Pass an array, a number, None or a tuple of "
            "them, or declare the parameter tl.constexpr."
        )
    passed.append(value if array.strides is None else Arg(value, strided=True))
    return _pointer_key(rule, array.dtype_name or array.native_dtype, array.address)


def _pointer(value: Pointer, rule: Rule, passed: list[Any], space: Space) -> Key:
    if not rule.annotation:
        raise Mismatch(
            "is a Pointer, which has no dtype. Pass an array, or annotate the parameter, as in "
            "x: tl.pointer_type(tl.float32)."
        )
    passed.append(value)
    return _pointer_key(rule, None, value.address)


def _wrapped(value: Arg, rule: Rule, passed: list[Any], space: Space) -> Key:
    inner: list[Any] = []
    key = specialize(value.value, rule, inner, space)
    for each in inner:
        if isinstance(each, Arg):
            passed.append(replace(value, value=each.value, strided=True))
        else:
            passed.append(value if each is value.value else replace(value, value=each))
    return key


def _pointer_key(rule: Rule, dtype: Any, address: int) -> Key:
    name = rule.annotation or _pointer_type(dtype)
    return name if address % DIVISOR or not rule.on_alignment else name + DIVISIBLE


@functools.lru_cache(maxsize=256)
def _pointer_type(dtype: Any) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in _ELEMENT_TYPES:
        raise Mismatch(f"is an array of {name}, which Triton lacks. View it as another dtype.")
    return "*" + _ELEMENT_TYPES[name]


_BY_BASE_CLASS: dict[type, Callable[[Any, Rule, list[Any], Space], Key]] = {
    type(None): _constant,
    bool: _bool,
    int: _integer,
    float: _float,
    np.number: _numpy_scalar,
    np.bool_: _numpy_scalar,
    tuple: _tuple,
    Arg: _wrapped,
    Pointer: _pointer,
}
