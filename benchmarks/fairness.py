"""How long one tenant's launch waits beside another's backlog."""

import asyncio
import random
import statistics

import aiogpu
from benchmarks import harness, kernels
from benchmarks.harness import clock

BACKLOG, DURATION, PROBES = 2000, 5_000_000, 15
BLOCK, THREADS_PER_MULTIPROCESSOR = 256, 2048
WIDTH = 32


async def waits(*, tagged, filling=False):
    async with aiogpu.Runtime() as gpu:
        await gpu.load(kernels.module)
        own = await gpu.zeros(WIDTH)
        blocks = gpu.properties.multiprocessors * THREADS_PER_MULTIPROCESSOR // BLOCK
        shape = {"grid": blocks if filling else 1, "block": BLOCK}
        await gpu.launch(kernels.spin, (DURATION,), **shape)
        began = clock()
        with aiogpu.tag("noisy" if tagged else None):
            backlog = [gpu.launch(kernels.spin, (DURATION,), **shape) for _ in range(BACKLOG)]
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


async def compare():
    harness.settle_collector()
    return (
        harness.named("no_tags", await waits(tagged=False))
        | harness.named("independent", await waits(tagged=True))
        | harness.named("filling", await waits(tagged=True, filling=True))
    )


def measure():
    return asyncio.run(compare())


if __name__ == "__main__":
    harness.main(measure)
