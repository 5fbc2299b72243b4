"""Statistics as Prometheus metrics. Needs the prometheus-client package."""

from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from typing import Any

from aiogpu import ArgumentError, Batcher, Captured, Pool, Runtime, Slots

try:
    from prometheus_client import registry
    from prometheus_client.core import (
        CounterMetricFamily,
        GaugeMetricFamily,
        HistogramMetricFamily,
        Metric,
        SummaryMetricFamily,
    )
except ImportError as error:
    raise ImportError(
        "aiogpu.metrics needs prometheus-client. Run `pip install prometheus-client`."
    ) from error

__all__ = ["Collector"]

_Counter, _Gauge, _Summary = CounterMetricFamily, GaugeMetricFamily, SummaryMetricFamily
_Histogram = HistogramMetricFamily
# A metric's type, its name, the attribute that it reads, and its help.
_Table = tuple[tuple[Callable[..., Any], str, str, str], ...]

_OF_HEALTH: _Table = ((_Gauge, "healthy", "healthy", "1 while open and without a fault."),)
_OF_RUNTIME: _Table = (
    (_Gauge, "queued_operations", "queued", "Operations that wait on the host."),
    (_Gauge, "running_operations", "running", "Operations on the device."),
    (_Gauge, "abandoned_operations", "abandoned", "Running operations that were cancelled."),
    (_Gauge, "pool_streams", "pool_size", "Streams in the pool."),
    (_Gauge, "pool_capacity_streams", "pool_capacity", "Streams that the pool may grow to."),
    (_Gauge, "memory_in_use_bytes", "memory.in_use", "Device memory in use."),
    (_Gauge, "memory_cached_bytes", "memory.cached", "Device memory kept for reuse."),
    (_Gauge, "memory_peak_bytes", "memory.peak", "Most device memory seen in use."),
    (_Gauge, "memory_pinned_bytes", "memory.pinned", "Pinned host memory."),
    (_Gauge, "memory_captured_bytes", "memory.captured", "Device memory that graphs hold."),
    (_Gauge, "memory_limit_bytes", "memory.limit", "The limit on device memory."),
    (_Counter, "uploaded_bytes", "bytes_uploaded", "Bytes copied to the device."),
    (_Counter, "downloaded_bytes", "bytes_downloaded", "Bytes copied to the host."),
    (_Counter, "copied_bytes", "bytes_copied", "Bytes copied within the device."),
)
_OF_KERNEL: _Table = (
    (_Counter, "launches", "launches", "Operations that finished."),
    (_Counter, "failures", "failures", "Operations that failed."),
    (_Counter, "cancellations", "cancellations", "Operations that were cancelled."),
    (_Summary, "operation_seconds", "time", "Time from submission to the end."),
    (_Summary, "queue_seconds", "queue_time", "Time from submission until given a stream."),
    (_Summary, "device_seconds", "device_time", "Time on the device, with timing=True."),
)
_OF_TAG: _Table = tuple(
    (kind, f"tag_{name}", field, text) for kind, name, field, text in _OF_KERNEL
)
_OF_STREAM: _Table = (
    (_Counter, "stream_operations", "operations", "Operations that a stream ran."),
    (_Counter, "stream_busy_seconds", "busy_time", "Time during which a stream had work."),
)
_OF_BATCHER: _Table = (
    (_Gauge, "batch_queued_calls", "queued", "Calls that wait for a batch."),
    (_Histogram, "batch_size", "batch_sizes", "Items or rows in a batch."),
    (_Summary, "batch_wait_seconds", "wait", "Time from a call until its batch started."),
)
_OF_CAPTURED: _Table = (
    (_Gauge, "capture_graphs", "graphs", "Graphs that the function has now."),
    (_Counter, "capture_eager_batches", "eager_batches", "Batches that were plain calls."),
    (_Counter, "capture_changes", "changes", "Changes of state that outdated the graphs."),
    (_Counter, "capture_repeats", "repeats", "Calls that were repeated after a change."),
)
_OF_WORKER: _Table = (
    (_Gauge, "worker_ready", "ready", "1 while the worker takes calls."),
    (_Gauge, "worker_calls", "calls", "Calls that the worker has."),
    (_Gauge, "worker_spares", "spares", "Spares that are ready on the worker's device."),
    (_Counter, "worker_restarts", "restarts", "Times that the worker was replaced."),
)
_OF_SLOTS: _Table = (
    (_Gauge, "slots", "count", "Slots in all."),
    (_Gauge, "slots_in_use", "in_use", "Slots that callers have."),
    (_Gauge, "slots_waiting_callers", "waiting", "Callers that wait for a slot."),
)
_BATCH_SIZE_BUCKETS = [1 << power for power in range(13)]

