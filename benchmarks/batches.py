"""Batches and graphs, against launching one kernel at a time."""

import asyncio
import itertools

import cupy
import numpy as np

import aiogpu
from benchmarks import harness, kernels, peers

WIDTH, BATCH, GRAPH = 32, 256, 20
BUFFER_SETS, OVERLAPPED = 7, 10


async def compare():
    async with aiogpu.Runtime("cuda") as gpu:
        await gpu.load(kernels.module)
        memory = cupy.zeros((BUFFER_SETS, BATCH, WIDTH), "f4")
        # Each batch has other buffers than the one before, so every node must be updated.
        fresh = itertools.cycle([list(buffers) for buffers in memory])
        streams, poll = peers.make_streams(), peers.polling(0)
        raw, width, kernel = kernels.cupy_kernel("increment"), np.int32(WIDTH), kernels.increment
        launches = 0

        def take():
            nonlocal launches
            launches += BATCH
            return next(fresh)

        def polled(index, buffer):
            stream = streams[index % peers.STREAMS]
            raw((1,), (WIDTH,), (buffer, width), stream=stream)
            return poll(stream)

        def batch(ordered):
            bound = [kernel.bind((buffer, WIDTH), size=WIDTH) for buffer in take()]
            return gpu.launch_batch(bound, ordered=ordered)

        async def overlapped():
            """Binds each batch while the one before it runs."""
            running = batch(False)
            for _ in range(OVERLAPPED - 1):
                running, previous = batch(False), running
                await previous
            await running

        cupy.cuda.Device().synchronize()
        harness.settle_collector()
        times = await harness.in_turns(
            {
                "poll_0": lambda: asyncio.gather(*map(polled, range(BATCH), take())),
                "aiogpu": lambda: batch(True),
                "aiogpu_unordered": lambda: batch(False),
                "aiogpu_two_in_flight": overlapped,
            },
            rounds=5,
            repeats=20,
        )
        times["aiogpu_two_in_flight"] /= OVERLAPPED
        figures = {f"batch.{name}.kernels_per_s": BATCH / each for name, each in times.items()}

        buffer = memory[0, 0]
        graph = await gpu.record([kernel.bind((buffer, WIDTH), size=WIDTH)] * GRAPH)

        async def with_cupy():
            nonlocal launches
            launches += GRAPH
            for _ in range(GRAPH):
                raw((1,), (WIDTH,), (buffer, width), stream=streams[0])
            streams[0].synchronize()

        def replay():
            nonlocal launches
            launches += GRAPH
            return graph.replay()

        times = await harness.in_turns({"blocking": with_cupy, "aiogpu": replay}, 5, 200)
        assert memory.get().sum(dtype="f8") == launches * WIDTH
        return figures | {f"graph.{name}.median_us": each * 1e6 for name, each in times.items()}


def measure():
    return asyncio.run(compare())


if __name__ == "__main__":
    harness.main(measure)
