"""`stats`, `pending`, a future's timing, the trace and profiler ranges."""

import dataclasses
import itertools
import json

import anyio
import pytest
from support.arrays import ints
from support.holding import keep_queued
from support.kernels import MODULE, ONE_THREAD, affine, count, count_slowly
from support.polling import until

import aiogpu
from aiogpu import AiogpuError, ArgumentError
from aiogpu.testing import Latch

pytestmark = pytest.mark.anyio

MILLISECOND = 1_000_000


def spans(trace):
    return [each for each in trace["traceEvents"] if each["ph"] == "X"]


async def test_launches_failures_and_cancellations_are_counted_by_kernel(gpu, latch):
    await gpu.load(MODULE)
    x = await gpu.zeros(2, "i4")
    for _ in range(3):
        await gpu.launch(count, (x,), **ONE_THREAD)
    await keep_queued(latch, x)
    cancelled = gpu.launch(count, (x,), **ONE_THREAD)
    dependent = gpu.launch(count, (x,), **ONE_THREAD, after=cancelled)
    cancelled.cancel()
    with pytest.raises(aiogpu.DependencyError):
        await dependent
    with pytest.raises(ArgumentError):
        gpu.launch(count, (), **ONE_THREAD)
    await cancelled.settled()
    row = gpu.stats().kernels["count"]
    assert (row.launches, row.failures, row.cancellations) == (3, 1, 1)
    assert (row.time.count, row.queue_time.count, row.device_time.count) == (3, 3, 0)
    assert 0 < row.time.min <= row.time.mean <= row.time.max < row.time.total
    assert row.queue_time.total < row.time.total


@pytest.mark.parametrize("ordered", [True, False])
async def test_launches_in_batches_and_graphs_are_counted(gpu, ordered):
    x = await gpu.zeros(1, "i4")
    launches = [count.bind((x,), **ONE_THREAD)] * 5
    await gpu.launch_batch(launches, ordered=ordered)
    await (await gpu.record(launches)).replay()
    counts = {name: row.launches for name, row in gpu.stats().kernels.items()}
    assert counts == {"zeros": 1, "count": 10, "launch_batch": 1, "replay": 1}


async def test_bytes_are_counted_by_direction(gpu):
    x = await gpu.upload(ints(300_000))
    await gpu.copy(x[:100])
    await gpu.download(x[:10])
    await gpu.launch(affine, (ints(2), 1, 1, 2), size=2)
    stats = gpu.stats()
    assert (stats.bytes_uploaded, stats.bytes_copied) == (1_200_008, 400)
    assert stats.bytes_downloaded == 48


async def test_the_pool_its_streams_and_abandoned_work_are_counted(gpu, latch):
    assert (gpu.stats().pool_size, gpu.stats().pool_capacity) == (1, 32)
    holds = [latch.hold() for _ in range(3)]
    await latch.entered()
    waiting = gpu.fill(await gpu.empty(1), 0, after=holds)
    holds[0].cancel()
    stats = gpu.stats()
    assert (stats.queued, stats.running, stats.abandoned, stats.pool_size) == (1, 3, 1, 3)
    assert [(each.busy, each.operations) for each in stats.streams] == [(True, 1)] * 3
    latch.release()
    await gpu.drain()
    stats = gpu.stats()
    assert (waiting.state, stats.queued, stats.running, stats.abandoned) == ("finished", 0, 0, 0)
    assert all(each.busy_time > 0 and not each.busy for each in stats.streams)


async def test_a_snapshot_is_immutable_and_a_reset_starts_from_zero(gpu):
    await gpu.upload(ints(4))
    before = await anyio.to_thread.run_sync(lambda: gpu.stats(reset=True))
    after = gpu.stats()
    assert (dict(after.kernels), after.bytes_uploaded, after.streams[0].operations) == ({}, 0, 0)
    await gpu.upload(ints(4))
    assert (before.kernels["upload"].launches, before.bytes_uploaded) == (1, 16)
    with pytest.raises(dataclasses.FrozenInstanceError):
        before.queued = 1
    with pytest.raises(TypeError):
        before.kernels["upload"] = None


