"""A long run of launches with no `await` resolves earlier futures as it goes, and no more."""

import asyncio
import threading
import time
import weakref

import pytest
from support.arrays import uploaded
from support.kernels import MODULE, ONE_THREAD, nothing, put

import aiogpu

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["asyncio", ("asyncio", {"use_uvloop": True})], ids=["asyncio", "uvloop"])
def anyio_backend(request):
    return request.param


async def warm_up(gpu):
    """Only the launches of a loaded kernel resolve earlier futures."""
    await gpu.load(MODULE)
    await gpu.launch(nothing, **ONE_THREAD)


def wait_without_a_turn(future):
    deadline = time.monotonic() + 30
    while future.state in ("queued", "running"):
        assert time.monotonic() < deadline
        time.sleep(0.0001)


def launch_on_after(gpu, future):
    wait_without_a_turn(future)
    for _ in range(1000):
        gpu.launch(nothing, **ONE_THREAD)


async def test_only_futures_that_nobody_waits_for_are_resolved(gpu):
    await warm_up(gpu)
    x, called = await uploaded(gpu, 0), []
    gpu.launch(put, (x, 7), **ONE_THREAD)
    unwatched, watched = gpu.download(x), gpu.launch(put, (x, 8), **ONE_THREAD)
    watched.add_done_callback(called.append)
    launch_on_after(gpu, watched)
    assert (unwatched.result().tolist(), watched.done()) == ([7], False)
    await watched
    assert called == [watched]


async def test_a_producer_that_waits_for_room_still_yields(device):
    async with aiogpu.Runtime(device, max_pending=300) as gpu:
        await warm_up(gpu)
        turns = []
        asyncio.get_running_loop().call_soon(turns.append, "a turn")
        for _ in range(301):
            await gpu.wait_for_room()
            wait_without_a_turn(gpu.launch(nothing, **ONE_THREAD))
        assert turns == ["a turn"]


async def test_no_function_runs_and_no_failure_is_lost_inside_a_launch(gpu):
    calls = []

    def fail():
        calls.append("ran")
        raise KeyError("mine")

    await warm_up(gpu)
    failing = gpu.run_inline(fail)
    launch_on_after(gpu, gpu.launch(nothing, **ONE_THREAD))
    assert calls == []
    with pytest.raises(KeyError, match="mine"):
        await failing


@pytest.mark.parametrize("closing", [False, True])
async def test_what_only_the_work_kept_alive_is_dropped_off_the_loop(device, closing, monkeypatch):
    class Memory:
        pass

    def on_drop():
        threads.append(threading.current_thread())
        dropped.set()

    async with aiogpu.Runtime(device) as gpu:
        monkeypatch.setattr(gpu._engine.device, "drops_freely", lambda _: False)
        await warm_up(gpu)
        x, owner, threads, dropped = await uploaded(gpu, 0), Memory(), [], threading.Event()
        weakref.finalize(owner, on_drop)
        future = gpu.launch(put, (aiogpu.Pointer(x.data.ptr, 4, owner), 1), **ONE_THREAD)
        del owner
        wait_without_a_turn(future)
        for _ in range(1000):  # refused, so that nothing is pending afterwards
            with pytest.raises(aiogpu.ArgumentError):
                gpu.launch(put, (), **ONE_THREAD)
        assert future.done()
        if closing:
            await gpu.aclose()
        assert await asyncio.to_thread(dropped.wait, 30)
        assert threads != [threading.current_thread()]
