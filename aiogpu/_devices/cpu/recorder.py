"""`capture` on the CPU device, where the pump replays a graph by calling the function again."""

import collections
import contextlib
import ctypes
import dataclasses
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from aiogpu._devices.graphs import CaptureStream, Recorded, Shape, is_users_frame
from aiogpu._libraries import library_of
from aiogpu._libraries.cpu_array import CpuArray
from aiogpu._work.arrays import Array

Host = np.ndarray[Any, Any]

_HOST_READS = (
    "__bool__", "__complex__", "__float__", "__index__", "__int__", "item", "tobytes", "tolist",
)  # fmt: skip
# Beyond the driver's numbers.
_FIRST_STATUS = 10_000
_MOST_ERRORS = 64


class HostRead(Exception):
    """A GPU could not have done this during a capture."""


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
    def __init__(self, allocate: Callable[[Shape, np.dtype[Any]], Any]) -> None:
        self.allocate = allocate
        self._errors: collections.deque[tuple[int, BaseException]] = collections.deque(
            maxlen=_MOST_ERRORS
        )
        self._statuses = itertools.count(_FIRST_STATUS)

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

    def empty_caches(self) -> None:
        """No library has one on the host."""

    def capture_streams(self, count: int) -> list[CaptureStream]:
        return [self] * count

    def new_recorder(self) -> "CpuRecorder":
        return CpuRecorder(self)

    def private_plans(self) -> "contextlib.nullcontext[CpuArrays]":
        return contextlib.nullcontext(self)

    def take(self) -> None:
        """NumPy keeps no plans."""

    def status_for(self, error: BaseException) -> int:
        """The pump carries only a number from a failed replay to its calls."""
        self._errors.append((status := next(self._statuses), error))
        return status

    def error_for(self, status: int) -> BaseException | None:
        return dict(self._errors.copy()).get(status)


class CpuRecorder:
    def __init__(self, arrays: CpuArrays) -> None:
        self._arrays = arrays
        self._kept: list[object] = []
        self._replays: dict[int, Callable[[], None]] = {}
        self.nbytes = 0

    def allocate(self, nbytes: int) -> int:
        self.keep(block := self._arrays.allocate((nbytes,), np.dtype(np.uint8)))
        self.nbytes += nbytes
        return int(block.data.ptr)

    def keep(self, objects: object) -> None:
        self._kept.append(objects)

    def capture(self, call: Recorded, inputs: Sequence[Any]) -> tuple[int, list[Array]]:
        arrays = self._arrays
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
            except BaseException as error:
                return arrays.status_for(error)
            return 0

        self.keep(executable)
        self._replays[handle := ctypes.cast(executable, ctypes.c_void_p).value or 0] = replay
        return handle, outputs

    def replay(self, handle: int) -> None:
        self._replays[handle]()

    def finish(self) -> None:
        """Nothing runs behind the caller's back."""

    def close(self) -> None:
        self._replays.clear()
        self._kept.clear()
