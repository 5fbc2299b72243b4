"""What `capture` needs from a device. It is used inside a call, where anything may block."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from aiogpu._libraries.interception import Graph
from aiogpu._work.arrays import Array

Shape = tuple[int, ...]
Range = tuple[int, int]
"""An address and a number of bytes."""
Recorded = Callable[[Sequence[Any]], list[Array]]
"""Calls the user's function, and describes its results."""

MASKED = -1e4
"""A logit that is masked out with this or less is no measure of the others."""


class Comparison(NamedTuple):
    count: int  # type: ignore[assignment]
    """Of the elements that differ. NaN equals NaN."""
    difference: float
    """The largest, and infinite if only one of two numbers is finite."""
    magnitude: float
    """The largest of the wanted numbers that are finite. Both leave out the masked ones."""
    masked_share: float
    """The largest difference of a masked number, as a share of it."""
    nans: int
    """Among the wanted numbers."""


class Recorder(Graph, Protocol):
    """Graphs that never run side by side, and the memory that they share."""

    faults: np.ndarray[Any, Any]
    """One counter in pinned memory, which `clamp` moves."""

    @property
    def nbytes(self) -> int: ...

    def on_its_stream(self, *, has_weights: bool) -> AbstractContextManager[object]:
        """For warm-ups and `capture`, since libraries keep workspaces for each stream."""

    def on_default_stream(self) -> AbstractContextManager[object]:
        """Within `on_its_stream`. There, work that ignores the current stream is still in order."""

    def allocate(self, nbytes: int) -> int:
        """The address of memory that no graph takes for its temporaries."""

    def keep(self, objects: object) -> None:
        """Until `close`."""

    def capture(self, call: Recorded, inputs: Sequence[Any]) -> tuple[int, list[Array]]:
        """A handle for the pump, and where a replay leaves its results until the next replay."""

    def replay(self, handle: int) -> None:
        """On the current stream, with nothing left over from any earlier call. It waits."""

    def wait_for_strays(self) -> None:
        """Gives work that a plain call has put on other streams the time to show."""

    def own_ranges(self) -> list[Range]:
        """Its inputs, constants and temporaries."""

    def foreign_addresses(self, known: Sequence[Range]) -> list[int]:
        """The device addresses in its graphs, other than its own and those within `known`."""

    def close(self) -> None:
        """Never raises. Any thread may call it, any number of times."""


class Plans(Protocol):
    def take(self) -> object:
        """The library's plans that were made since the last time, for the caller alone."""


class Arrays(Protocol):
    """The device's own arrays, on the current stream."""

    tensor_device: str
    """As PyTorch names the kind."""
    replays_may_raise: bool
    """Halfway, as they do where a replay calls the function."""
    useful_replicas: int
    """The most that a function gets, unless the user asks for a number."""

    def at(self, address: int, shape: Shape, dtype: np.dtype[Any], owner: object) -> Any: ...
    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Any: ...
    def upload(self, host: np.ndarray[Any, Any]) -> Any: ...
    def write(self, array: Any, host: np.ndarray[Any, Any]) -> None: ...
    def download(self, array: Any) -> np.ndarray[Any, Any]: ...
    def checksums(self, ranges: Sequence[Range]) -> list[int]: ...

    def compare(self, found: Any, wanted: Any, number: str | None) -> Comparison:
        """Two packed arrays of floats with that name. With None, differences are only counted."""

    def spare_bytes(self) -> int:
        """How much may be taken for a moment."""

    def empty_caches(self) -> None:
        """Those of other libraries."""

    def new_recorder(self) -> Recorder: ...
    def private_plans(self) -> AbstractContextManager[Plans]: ...
