"""Immutable views of what a runtime is doing. Times are in seconds and sizes in bytes."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal, get_args

from aiogpu._pump import PendingWork, Reports, Ticket

State = Literal["queued", "running", "finished", "dropped", "failed"]

# The label of an operation that aiogpu submits for itself ends in "()", as no kernel's can.
LEASE = "stream()"
_STATES = get_args(State)
_SECOND = 1e9


@dataclass(frozen=True, slots=True)
class Timing:
    """One operation's times so far."""

    queued: float
    """From submission until it was given a stream."""
    running: float
    """From then until it was seen to end."""
    device: float | None
    """Between events on its stream. Needs `Runtime(timing=True)`, and work that finished."""

    @property
    def total(self) -> float:
        return self.queued + self.running


@dataclass(frozen=True, slots=True)
class Durations:
    count: int
    total: float
    min: float
    max: float

    @property
    def mean(self) -> float:
        return self.total / self.count if self.count else 0.0


@dataclass(frozen=True, slots=True)
class KernelStats:
    """Counters for a kernel, or for another kind of operation, such as "upload"."""

    launches: int
    """Those that finished. A launch inside a batch or a graph counts, but is not timed."""
    failures: int
    cancellations: int
    time: Durations
    """From submission to the end."""
    queue_time: Durations
    device_time: Durations


@dataclass(frozen=True, slots=True)
class StreamStats:
    index: int
    reserved: bool
    """For high priority, beyond `max_streams`."""
    busy: bool
    operations: int
    busy_time: float


@dataclass(frozen=True, slots=True)
class MemoryStats:
    in_use: int
    cached: int
    peak: int
    pinned: int
    limit: int | None
    captured: int = 0
    """What the graphs of captured functions hold. Only CuPy's part is also `in_use`."""


@dataclass(frozen=True, slots=True)
class Stats:
    queued: int
    running: int
    abandoned: int
    """Of `running`, the work that was cancelled."""
    kernels: Mapping[str, KernelStats]
    bytes_uploaded: int
    bytes_downloaded: int
    bytes_copied: int
    pool_size: int
    pool_capacity: int
    streams: tuple[StreamStats, ...]
    memory: MemoryStats
    wakes: int
    """How often the loop was woken, since the runtime opened."""
    tags: Mapping[str, KernelStats]
    """The first 100 tags to be seen, and any more as "(other)". A batch counts once."""


@dataclass(frozen=True, slots=True)
class PendingOperation:
    id: int
    kernel: str
    state: State
    age: float
    stream: int | None
    tag: str | None


@dataclass(frozen=True, slots=True)
class BatcherStats:
    queued: int
    """Items that wait for a batch."""
    in_flight: int
    """Batches that are running."""
    batch_sizes: Mapping[int, int]
    """How many batches there were of each size."""
    wait: Durations
    """From each item's arrival until its batch started."""


class BatchCounters:
    """Any thread may read them while they are added to."""

    def __init__(self) -> None:
        self._sizes: dict[int, int] = {}
        self.wait = Durations(0, 0.0, 0.0, 0.0)

    def add(self, sizes: Iterable[int], waits: Sequence[float]) -> None:
        """Some batches, and how long each of their callers waited."""
        for size in sizes:
            self._sizes[size] = self._sizes.get(size, 0) + 1
        self.wait = merged(self.wait, Durations(len(waits), sum(waits), min(waits), max(waits)))

    @property
    def sizes(self) -> Mapping[int, int]:
        return MappingProxyType(dict(sorted(self._sizes.copy().items())))


def merged(one: Durations, other: Durations) -> Durations:
    if not (one.count and other.count):
        return one if one.count else other
    least, most = min(one.min, other.min), max(one.max, other.max)
    return Durations(one.count + other.count, one.total + other.total, least, most)


def is_internal(label: str) -> bool:
    return label.endswith("()")


def timing_of(ticket: Ticket) -> Timing:
    _, submitted, started, settled, device, _ = ticket.progress
    end = settled or time.monotonic_ns()
    return Timing(
        queued=((started or end) - submitted) / _SECOND,
        running=(end - (started or end)) / _SECOND,
        device=None if device < 0 else device / _SECOND,
    )


def read_stats(reports: Reports, max_streams: int, memory: MemoryStats, reset: bool) -> Stats:
    kernels, tags, uploaded, downloaded, copied = reports.counters(reset)
    streams = tuple(
        StreamStats(index, reserved, busy, operations, busy_time / _SECOND)
        for index, reserved, busy, operations, busy_time in reports.lane_counters(reset)
    )
    return Stats(
        *reports.count_states(),
        kernels=_by_name(row for row in kernels if not is_internal(row[0])),
        bytes_uploaded=uploaded,
        bytes_downloaded=downloaded,
        bytes_copied=copied,
        pool_size=sum(not each.reserved for each in streams),
        pool_capacity=max_streams,
        streams=streams,
        memory=memory,
        wakes=reports.wakes,
        tags=_by_name(tags),
    )


def read_pending(pending: PendingWork) -> tuple[PendingOperation, ...]:
    now = time.monotonic_ns()
    return tuple(
        PendingOperation(
            ticket.id,
            ticket.label,
            state,
            (now - submitted) / _SECOND,
            None if lane < 0 else lane,
            ticket.tag or None,
        )
        for ticket in pending.tickets()
        for state, submitted, _, settled, _, lane in (ticket.progress,)
        if not settled
    )


def read_trace(reports: Reports, device: str) -> dict[str, Any]:
    """The Trace Event format, which Perfetto and chrome://tracing open."""
    events: list[dict[str, Any]] = []
    free_at: dict[int, int] = {}
    for id_, name, tag, state, submitted, started, settled, device_time, lane in reports.trace():
        if is_internal(name):
            continue
        # An operation that was queued behind another begins where that one ends.
        begin = min(max(started, free_at.get(lane, 0)), settled)
        free_at[lane] = settled
        details = {"id": id_, "state": _STATES[state], "queued_us": (started - submitted) / 1e3}
        if tag:
            details["tag"] = tag
        if device_time >= 0:
            details["device_us"] = device_time / 1e3
        span = {"ts": begin / 1e3, "dur": (settled - begin) / 1e3}
        events.append({"ph": "X", "name": name, "pid": 1, "tid": lane + 1, **span, "args": details})
    names = [("process_name", 0, device)]
    names += [("thread_name", lane + 1, f"stream {lane}") for lane in sorted(free_at)]
    rows = [
        {"ph": "M", "name": kind, "pid": 1, "tid": tid, "args": {"name": text}}
        for kind, tid, text in names
    ]
    return {"traceEvents": rows + events}


def _by_name(rows: Iterable[tuple[Any, ...]]) -> Mapping[str, KernelStats]:
    return MappingProxyType(
        {
            name: KernelStats(launches, failures, cancellations, *map(read_durations, times))
            for name, launches, failures, cancellations, *times in sorted(rows)
        }
    )


def read_durations(row: tuple[int, float, int, int]) -> Durations:
    count, total, least, most = row
    return Durations(count, total / _SECOND, least / _SECOND, most / _SECOND)
