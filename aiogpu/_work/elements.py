"""Checks an array's elements against those that a pointer names."""

from typing import Any

import numpy as np

from aiogpu._program.signature import Parameter
from aiogpu._work import fields
from aiogpu._work.arrays import Array
from aiogpu._work.fields import element_name
from aiogpu._work.values import Mismatch, an, is_complex_pair

_DTYPE_CODES = {"bool": "b", "int": "i", "uint": "u", "float": "f", "complex": "c"}


def usual_format(parameter: Parameter) -> tuple[str, int] | None:
    """The name and the size of a dtype that fits this pointer in an array of any shape."""
    if parameter.pointer_depth > 1:
        return "uint64", 8
    if parameter.kind == "bfloat16":
        return "bfloat16", 2
    if (dtype := _lane_dtype(parameter)) is not None:
        return dtype.name, dtype.itemsize
    number = fields.uniform_number(parameter)
    if number is None or _is_padded(parameter):
        return None
    return _plain_name(parameter, number), number.size


def check_array(parameter: Parameter, array: Array) -> None:
    """Raise `Mismatch` unless the array's elements may be passed."""
    dtype = array.native_dtype
    if dtype.hasobject:
        raise Mismatch("is an array of Python objects. Convert it to a numeric dtype.")
    if parameter.pointer_depth > 1:
        if dtype.kind not in "iu" or dtype.itemsize != 8:
            raise Mismatch(
                f"is {_an_array(array)}, but the kernel reads pointers. "
                "Pass device addresses in a uint64 array."
            )
    elif parameter.kind == "struct" and not (
        fields.struct_numbers(parameter) or dtype.names or _is_bytes(array)
    ):
        raise Mismatch(
            f"is {_an_array(array)}, but the members of {element_name(parameter)} are not known, "
            "so plain numbers may be of the wrong type. Use a structured dtype with the struct's "
            f"fields, or pass the bytes with {_call(array, parameter, 'uint8', view=True)}."
        )
    elif parameter.pointer_depth and parameter.element_size:
        if parameter.kind in ("struct", "token"):
            _check_structs(parameter, array)
        elif dtype.names and (misplaced := fields.misplaced_field(parameter.members, dtype)):
            raise Mismatch(
                f"has the field {misplaced!r} in another place than {element_name(parameter)} has. "
                "Put the fields in the order x, y, z, w."
            )
        elif not _holds_numbers(parameter, dtype, array.dtype_name):
            raise _wrong_numbers(parameter, array)
        if array.nbytes % parameter.element_size:
            raise Mismatch(
                f"has {array.nbytes} bytes, which is not a whole number of "
                f"{element_name(parameter)} ({parameter.element_size} bytes each). Pad or trim it."
            )


