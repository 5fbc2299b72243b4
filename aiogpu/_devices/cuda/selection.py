"""Makes one GPU the current device of a thread.

`cupy.cuda.Device` is no use here. Leaving it always calls the driver with the GIL held, and starts
a context on the device that was current before, which on a new thread is GPU 0.
"""

import contextlib
import threading
from contextlib import AbstractContextManager

import cupy

from aiogpu._devices.cuda import driver
from aiogpu._third_party import cupy_internals


class Selector:
    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._context = driver.primary_context(ordinal)
        self._thread = threading.local()

    def is_selected(self) -> bool:
        return bool(cupy.cuda.runtime.getDevice() == self.ordinal)

    def selected(self) -> AbstractContextManager[None]:
        """Never blocks."""
        return contextlib.nullcontext() if self.is_selected() else driver.pushed(self._context)

    def prepare_thread(self) -> None:
        """Get the thread ready for other libraries' calls. Use it inside `selected`. Blocks."""
        if hasattr(self._thread, "prepared"):
            return
        self._thread.prepared = True
        # cuBLAS and others need a context, which a new thread lacks even on the right device.
        with driver.current(self._context):
            # Before a thread's first launch CuPy asks for the free memory with the GIL held, which
            # waits for any module load. So wait without the GIL, and have CuPy ask straight after.
            driver.api().cuMemGetInfo()
            with contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):
                cupy_internals.prepare_thread()
