"""OpenTelemetry spans, with the real SDK."""

import subprocess
import sys

import anyio
import numpy as np
import pytest
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode
from support.kernels import MODULE, ONE_THREAD, count_slowly, nothing

import aiogpu
from aiogpu.testing import Latch

pytestmark = pytest.mark.anyio


def recording(**settings):
    provider, exporter = TracerProvider(shutdown_on_exit=False, **settings), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider, exporter


async def test_each_operation_is_a_span_under_its_own_request(device):
    async def request(name):
        with provider.get_tracer("app").start_as_current_span(name):
            total = await gpu.upload(np.zeros(1, "i4"))
            await gpu.launch(count_slowly, (total, 5_000_000), **ONE_THREAD)
            async with gpu.stream() as stream:
                await stream.run(len, total)

    provider, exporter = recording()
    async with aiogpu.Runtime(device, spans=provider) as gpu:
        await gpu.load(MODULE)
        async with anyio.create_task_group() as group:
            for name in "ab":
                group.start_soon(request, name)

    spans = exporter.get_finished_spans()
    requests = [each for each in spans if each.parent is None]
    assert sorted(each.name for each in requests) == ["a", "b"]
    for parent in requests:
        children = [each for each in spans if each.parent == parent.context]
        assert [each.name for each in children] == ["upload", "count_slowly", "run(len)"]
        kernel, details = children[1], children[1].attributes
        assert parent.start_time < kernel.start_time < kernel.end_time < parent.end_time
        assert (details["aiogpu.device"], details["aiogpu.state"]) == (gpu.device, "finished")
        seconds = (kernel.end_time - kernel.start_time) / 1e9
        assert min(details["aiogpu.device_time"], seconds - details["aiogpu.queue_time"]) > 0.004
        assert details["aiogpu.queue_time"] > 0


async def test_a_span_lasts_until_the_device_is_done_and_tells_how_the_work_ended(device):
    provider, exporter = recording()
    async with aiogpu.Runtime(device, max_streams=1, spans=provider) as gpu:
        await gpu.load(MODULE)
        with pytest.raises(ZeroDivisionError):
            await gpu.run(lambda: 1 / 0)
        async with Latch(gpu) as latch:
            running = latch.hold()
            await latch.entered()
            queued = gpu.launch(nothing, **ONE_THREAD)
            queued.cancel(), running.cancel()
            await queued.settled()
            assert "latch" not in [each.name for each in exporter.get_finished_spans()]
    ends = [
        (
            each.status.status_code,
            each.attributes["aiogpu.state"],
            each.attributes["aiogpu.cancelled"],
        )
        for each in exporter.get_finished_spans()
    ]
    assert ends == [
        (StatusCode.ERROR, "failed", False),
        (StatusCode.UNSET, "dropped", True),
        (StatusCode.UNSET, "finished", True),
    ]


async def test_the_providers_sampler_decides():
    provider, exporter = recording(sampler=sampling.ALWAYS_OFF)
    async with aiogpu.Runtime("cpu", spans=provider) as gpu:
        await gpu.zeros(1)
    assert not exporter.get_finished_spans()


async def test_anything_but_a_provider_is_refused():
    with pytest.raises(aiogpu.ArgumentError, match="spans is 'yes'"):
        await aiogpu.Runtime("cpu", spans="yes").__aenter__()


WITHOUT = """
import asyncio, sys
sys.modules["opentelemetry"] = None
import aiogpu

async def main():
    for spans in (False, True):
        async with aiogpu.Runtime("cpu", spans=spans) as gpu:
            print(len(await gpu.zeros(3)))

asyncio.run(main())
"""


@pytest.mark.slow
def test_only_spans_need_opentelemetry():
    done = subprocess.run([sys.executable, "-c", WITHOUT], capture_output=True, text=True)
    assert done.stdout == "3\n"
    assert done.stderr.endswith("Run `pip install opentelemetry-api`.\n")
