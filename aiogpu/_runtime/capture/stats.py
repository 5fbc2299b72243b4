"""The statistics of a captured function."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass, field

from aiogpu._stats import Durations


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


@dataclass
class Counters:
    """Of the calls without graphs. The pump counts the rest."""

    batches_by_rows: collections.Counter[int] = field(default_factory=collections.Counter)
    used: int = 0
    computed: int = 0
    waits: tuple[int, float, int, int] = (0, 0, 0, 0)

    def add_wait(self, wait: int) -> None:
        count, total, least, most = self.waits
        self.waits = count + 1, total + wait, min(least, wait) if count else wait, max(most, wait)


def merge_waits(*waits: tuple[int, float, int, int]) -> Durations:
    counts, totals, leasts, mosts = zip(*[each for each in waits if each[0]] or waits, strict=True)
    return Durations(sum(counts), sum(totals) / 1e9, min(leasts) / 1e9, max(mosts) / 1e9)
