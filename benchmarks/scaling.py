"""The cost of a launch as the backlog grows, and in a process held to one or two cores."""

import asyncio
import contextlib
import os
import statistics

import aiogpu
from aiogpu.testing import Latch
from benchmarks import awaiting, harness, kernels
from benchmarks.harness import clock

WIDTH = 32
BACKLOGS = (1000, 10_000, 100_000)


async def backlog_costs():
    async with aiogpu.Runtime("cuda", max_pending=max(BACKLOGS) + 1) as gpu:
        await gpu.load(kernels.module)
        memory = await gpu.zeros((2, max(BACKLOGS), WIDTH))
        inputs, outputs = list(memory[0]), list(memory[1])
        harness.settle_collector()

        async def cost(sources):
            async with Latch(gpu) as latch:
                latch.hold(writes=[memory])  # so that all of them are pending at once
                start = clock()
                for source, output in zip(sources, outputs, strict=False):
                    gpu.launch(kernels.accumulate, (source, output, WIDTH), size=WIDTH)
                queued = clock()
            await gpu.drain()
            return (queued - start) / len(sources), (clock() - queued) / len(sources)

        figures = {}
        for count in BACKLOGS:
            for name, sources in (("distinct", inputs[:count]), ("shared", inputs[:1] * count)):
                submit, drain = zip(*[await cost(sources) for _ in range(3)], strict=True)
                figures[f"backlog.{name}.{count}.submit_us"] = statistics.median(submit) * 1e6
                figures[f"backlog.{name}.{count}.drain_us"] = statistics.median(drain) * 1e6
        return figures


@contextlib.contextmanager
def held_to(cores):
    """Threads that start inside inherit the limit, and those that exist are given it."""
    everything = os.sched_getaffinity(0)

    def apply(allowed):
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), allowed)

    apply(sorted(everything)[-cores:])
    try:
        yield
    finally:
        apply(everything)


def measure():
    figures = asyncio.run(backlog_costs())
    for cores in (1, 2):
        with held_to(cores):
            ways = ("poll_0", "thread_blocking", "aiogpu")
            found = asyncio.run(awaiting.compare(ways, ("round_trip", "tasks", "busy_loop")))
        figures |= {f"cores_{cores}.{key}": value for key, value in found.items()}
    return figures


if __name__ == "__main__":
    harness.main(measure)
