"""The CPU device's own arrays."""

from typing import Any

import numpy as np

from aiogpu._libraries.cpu_array import CpuArray
from aiogpu._libraries.host import describe_numpy
from aiogpu._libraries.library import CPU, ArrayLibrary
from aiogpu._work.arrays import Array
from aiogpu._work.values import Mismatch


class _CpuDevice(ArrayLibrary):
    def owns(self, kind: type) -> bool:
        return kind is CpuArray

    def describe(self, value: Any, ordinal: int) -> Array:
        if ordinal != CPU:
            raise Mismatch(
                f"is on the CPU device, but this runtime is on cuda:{ordinal}. Download it first."
            )
        array = describe_numpy(value._values, on_device=True)
        array.owner = value
        return array

    def is_on_device(self, value: Any) -> bool:
        return True

    def memory_of(self, value: Any) -> object:
        return value

    def packed(self, value: Any) -> Any:
        return CpuArray(np.asarray(value._values, order="C"))


CPU_DEVICE = _CpuDevice()
