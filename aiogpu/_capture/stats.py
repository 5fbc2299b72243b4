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
    eager_reason: str | None
    """Why it has no graphs now, if a change to its state has made them impossible or useless."""
    changes: int
    """How many changes to its Python state have outdated its graphs."""
    last_change: str | None
    """The path of what was last changed or written."""
    repeats: int
    """How many calls were made again, since their answers could have mixed two states."""
    copies: int
    """How many replays may overlap now."""
    graphs: int
    device_bytes: int
    pinned_bytes: int
