"""Calls through a pool on two nodes, and what becomes of them when an actor dies or faults."""

import asyncio
import concurrent.futures
import os
import signal
import sys
import threading

import anyio
import anyio.from_thread
import numpy as np
import pytest

import aiogpu
from aiogpu.testing import Latch
from pool.cluster_calls import (
    SOURCE,
    Gate,
    QuotaError,
    alive,
    held,
    module,
    throw,
    trap,
    tripled,
    until,
    visit,
    warm_up,
)

pytest.importorskip("ray")

from aiogpu._loops import threads as _thread
from aiogpu._pool import supervisor as _slot
from aiogpu.ray import ActorLost, Pool

MAX_PENDING = 24

# Actors are slow to start, and nothing on their side depends on the caller's loop.
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])
pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def shared_pool(cluster):
    pool = Pool(
        cluster.address,
        device="cpu",
        setup=warm_up,
        max_pending=MAX_PENDING,
        runtime_options={"max_streams": 1},
    )
    with (
        anyio.from_thread.start_blocking_portal() as portal,
        portal.wrap_async_context_manager(pool),
    ):
        yield pool


@pytest.fixture
async def pool(shared_pool):
    await until(lambda: all(each.ready and not each.calls for each in shared_pool.actors()))
    return shared_pool


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path)
    yield gate
    gate.open()


async def test_a_kernel_runs_on_a_copy_of_the_arguments(pool):
    for size in (4, 1 << 18):  # in the message, and through the object store
        x = np.arange(size, dtype="f4")
        result = await pool.call(tripled, x)
        np.testing.assert_array_equal(x, np.arange(size))
        np.testing.assert_array_equal(result, 3 * x)
        assert result.flags.writeable


async def test_each_node_has_an_actor_that_keeps_its_own_state(pool):
    first, second = pool.actors()
    assert first.node != second.node
    assert (first.device, second.device, pool.healthy) == ("cpu", "cpu", True)
    visits = [await pool.call(visit) for _ in range(4)]
    for actor in (first, second):
        (_, maker, count), later = [each for each in visits if each[0] == actor.pid]
        assert (maker, later) == (actor.pid, (actor.pid, actor.pid, count + 1))


async def test_calls_go_to_the_least_loaded_actor(pool, gate):
    async with anyio.create_task_group() as group:
        group.start_soon(pool.call, held, gate)
        (busy,) = await gate.reached()
        assert busy not in [(await pool.call(visit))[0] for _ in range(4)]
        for _ in range(5):
            group.start_soon(pool.call, held, gate)
        assert (await gate.reached(count=6)).count(busy) == 3
        assert [actor.calls for actor in pool.actors()] == [3, 3]
        gate.open()


@on_asyncio
async def test_a_module_that_travels_with_calls_is_loaded_once(pool):
    async def count(gpu, state, kernel):
        out = np.zeros(1, "i4")
        await gpu.launch(kernel, (out,), grid=1, block=1)
        return int(out[0])

    travelling = aiogpu.Module(SOURCE)
    assert [await pool.call(count, travelling["count"]) for _ in range(4)] == [1, 1, 2, 2]
    async with aiogpu.Runtime("cpu") as gpu:
        await gpu.reload(travelling, SOURCE.replace("++launches", "-1"))
    assert await pool.call(count, travelling["count"]) == -1


@on_asyncio
@pytest.mark.parametrize(
    ("kind", "args"),
    [
        (KeyError, ("missing",)),
        (TimeoutError, ("slow",)),
        (FileNotFoundError, (2, "No such file")),
        (QuotaError, ("alice", 7)),
        (aiogpu.CompileError, ("bad", "the log")),
        (aiogpu.Overloaded, ("full",)),
        (aiogpu.DeviceFault, ("only a claim",)),
    ],
)
async def test_an_error_keeps_its_class_and_its_details(pool, kind, args):
    before = pool.actors()
    with pytest.raises(kind) as caught:
        await pool.call(throw, kind, *args, retries=1)
    (note,) = vars(caught.value).pop("__notes__")
    assert "in throw" in note
    expected = kind(*args)
    assert type(caught.value) is kind
    assert (str(caught.value), vars(caught.value)) == (str(expected), vars(expected))
    assert pool.actors() == before


