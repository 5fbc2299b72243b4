"""Captures CuPy, PyTorch and Triton work into CUDA graphs that own their memory.

The driver is asked directly. PyTorch's own graph class would put its generator into a capture mode
that a failure leaves on, and that makes other threads' draws fail meanwhile. As it is, a draw in
the captured function raises, and the generator is never touched.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import cupy

from aiogpu._devices.cuda import driver
from aiogpu._devices.graphs import Recorded
from aiogpu._libraries import LIBRARIES
from aiogpu._libraries.private_memory import PrivateMemory
from aiogpu._work.arrays import Array


class _Stream:
    """PyTorch keeps a cuBLAS workspace for each stream for good, so these streams are reused."""

    def __init__(self, ordinal: int) -> None:
        self.raw = cupy.cuda.Stream(non_blocking=True)
        self._ordinal = ordinal
        self._workspaces = PrivateMemory(ordinal)

    def prepare_workspaces(self) -> None:
        """In a pool that is never released, since `torch.compile` may drop them at any time."""
        with self._workspaces.receiving():
            for library in LIBRARIES:
                library.make_workspaces(self._ordinal)


class CaptureStreams:
    def __init__(self, ordinal: int, using: Callable[[int], AbstractContextManager[None]]) -> None:
        self.ordinal, self.using = ordinal, using
        self.context = driver.primary_context(ordinal)
        self._idle: list[_Stream] = []

    def take(self) -> "_StreamInUse":
        try:
            stream = self._idle.pop()
        except IndexError:
            stream = _Stream(self.ordinal)
        in_use = _StreamInUse(self, stream)
        weakref.finalize(in_use, self._idle.append, stream).atexit = False
        return in_use


@dataclasses.dataclass(eq=False)
class _StreamInUse:
    streams: CaptureStreams
    stream: _Stream

    def new_recorder(self) -> "CudaRecorder":
        return CudaRecorder(self)


class CudaRecorder:
    def __init__(self, in_use: _StreamInUse) -> None:
        self._streams, self._stream = in_use.streams, in_use.stream
        self._kept: list[object] = [in_use]
        self._graphs: list[Any] = []
        self._inputs: list[Any] = []
        self._temporaries = PrivateMemory(self._streams.ordinal)

    @property
    def nbytes(self) -> int:
        temporaries = sum(size for _, size in self._temporaries.segments())
        return temporaries + sum(block.mem.size for block in self._inputs)

    def allocate(self, nbytes: int) -> int:
        with self._stream.raw:
            self._inputs.append(block := cupy.cuda.alloc(nbytes))
        return int(block.ptr)

    def keep(self, objects: object) -> None:
        self._kept.append(objects)

    def capture(self, call: Recorded, inputs: Sequence[Any]) -> tuple[int, list[Array]]:
        api, stream = driver.api(), self._stream.raw.ptr
        with self._streams.using(stream):
            self._stream.prepare_workspaces()
            with self._temporaries.receiving():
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
            self._graphs.append(executable := driver.call("cuGraphInstantiate", graph, 0))
        finally:
            driver.call("cuGraphDestroy", graph)
        # Its first launch would otherwise do this on the pump's thread.
        driver.call("cuGraphUpload", executable, cupy.cuda.get_current_stream().ptr)
        # The next graph may have this memory, since results leave it before any other replay.
        return int(executable), [dataclasses.replace(each, owner=None) for each in outputs]

    def replay(self, handle: int) -> None:
        stream = cupy.cuda.get_current_stream().ptr
        for address, size in self._temporaries.segments():
            driver.call("cuMemsetD8Async", address, 0, size, stream)
        driver.call("cuGraphLaunch", handle, stream)

    def finish(self) -> None:
        self._stream.raw.synchronize()
        cupy.cuda.get_current_stream().synchronize()

    def close(self) -> None:
        # After a device fault every call fails, and there is nothing left to release.
        with contextlib.suppress(driver.DriverError), driver.current(self._streams.context):
            while self._graphs:
                driver.call("cuGraphExecDestroy", self._graphs.pop())
            self._temporaries.release()
        self._inputs.clear()
        self._kept.clear()
