"""CuPy's arrays, as `capture` handles them. Imported once CUDA has started."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

from aiogpu._devices.cuda.recorder import CaptureStreams
from aiogpu._devices.graphs import CaptureStream, Shape
from aiogpu._devices.pausing import paused
from aiogpu._libraries import LIBRARIES

# Clearing or dropping one runs the whole garbage collector, which would stall the loop.
_plan_caches: set[object] = set()


class _FftPlans:
    """A plan has a work area, so no graph may share one with other work."""

    def __init__(self) -> None:
        self.cache = cupy.fft.config.get_plan_cache()
        _plan_caches.add(self.cache)

    def take(self) -> object:
        plans = {key: node.plan for key, node in self.cache}
        for key in plans:
            del self.cache[key]
        return plans


class CudaArrays:
    def __init__(self, ordinal: int, streams: CaptureStreams) -> None:
        self._ordinal, self._streams = ordinal, streams

    def at(self, address: int, shape: Shape, dtype: np.dtype[Any], owner: object) -> Any:
        nbytes = math.prod(shape) * dtype.itemsize
        memory = cupy.cuda.UnownedMemory(address, nbytes, owner, self._ordinal)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        return cupy.empty(shape, dtype)

    def upload(self, host: np.ndarray[Any, Any]) -> Any:
        self.write(array := cupy.empty(host.shape, host.dtype), host)
        return array

    def write(self, array: Any, host: np.ndarray[Any, Any]) -> None:
        array.set(host)

    def download(self, array: Any) -> np.ndarray[Any, Any]:
        host: np.ndarray[Any, Any] = array.get()
        return host

    def empty_caches(self) -> None:
        with paused(f"cuda:{self._ordinal}"):
            for library in LIBRARIES:
                library.empty_cache(self._ordinal)

    def capture_streams(self, count: int) -> list[CaptureStream]:
        return [self._streams.take() for _ in range(count)]

    @contextlib.contextmanager
    def private_plans(self) -> Iterator[_FftPlans]:
        plans = _FftPlans()
        plans.take()
        size = plans.cache.get_size()
        plans.cache.set_size(-1)
        try:
            yield plans
        finally:
            plans.take()
            plans.cache.set_size(size)
