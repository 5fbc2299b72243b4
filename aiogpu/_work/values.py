"""Converts values to a parameter's type, and checks arrays against a pointer's."""

import ctypes
import enum
import math
import numbers
import struct
from fractions import Fraction
from typing import Any

import numpy as np

from aiogpu._program.signature import Parameter

_DTYPE_CODES = {"bool": "b", "int": "i", "uint": "u", "float": "f", "complex": "c"}
_FLOAT_FORMATS = {2: "<e", 4: "<f", 8: "<d"}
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
    """The bytes of `value` as the parameter, which is not a pointer."""
    if isinstance(value, np.ndarray) and (
        value.ndim == 0 or (value.size == 1 and value.dtype.names)
    ):
        value = value.reshape(())[()]
    if parameter.kind == "token":
        raise Mismatch("is the cancel token, which aiogpu fills in. Leave it out.")
    if parameter.kind in ("struct", "opaque") or _is_bytes_for(parameter, value):
        return _pack_raw(parameter, value)
    if parameter.lanes > 1 or _is_sequence_for_one_lane(parameter, value):
        return _pack_vector(parameter, value)
    return _pack_scalar(parameter, parameter.element_size, value)


def is_native(dtype: np.dtype[Any]) -> bool:
    """NumPy's own `isnative` does not look inside a field that is an array."""
    if dtype.names is None:
        return dtype.base.isnative
    return all(is_native(dtype[name].base) for name in dtype.names)


def array_dtype(parameter: Parameter) -> np.dtype[Any] | None:
    """The dtype with which an array of any length fits this pointer, if there is a usual one."""
    if parameter.pointer_depth > 1:
        return np.dtype(np.uint64)
    return _lane_dtype(parameter) if parameter.pointer_depth and parameter.lanes == 1 else None


def check_array(parameter: Parameter, dtype: np.dtype[Any], nbytes: int) -> None:
    """Raise `Mismatch` unless an array of this native-order dtype may be passed."""
    if dtype.hasobject:
        raise Mismatch("is an array of Python objects. Convert it to a numeric dtype.")
    if not parameter.pointer_depth:
        if parameter.kind != "opaque" or parameter.size != 8:
            raise Mismatch(f"is an array, but the kernel takes {parameter.type_name} by value.")
    elif parameter.pointer_depth > 1:
        if dtype.kind not in "iu" or dtype.itemsize != 8:
            raise Mismatch(
                f"is {_an(dtype)} array, but the kernel reads pointers. "
                "Pass device addresses in a uint64 array."
            )
    elif parameter.element_size:
        if not _holds_elements(parameter, dtype):
            raise Mismatch(_wrong_dtype(parameter, dtype))
        if nbytes % parameter.element_size:
            raise Mismatch(
                f"has {nbytes} bytes, which is not a whole number of {_element(parameter)} "
                f"({parameter.element_size} bytes each). Pad or trim it."
            )


def _holds_elements(parameter: Parameter, dtype: np.dtype[Any]) -> bool:
    size = parameter.element_size
    is_bytes = dtype.itemsize == 1 and dtype.kind in "iuSV"
    if parameter.kind in ("struct", "token"):
        return dtype.itemsize == size or is_bytes
    if parameter.lanes > 1 and dtype.names:
        fields = [dtype[name].base for name in dtype.names]
        return dtype.itemsize == size and all(_holds_elements(parameter, each) for each in fields)
    if parameter.kind == "bfloat16":
        return dtype.name in ("bfloat16", "void16", "uint16")
    if _element(parameter) == "char" or (size == 1 and parameter.kind == "uint" and dtype == "S1"):
        return is_bytes
    if _is_complex_pair(parameter) and dtype.kind == "c":
        return dtype.itemsize == size
    return bool(dtype == _lane_dtype(parameter))


def _wrong_dtype(parameter: Parameter, dtype: np.dtype[Any]) -> str:
    start = f"is {_an(dtype)} array, but the kernel {'reads' if parameter.const else 'takes'}"
    if parameter.kind == "bfloat16":
        return f"{start} bfloat16. Use ml_dtypes.bfloat16, or pass the bits as uint16."
    wanted = _lane_dtype(parameter)
    if wanted is None:
        return (
            f"{start} {_element(parameter)}, of {parameter.element_size} bytes, not "
            f"{dtype.itemsize}. Use a structured dtype of that size (align=True pads as C does)."
        )
    return f'{start} {wanted}. Convert it with {parameter.name or "array"}.astype("{wanted}").'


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
    if _is_complex_pair(parameter) and isinstance(value, complex | np.complexfloating):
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
    size, opaque = parameter.element_size, parameter.kind == "opaque"
    if isinstance(value, np.generic) and value.dtype.kind in ("Vbiufc" if opaque else "V"):
        if value.dtype.hasobject or not is_native(value.dtype):
            raise _wrong_type(parameter, value, "Use fields that are numbers in native byte order.")
        data = value.tobytes()
    elif isinstance(value, bytes | bytearray | memoryview | ctypes.Structure):
        data = bytes(value)
    elif opaque:
        example = f"np.int{8 * size}(...)" if size in (1, 2, 4, 8) else "a structured scalar"
        example += f" or np.float{8 * size}(...)" if size in (2, 4, 8) else ""
        raise Mismatch(
            f"is {_describe(value)}, but compiled code shows only that the parameter has {size} "
            f"bytes. Pass {example}, or declare its type with Module(..., signatures=...)."
        )
    else:
        raise _wrong_type(parameter, value, f"Pass a NumPy structured scalar or {size} bytes.")
    if len(data) != size:
        subject = "the parameter" if opaque else parameter.type_name
        hint = " (a dtype with align=True pads as C does)" if isinstance(value, np.void) else ""
        raise Mismatch(
            f"has {len(data)} bytes, but {subject} has {size}. Pass a value of that size{hint}."
        )
    return data


def _is_bytes_for(parameter: Parameter, value: object) -> bool:
    return isinstance(value, bytes) and (parameter.lanes > 1 or parameter.type_name == "char")


def _is_sequence_for_one_lane(parameter: Parameter, value: object) -> bool:
    return isinstance(value, tuple | list) and parameter.type_name.endswith("1")  # as in float1


def _is_complex_pair(parameter: Parameter) -> bool:
    """cuFloatComplex and cuDoubleComplex are float2 and double2."""
    return parameter.kind == "float" and parameter.lanes == 2 and parameter.element_size >= 8


def _lane_dtype(parameter: Parameter) -> np.dtype[Any] | None:
    code = _DTYPE_CODES.get(parameter.kind)
    return np.dtype(f"{code}{parameter.element_size // parameter.lanes}") if code else None


def _element(parameter: Parameter) -> str:
    return parameter.type_name.removeprefix("const ").rstrip("*")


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
        return f"{_an(type(value).__name__)} of {len(value)}"
    return "an array" if isinstance(value, np.ndarray) else _an(type(value).__name__)


def _show(number: object) -> str:
    if isinstance(number, int | Fraction) and number.numerator.bit_length() > 128:
        return f"a number of {number.numerator.bit_length()} bits"  # str() may refuse it
    return str(number)


def _an(thing: object) -> str:
    return f"{'an' if str(thing)[0] in 'aeioAEIO' else 'a'} {thing}"