_Source = Runtime | Batcher[Any, Any] | Captured | Pool | Slots


class Collector(registry.Collector):
    """Reads statistics at each scrape, from any thread, and costs nothing in between.

    Pass an open runtime, whose label is then its device. Or pass a dict of runtimes, batchers,
    captured functions, slots and pools, by label. A registry takes one collector for each of those
    kinds, with batchers and captured functions as one kind, and refuses another.
    """

    def __init__(self, runtimes: Runtime | Mapping[str, _Source]) -> None:
        sources = {runtimes.device: runtimes} if isinstance(runtimes, Runtime) else runtimes
        if not isinstance(sources, Mapping) or not all(
            isinstance(name, str) and isinstance(each, Runtime | Batcher | Captured | Pool | Slots)
            for name, each in sources.items()
        ):
            raise ArgumentError(
                f"Collector: got {runtimes!r}. Pass a Runtime, or a dict of runtimes, batchers, "
                "captured functions, slots and pools by name."
            )
        self._runtimes = {name: each for name, each in sources.items() if isinstance(each, Runtime)}
        self._batchers = {
            name: each for name, each in sources.items() if isinstance(each, Batcher | Captured)
        }
        self._pools = {name: each for name, each in sources.items() if isinstance(each, Pool)}
        self._slots = {name: each for name, each in sources.items() if isinstance(each, Slots)}
        for gpu in self._runtimes.values():
            gpu.stats()  # a runtime that is not open fails here, rather than every scrape

    def collect(self) -> Iterator[Metric]:
        if self._runtimes:
            yield from self._collect_runtimes()
        if self._batchers:
            batchers = {(name,): each.stats() for name, each in self._batchers.items()}
            yield from _families(_OF_BATCHER, ["batcher"], batchers)
            if captured := {n: s for n, s in batchers.items() if hasattr(s, "graphs")}:
                yield from _families(_OF_CAPTURED, ["batcher"], captured)
        if self._slots:
            slots = {(name,): each.stats() for name, each in self._slots.items()}
            yield from _families(_OF_SLOTS, ["slots"], slots)
        if self._pools:
            workers = {
                (name, str(index)): worker
                for name, pool in self._pools.items()
                for index, worker in enumerate(pool.workers())
            }
            yield from _families(_OF_WORKER, ["pool", "worker"], workers)

    def describe(self) -> Iterator[Metric]:
        """Lets a registry refuse a name that it has already, which would spoil every scrape."""
        return self.collect()

    def _collect_runtimes(self) -> Iterator[Metric]:
        gpus = {(name,): gpu for name, gpu in self._runtimes.items()}
        snapshots = {name: gpu.stats() for name, gpu in gpus.items()}
        kernels = {
            (*name, kernel): counters
            for name, stats in snapshots.items()
            for kernel, counters in stats.kernels.items()
        }
        tags = {
            (*name, tag): counters
            for name, stats in snapshots.items()
            for tag, counters in stats.tags.items()
        }
        streams = {
            (*name, str(stream.index)): stream
            for name, stats in snapshots.items()
            for stream in stats.streams
        }
        yield from _families(_OF_HEALTH, ["runtime"], gpus)
        yield from _families(_OF_RUNTIME, ["runtime"], snapshots)
        yield from _families(_OF_KERNEL, ["runtime", "kernel"], kernels)
        yield from _families(_OF_TAG, ["runtime", "tag"], tags)
        yield from _families(_OF_STREAM, ["runtime", "stream"], streams)


def _families(table: _Table, labels: list[str], rows: Mapping[Any, object]) -> Iterator[Metric]:
    for kind, name, attribute, help_text in table:
        family = kind(f"aiogpu_{name}", help_text, labels=labels)
        for label_values, row in rows.items():
            value = attrgetter(attribute)(row)
            if kind is _Summary:
                family.add_metric(label_values, value.count, value.total)
            elif kind is _Histogram:
                total = sum(size * count for size, count in value.items())
                family.add_metric(label_values, _buckets(value), total)
            elif value is not None:
                family.add_metric(label_values, value)
        yield family


def _buckets(counts: Mapping[int, int]) -> list[tuple[str, int]]:
    finite = [
        (str(float(bound)), sum(count for size, count in counts.items() if size <= bound))
        for bound in _BATCH_SIZE_BUCKETS
    ]
    return [*finite, ("+Inf", sum(counts.values()))]
