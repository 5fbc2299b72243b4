"""The CPU device's arrays, which refuse what CuPy's refuse.

NumPy converts its own subclasses without asking them, so these arrays wrap one instead.
"""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

# What a CuPy array has in common with NumPy's, by what it gives.
_HOST_ATTRIBUTES = {
    "dtype", "flags", "item", "itemsize", "nbytes", "ndim", "shape", "size", "strides", "tobytes",
    "tofile", "tolist",
}  # fmt: skip
_DEVICE_ATTRIBUTES = {
    "T", "all", "any", "argmax", "argmin", "argpartition", "argsort", "astype", "byteswap",
    "choose", "clip", "compress", "conj", "conjugate", "copy", "cumprod", "cumsum", "diagonal",
    "dot", "fill", "flatten", "imag", "mT", "max", "mean", "min", "nonzero", "partition", "prod",
    "put", "ravel", "real", "repeat", "reshape", "round", "searchsorted", "sort", "squeeze", "std",
    "sum", "swapaxes", "take", "trace", "transpose", "var", "view",
}  # fmt: skip


class CpuArray(np.lib.mixins.NDArrayOperatorsMixin):
    """An array on the CPU device that, like CuPy's, does not mix with host arrays."""

    __slots__ = ("__weakref__", "_values")  # the native reader knows `_values` too

    def __init__(self, values: np.ndarray[Any, Any]) -> None:
        if values.dtype.kind in "OSUMm" or values.dtype.char in "gG":
            raise ValueError(f"A device array cannot hold {values.dtype}.")
        self._values = values

    def get(self) -> np.ndarray[Any, Any]:
        """A host copy."""
        # By way of `tobytes`, which is refused during a capture.
        return np.frombuffer(self._values.tobytes(), self.dtype).reshape(self.shape).copy()

    def set(self, host: np.ndarray[Any, Any]) -> None:
        """Copy in a host array of the same shape and dtype."""
        if not isinstance(host, np.ndarray) or host.dtype != self.dtype:
            raise TypeError(f"set takes a NumPy array of {self.dtype}.")
        if host.shape != self.shape:
            raise ValueError(f"set takes an array of the shape {self.shape}, not {host.shape}.")
        self._values[...] = host

    @property
    def data(self) -> SimpleNamespace:
        """`data.ptr` is the address."""
        return SimpleNamespace(ptr=self._values.__array_interface__["data"][0])

    def __array__(self, *_: object, **__: object) -> np.ndarray[Any, Any]:
        raise TypeError(
            "A device array does not convert to NumPy by itself. Use `await gpu.download(x)`, or "
            "x.get() inside `run`."
        )

    def __dlpack__(self, **options: Any) -> object:
        """For `torch.from_dlpack`, since host tensors stand in for a GPU's on this device."""
        return self._values.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._values.__dlpack_device__()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "__call__" and any(isinstance(arg, list | tuple) for arg in args):
            raise _mixed("list")
        return _call(getattr(ufunc, method), args, kwargs)

    def __array_function__(self, function: Any, _: object, args: Any, kwargs: Any) -> Any:
        return _call(function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name not in _HOST_ATTRIBUTES and name not in _DEVICE_ATTRIBUTES:
            raise AttributeError(f"A device array has no attribute {name!r}.")
        value = getattr(self._values, name)
        if name in _HOST_ATTRIBUTES:
            return value
        if callable(value):
            return lambda *args, **kwargs: _call(value, args, kwargs)
        return _wrap(value)

    def __getitem__(self, key: Any) -> "CpuArray":
        return CpuArray(self._values[_index(key)])

    def __setitem__(self, key: Any, value: Any) -> None:
        key = _index(key)
        # With an array in the index, CuPy uploads the value by itself.
        scatters = any(isinstance(part, np.ndarray | list) for part in key)
        if not (scatters or isinstance(value, CpuArray)) and np.size(value) != 1:
            raise ValueError(
                "A host array cannot be assigned to a device array. Use `gpu.upload(host, out=x)`, "
                "or x.set(host) inside `run`."
            )
        self._values[key] = value._values if isinstance(value, CpuArray) else value

    def __iter__(self) -> Iterator["CpuArray"]:
        return map(self.__getitem__, range(len(self)))

    def __len__(self) -> int:
        return len(self._values)

    def __bool__(self) -> bool:
        return bool(self._values)

    def __int__(self) -> int:
        return int(self._values)

    def __float__(self) -> float:
        return float(self._values)

    def __complex__(self) -> complex:
        return complex(self._values)

    def __format__(self, specification: str) -> str:
        return format(self._values, specification)

    def __str__(self) -> str:
        return str(self._values)

    def __repr__(self) -> str:
        return repr(self._values)

    def __reduce__(self) -> tuple[Any, ...]:
        return CpuArray, (self._values.copy(),)


def _call(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    result = function(*_unwrap(args), **{name: _unwrap(each) for name, each in kwargs.items()})
    # So that `x += 1` keeps x.
    outputs = kwargs.get("out")
    for out in outputs if isinstance(outputs, tuple) else [outputs]:
        if isinstance(out, CpuArray) and result is out._values:
            return out
    return _wrap(result)


def _unwrap(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        raise _mixed("NumPy array")
    if type(value) in (list, tuple):
        return type(value)(map(_unwrap, value))
    return value._values if isinstance(value, CpuArray) else value


def _wrap(value: Any) -> Any:
    """Where NumPy gives a scalar, CuPy gives an array with no axes."""
    if isinstance(value, np.ndarray | np.generic):
        return CpuArray(np.asanyarray(value))
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(map(_wrap, value))
    return value


def _index(key: Any) -> tuple[Any, ...]:
    """The index for NumPy, with an ellipsis so that one element comes as a view."""
    parts = key if isinstance(key, tuple) else (key,)
    parts = tuple(part._values if isinstance(part, CpuArray) else part for part in parts)
    return parts if any(part is ... for part in parts) else (*parts, ...)


def _mixed(what: str) -> TypeError:
    return TypeError(f"A device array cannot be combined with a {what}. Upload that first.")
