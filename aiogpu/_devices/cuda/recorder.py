"""Captures CuPy, PyTorch and Triton work into CUDA graphs that own their memory.

The driver is asked directly. PyTorch's own graph class would put its generator into a capture mode
that a failure leaves on, and that makes other threads' draws fail meanwhile. As it is, a draw in
the captured function raises, and the generator is never touched.
"""

import contextlib
import dataclasses
import hashlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import cupy
import numpy as np

from aiogpu._devices.cuda import capture_kernels, driver, graph_memory
from aiogpu._devices.graphs import Range, Recorded
from aiogpu._libraries import LIBRARIES
from aiogpu._libraries.cupy import cupy_stream
from aiogpu._libraries.interception import SlotFaults
from aiogpu._libraries.private_memory import PrivateMemory
from aiogpu._third_party.torch_internals import raw_stream_getter
from aiogpu._work.arrays import Array

_STRAY_SECONDS = 0.005


class _Stream:
    """PyTorch keeps a cuBLAS workspace for each stream for good, so these streams are reused."""

    def __init__(self, ordinal: int) -> None:
        self.raw = cupy.cuda.Stream(non_blocking=True)
        # Never released, since `torch.compile` may drop the workspaces at any time.
        self.workspaces = PrivateMemory(ordinal)


class CaptureStreams:
    def __init__(self, ordinal: int, using: Callable[[int], AbstractContextManager[None]]) -> None:
        self.ordinal, self.using = ordinal, using
        self.context = driver.primary_context(ordinal)
        self.idle: list[_Stream] = []

    def take(self) -> _Stream:
        try:
            return self.idle.pop()
        except IndexError:
            return _Stream(self.ordinal)


