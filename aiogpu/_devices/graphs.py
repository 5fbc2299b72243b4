"""What `capture` needs from a device. It is used inside a call, where anything may block."""

import sysconfig
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, Protocol

import numpy as np

from aiogpu._work.arrays import Array

Shape = tuple[int, ...]
Recorded = Callable[[Sequence[Any]], list[Array]]
"""Calls the user's function, and describes its results."""

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class Recorder(Protocol):
    """Graphs that never run side by side, and the memory that they share."""

    @property
    def nbytes(self) -> int: ...

    def allocate(self, nbytes: int) -> int:
        """The address of memory that no graph takes for its temporaries."""

    def keep(self, objects: object) -> None:
        """Until `close`."""

    def capture(self, call: Recorded, inputs: Sequence[Any]) -> tuple[int, list[Array]]:
        """A handle for the pump, and where a replay leaves its results until the next replay."""

    def replay(self, handle: int) -> None:
        """On the current stream, with nothing left over from any earlier call."""

    def finish(self) -> None:
        """Wait until the graphs may be replayed on any stream."""

    def close(self) -> None:
        """Never raises. Any thread may call it, any number of times."""


class CaptureStream(Protocol):
    """Graphs that may run side by side come from different streams."""

    def new_recorder(self) -> Recorder: ...


class Plans(Protocol):
    def take(self) -> object:
        """The library's plans that were made since the last time, for the caller alone."""


class Arrays(Protocol):
    """The device's own arrays, on the current stream."""

    def at(self, address: int, shape: Shape, dtype: np.dtype[Any], owner: object) -> Any: ...
    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Any: ...
    def upload(self, host: np.ndarray[Any, Any]) -> Any: ...
    def write(self, array: Any, host: np.ndarray[Any, Any]) -> None: ...
    def download(self, array: Any) -> np.ndarray[Any, Any]: ...

    def empty_caches(self) -> None:
        """Those of other libraries."""

    def capture_streams(self, count: int) -> list[CaptureStream]: ...
    def private_plans(self) -> AbstractContextManager[Plans]: ...


def is_users_frame(frame: FrameType) -> bool:
    path, package = frame.f_code.co_filename, str(frame.f_globals.get("__name__")).partition(".")[0]
    is_compiled = path.endswith(".pyx") or path.startswith("<frozen")
    return package != "aiogpu" and not is_compiled and not path.startswith(_LIBRARY_FOLDERS)
