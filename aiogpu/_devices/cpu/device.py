"""The CPU device's arrays and memory. Each runtime has its own, so a fault ends only that one."""

import contextlib
import dataclasses
import functools
import math
import mmap
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from aiogpu import _pump
from aiogpu._devices.cpu.loader import CpuLoader
from aiogpu._devices.cpu.recorder import CpuArrays
from aiogpu._devices.device import Limits, Memory, Shape
from aiogpu._devices.graphs import Arrays
from aiogpu._devices.library import Library
from aiogpu._libraries import CPU, describe
from aiogpu._libraries.cpu_array import CpuArray
from aiogpu._libraries.host import buffer_owner
from aiogpu._stats import MemoryStats
from aiogpu._work.arrays import Array, External
from aiogpu._work.plan import Target

_ALIGNMENT = 256
# Larger allocations go to a worker thread, as a GPU's would, so that both ways get exercised.
_INSTANT_BYTES = 1 << 20


class _PinnedBlock(mmap.mmap):
    pass


@dataclasses.dataclass(frozen=True, slots=True)
class _Block:
    ptr: int
    values: np.ndarray[Any, Any]

    def __add__(self, offset: int) -> "_Block":
        return _Block(self.ptr + offset, self.values[offset:])


class CpuMemory:
    _lock = threading.RLock()  # a finalizer can run while it is held

    def __init__(self) -> None:
        self._in_use = self._peak = self._pinned = 0
        self._limit: int | None = None
        self.limits = Limits(self._set_limit)
        self.current_stream: Callable[[], object] = tuple  # which always gives the same

    def allocate_cached(self, shape: Shape, dtype: np.dtype[Any]) -> Any | None:
        if math.prod(shape) * dtype.itemsize <= _INSTANT_BYTES:
            with contextlib.suppress(MemoryError):
                return self.allocate(shape, dtype)
        return None

    def cached_block(self, nbytes: int) -> Any | None:
        if (array := self.allocate_cached((nbytes,), np.dtype(np.uint8))) is None:
            return None
        return _Block(array.data.ptr, array._values)

    def array_in(self, block: Any, shape: Shape, dtype: np.dtype[Any]) -> Any:
        return CpuArray(np.ndarray(shape, dtype, block.values))

    def allocate(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        nbytes = math.prod(shape) * dtype.itemsize
        with self._lock:
            if self._limit is not None and self._in_use + nbytes > self._limit:
                raise MemoryError(f"{self._in_use} bytes are in use, of a limit of {self._limit}")
            try:
                block = np.empty(nbytes + _ALIGNMENT, np.uint8)
            except ValueError as error:
                raise MemoryError(str(error)) from None
            self._count(nbytes, 0)
        weakref.finalize(block, self._count, -nbytes, 0).atexit = False
        offset = -block.__array_interface__["data"][0] % _ALIGNMENT
        return CpuArray(np.ndarray(shape, dtype, block, offset))

    def allocation_of(self, new_array: Any) -> object:
        return new_array._values.base

    def allocate_pinned(self, shape: Shape, dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
        nbytes = math.prod(shape) * dtype.itemsize
        try:
            block = _PinnedBlock(-1, max(nbytes, 1), mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise MemoryError(str(error)) from None
        self._count(0, nbytes)
        weakref.finalize(block, self._count, 0, -nbytes).atexit = False
        return np.ndarray(shape, dtype, block)

    def _set_limit(self, limit: int | None) -> int | None:
        before, self._limit = self._limit, limit
        return before

    def trim(self) -> None:
        """Nothing is cached: NumPy frees at once."""

    def stats(self, reset: bool) -> MemoryStats:
        stats = MemoryStats(self._in_use, 0, self._peak, self._pinned, self._limit)
        if reset:
            self._peak = self._in_use
        return stats

    def _count(self, device: int, pinned: int) -> None:
        with self._lock:
            self._in_use += device
            self._pinned += pinned
            self._peak = max(self._peak, self._in_use)


def reset_after_fork() -> None:
    CpuMemory._lock = threading.RLock()  # the parent's arrays take it as they are dropped


@functools.cache
def _library() -> Library:
    return Library(CpuLoader())


class CpuDevice:
    key = "cpu"
    cores_to_spin = 3
    has_cuda_streams = False
    fault_remedy = "Only a new process recovers a GPU from this."
    default_stream: External = ()
    call_stream = 0

    def __init__(self, *, reversed_threads: bool) -> None:
        self.native = _pump.Device.cpu(reversed_threads)
        self.memory: Memory = CpuMemory()
        self.arrays: Arrays = CpuArrays(self.memory.allocate)
        self.library = _library()
        properties = self.library.loader.properties
        self.target = Target(CpuArray, CPU, properties.max_block, properties.max_grid)

    def open(self) -> None:
        """There is nothing slow to start."""

    def describe(self, value: object) -> Array | None:
        if (array := describe(value, CPU)) is not None and not array.on_device:
            array.pinned = isinstance(buffer_owner(array.owner), _PinnedBlock)
        return array

    def check_prefetch(self, array: Array) -> None:
        """All memory is where it is needed."""

    def caller_streams(self) -> External:
        return ()

    def external(self, value: object) -> External | None:
        return None

    def drops_freely(self, value: object) -> bool:
        return True

    def using_stream(
        self, stream: int, *, may_block: bool = True, restore: bool = True
    ) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def is_capturing(self, stream: int) -> bool:
        return False

    def wait_for_driver(self) -> None:
        """There is no driver."""

    def start_range(self, name: str) -> Callable[[], None]:
        return lambda: None
