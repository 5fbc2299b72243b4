"""Spinning for very short work must not cost other tasks, timers or timeouts their turn."""

import asyncio
import contextvars
import selectors
import sys
import time

import pytest
from support.holding import opened
from support.kernels import count_slowly
from support.polling import until

import aiogpu
from aiogpu._devices.cpu.device import CpuDevice
from aiogpu._engine.cores import usable_cores

module = aiogpu.Module('extern "C" __global__ void count(int* total) { ++*total; }')
ENOUGH = 200_000


@pytest.fixture(autouse=True)
def spin_on_two_cores(monkeypatch):
    """The CPU device would want a third core for its streams, and CI may have none."""
    monkeypatch.setattr(CpuDevice, "cores_to_spin", 2)


@pytest.fixture(params=["auto", "spin"])
def wait(request):
    return request.param


async def launch_until(gpu, total, stop):
    for launched in range(ENOUGH):
        if stop():
            return launched
        await gpu.launch(module["count"], (total,), size=1, block=1)
    raise AssertionError("the loop never had a turn")


@pytest.mark.asyncio
async def test_timers_and_other_tasks_run_beside_a_tight_loop_of_launches(device, wait):
    async with aiogpu.Runtime(device, wait=wait) as gpu:
        await gpu.load(module)
        total = await gpu.zeros(1, "i4")

        async def sleeper():
            for _ in range(20):
                await asyncio.sleep(0.002)

        launched = await launch_until(gpu, total, asyncio.create_task(sleeper()).done)
        assert (await gpu.download(total))[0] == launched


@pytest.mark.asyncio
async def test_a_timeout_ends_a_tight_loop_of_launches(device, wait):
    async with aiogpu.Runtime(device, wait=wait) as gpu:
        await gpu.load(module)
        total = await gpu.zeros(1, "i4")
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.05):
                await launch_until(gpu, total, lambda: False)
        await gpu.drain()
        assert (await gpu.download(total))[0] == gpu.stats().kernels["count"].launches


def run_to_the_end(loop, task):
    try:
        return loop.run_until_complete(asyncio.wait_for(task, 10))
    finally:
        loop.close()


@pytest.mark.asyncio
async def test_an_await_overtakes_no_callback_of_earlier_work(device, wait):
    async with aiogpu.Runtime(device, wait=wait) as gpu:
        total, called = await gpu.zeros(1, "i4"), []
        for _ in range(200):
            both = [gpu.launch(module["count"], (total,), size=1, block=1) for _ in range(2)]
            for future in both:
                future.add_done_callback(called.append)
            await both[1]
            assert called == both
            called.clear()


def test_on_fault_is_apart_from_the_request_whose_await_finds_the_fault(caplog):
    trap = aiogpu.Module('extern "C" __global__ void trap() { __trap(); }')
    request = contextvars.ContextVar("request", default=None)
    seen = []

    def on_fault(_):
        seen.append(request.get())
        sys.exit(3)

    async def serve():
        async with aiogpu.Runtime("cpu", on_fault=on_fault) as gpu:
            await gpu.load(trap)
            request.set("a user's")
            future = gpu.launch(trap["trap"], grid=1, block=1)
            try:
                for _ in range(100 * ENOUGH):  # as `await` does when the news comes soon enough
                    gpu._engine.collect()
                    if future.done():
                        break
                await future
            except BaseException as error:  # as a server does
                seen.append(type(error))
            await asyncio.sleep(0)

    loop = asyncio.new_event_loop()
    task = loop.create_task(serve())
    with pytest.raises(SystemExit, match="3"):
        loop.run_until_complete(task)
    run_to_the_end(loop, task)
    assert seen == [None, aiogpu.DeviceFault]
    assert "cpu faulted" in caplog.text


def test_an_interrupt_while_a_future_is_resolved_is_not_lost():
    class Loop(asyncio.SelectorEventLoop):
        def call_soon(self, callback, *args, context=None):
            if callback is print:
                raise KeyboardInterrupt  # as a signal's handler may
            return super().call_soon(callback, *args, context=context)

    async def serve():
        async with aiogpu.Runtime("cpu") as gpu:
            total = await gpu.zeros(1, "i4")
            gpu.launch(module["count"], (total,), size=1, block=1).add_done_callback(print)

    loop = Loop()
    loop.set_debug(True)  # or the callback would be run without being scheduled
    task = loop.create_task(serve())
    try:
        with pytest.raises(KeyboardInterrupt):
            loop.run_until_complete(task)
    finally:
        run_to_the_end(loop, task)


@pytest.mark.asyncio
async def test_a_forgotten_await_is_named_as_such(device):
    async with aiogpu.Runtime(device) as gpu:
        await gpu.load(module)
        total = await gpu.zeros(1, "i4")
        for future in (gpu.copy(total, out=total), gpu.zeros(1, "i4")):
            with pytest.raises(aiogpu.ArgumentError, match=r"type LaunchFuture.*Await it first"):
                gpu.launch(module["count"], (future,), size=1)
            with pytest.raises(aiogpu.ArgumentError, match=r"type LaunchFuture.*Await it first"):
                gpu.download(future)
            with pytest.raises(aiogpu.ArgumentError, match="is a LaunchFuture, not a CuPy"):
                gpu.wait(future)


def count_sleeps(main):
    """Runs `main`, and gives it a list that grows whenever the loop goes to sleep."""

    class Selector(selectors.DefaultSelector):
        def select(self, timeout=None):
            if timeout != 0:
                sleeps.append(timeout)
            return super().select(timeout)

    sleeps = []
    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(Selector())) as runner:
        runner.run(main(sleeps))


def test_the_loop_sleeps_through_a_long_kernel_unless_told_to_spin(device, wait):
    async def main(sleeps):
        async with aiogpu.Runtime(device, wait=wait) as gpu:
            total = await gpu.zeros(1, "i4")
            await gpu.launch(count_slowly, (total, 20_000_000), size=1, block=1)
            sleeps.clear()
            for _ in range(launches):
                await gpu.launch(count_slowly, (total, 20_000_000), size=1, block=1)
            if wait == "spin" and usable_cores() > 1:
                assert sleeps == []
            else:
                assert 0 < len(sleeps) <= 6 * launches  # it is woken a few times as the end nears
            sleeps.clear()
            await asyncio.sleep(0.1)
            assert sleeps, "the loop goes on spinning with nothing pending"

    launches = 10
    count_sleeps(main)


def test_two_runtimes_let_the_loop_sleep_once_it_is_no_longer_busy(device):
    async def main(sleeps):
        async with opened(device) as (_, first), opened(device) as (_, second):
            asyncio.get_running_loop().call_soon(time.sleep, 0.001)
            first.hold(), second.hold()
            sleeps.clear()
            await until(lambda: sleeps)

    count_sleeps(main)


@pytest.mark.parametrize("wait", ["sleep", None, True, ["spin"]])
def test_an_unknown_way_to_wait_is_refused(wait):
    with pytest.raises(aiogpu.ArgumentError, match=r'wait is .*Use "auto" or "spin"'):
        aiogpu.Runtime(wait=wait)
