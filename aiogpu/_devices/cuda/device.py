"""One GPU, shared by every runtime in the process that uses it."""

import contextlib
import ctypes
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiogpu import _pump
from aiogpu._devices.cuda import interop, streams
from aiogpu._devices.cuda.discovery import require_cuda
from aiogpu._devices.cuda.loader import CudaLoader
from aiogpu._devices.device import Memory
from aiogpu._devices.library import Library
from aiogpu._errors import AiogpuError
from aiogpu._program.module import Kernel
from aiogpu._work.arrays import Array, External
from aiogpu._work.plan import Target

_NVTX_GREEN = 0xFF76B900


@dataclass(frozen=True, slots=True)
class _RawStream:
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class CudaDevice:
    cores_to_spin = 2
    has_cuda_streams = True
    fault_remedy = "Only a new process recovers."
    native: _pump.Device
    library: Library
    target: Target
    memory: Memory

    def __init__(self, ordinal: int) -> None:
        self.key = sys.intern(f"cuda:{ordinal}")
        self.default_stream: External = ()
        self._ordinal = ordinal
        self._lock = threading.Lock()
        self._cupy: Any = None  # set last, when the device is open
        self.caller_streams = streams.current_streams(ordinal)
        self._adopted: set[int] = set()

    def open(self) -> None:
        with self._lock:
            if self._cupy is not None:
                return
            require_cuda(self._ordinal)
            import cupy

            from aiogpu._devices.cuda.memory import CudaMemory
            from aiogpu._devices.cuda.selection import Selector

            try:
                self.native = _pump.Device.cuda(self._ordinal)
            except RuntimeError as error:
                raise AiogpuError(f"Cannot open {self.key}: {error}. Check nvidia-smi.") from None
            self.library = Library(CudaLoader(self._ordinal, self._forget_kernels))
            limits = self.library.loader.properties
            self.target = Target(cupy.ndarray, self._ordinal, limits.max_block, limits.max_grid)
            self._selector = Selector(self._ordinal)
            self.memory = CudaMemory(self._selector)
            default = cupy.cuda.get_current_stream(self._ordinal)
            self.default_stream = (streams.stream_entry(default.ptr, None),)
            self._cupy = cupy

    def _forget_kernels(self) -> None:
        function, argument = self.native.kernel_forgetter
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(argument)

    def describe(self, value: object) -> Array | None:
        return interop.describe(value, self._ordinal)

    def is_managed(self, array: Array) -> bool:
        memory = getattr(getattr(array.owner, "data", None), "mem", None)
        # Of other libraries' memory only the driver can tell, and it will refuse if need be.
        kind = getattr(memory, "identity", type(memory).__name__)
        return kind not in ("Memory", "MemoryAsync")

    def external(self, value: object) -> External | None:
        return interop.external(value, self._ordinal)

    def drops_freely(self, value: Any) -> bool:
        if isinstance(value, interop.loaded("cupy", "ndarray")):
            value = value.data.mem
        pooled = interop.loaded("cupy.cuda.memory", "PooledMemory")
        harmless = (pooled, np.ndarray, np.generic, bytes, _pump.Plan, Kernel)
        return isinstance(value, harmless)

    @contextlib.contextmanager
    def using_stream(self, stream: int) -> Iterator[None]:
        cuda = self._cupy.cuda
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._selector.selected())
            self._selector.prepare_thread()
            # Leaving a `with` block forgets a stream that was made current by `use()`.
            stack.callback(cuda.get_current_stream().use)
            stack.enter_context(cuda.Stream.from_external(_RawStream(stream)))
            if (torch := streams.imported("torch")) is not None and torch.cuda.is_available():
                external = torch.cuda.ExternalStream(stream, self._ordinal)
                stack.enter_context(torch.cuda.stream(external))
            yield

    def adopt(self, value: Any, callers: External, on_drop: Callable[[object], None]) -> Any:
        # Both libraries reuse freed memory at once on the stream that allocated it, which here is
        # a pooled one, although the caller may have work on it queued elsewhere.
        if isinstance(value, self._cupy.ndarray):
            base = value if value.base is None else value.base
            if id(base) not in self._adopted:
                self._adopted.add(id(base))
                weakref.finalize(base, self._adopted.discard, id(base)).atexit = False
                weakref.finalize(base, on_drop, base.data.mem).atexit = False
        elif isinstance(value, interop.loaded("torch", "Tensor")) and value.is_cuda:
            torch = sys.modules["torch"]
            cuda, is_dense = torch.cuda, value.layout is torch.strided and not value.is_nested
            if value.get_device() == self._ordinal and is_dense and not value.is_quantized:
                value.record_stream(cuda.default_stream(self._ordinal))
                # The caller's PyTorch stream comes last, and only those are never destroyed.
                for handle, _, owner in callers[-1:]:
                    if handle > 2 and owner is None:
                        value.record_stream(cuda.ExternalStream(handle, self._ordinal))
        return value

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
