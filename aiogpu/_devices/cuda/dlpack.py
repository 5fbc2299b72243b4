"""Reads a CUDA array's DLPack capsule, without consuming it or calling the driver."""

import ctypes
from typing import Any

import numpy as np

from aiogpu._work.arrays import Array, gaps
from aiogpu._work.values import Mismatch

CUDA, CUDA_MANAGED = 2, 13
_LEGACY_STREAM = 1
_READ_ONLY = 1
_KINDS = {0: "i", 1: "u", 2: "f", 4: "V", 5: "c", 6: "b"}  # 4 is bfloat16


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def describe_dlpack(value: Any) -> Array:
    """The producer orders its work before the default stream, which the result waits for."""
    try:
        try:
            capsule = value.__dlpack__(stream=_LEGACY_STREAM, max_version=(1, 0))
        except TypeError:
            capsule = value.__dlpack__(stream=_LEGACY_STREAM)
        name = _capsule_name(capsule)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Mismatch(f"cannot be exported through DLPack ({error}). Pass a copy.") from None
    address, read_only = _capsule_pointer(capsule, name), False
    if name == b"dltensor_versioned":
        versioned = _Versioned.from_address(address)
        tensor, read_only = versioned.tensor, bool(versioned.flags & _READ_ONLY)
    elif name == b"dltensor":
        tensor = _Tensor.from_address(address)
    else:
        raise Mismatch("gave a DLPack capsule that is already used. Export it afresh.")
    if tensor.code not in _KINDS or tensor.lanes != 1 or tensor.bits % 8:
        raise Mismatch("has a DLPack element type that is not supported. View it as integers.")
    try:
        dtype = np.dtype(f"{_KINDS[tensor.code]}{tensor.bits // 8}")
    except TypeError:
        dtype = np.dtype(f"V{tensor.bits // 8}")  # such as complex32, which NumPy lacks
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    strides = None
    if tensor.strides:
        steps = [tensor.strides[axis] * dtype.itemsize for axis in range(tensor.ndim)]
        strides = gaps(shape, steps, dtype.itemsize)
    data = (tensor.data or 0) + tensor.byte_offset
    default_stream = ((0, False, None),)
    return Array(
        (value, capsule), data, shape, strides, dtype, True, read_only, False, default_stream
    )
