"""Any other library's arrays and streams, by way of the protocols that libraries share."""

import contextlib
import operator
from typing import Any

import numpy as np

from aiogpu._libraries import dlpack
from aiogpu._libraries.host import describe_numpy, viewing_as_numpy
from aiogpu._libraries.library import CPU, ON_A_GPU, ArrayLibrary, check_gpu
from aiogpu._libraries.streams import current_streams, stream_entry
from aiogpu._work.arrays import Array, External, gaps
from aiogpu._work.values import Mismatch


class _Exported(ArrayLibrary):
    def owns(self, kind: type) -> bool:
        return True

    def describe(self, value: Any, ordinal: int) -> Array | None:
        if isinstance(value, type | np.generic):  # a class has the attributes of its instances
            return None
        kind, index = dlpack_device(value)
        if kind == dlpack.CUDA:
            check_gpu(index, ordinal)
        on_gpu, described = kind in dlpack.GPU_KINDS, None
        if on_gpu or not kind:
            described = _describe_interface(value, ordinal)
        # An interface without a stream says nothing about order, while DLPack always does.
        if on_gpu and not (described and described.external):
            array = describe_on_gpu(value, ordinal)
            # A capsule from before DLPack 1 has no flag for this.
            array.read_only |= described is not None and described.read_only
            return array
        if described is not None:
            return described
        if hasattr(value, "__dlpack__"):
            return describe_on_host(value)
        with viewing_as_numpy():
            host = np.asarray(value) if hasattr(value, "__array_interface__") else None
        return None if host is None else describe_numpy(host)

    def is_on_device(self, value: Any) -> bool:
        return hasattr(type(value), "__dlpack_device__") and is_on_gpu(value)

    def external(self, value: Any, ordinal: int) -> External | None:
        if not hasattr(value, "__cuda_stream__"):
            return None
        if getattr(value, "device_id", -1) >= 0:
            check_gpu(value.device_id, ordinal)
        try:
            _, handle = value.__cuda_stream__()
            return (stream_entry(_stream_handle(handle), value),)
        except (TypeError, ValueError) as error:
            raise Mismatch(f"has a malformed __cuda_stream__ ({error!r}).") from None


EXPORTED = _Exported()


def dlpack_device(value: Any) -> tuple[int, int]:
    """Zero for the kind if there is no telling, as with a column that has missing values."""
    if hasattr(value, "__dlpack_device__"):
        with contextlib.suppress(BufferError, RuntimeError, TypeError, ValueError):
            kind, index = value.__dlpack_device__()
            return kind, index
    return 0, -1


def is_on_gpu(value: Any) -> bool:
    return dlpack_device(value)[0] in dlpack.GPU_KINDS


def describe_on_gpu(value: Any, ordinal: int) -> Array:
    kind, index = dlpack_device(value)
    check_gpu(index if kind == dlpack.CUDA else ordinal, ordinal)  # any GPU has managed memory
    side_streams = (entry for entry in current_streams(ordinal)() if entry[0])
    return dlpack.describe_dlpack(value, next(side_streams, stream_entry(0, None)))


def describe_on_host(value: Any) -> Array:
    is_copy = False
    with viewing_as_numpy():
        try:
            host = np.from_dlpack(value, copy=False)
        except TypeError:  # a producer or a NumPy from before DLPack had copies
            host = np.from_dlpack(value)
        except (BufferError, RuntimeError, ValueError):
            host, is_copy = np.from_dlpack(value), True
    array = describe_numpy(host)
    if is_copy:
        array.forbid_writes(dlpack.COPIED)
    return array


def _describe_interface(value: Any, ordinal: int) -> Array | None:
    if (interface := getattr(value, "__cuda_array_interface__", None)) is None:
        return None
    if ordinal == CPU:
        raise Mismatch(ON_A_GPU)
    try:
        address, read_only = interface["data"]
        shape, dtype = tuple(map(int, interface["shape"])), np.dtype(interface["typestr"])
        steps = interface.get("strides")
        strides = None if steps is None else gaps(shape, steps, dtype.itemsize)
        address, stream = int(address or 0), interface.get("stream")
        waits = () if stream is None else (stream_entry(_stream_handle(stream), value),)
    except (KeyError, TypeError, ValueError) as error:
        raise Mismatch(f"has a malformed __cuda_array_interface__ ({error!r}).") from None
    if interface.get("mask") is not None or not dtype.isnative:
        raise Mismatch("is masked or byte-swapped on the device. Pass a plain array.")
    return Array(value, address, shape, strides, dtype, True, bool(read_only), False, waits)


def _stream_handle(value: Any) -> int:
    if not 0 <= (handle := operator.index(value)) < 2**64:
        raise ValueError(f"{handle} is no stream")
    return handle
