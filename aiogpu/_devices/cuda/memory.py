"""Device and pinned memory, from CuPy's default pools. Imported once CUDA has started."""

import math
import threading
import weakref
from typing import Any

import cupy
import numpy as np

from aiogpu._devices.cuda.selection import Selector
from aiogpu._devices.device import Limits, Shape
from aiogpu._errors import ArgumentError
from aiogpu._stats import MemoryStats

_POOL_ROUNDING = 512


class _Miss(Exception):
    pass


class _RefuseMisses(cupy.cuda.MemoryHook):  # type: ignore[misc]
    """The pool calls this just before it would ask the driver."""

    name = "aiogpu"

    def alloc_preprocess(self, **_: object) -> None:
        raise _Miss


class CudaMemory:
    def __init__(self, selector: Selector) -> None:
        self._selector = selector
        self._pool = cupy.get_default_memory_pool()
        self._refuse_misses = _RefuseMisses()
        # The pool holds its own lock while it frees, which takes as long as any running kernel.
        # This one can be tried without waiting.
        self._may_free = threading.Lock()
        self._pinned: dict[int, int] = {}
        self._peak = 0
        self.limits = Limits(self._set_limit)
        self.stats(reset=False)  # the first use of a pool sets it up, which asks the driver

    def allocate_cached(self, shape: Shape, dtype: np.dtype[Any]) -> Any | None:
        if not self._selector.is_selected():
            return None
        nbytes, limit = math.prod(shape) * dtype.itemsize, self._pool.get_limit()
        # Near its limit the pool answers a miss by freeing, before any hook is called.
        if nbytes + _POOL_ROUNDING + self._pool.total_bytes() > (limit or 2**62):
            return None
        if not self._may_free.acquire(blocking=False):
            return None
        try:
            with self._refuse_misses:
                return self._array(shape, dtype, nbytes)
        except _Miss:
            return None
        finally:
            self._may_free.release()

    def allocate(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes >= 2**62:
            raise MemoryError("no device is that large")
        with self._may_free, self._selector.selected():
            return self._array(shape, dtype, nbytes)

    def allocate_pinned(self, shape: Shape, dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
        nbytes = math.prod(shape) * dtype.itemsize
        try:
            with self._selector.selected():
                block = cupy.get_default_pinned_memory_pool().malloc(max(nbytes, 1))
        except (cupy.cuda.runtime.CUDARuntimeError, OverflowError) as error:
            raise MemoryError(str(error)) from None
        array: np.ndarray[Any, Any] = np.ndarray(shape, dtype, block)
        self._pinned[id(array)] = nbytes
        weakref.finalize(array, self._pinned.pop, id(array)).atexit = False
        return array

    def _set_limit(self, limit: int | None) -> int | None:
        with self._selector.selected():
            before: int = self._pool.get_limit()
            self._pool.set_limit(size=limit or 0)
        return before or None

    def trim(self) -> None:
        with self._may_free, self._selector.selected():
            self._pool.free_all_blocks()
            cupy.get_default_pinned_memory_pool().free_all_blocks()

    def stats(self, reset: bool) -> MemoryStats:
        with self._selector.selected():
            in_use, total = self._pool.used_bytes(), self._pool.total_bytes()
            limit = self._pool.get_limit()
        peak = max(self._peak, in_use)
        self._peak = in_use if reset else peak
        pinned = sum(self._pinned.copy().values())
        return MemoryStats(in_use, max(total - in_use, 0), peak, pinned, limit or None)

    def _array(self, shape: Shape, dtype: np.dtype[Any], nbytes: int) -> Any:
        pointer = self._pool.malloc(nbytes)
        self._peak = max(self._peak, self._pool.used_bytes())
        try:
            return cupy.ndarray(shape, dtype, pointer)
        except (OverflowError, TypeError, ValueError) as error:
            raise ArgumentError(
                f"CuPy cannot make a {dtype} array of shape {shape}: {error}. View it as bytes."
            ) from None
