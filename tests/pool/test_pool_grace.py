"""With `grace`, a cancel stops any kernel, and kills no worker without need."""

import asyncio
import contextlib
import os
import time

import anyio
import numpy as np
import pytest
from support.polling import DEADLINE, block_until, until

import aiogpu
from aiogpu.testing import Latch
from pool.calls import alive, endless, held, is_idle, visit, warm_up

GRACE = 1.5  # a loaded machine must be able to end a cancelled call in this time

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.slow,
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
]


@pytest.fixture(scope="module")
def unopened_pool(make_pool):
    return make_pool(1, setup=warm_up, grace=GRACE)


async def never_awaited(gpu, state, gate):
    state["latch"].hold()
    await state["latch"].entered()
    gate.note("spinning")
    await anyio.sleep_forever()


async def blocks_its_loop(gpu, state, gate):
    gate.note("spinning")
    time.sleep(DEADLINE)


@pytest.mark.parametrize("fn", [endless, never_awaited, blocks_its_loop])
async def test_a_cancel_stops_anything_and_bystanders_may_run_again(pool, gate, caplog, fn):
    lost, retried = [asyncio.create_task(pool.call(held, gate, retries=n)) for n in (0, 1)]
    await gate.reached(count=2)
    culprit = asyncio.create_task(pool.call(fn, gate, retries=1))
    (victim,) = await gate.reached("spinning")
    culprit.cancel()
    with pytest.raises(aiogpu.WorkerLost, match=f"outlasted grace={GRACE} s.*pass retries"):
        await lost
    await until(lambda: not alive(victim))
    gate.open()
    assert await retried == 3.0
    assert gate.pids("spinning") == [victim]


async def new_shape(gpu, state, gate):
    def model(x):
        if x.shape[1] != 4:
            gate.note("entered")
            block_until(lambda: gate.pids("open"))
        return x * 2

    captured = await gpu.capture(model, np.ones((1, 4), "f4"), max_batch=2)
    await captured(np.ones((1, 5), "f4"))


async def new_shape_with_a_timeout(gpu, state, gate):
    call = asyncio.create_task(new_shape(gpu, state, gate))
    await gate.reached()
    call.cancel()


async def slow_compile(gpu, state, gate):
    """As a function that needs its result however the call ends."""
    job = gpu._engine.loaders.call(lambda: block_until(lambda: gate.pids("open")))
    compiling = asyncio.ensure_future(job)
    gate.note("entered")
    try:
        await asyncio.shield(compiling)
    finally:
        await compiling


@pytest.mark.parametrize("fn", [new_shape, new_shape_with_a_timeout, slow_compile])
async def test_a_capture_or_a_compile_costs_no_worker(pool, gate, fn):
    before, call = pool.workers(), asyncio.create_task(pool.call(fn, gate))
    await gate.reached()
    if fn is new_shape_with_a_timeout:
        await call
    call.cancel()
    await anyio.sleep(1.5 * GRACE)  # for a deadline that should have been put off
    gate.open()
    await until(lambda: is_idle(pool))
    assert (await pool.call(visit))[0] == before[0].pid
    assert pool.workers() == before


async def test_a_compile_is_no_excuse_for_a_kernel(pool, gate, caplog):
    culprit = asyncio.create_task(pool.call(endless, gate))
    await gate.reached("spinning")
    compiling = asyncio.create_task(pool.call(slow_compile, gate))
    await gate.reached()
    culprit.cancel()
    with anyio.fail_after(DEADLINE / 4), pytest.raises(aiogpu.WorkerLost, match="outlasted grace"):
        await compiling


async def test_an_endless_capture_is_excused_only_until_start_timeout(make_pool, gate, caplog):
    pool = make_pool(1, setup=warm_up, grace=GRACE)
    pool._settings = pool._settings._replace(start_timeout=0.1)  # too short to start a worker in
    async with pool:
        call = asyncio.create_task(pool.call(new_shape, gate))
        (victim,) = await gate.reached()
        call.cancel()
        await until(lambda: not alive(victim))
    assert "outlasted grace" in caplog.text


async def test_leaving_a_stream_stops_its_kernel(pool, gate, caplog):
    async def leaves_a_kernel(gpu, state):
        state["latch"].hold()
        await state["latch"].entered()
        yield os.getpid()

    stream = pool.stream(leaves_a_kernel)
    victim = await anext(stream)
    await stream.aclose()
    await until(lambda: not alive(victim) and "outlasted grace" in caplog.text)


async def test_a_failed_task_group_within_fn_stops_its_kernel_too(pool, caplog):
    async def survives(gpu, state):
        async def hold():
            await state["latch"].hold()

        async def fail():
            await state["latch"].entered()
            raise KeyError

        with contextlib.suppress(ExceptionGroup):
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(hold())
                tasks.create_task(fail())
        return "answered"

    (before,) = pool.workers()
    with anyio.fail_after(DEADLINE / 4):
        assert await pool.call(survives) == "answered"
        await until(lambda: not alive(before.pid) and "outlasted grace" in caplog.text)


async def test_a_timeout_within_fn_stops_its_kernel_too(pool, caplog):
    async def gives_up(gpu, state):
        future = state["latch"].hold()
        await state["latch"].entered()
        await asyncio.wait_for(future, 0.001)

    (before,) = pool.workers()
    with pytest.raises(TimeoutError):
        await pool.call(gives_up)
    await until(lambda: not alive(before.pid) and "outlasted grace" in caplog.text)


async def test_work_that_ends_in_time_or_is_anothers_costs_no_worker(pool, gate):
    async def long_kernel(gpu, state):
        async with Latch(gpu, deadline=DEADLINE) as latch:
            state["array"] = await gpu.zeros(1)
            future = latch.hold(writes=[state["array"]])
            await latch.entered()
            gate.note("spinning")
            await gate.reached("open")
        await future

    async def brief_kernel(gpu, state):
        future = state["brief"].hold()
        try:
            await state["brief"].entered()
            gate.note("entered")
            await future
        finally:
            asyncio.get_running_loop().call_later(0.01, state["brief"].release)

    async def prepare(gpu, state):
        state["brief"] = await Latch(gpu).__aenter__()

    before = await pool.call(prepare) or pool.workers()
    bystander = asyncio.create_task(pool.call(long_kernel))
    await gate.reached("spinning")
    cancelled = [asyncio.create_task(pool.call(*call)) for call in ([brief_kernel], [held, gate])]
    await gate.reached(count=2)
    for call in cancelled:
        call.cancel()
    await until(lambda: pool.workers()[0].calls == 1)
    await anyio.sleep(GRACE)  # for a deadline that should have been withdrawn
    gate.open()
    await bystander
    assert pool.workers() == before
    assert (await pool.call(visit))[0] == before[0].pid
