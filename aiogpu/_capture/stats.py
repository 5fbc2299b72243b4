"""The statistics of a captured function."""

from collections.abc import Mapping
from dataclasses import dataclass

from aiogpu._stats import Durations


@dataclass(frozen=True, slots=True)
class CapturedStats:
    name: str
    queued: int
    """Calls that are free to run, and wait for a batch."""
    batch_sizes: Mapping[int, int]
    """How many batches had each number of rows."""
    padding: float
    """The share of the rows, times their free axes, that was computed for no caller."""
    wait: Durations
    """From a call until its batch began."""
    eager_batches: int
    """How many of the batches called the function, for want of graphs."""
    graphs: int
    device_bytes: int
    pinned_bytes: int
