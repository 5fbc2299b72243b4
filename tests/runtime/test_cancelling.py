"""Cancelling returns at once, is safe in every phase, and fails nobody else's work."""

import gc
import weakref

import anyio
import numpy as np
import pytest
from support.arrays import listed, uploaded
from support.holding import hold, new_latch, opened, slow_compiler, stays_queued
from support.kernels import (
    ONE_THREAD,
    cold_module,
    copy_one,
    fill_late,
    nothing,
    put,
    stoppable,
    stoppable_rounds,
)
from support.order_log import new_log, note, read_log
from support.polling import until

import aiogpu

pytestmark = pytest.mark.anyio


async def test_of_a_thousand_queued_only_the_ten_not_cancelled_run(device):
    async with opened(device, max_streams=1) as (gpu, latch):
        log = await new_log(gpu, 1000)
        await hold(latch)
        futures = [note(gpu, log, i) for i in range(1000)]
        for i, future in enumerate(futures):
            if i % 100:
                future.cancel()
        assert [each.state for each in futures] == (["queued"] + ["dropped"] * 99) * 10
        latch.release()
        await gpu.drain()
        assert [each.state for each in futures] == (["finished"] + ["dropped"] * 99) * 10
        assert await read_log(gpu, log) == list(range(0, 1000, 100))


async def test_an_abandoned_writer_keeps_its_memory_until_it_ends(device):
    count = 1 << 14
    async with opened(device) as (gpu, latch):
        out = await gpu.empty(count, np.int32)
        future = gpu.launch(fill_late, (latch.argument(), out, 7, count), **ONE_THREAD)
        await latch.entered()
        with anyio.move_on_after(0):
            await future
        alive = weakref.ref(out)
        del future, out
        gc.collect()
        others = [await gpu.upload(np.zeros(count, np.int32)) for _ in range(4)]
        assert alive() is not None
        in_use = gpu.stats().memory.in_use
        latch.release()
        await until(lambda: gpu.stats().memory.in_use <= in_use - 4 * count)
        assert alive() is None
        for other in others:
            assert not (await gpu.download(other)).any()


async def test_cancelled_work_keeps_its_stream(device):
    async with opened(device, max_streams=1) as (gpu, latch):
        running = await hold(latch)
        running.cancel()
        following = gpu.launch(nothing, **ONE_THREAD)
        await gpu.launch(nothing, **ONE_THREAD, priority="high")
        assert (running.state, following.state) == ("running", "queued")
        latch.release()
        await following
        assert running.state == "finished"


async def test_cancel_while_compiling(device):
    async with opened(device) as (gpu, _):
        module, x = cold_module(), await uploaded(gpu, 1)
        with slow_compiler(gpu) as (compiles, _):
            future = gpu.launch(module["put"], (x, 2), **ONE_THREAD)
            reader = gpu.download(x)
            await until(lambda: compiles)
            with anyio.move_on_after(0):
                await gpu.load(module)
            future.cancel()
            await future.settled()
            assert (future.state, (await reader).tolist()) == ("dropped", [1])
        await gpu.launch(module["put"], (x, 3), **ONE_THREAD)
        assert await listed(gpu, x) == [3]


async def test_cancel_in_the_middle_of_a_chain_keeps_the_rest_in_order(device):
    async with opened(device) as (gpu, latch):
        x, y = await uploaded(gpu, 1), await uploaded(gpu, 0)
        await hold(latch, writes=[x])
        middle = gpu.launch(put, (x, 2), **ONE_THREAD)
        last = gpu.launch(copy_one, (x, y), **ONE_THREAD)
        middle.cancel()
        await middle.settled()
        assert middle.state == "dropped"
        assert await stays_queued(gpu, last)
        latch.release()
        await last
        assert await listed(gpu, y) == [1]


async def test_work_stacked_on_a_stream_is_past_dropping(device):
    async with opened(device) as (gpu, latch):
        x = await uploaded(gpu, 1)
        latch.hold(writes=[x])
        stacked = gpu.launch(put, (x, 2), **ONE_THREAD)
        behind = gpu.launch(nothing, **ONE_THREAD, after=stacked)
        await until(lambda: behind.state == "running")
        stacked.cancel()
        latch.release()
        await behind
        assert (stacked.state, await listed(gpu, x)) == ("finished", [2])


@pytest.mark.parametrize("count", [4, 1 << 19])
async def test_a_host_array_is_not_written_after_a_cancel(device, count):
    async with opened(device) as (gpu, latch):
        host = np.zeros(count, np.int32)
        future = gpu.launch(fill_late, (latch.argument(), host, 7, 4), **ONE_THREAD)
        await latch.entered()
        future.cancel()
        latch.release()
        await future.settled()
        assert not host.any()