async def test_pending_lists_unfinished_work_which_is_reaped_unawaited(gpu, latch):
    await gpu.load(MODULE)
    x = await gpu.zeros(2, "i4")
    await keep_queued(latch, x)
    gpu.launch(count, (x,), **ONE_THREAD)
    first, second, third = rows = gpu.pending()
    assert [(each.kernel, each.state, each.stream) for each in rows] == [
        ("latch", "running", first.stream),
        ("latch", "running", 1 - first.stream),
        ("count", "queued", None),
    ]
    assert first.id < second.id < third.id
    assert first.age >= second.age > third.age > 0
    latch.release()
    await until(lambda: "count" in gpu.stats().kernels)
    assert gpu.pending() == ()


async def test_queue_time_is_told_from_device_time(device):
    async with aiogpu.Runtime(device, timing=True, max_streams=1) as gpu:
        await gpu.load(MODULE)
        arrays = [await gpu.zeros(1, "i4") for _ in range(2)]
        async with gpu.stream():
            futures = [gpu.launch(count_slowly, (x, 3 * MILLISECOND), **ONE_THREAD) for x in arrays]
            early = futures[0].timing
            assert (early.running, early.device) == (0, None)
        await gpu.drain()
        first, second = (each.timing for each in futures)
        assert first == futures[0].timing
        assert first.queued > early.queued
        assert min(second.queued, first.running, first.device, second.device) > 0.0025
        assert second.total == second.queued + second.running
        row = gpu.stats().kernels["count_slowly"]
        assert row.device_time.total == pytest.approx(first.device + second.device)
        assert row.queue_time.total == pytest.approx(first.queued + second.queued)


async def test_device_time_is_opt_in(gpu):
    future = gpu.zeros(1)
    await future
    assert future.timing.device is None
    assert future.timing.running > 0


async def test_the_trace_is_bounded_and_has_a_row_for_each_stream(device):
    async with aiogpu.Runtime(device, trace=8, timing=True) as gpu, Latch(gpu) as latch:
        x = await gpu.empty(4)
        for _ in range(20):
            gpu.fill(x, 0)
        await gpu.drain()
        for _ in range(3):
            latch.hold()
        await latch.entered()
        latch.release()
        await gpu.drain()
        trace = json.loads(json.dumps(gpu.trace(), allow_nan=False))
    found = spans(trace)
    assert [each["name"] for each in found] == ["fill"] * 5 + ["latch"] * 3
    assert len({each["tid"] for each in found[5:]}) == 3
    rows = {e["tid"]: e["args"]["name"] for e in trace["traceEvents"] if e["name"] == "thread_name"}
    assert rows == {each["tid"]: f"stream {each['tid'] - 1}" for each in found}
    for tid in rows:
        row = [each for each in found if each["tid"] == tid]
        assert all(a["ts"] + a["dur"] <= b["ts"] + 0.01 for a, b in itertools.pairwise(row))
    assert all(each["dur"] >= 0 and each["args"]["device_us"] >= 0 for each in found)


async def test_the_trace_outlives_a_reset_of_the_counters(device):
    async with aiogpu.Runtime(device, trace=8) as gpu:
        await gpu.zeros(1)
        gpu.stats(reset=True)
        assert [each["name"] for each in spans(gpu.trace())] == ["zeros"]


async def test_the_trace_shows_an_unordered_batch(device):
    async with aiogpu.Runtime(device, trace=8) as gpu:
        await gpu.load(MODULE)
        x = await gpu.empty(1, "i4")
        await gpu.launch_batch([count.bind((x,), **ONE_THREAD)] * 2, ordered=False)
        assert {each["name"] for each in spans(gpu.trace())} & {"count", "launch_batch"}


async def test_there_is_no_trace_unless_asked_for(gpu):
    with pytest.raises(AiogpuError, match="trace=10_000"):
        gpu.trace()


@pytest.mark.parametrize("nvtx", [True, False])
async def test_a_profiler_range_spans_each_operation_if_asked_for(device, monkeypatch, nvtx):
    async with aiogpu.Runtime(device, nvtx=nvtx) as gpu:
        await gpu.load(MODULE)
        start_range, events = gpu._engine.device.start_range, []

        def record(name):
            events.append(f"start {name}")
            end = start_range(name)
            return lambda: (end(), events.append(f"end {name}"))

        monkeypatch.setattr(gpu._engine.device, "start_range", record)
        await gpu.launch(count, (await gpu.zeros(1, "i4"),), **ONE_THREAD)
    assert events == ["start zeros", "end zeros", "start count", "end count"] * nvtx
