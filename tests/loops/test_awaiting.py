"""`await` takes a native path through a LaunchFuture, which must mean what asyncio's own does."""

import asyncio
import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
from support.holding import hold, opened
from support.kernels import ONE_THREAD, nothing

import aiogpu


@pytest.mark.asyncio
@pytest.mark.parametrize("value", [None, (), (1, 2), 0, StopIteration(3), ValueError])
async def test_any_value_comes_back_as_it_is_and_as_often_as_it_is_awaited(device, value):
    async with aiogpu.Runtime(device) as gpu:
        future = gpu.run(lambda: value)
        assert [await future, await future] == [value, value]


@pytest.mark.asyncio
async def test_a_wrapper_may_drive_the_await_by_hand(device):
    async with opened(device) as (_, latch):
        future = await hold(latch)
        steps = future.__await__()
        assert steps.send(None) is future
        with pytest.raises(KeyError):
            steps.throw(KeyError())


@pytest.mark.asyncio
async def test_anext_with_a_default_passes_errors_and_timeouts_on(device):
    class Results:
        def __anext__(self):
            return futures.pop()

    async with opened(device) as (gpu, latch):
        futures = [await hold(latch), gpu.run(lambda: {}["missing"]), gpu.run(lambda: 5)]
        assert await anext(Results(), None) == 5
        with pytest.raises(KeyError):
            await anext(Results(), None)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01):
                await anext(Results(), None)


@pytest.mark.asyncio
async def test_a_coroutine_that_is_dropped_in_an_await_is_collected(device):
    async def wait(future):
        await future

    async with opened(device) as (_, latch):
        future = await hold(latch)
        future.waiter = coroutine = wait(future)
        assert coroutine.send(None) is future
        future.cancel()
        latch.release()
        await future.settled()
        reference = weakref.ref(coroutine)
        del future, coroutine
        gc.collect()
        assert reference() is None


@pytest.mark.asyncio
async def test_a_task_resumes_without_a_callback_of_the_loop(device, monkeypatch):
    """Otherwise the pump has not recognized this Python's futures, and each result costs more."""
    loop, scheduled = asyncio.get_running_loop(), []
    call_soon = loop.call_soon

    def noting(callback, *args, **options):
        scheduled.extend(args)
        return call_soon(callback, *args, **options)

    async with opened(device) as (_, latch):
        future = await hold(latch)
        monkeypatch.setattr(loop, "call_soon", noting)
        loop.call_later(0.01, latch.release)
        await future
    assert future not in scheduled


@pytest.mark.asyncio
async def test_a_removed_callback_is_not_run_and_the_rest_keep_their_order(device):
    async with aiogpu.Runtime(device) as gpu:
        future, seen = gpu.launch(nothing, **ONE_THREAD), []
        callbacks = [lambda _, i=i: seen.append(i) for i in range(4)]
        for each in callbacks[:3]:
            future.add_done_callback(each)
        future.remove_done_callback(callbacks[0])
        future.add_done_callback(callbacks[3], context=None)
        await future
    assert seen == [1, 2, 3]


@pytest.mark.parametrize("is_patched_first", [True, False])
def test_futures_and_tasks_may_be_those_written_in_python(is_patched_first):
    """nest_asyncio puts them in place of the native ones."""
    patch = """
asyncio.Future = asyncio.futures.Future = asyncio.futures._PyFuture
asyncio.Task = asyncio.tasks.Task = asyncio.tasks._PyTask
asyncio.current_task = getattr(asyncio.tasks, "_py_current_task", asyncio.current_task)
"""
    program = f"""
import asyncio
{patch if is_patched_first else ""}
import aiogpu
{patch}
async def main():
    async with aiogpu.Runtime("cpu") as gpu:
        arrays = await asyncio.gather(*(gpu.zeros(2, "i4") for _ in range(200)))
        await gpu.fill(arrays[0], 7)
        print(await gpu.download(arrays[0]))
asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (f"{np.array([7, 7])}\n", "")
