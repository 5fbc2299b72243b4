"""Recognizes the arrays, streams and events of CuPy, PyTorch and others. Imports none of them."""

import contextlib
import ctypes
import functools
import operator
import sys
from typing import Any

import numpy as np

from aiogpu._devices.cuda import dlpack, libcuda
from aiogpu._work.arrays import Array, External, buffer_owner, describe_host, gaps
from aiogpu._work.values import Mismatch

_LEGACY_STREAM = 1
_POINTER_DEVICE_ORDINAL = 9


def loaded(module: str, name: str) -> Any:
    """A class of a module that is already imported, or what nothing is an instance of."""
    return getattr(sys.modules.get(module), name, ())


def imported_torch() -> Any:
    """PyTorch, unless it is not imported, or another thread is still importing it."""
    torch = sys.modules.get("torch")
    return None if getattr(getattr(torch, "__spec__", None), "_initializing", False) else torch


def started_torch() -> Any:
    """PyTorch, if it is imported and has started CUDA."""
    cuda = sys.modules.get("torch.cuda")
    return sys.modules["torch"] if getattr(cuda, "_initialized", False) else None


def stream_entry(handle: int, owner: object) -> tuple[int, bool, object]:
    # Handles 0 and 1 both name the default stream, and those up to 2 have no owner.
    return 0 if handle == _LEGACY_STREAM else handle, False, owner if handle > 2 else None


def describe(value: Any, ordinal: int) -> Array | None:
    if isinstance(value, loaded("cupy", "ndarray")):
        if value.size:
            _check_device(value.data.device_id, ordinal)
        strides = None if value._c_contiguous else value.strides
        return Array(value, value.data.ptr, value.shape, strides, value.dtype, True)
    if isinstance(value, loaded("torch", "Tensor")):
        if value.is_cuda:
            return _describe_tensor(value, ordinal)
    elif not isinstance(value, np.ndarray | type):
        kind, index = _dlpack_device(value)
        if kind == dlpack.CUDA:
            _check_device(index, ordinal)
        on_gpu = kind in (dlpack.CUDA, dlpack.CUDA_MANAGED)
        interface = getattr(value, "__cuda_array_interface__", None) if on_gpu or not kind else None
        # An interface without a stream says nothing about order, while DLPack always does.
        if interface is not None and not (on_gpu and interface.get("stream") is None):
            return _describe_interface(value, interface, None if on_gpu else ordinal)
        if on_gpu:
            return dlpack.describe_dlpack(value)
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
    dtype, shape = _tensor_dtype(tensor.dtype), tuple(tensor.shape)
    strides = None if tensor.is_contiguous() else tuple(s * dtype.itemsize for s in tensor.stride())
    # Holding the storage keeps the memory if the tensor is pointed elsewhere meanwhile.
    return Array(tensor.untyped_storage(), tensor.data_ptr(), shape, strides, dtype, True)


@functools.cache
def _tensor_dtype(dtype: Any) -> np.dtype[Any]:
    try:
        return np.dtype(str(dtype).removeprefix("torch."))
    except TypeError:
        return np.dtype(f"V{dtype.itemsize}")  # such as bfloat16, which NumPy lacks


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
        try:
            pointer, found = ctypes.c_uint64(address), ctypes.c_int()
            libcuda.call(
                "cuPointerGetAttribute", ctypes.byref(found), _POINTER_DEVICE_ORDINAL, pointer
            )
        except libcuda.DriverError as error:
            raise Mismatch(f"does not point to device memory ({error}).") from None
        _check_device(found.value, ordinal)
    return Array(value, address, shape, strides, dtype, True, bool(read_only), False, waits)


@functools.cache
def _several_gpus() -> bool:
    return libcuda.query("cuDeviceGetCount") > 1
