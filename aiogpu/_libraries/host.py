"""NumPy's arrays, and Python's own buffers."""

import contextlib
import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np

from aiogpu._libraries.library import ArrayLibrary
from aiogpu._work.arrays import BUFFERS, Array, HostMismatch, loaded
from aiogpu._work.values import is_native


class _Host(ArrayLibrary):
    def owns(self, kind: type) -> bool:
        return issubclass(kind, (np.ndarray, *BUFFERS))

    def describe(self, value: Any, ordinal: int) -> Array:
        if isinstance(value, BUFFERS):
            with viewing_as_numpy():
                value = np.asarray(memoryview(value))
        return describe_numpy(value)


HOST = _Host()


@contextlib.contextmanager
def viewing_as_numpy() -> Iterator[None]:
    try:
        yield
    except (BufferError, NotImplementedError, RuntimeError, TypeError, ValueError) as error:
        raise HostMismatch(
            f"cannot be viewed as a NumPy array ({error}). Convert it to one."
        ) from None


def describe_numpy(host: np.ndarray[Any, Any], *, on_device: bool = False) -> Array:
    if isinstance(host, loaded("numpy.ma", "MaskedArray")):
        raise HostMismatch("is a masked array, whose mask would be lost. Pass x.filled(value).")
    if host.dtype.hasobject:
        raise HostMismatch("is an array of Python objects. Convert it to a numeric dtype.")
    if not is_native(host.dtype) and (on_device or host.dtype.kind not in "iufc"):
        raise HostMismatch(
            "is not in the machine's byte order. Convert it with "
            'x.astype(x.dtype.newbyteorder("=")).'
        )
    flags = host.flags
    strides = None if flags.c_contiguous else host.strides
    address = host.__array_interface__["data"][0]
    found = Array(host, address, host.shape, strides, host.dtype, on_device, not flags.writeable)
    found.immutable = _is_immutable(host)
    return found


def buffer_owner(host: np.ndarray[Any, Any]) -> object:
    """The object whose memory a NumPy array is finally a view of."""
    owner: object = host
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner


def _is_immutable(owner: object) -> bool:
    """A file that is mapped for reading counts, since copying it could wait for a disk."""
    while isinstance(owner, np.ndarray | memoryview):
        # An unpickled array is a view of `bytes` too, but one that NumPy lets write them.
        if isinstance(owner, np.ndarray) and owner.flags.writeable:
            return False
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return isinstance(owner, bytes) or (isinstance(owner, mmap.mmap) and memoryview(owner).readonly)
