"""What a type checker knows of a device array. CuPy itself has no annotations."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

_Binary = Callable[[Any], "DeviceArray"]
_Unary = Callable[[], "DeviceArray"]


class DeviceArray(Protocol):
    """A `cupy.ndarray` on a GPU. What is not listed here is taken on trust."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def nbytes(self) -> int: ...

    def __getattr__(self, name: str) -> Any: ...
    def __getitem__(self, key: Any) -> "DeviceArray": ...
    def __setitem__(self, key: Any, value: Any) -> None: ...
    def __iter__(self) -> Iterator["DeviceArray"]: ...
    def __len__(self) -> int: ...
    def __int__(self) -> int: ...
    def __float__(self) -> float: ...

    # Operators are looked up on the class, so `__getattr__` does not cover them.
    __add__: _Binary
    __radd__: _Binary
    __sub__: _Binary
    __rsub__: _Binary
    __mul__: _Binary
    __rmul__: _Binary
    __matmul__: _Binary
    __rmatmul__: _Binary
    __truediv__: _Binary
    __rtruediv__: _Binary
    __floordiv__: _Binary
    __rfloordiv__: _Binary
    __mod__: _Binary
    __rmod__: _Binary
    __pow__: _Binary
    __rpow__: _Binary
    __and__: _Binary
    __rand__: _Binary
    __or__: _Binary
    __ror__: _Binary
    __xor__: _Binary
    __rxor__: _Binary
    __lshift__: _Binary
    __rshift__: _Binary
    __lt__: _Binary
    __le__: _Binary
    __gt__: _Binary
    __ge__: _Binary
    __neg__: _Unary
    __abs__: _Unary
    __invert__: _Unary
