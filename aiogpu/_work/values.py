"""Converts values to a parameter's type."""

import contextlib
import ctypes
import enum
import math
import numbers
import struct
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from aiogpu._program.signature import Kind, Parameter
from aiogpu._work import fields

_FLOAT_FORMATS = {2: "<e", 4: "<f", 8: "<d"}
_HALVES: dict[str, Kind] = {"float16": "float", "bfloat16": "bfloat16"}
_LARGEST_BFLOAT16 = float.fromhex("0x1.fep127")

DLPACK_FORMATS = {
    4: "bfloat16",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}
"""The floats that NumPy lacks, by DLPack's code, as ml_dtypes and PyTorch both name them."""


class Mismatch(Exception):
    """The text continues a sentence that starts with the argument's name."""


def pack_value(parameter: Parameter, value: object) -> bytes:
    """The bytes of `value` as the parameter, which is neither a pointer nor the cancel token."""
    if isinstance(value, np.ndarray) and (
        value.ndim == 0 or (value.size == 1 and value.dtype.names)
    ):
        value = value.reshape(())[()]
    if isinstance(value, numbers.Real) and (name := fields.class_format(parameter)) in _HALVES:
        parameter = replace(parameter, kind=_HALVES[name])
    if parameter.kind == "struct" or _is_bytes_for(parameter, value):
        return _pack_raw(parameter, value)
    if parameter.lanes > 1 or _is_sequence_for_one_lane(parameter, value):
        return _pack_vector(parameter, value)
    return _pack_scalar(parameter, parameter.element_size, value)


def is_native(dtype: np.dtype[Any]) -> bool:
    """NumPy's own `isnative` does not look inside a field that is an array."""
    if dtype.names is None:
        return dtype.base.isnative
    return all(is_native(dtype[name].base) for name in dtype.names)


