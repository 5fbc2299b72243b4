"""Library code through `run`, beside the threads that a program without aiogpu would use."""

import asyncio
import functools
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import torch

import aiogpu
from benchmarks import harness
from benchmarks.models import workloads

TASKS = 64
ROUNDS = 7


async def one_add(gpu, executor):
    x = await gpu.zeros(32)

    def add(x):
        cupy.add(x, 1, out=x)

    def add_and_wait():
        add(x)
        cupy.cuda.Stream.null.synchronize()

    ways = {
        "run": lambda: gpu.run(add, x),
        "run_inline": lambda: gpu.run_inline(add, x),
        "to_thread": lambda: asyncio.to_thread(add_and_wait),
        "executor": lambda: executor(add_and_wait),
    }
    idle = await harness.in_turns(ways, rounds=7, repeats=100)
    figures = {f"idle_loop.{name}.median_us": each * 1e6 for name, each in idle.items()}
    for name, way in ways.items():
        async with harness.background(harness.busy_slice):
            # A plain thread can wait most of a second for the GIL.
            elapsed = await harness.median_seconds(way, 30 if name.startswith("run") else 1, 0)
        figures[f"busy_loop.{name}.median_us"] = elapsed * 1e6
    return figures


async def minilm(gpu, executor):
    """Every way gets the same function, which takes and gives host arrays."""
    embed = workloads.minilm()
    shape = (TASKS, 1, workloads.TOKENS)
    ids = np.random.default_rng(0).integers(workloads.VOCABULARY, size=shape)
    requests = [functools.partial(workloads.plain_call, embed, [(x, x * 0 + 1)]) for x in ids]
    wanted = [request() for request in requests]

    async def crowd(call):
        results = await asyncio.gather(*map(call, requests))
        np.testing.assert_allclose(results, wanted, atol=1e-3)

    ways = {"run": gpu.run, "executor": executor}
    crowds = {name: functools.partial(crowd, call) for name, call in ways.items()}
    times = await harness.in_turns(crowds, ROUNDS)
    return {f"minilm.{name}.requests_per_s": TASKS / each for name, each in times.items()}


async def compare():
    torch.cuda.init()
    with ThreadPoolExecutor(1) as thread:
        executor = functools.partial(asyncio.get_running_loop().run_in_executor, thread)
        async with aiogpu.Runtime("cuda") as gpu:
            harness.settle_collector()
            return await one_add(gpu, executor) | await minilm(gpu, executor)


def measure():
    return asyncio.run(compare())


if __name__ == "__main__":
    harness.main(measure)
