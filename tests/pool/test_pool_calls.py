"""Calls through each kind of pool, and what becomes of them when a worker dies or faults."""

import asyncio
import concurrent.futures
import os
import re
import signal
import sys
import threading

import anyio
import numpy as np
import pytest
from support.polling import until

import aiogpu
from aiogpu._pool import snapshots, supervisor
from aiogpu.testing import Latch
from pool.calls import (
    SOURCE,
    QuotaError,
    alive,
    held,
    module,
    throw,
    trap,
    tripled,
    visit,
    warm_up,
)

MAX_PENDING = 24

# Workers are slow to start, and nothing on their side depends on the caller's loop.
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])
pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture(scope="module")
def unopened_pool(make_pool):
    return make_pool(2, setup=warm_up, max_pending=MAX_PENDING, runtime_options={"max_streams": 1})


async def test_a_kernel_runs_on_a_copy_of_the_arguments(pool):
    for size in (4, 1 << 18):  # in the message, and beside it
        x = np.arange(size, dtype="f4")
        result = await pool.call(tripled, x)
        np.testing.assert_array_equal(x, np.arange(size))
        np.testing.assert_array_equal(result, 3 * x)
        assert result.flags.writeable


@on_asyncio
async def test_arrays_of_every_layout_travel_side_by_side(pool):
    async def echo(gpu, state, value):
        return value

    generator = np.random.default_rng(0)
    square = generator.random((700, 700))
    arrays = [square, square.T, square[::2, 1:], square.astype(">f2"), square[:0], square > 0.5]
    arrays += [generator.integers(0, 256, (1 << 19) + extra, "u1") for extra in (-1, 0, 1)]
    values = [*arrays, {"all": arrays, "bytes": square.tobytes()}]
    results = await asyncio.gather(*(pool.call(echo, each) for each in values))
    np.testing.assert_equal(results, values)


@on_asyncio
@pytest.mark.parametrize("raises", [False, True])
async def test_a_result_or_an_error_is_what_it_was_when_fn_ended(pool, raises):
    async def reuse_a_buffer(gpu, state, value):
        buffer = state.setdefault("buffer", np.empty(1 << 20, "i4"))
        buffer[:] = value
        if raises:
            raise ValueError(buffer)
        return buffer

    calls = [pool.call(reuse_a_buffer, value) for value in range(6)]
    outcomes = await asyncio.gather(*calls, return_exceptions=raises)
    results = [each.args[0] if raises else each for each in outcomes]
    assert [(each.min(), each.max()) for each in results] == [(value, value) for value in range(6)]


async def extremes(gpu, state, x):
    return int(x.min()), int(x.max())


@pytest.mark.parametrize("size", [16, 1 << 16, snapshots.LARGEST_SNAPSHOT])
@on_asyncio
async def test_a_call_sees_what_its_buffer_held_when_it_was_made(pool, size):
    buffer, calls = np.empty(size, "u1"), []
    read_only = np.broadcast_to(buffer, size)
    for value in range(4):
        buffer[:] = value
        calls.append(pool.call(extremes, read_only if value % 2 else buffer))
    buffer[:] = 9
    assert await asyncio.gather(*calls) == [(value, value) for value in range(4)]


@on_asyncio
async def test_refilling_a_lent_array_is_an_error_for_that_call_alone(pool):
    buffer = np.zeros(snapshots.LARGEST_SNAPSHOT + 1, "u1")
    for part in (slice(None), slice(1 << 20, (1 << 20) + 40_000), slice(-1, None)):
        early = pool.call(extremes, buffer, retries=1)
        buffer[part] += 1
        late = pool.call(extremes, buffer)
        with pytest.raises(aiogpu.ArgumentError, match=r"was changed before.*Pass a copy"):
            await early
        assert await late == (buffer.min(), buffer.max())


@on_asyncio
async def test_copies_keep_to_their_budget_and_constants_take_none_of_it(pool, monkeypatch):
    buffer = np.empty(1 << 20, "u1")
    monkeypatch.setattr(snapshots, "BUDGET", 2 * buffer.nbytes)
    for _ in range(2):  # the second round needs the first one's memory back
        await until(lambda: not pool._snapshots._sizes)
        calls = [pool.call(extremes, np.frombuffer(bytes(buffer.nbytes), "u1"))]
        for value in (1, 2, 3):
            buffer[:] = value
            calls.append(pool.call(extremes, buffer))
        buffer[:] = 9
        *copied, lent = await asyncio.gather(*calls, return_exceptions=True)
        assert (copied, type(lent)) == ([(0, 0), (1, 1), (2, 2)], aiogpu.ArgumentError)


