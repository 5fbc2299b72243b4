"""Within a priority, tags take turns. A tag's name stays text wherever it is shown."""

import functools
import json
import time

import anyio
import numpy as np
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from support.holding import hold, opened
from support.kernels import ONE_THREAD, append, cold_module, count_slowly, nothing
from support.order_log import new_log, note, read_log
from support.polling import until

import aiogpu
from aiogpu.metrics import Collector
from aiogpu.testing import Latch

pytestmark = pytest.mark.anyio

WIDE = """
extern "C" __global__ void wide(aiogpu_latch* latch) {
    if (blockIdx.x + threadIdx.x == 0) latch->wait();
}"""


def note_all(gpu, log, tag, values, **options):
    with aiogpu.tag(tag):
        for value in values:
            note(gpu, log, value, **options)


async def ran_in_order(gpu, latch, log):
    gpu.pending()  # the scheduler has now seen all of it
    latch.release()
    await gpu.drain()
    return await read_log(gpu, log)


@pytest.mark.parametrize("first", ["noisy", None])
async def test_tags_take_turns_and_untagged_work_is_one_share(device, first):
    async with opened(device, max_streams=1) as (gpu, latch):
        log = await new_log(gpu, 9)
        await hold(latch)
        note_all(gpu, log, first, range(10, 15))
        note_all(gpu, log, "b", [20, 21, 22])
        note_all(gpu, log, "c", [30])
        order = await ran_in_order(gpu, latch, log)
    assert {*order[:3]} == {10, 20, 30}
    assert {*order[3:5]} == {11, 21}
    assert {*order[5:7]} == {12, 22}
    assert order[7:] == [13, 14]


async def test_blocks_with_one_name_are_one_share(device):
    async with opened(device, max_streams=1) as (gpu, latch):
        log = await new_log(gpu, 21)
        await hold(latch)
        for value in range(20):
            note_all(gpu, log, "noisy", [value])
        note_all(gpu, log, "quiet", [99])
        assert (await ran_in_order(gpu, latch, log)).index(99) <= 1


async def test_a_tag_passes_neither_priority_nor_work_that_it_conflicts_with(device):
    async with opened(device, max_streams=1) as (gpu, latch):
        turns, chain = await new_log(gpu, 6), await new_log(gpu, 60)
        await hold(latch)
        note_all(gpu, turns, "a", [9], priority="low")
        note_all(gpu, turns, "b", range(5))
        assert await ran_in_order(gpu, latch, turns) == [0, 1, 2, 3, 4, 9]
        for value in range(60):
            with aiogpu.tag("aaaaab"[value % 6]):
                gpu.launch(append, (chain, value), **ONE_THREAD)
        assert await read_log(gpu, chain) == list(range(60))


@pytest.mark.parametrize("batched", [True, False], ids=["unordered batch", "chain"])
async def test_a_long_run_of_work_gives_up_the_only_stream(device, batched):
    async with opened(device, max_streams=1) as (gpu, _):
        total = await gpu.zeros(1, "i4")
        step = (aiogpu.Arg(total, access="atomic") if batched else total, 5_000_000)
        await gpu.launch(count_slowly, step, **ONE_THREAD)
        with aiogpu.tag("noisy"):
            if not batched:
                futures = [gpu.launch(count_slowly, step, **ONE_THREAD) for _ in range(2000)]
            else:
                steps = [count_slowly.bind(step, **ONE_THREAD)] * 2000
                futures = [gpu.launch_batch(steps, ordered=False)]
        await until(lambda: futures[0].state != "queued")
        with aiogpu.tag("quiet"):
            await gpu.launch(nothing, **ONE_THREAD)
        assert not futures[-1].done()
        for future in reversed(futures):
            future.cancel()


async def test_kernels_that_fill_the_device_wait_on_the_host_and_take_turns(device):
    async with opened(device) as (gpu, latch):
        wide = cold_module(Latch.SOURCE + WIDE)["wide"]  # so it is not known to be short
        await gpu.load(wide.module)

        def fill(tag):
            with aiogpu.tag(tag):
                grid = gpu.properties.multiprocessors * 2048 // 256
                return gpu.launch(wide, (latch.argument(),), grid=grid, block=256)

        noisy = [fill("noisy") for _ in range(6)]
        quiet = fill("quiet")
        await until(lambda: noisy[0].state == "running")
        with aiogpu.tag("noisy"):
            await gpu.launch(nothing, **ONE_THREAD)  # a small launch passes them
        assert {each.state for each in (*noisy[1:], quiet)} == {"queued"}
        latch.release()
        await gpu.drain()
        assert quiet.timing.queued < noisy[3].timing.queued


