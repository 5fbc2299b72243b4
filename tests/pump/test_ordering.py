"""Results are those of submission order, and work that does not conflict runs side by side."""

import asyncio

import anyio
import numpy as np
import pytest
from support.arrays import listed, uploaded
from support.holding import hold, opened, slow_compiler, stays_queued
from support.kernels import ONE_THREAD, append, cold_module, copy_one, mix, nothing, put
from support.order_log import new_log, note, read_log
from support.polling import DEADLINE, until

import aiogpu
from aiogpu import Arg
from aiogpu.testing import Latch

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("earlier", "later", "ordered"),
    [
        ("reads", "read", False),
        ("reads", "write", True),
        ("reads", "atomic", True),
        ("writes", "read", True),
        ("writes", "write", True),
        ("writes", "atomic", True),
        ("writes", "none", False),
    ],
)
async def test_access_modes(device, earlier, later, ordered):
    async with opened(device) as (gpu, latch):
        x = await uploaded(gpu, 0)
        await hold(latch, **{earlier: [x]})
        future = gpu.launch(put, (Arg(x, access=later), 1), **ONE_THREAD)
        if ordered:
            assert await stays_queued(gpu, future)
            latch.release()
        await future


async def test_const_is_a_read_and_anything_else_a_write(device):
    async with opened(device) as (gpu, latch):
        x, y = await uploaded(gpu, 1), await uploaded(gpu, 2)
        await hold(latch, reads=[x])
        await gpu.launch(copy_one, (x, y), **ONE_THREAD)
        writer = gpu.launch(put, (x, 3), **ONE_THREAD)
        reader = gpu.download(x)
        assert await stays_queued(gpu, writer, reader)
        latch.release()
        assert (await reader).tolist() == [3]
        assert await listed(gpu, y) == [1]


async def test_atomic_updates_pass_each_other_but_not_a_reader(device):
    async with opened(device) as (gpu, latch):
        log = await new_log(gpu, 3)
        held = await hold(latch)
        atomic = Arg(log, access="atomic")
        first = gpu.launch(append, (atomic, 1), **ONE_THREAD, after=[held])
        await gpu.launch(append, (atomic, 2), **ONE_THREAD)
        reader, last = gpu.download(log), gpu.launch(append, (atomic, 3), **ONE_THREAD)
        assert await stays_queued(gpu, first, reader, last)
        latch.release()
        assert (await reader).tolist() == [2, 2, 1, 0]
        assert await read_log(gpu, log) == [2, 1, 3]


async def test_views_conflict_exactly_where_they_overlap(device):
    async with opened(device) as (gpu, latch):
        x = await uploaded(gpu, *[0] * 12)
        await hold(latch, writes=[x[4:8]])
        await gpu.launch(put, (x[:4], 1), **ONE_THREAD)
        await gpu.launch(put, (x[8:], 2), **ONE_THREAD)
        touching = [gpu.launch(put, (view, 3), **ONE_THREAD) for view in (x[3:5], x[7:9], x[5:6])]
        assert await stays_queued(gpu, *touching)
        latch.release()
        assert await listed(gpu, x) == [1, 0, 0, 3, 0, 3, 0, 3, 2, 0, 0, 0]


async def test_a_chain_is_handed_to_the_device_without_the_loop(device):
    async with opened(device) as (gpu, latch):
        log = await new_log(gpu, 100)
        latch.hold(writes=[log])
        chain = [gpu.launch(append, (log, i), **ONE_THREAD) for i in range(100)]
        await until(lambda: chain[30].state == "running")
        assert {each.state for each in chain[31:]} == {"queued"}  # a stream is 32 deep at most
        latch.release()
        while chain[-1].state != "finished":  # blocks the loop; the test's timeout bounds it
            pass
        assert await read_log(gpu, log) == list(range(100))


async def test_host_arrays_are_ordered_too(device):
    async with opened(device) as (gpu, _):
        host, expected = np.zeros(2, np.uint32), 0
        for salt in range(20):
            last = gpu.launch(mix, (host[1:], host[:1], 1, salt), **ONE_THREAD)
            expected = (expected * 31 + salt) % 2**32
        await last
        assert host.tolist() == [expected, 0]


