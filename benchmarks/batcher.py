"""Requests that each need one small kernel: unbatched, through Batcher, and through `batched`."""

import asyncio
import contextlib
import importlib.util
import statistics

import numpy as np

import aiogpu
from benchmarks import harness

MAX_SIZE, MAX_WAIT = 64, 0.001
ROUNDS = 5
# Concurrent clients and the requests that each sends in turn. The crowd keeps several batches
# full, the next fills exactly one, and a lone client always waits out MAX_WAIT.
LOADS = {"256_clients": (256, 20), "64_clients": (64, 40), "1_client": (1, 50)}

square = aiogpu.Module("""
extern "C" __global__ void square(long long* x, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] *= x[i];
}""")["square"]


async def serve(call, clients, requests):
    """Requests per second, and the median latency in seconds."""
    latencies = []

    async def client(first):
        for item in range(first, first + requests):
            start = harness.clock()
            result = await call(item)
            latencies.append(harness.clock() - start)
            if result != item * item:
                raise AssertionError(f"{item} squared came back as {result}")

    seconds = await harness.seconds(
        lambda: asyncio.gather(*(client(i * requests) for i in range(clients)))
    )
    return len(latencies) / seconds, statistics.median(latencies)


@contextlib.asynccontextmanager
async def with_aiogpu(fn):
    async with aiogpu.Batcher(fn, max_size=MAX_SIZE, max_wait=MAX_WAIT) as batcher:
        yield batcher


@contextlib.asynccontextmanager
async def with_batched(fn):
    from batched.aio import AsyncBatchProcessor

    processor = AsyncBatchProcessor(fn, batch_size=MAX_SIZE, timeout_ms=MAX_WAIT * 1e3)
    try:
        yield processor
    finally:
        # It has no way to close, and its polling task would run beside the other contenders.
        if processor._task is not None:
            processor._task.cancel()
            await asyncio.wait([processor._task])


@contextlib.asynccontextmanager
async def unbatched(fn):
    async def call(item):
        return (await fn([item]))[0]

    yield call


async def run():
    contenders = {"aiogpu": with_aiogpu, "unbatched": unbatched}
    if importlib.util.find_spec("batched"):
        contenders["batched"] = with_batched
    else:
        print("The batched package is not installed, so it is left out.")

    async with aiogpu.Runtime() as gpu:

        async def squares(items):
            values = np.array(items, "int64")
            await gpu.launch(square, (values, len(items)), size=len(items))
            return values.tolist()

        await squares([1])
        harness.settle_collector()
        figures = {}
        for load, (clients, requests) in LOADS.items():
            samples = {name: [] for name in contenders}
            for _ in range(ROUNDS):
                for name, opened in contenders.items():
                    async with opened(squares) as call:
                        await serve(call, clients, 1)
                        samples[name].append(await serve(call, clients, requests))
            for name, rounds in samples.items():
                rate, latency = map(statistics.median, zip(*rounds, strict=True))
                figures[f"batcher.{load}.{name}.items_per_s"] = rate
                figures[f"batcher.{load}.{name}.latency_us"] = latency * 1e6
        return figures


def measure() -> dict[str, float]:
    return asyncio.run(run())


if __name__ == "__main__":
    harness.main(measure)