def _check_structs(parameter: Parameter, array: Array) -> None:
    dtype, size, struct = array.native_dtype, parameter.element_size, element_name(parameter)
    is_raw = dtype.kind in "uSV" and not dtype.names and "float" not in _name(array)
    if (_is_bytes(array) and dtype.itemsize == 1) or (is_raw and dtype.itemsize == size):
        return
    number = fields.uniform_number(parameter)
    # A plain array of the struct's one kind of number, or of complex pairs of that.
    is_part = number is not None and not dtype.names and 0 < dtype.itemsize < size
    if dtype.itemsize == size or (is_part and size % dtype.itemsize == 0):
        if problem := fields.contradiction(parameter, dtype, array.dtype_name):
            problem = f"is {_an_array(array)}, which {problem}."
        elif is_part and _is_padded(parameter) and array.shape[-1:] != (size // dtype.itemsize,):
            raise Mismatch(
                f"has shape {array.shape}, but {struct} is padded to {size} bytes. "
                f"Give the last axis {size // dtype.itemsize} elements."
            )
        else:
            return
    else:
        problem = (
            f"is {_an_array(array)}, but the kernel {_verb(parameter)} {struct}, of {size} bytes, "
            f"not {dtype.itemsize}."
        )
    if number is None or dtype.names:
        remedy = "Use a structured dtype with the struct's fields (align=True pads as C does)."
    else:
        remedy = f"Convert it with {_call(array, parameter, _plain_name(parameter, number))}."
    raise Mismatch(f"{problem} {remedy}")


def _is_bytes(array: Array) -> bool:
    dtype = array.dtype
    is_raw = dtype.kind in "SV" or (dtype.kind in "iu" and dtype.itemsize == 1)
    return is_raw and not dtype.names and "float" not in _name(array)


def _holds_numbers(parameter: Parameter, dtype: np.dtype[Any], dtype_name: str = "") -> bool:
    size = parameter.element_size
    if parameter.lanes > 1 and dtype.names:
        members = [dtype[name].base for name in dtype.names]
        return dtype.itemsize == size and all(_holds_numbers(parameter, each) for each in members)
    if parameter.kind == "bfloat16":
        return (dtype_name or dtype.name) in ("bfloat16", "void16", "uint16")
    is_unsigned_byte = size == 1 and parameter.kind == "uint"
    if element_name(parameter) == "char" or (is_unsigned_byte and dtype == "S1"):
        return dtype.itemsize == 1 and dtype.kind in "iuSV"
    if is_complex_pair(parameter) and dtype.kind == "c":
        return dtype.itemsize == size
    return bool(dtype == _lane_dtype(parameter))


def _wrong_numbers(parameter: Parameter, array: Array) -> Mismatch:
    start = f"is {_an_array(array)}, but the kernel {_verb(parameter)}"
    wanted, given = _lane_dtype(parameter), array.native_dtype
    if wanted is None:
        remedy = "Use ml_dtypes.bfloat16, or pass the bits as uint16"
        if array.tensor is not None:
            remedy = f"Convert it with {_call(array, parameter, 'bfloat16')}"
        return Mismatch(f"{start} bfloat16. {remedy}.")
    convert, view = (_call(array, parameter, wanted.name, view=each) for each in (False, True))
    remedy = f"Convert it with {convert}"
    if wanted.kind in "iu":
        is_bits = given.kind in "iu" and given.itemsize in (wanted.itemsize, parameter.element_size)
        if is_bits or element_name(parameter) == "char":
            remedy = f"Pass the same bytes with {view}"
        elif wanted.itemsize == 1:
            remedy = f"Pass the same bytes with {view}, or convert the values with {convert}"
    if given == np.uint8 and wanted.itemsize > 1 and not array.on_device and array.tensor is None:
        raw = f'np.frombuffer({parameter.name or "array"}, "{wanted}")'
        remedy = f"Pass the same bytes with {raw}, or convert the values with {convert}"
    return Mismatch(f"{start} {wanted}. {remedy}.")


def _call(array: Array, parameter: Parameter, dtype: str, *, view: bool = False) -> str:
    is_tensor = array.tensor is not None
    method = "view" if view else "to" if is_tensor else "astype"
    argument = f"torch.{dtype}" if is_tensor else f'"{dtype}"'
    return f"{parameter.name or 'array'}.{method}({argument})"


def _lane_dtype(parameter: Parameter) -> np.dtype[Any] | None:
    code = _DTYPE_CODES.get(parameter.kind)
    return np.dtype(f"{code}{parameter.element_size // parameter.lanes}") if code else None


def _plain_name(parameter: Parameter, number: fields.Number) -> str:
    if number.format != fields.INTEGER:
        return number.format
    kind = parameter.fields[0].kind
    return kind if kind == "bool" else f"{'uint' if kind == 'void' else kind}{8 * number.size}"


def _is_padded(parameter: Parameter) -> bool:
    return sum(each.size for each in fields.struct_numbers(parameter)) < parameter.element_size


def _name(array: Array) -> str:
    return array.dtype_name or str(array.native_dtype)


def _an_array(array: Array) -> str:
    return "a structured array" if array.dtype.names else f"{an(_name(array))} array"


def _verb(parameter: Parameter) -> str:
    return "reads" if parameter.const else "takes"
