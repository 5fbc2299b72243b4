"""CuPy's arrays, as `capture` handles them. Imported once CUDA has started."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import cupy
import numpy as np

from aiogpu._devices.cuda import capture_kernels
from aiogpu._devices.cuda.recorder import CaptureStreams, CudaRecorder
from aiogpu._devices.graphs import MASKED, Comparison, Range, Shape
from aiogpu._devices.pausing import paused
from aiogpu._libraries import LIBRARIES

_NUMBERS = (None, "float16", "bfloat16", "float32", "float64")  # as in capture_kernels.cu
_MOST_GRID_ROWS = 65535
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
    tensor_device, replays_may_raise = "cuda", False
    useful_replicas = 4  # with which a small model keeps the device as busy as hand-made graphs do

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

    def checksums(self, ranges: Sequence[Range]) -> list[int]:
        table = self.upload(np.array([(*each, 0) for each in ranges], np.uint64).reshape(-1, 3))
        threads = min(max((nbytes for _, nbytes in ranges), default=0) // 256 + 1, 1 << 15)
        for start in range(0, len(ranges), _MOST_GRID_ROWS):
            rows = table[start : start + _MOST_GRID_ROWS]
            capture_kernels.launch("checksum", threads, rows.data.ptr, rows=len(rows))
        sums: list[int] = table.get()[:, 2].tolist()
        return sums

    def compare(self, found: Any, wanted: Any, number: str | None) -> Comparison:
        size = found.itemsize // (2 if found.dtype.kind == "c" else 1)
        count, out = found.nbytes // size, self.upload(np.zeros(5, np.uint64))
        arrays = found.data.ptr, wanted.data.ptr, size, count
        rest = _NUMBERS.index(number), int(MASKED), out.data.ptr
        capture_kernels.launch("compare", count // 16 + 1, *arrays, *rest)
        fields = out.get()
        return Comparison(int(fields[0]), *fields[1:4].view(float).tolist(), nans=int(fields[4]))  # type: ignore[misc]

    def spare_bytes(self) -> int:
        return int(cupy.cuda.runtime.memGetInfo()[0] // 4)

    def empty_caches(self) -> None:
        with paused(f"cuda:{self._ordinal}"):
            for library in LIBRARIES:
                library.empty_cache(self._ordinal)

    def new_recorder(self) -> CudaRecorder:
        return CudaRecorder(self._streams)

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
