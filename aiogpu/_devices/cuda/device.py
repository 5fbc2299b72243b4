"""One GPU, shared by every runtime in the process that uses it."""

import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from aiogpu import _pump
from aiogpu._devices.cuda import driver, interop
from aiogpu._devices.cuda.discovery import require_cuda
from aiogpu._devices.cuda.loader import CudaLoader
from aiogpu._devices.device import Memory
from aiogpu._devices.graphs import Arrays
from aiogpu._devices.library import Library
from aiogpu._errors import AiogpuError, ArgumentError
from aiogpu._libraries import LIBRARIES, streams
from aiogpu._program.module import Kernel
from aiogpu._work.arrays import Array, External, loaded
from aiogpu._work.plan import Target

_NVTX_GREEN = 0xFF76B900


class CudaDevice:
    cores_to_spin = 2
    has_cuda_streams = True
    fault_remedy = "Only a new process recovers."
    native: _pump.Device
    library: Library
    target: Target
    memory: Memory
    arrays: Arrays
    call_stream: int

    def __init__(self, ordinal: int) -> None:
        self.key = sys.intern(f"cuda:{ordinal}")
        self.default_stream: External = ()
        self._ordinal = ordinal
        self._lock = threading.Lock()
        self._can_prefetch = True  # until the device is open, the driver is left to refuse
        self._cupy: Any = None  # set last, when the device is open
        self.caller_streams = streams.current_streams(ordinal)

    def open(self) -> None:
        with self._lock:
            if self._cupy is not None:
                return
            require_cuda(self._ordinal)
            import cupy

            from aiogpu._devices.cuda.arrays import CudaArrays
            from aiogpu._devices.cuda.calls import CurrentStreams
            from aiogpu._devices.cuda.memory import CudaMemory
            from aiogpu._devices.cuda.recorder import CaptureStreams
            from aiogpu._devices.cuda.selection import Selector

            try:
                self.native = _pump.Device.cuda(self._ordinal)
            except RuntimeError as error:
                raise AiogpuError(f"Cannot open {self.key}: {error}. Check nvidia-smi.") from None
            self.library = Library(CudaLoader(self._ordinal, self.native.forget_kernels))
            limits = self.library.loader.properties
            self.target = Target(cupy.ndarray, self._ordinal, limits.max_block, limits.max_grid)
            self._selector = Selector(self._ordinal)
            self.memory = CudaMemory(self._selector, limits.total_memory)
            self._current = CurrentStreams(self._ordinal, self._selector, self.native)
            self.call_stream = self.native.call_stream
            self.arrays = CudaArrays(
                self._ordinal, CaptureStreams(self._ordinal, self._current.using)
            )
            default = cupy.cuda.get_current_stream(self._ordinal)
            self.default_stream = (streams.stream_entry(default.ptr, None),)
            self._can_prefetch = bool(
                driver.device_attribute(self._ordinal, "CONCURRENT_MANAGED_ACCESS")
            )
            self._cupy = cupy

    def describe(self, value: object) -> Array | None:
        return interop.describe(value, self._ordinal)

    def check_prefetch(self, array: Array) -> None:
        memory = getattr(getattr(array.owner, "data", None), "mem", None)
        # Of other libraries' memory only the driver can tell, and it will refuse if need be.
        kind = getattr(memory, "identity", type(memory).__name__)
        if kind in ("Memory", "MemoryAsync"):
            raise ArgumentError(
                "prefetch: the array is not in managed memory. Allocate it with "
                "cupy.cuda.malloc_managed, or use upload and download."
            )
        if not self._can_prefetch:
            raise ArgumentError(
                f"prefetch: {self.key} lacks concurrent managed access, as on WSL and Jetson, so "
                "the driver cannot prefetch. Leave the call out."
            )

    def external(self, value: object) -> External | None:
        found = (library.external(value, self._ordinal) for library in LIBRARIES)
        return next((each for each in found if each is not None), None)

    def drops_freely(self, value: Any) -> bool:
        if isinstance(value, loaded("cupy", "ndarray")):
            value = value.data
        if isinstance(value, loaded("cupy.cuda.memory", "MemoryPointer")):
            value = value.mem
        pooled = loaded("cupy.cuda.memory", "PooledMemory")
        harmless = (pooled, np.ndarray, np.generic, bytes, _pump.Plan, Kernel)
        return isinstance(value, harmless)

    def using_stream(
        self, stream: int, *, may_block: bool = True, restore: bool = True
    ) -> AbstractContextManager[None]:
        return self._current.using(stream, may_block=may_block, restore=restore)

    def is_capturing(self, stream: int) -> bool:
        return self._current.is_capturing(stream)

    def wait_for_driver(self) -> None:
        driver.api().cuMemGetInfo()

    def start_range(self, name: str) -> Callable[[], None]:
        from cupy.cuda import nvtx

        started = nvtx.RangeStart(name, _NVTX_GREEN)
        return lambda: nvtx.RangeEnd(started)


_devices: dict[int, CudaDevice] = {}
_inherited: list[CudaDevice] = []


def cuda_device(ordinal: int) -> CudaDevice:
    return _devices.get(ordinal) or _devices.setdefault(ordinal, CudaDevice(ordinal))


def reset_after_fork() -> None:
    # Kept, so that nothing in the child tries to free what belongs to the parent's context.
    _inherited.extend(_devices.values())
    _devices.clear()
