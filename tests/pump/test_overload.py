"""The queue is bounded, and priorities order it without starving anyone."""

import asyncio
import ctypes

import anyio
import pytest
from support.arrays import uploaded
from support.holding import hold, opened
from support.kernels import ONE_THREAD, append, nothing, put
from support.order_log import new_log, note, read_log
from support.process_scenarios import run_scenario

import aiogpu
from aiogpu.testing import Latch

pytestmark = pytest.mark.anyio


async def test_past_max_pending_every_operation_is_refused_at_once(device):
    async with opened(device, max_streams=1, max_pending=3) as (gpu, latch):
        x = await uploaded(gpu, 0)
        futures = [
            await hold(latch),
            gpu.launch(nothing, **ONE_THREAD),
            gpu.launch(nothing, **ONE_THREAD),
        ]
        for submit in (
            lambda: gpu.launch(put, (x, 1), **ONE_THREAD),
            lambda: gpu.launch_batch([nothing.bind((), **ONE_THREAD)]),
            lambda: gpu.download(x),
            lambda: gpu.zeros(1),
            lambda: gpu.run(print),
        ):
            with pytest.raises(aiogpu.Overloaded, match=r"max_pending.*wait_for_room"):
                submit()
        assert len(gpu.pending()) == 3
        for future in reversed(futures):  # the running one gives its place back too
            future.cancel()
            gpu.launch(nothing, **ONE_THREAD)
            with pytest.raises(aiogpu.Overloaded):
                gpu.launch(nothing, **ONE_THREAD)


async def test_producers_that_wait_for_room_are_served_in_turn(device):
    async def produce(value):
        await gpu.wait_for_room()
        note(gpu, log, value)

    async with opened(device, max_streams=1, max_pending=1) as (gpu, latch):
        log = await new_log(gpu, 50)
        await hold(latch)
        async with anyio.create_task_group() as group:
            for value in range(50):
                group.start_soon(produce, value)
                await checkpoints()
            latch.release()
        await gpu.drain()
        assert await read_log(gpu, log) == list(range(50))


async def checkpoints():
    for _ in range(3):
        await anyio.lowlevel.checkpoint()


async def test_a_busy_producer_does_not_starve_one_that_waits(device):
    async def wait():
        await gpu.wait_for_room()
        served.append(gpu.launch(nothing, **ONE_THREAD))

    async with opened(device, max_streams=1, max_pending=2) as (gpu, latch):
        await hold(latch)
        served, mine = [], gpu.launch(nothing, **ONE_THREAD)
        async with anyio.create_task_group() as group:
            group.start_soon(wait)
            await anyio.wait_all_tasks_blocked()
            mine.cancel()
            with anyio.move_on_after(0.05) as scope:
                await gpu.wait_for_room()
                gpu.launch(nothing, **ONE_THREAD)
            latch.release()
        assert scope.cancelled_caught


async def test_room_that_is_not_used_passes_to_the_next(device):
    async def wait(scope):
        with scope:
            await gpu.wait_for_room()
            woken.append(scope)

    async with opened(device, max_pending=1) as (gpu, latch):
        running, woken, scopes = await hold(latch), [], [anyio.CancelScope() for _ in range(3)]
        with anyio.fail_after(10):
            async with anyio.create_task_group() as group:
                for scope in scopes:
                    group.start_soon(wait, scope)
                    await checkpoints()
                running.cancel()
                scopes[0].cancel()
        assert woken[-2:] == scopes[1:]


async def test_closing_wakes_those_who_wait_for_room(device):
    async with opened(device, max_pending=1) as (gpu, latch):
        await hold(latch)
        async with anyio.create_task_group() as group:
            group.start_soon(gpu.aclose)
            with pytest.raises(aiogpu.RuntimeClosed):
                await gpu.wait_for_room()
            latch.release()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.slow
async def test_a_gather_of_100_000_fits_by_default(device):
    async with opened(device) as (gpu, _):
        x = await gpu.zeros(1, "int32")
        futures = [gpu.launch(put, (x, i), **ONE_THREAD) for i in range(50_000)]
        futures += [gpu.launch(nothing, **ONE_THREAD) for _ in range(50_000)]
        assert await asyncio.gather(*futures) == [None] * 100_000
        assert (await gpu.download(x)).tolist() == [49_999]


