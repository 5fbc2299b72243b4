"""Makes one GPU the current device of a thread.

`cupy.cuda.Device` is no use here. Leaving it always calls the driver with the GIL held, and starts
a context on the device that was current before, which on a new thread is GPU 0.
"""

import contextlib
import threading
from contextlib import AbstractContextManager
from ctypes import byref, c_size_t

import cupy

from aiogpu._devices.cuda import libcuda


class Selector:
    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal
        self._context = libcuda.retain_primary_context(libcuda.query("cuDeviceGet", ordinal))
        self._thread = threading.local()

    def is_selected(self) -> bool:
        return bool(cupy.cuda.runtime.getDevice() == self._ordinal)

    def selected(self) -> AbstractContextManager[None]:
        """Never blocks."""
        return contextlib.nullcontext() if self.is_selected() else libcuda.pushed(self._context)

    def prepare_thread(self) -> None:
        """Get the thread ready for other libraries' calls. Use it inside `selected`. Blocks."""
        if hasattr(self._thread, "prepared"):
            return
        self._thread.prepared = True
        # cuBLAS and others need a context, which a new thread lacks even on the right device.
        with libcuda.current(self._context):
            # Before a thread's first launch CuPy asks for the free memory with the GIL held, which
            # waits for any module load. So wait without the GIL, and have CuPy ask straight after.
            libcuda.library().cuMemGetInfo_v2(byref(c_size_t()), byref(c_size_t()))
            with contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):
                cupy.cuda.device.from_pointer(0)
