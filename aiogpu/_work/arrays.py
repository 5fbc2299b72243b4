"""One description for every kind of array, on the host or on a device."""

import array
import math
import mmap
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from aiogpu._pump import STAGING_BYTES, Direction, Mode, Sharing, Work
from aiogpu._work.values import Mismatch

ExternalEntry = tuple[int, bool, object]
"""Another library's stream or event to wait for: a handle, whether it is an event, its owner."""
External = tuple[ExternalEntry, ...]

BUFFERS = (bytes, bytearray, memoryview, array.array, mmap.mmap)


class HostMismatch(Mismatch):
    """The value is in host memory, in a form that no device can take."""


@dataclass(slots=True)
class Array:
    owner: Any
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """In bytes. None for an array that is packed in C order."""
    dtype: np.dtype[Any]
    on_device: bool
    read_only: bool = False
    pinned: bool = False
    external: External = ()
    read_only_text: str = "is read-only"
    """How an error says so, after the argument's name."""
    dtype_name: str = ""
    """The name of a number format that NumPy lacks, for which `dtype` has only the size."""
    typed: bool = True
    """False for bare memory, which fits any pointer."""
    immutable: bool = False
    """Whether nothing in the process can change this host array."""
    tensor: Any = None
    """The PyTorch tensor that this describes, if any."""

    def forbid_writes(self, text: str) -> None:
        self.read_only, self.read_only_text = True, text

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides, even if it is packed."""
        rest = (math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        return self.strides or tuple(count * self.dtype.itemsize for count in rest)

    @property
    def native_dtype(self) -> np.dtype[Any]:
        return self.dtype if self.dtype.isnative else self.dtype.newbyteorder("=")

    @property
    def is_plain(self) -> bool:
        """Whether its bytes are just what a device would hold."""
        return self.strides is None and self.dtype.isnative

    @property
    def extent(self) -> tuple[int, int]:
        """The lowest address it touches, and the number of bytes up to the highest."""
        if self.strides is None:
            return self.address, self.nbytes
        reach = [(count - 1) * step for count, step in zip(self.shape, self.strides, strict=True)]
        below = sum(each for each in reach if each < 0)
        return self.address + below, sum(map(abs, reach)) + self.dtype.itemsize

    def record_access(self, work: Work, mode: Mode) -> None:
        work.access(*self.extent, mode, self.tensor)

    def record_transfer(
        self, work: Work, direction: Direction, device: int, *, fresh: bool = False
    ) -> None:
        """Copy this host array to or from packed memory at `device`. Nobody has a `fresh` one."""
        # A small array is quicker to stage, pinned or not.
        direct = self.pinned and self.is_plain and self.nbytes > STAGING_BYTES
        sharing = Sharing.LENT if direct else Sharing.COPIED
        self._transfer(work, direction, device, direct, Sharing.EXCLUSIVE if fresh else sharing)

    def record_use(
        self, work: Work, *, writes: bool, sharing: Sharing = Sharing.COPIED, copy: int = 0
    ) -> None:
        """Have this host array copied or lent, for work that does not itself transfer it.

        That is a placeholder, or a call, whose function may get a `copy` at that address.
        """
        self._transfer(work, Direction.TO_DEVICE, copy, True, sharing)
        if writes:
            self._transfer(work, Direction.TO_HOST, copy, True, sharing)

    def record_rows(self, work: Work, direction: Direction) -> None:
        """Add this as an argument or a result of a request, on whichever side it is."""
        is_shared = direction is Direction.TO_DEVICE and not self.on_device and self.nbytes
        sharing = Sharing.COPIED if is_shared and not self.immutable else Sharing.EXCLUSIVE
        device = (self.address or 1) if self.on_device else 0  # an empty array may have no address
        work.transfer(direction, self.address, self.nbytes, *self.runs(), device, True, sharing)

    def runs(self) -> tuple[int, list[tuple[int, int]], int]:
        """The bytes that lie side by side, how those runs are laid out, and the bytes to swap."""
        run, axes = self.nbytes, list[tuple[int, int]]()
        if self.strides is not None:
            run = self.dtype.itemsize
            for count, step in zip(reversed(self.shape), reversed(self.strides), strict=True):
                if not axes and step == run:
                    run *= count
                elif count > 1:
                    axes.append((count, step))
        swap = 0 if self.dtype.isnative else self.dtype.itemsize // (1 + (self.dtype.kind == "c"))
        return run, axes, swap

    def _transfer(
        self, work: Work, direction: Direction, device: int, direct: bool, sharing: Sharing
    ) -> None:
        if nbytes := self.nbytes:
            sharing = Sharing.EXCLUSIVE if self.immutable else sharing
            work.transfer(direction, self.address, nbytes, *self.runs(), device, direct, sharing)


class Space(Protocol):
    """Tells one device's arrays from the host's. Never blocks."""

    def describe(self, value: object) -> Array | None:
        """None if `value` is no array. Raises `Mismatch` if it is one that cannot be used."""


def loaded(module: str, name: str) -> Any:
    """A class of a module that is already imported, or what nothing is an instance of."""
    return getattr(sys.modules.get(module), name, ())


def gaps(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, ...] | None:
    """The strides, or None if they are those of C order."""
    expected = itemsize
    for count, step in zip(reversed(shape), reversed(strides), strict=True):
        if count > 1 and step != expected:
            return None if 0 in shape else tuple(strides)
        expected *= count
    return None
