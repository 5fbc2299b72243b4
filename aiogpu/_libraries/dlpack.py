"""Reads a CUDA array's DLPack capsule, without consuming it or calling the driver."""

import contextlib
import ctypes
from typing import Any

import numpy as np

from aiogpu._libraries.streams import LEGACY_STREAM
from aiogpu._work.arrays import Array, ExternalEntry, gaps
from aiogpu._work.values import DLPACK_FORMATS, Mismatch

CUDA = 2
GPU_KINDS = (CUDA, 13)  # the second is managed memory
COPIED = "is exported through DLPack as a copy, where writes would be lost"
_VERSION = (1, 1)
_READ_ONLY, _IS_COPIED = 1, 2
_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}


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


def describe_dlpack(value: Any, consumer: ExternalEntry) -> Array:
    """The producer orders its work before the stream `consumer`, which the result waits for.

    With the caller's current stream, a producer that queues there too need not record an event.
    That would hold the loop for as long as another thread is freeing memory or loading code.
    """
    stream = consumer[0] or LEGACY_STREAM
    try:
        try:
            capsule = value.__dlpack__(stream=stream, max_version=_VERSION)
        except TypeError:
            capsule = value.__dlpack__(stream=stream)
        name = _capsule_name(capsule)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Mismatch(f"cannot be exported through DLPack ({error}). Pass a copy.") from None
    address, flags = _capsule_pointer(capsule, name), 0
    if name == b"dltensor_versioned":
        versioned = _Versioned.from_address(address)
        if (major := versioned.version[0]) != _VERSION[0]:  # nothing else may then be read
            raise Mismatch(
                f"is exported as DLPack {major}, but aiogpu reads DLPack {_VERSION[0]}. "
                "Convert it to a CuPy array or a PyTorch tensor."
            )
        tensor, flags = versioned.tensor, versioned.flags
    elif name == b"dltensor":
        tensor = _Tensor.from_address(address)
    else:
        raise Mismatch("gave a DLPack capsule that is already used. Export it afresh.")
    dtype, dtype_name = _element_type(tensor)
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    strides = None
    if tensor.strides:
        steps = [tensor.strides[axis] * dtype.itemsize for axis in range(tensor.ndim)]
        strides = gaps(shape, steps, dtype.itemsize)
    data = (tensor.data or 0) + tensor.byte_offset
    array = Array((value, capsule), data, shape, strides, dtype, True, bool(flags & _READ_ONLY))
    array.external, array.dtype_name = (consumer,), dtype_name
    if flags & _IS_COPIED:
        array.forbid_writes(COPIED)
    return array


def _element_type(tensor: _Tensor) -> tuple[np.dtype[Any], str]:
    """An `Array`'s `dtype` and `dtype_name`."""
    code, size = tensor.code, tensor.bits // 8
    if tensor.lanes == 1 and tensor.bits % 8 == 0:
        if code in DLPACK_FORMATS:
            return np.dtype(f"V{size}"), DLPACK_FORMATS[code]
        if (code, size) == (5, 4):
            return np.dtype("V4"), "complex32"
        with contextlib.suppress(KeyError, TypeError):
            return np.dtype(f"{_KINDS[code]}{size}"), ""
    raise Mismatch("has a DLPack element type that is not supported. View it as integers.")
