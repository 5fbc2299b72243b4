"""What the operations inside a function need while the CPU device runs it as a graph."""

import ctypes
from typing import Any

from aiogpu._libraries.cpu_array import CpuArray
from aiogpu._libraries.interception.invocation import Host


class GraphSupport:
    def __init__(self, faults: int) -> None:
        self._faults = ctypes.c_uint32.from_address(faults)

    def clamp(self, tensor: Any, low: int, high: int) -> Any:
        safe = tensor.long().clamp(low, high).to(tensor.dtype)
        self._faults.value += not safe.equal(tensor)
        return safe

    def constant(self, host: Host) -> Any:
        return CpuArray(host.copy())
