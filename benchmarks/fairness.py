"""How long one tenant's launch waits beside another's backlog, and what a tag costs."""

import asyncio
import random
import statistics

import aiogpu
from benchmarks import harness, kernels
from benchmarks.harness import clock

BACKLOG, DURATION, PROBES = 2000, 5_000_000, 15
BLOCK, THREADS_PER_MULTIPROCESSOR = 256, 2048
CHAINS, SUBMITTED, WIDTH = 64, 5000, 32


async def waits(*, tagged, chains=False, filling=False):
    async with aiogpu.Runtime() as gpu:
        await gpu.load(kernels.module)
        buffers = list(await gpu.zeros((CHAINS + 1, WIDTH)))
        own = buffers.pop()
        blocks = gpu.properties.multiprocessors * THREADS_PER_MULTIPROCESSOR // BLOCK
        shape = {"grid": blocks if filling else 1, "block": BLOCK}
        await gpu.launch(kernels.spin, (DURATION,), **shape)
        began = clock()
        with aiogpu.tag("noisy" if tagged else None):
            backlog = []
            for index in range(BACKLOG):
                writes = [buffers[index % len(buffers)]] if chains else []
                args = (aiogpu.Arg(DURATION, writes=writes),)
                backlog.append(gpu.launch(kernels.spin, args, **shape))
        times, rng, end = [], random.Random(0), clock() + 0.3
        while len(times) < PROBES and clock() < end and not backlog[-1].done():
            await asyncio.sleep(rng.uniform(0.001, 0.006))
            start = clock()
            with aiogpu.tag("quiet" if tagged else None):
                await gpu.launch(kernels.increment, (own, WIDTH), size=WIDTH)
            times.append(clock() - start)
        rate = sum(each.done() for each in backlog) / (clock() - began)
        for future in reversed(backlog):
            future.cancel()
    return {
        "median_ms": statistics.median(times) * 1e3,
        "worst_ms": max(times) * 1e3,
        "backlog_per_s": rate,
    }


async def submit_cost(gpu, buffer, name):
    with aiogpu.tag(name):
        start = clock()
        for _ in range(SUBMITTED):
            gpu.launch(kernels.increment, (buffer, WIDTH), size=WIDTH)
        seconds = clock() - start
    await gpu.drain()
    return seconds / SUBMITTED * 1e6


async def compare():
    async with aiogpu.Runtime() as gpu:
        await gpu.load(kernels.module)
        buffer = await gpu.zeros(WIDTH)
        harness.settle_collector()
        samples = {"untagged": [], "tagged": []}
        for key in [*samples] * 9:
            samples[key].append(await submit_cost(gpu, buffer, "a" if key == "tagged" else None))
        figures = {f"submit.{key}.us": statistics.median(each) for key, each in samples.items()}
    scenes = {
        "no_tags": {"tagged": False},
        "independent": {"tagged": True},
        "chains": {"tagged": True, "chains": True},
        "filling": {"tagged": True, "filling": True},
        "filling_chains": {"tagged": True, "filling": True, "chains": True},
    }
    for scene, options in scenes.items():
        figures |= {f"{scene}.{name}": each for name, each in (await waits(**options)).items()}
    return figures


def measure():
    return asyncio.run(compare())


if __name__ == "__main__":
    harness.main(measure)
