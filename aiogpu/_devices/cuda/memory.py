"""Device and pinned memory, from CuPy's default pools. Imported once CUDA has started.

Left to itself, a pool that is short of memory frees its cache, which holds up every launch, and
then runs full garbage collections, which hold the GIL. We never let it come to that.
"""

import contextlib
import gc
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import cupy
import numpy as np

from aiogpu._devices.cuda.selection import Selector
from aiogpu._devices.device import Limits, Shape
from aiogpu._devices.pausing import paused
from aiogpu._errors import ArgumentError
from aiogpu._libraries.cupy import CUPY
from aiogpu._stats import MemoryStats

_POOL_ROUNDING = 512
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


class _Miss(Exception):
    pass


class _RefuseMisses(cupy.cuda.MemoryHook):  # type: ignore[misc]
    """The pool calls this just before it would ask the driver."""

    name = "aiogpu"
    malloc_preprocess = malloc_postprocess = dict  # which does nothing, sooner than a method

    def alloc_preprocess(self, **_: object) -> None:
        raise _Miss


class _NeverRetry(cupy.cuda.MemoryHook):  # type: ignore[misc]
    """The pool calls this just after it has asked the driver."""

    name = "aiogpu"

    def alloc_postprocess(self, *, mem_ptr: int, **_: object) -> None:
        error = sys.exception()
        if not mem_ptr and getattr(error, "status", None) == _OUT_OF_MEMORY:
            raise _Miss


class CudaMemory:
    def __init__(self, selector: Selector, capacity: int) -> None:
        self._selector, self._key = selector, f"cuda:{selector.ordinal}"
        self._capacity = capacity
        self._pool = cupy.get_default_memory_pool()
        self._refuse_misses, self._never_retry = _RefuseMisses(), _NeverRetry()
        self._true_limit = 0  # while the pool's is lifted
        # The pool holds its own lock while it frees, which takes as long as any running kernel.
        # This one can be tried without waiting.
        self._may_free = threading.Lock()
        self._pinned: dict[int, int] = {}
        self._peak = 0
        self.current_stream: Callable[[], object] = cupy.cuda.get_current_stream
        self.limits = Limits(self._set_limit)
        self.stats(reset=False)  # the first use of a pool sets it up, which asks the driver

    def allocate_cached(self, shape: Shape, dtype: np.dtype[Any]) -> Any | None:
        block = self.cached_block(_size(shape, dtype))
        return None if block is None else self.array_in(block, shape, dtype)

    def cached_block(self, nbytes: int) -> Any | None:
        if not (
            self._selector.is_selected() and self._uses_pool() and self._may_free.acquire(False)
        ):
            return None
        try:
            return self._try(nbytes, self._refuse_misses)
        finally:
            self._may_free.release()

    def array_in(self, block: Any, shape: Shape, dtype: np.dtype[Any]) -> Any:
        self._peak = max(self._peak, self._pool.used_bytes())
        try:
            return cupy.ndarray(shape, dtype, block)
        except (OverflowError, TypeError, ValueError) as error:
            raise ArgumentError(
                f"CuPy cannot make a {dtype} array of shape {shape}: {error}. View it as bytes."
            ) from None

    def allocate(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        nbytes = _size(shape, dtype)
        with self._selector.selected():
            if not self._uses_pool():
                return self.array_in(_from_users_allocator(nbytes), shape, dtype)
            with self._may_free:
                block = self._try(nbytes, self._never_retry)
            if block is None and gc.isenabled():
                gc.collect(1)  # only young objects, of which there are never many
                with self._may_free:
                    block = self._try(nbytes, self._refuse_misses)
            if block is None and self._pool.free_bytes() and nbytes <= self._room():
                with paused(self._key), self._may_free:
                    self._pool.free_all_blocks()
                    block = self._try(nbytes, self._never_retry)
            if block is None:
                stats = self.stats(reset=False)
                limit = f", of a limit of {stats.limit:,}" if stats.limit else ""
                raise MemoryError(f"CuPy's arrays take {stats.in_use:,} bytes{limit}")
            return self.array_in(block, shape, dtype)

    def _uses_pool(self) -> bool:
        """False after `cupy.cuda.set_allocator`. Nobody can tell when another allocator blocks."""
        return bool(cupy.cuda.get_allocator() == self._pool.malloc)

    def _room(self) -> int:
        """The most that freeing the cache could make available."""
        return int((self._limit() or self._capacity) - self._pool.used_bytes())

    def _limit(self) -> int:
        return int(self._true_limit or self._pool.get_limit())

    def _try(self, nbytes: int, hook: Any) -> Any | None:
        """A block, unless the pool would have to free or `hook` refuses. Needs `_may_free`."""
        pool = self._pool
        limit, nbytes = pool.get_limit(), -(-nbytes // _POOL_ROUNDING) * _POOL_ROUNDING
        try:
            if nbytes < 2**62 and (not limit or pool.total_bytes() + nbytes <= limit):
                with hook:
                    return pool.malloc(nbytes)
            if nbytes <= pool.free_bytes():
                # At its limit the pool answers a miss by freeing, before any hook is called.
                with self._limit_lifted(limit, nbytes), self._refuse_misses:
                    return pool.malloc(nbytes)
        except _Miss:
            pass
        return None

    @contextlib.contextmanager
    def _limit_lifted(self, limit: int, nbytes: int) -> Iterator[None]:
        self._true_limit, lifted = limit, self._pool.total_bytes() + nbytes
        try:
            self._pool.set_limit(size=lifted)
            yield
        finally:
            if self._pool.get_limit() == lifted:  # or a runtime has opened or closed meanwhile
                self._pool.set_limit(size=limit)
            self._true_limit = 0

    def allocation_of(self, new_array: Any) -> object:
        return new_array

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
            before = self._limit()
            self._pool.set_limit(size=limit or 0)
        return before or None

    def trim(self) -> None:
        with paused(self._key), self._may_free, self._selector.selected():
            CUPY.empty_cache(self._selector.ordinal)
            self._pool.free_all_blocks()
            cupy.get_default_pinned_memory_pool().free_all_blocks()

    def stats(self, reset: bool) -> MemoryStats:
        with self._selector.selected():
            in_use, total = self._pool.used_bytes(), self._pool.total_bytes()
            limit = self._limit()
        peak = max(self._peak, in_use)
        self._peak = in_use if reset else peak
        pinned = sum(self._pinned.copy().values())
        return MemoryStats(in_use, max(total - in_use, 0), peak, pinned, limit or None)


def _from_users_allocator(nbytes: int) -> Any:
    try:
        return cupy.cuda.alloc(nbytes)
    except cupy.cuda.runtime.CUDARuntimeError as error:
        if error.status != _OUT_OF_MEMORY:
            raise
        raise MemoryError(str(error)) from None


def _size(shape: Shape, dtype: np.dtype[Any]) -> int:
    return math.prod(shape) * dtype.itemsize