async def test_a_bad_kernel_argument_is_an_argument_error(pool):
    with pytest.raises(aiogpu.ArgumentError, match="float64"):
        await pool.call(tripled, np.ones(4))


@on_asyncio
async def test_what_cannot_travel_is_a_clear_error_and_harms_no_actor(pool):
    async def lock(gpu, state):
        return threading.Lock()

    async def locked_error(gpu, state):
        raise ValueError("holds a lock", threading.Lock())

    class Absent:
        def __reduce__(self):
            return __import__, ("not_installed_anywhere",)

    async def absent(gpu, state):
        return Absent()

    before = pool.actors()
    for kind, message, call in [
        (aiogpu.ArgumentError, "cannot be pickled", (tripled, threading.Lock())),
        (aiogpu.ArgumentError, "cannot unpickle the call.*not_installed", (tripled, Absent())),
        (aiogpu.ArgumentError, "result cannot be pickled", (lock,)),
        (aiogpu.ArgumentError, "result cannot be unpickled", (absent,)),
        (aiogpu.ArgumentError, "async def", (lambda gpu, state: 1,)),
        (aiogpu.ArgumentError, "fn is 3", (3,)),
        (aiogpu.AiogpuError, "ValueError.*holds a lock", (locked_error,)),
        (aiogpu.AiogpuError, "SystemExit: 3", (throw, SystemExit, 3)),
    ]:
        with pytest.raises(kind, match=message):
            await pool.call(*call)
    with pytest.raises(aiogpu.ArgumentError, match="retries is True"):
        await pool.call(visit, retries=True)
    assert pool.actors() == before


async def test_a_cancel_returns_at_once_and_drops_the_queued_kernel(pool, gate):
    async def queue_behind_a_latch(gpu, state):
        async with Latch(gpu) as latch:
            latch.hold()
            await latch.entered()
            future = gpu.launch(module["trap"], grid=1, block=1)
            try:
                gate.note("entered")
                await future
            finally:
                gate.note(await future.settled() or future.state)
                await gate.reached("open")

    async with anyio.create_task_group() as group:
        group.start_soon(pool.call, queue_behind_a_latch)
        await gate.reached()
        group.cancel_scope.cancel()
    await gate.reached("dropped")
    assert sum(actor.calls for actor in pool.actors()) == 1  # it is still cleaning up


@on_asyncio
async def test_a_cancel_at_any_moment_leaves_nothing_running(pool, gate):
    for moment in range(40):
        with anyio.move_on_after(moment * 0.0002):
            await pool.call(held, gate, np.zeros(moment % 2 << 15))  # large ones travel apart
        await until(lambda: not any(actor.calls for actor in pool.actors()))
    await pool.call(visit)
    await until(lambda: not any(actor.calls for actor in pool.actors()))
    assert len(gate.pids("cancelled")) == len(gate.pids("entered")) > 0


async def test_a_cancel_in_the_actor_reaches_the_caller(pool, anyio_backend_name):
    async def await_cancelled(gpu, state):
        future = gpu.zeros(4)
        future.cancel()
        await future

    kind = concurrent.futures.CancelledError if anyio_backend_name == "trio" else None
    with pytest.raises(kind or asyncio.CancelledError, match="in its actor"):
        await pool.call(await_cancelled, retries=1)


async def test_pending_calls_are_bounded(pool, gate):
    async with anyio.create_task_group() as group:
        for _ in range(MAX_PENDING):
            group.start_soon(pool.call, held, gate)
        await gate.reached(count=MAX_PENDING)
        with pytest.raises(aiogpu.Overloaded, match="max_pending"):
            await pool.call(held, gate)
        gate.open()
    assert len(gate.pids()) == MAX_PENDING
    assert await pool.call(held, gate) == 3.0