@on_asyncio
async def test_a_tags_large_arrays_wait_for_no_other_tags_backlog(make_pool):
    async def finish(name, call):
        await call
        order.append(name)

    order, constant = [], np.frombuffer(bytes(2 << 20), "u1")
    # One worker, since another could finish its share first.
    async with make_pool(1, setup=warm_up, max_pending=MAX_PENDING) as pool:
        with aiogpu.tag("bulk"):
            calls = [finish("bulk", pool.call(extremes, constant)) for _ in range(MAX_PENDING - 1)]
        with aiogpu.tag("interactive"):
            calls.append(finish("interactive", pool.call(extremes, constant[: 64 << 10])))
        await asyncio.gather(*calls)
    assert order.index("interactive") < MAX_PENDING // 2


async def test_each_worker_keeps_its_own_state(pool):
    first, second = pool.workers()
    assert (first.pid != second.pid, pool.healthy) == (True, True)
    visits = [await pool.call(visit) for _ in range(4)]
    for worker in (first, second):
        (_, maker, count), later = [each for each in visits if each[0] == worker.pid]
        assert (maker, later) == (worker.pid, (worker.pid, worker.pid, count + 1))


async def test_calls_go_to_the_least_loaded_worker(pool, gate):
    async with anyio.create_task_group() as group:
        group.start_soon(pool.call, held, gate)
        (busy,) = await gate.reached()
        assert busy not in [(await pool.call(visit))[0] for _ in range(4)]
        for _ in range(5):
            group.start_soon(pool.call, held, gate)
        assert (await gate.reached(count=6)).count(busy) == 3
        assert [worker.calls for worker in pool.workers()] == [3, 3]
        gate.open()


@on_asyncio
async def test_a_module_that_travels_with_calls_is_loaded_once(pool):
    async def count(gpu, state, kernel):
        out = np.zeros(1, "i4")
        await gpu.launch(kernel, (out,), grid=1, block=1)
        return int(out[0])

    travelling = aiogpu.Module(SOURCE)
    assert [await pool.call(count, travelling["count"]) for _ in range(4)] == [1, 1, 2, 2]
    travelling["scale"]  # naming another kernel does not make it another module
    assert await pool.call(count, travelling["count"]) == 3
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
    before = pool.workers()
    with pytest.raises(kind) as caught:
        await pool.call(throw, kind, *args, retries=1)
    (note,) = vars(caught.value).pop("__notes__")
    assert "in throw" in note
    expected = kind(*args)
    assert type(caught.value) is kind
    assert (str(caught.value), vars(caught.value)) == (str(expected), vars(expected))
    assert pool.workers() == before


async def test_a_bad_kernel_argument_is_an_argument_error(pool):
    with pytest.raises(aiogpu.ArgumentError, match="float64"):
        await pool.call(tripled, np.ones(4))


@on_asyncio
async def test_what_cannot_travel_is_a_clear_error_and_harms_no_worker(pool):
    async def lock(gpu, state):
        return threading.Lock()

    async def locked_error(gpu, state):
        raise ValueError("holds a lock", threading.Lock())

    class Absent:
        def __reduce__(self):
            return __import__, ("not_installed_anywhere",)

    async def absent(gpu, state):
        return Absent()

    before = pool.workers()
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
        refused = pool.call(*call)  # which raises only when it is awaited
        with pytest.raises(kind, match=message):
            await refused
    with pytest.raises(aiogpu.ArgumentError, match="retries is True"):
        await pool.call(visit, retries=True)
    assert pool.workers() == before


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
    assert sum(worker.calls for worker in pool.workers()) == 1  # it is still cleaning up


