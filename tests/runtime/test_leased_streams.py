"""A stream leased from the pool."""

import anyio
import numpy as np
import pytest
from support.arrays import ints, listed
from support.holding import slow_compiler
from support.kernels import MODULE, ONE_THREAD, affine, cold_module
from support.polling import DEADLINE, until

import aiogpu
from aiogpu import AiogpuError, ArgumentError, RuntimeClosed
from aiogpu.testing import Latch

pytestmark = pytest.mark.anyio


async def test_a_stream_offers_every_operation(gpu):
    async with gpu.stream() as stream:
        x, y = await stream.upload(ints(4)), await stream.zeros(4, "i4")
        stream.launch(affine, (x, 2, 0, 4), size=4)
        stream.launch_batch([affine.bind((x, 1, 1, 4), size=4)] * 2, ordered=False)
        stream.copy(x, out=y)
        stream.fill(y[:1], 9)
        assert await stream.run(len, y) == await stream.run_inline(len, y) == 4
        assert (await stream.download(y)).tolist() == [9, 4, 6, 8]
        big = await stream.upload(ints(600_000))
        np.testing.assert_array_equal(await stream.download(big), ints(600_000))
    assert (stream.stats().finished, stream.stats().pending) == (11, 0)


async def test_work_that_shares_nothing_is_still_in_order(gpu, latch):
    x, calls = await gpu.zeros(4, "i4"), []
    async with gpu.stream() as stream:
        latch.hold(stream=stream)
        await latch.entered()
        futures = [stream.fill(x, 1), *(stream.run(calls.append, each) for each in range(3))]
        await gpu.download(await gpu.zeros(4))
        assert (calls, [each.done() for each in futures]) == ([], [False] * 4)
        assert len({each.stream for each in gpu.pending()} - {None}) == 1
        latch.release()
    assert (calls, [each.done() for each in futures]) == ([0, 1, 2], [True] * 4)


async def test_tasks_that_await_inside_their_streams_do_not_mix(gpu):
    await gpu.load(MODULE)
    results = {}

    async def count_in_steps_of(step):
        async with gpu.stream() as stream:
            x = await stream.zeros(4, "i4")
            for _ in range(5):
                stream.launch(affine, (x, 1, step, 4), size=4)
                await anyio.lowlevel.checkpoint()
            results[step] = (await stream.download(x))[0], stream.stats().finished

    async with anyio.create_task_group() as tasks:
        for step in (1, 2, 3):
            tasks.start_soon(count_in_steps_of, step)
    assert results == {1: (5, 7), 2: (10, 7), 3: (15, 7)}


async def test_a_stream_is_ordered_against_work_outside_it(gpu, latch):
    x = await gpu.upload(ints(4))
    latch.hold(writes=[x])
    async with gpu.stream() as stream:
        gpu.fill(x[:2], 7)
        stream.fill(x[1:3], 8)
        outside = gpu.download(x)
        latch.release()
        assert (await outside).tolist() == [7, 8, 8, 3]


async def test_a_lease_waits_for_a_free_stream_and_gives_it_back(device):
    async with aiogpu.Runtime(device, max_streams=1) as gpu:
        async with gpu.stream():
            with anyio.move_on_after(0.01) as scope:
                async with gpu.stream():
                    pytest.fail("the pool has only one stream")
            assert scope.cancelled_caught
            outside = gpu.zeros(2, "i4")
            assert outside.state == "queued"
        assert await listed(gpu, await outside) == [0, 0]
        async with gpu.stream() as again:
            await again.drain()
        assert gpu.stats().pool_size == 1


async def test_leaving_on_a_cancel_returns_at_once_and_drops_what_is_queued(gpu, latch):
    calls = []
    with anyio.CancelScope() as scope:
        async with gpu.stream() as stream:
            held = latch.hold(stream=stream)
            await latch.entered()
            queued = stream.run(calls.append, 1)
            scope.cancel()
            await anyio.sleep_forever()
    assert (held.state, queued.state) == ("running", "dropped")
    latch.release()
    await gpu.drain()
    counters = stream.stats()
    assert (calls, counters.pending, counters.finished, counters.dropped) == ([], 0, 1, 1)


async def test_a_failure_does_not_stop_the_rest_of_the_stream(gpu):
    async with gpu.stream() as stream:
        failing, later = stream.run(lambda: 1 / 0), stream.run(int)
        with pytest.raises(ZeroDivisionError):
            await failing
        assert await later == 0
    assert (stream.stats().failed, stream.stats().finished) == (1, 1)


async def test_a_high_priority_stream_passes_a_full_pool(device):
    async with aiogpu.Runtime(device, max_streams=1) as gpu, gpu.stream():
        with anyio.fail_after(10):
            async with gpu.stream(priority="high") as urgent:
                assert await urgent.run(int) == 0


async def test_misuse_is_refused(gpu):
    stream = gpu.stream()
    with pytest.raises(RuntimeClosed, match="not leased"):
        stream.zeros(1)
    async with stream:
        with pytest.raises(ArgumentError, match="stream's priority"):
            stream.zeros(1, priority="low")
        with pytest.raises(ArgumentError, match="one of its futures"):
            gpu.wait(stream)
        if gpu.device == "cpu":
            with pytest.raises(AiogpuError, match="no CUDA streams"):
                stream.__cuda_stream__()
    for use in (lambda: stream.zeros(1), stream.__cuda_stream__):
        with pytest.raises(RuntimeClosed, match="not leased"):
            use()
    with pytest.raises(AiogpuError, match="entered before"):
        await stream.__aenter__()
    with pytest.raises(ArgumentError, match="priority is 'top'"):
        await gpu.stream(priority="top").__aenter__()
    with pytest.raises(ArgumentError, match="has type int"):
        gpu.wait(0)


