"""Sorts a Triton launch's arguments into what is compiled in and what is passed.

Triton compiles a kernel again for each combination of constants and types, and for whether each
integer and address is a multiple of 16. `None`, and an integer equal to 1, become constants. These
are Triton's own rules, written out because its binder takes only PyTorch's tensors, and its
first call would stall the loop while it imports PyTorch.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from aiogpu._program.arguments import Arg
from aiogpu._providers.provider import cached_by_type, is_subclass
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


class Rule:
    """A parameter's keys in pairs: for a value that is not a multiple of 16, and one that is."""

    def __init__(self, declared: Declared) -> None:
        self.name, self.is_constexpr = declared.name, declared.is_constexpr
        self.annotation, self.on_alignment = declared.annotation, declared.on_alignment
        self.folds_one = declared.specializes and not declared.annotation
        self.int32 = self.keys("i32")
        self.pointers: dict[object, tuple[str, str]] = {}  # by dtype

    def keys(self, inferred: str) -> tuple[str, str]:
        name = self.annotation or inferred
        is_whole = name != "u1" and not name.startswith(("fp", "bf"))
        return name, name + DIVISIBLE if self.on_alignment and is_whole else name

    def add_pointer_keys(self, dtype: object) -> tuple[str, str]:
        name = str(dtype).removeprefix("torch.")
        if name not in _ELEMENT_TYPES:
            raise Mismatch(f"is an array of {name}, which Triton lacks. View it as another dtype.")
        return self.pointers.setdefault(dtype, self.keys("*" + _ELEMENT_TYPES[name]))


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
    if is_constant_type(kind):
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
    if value == 1 and rule.folds_one:
        return 1
    passed.append(value)
    keys = rule.int32 if -(2**31) <= value < 2**31 else rule.keys("i64" if value < 2**63 else "u64")
    return keys[not value % DIVISOR]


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
    keys = rule.pointers.get(value.dtype) or rule.add_pointer_keys(value.dtype)
    return keys[not address % DIVISOR]


def _cupy_array(value: Any, rule: Rule, passed: list[Any], space: Space) -> Key:
    passed.append(value if value.flags.c_contiguous else Arg(value, strided=True))
    keys = rule.pointers.get(value.dtype) or rule.add_pointer_keys(value.dtype)
    return keys[not value.data.ptr % DIVISOR]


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
    dtype = array.dtype_name or array.native_dtype
    keys = rule.pointers.get(dtype) or rule.add_pointer_keys(dtype)
    return keys[not array.address % DIVISOR]


def _wrapped(value: Arg, rule: Rule, passed: list[Any], space: Space) -> Key:
    inner: list[Any] = []
    key = specialize(value.value, rule, inner, space)
    for each in inner:
        if isinstance(each, Arg):
            passed.append(replace(value, value=each.value, strided=True))
        else:
            passed.append(value if each is value.value else replace(value, value=each))
    return key


_BY_BASE_CLASS: dict[type, Callable[[Any, Rule, list[Any], Space], Key]] = {
    type(None): _constant,
    bool: _bool,
    int: _integer,
    float: _float,
    np.number: _numpy_scalar,
    np.bool_: _numpy_scalar,
    tuple: _tuple,
    Arg: _wrapped,
}
