"""Recognizes the arrays, streams and events of CuPy, PyTorch and others. Imports none of them."""

import contextlib
import functools
import operator
import sys
from typing import Any

import numpy as np

from aiogpu._devices.cuda import dlpack, driver
from aiogpu._devices.cuda.streams import current_streams, stream_entry
from aiogpu._pump import CALL_STREAM
from aiogpu._work.arrays import (
    IMMUTABLE,
    Array,
    External,
    buffer_owner,
    describe_host,
    gaps,
    loaded,
    tensor_dtype,
)
from aiogpu._work.values import Mismatch

# PyTorch may have given a tensor memory that a running call has freed, but is still using.
FOLLOWS_CALLS: External = ((CALL_STREAM, False, None),)
_BYTE = np.dtype(np.uint8)


def describe(value: Any, ordinal: int) -> Array | None:
    if isinstance(value, loaded("cupy", "ndarray")):
        if value.size:
            _check_device(value.data.device_id, ordinal)
        strides = None if value.flags.c_contiguous else value.strides
        return Array(value, value.data.ptr, value.shape, strides, value.dtype, True)
    if isinstance(value, loaded("torch", "Tensor")):
        if value.is_cuda:
            return _describe_tensor(value, ordinal)
    elif isinstance(value, loaded("cupy.cuda.memory", "MemoryPointer")):
        return _describe_memory(value, ordinal)
    elif not isinstance(value, np.ndarray | type) and (array := _describe_export(value, ordinal)):
        return array
    array = describe_host(value)
    if array is not None:
        pinned_memory = loaded("cupy.cuda.pinned_memory", "PinnedMemoryPointer")
        array.pinned = isinstance(buffer_owner(array.owner), pinned_memory)
    return array


def external(value: Any, ordinal: int) -> External | None:
    if isinstance(value, loaded("cupy.cuda.stream", "Event")):
        return ((value.ptr, True, value),)
    if isinstance(value, loaded("torch.cuda", "Event")):
        # PyTorch makes the event when it is first recorded. Until then nothing is pending.
        return ((value.cuda_event, True, value),) if value.cuda_event else ()
    if isinstance(value, loaded("torch.cuda", "Stream")):
        _check_device(value.device.index, ordinal)
        return (stream_entry(value.cuda_stream, value),)
    if hasattr(value, "__cuda_stream__"):
        if getattr(value, "device_id", -1) >= 0:
            _check_device(value.device_id, ordinal)
        try:
            _, handle = value.__cuda_stream__()
            return (stream_entry(_stream_handle(handle), value),)
        except (TypeError, ValueError) as error:
            raise Mismatch(f"has a malformed __cuda_stream__ ({error!r}).") from None
    return None


def _describe_memory(pointer: Any, ordinal: int) -> Array:
    """The bytes from a `MemoryPointer` to the end of its allocation."""
    if pointer.ptr:
        _check_device(pointer.device_id, ordinal)
    nbytes = max(pointer.mem.ptr + pointer.mem.size - pointer.ptr, 0)
    return Array(pointer, pointer.ptr, (nbytes,), None, _BYTE, True, typed=False)


def _describe_export(value: Any, ordinal: int) -> Array | None:
    """A device array by the CUDA array interface or by DLPack."""
    kind, index = _dlpack_device(value)
    if kind == dlpack.CUDA:
        _check_device(index, ordinal)
    on_gpu = kind in (dlpack.CUDA, dlpack.CUDA_MANAGED)
    is_jax = isinstance(value, loaded("jax", "Array"))
    interface = None
    if (on_gpu or not kind) and not is_jax:
        interface = getattr(value, "__cuda_array_interface__", None)
    described = None
    if interface is not None:
        described = _describe_interface(value, interface, None if on_gpu else ordinal)
    # An interface without a stream says nothing about order, while DLPack always does.
    if not on_gpu or (described is not None and described.external):
        return described
    side_streams = (entry for entry in current_streams(ordinal)() if entry[0])
    array = dlpack.describe_dlpack(value, next(side_streams, stream_entry(0, None)))
    # A capsule from before DLPack 1 has no flag for this.
    if is_jax:
        array.forbid_writes(IMMUTABLE)
    elif described is not None and described.read_only:
        array.read_only = True
    return array


def _dlpack_device(value: Any) -> tuple[int, int]:
    """Zero for the kind if there is no telling, as with a column that has missing values."""
    if hasattr(value, "__dlpack_device__"):
        with contextlib.suppress(BufferError, RuntimeError, TypeError, ValueError):
            kind, index = value.__dlpack_device__()
            return kind, index
    return 0, -1


def _stream_handle(value: Any) -> int:
    if not 0 <= (handle := operator.index(value)) < 2**64:
        raise ValueError(f"{handle} is no stream")
    return handle


def _check_device(found: int, ordinal: int) -> None:
    if found != ordinal:
        raise Mismatch(
            f"is on cuda:{found}, but this runtime is on cuda:{ordinal}. "
            "Copy it over, or use that device's runtime."
        )


def _describe_tensor(tensor: Any, ordinal: int) -> Array:
    _check_device(tensor.get_device(), ordinal)
    is_dense = tensor.layout is sys.modules["torch"].strided and not tensor.is_nested
    if not is_dense or tensor.is_conj() or tensor.is_neg():
        raise Mismatch(
            "is a sparse or nested tensor, or one that is lazily conjugated or negated. "
            "Pass x.to_dense().resolve_conj().resolve_neg()."
        )
    (dtype, dtype_name), shape = tensor_dtype(tensor.dtype), tuple(tensor.shape)
    strides = None if tensor.is_contiguous() else tuple(s * dtype.itemsize for s in tensor.stride())
    # Holding the storage keeps the memory if the tensor is pointed elsewhere meanwhile.
    owner = tensor.untyped_storage()
    return Array(
        owner,
        tensor.data_ptr(),
        shape,
        strides,
        dtype,
        True,
        external=FOLLOWS_CALLS,
        dtype_name=dtype_name,
    )


def _describe_interface(value: Any, interface: Any, ordinal: int | None) -> Array:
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
    if ordinal is not None and address and _several_gpus():
        which = driver.api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        try:
            found = driver.call("cuPointerGetAttribute", which, address)
        except driver.DriverError as error:
            raise Mismatch(f"does not point to device memory ({error}).") from None
        _check_device(found, ordinal)
    return Array(value, address, shape, strides, dtype, True, bool(read_only), False, waits)


@functools.cache
def _several_gpus() -> bool:
    return int(driver.call("cuDeviceGetCount")) > 1
