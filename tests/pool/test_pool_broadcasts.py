"""Every worker of a pool has the same state, whatever becomes of a broadcast."""

import asyncio
import functools
import os
import signal

import numpy as np
import pytest
from support.polling import until

import aiogpu
from aiogpu._pool import snapshots
from aiogpu._pool.broadcasts import function_key
from aiogpu._pool.local.process import LocalProcess
from pool.calls import is_idle

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.slow,
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
]


async def setup(gpu):
    return []


async def history(gpu, notes):
    return notes


async def note(gpu, notes, value, gate=None, fails_in=()):
    notes.append(value if isinstance(value, str) else int(value.max()))
    if gate is not None and not gate.pids("open"):
        await gate.hold()
    if os.getpid() in fails_in:
        raise OSError("half of the weights are missing")
    return os.getpid()


async def other_note(gpu, notes, value):
    notes.append(value)


def pids(pool):
    return [each.pid for each in pool.workers()]


async def kill_the_first(pool):
    os.kill(victim := pids(pool)[0], signal.SIGKILL)
    await until(lambda: victim not in pids(pool))


async def test_a_new_worker_repeats_the_latest_of_each_function_in_order(make_pool, caplog):
    weights = np.full(snapshots.LARGEST_SNAPSHOT + 1, 7, "u1")
    async with make_pool(2, setup=setup) as pool:
        assert await pool.broadcast(note, "old") == pids(pool)
        await pool.broadcast(other_note, "other")
        await pool.broadcast(functools.partial(note, gate=None), weights)
        weights[:] = 0
        await kill_the_first(pool)
        assert await pool.broadcast(history) == [["other", 7], ["old", "other", 7]]


async def test_a_worker_that_died_just_before_it_is_reported_as_lost(device, monkeypatch, caplog):
    send = LocalProcess.call

    def kill_and_send(process, *request):
        monkeypatch.undo()
        process._popen.kill()
        process._popen.wait()
        send(process, *request)

    async with aiogpu.Pool(device, workers=1, setup=setup) as pool:
        assert len(await pool.broadcast(history)) == 2
        monkeypatch.setattr(LocalProcess, "call", kill_and_send)
        with pytest.raises(aiogpu.WorkerLost, match="holds in the other 1"):
            await pool.broadcast(note, "new")
        assert await pool.call(history) == ["new"]


async def test_a_takeover_brings_no_old_state_back(device, caplog):
    async with aiogpu.Pool(device, workers=1, setup=setup) as pool:
        worker, spare = await pool.broadcast(note, "new")
        assert pids(pool) == [worker]
        for _ in range(2):
            await kill_the_first(pool)
            assert await pool.call(history) == ["new"]
        assert pids(pool) not in ([worker], [spare])


async def test_a_worker_that_starts_during_a_cancelled_broadcast_gets_it(make_pool, gate, caplog):
    async def noted_setup(gpu):
        gate.note("set up")
        return []

    async with make_pool(2, setup=noted_setup) as pool:
        first = asyncio.create_task(pool.broadcast(note, "first", gate))
        await gate.reached(count=2)
        first.cancel()
        os.kill(victim := pids(pool)[0], signal.SIGKILL)
        await gate.reached("set up", 3)
        second = asyncio.create_task(pool.broadcast(other_note, "second"))
        gate.open()
        await second
        await until(lambda: victim not in pids(pool))
        assert await pool.broadcast(history) == [["first", "second"]] * 2


async def test_a_worker_in_which_it_fails_is_named_and_replaced(make_pool, caplog):
    async with make_pool(2, setup=setup) as pool:
        good, bad = pids(pool)
        with pytest.raises(aiogpu.AiogpuError, match=rf"other 1.*\n.*{bad}.*OSError") as caught:
            await pool.broadcast(note, "new", None, [bad])
        assert f"worker {good}" not in str(caught.value)
        assert isinstance(caught.value.__cause__, OSError)
        assert [each.ready and each.pid == bad for each in pool.workers()] == [False, False]
        await until(lambda: is_idle(pool))
        assert await pool.broadcast(history) == [["new"]] * 2
        assert pids(pool)[0] == good


async def test_one_that_fails_everywhere_leaves_the_earlier_state(make_pool, gate, caplog):
    async with make_pool(1, setup=setup) as pool:
        before = await pool.broadcast(note, "old")
        with pytest.raises(aiogpu.AiogpuError, match="TypeError"):
            await pool.broadcast(note)
        weights = np.zeros(snapshots.LARGEST_SNAPSHOT + 1, "u1")
        refilled = pool.broadcast(note, weights)
        weights[:] = 1
        with pytest.raises(aiogpu.AiogpuError, match="was changed before"):
            await refilled
        assert (pids(pool), is_idle(pool)) == (before, True)  # since fn never began

        with pytest.raises(aiogpu.AiogpuError, match="keeps its earlier state"):
            await pool.broadcast(note, "half", None, before)
        assert await pool.broadcast(history) == [["old"]]

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(pool._router._broadcasts, "_timeout", 0.05)
            with pytest.raises(aiogpu.AiogpuError, match="outlasted start_timeout"):
                await pool.broadcast(note, "endless", gate)
        assert await pool.call(history) == ["old"]


async def test_a_worker_that_cannot_repeat_one_never_serves(make_pool, gate, caplog):
    async def load(gpu, notes):
        if len(gate.pids("moved")) > len(gate.pids("put back")):
            raise FileNotFoundError("weights")
        notes.append("new")

    async with make_pool(1, setup=setup) as pool:
        await pool.broadcast(load)
        gate.note("moved")
        os.kill(pids(pool)[0], signal.SIGKILL)
        await until(lambda: "failed to repeat a broadcast" in str(pool.workers()[0].trouble))
        assert not pool.healthy
        gate.note("put back")
        assert await pool.call(history) == ["new"]


async def test_closures_of_one_def_are_one_function_unless_they_wrap_others():
    def closure(value):
        return lambda: value

    def decorated(fn):
        def wrapper():
            return fn(), wrapper

        return wrapper

    assert function_key(closure(1)) == function_key(functools.partial(closure(2)))
    assert function_key(decorated(note)) == function_key(decorated(note))
    functions = [note, history, decorated(note), decorated(history), lambda: 1, lambda: 2]
    assert len(set(map(function_key, functions))) == len(functions)
