"""Async generators that run in a worker, through each kind of pool."""

import asyncio
import contextlib
import itertools
import os
import signal

import anyio
import numpy as np
import pytest
from support.polling import until

import aiogpu
from aiogpu._tags import current_name
from pool.calls import QuotaError, is_idle, trap, tripled, visit, warm_up

MAX_PENDING = 8

on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])
pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture(scope="module")
def unopened_pool(make_pool):
    return make_pool(1, setup=warm_up, max_pending=MAX_PENDING)


async def powers(gpu, state, x, count):
    for _ in range(count):
        yield await tripled(gpu, state, x)  # the same array each time


async def counting(gpu, state, gate, hold_at=None):
    try:
        async with asyncio.TaskGroup():
            for number in itertools.count():
                gate.note("made")
                if number == hold_at:
                    await gate.hold()
                yield number
    finally:
        await asyncio.sleep(0)
        gate.note("closed")


async def test_items_come_in_order_from_the_arguments_as_they_were(pool):
    for size in (4, 1 << 18):
        x = np.ones(size, "f4")
        stream = pool.stream(powers, x, 4)
        x[:] = 0
        items = [each async for each in stream]
        assert [(each.min(), each.max()) for each in items] == [(3**n, 3**n) for n in (1, 2, 3, 4)]
        assert await anext(stream, "over") == "over"
    assert [each async for each in pool.stream(powers, x, 0)] == []


@on_asyncio
async def test_streams_side_by_side_keep_their_own_items_and_tags(pool):
    async def tagged(gpu, state, value):
        for size in (1, 1 << 18, 1):
            yield np.full(size, value), current_name()

    async def read(value):
        with aiogpu.tag(f"tenant {value}"):
            stream = pool.stream(tagged, value)
        return [(x.min(), x.max(), name) async for x, name in stream]

    expected = [[(value, value, f"tenant {value}")] * 3 for value in range(MAX_PENDING)]
    assert await asyncio.gather(*map(read, range(MAX_PENDING))) == expected


async def test_the_generator_waits_for_its_reader_and_aclose_waits_for_it(pool, gate):
    async with contextlib.aclosing(pool.stream(counting, gate)) as stream:
        for number in range(3):
            assert await anext(stream) == number
            await pool.call(visit)  # by which time the generator could have run ahead
            assert len(gate.pids("made")) == number + 1
    assert (len(gate.pids("made")), len(gate.pids("closed")), is_idle(pool)) == (3, 1, True)
    await stream.aclose()
    assert await anext(stream, "over") == "over"


async def test_a_break_or_a_cancel_closes_the_generator(pool, gate):
    async def read():
        async for _ in held:
            pass

    async for _ in pool.stream(counting, gate):
        break
    await gate.reached("closed")
    held = pool.stream(counting, gate, 1)
    async with anyio.create_task_group() as group:
        group.start_soon(read)
        await gate.reached()
        with pytest.raises(aiogpu.AiogpuError, match="one reader"):
            await anext(held)
        group.cancel_scope.cancel()
    await gate.reached("closed", 2)
    await until(lambda: is_idle(pool))


@on_asyncio
async def test_a_cancel_at_any_moment_leaves_nothing_running(pool):
    for moment in range(30):
        with anyio.move_on_after(moment * 0.0004):
            async for _ in pool.stream(powers, np.zeros(1 + (moment % 2 << 18), "f4"), 10**9):
                pass
        await until(lambda: is_idle(pool))
    assert await pool.call(tripled, np.ones(1, "f4")) == 3


@on_asyncio
async def test_errors_come_after_the_items_and_keep_their_class(pool):
    async def over_quota(gpu, state):
        try:
            yield 1
        finally:
            raise QuotaError("alice", 7)

    async def unpicklable(gpu, state):
        yield 1
        yield asyncio.get_running_loop()

    for fn, step, kind, message in [
        (over_quota, anext, QuotaError, "alice"),
        (over_quota, lambda stream: stream.aclose(), QuotaError, "alice"),
        (unpicklable, anext, aiogpu.ArgumentError, "cannot be pickled"),
    ]:
        stream = pool.stream(fn)
        assert await anext(stream) == 1
        with pytest.raises(kind, match=message):
            await step(stream)
    with pytest.raises(aiogpu.ArgumentError, match="that yields"):
        await anext(pool.stream(visit))
    with pytest.raises(aiogpu.ArgumentError, match=r"only pool\.stream"):
        await pool.call(over_quota)
    assert is_idle(pool)


@on_asyncio
async def test_a_timeout_in_the_generator_acts_while_its_reader_is_away(pool, gate):
    async def impatient(gpu, state):
        try:
            async with asyncio.timeout(None) as state["timeout"]:
                yield np.zeros(1)
        except TimeoutError:
            gate.note("timed out")
            yield np.ones(1 << 18)

    async def expire(gpu, state):
        state["timeout"].reschedule(0)

    stream = pool.stream(impatient)
    await anext(stream)
    await pool.call(expire)
    await gate.reached("timed out")
    assert [each.sum() async for each in stream] == [1 << 18]


@on_asyncio
async def test_open_streams_count_as_pending_calls(pool, gate):
    streams = [pool.stream(counting, gate) for _ in range(MAX_PENDING + 1)]
    assert [await anext(each) for each in streams[:-1]] == [0] * MAX_PENDING
    with pytest.raises(aiogpu.Overloaded, match=r"stream: .*max_pending"):
        await anext(streams[-1])
    assert [await anext(each) for each in streams[:-1]] == [1] * MAX_PENDING
    await asyncio.gather(*(each.aclose() for each in streams))


@on_asyncio
async def test_a_lost_worker_ends_its_streams_and_the_next_one_answers(pool, gate, caplog):
    between_items, waiting = pool.stream(counting, gate), pool.stream(counting, gate, 0)
    await anext(between_items)
    next_item = asyncio.ensure_future(anext(waiting))
    (victim,) = await gate.reached()
    os.kill(victim, signal.SIGKILL)
    for step in (next_item, anext(between_items)):
        with pytest.raises(aiogpu.WorkerLost, match=f"stream: Lost worker {victim}"):
            await step
    assert [each[0] async for each in pool.stream(powers, np.ones(1, "f4"), 2)] == [3, 9]


@on_asyncio
async def test_a_fault_ends_the_stream_that_caused_it(pool, gate, caplog):
    async def trapping(gpu, state):
        yield await trap(gpu, state, gate)

    with pytest.raises(aiogpu.DeviceFault):
        await anext(pool.stream(trapping))
    assert (await pool.call(visit))[0] not in gate.pids("trapped")


@on_asyncio
async def test_leaving_the_pool_closes_a_stream_that_nobody_reads(make_pool, gate):
    async with make_pool(1, setup=warm_up) as pool:
        stream, other = pool.stream(counting, gate), pool.stream(counting, gate)
        assert (await anext(stream), await anext(other)) == (0, 0)
    assert len(gate.pids("closed")) == 2
    await other.aclose()
    with pytest.raises(aiogpu.RuntimeClosed):
        await anext(stream)