async def load(pool, gate):
    """Eight held calls on each actor, of which four may be retried."""
    calls = []
    for retries in (0, 1):
        calls += [
            asyncio.create_task(pool.call(held, gate, value, retries=retries))
            for value in range(len(calls), len(calls) + 8)
        ]
        await gate.reached(count=len(calls))
    return calls


async def check_recovery(pool, gate, calls, before, victim, kind):
    await gate.reached(count=20)  # the victim's four retries have reached an actor
    gate.open()
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert [type(each) for each in outcomes[:8]].count(kind) == 4
    assert sum(each == 3 * value for value, each in enumerate(outcomes[:8])) == 4
    assert outcomes[8:] == [3.0 * value for value in range(8, 16)]
    assert len(gate.pids()) == 20

    while not all(actor.ready for actor in pool.actors()):  # service goes on meanwhile
        assert (await pool.call(visit))[0] != victim
        await anyio.sleep(0.05)
    await until(lambda: not alive(victim))
    after = pool.actors()
    for old, new in zip(before, after, strict=True):
        replaced = old.pid == victim
        assert (new.pid != old.pid, new.restarts - old.restarts) == (replaced, replaced)
    visits = {(await pool.call(visit))[:2] for _ in after}
    assert visits == {(actor.pid, actor.pid) for actor in after}


@on_asyncio
async def test_an_actor_that_is_killed_under_load_is_replaced(pool, gate, caplog):
    calls, before = await load(pool, gate), pool.actors()
    os.kill(victim := before[1].pid, signal.SIGKILL)
    await check_recovery(pool, gate, calls, before, victim, ActorLost)
    assert f"Replacing actor {victim}" in caplog.text


@on_asyncio
async def test_no_thread_can_see_a_successor_with_its_predecessors_count(pool, caplog):
    old, seen = pool.actors()[0], set()

    def look(frame, event, arg):
        """Looks between any two lines of the slot, as another thread might."""
        if frame.f_code.co_filename != _slot.__file__:
            return None
        actor = pool.actors()[0]
        seen.add((actor.pid == old.pid, actor.restarts - old.restarts))
        return look

    async def trace(function):
        sys.settrace(function)

    await _thread.wait(_thread.submit(trace(look)))
    try:
        os.kill(old.pid, signal.SIGKILL)
        await until(lambda: pool.actors()[0].pid != old.pid)
    finally:
        await _thread.wait(_thread.submit(trace(None)))
    assert seen == {(True, 0), (False, 1)}


@on_asyncio
async def test_an_actor_that_faults_under_load_is_replaced(pool, gate, caplog):
    calls, before = await load(pool, gate), pool.actors()
    with pytest.raises(aiogpu.DeviceFault, match="trap"):
        await pool.call(trap, gate)
    (victim,) = gate.pids("trapped")
    await check_recovery(pool, gate, calls, before, victim, aiogpu.DeviceFault)
    assert "faulted" in caplog.text


@on_asyncio
async def test_retries_end_and_calls_then_wait_for_a_new_actor(pool, gate, caplog):
    async def trap_in_a_group(gpu, state):
        async with asyncio.TaskGroup() as group:
            group.create_task(trap(gpu, state, gate))

    with pytest.raises(ExceptionGroup) as caught:
        await pool.call(trap_in_a_group, retries=1)
    assert caught.group_contains(aiogpu.DeviceFault)
    assert sorted(gate.pids("trapped")) == sorted(actor.pid for actor in pool.actors())
    assert not pool.healthy
    assert (await pool.call(visit))[0] not in gate.pids("trapped")
    assert pool.healthy


@on_asyncio
async def test_a_fault_with_no_call_in_flight_is_noticed(pool, gate, caplog):
    async def trap_later(gpu, state):
        async def later():
            await gate.hold()
            await trap(gpu, state, gate)

        state["task"] = asyncio.create_task(later())
        return os.getpid()

    victim = await pool.call(trap_later)
    gate.open()
    await until(lambda: not alive(victim))
    assert f"Replacing actor {victim}" in caplog.text
