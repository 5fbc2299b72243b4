"""The statistics of a captured function."""

from collections.abc import Mapping
from dataclasses import dataclass

from aiogpu._stats import BatchCounters, Durations


@dataclass(frozen=True, slots=True)
class CapturedStats:
    name: str
    queued: int
    """Calls that are free to run, and wait for a batch."""
    batch_sizes: Mapping[int, int]
    """How many batches had each number of rows."""
    padding: float
    """The share of the rows times the length that was computed for no caller."""
    wait: Durations
    """From a call until its batch began."""
    graphs: int
    device_bytes: int
    pinned_bytes: int


class Counters(BatchCounters):
    """Of the calls without graphs. The pump counts the rest."""

    used: int = 0
    computed: int = 0
