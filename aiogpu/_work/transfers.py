"""Checks copies and fills, and turns them into work."""

import inspect
import math
from dataclasses import replace
from typing import Any

import numpy as np

from aiogpu._errors import ArgumentError
from aiogpu._pump import Direction, Mode, Work
from aiogpu._work.aliasing import suspects
from aiogpu._work.arrays import Array, Space
from aiogpu._work.rows import copy_rows
from aiogpu._work.values import Mismatch, is_native

_MAX_AXES = 32


def require_array(
    space: Space,
    value: object,
    where: str,
    *,
    on_device: bool | None,
    writes: bool = False,
    strided: bool = False,
) -> Array:
    """Describe an array that is to be copied. `on_device=None` takes either kind.

    `strided` allows a device view with gaps, whose copy to or from the host takes scratch memory.
    """
    try:
        array = space.describe(value)
        if array is None:
            remedy = "Pass a device array" if on_device else "Pass a NumPy array or bytes"
            if inspect.isawaitable(value):
                remedy = "Await it first"
            raise Mismatch(f"has type {type(value).__name__}, which is not an array. {remedy}.")
        if on_device and not array.on_device:
            raise Mismatch("is a host array, but must be on the device. Upload it first.")
        if on_device is False and array.on_device:
            raise Mismatch("is on the device, but must be a host array. Use copy() instead.")
        if array.on_device and array.strides is not None and not strided:
            raise Mismatch("is a strided device view. Pass a C-contiguous array.")
        if writes and array.read_only:
            raise Mismatch(f"{array.read_only_text}. Pass an array that can be written.")
    except Mismatch as mismatch:
        raise ArgumentError(f"{where} {mismatch}") from None
    return array


def device_dtype(where: str, dtype: Any) -> np.dtype[Any]:
    try:
        resolved: np.dtype[Any] = np.dtype(dtype)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f'{where}: {error}. Pass a dtype such as "float32".') from None
    is_number = resolved.kind in "biufc" and resolved.char not in "gG"
    is_record = resolved.kind == "V" and resolved.itemsize and not resolved.subdtype
    if not (is_number or is_record) or resolved.hasobject:
        raise ArgumentError(
            f"{where}: a device array cannot hold {resolved}. Convert it, or view it as integers."
        )
    return resolved if is_native(resolved) else resolved.newbyteorder("=")


def array_shape(where: str, shape: Any) -> tuple[int, ...]:
    axes = shape if isinstance(shape, tuple | list) else (shape,)
    if not all(isinstance(each, int | np.integer) and each >= 0 for each in axes):
        raise ArgumentError(f"{where}: the shape is {shape!r}. Use whole numbers from 0 up.")
    if len(axes) > _MAX_AXES or math.prod(max(int(each), 1) for each in axes) >= 2**58:
        raise ArgumentError(
            f"{where}: no array can have the shape {shape!r}. Use at most {_MAX_AXES} axes and "
            "fewer than 2**58 elements."
        )
    return tuple(map(int, axes))


def check_match(where: str, source: Array, target: Array) -> None:
    # A format that NumPy lacks matches itself, and plain bytes of its size.
    formats = {each.dtype_name for each in (source, target)} - {""}
    same_dtype = source.native_dtype == target.native_dtype and len(formats) < 2
    if source.shape == target.shape and same_dtype:
        return
    # Host bytes have no shape or type of their own.
    host = source if target.on_device else target
    is_bytes = not host.on_device and host.dtype == np.uint8 and len(host.shape) == 1
    if is_bytes and isinstance(host.owner.base, memoryview) and source.nbytes == target.nbytes:
        return
    raise ArgumentError(
        f"{where}: cannot copy {source.dtype_name or source.dtype} of shape {source.shape} into "
        f"{target.dtype_name or target.dtype} of shape {target.shape}. Copies do not convert or "
        "broadcast, so make the two alike."
    )


def add_copy(work: Work, where: str, source: Array, target: Array, *, fresh: bool = False) -> None:
    """Copy in whichever direction the arrays call for. Nobody else has a `fresh` target yet."""
    check_match(where, source, target)
    source.record_access(work, Mode.READ)
    if not fresh:
        has_gaps = target.on_device and target.extent[1] > target.nbytes
        target.record_access(work, Mode.UPDATE if has_gaps else Mode.OVERWRITE)
    if not source.nbytes:
        return
    if not source.on_device:
        packed = _transfer(work, Direction.TO_DEVICE, source, target, fresh=False)
        if packed is not target:
            copy_rows(work, where, packed, target)
    elif not target.on_device:
        packed = _transfer(work, Direction.TO_HOST, target, source, fresh)
        if packed is not source:
            copy_rows(work, where, source, packed)
    elif (source.address, source.strides) != (target.address, target.strides):
        if any(suspects([(source, False), (target, True)])):
            raise ArgumentError(f"{where}: the two arrays may overlap. Copy through a third.")
        if source.strides is None and target.strides is None:
            work.copy(target.address, source.address, source.nbytes)
        else:
            copy_rows(work, where, source, target)


def _transfer(work: Work, direction: Direction, host: Array, device: Array, fresh: bool) -> Array:
    """Returns the device side, which for a view is a packed stand-in in scratch memory.

    The bus is slow with short rows, and the device is not.
    """
    if device.strides is not None:
        device = replace(device, address=work.reserve_scratch(device.nbytes), strides=None)
    host.record_transfer(work, direction, device.address, fresh=fresh)
    return device


def fill_pattern(dtype: np.dtype[Any], value: Any) -> bytes:
    """One element's bytes. Refuses a value that the dtype would change, beyond rounding."""
    if dtype.kind == "V" and type(value) is int and value == 0:
        return bytes(dtype.itemsize)
    try:
        if isinstance(value, np.generic) and not isinstance(value, np.void):
            value = value.item()
        kind = "f" if "float" in dtype.name else dtype.kind  # bfloat16's own kind is "V"
        allowed = {"b": int, "i": int, "u": int, "f": int | float, "c": int | float | complex}
        if not isinstance(value, allowed.get(kind, tuple | np.void)):
            raise TypeError(f"it has type {type(value).__name__}")
        with np.errstate(over="raise"):
            element = np.array(value, dtype)
        if dtype.kind in "biu" and element.item() != value:
            raise OverflowError("it is out of range")
        if element.ndim:
            raise TypeError("it is more than one element")
    except (ArithmeticError, TypeError, ValueError) as error:
        raise ArgumentError(
            f"fill: a {dtype} array cannot hold {value!r}: {error}. Pass a value of its type."
        ) from None
    return element.tobytes()


def add_fill(work: Work, target: Array, pattern: bytes) -> None:
    address, nbytes = target.address, target.nbytes
    if not nbytes:
        return
    for width in (1, 2, 4):
        if pattern == pattern[:width] * (len(pattern) // width) and address % width == 0:
            work.fill(address, int.from_bytes(pattern[:width], "little"), width, nbytes // width)
            return
    # Devices fill with four bytes at most, so write one element and double it.
    width = 4 if len(pattern) % 4 == address % 4 == 0 else 1
    for offset in range(0, len(pattern), width):
        value = int.from_bytes(pattern[offset : offset + width], "little")
        work.fill(address + offset, value, width, 1)
    done = len(pattern)
    while done < nbytes:
        work.copy(address + done, address, min(done, nbytes - done))
        done *= 2
