"""What an argument or a result holds, and in which library the function has it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiogpu._devices.device import Shape
from aiogpu._errors import ArgumentError
from aiogpu._libraries import ArrayLibrary, library_of
from aiogpu._work.arrays import Array

Host = np.ndarray[Any, Any]


@dataclass(frozen=True, slots=True)
class Element:
    dtype: np.dtype[Any]
    """Integers of the same size for a number format that NumPy lacks."""
    name: str
    library: ArrayLibrary

    @classmethod
    def of(cls, array: Array, value: object) -> "Element":
        dtype = array.native_dtype
        name = array.dtype_name or (dtype.name if dtype.fields is None else str(dtype))
        if dtype.kind == "V" and dtype.fields is None:
            dtype = np.dtype(f"i{dtype.itemsize}")
        return cls(dtype, name, library_of(value))

    def nbytes(self, shape: Shape) -> int:
        return math.prod(shape) * self.dtype.itemsize

    def wrap(self, array: Any) -> Any:
        """One of the device's arrays, as the function's own library has it."""
        return self.library.wrap(array, self.name)

    @property
    def host_dtype(self) -> np.dtype[Any] | None:
        if self.dtype.fields is not None or self.name == self.dtype.name:
            return self.dtype
        return np.dtype(self.name) if self.name in np.sctypeDict else None  # as with ml_dtypes

    def on_host(self, where: str, stored: Host) -> Host:
        if (dtype := self.host_dtype) is not None:
            return stored if dtype is stored.dtype else stored.view(dtype)
        if self.name == "bfloat16":
            return widened(stored)
        raise ArgumentError(
            f"{where}: a result is {self.name}, which NumPy lacks. Convert it inside the function, "
            "as with .float(), or pass device arrays."
        )


def widened(bfloat16: Host) -> Host:
    """It is the upper half of a float32."""
    return np.asarray(bfloat16.astype(np.int32) << 16).view(np.float32)