def unmerged_blocks():
    """The small blocks that glibc has taken back, and will all merge at once some time."""

    class MallocInfo(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_int * 10),)

    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = MallocInfo
    return mallinfo().counts[2]  # smblks


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.slow
async def test_a_wide_write_leaves_no_long_merge_to_the_allocator(device):
    count = 30_000
    async with opened(device) as (gpu, latch):
        x = await gpu.zeros(count, "int32")
        latch.hold(writes=[x])
        futures = [gpu.fill(x[i : i + 1], 1) for i in range(count)]
        apart = await gpu.zeros(1)  # which is ordered after all the others have been
        before = unmerged_blocks()
        futures.append(gpu.fill(x, 2))
        ordered, most = gpu.fill(apart, 1), before
        while not ordered.done():
            most = max(most, unmerged_blocks())
            await asyncio.sleep(0)
        for each in reversed(futures):
            each.cancel()
    assert most - before < count / 4


@pytest.mark.parametrize("megabytes", ["8", "40"])
@pytest.mark.slow
def test_running_out_of_host_memory_is_an_error_and_the_runtime_goes_on(megabytes):
    run_scenario("out_of_host_memory", "cpu", megabytes)


async def test_priority_orders_the_queue(device):
    async with opened(device, max_streams=1) as (gpu, latch), Latch(gpu) as express:
        log = await new_log(gpu, 6)
        await hold(latch)
        express.hold(priority="high")
        await express.entered()
        priorities = ["low", "normal", "high"] * 2
        futures = [note(gpu, log, i, priority=each) for i, each in enumerate(priorities)]
        latch.release()
        for future in futures:
            await future
        assert await read_log(gpu, log) == [2, 5, 1, 4, 0, 3]


async def test_high_priority_has_four_streams_of_its_own(device):
    async with opened(device, max_streams=4) as (gpu, latch):
        normal = [latch.hold() for _ in range(5)]
        await latch.entered(4)
        await gpu.launch(nothing, **ONE_THREAD, priority="high")
        high = [latch.hold(priority="high") for _ in range(5)]
        await latch.entered(8)
        for futures in (normal, high):
            assert [each.state for each in futures] == ["running"] * 4 + ["queued"]


async def test_low_priority_is_not_starved(device):
    async with opened(device, max_streams=1) as (gpu, latch):
        log = await new_log(gpu, 101)
        await hold(latch)
        note(gpu, log, -1, priority="low")
        for value in range(100):
            note(gpu, log, value)
        latch.release()
        await gpu.drain()
        assert 0 < (await read_log(gpu, log)).index(-1) <= 16


async def test_a_long_chain_does_not_keep_the_only_stream(device):
    async with opened(device, max_streams=1) as (gpu, latch):
        log, x = await new_log(gpu, 201), await uploaded(gpu, 0)
        await hold(latch)
        chained = aiogpu.Arg(log, access="none", writes=[x])
        for value in range(200):
            gpu.launch(append, (chained, value), **ONE_THREAD)
            if value == 5:
                note(gpu, log, -1)
        latch.release()
        await gpu.drain()
        assert (await read_log(gpu, log)).index(-1) <= 6


async def test_priority_never_overrides_order(device):
    async with opened(device) as (gpu, latch):
        log = await new_log(gpu, 3)
        await hold(latch, writes=[log])
        for value, priority in enumerate(["low", "normal", "high"]):
            gpu.launch(append, (log, value), **ONE_THREAD, priority=priority)
        with pytest.raises(aiogpu.ArgumentError, match="priority is 'urgent'"):
            gpu.launch(nothing, **ONE_THREAD, priority="urgent")
        latch.release()
        assert await read_log(gpu, log) == [0, 1, 2]


@pytest.mark.gpu
async def test_priorities_are_those_of_real_streams():
    import cupy

    async def priority_of(name):
        async with gpu.stream(priority=name) as stream:
            return cupy.cuda.Stream.from_external(stream).priority

    async with opened("cuda") as (gpu, _):
        assert await priority_of("high") < await priority_of("normal") < await priority_of("low")