@on_asyncio
async def test_a_cancel_at_any_moment_leaves_nothing_running(pool, gate):
    for moment in range(40):
        with anyio.move_on_after(moment * 0.0002):
            await pool.call(held, gate, np.zeros(moment % 2 << 15))  # large ones travel apart
        await until(lambda: not any(worker.calls for worker in pool.workers()))
    await pool.call(visit)
    await until(lambda: not any(worker.calls for worker in pool.workers()))
    assert len(gate.pids("cancelled")) == len(gate.pids("entered")) > 0


async def test_a_cancel_in_the_worker_reaches_the_caller(pool, anyio_backend_name):
    async def await_cancelled(gpu, state):
        future = gpu.zeros(4)
        future.cancel()
        await future

    kind = concurrent.futures.CancelledError if anyio_backend_name == "trio" else None
    with pytest.raises(kind or asyncio.CancelledError, match="cancelled in its"):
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
    """Eight held calls on each worker, of which four may be retried."""
    calls = []
    for retries in (0, 1):
        calls += [
            asyncio.create_task(pool.call(held, gate, value, retries=retries))
            for value in range(len(calls), len(calls) + 8)
        ]
        await gate.reached(count=len(calls))
    return calls


async def check_recovery(pool, gate, calls, before, victim, kind):
    await gate.reached(count=20)  # the victim's four retries have reached a worker
    gate.open()
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert sum(isinstance(each, kind) for each in outcomes[:8]) == 4
    assert sum(each == 3 * value for value, each in enumerate(outcomes[:8])) == 4
    assert outcomes[8:] == [3.0 * value for value in range(8, 16)]
    assert len(gate.pids()) == 20

    while not all(worker.ready for worker in pool.workers()):  # service goes on meanwhile
        assert (await pool.call(visit))[0] != victim
        await anyio.sleep(0.05)
    await until(lambda: not alive(victim))
    after = pool.workers()
    for old, new in zip(before, after, strict=True):
        replaced = old.pid == victim
        assert (new.pid != old.pid, new.restarts - old.restarts) == (replaced, replaced)
    visits = {(await pool.call(visit))[:2] for _ in after}
    assert visits == {(worker.pid, worker.pid) for worker in after}


@on_asyncio
async def test_a_worker_that_is_killed_under_load_is_replaced(pool, gate, caplog):
    calls, before = await load(pool, gate), pool.workers()
    os.kill(victim := before[1].pid, signal.SIGKILL)
    await check_recovery(pool, gate, calls, before, victim, aiogpu.WorkerLost)
    assert re.search(rf"Replacing \w+ {victim}", caplog.text)


@on_asyncio
async def test_no_thread_can_see_a_successor_with_its_predecessors_count(pool, caplog):
    old, seen = pool.workers()[0], set()

    def look(frame, event, arg):
        """Looks between any two lines of the supervisor, as another thread might."""
        if frame.f_code.co_filename != supervisor.__file__:
            return None
        worker = pool.workers()[0]
        seen.add((worker.pid == old.pid, worker.restarts - old.restarts))
        return look

    async def trace(function):
        sys.settrace(function)

    pool._start(trace(look)).result()
    try:
        os.kill(old.pid, signal.SIGKILL)
        await until(lambda: pool.workers()[0].pid != old.pid)
    finally:
        pool._start(trace(None)).result()
    assert seen == {(True, 0), (False, 1)}


@on_asyncio
async def test_a_worker_that_faults_under_load_is_replaced(pool, gate, caplog):
    calls, before = await load(pool, gate), pool.workers()
    with pytest.raises(aiogpu.DeviceFault, match="trap"):
        await pool.call(trap, gate)
    (victim,) = gate.pids("trapped")
    await check_recovery(pool, gate, calls, before, victim, aiogpu.DeviceFault)
    assert "faulted" in caplog.text


@on_asyncio
async def test_retries_end_and_calls_then_wait_for_a_new_worker(pool, gate, caplog):
    async def trap_in_a_group(gpu, state):
        async with asyncio.TaskGroup() as group:
            group.create_task(trap(gpu, state, gate))

    with pytest.raises(ExceptionGroup) as caught:
        await pool.call(trap_in_a_group, retries=1)
    assert caught.group_contains(aiogpu.DeviceFault)
    assert sorted(gate.pids("trapped")) == sorted(worker.pid for worker in pool.workers())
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
    assert re.search(rf"Replacing \w+ {victim}", caplog.text)
