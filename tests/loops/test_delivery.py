"""Results reach their futures and callbacks, whatever is raised on the way."""

import asyncio
import contextvars
import itertools
import sys
import time
from pathlib import Path

import pytest
import trio
from support.holding import opened
from support.kernels import MODULE, ONE_THREAD, nothing
from support.polling import DEADLINE, block_until
from support.process_scenarios import answer

import aiogpu

PACKAGE = str(Path(aiogpu.__file__).parent)


class Alarm(Exception):
    pass


def finished_together(gpu, count=10):
    """Futures that the loop's next turn will resolve all at once."""
    futures = [gpu.launch(nothing, **ONE_THREAD) for _ in range(count)]
    block_until(lambda: all(each.state == "finished" for each in futures))
    return futures


def raise_in_call(number):
    """As a signal's handler may, when one of the package's functions begins."""
    calls = itertools.count()

    def hook(frame, event, _):
        in_package = frame.f_code.co_filename.startswith(PACKAGE)
        # Python reports what a generator raises while it is being collected, and carries on.
        is_generator = frame.f_code.co_name == "<genexpr>"
        if event == "call" and in_package and not is_generator and next(calls) == number:
            raised.append(frame.f_code.co_name)
            raise Alarm

    raised = []
    sys.setprofile(hook)
    return raised


@pytest.mark.asyncio
async def test_an_exception_at_any_point_of_delivery_is_reported_and_loses_nothing():
    reported, places = [], set()
    asyncio.get_running_loop().set_exception_handler(lambda _, c: reported.append(c["exception"]))
    async with opened("cpu") as (gpu, latch):
        held = latch.hold(priority="low")
        for number in itertools.count():
            dropped = gpu.launch(nothing, **ONE_THREAD, after=held)
            failed = gpu.launch(nothing, **ONE_THREAD, after=dropped)
            dropped.cancel()
            futures = [failed, *finished_together(gpu)]
            raised = raise_in_call(number)
            _, waiting = await asyncio.wait(futures, timeout=DEADLINE)
            sys.setprofile(None)
            await asyncio.wait_for(gpu.launch(nothing, **ONE_THREAD), DEADLINE)
            assert not waiting
            assert isinstance(failed.exception(), aiogpu.DependencyError)
            assert [type(each) for each in reported] == [Alarm] * len(raised)
            if not raised:
                break
            reported.clear()
            places.update(raised)
    assert len(places) >= 5


def test_an_exception_while_a_callback_is_scheduled_is_reported():
    class Loop(asyncio.SelectorEventLoop):
        def call_soon(self, callback, *args, context=None):
            if armed and callback is print:
                raise armed.pop()
            return super().call_soon(callback, *args, context=context)

    async def main():
        asyncio.get_running_loop().set_exception_handler(lambda _, c: seen.append(c["exception"]))
        async with aiogpu.Runtime("cpu") as gpu:
            await gpu.load(MODULE)
            for future in finished_together(gpu):
                future.add_done_callback(print)
            armed.append(alarm)
            await asyncio.wait_for(gpu.drain(), DEADLINE)

    armed, seen, alarm = [], [], Alarm()
    with asyncio.Runner(loop_factory=Loop, debug=True) as runner:
        runner.run(main())
    assert seen == [alarm]


@pytest.mark.asyncio
async def test_many_callbacks_run_once_each_in_their_own_contexts(device):
    def callback(future):
        seen.append((futures.index(future), index.get(), future.result()))
        if len(seen) == 3:
            raise Alarm

    index, seen, reported = contextvars.ContextVar("index"), [], []
    asyncio.get_running_loop().set_exception_handler(lambda _, c: reported.append(c["exception"]))
    async with opened(device, max_streams=1) as (gpu, _):
        futures = finished_together(gpu)
        for number, future in enumerate(futures):
            index.set(number)
            future.add_done_callback(callback)
        await gpu.drain()
    assert seen == [(number, number, None) for number in range(len(futures))]
    assert [type(each) for each in reported] == [Alarm]


@pytest.mark.asyncio
async def test_callbacks_run_in_the_order_of_their_futures_however_many_each_has(device):
    seen, expected = [], []
    async with opened(device, max_streams=1) as (gpu, _):
        for number, future in enumerate(finished_together(gpu)):
            for each in range(1 + number % 3):
                future.add_done_callback(lambda _, name=(number, each): seen.append(name))
                expected.append((number, each))
        await gpu.drain()
    assert seen == expected


@pytest.mark.asyncio
async def test_a_task_that_closes_the_runtime_as_it_resumes_leaves_no_other_waiting():
    async def close_after(future):
        await future
        await gpu.aclose()

    async with aiogpu.Runtime("cpu", max_streams=1) as gpu:
        await gpu.load(MODULE)
        first, *rest = finished_together(gpu)
        await asyncio.wait_for(asyncio.gather(close_after(first), *rest), DEADLINE)
    assert all(each.state == "finished" for each in rest)


def test_debug_mode_blames_the_task_for_a_slow_step(caplog):
    async def slow_task():
        asyncio.get_running_loop().slow_callback_duration = 0.01
        async with opened("cpu") as (gpu, _):
            await finished_together(gpu, 1)[0]
            caplog.clear()
            time.sleep(0.02)
            await asyncio.sleep(0)
            assert "slow_task" in caplog.text

    asyncio.run(slow_task(), debug=True)


def test_an_exit_from_one_callback_leaves_the_others_to_run():
    def callback(future):
        seen.append(future)
        if len(seen) == 3:
            sys.exit(3)

    async def main():
        async with opened("cpu") as (gpu, _):
            for future in finished_together(gpu):
                future.add_done_callback(callback)
            await gpu.drain()

    seen = []
    with asyncio.Runner() as runner:
        task = runner.get_loop().create_task(main())
        with pytest.raises(SystemExit, match="3"):
            runner.get_loop().run_until_complete(task)
        assert len(seen) == 3
        runner.get_loop().run_until_complete(task)
    assert len(set(seen)) == len(seen) == 10


@pytest.mark.anyio
async def test_a_future_is_a_launch_future_on_every_loop(gpu):
    future = gpu.launch(nothing, **ONE_THREAD)
    assert isinstance(future, aiogpu.LaunchFuture)
    assert not isinstance(await future, aiogpu.LaunchFuture)


def test_trio_as_a_guest_of_asyncio(device, monkeypatch):
    async def guest():
        async with aiogpu.Runtime(device) as gpu:
            await gpu.launch(nothing, **ONE_THREAD)
        return await answer(), await aiogpu.current_runtime()

    async def host():
        loop = asyncio.get_running_loop()
        done = loop.create_future()
        trio.lowlevel.start_guest_run(
            guest,
            run_sync_soon_threadsafe=loop.call_soon_threadsafe,
            done_callback=done.set_result,
            host_uses_signal_set_wakeup_fd=True,
        )
        return (await answer(), await aiogpu.current_runtime()), (await done).unwrap()

    monkeypatch.setenv("AIOGPU_DEVICE", device)
    (first, hosts), (second, guests) = asyncio.run(host())
    assert (first, second) == (42, 42)
    assert hosts is not guests
