"""With `grace`, a cancel stops any kernel, and kills no worker without need."""

import asyncio
import contextlib
import time

import anyio
import anyio.from_thread
import pytest
from support.polling import DEADLINE, until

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
def shared_pool(make_pool):
    with (
        anyio.from_thread.start_blocking_portal() as portal,
        portal.wrap_async_context_manager(make_pool(1, setup=warm_up, grace=GRACE)) as pool,
    ):
        yield pool


@pytest.fixture
async def pool(shared_pool):
    await until(lambda: is_idle(shared_pool))
    return shared_pool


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
