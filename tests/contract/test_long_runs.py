"""A long run of launches with no `await` resolves earlier futures as it goes, and no more."""

import asyncio
import threading
import time
import weakref

import pytest
from scheduling_kernels import MODULE, ONE, ints, nothing, put

import aiogpu

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["asyncio", ("asyncio", {"use_uvloop": True})], ids=["asyncio", "uvloop"])
def anyio_backend(request):
    return request.param


@pytest.fixture(autouse=True)
async def loaded(gpu):
    await gpu.load(MODULE)
    await gpu.launch(nothing, **ONE)


def launch_on_after(gpu, future):
    """Wait for the work to end, and launch a lot more, without giving the loop a turn."""
    deadline = time.monotonic() + 30
    while future.state in ("queued", "running"):
        assert time.monotonic() < deadline
        time.sleep(0.001)
    for _ in range(1000):
        gpu.launch(nothing, **ONE)


async def test_a_future_is_resolved_but_its_callbacks_wait_for_the_loop(gpu):
    x, called = await ints(gpu, 0), []
    gpu.launch(put, (x, 7), **ONE)
    future = gpu.download(x)
    future.add_done_callback(called.append)
    launch_on_after(gpu, future)
    assert (future.result().tolist(), called) == ([7], [])
    await asyncio.sleep(0)
    assert called == [future]


async def test_no_function_runs_and_no_failure_is_lost_inside_a_launch(gpu):
    calls = []

    def fail():
        calls.append("ran")
        raise KeyError("mine")

    failing = gpu.run_inline(fail)
    launch_on_after(gpu, gpu.launch(nothing, **ONE))
    assert calls == []
    with pytest.raises(KeyError, match="mine"):
        await failing


async def test_what_only_the_work_kept_alive_is_still_dropped_off_the_loop(gpu, monkeypatch):
    class Memory:
        pass

    monkeypatch.setattr(gpu._engine.device, "drops_freely", lambda _: False)
    x, owner, threads, dropped = await ints(gpu, 0), Memory(), [], threading.Event()
    weakref.finalize(owner, lambda: (threads.append(threading.current_thread()), dropped.set()))
    address = x.ctypes.data if gpu.device == "cpu" else x.data.ptr
    future = gpu.launch(put, (aiogpu.Pointer(address, 4, owner), 1), **ONE)
    del owner
    launch_on_after(gpu, future)
    assert future.done()
    assert await asyncio.to_thread(dropped.wait, 30)
    assert threads != [threading.current_thread()]
