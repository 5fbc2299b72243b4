"""What a runtime needs from a device. Methods that can block say so; the rest never do."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from aiogpu import _pump
from aiogpu._devices.graphs import Arrays
from aiogpu._devices.library import Library
from aiogpu._stats import MemoryStats
from aiogpu._work.arrays import Array, External
from aiogpu._work.plan import Target

Shape = tuple[int, ...]

CAPTURE_POLL = 0.001
"""Seconds between looks at a stream that another call is capturing."""


class Limits:
    """The limits of the runtimes that share one pool. The least of them applies."""

    def __init__(self, set_limit: Callable[[int | None], int | None]) -> None:
        self._set_limit = set_limit
        self._lock = threading.Lock()
        self._limits: dict[object, int] = {}
        self._original: int | None = None

    def add(self, owner: object, limit: int) -> None:
        with self._lock:
            self._limits[owner] = limit
            before = self._set_limit(min(self._limits.values()))
            if len(self._limits) == 1:
                self._original = before

    def remove(self, owner: object) -> None:
        with self._lock:
            if self._limits.pop(owner, None) is not None:
                self._set_limit(min(self._limits.values(), default=self._original))


class Memory(Protocol):
    limits: Limits
    current_stream: Callable[[], object]
    """Tells apart the streams for which blocks are cached."""

    def allocate_cached(self, shape: Shape, dtype: np.dtype[Any]) -> Any | None:
        """A device array, if one can be had without asking the driver."""

    def cached_block(self, nbytes: int) -> Any | None:
        """Likewise, and quicker: only the memory. It has a `ptr`, and an offset may be added."""

    def array_in(self, block: Any, shape: Shape, dtype: np.dtype[Any]) -> Any: ...

    def allocate(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        """Blocks. Raises `MemoryError`. The array is free to use after `Device.default_stream`."""

    def allocation_of(self, new_array: Any) -> object:
        """What every view of the array keeps alive."""

    def allocate_pinned(self, shape: Shape, dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
        """Blocks. Raises `MemoryError`."""

    def trim(self) -> None:
        """Blocks."""

    def stats(self, reset: bool) -> MemoryStats: ...


class Device(Protocol):
    key: str
    cores_to_spin: int
    """The loop spins for results only if it, the pump and the device each have a core."""
    has_cuda_streams: bool
    fault_remedy: str

    # These exist once `open` has returned.
    native: _pump.Device
    library: Library
    target: Target
    memory: Memory
    arrays: Arrays
    default_stream: External
    call_stream: int
    """Where calls of library code run."""

    def open(self) -> None:
        """Blocks. Any thread may call it, any number of times."""

    def describe(self, value: object) -> Array | None:
        """See `Space`."""

    def check_prefetch(self, array: Array) -> None:
        """Raises `ArgumentError` if the device cannot move this array."""

    @property
    def caller_streams(self) -> Callable[[], External]:
        """Gives the streams that are current in CuPy and PyTorch on the calling thread."""

    def external(self, value: object) -> External | None:
        """None if `value` is no stream or event. Raises `Mismatch` if it is another device's."""

    def drops_freely(self, value: object) -> bool:
        """Whether dropping the last reference to `value` is known not to block."""

    def using_stream(
        self, stream: int, *, may_block: bool = True, restore: bool = True
    ) -> AbstractContextManager[None]:
        """Makes one of our streams the current one, for a call of library code.

        A thread that makes nothing but such calls need not `restore` the stream that it had.
        """

    def is_capturing(self, stream: int) -> bool:
        """Whether a call is capturing a graph there, which would swallow another call's work.

        `using_stream` waits for that to end, if it may block.
        """

    def wait_for_driver(self) -> None:
        """Blocks for as long as something, such as a module load, holds up every thread."""

    def start_range(self, name: str) -> Callable[[], None]:
        """Open a profiler range, and return what closes it."""
