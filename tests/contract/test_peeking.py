"""Spinning for very short work must not cost other tasks, timers or timeouts their turn."""

import asyncio

import pytest

import aiogpu
from aiogpu._runtime import engine

pytestmark = pytest.mark.asyncio

module = aiogpu.Module('extern "C" __global__ void count(int* total) { ++*total; }')
ENOUGH = 200_000


@pytest.fixture(autouse=True)
def many_cores(monkeypatch):
    monkeypatch.setattr(engine, "usable_cores", lambda: 16)


async def launch_until(gpu, total, stop):
    for launched in range(ENOUGH):
        if stop():
            return launched
        await gpu.launch(module["count"], (total,), size=1, block=1)
    raise AssertionError("the loop never had a turn")


async def test_timers_and_other_tasks_run_beside_a_tight_loop_of_launches(device):
    async with aiogpu.Runtime(device) as gpu:
        await gpu.load(module)
        total = await gpu.zeros(1, "i4")

        async def sleeper():
            for _ in range(20):
                await asyncio.sleep(0.002)

        launched = await launch_until(gpu, total, asyncio.create_task(sleeper()).done)
        assert (await gpu.download(total))[0] == launched


async def test_a_timeout_ends_a_tight_loop_of_launches(device):
    async with aiogpu.Runtime(device) as gpu:
        await gpu.load(module)
        total = await gpu.zeros(1, "i4")
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.05):
                await launch_until(gpu, total, lambda: False)
        await gpu.drain()
        assert (await gpu.download(total))[0] == gpu.stats().kernels["count"].launches
