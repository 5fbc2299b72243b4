"""`capture` on the CPU device, where the pump replays a graph by calling the function again."""

import contextlib
import ctypes
import dataclasses
import itertools
import math
import sys
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from aiogpu._devices.graphs import MASKED, Comparison, Range, Recorded, Shape
from aiogpu._libraries import library_of
from aiogpu._libraries.cpu_array import CpuArray
from aiogpu._libraries.frames import is_users_frame
from aiogpu._libraries.interception import HostRead, SlotFaults
from aiogpu._work.arrays import Array

Host = np.ndarray[Any, Any]

_HOST_READS = (
    "__bool__", "__complex__", "__float__", "__index__", "__int__", "item", "tobytes", "tolist",
)  # fmt: skip
_SPARE_BYTES = 1 << 30


def _refuse_users_read(name: str) -> None:
    """Libraries such as transformers read values here that they would not under a real capture."""
    frame = sys._getframe(2)  # the one that called the method or the mode
    if frame.f_back and frame.f_globals.get("__package__") == "aiogpu._libraries":  # a CpuArray
        frame = frame.f_back
    if is_users_frame(frame):
        raise HostRead(name)


def _refusing(name: str) -> Callable[..., Any]:
    def read(self: Any, *args: Any) -> Any:
        _refuse_users_read(name)
        return getattr(self.view(np.ndarray), name)(*args)

    return read


_Unreadable = type("ndarray", (np.ndarray,), {name: _refusing(name) for name in _HOST_READS})
"""Refuses to be read on the host, as does whatever is made from it."""


class CpuArrays:
    tensor_device, replays_may_raise = "cpu", True
    useful_replicas = 1  # since more would call the function on several threads at once

    def __init__(self, allocate: Callable[[Shape, np.dtype[Any]], Any]) -> None:
        self.allocate = allocate

    def at(self, address: int, shape: Shape, dtype: np.dtype[Any], owner: object) -> Any:
        memory: Any = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
        memory.owner = owner
        return CpuArray(np.ndarray(shape, dtype, memory))

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        return CpuArray(np.empty(shape, dtype))

    def upload(self, host: Host) -> Any:
        return CpuArray(np.array(host, order="C"))

    def write(self, array: Any, host: Host) -> None:
        array._values[...] = host

    def download(self, array: Any) -> Host:
        return np.array(array._values, order="C")

    def checksums(self, ranges: Sequence[Range]) -> list[int]:
        return [zlib.crc32((ctypes.c_char * size).from_address(at)) for at, size in ranges]

    def compare(self, found: Any, wanted: Any, number: str | None) -> Comparison:
        if number is None:
            return Comparison(int(np.count_nonzero(found._values != wanted._values)), 0, 0, 0, 0)
        one, other = (_floats(each._values, number) for each in (found, wanted))
        nans = np.isnan(other)
        magnitude = np.abs(other).max(initial=0, where=np.isfinite(other) & (other > MASKED))
        differs = (one != other) & ~(np.isnan(one) & nans)
        one, other = one[differs].astype(float), other[differs].astype(float)
        with np.errstate(all="ignore"):
            gaps = np.nan_to_num(np.abs(one - other), nan=np.inf, posinf=np.inf)
            is_masked = np.isfinite(gaps) & (other <= MASKED)
            share = (gaps / -other).max(initial=0, where=is_masked)
        difference = gaps.max(initial=0, where=~is_masked)
        return Comparison(len(gaps), difference, float(magnitude), share, int(nans.sum()))

    def spare_bytes(self) -> int:
        return _SPARE_BYTES

    def empty_caches(self) -> None:
        """No library has one on the host."""

    def new_recorder(self) -> "CpuRecorder":
        return CpuRecorder(self)

    def private_plans(self) -> "contextlib.nullcontext[CpuArrays]":
        return contextlib.nullcontext(self)

    def take(self) -> None:
        """NumPy keeps no plans."""


def _floats(stored: Host, number: str) -> Host:
    flat = stored.reshape(-1)
    return (flat.astype(np.int32) << 16).view("f4") if number == "bfloat16" else flat.view(number)


class CpuRecorder:
    def __init__(self, arrays: CpuArrays) -> None:
        self._arrays = arrays
        self._kept: list[object] = []
        self._replays: dict[int, Callable[[], None]] = {}
        self.faults: Host = np.zeros(1, np.uint32)
        self._ranges: list[Range] = []
        self.nbytes = 0

    def on_its_stream(self, *, has_weights: bool) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def on_default_stream(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def allocate(self, nbytes: int) -> int:
        self.keep(block := self._arrays.allocate((nbytes,), np.dtype(np.uint8)))
        self.nbytes += nbytes
        self._ranges.append((block.data.ptr, nbytes))
        return int(block.data.ptr)

    def keep(self, objects: object) -> None:
        self._kept.append(objects)

    def capture(self, call: Recorded, inputs: Sequence[Any]) -> tuple[int, list[Array]]:
        unreadable = [
            CpuArray(each._values.view(_Unreadable)) if isinstance(each, CpuArray) else each
            for each in inputs
        ]
        with contextlib.ExitStack() as stack:
            for library in set(map(library_of, inputs)):
                stack.enter_context(library.reporting_host_reads(_refuse_users_read))
            outputs = [
                dataclasses.replace(each, owner=None, address=self.allocate(each.nbytes))
                for each in call(unreadable)
            ]

        def replay() -> None:
            for output, result in zip(outputs, call(inputs), strict=True):
                if result.shape != output.shape:
                    raise ValueError(
                        f"A result's shape went from {output.shape} to {result.shape}."
                    )
                ctypes.memmove(output.address, result.address, output.nbytes)

        @ctypes.CFUNCTYPE(ctypes.c_int)  # type: ignore[untyped-decorator]
        def executable() -> int:
            try:
                replay()
            except BaseException:  # which the plain call that follows will raise again
                return 1
            return 0

        self.keep(executable)
        self._replays[handle := ctypes.cast(executable, ctypes.c_void_p).value or 0] = replay
        return handle, outputs

    def replay(self, handle: int) -> None:
        self._replays[handle]()

    def clamp(self, tensor: Any, low: int, high: int, rows: SlotFaults | None = None) -> Any:
        safe = tensor.long().clamp(low, high).to(tensor.dtype)
        if rows is None:
            self.faults += not safe.equal(tensor)
            return safe
        by_row = (safe != tensor).reshape(rows.rows if rows.per_row(tensor) else 1, -1).any(1)
        slots = (ctypes.c_int64 * rows.rows).from_address(rows.slots)
        for slot in itertools.compress(
            slots, by_row.expand(rows.rows).numpy(force=True) if by_row.any() else ()
        ):
            ctypes.c_uint8.from_address(rows.progress + 8 * slot + 7).value = 1
        return safe

    def count_steps(self, rows: SlotFaults) -> None:
        for slot in (ctypes.c_int64 * rows.rows).from_address(rows.slots):
            word = ctypes.c_uint64.from_address(rows.progress + 8 * slot)
            word.value += not word.value >> 56

    def constant(self, host: Host) -> Any:
        return CpuArray(host.copy())

    def wait_for_strays(self) -> None:
        """Nothing runs behind the caller's back."""

    def own_ranges(self) -> list[Range]:
        return self._ranges

    def foreign_addresses(self, known: Sequence[Range]) -> list[int]:
        return []

    def close(self) -> None:
        self._replays.clear()
        self._kept.clear()
