"""A LaunchFuture works wherever the loop's own awaitables do."""

import asyncio
import gc
import sys
import weakref

import anyio
import numpy as np
import pytest
from support.arrays import listed, uploaded
from support.holding import hold, opened
from support.kernels import ONE_THREAD, nothing, put
from support.polling import until

import aiogpu
from aiogpu.testing import Latch


@pytest.mark.asyncio
async def test_gather_wait_and_as_completed_need_no_tasks(device):
    async with opened(device) as (gpu, latch):
        x = await uploaded(gpu, 0, 0, 0)
        tasks = asyncio.all_tasks()
        slow = await hold(latch)
        quick = [gpu.launch(put, (x[i : i + 1], i + 1), **ONE_THREAD) for i in range(3)]
        assert isinstance(slow, asyncio.Future)
        assert isinstance(slow, aiogpu.LaunchFuture)
        assert asyncio.ensure_future(slow) is slow
        gathered = asyncio.gather(*quick)
        assert asyncio.all_tasks() == tasks
        assert await gathered == [None] * 3

        last = gpu.download(x)
        done, pending = await asyncio.wait([slow, last], return_when=asyncio.FIRST_COMPLETED)
        assert (done, pending) == ({last}, {slow})

        first, second = asyncio.as_completed([slow, gpu.download(x)])
        assert (await first).tolist() == [1, 2, 3]
        latch.release()
        assert await second is None


async def with_wait_for(future):
    await asyncio.wait_for(future, 0.005)


async def with_timeout(future):
    async with asyncio.timeout(0.005):
        await future


@pytest.mark.asyncio
@pytest.mark.parametrize("limited", [with_wait_for, with_timeout])
async def test_a_timeout_returns_while_the_work_still_runs(device, limited):
    async with opened(device) as (_, latch):
        future = await hold(latch)
        with pytest.raises(TimeoutError):
            await limited(future)
        assert (future.cancelled(), future.state) == (True, "running")
        latch.release()
        await future.settled()
        assert future.state == "finished"


@pytest.mark.asyncio
async def test_shield_and_wait_leave_the_work_alone(device):
    async with opened(device, max_streams=1) as (gpu, latch):
        x = await uploaded(gpu, 0)
        await hold(latch)
        future = gpu.launch(put, (x, 5), **ONE_THREAD)
        with pytest.raises(TimeoutError):
            await with_wait_for(asyncio.shield(future))
        with pytest.raises(TimeoutError):
            await with_wait_for(future.settled())
        assert await asyncio.wait([future], timeout=0) == (set(), {future})
        assert (future.done(), future.state) == (False, "queued")
        latch.release()
        await future
        assert await listed(gpu, x) == [5]


async def wait_on(future):
    return await future


@pytest.mark.asyncio
async def test_cancelling_a_task_or_a_gather_drops_the_work(device):
    async with opened(device, max_streams=1) as (gpu, latch):
        await hold(latch)
        futures = [gpu.launch(nothing, **ONE_THREAD) for _ in range(3)]
        task, gathered = asyncio.create_task(wait_on(futures[0])), asyncio.gather(*futures[1:])
        await asyncio.sleep(0)
        task.cancel("enough")
        gathered.cancel()
        assert [each.state for each in futures] == ["dropped"] * 3
        with pytest.raises(asyncio.CancelledError, match="enough"):
            await task
        with pytest.raises(asyncio.CancelledError):
            await gathered


@pytest.mark.asyncio
async def test_a_failing_task_group_drops_its_work(device):
    async def fail_beside(futures):
        async with asyncio.TaskGroup() as group:
            for future in futures:
                group.create_task(wait_on(future))
            await asyncio.sleep(0)
            raise KeyError

    async with opened(device, max_streams=1) as (gpu, latch):
        futures = [await hold(latch), gpu.launch(nothing, **ONE_THREAD)]
        with pytest.raises(ExceptionGroup) as caught:
            await fail_beside(futures)
        assert caught.group_contains(KeyError)
        assert [each.state for each in futures] == ["running", "dropped"]


