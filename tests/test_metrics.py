import subprocess
import sys

import anyio
import numpy as np
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from support.polling import until

from aiogpu import ArgumentError, Batcher, Module, Pool, Runtime, RuntimeClosed
from aiogpu.metrics import Collector
from aiogpu.testing import Latch, inject_fault

module = Module("template <class T, int N> __global__ void put(T* x) { *x = N; }")


def scraper(runtimes):
    registry = CollectorRegistry(auto_describe=True)
    registry.register(Collector(runtimes))

    def scrape():
        families = text_string_to_metric_families(generate_latest(registry).decode())
        return {
            (sample.name.removeprefix("aiogpu_"), *sorted(sample.labels.values())): sample.value
            for family in families
            for sample in family.samples
        }

    return scrape


@pytest.mark.asyncio
async def test_a_scrape_from_another_thread_shows_the_work(device):
    async with Runtime(device, timing=True, max_streams=3) as gpu:
        scrape, kernel, name = scraper(gpu), module["put<int, 4>"], gpu.device
        x = await gpu.upload(np.zeros(100, "i4"))
        for _ in range(3):
            await gpu.launch(kernel, (x,), grid=1, block=1)
        await gpu.download(x[:10])
        values, counters = await anyio.to_thread.run_sync(scrape), gpu.stats().kernels[kernel.name]

    assert values["launches_total", name, kernel.name] == 3
    assert values["device_seconds_count", name, kernel.name] == 3
    assert values["device_seconds_sum", name, kernel.name] == counters.device_time.total > 0
    assert values["queue_seconds_sum", name, kernel.name] == counters.queue_time.total
    assert values["operation_seconds_sum", name, kernel.name] == counters.time.total
    assert values["uploaded_bytes_total", name] == 400
    assert values["downloaded_bytes_total", name] == 40
    assert values["pool_capacity_streams", name] == 3
    assert values["memory_in_use_bytes", name] >= 400
    assert values["stream_operations_total", "0", name] > 0
    assert ("memory_limit_bytes", name) not in values
    assert (values["healthy", name], scrape()["healthy", name]) == (1, 0)


@pytest.mark.anyio
async def test_runtimes_are_told_apart_by_any_label(caplog):
    odd = 'a "b"\\\nc'
    async with Runtime("cpu", max_streams=1) as busy, Runtime("cpu") as broken:
        scrape = scraper({"busy": busy, odd: broken})
        await inject_fault(broken)
        async with Latch(busy) as latch:
            running = latch.hold()
            await latch.entered()
            latch.hold(), latch.hold(), running.cancel()
            values = scrape()
    assert (values["healthy", "busy"], values["healthy", odd]) == (1, 0)
    assert values["failures_total", odd, "injected_fault"] == 1
    states = ["queued", "running", "abandoned"]
    assert [values[f"{state}_operations", "busy"] for state in states] == [2, 1, 1]


@pytest.mark.anyio
async def test_a_batcher_reports_its_depth_its_sizes_and_its_waits():
    async def serve(items):
        await go.wait()
        return items

    go = anyio.Event()
    async with (
        Batcher(serve, max_size=3, max_wait=0, max_in_flight=1) as batcher,
        anyio.create_task_group() as group,
    ):
        scrape = scraper({"embed": batcher})
        group.start_soon(batcher, 0)
        await until(lambda: batcher.stats().in_flight)
        for item in range(5):
            group.start_soon(batcher, item)
        await until(lambda: scrape()["batch_queued_calls", "embed"] == 5)
        go.set()
    values, stats = scrape(), batcher.stats()
    assert (stats.queued, stats.in_flight, dict(stats.batch_sizes)) == (0, 0, {1: 1, 2: 1, 3: 1})
    buckets = [
        values["batch_size_bucket", bound, "embed"] for bound in ("1.0", "2.0", "4.0", "+Inf")
    ]
    assert (buckets, values["batch_size_sum", "embed"]) == ([1, 2, 3, 3], 6)
    assert values["batch_wait_seconds_count", "embed"] == 6
    assert values["batch_wait_seconds_sum", "embed"] == stats.wait.total
    assert 0 <= stats.wait.min < stats.wait.mean < stats.wait.max


