"""What a runtime needs from a device. Methods that can block say so; the rest never do."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from aiogpu import _pump
from aiogpu._devices.library import Library
from aiogpu._stats import MemoryStats
from aiogpu._work.arrays import Array, External
from aiogpu._work.plan import Target

Shape = tuple[int, ...]


class Memory(Protocol):
    def allocate_cached(self, shape: Shape, dtype: np.dtype[Any]) -> Any | None:
        """A device array, if one can be had without asking the driver."""

    def allocate(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        """Blocks. Raises `MemoryError`. The array is free to use after `Device.default_stream`."""

    def allocate_pinned(self, shape: Shape, dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
        """Blocks. Raises `MemoryError`."""

    def set_limit(self, limit: int | None) -> int | None:
        """Returns the limit before."""

    def trim(self) -> None:
        """Blocks."""

    def stats(self, reset: bool) -> MemoryStats: ...


class Device(Protocol):
    """Of the attributes, only `key` exists before `open` has returned."""

    key: str
    native: _pump.Device
    library: Library
    target: Target
    memory: Memory
    default_stream: External

    def open(self) -> None:
        """Blocks. Any thread may call it, any number of times."""

    def describe(self, value: object) -> Array | None:
        """See `Space`."""

    def is_managed(self, array: Array) -> bool: ...

    def caller_streams(self) -> External:
        """The streams that are current in CuPy and PyTorch on this thread."""

    def external(self, value: object) -> External | None:
        """None if `value` is no stream or event. Raises `Mismatch` if it is another device's."""

    def drops_freely(self, value: object) -> bool:
        """Whether dropping the last reference to `value` is known not to block."""

    def using_stream(self, stream: int) -> AbstractContextManager[None]:
        """Makes a pooled stream the current one."""

    def adopt(self, value: Any, callers: External, on_drop: Callable[[object], None]) -> Any:
        """Make one of a function's results safe to use on the streams `callers`.

        If its memory must outlive it, `on_drop` gets that memory, on any thread.
        """

    def start_range(self, name: str) -> Callable[[], None]:
        """Open a profiler range, and return what closes it."""
