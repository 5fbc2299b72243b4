"""A runtime's statistics as Prometheus metrics. Needs the prometheus-client package."""

from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from typing import Any

from aiogpu import ArgumentError, Runtime, Stats

try:
    from prometheus_client import registry
    from prometheus_client.core import (
        CounterMetricFamily,
        GaugeMetricFamily,
        Metric,
        SummaryMetricFamily,
    )
except ImportError as error:
    raise ImportError(
        "aiogpu.metrics needs prometheus-client. Run `pip install prometheus-client`."
    ) from error

__all__ = ["Collector"]

_Counter, _Gauge, _Summary = CounterMetricFamily, GaugeMetricFamily, SummaryMetricFamily
# A metric's type, its name, the attribute that it reads, and its help.
_Table = tuple[tuple[Callable[..., Any], str, str, str], ...]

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
_OF_STREAM: _Table = (
    (_Counter, "stream_operations", "operations", "Operations that a stream ran."),
    (_Counter, "stream_busy_seconds", "busy_time", "Time during which a stream had work."),
)


class Collector(registry.Collector):
    """Reads `stats()` at each scrape, from any thread, and costs nothing in between.

    Pass an open runtime, whose `runtime` label is then its device, or a dict of them by label.
    """

    def __init__(self, runtimes: Runtime | Mapping[str, Runtime]) -> None:
        if isinstance(runtimes, Runtime):
            runtimes = {runtimes.device: runtimes}
        if not isinstance(runtimes, Mapping) or not all(
            isinstance(name, str) and isinstance(gpu, Runtime) for name, gpu in runtimes.items()
        ):
            raise ArgumentError(
                f"Collector: got {runtimes!r}. Pass a Runtime, or a dict of them by name."
            )
        self._runtimes = dict(runtimes)
        for gpu in self._runtimes.values():
            gpu.stats()  # a runtime that is not open fails here, rather than every scrape

    def collect(self) -> Iterator[Metric]:
        healthy = _Gauge("aiogpu_healthy", "1 while open and without a fault.", labels=["runtime"])
        snapshots: dict[str, Stats] = {}
        for name, gpu in self._runtimes.items():
            healthy.add_metric([name], gpu.healthy)
            snapshots[name] = gpu.stats()
        yield healthy

        wholes = {(name,): stats for name, stats in snapshots.items()}
        kernels = {
            (name, kernel): counters
            for name, stats in snapshots.items()
            for kernel, counters in stats.kernels.items()
        }
        streams = {
            (name, str(stream.index)): stream
            for name, stats in snapshots.items()
            for stream in stats.streams
        }
        yield from _families(_OF_RUNTIME, ["runtime"], wholes)
        yield from _families(_OF_KERNEL, ["runtime", "kernel"], kernels)
        yield from _families(_OF_STREAM, ["runtime", "stream"], streams)


def _families(table: _Table, labels: list[str], rows: Mapping[Any, object]) -> Iterator[Metric]:
    for kind, name, attribute, help_text in table:
        family = kind(f"aiogpu_{name}", help_text, labels=labels)
        for label_values, row in rows.items():
            value = attrgetter(attribute)(row)
            if kind is _Summary:
                family.add_metric(label_values, value.count, value.total)
            elif value is not None:
                family.add_metric(label_values, value)
        yield family
