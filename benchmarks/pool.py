"""What a call through `aiogpu.Pool` costs, and how soon a spare answers after a worker is lost."""

import asyncio
import contextlib
import logging
import multiprocessing
import os
import signal
import statistics
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import aiogpu
from benchmarks import harness, kernels
from benchmarks.harness import clock

GRACE = 0.05

faulty = aiogpu.Module(
    'extern "C" __global__ void write_to(long long address) { *(volatile int*)address = 1; }'
)


async def setup(gpu):
    await gpu.load(kernels.module)
    await gpu.load(faulty)
    await answer(gpu, None)


async def answer(gpu, state):
    x = np.zeros(32, "f4")
    await gpu.launch(kernels.increment, (x, x.size), size=x.size)
    assert x.min() == x.max() == 1


async def illegal_address(gpu, state):
    await gpu.launch(faulty["write_to"], (8,), grid=1, block=1)


async def fill_the_gpu(gpu, state):
    await gpu.launch(kernels.spin, (5_000_000_000,), grid=4096, block=256)


async def echo(gpu, state, value):
    return value


async def echoes(gpu, state, value):
    while True:
        yield value


async def an_item_beside_a_call(pool):
    async with contextlib.aclosing(pool.stream(echoes, None)) as stream:
        actions = {"item": lambda: anext(stream), "call": lambda: pool.call(echo, None)}
        medians = await harness.in_turns(actions, 3, 200)
    return {f"stream.{name}.median_us": seconds * 1e6 for name, seconds in medians.items()}


def plain_echo(value):
    return value


async def beside_an_executor(pool):
    loop, figures = asyncio.get_running_loop(), {}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        ways = {
            "aiogpu": lambda value: pool.call(echo, value),
            "executor": lambda value: loop.run_in_executor(executor, plain_echo, value),
        }
        for load, value, repeats in [
            ("empty", None, 200),
            ("1_mib", np.ones(1 << 20, "u1"), 10),
            ("64_mib", np.ones(64 << 20, "u1"), 1),
        ]:
            actions = {name: lambda way=way, value=value: way(value) for name, way in ways.items()}
            for name, seconds in (await harness.in_turns(actions, 3, repeats)).items():
                figures[f"{load}.{name}.median_us"] = seconds * 1e6
        for name, action in actions.items():
            figures[f"64_mib.{name}.stall_us"] = await harness.worst_stall(action) * 1e6
    return figures


async def fault(pool):
    start = clock()
    with contextlib.suppress(aiogpu.DeviceFault):
        await pool.call(illegal_address)
    return start


async def kill(pool):
    start = clock()
    os.kill(pool.workers()[0].pid, signal.SIGKILL)
    return start


async def overrun(pool):
    """Timed from the end of the grace. Until then the worker is in service, behind its kernel."""
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(pool.call(fill_the_gpu), 0.05)
    return clock() + GRACE


async def takeovers(pool):
    figures, renewals = {}, []
    for lose in (fault, kill, overrun):
        restarts = pool.workers()[0].restarts
        start = await lose(pool)
        await pool.call(answer, retries=1)
        figures[f"takeover.{lose.__name__}.time_ms"] = (clock() - start) * 1e3
        assert pool.workers()[0].restarts == restarts + 1
        slowest = 0.0
        while not pool.workers()[0].spares:
            slowest = max(slowest, await harness.seconds(lambda: pool.call(answer)))
            await asyncio.sleep(0.001)
        figures[f"takeover.{lose.__name__}.slowest_after_ms"] = slowest * 1e3
        renewals.append(clock() - start)
    return figures | {"new_spare.median_s": statistics.median(renewals)}


async def compare():
    logging.getLogger("aiogpu").setLevel(logging.ERROR)
    async with aiogpu.Pool("cuda", workers=1, setup=setup, grace=GRACE) as pool:
        harness.settle_collector()
        costs = await beside_an_executor(pool) | await an_item_beside_a_call(pool)
        return costs | await takeovers(pool)


def measure():
    return asyncio.run(compare())


if __name__ == "__main__":
    harness.main(measure)