async def test_after_orders_work_that_shares_nothing(device):
    async with opened(device) as (gpu, latch):
        log = await new_log(gpu, 3)
        first = note(gpu, log, 1, after=await hold(latch))
        second = note(gpu, log, 2, after=(each for each in [first]))
        assert await stays_queued(gpu, first, second)
        latch.release()
        await second
        await note(gpu, log, 3, after=[first, second, second])
        assert await read_log(gpu, log) == [1, 2, 3]


async def test_after_refuses_what_it_cannot_wait_for(device):
    async with opened(device) as (gpu, latch), opened(device) as (other, _):
        for bad in (3, "text", [None], [await hold(latch)]):
            with pytest.raises(aiogpu.ArgumentError, match="after="):
                other.launch(nothing, **ONE_THREAD, after=bad)
        assert other.pending() == ()
        await (done := gpu.launch(nothing, **ONE_THREAD))
        await other.launch(nothing, **ONE_THREAD, after=[done])


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_after_refuses_a_task_even_once_it_is_done(device):
    async with opened(device) as (gpu, _):
        task = asyncio.create_task(asyncio.sleep(0))
        for _ in range(2):
            with pytest.raises(aiogpu.ArgumentError, match="after= has type Task"):
                gpu.launch(nothing, **ONE_THREAD, after=task)
            await task


async def test_a_hundred_cold_callers_cause_one_compile(device):
    async with opened(device) as (gpu, _):
        module, x = cold_module(), await uploaded(gpu, *[0] * 100)
        with slow_compiler(gpu) as (compiles, go):
            futures = [
                gpu.launch(module["put"], (x[i : i + 1], 1), **ONE_THREAD) for i in range(100)
            ]
            another_kernel = gpu.launch(module["nothing"], **ONE_THREAD)
            await until(lambda: compiles)
            assert await stays_queued(gpu, *futures)
            futures[0].cancel()
            go.set()
            for future in (*futures[1:], another_kernel):
                await future
        assert (len(compiles), futures[0].state) == (1, "dropped")
        assert await listed(gpu, x) == [0] + [1] * 99


async def test_cold_launches_keep_their_turn(device):
    async with opened(device) as (gpu, _):
        kernels = [cold_module()["append"], append, cold_module()["append"]]
        log = await new_log(gpu, 450)
        with slow_compiler(gpu):
            futures = [gpu.launch(kernels[i % 3], (log, i), **ONE_THREAD) for i in range(450)]
            assert await stays_queued(gpu, *futures)
        assert await read_log(gpu, log) == list(range(450))


async def test_the_pool_grows_only_on_demand_and_up_to_its_limit(device):
    async with opened(device, max_streams=3) as (gpu, latch):
        for _ in range(20):
            await gpu.launch(nothing, **ONE_THREAD)
        assert gpu.stats().pool_size == 1
        holds = [latch.hold() for _ in range(5)]
        await latch.entered(3)
        assert [each.state for each in holds] == ["running"] * 3 + ["queued"] * 2
        latch.release()
        await gpu.drain()
        assert gpu.stats().pool_size == 3


async def test_waiting_work_takes_the_first_free_stream(device):
    async with opened(device, max_streams=2) as (gpu, latch), Latch(gpu) as brief:
        long = await hold(latch)
        await hold(brief)
        waiting = [gpu.launch(nothing, **ONE_THREAD) for _ in range(10)]
        brief.release()
        for future in waiting:
            await future
        assert long.state == "running"


async def check_side_by_side(gpu, count):
    async with Latch(gpu) as latch:
        holds = [latch.hold() for _ in range(count)]
        with anyio.move_on_after(2 if gpu.device != "cpu" else DEADLINE):
            await latch.entered()
        # Too few handed over means that the pump is stuck, and too few begun that the device is.
        handed_over = sum(each.state == "running" for each in holds)
        begun = int(latch._flags["entered"].sum())
        assert (handed_over, begun) == (count, count)
        assert len({each.stream for each in gpu.pending()}) == count


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_default_pool_fills_up_beside_running_kernels(device):
    async with opened(device) as (gpu, _):
        await check_side_by_side(gpu, 32)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.slow
async def test_128_streams_run_side_by_side(device):
    async with opened(device, max_streams=128) as (gpu, _):
        await check_side_by_side(gpu, 128)
