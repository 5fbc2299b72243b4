"""Which thread and stream a call gets, and what it holds meanwhile."""

import gc
import threading
import weakref

import anyio
import numpy as np
import pytest
from support.arrays import library_of
from support.polling import DEADLINE, until
from support.tasks import results_of

import aiogpu
from aiogpu._devices.cpu.device import CpuDevice

pytestmark = pytest.mark.anyio


def place(gpu):
    stream = gpu.device == "cpu" or library_of(gpu).cuda.get_current_stream().ptr
    return threading.get_ident(), stream


async def block_together(target, count):
    barrier = threading.Barrier(count, timeout=DEADLINE)
    return sorted(await results_of(target.run(barrier.wait) for _ in range(count)))


async def test_calls_that_block_overlap_and_hold_no_stream(device):
    async with aiogpu.Runtime(device, max_streams=1) as gpu:
        began, finish = [], threading.Event()
        blocked = [gpu.run(lambda: began.append(1) or finish.wait(DEADLINE)) for _ in range(4)]
        try:
            with anyio.fail_after(DEADLINE / 4):
                await until(lambda: len(began) == 4)
                assert (await gpu.download(await gpu.upload(np.arange(3)))).tolist() == [0, 1, 2]
                async with gpu.stream() as stream:
                    await stream.zeros(1)
        finally:
            finish.set()
        assert await results_of(blocked) == [True] * 4


async def test_calls_go_back_to_the_thread_and_stream_that_were_warmed(gpu, busy):
    warmed = await gpu.run(place, gpu)
    assert await block_together(gpu, 4) == [0, 1, 2, 3]
    assert {await gpu.run(place, gpu) for _ in range(30)} == {warmed}


async def test_a_lease_keeps_a_thread_and_a_stream_of_its_own(gpu, busy):
    shared = await gpu.run(place, gpu)
    await block_together(gpu, 4)
    async with gpu.stream() as first, gpu.stream() as second:
        leases = [first, second] * 10
        places = await results_of(each.run(place, gpu) for each in leases)
    assert places == places[:2] * 10
    threads, streams = zip(shared, *places[:2], strict=True)
    assert len(set(threads)) == 3
    assert gpu.device == "cpu" or len(set(streams)) == 3


@pytest.mark.parametrize("method", ["run", "run_inline"])
@pytest.mark.parametrize("fails", [False, True], ids=["returns", "raises"])
async def test_arguments_are_released_without_the_garbage_collector(gpu, busy, method, fails):
    def use(x, nested):
        if fails:
            raise KeyError

    async def call(x, y):
        try:
            await getattr(gpu, method)(use, x, nested={"y": [aiogpu.Arg(y, access="read")]})
        except KeyError as error:
            error.__traceback__ = None  # whose frames rightly hold them
        return weakref.ref(x), weakref.ref(y)

    gc.disable()
    try:
        references = await call(await gpu.empty(4), await gpu.empty(4))
        with anyio.fail_after(DEADLINE / 12):
            await until(lambda: all(each() is None for each in references))
    finally:
        gc.enable()


@pytest.mark.parametrize("holder", ["argument", "closure", "default", "method", "nothing"])
async def test_only_what_may_block_is_dropped_on_another_thread(gpu, monkeypatch, holder):
    class Memory:
        def use(self, *_):
            pass

    def submit(memory, x):
        if holder == "closure":
            return gpu.run(lambda x: memory.use(), x)
        if holder == "default":
            return gpu.run(lambda x, memory=memory: None, x)
        if holder == "nothing":
            return gpu.run(lambda x, by: None, x, 0.5 * len(x))
        return gpu.run(memory.use, x) if holder == "method" else gpu.run(len, [memory, x])

    x, memory, threads, asked = await gpu.zeros(1), Memory(), [], []
    await gpu.drain()
    monkeypatch.setattr(gpu._engine.device, "drops_freely", lambda _: asked.append(True))
    weakref.finalize(memory, lambda: threads.append(threading.current_thread()))
    future = submit(memory, x)
    del memory
    await future
    await until(lambda: threads)
    is_held = holder != "nothing"
    assert (bool(asked), threads != [threading.current_thread()]) == (is_held, is_held)


async def test_timers_fire_beside_a_tight_loop_of_calls(device, monkeypatch):
    monkeypatch.setattr(CpuDevice, "cores_to_spin", 1)
    async with aiogpu.Runtime(device) as gpu:
        with anyio.move_on_after(0.05) as scope:
            for number in range(100_000):
                assert await gpu.run(abs, -number) == number
    assert scope.cancelled_caught
