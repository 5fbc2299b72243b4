"""CuPy, whose arrays are a GPU's own."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiogpu._libraries.library import CPU, ArrayLibrary, check_gpu
from aiogpu._work.arrays import Array, External, loaded

_BYTE = np.dtype(np.uint8)
_released_in_use: dict[int, list["_Pool"]] = {}


class _Cupy(ArrayLibrary):
    def owns(self, kind: type) -> bool:
        return issubclass(kind, (loaded("cupy", "ndarray"), _memory_pointer()))

    def describe(self, value: Any, ordinal: int) -> Array:
        if isinstance(value, _memory_pointer()):
            check_gpu(value.device_id if value.ptr else ordinal, ordinal)
            nbytes = max(value.mem.ptr + value.mem.size - value.ptr, 0)  # the rest of its block
            return Array(value, value.ptr, (nbytes,), None, _BYTE, True, typed=False)
        check_gpu(value.data.device_id if value.size else ordinal, ordinal)
        strides = None if value.flags.c_contiguous else value.strides
        return Array(value, value.data.ptr, value.shape, strides, value.dtype, True)

    def is_on_device(self, value: Any) -> bool:
        return True

    def memory_of(self, value: Any) -> object:
        return value

    def owns_memory(self, value: Any) -> bool:
        return not isinstance(value.data.mem, loaded("cupy.cuda.memory", "UnownedMemory"))

    def external(self, value: Any, ordinal: int) -> External | None:
        """Its streams have `__cuda_stream__`."""
        is_event = isinstance(value, loaded("cupy.cuda.stream", "Event"))
        return ((value.ptr, True, value),) if is_event else None

    @contextlib.contextmanager
    def using_stream(
        self, stream: int, ordinal: int, *, may_block: bool, restore: bool
    ) -> Iterator[None]:
        before = sys.modules["cupy"].cuda.get_current_stream()
        try:
            with cupy_stream(stream):
                yield
        finally:
            before.use()  # leaving a `with` block forgets a stream that `use()` made current

    def packed(self, value: Any) -> Any | None:
        if isinstance(value, _memory_pointer()):
            return None
        return sys.modules["cupy"].asarray(value, order="C")

    def new_pool(self, ordinal: int) -> "_Pool | None":
        return None if ordinal == CPU else _Pool(ordinal)

    def empty_cache(self, ordinal: int) -> None:
        for pool in _released_in_use.pop(ordinal, ()):
            pool.release()


CUPY = _Cupy()


def _memory_pointer() -> Any:
    return loaded("cupy.cuda.memory", "MemoryPointer")


@dataclass(frozen=True, slots=True)
class _RawStream:
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@functools.cache  # our streams last as long as the process, and there are few
def cupy_stream(handle: int) -> Any:
    return sys.modules["cupy"].cuda.Stream.from_external(_RawStream(handle))


class _Pool:
    def __init__(self, ordinal: int) -> None:
        self._cuda, self._ordinal = sys.modules["cupy"].cuda, ordinal
        outer, blocks = self._cuda.get_allocator(), list[Any]()

        def grow(nbytes: int) -> Any:
            blocks.append(block := outer(nbytes))  # a pool that runs short frees its blocks
            return block

        self._blocks, self._pool = blocks, self._cuda.MemoryPool(grow)

    def receiving(self) -> AbstractContextManager[None]:
        context: AbstractContextManager[None] = self._cuda.using_allocator(self._pool.malloc)
        return context

    def segments(self) -> list[tuple[int, int]]:
        return [(block.ptr, block.mem.size) for block in self._blocks]

    def release(self) -> None:
        self._pool.free_all_blocks()
        self._blocks.clear()
        if self._pool.total_bytes():  # a pool that is merely dropped leaks its blocks
            _released_in_use.setdefault(self._ordinal, []).append(self)