def _pack_scalar(parameter: Parameter, size: int, value: object) -> bytes:
    number = _as_number(parameter, value)
    if parameter.kind == "complex":
        parts = (number.real, number.imag)
        return b"".join(_pack_float(parameter, size // 2, part) for part in parts)
    if isinstance(number, complex):
        raise _wrong_type(parameter, value, "Pass its real or its imaginary part.")
    if parameter.kind in ("float", "bfloat16"):
        return _pack_float(parameter, size, number)
    if not isinstance(number, int):
        raise _wrong_type(parameter, value, "Convert it with int() or round().")
    signed = parameter.kind == "int"
    low = -(1 << 8 * size - 1) if signed else 0
    high = 1 if parameter.kind == "bool" else low + (1 << 8 * size) - 1
    if not low <= number <= high:
        raise Mismatch(
            f"is {_show(number)}, outside the range of {parameter.type_name} ({low} to {high}). "
            "Pass a value in range, or widen the parameter."
        )
    return number.to_bytes(size, "little", signed=signed)


def _as_number(parameter: Parameter, value: object) -> int | float | complex:
    # Only known host types: converting a device scalar would wait for the GPU.
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, np.generic):
        scalar: Any = value
        if value.dtype.kind in "biu":
            return int(scalar)
        if value.dtype.kind in "fc" or value.dtype.name == "bfloat16":
            number = complex(scalar) if value.dtype.kind == "c" else float(scalar)
            if np.isfinite(scalar) and not np.isfinite(number):
                raise _too_large(parameter, value)
            return number
    elif isinstance(value, int | float | complex):
        return value
    elif isinstance(value, numbers.Real):
        try:
            return float(value)
        except OverflowError:
            raise _too_large(parameter, value) from None
    if hasattr(value, "shape") and not isinstance(value, np.generic):
        raise _wrong_type(parameter, value, "Pass one number from the host, or declare a pointer.")
    raise _wrong_type(parameter, value, "Pass a number.")


def _pack_float(parameter: Parameter, size: int, number: float) -> bytes:
    try:
        if parameter.kind == "bfloat16":
            return struct.pack("<f", _round_to_bfloat16(float(number)))[2:]
        return struct.pack(_FLOAT_FORMATS[size], float(number))
    except OverflowError:
        raise _too_large(parameter, number) from None


def _round_to_bfloat16(number: float) -> float:
    """In one step, to nearest even: going through float32 would round twice."""
    if not math.isfinite(number):
        return number
    last_place = max(math.frexp(number)[1] - 8, -133)
    rounded = math.ldexp(round(math.ldexp(number, -last_place)), last_place)
    if abs(rounded) > _LARGEST_BFLOAT16:
        raise OverflowError
    return math.copysign(rounded, number)


def _pack_vector(parameter: Parameter, value: Any) -> bytes:
    if is_complex_pair(parameter) and isinstance(value, complex | np.complexfloating):
        value = (value.real, value.imag)
    elif isinstance(value, np.void):
        value = value.item()
    if not isinstance(value, tuple | list | np.ndarray) or len(value) != parameter.lanes:
        raise _wrong_type(parameter, value, f"Pass a tuple of {parameter.lanes} numbers.")
    packed = []
    for index, item in enumerate(value):
        try:
            packed.append(_pack_scalar(parameter, parameter.element_size // parameter.lanes, item))
        except Mismatch as error:
            raise Mismatch(f"has a component, {'xyzw'[index]}, that {error}") from None
    return b"".join(packed)


def _pack_raw(parameter: Parameter, value: object) -> bytes:
    size = parameter.element_size
    takes_numbers = fields.uniform_number(parameter) is not None
    kinds = "Vbiufc" if takes_numbers else "V"
    dtype = None
    if isinstance(value, (np.generic, np.ndarray) if takes_numbers else np.generic) and (
        value.dtype.kind in kinds
    ):
        if value.dtype.hasobject or not is_native(value.dtype):
            raise _wrong_type(parameter, value, "Use fields that are numbers in native byte order.")
        data, dtype = value.tobytes(), value.dtype
    elif isinstance(value, ctypes.Structure):
        data = bytes(value)
        with contextlib.suppress(NotImplementedError, TypeError):  # bit fields, or typed pointers
            dtype = np.dtype(type(value))
    elif isinstance(value, bytes | bytearray | memoryview):
        data = bytes(value)
    else:
        raise _wrong_type(parameter, value, f"Pass a NumPy structured scalar or {size} bytes.")
    if len(data) != size:
        hint = " (a dtype with align=True pads as C does)" if isinstance(value, np.void) else ""
        raise Mismatch(
            f"has {len(data)} bytes, but {parameter.type_name} has {size}. "
            f"Pass a value of that size{hint}."
        )
    if dtype is not None and (problem := fields.contradiction(parameter, dtype)):
        raise Mismatch(f"{problem}. Give it the struct's fields, in their order.")
    return data


def _is_bytes_for(parameter: Parameter, value: object) -> bool:
    return isinstance(value, bytes) and (parameter.lanes > 1 or parameter.type_name == "char")


def _is_sequence_for_one_lane(parameter: Parameter, value: object) -> bool:
    return isinstance(value, tuple | list) and parameter.type_name.endswith("1")  # as in float1


def is_complex_pair(parameter: Parameter) -> bool:
    """cuFloatComplex and cuDoubleComplex are float2 and double2."""
    return parameter.kind == "float" and parameter.lanes == 2 and parameter.element_size >= 8


def _wrong_type(parameter: Parameter, value: object, remedy: str) -> Mismatch:
    return Mismatch(f"is {_describe(value)}, but the kernel takes {parameter.type_name}. {remedy}")


def _too_large(parameter: Parameter, value: object) -> Mismatch:
    return Mismatch(
        f"is {_show(value)}, too large for {parameter.type_name}. "
        "Scale it, or pass math.inf if infinity is meant."
    )


def _describe(value: object) -> str:
    if value is None:
        return "None"
    if isinstance(value, int | float | complex | np.number):
        return f"the {type(value).__name__} {_show(value)}"
    if isinstance(value, tuple | list):
        return f"{an(type(value).__name__)} of {len(value)}"
    return "an array" if isinstance(value, np.ndarray) else an(type(value).__name__)


def _show(number: object) -> str:
    if isinstance(number, int | Fraction) and number.numerator.bit_length() > 128:
        return f"a number of {number.numerator.bit_length()} bits"  # str() may refuse it
    return str(number)


def an(thing: object) -> str:
    return f"{'an' if str(thing)[0] in 'aeioAEIO' else 'a'} {thing}"
