import subprocess
import sys

import anyio
import numpy as np
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from aiogpu import ArgumentError, Module, Runtime, RuntimeClosed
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


def test_bad_arguments():
    for bad in [None, [Runtime()], {0: Runtime()}]:
        with pytest.raises(ArgumentError, match="Pass a Runtime"):
            Collector(bad)
    with pytest.raises(RuntimeClosed, match="not open yet"):
        Collector({"early": Runtime()})


def test_only_metrics_needs_prometheus_client():
    program = (
        "import sys; sys.modules['prometheus_client'] = None; import aiogpu.asgi, aiogpu.metrics"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stderr.endswith("Run `pip install prometheus-client`.\n")