class CudaRecorder:
    def __init__(self, streams: CaptureStreams) -> None:
        self._streams, self._taken = streams, [streams.take()]
        (self._stream,) = self._taken
        self._kept: list[object] = []
        self._graphs: list[Any] = []
        self._inputs: list[Any] = []
        self._constants: dict[object, Any] = {}
        self._has_workspaces = False
        self._segments: list[Range] = []
        self._words: set[int] = set()
        self._parameter_sizes: graph_memory.Sizes = {}
        self._temporaries = PrivateMemory(streams.ordinal)
        self._allocate, self._outer_stream = (
            cupy.cuda.get_allocator(),
            cupy.cuda.get_current_stream(),
        )
        self.faults: np.ndarray[Any, Any] = np.ndarray(
            1, np.uint32, cupy.cuda.alloc_pinned_memory(4)
        )

    @property
    def nbytes(self) -> int:
        workspaces = self._stream.workspaces.segments() if self._has_workspaces else []
        return sum(size for _, size in (*self.own_ranges(), *workspaces))

    @contextlib.contextmanager
    def on_its_stream(self, *, has_weights: bool) -> Iterator[None]:
        stream, ordinal = self._stream, self._streams.ordinal
        stream.raw.wait_event(cupy.cuda.get_current_stream().record())
        with self._streams.using(stream.raw.ptr):
            if has_weights:  # or else it hardly multiplies matrices, and these take 34 MB
                self._has_workspaces = True
                with stream.workspaces.receiving():
                    for library in LIBRARIES:
                        library.make_workspaces(ordinal)
            try:
                yield
            finally:
                stream.raw.synchronize()

    @contextlib.contextmanager
    def on_default_stream(self) -> Iterator[None]:
        self._stream.raw.synchronize()
        with self._streams.using(0):
            try:
                yield
            finally:
                cupy.cuda.Stream.null.synchronize()

    def allocate(self, nbytes: int) -> int:
        with self._stream.raw:
            self._inputs.append(block := cupy.cuda.alloc(nbytes))
        return int(block.ptr)

    def keep(self, objects: object) -> None:
        self._kept.append(objects)

    def capture(self, call: Recorded, inputs: Sequence[Any]) -> tuple[int, list[Array]]:
        api, stream, self._segments = driver.api(), self._stream.raw.ptr, []
        for name in ("clamp_integers", "count_steps"):
            capture_kernels.load(name)  # which should not happen in a recording
        with contextlib.ExitStack() as stack:
            for library in LIBRARIES:
                stack.enter_context(library.recording(self._streams.ordinal))
            stack.enter_context(self._temporaries.receiving())
            # In relaxed mode a capture forbids nothing to other threads, nor to allocators.
            mode = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            driver.call("cuStreamBeginCapture", stream, mode)
            try:
                outputs = call(inputs)
            except BaseException:
                with contextlib.suppress(driver.DriverError):
                    driver.call("cuGraphDestroy", driver.call("cuStreamEndCapture", stream))
                raise
            graph = driver.call("cuStreamEndCapture", stream)
        try:
            self._words |= graph_memory.words_in(graph, self._parameter_sizes)
            self._graphs.append(executable := driver.call("cuGraphInstantiate", graph, 0))
        finally:
            driver.call("cuGraphDestroy", graph)
        # Its first launch would otherwise do this on the pump's thread.
        driver.call("cuGraphUpload", executable, stream)
        # The next graph may have this memory, since results leave it before any other replay.
        return int(executable), [dataclasses.replace(each, owner=None) for each in outputs]

    def clamp(self, tensor: Any, low: int, high: int, rows: SlotFaults | None = None) -> Any:
        torch, count = sys.modules["torch"], tensor.numel()
        safe = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        arrays = tensor.data_ptr(), safe.data_ptr(), tensor.element_size(), count
        stream = cupy_stream(raw_stream_getter(torch)(self._streams.ordinal))
        notes = (*rows, rows.per_row(tensor)) if rows else (0, 0, self.faults.ctypes.data, 0)
        capture_kernels.launch("clamp_integers", count, *arrays, low, high, *notes, stream=stream)
        return safe

    def count_steps(self, rows: SlotFaults) -> None:
        capture_kernels.launch("count_steps", rows.rows, *rows)

    def constant(self, host: np.ndarray[Any, Any]) -> Any:
        key = host.dtype, host.shape, hashlib.blake2b(host.tobytes()).digest()
        if key not in self._constants:
            with self._outer_stream, cupy.cuda.using_allocator(self._allocate):
                (array := cupy.empty(host.shape, host.dtype)).set(host)
            self._outer_stream.synchronize()
            self._constants[key] = array
        return self._constants[key]

    def replay(self, handle: int) -> None:
        stream = cupy.cuda.get_current_stream().ptr
        self._segments = self._segments or self._temporaries.segments()  # which is slow
        for address, size in self._segments:
            driver.call("cuMemsetD8Async", address, 0, size, stream)
        driver.call("cuGraphLaunch", handle, stream)
        driver.call("cuStreamSynchronize", stream)

    def wait_for_strays(self) -> None:
        cupy.cuda.get_current_stream().synchronize()
        time.sleep(_STRAY_SECONDS)  # to synchronize the device would wait for everyone's work

    def foreign_addresses(self, known: Sequence[Range]) -> list[int]:
        own = [
            *self.own_ranges(),
            *self._stream.workspaces.segments(),
            (self.faults.ctypes.data, 4),
        ]
        return graph_memory.device_addresses(self._words, [*own, *known])

    def close(self) -> None:
        # After a device fault every call fails, and there is nothing left to release.
        with contextlib.suppress(driver.DriverError), driver.current(self._streams.context):
            while self._graphs:
                driver.call("cuGraphExecDestroy", self._graphs.pop())
            self._temporaries.release()
        for each in (self._inputs, self._constants, self._kept):
            each.clear()
        with contextlib.suppress(IndexError):
            self._streams.idle.append(self._taken.pop())

    def own_ranges(self) -> list[Range]:
        blocks = [*self._inputs, *(each.data for each in self._constants.values())]
        return self._temporaries.segments() + [(each.ptr, each.mem.size) for each in blocks]