@pytest.mark.anyio
async def test_a_captured_function_reports_its_depth_its_sizes_and_its_waits(device):
    row = np.ones((1, 4), "f4")
    async with Runtime(device, max_streams=1) as gpu:
        double = await gpu.capture(lambda x: x * 2, row, max_batch=4)
        scrape = scraper({"gpu": gpu, "double": double})
        async with Latch(gpu) as latch:
            latch.hold()
            await latch.entered()
            calls = [double(row) for _ in range(6)]
            await until(lambda: scrape()["batch_queued_calls", "double"] == 6)
        for call in calls:
            await call
        values = scrape()
    buckets = [values["batch_size_bucket", bound, "double"] for bound in ("1.0", "2.0", "4.0")]
    assert (buckets, values["batch_size_sum", "double"]) == ([0, 1, 2], 6)
    assert values["batch_queued_calls", "double"] == 0
    assert values["capture_graphs", "double"] >= 3
    for name in ("eager_batches", "changes", "repeats"):
        assert values[f"capture_{name}_total", "double"] == 0
    assert values["batch_wait_seconds_count", "double"] == 6
    assert values["batch_wait_seconds_sum", "double"] > 0
    assert not [key for key in values if any(label.endswith("()") for label in key)]


@pytest.mark.asyncio
@pytest.mark.slow
async def test_a_pool_reports_each_worker():
    async with Pool("cpu", spares=0) as pool:
        values = scraper({"main": pool})()
    expected = {"ready": 1, "calls": 0, "spares": 0, "restarts_total": 0}
    assert values == {(f"worker_{name}", "0", "main"): value for name, value in expected.items()}


@pytest.mark.asyncio
async def test_collectors_of_different_kinds_share_a_registry_and_others_are_refused():
    async with Runtime("cpu") as first, Runtime("cpu") as second:
        registry = CollectorRegistry()
        registry.register(Collector({"first": first}))
        registry.register(Collector({"embed": Batcher(print, max_size=1, max_wait=0)}))
        with pytest.raises(ValueError, match="Duplicated"):
            registry.register(Collector({"second": second}))
        names = [family.name for family in registry.collect()]
    assert len(names) == len(set(names))
    assert {"aiogpu_healthy", "aiogpu_batch_size"} <= set(names)


@pytest.mark.asyncio
async def test_internal_operations_are_not_shown_as_kernels(device):
    release = Module("__global__ void release(int* x) {}")["release"]
    async with Runtime(device, trace=100) as gpu:
        x = await gpu.upload(np.zeros(4, "i4"))
        async with gpu.stream() as stream:
            await stream.run(abs, x)
            await stream.launch(release, (x,), size=1)
            await stream.drain()
        await gpu.run(len, await gpu.run(abs, x))
        await gpu.drain()
        scraped = {key[-1] for key in scraper({"": gpu})() if key[0] == "launches_total"}
        traced = {event["name"] for event in gpu.trace()["traceEvents"] if event["ph"] == "X"}
        assert scraped == traced == {"upload", "run(abs)", "run(len)", "release"}
        assert gpu.stats().kernels["release"].launches == 1


def test_bad_arguments():
    for bad in [None, [Runtime()], {0: Runtime()}]:
        with pytest.raises(ArgumentError, match="Pass a Runtime"):
            Collector(bad)
    with pytest.raises(RuntimeClosed, match="not open yet"):
        Collector({"early": Runtime()})


@pytest.mark.slow
def test_only_metrics_needs_prometheus_client():
    program = (
        "import sys; sys.modules['prometheus_client'] = None; import aiogpu.asgi, aiogpu.metrics"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stderr.endswith("Run `pip install prometheus-client`.\n")