async def test_cancel_while_copying(device):
    async with opened(device) as (gpu, _):
        source = await gpu.upload(np.ones(1 << 23, np.int32))
        out = np.zeros(1 << 23, np.int32)
        future = gpu.download(source, out)
        while not out[:: 1 << 12].any() and not future.done():
            await anyio.lowlevel.checkpoint()
        future.cancel()
        out[:] = 2
        await future.settled()
        assert (out == 2).all()

        upload = gpu.upload(out, source)
        await until(lambda: upload.state != "queued")
        upload.cancel()
        after = await gpu.download(source)
        assert after.max() <= 2
        assert after.min() >= {"dropped": 1, "finished": 2}[upload.state]


async def test_cancel_just_after_the_end(device):
    async with opened(device) as (gpu, _):
        x = await uploaded(gpu, 0)
        future = gpu.launch(put, (x, 1), **ONE_THREAD)
        while future.state != "finished":  # without the loop, so that it has not heard yet
            pass
        assert future.cancel()
        await gpu.launch(nothing, **ONE_THREAD, after=future)
        assert (future.cancelled(), future.state, await listed(gpu, x)) == (True, "finished", [1])


async def test_a_cancel_fails_only_what_was_to_come_after_it(device):
    async with opened(device) as (gpu, latch):
        x, y = await uploaded(gpu, 1), await uploaded(gpu, 2)
        await hold(latch, writes=[x, y])
        cancelled = gpu.launch(put, (x, 10), **ONE_THREAD)
        dependent = gpu.launch(put, (y, 20), **ONE_THREAD, after=cancelled)
        further = gpu.launch(nothing, **ONE_THREAD, after=dependent)
        strangers = gpu.download(x), gpu.download(y)
        cancelled.cancel()
        await cancelled.settled()
        late = gpu.launch(nothing, **ONE_THREAD, after=cancelled)
        for future in (dependent, further, late):
            with pytest.raises(aiogpu.DependencyError, match="cancelled"):
                await future
            assert future.state == "failed"
        latch.release()
        assert [(await each).tolist() for each in strangers] == [[1], [2]]


async def test_a_token_stops_its_own_kernel_and_no_other(device):
    async with opened(device) as (gpu, _):
        out = await uploaded(gpu, 0, 0)
        latches = [await new_latch(gpu) for _ in range(2)]
        stopped, spared = (
            gpu.launch(stoppable, (latch.argument(), out[i : i + 1]), **ONE_THREAD)
            for i, latch in enumerate(latches)
        )
        dependent, stranger = (
            gpu.launch(nothing, **ONE_THREAD, after=stopped),
            gpu.download(out[:1]),
        )
        for latch in latches:
            await latch.entered()
        stopped.cancel()
        assert (await stranger).tolist() == [1]
        with pytest.raises(aiogpu.DependencyError, match="stoppable"):
            await dependent
        assert spared.state == "running"
        latches[1].release()
        await spared
        assert await listed(gpu, out) == [1, 2]


async def test_a_token_starts_fresh_for_each_launch(device):
    async with opened(device, max_streams=1) as (gpu, _):
        out = await uploaded(gpu, 0)
        for cancel in (True, False) * 3:
            latch = await new_latch(gpu)
            future = gpu.launch(stoppable, {"latch": latch.argument(), "out": out}, **ONE_THREAD)
            await latch.entered()
            future.cancel() if cancel else latch.release()
            assert await listed(gpu, out) == [1 if cancel else 2]
        with pytest.raises(aiogpu.ArgumentError):
            gpu.launch(stoppable, (latch.argument(), 0, out), **ONE_THREAD)


async def test_a_whole_block_leaves_its_barriers_in_the_same_round(device):
    async with opened(device) as (gpu, latch):
        out = await gpu.upload(np.zeros((3, 96), np.int32))
        future = gpu.launch(stoppable_rounds, (latch.argument(), out), grid=3, block=96)
        await latch.entered()
        future.cancel()
        rounds = await gpu.download(out)
        assert (rounds > 0).all()
        assert (rounds == rounds[:, :1]).all()


async def test_the_watchdog_names_slow_work_once(device, caplog):
    async with opened(device, watchdog=0.02, max_streams=1) as (gpu, latch):
        await hold(latch)
        queued = gpu.launch(nothing, **ONE_THREAD)
        await until(lambda: "latch" in caplog.text)
        with anyio.move_on_after(0.05):
            await queued
    assert caplog.messages == [f"latch has been on {gpu.device} for more than 0.02 s"]