@pytest.mark.anyio
async def test_done_callbacks_run_once_however_it_ends(device):
    async with opened(device, max_streams=1) as (gpu, latch):
        seen = []
        finished, cancelled = await hold(latch), gpu.launch(nothing, **ONE_THREAD)
        for future in (finished, cancelled):
            future.add_done_callback(seen.append)
        assert cancelled.cancel()
        assert not cancelled.cancel()
        latch.release()
        await finished
        assert not finished.cancel()
        finished.add_done_callback(seen.append)
        await until(lambda: len(seen) >= 3)
        await gpu.drain()
        assert seen == [cancelled, finished, finished]


@pytest.mark.anyio
async def test_cancel_scopes(device):
    async with opened(device, max_streams=1) as (gpu, latch):
        running, queued = await hold(latch), gpu.launch(nothing, **ONE_THREAD)
        with anyio.move_on_after(0.005) as scope:
            await running
        assert scope.cancelled_caught
        with pytest.raises(TimeoutError), anyio.fail_after(0):
            await queued
        assert (running.state, queued.state) == ("running", "dropped")

        with anyio.CancelScope() as outer:
            outer.cancel()
            with anyio.CancelScope(shield=True):
                shielded = gpu.launch(nothing, **ONE_THREAD)
                latch.release()
                await shielded
        assert shielded.state == "finished"


@pytest.mark.anyio
async def test_a_cancelled_task_group_spares_other_work(device):
    async with opened(device, max_streams=1) as (gpu, latch):
        await hold(latch)
        mine, other = (
            [gpu.launch(nothing, **ONE_THREAD) for _ in range(5)],
            gpu.launch(nothing, **ONE_THREAD),
        )
        async with anyio.create_task_group() as group:
            for future in mine:
                group.start_soon(wait_on, future)
            await anyio.wait_all_tasks_blocked()
            group.cancel_scope.cancel()
        assert {each.state for each in mine} == {"dropped"}
        latch.release()
        await other


@pytest.mark.anyio
async def test_many_tasks_can_await_one_future(device):
    async def collect(future):
        await future.settled()
        results.append((await future).tolist())

    async with opened(device) as (gpu, _):
        results, future = [], gpu.download(await uploaded(gpu, 4))
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(collect, future)
        assert results == [[4]] * 3


@pytest.mark.anyio
async def test_drain_waits_for_cancelled_work_but_not_for_later_work(device):
    async with opened(device) as (gpu, latch), Latch(gpu) as second:
        running = await hold(latch)
        running.cancel()
        with anyio.move_on_after(0.01) as scope:
            await gpu.drain()
        assert scope.cancelled_caught

        async def drain():
            await gpu.drain()
            assert (running.state, later.done()) == ("finished", False)

        async with anyio.create_task_group() as group:
            group.start_soon(drain)
            await anyio.wait_all_tasks_blocked()
            later = await hold(second)
            latch.release()


@pytest.mark.anyio
@pytest.mark.slow
async def test_launches_leave_no_references_and_no_cycles(device):
    async def traffic():
        host = np.zeros(1, np.int32)
        first = gpu.launch(put, (x, 1), **ONE_THREAD)
        second = gpu.launch(put, (host, 2), **ONE_THREAD, after=[first])
        cancelled = gpu.launch(put, {"out": x, "value": 3}, **ONE_THREAD)
        cancelled.cancel()
        await second
        await cancelled.settled()
        await gpu.download(x)
        return [weakref.ref(each) for each in (host, first, second, cancelled)]

    async with opened(device) as (gpu, _):
        x = await uploaded(gpu, 0)
        await traffic()
        await gpu.launch(nothing, **ONE_THREAD)
        gc.collect()
        gc.disable()
        try:
            counts = sys.getrefcount(x), sys.getrefcount(put)
            references = [each for _ in range(100) for each in await traffic()]
            await gpu.launch(nothing, **ONE_THREAD)
            await anyio.sleep(0)  # the loop holds the future that last woke this task
            assert [each for each in references if each() is not None] == []
            assert (sys.getrefcount(x), sys.getrefcount(put)) == counts
            assert gc.collect() < 100  # the loop may make a little of its own, but none a launch
        finally:
            gc.enable()