async def test_leases_leave_a_stream_for_the_work_that_their_holders_wait_for(device):
    results = []

    async def handle(gpu):
        async with gpu.stream() as stream:
            x = await gpu.upload(ints(4))
            results.append((await stream.download(x)).tolist())

    async with aiogpu.Runtime(device, max_streams=3, close_timeout=5) as gpu:
        with anyio.fail_after(10):
            async with anyio.create_task_group() as group:
                for _ in range(12):
                    group.start_soon(handle, gpu)
    assert results == [ints(4).tolist()] * 12


async def note_turn(gpu, priority, order):
    async with gpu.stream(priority=priority):
        order.append(priority)


async def test_leases_take_turns_by_priority_and_a_cancelled_one_loses_no_turn(device):
    order = []
    async with aiogpu.Runtime(device, max_streams=2, close_timeout=5) as gpu:
        with anyio.fail_after(10):
            async with anyio.create_task_group() as group, gpu.stream():
                with anyio.move_on_after(0.01):
                    await note_turn(gpu, "normal", order)
                for priority in ("low", "normal"):
                    group.start_soon(note_turn, gpu, priority, order)
                await anyio.wait_all_tasks_blocked()
                assert order == []
            await note_turn(gpu, "normal", order)
    assert order == ["normal", "low", "normal"]


async def test_a_lease_of_low_priority_is_passed_over_16_times_at_most(device):
    order = []
    async with aiogpu.Runtime(device, max_streams=2, close_timeout=5) as gpu:
        with anyio.fail_after(10):
            async with anyio.create_task_group() as group, gpu.stream():
                for priority in ["low"] * 2 + ["normal"] * 40:
                    group.start_soon(note_turn, gpu, priority, order)
                await anyio.wait_all_tasks_blocked()
    assert order == (["normal"] * 16 + ["low"]) * 2 + ["normal"] * 8


async def test_an_urgent_lease_does_not_take_the_pools_last_stream(device):
    async def lease(gpu):
        async with gpu.stream(priority="high"):
            await gpu.zeros(1)

    async with aiogpu.Runtime(device, max_streams=2, close_timeout=5) as gpu, Latch(gpu) as latch:
        with anyio.fail_after(10):
            async with gpu.stream(), anyio.create_task_group() as group:
                holds = [latch.hold(priority="high") for _ in range(2)]
                await latch.entered()
                group.start_soon(lease, gpu)
                await anyio.wait_all_tasks_blocked()
                assert await gpu.run(int) == 0
                assert [each.state for each in holds] == ["running"] * 2
                latch.release()


async def test_an_urgent_lease_uses_the_pool_while_its_own_streams_are_busy(device):
    entered = []

    async def lease(gpu):
        async with gpu.stream():
            entered.append(await gpu.run(int))

    async with aiogpu.Runtime(device, max_streams=2, close_timeout=5) as gpu, Latch(gpu) as latch:
        with anyio.fail_after(10):
            for _ in range(2):
                latch.hold(priority="high")
            await latch.entered()
            async with anyio.create_task_group() as group, gpu.stream(priority="high"):
                group.start_soon(lease, gpu)
                await anyio.wait_all_tasks_blocked()
                assert (await gpu.run(int), entered) == (0, [])
    assert entered == [0]


async def test_a_lease_does_not_wait_beside_an_idle_stream(device):
    held, leave = [], anyio.Event()

    async def lease(gpu, priority):
        async with gpu.stream(priority=priority):
            held.append(priority)
            await leave.wait()

    async with aiogpu.Runtime(device, max_streams=2) as gpu, anyio.create_task_group() as group:
        async with Latch(gpu) as latch:
            for _ in range(2):
                latch.hold(priority="high")
            await latch.entered()
            group.start_soon(lease, gpu, "high")  # which has to take a stream of the pool
            await until(lambda: held)
        for priority in ("normal", "high", "high"):
            group.start_soon(lease, gpu, priority)
        await until(lambda: len(held) == 3)
        assert held == ["high"] * 3
        leave.set()
    assert held[3:] == ["normal"]


async def test_a_lease_of_the_only_stream_follows_an_earlier_cold_launch(device):
    async def read(gpu, x):
        async with gpu.stream() as stream:
            assert (await stream.download(x)).tolist() == [1]

    async with aiogpu.Runtime(device, max_streams=1, close_timeout=5) as gpu:
        x = await gpu.zeros(1, "i4")
        with anyio.fail_after(DEADLINE), slow_compiler(gpu) as (compiles, go):
            async with anyio.create_task_group() as group:
                gpu.launch(cold_module()["put"], (x, 1), **ONE_THREAD)
                group.start_soon(read, gpu, x)
                await until(lambda: compiles and len(gpu.pending()) == 2)
                assert [each.state for each in gpu.pending()] == ["queued"] * 2
                go.set()


async def test_leases_leave_the_queue_to_the_work_that_goes_on_them(device):
    results = []

    async def handle(gpu):
        await gpu.wait_for_room()
        async with gpu.stream() as stream:
            await gpu.wait_for_room()
            results.append(await stream.run(int))

    async with aiogpu.Runtime(device, max_streams=2, max_pending=4, close_timeout=5) as gpu:
        with anyio.fail_after(10):
            async with anyio.create_task_group() as group:
                for _ in range(20):
                    group.start_soon(handle, gpu)
    assert results == [0] * 20