async def test_leases_take_turns_by_tag(device):
    order = []

    async def lease(gpu, tag):
        with aiogpu.tag(tag):
            async with gpu.stream():
                order.append(tag)

    async with aiogpu.Runtime(device, max_streams=2) as gpu:
        async with anyio.create_task_group() as tasks, gpu.stream():
            for tag in ["noisy"] * 10 + ["quiet"]:
                tasks.start_soon(lease, gpu, tag)
                await anyio.wait_all_tasks_blocked()
        assert order.index("quiet") <= 1
        assert gpu.stats().tags == {}


@pytest.mark.parametrize("kind", ["run", "captured", "eager"])
async def test_calls_of_functions_take_turns_too(device, kind):
    def add_one(x):
        time.sleep(0.001)  # so that the first batches cannot outrun the arrival of the last call
        return x + 1

    async with opened(device) as (gpu, latch):
        row = np.ones((1, 4), "f4")
        call = functools.partial(gpu.run, len)
        if kind != "run":
            call = await gpu.capture(add_one, row, max_batch=2, eager=kind == "eager")
        x = await gpu.upload(row)
        await call(x)
        held = await hold(latch, writes=[x])
        if kind == "run":
            x = aiogpu.Arg(x, access="read")
        else:  # results on the device would first wait for their memory, in the order of the calls
            x, call = row, functools.partial(call, after=[held])
        with aiogpu.tag("noisy"):
            noisy = [call(x) for _ in range(200)]
        with aiogpu.tag("quiet"):
            quiet = call(x)
        gpu.pending()
        latch.release()
        await gpu.drain()
        started = [each._ticket.progress[2] for each in (quiet, noisy[100])]
        assert started == sorted(started)
        assert [each.launches for each in gpu.stats().tags.values()] == [200, 1]


async def test_every_kind_of_operation_carries_the_tag(device):
    async with opened(device) as (gpu, _):
        graph = await gpu.record([nothing.bind((), **ONE_THREAD)])
        with aiogpu.tag("tenant"):
            x = await gpu.upload(np.zeros(600_000, "i4"))
            await gpu.launch(nothing, **ONE_THREAD)
            await gpu.launch(nothing, **ONE_THREAD, after=[gpu.fill(x, 1)])
            await gpu.launch(cold_module()["nothing"], **ONE_THREAD)
            await gpu.launch_batch([nothing.bind((), **ONE_THREAD)] * 3)
            await graph.replay()
            await gpu.run(len, x)
            with pytest.raises(ZeroDivisionError):
                await gpu.run(lambda: 1 / 0)
        await gpu.launch(nothing, **ONE_THREAD)
        (name, row), *others = gpu.stats().tags.items()
        assert (name, row.launches, row.failures, row.queue_time.count) == ("tenant", 8, 1, 8)
        assert not others


async def test_a_tag_follows_its_task_and_the_innermost_wins(device):
    async def launch_later(gpu, gate):
        await anyio.lowlevel.checkpoint()
        gpu.launch(nothing, **ONE_THREAD, after=gate).cancel()
        gpu.launch(nothing, **ONE_THREAD, after=gate)

    async with opened(device) as (gpu, latch):
        gate = await hold(latch)
        with aiogpu.tag("outer"):
            for inner in ("inner", None, ""):
                with aiogpu.tag(inner):
                    gpu.launch(nothing, **ONE_THREAD, after=gate)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(launch_later, gpu, gate)
        gpu.launch(nothing, **ONE_THREAD, after=gate)
        assert [each.tag for each in gpu.pending()] == [None, "inner", None, None, "outer", None]
        assert gpu.stats().tags["outer"].cancellations == 1


async def test_statistics_keep_a_hundred_tags(device):
    async with opened(device) as (gpu, _):
        for number in [*range(300), 7]:
            with aiogpu.tag(f"user {number}"):
                await gpu.launch(nothing, **ONE_THREAD)
        tags = gpu.stats(reset=True).tags
        assert (len(tags), tags["user 7"].launches, tags["(other)"].launches) == (101, 2, 200)
        assert gpu.stats().tags == {}


@pytest.mark.parametrize(
    ("name", "shown"),
    [('a"} 1\nup{x="\\', None), ("f()", None), ("é\0%s{0}", None), ("\udc80", "\\udc80")],
    ids=["label", "call", "format", "surrogate"],
)
async def test_a_name_stays_text(device, name, shown):
    async with opened(device, trace=8) as (gpu, _):
        with aiogpu.tag(name):
            await gpu.launch(nothing, **ONE_THREAD)
        (registry := CollectorRegistry()).register(Collector(gpu))
        scraped = text_string_to_metric_families(generate_latest(registry).decode())
        [sample] = next(each for each in scraped if each.name == "aiogpu_tag_launches").samples
        traced = json.loads(json.dumps(gpu.trace()))["traceEvents"][-1]["args"]["tag"]
        assert (sample.labels["tag"], sample.value, traced) == (shown or name, 1, shown or name)


def test_a_name_that_is_not_text_is_refused():
    with pytest.raises(aiogpu.ArgumentError, match="tag: name has type bytes"), aiogpu.tag(b"x"):
        pass
