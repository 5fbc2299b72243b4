"""The cost of ordering views that overlap, and what a large backlog does to the loop."""

import asyncio
import collections
import ctypes
import gc
import random
import threading
import uuid

import aiogpu
from aiogpu.testing import Latch
from benchmarks import harness, kernels
from benchmarks.harness import clock

STEPS = 100_000
BACKLOG = 90_000
LAUNCHES_PER_TURN = 100
ONE_THREAD = {"grid": 1, "block": 1}
_random = random.Random(1)

# What step i of n reads. It writes element i + 1.
READS = {
    "previous": lambda i, n: slice(i, i + 1),
    "random": lambda i, n: slice(*sorted(_random.sample(range(n + 2), 2))),
}


class MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def malloc_bytes():
    """In use, which unlike the resident size leaves out what an earlier runtime has freed."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    counts = mallinfo2().counts
    return counts[4] + counts[7]  # hblkhd and uordblks


async def submit_all(gpu, arguments):
    futures = []
    for index, (source, target) in enumerate(arguments):
        futures.append(gpu.launch(kernels.accumulate, (source, target, 1), **ONE_THREAD))
        if index % LAUNCHES_PER_TURN == 0:
            await asyncio.sleep(0)
    return futures


async def overlap_costs(shape, count):
    async with aiogpu.Runtime(max_pending=count + 2) as gpu, Latch(gpu) as latch:
        await gpu.load(kernels.module)
        x, apart = await gpu.zeros(count + 1), await gpu.zeros(1)
        arguments = [(x[READS[shape](i, count)], x[i + 1 : i + 2]) for i in range(count)]
        harness.settle_collector()
        latch.hold(writes=[x], priority="low")  # so that all of them are pending at once

        async def order_all():
            futures.extend(await submit_all(gpu, arguments))
            await gpu.fill(apart, 1)  # which is ordered after all the others have been

        async def cancel_all():
            while futures:
                for _ in range(LAUNCHES_PER_TURN):
                    futures.popleft().cancel()
                await asyncio.sleep(0)

        futures = collections.deque()
        memory, start = malloc_bytes(), clock()
        stall = await harness.worst_stall(order_all)
        seconds, memory = clock() - start, malloc_bytes() - memory
        stall = max(stall, await harness.worst_stall(cancel_all))
        return {"us": seconds / count * 1e6, "bytes": memory / count, "stall_ms": stall * 1e3}


async def stalls_beside_backlog():
    async with aiogpu.Runtime() as gpu:
        await gpu.load(kernels.module)
        x = await gpu.zeros(BACKLOG + 1)
        # A function and not a latch, since a load would wait for a kernel.
        opened = threading.Event()
        gate = gpu.run(opened.wait, 20)
        head = gpu.fill(x, 0, after=gate)
        backlog = await submit_all(gpu, [(x[:1], x[i + 1 : i + 2]) for i in range(BACKLOG)])
        harness.settle_collector()

        async def stall_of(action, until=None):
            async def scene():
                future, end = action(), clock() + 0.3
                while clock() < end or (until and not until(future)):
                    assert gate.state == "running"  # which takes the scheduler's lock
                    await asyncio.sleep(0)

            return await harness.worst_stall(scene) * 1e3

        cold = aiogpu.Module(f"// {uuid.uuid4()}\n{kernels.SOURCE}")["spin"]
        figures = {
            "cold_launch": await stall_of(
                lambda: gpu.launch(cold, (0,), **ONE_THREAD), lambda launch: launch.done()
            ),
            "wide_read": await stall_of(lambda: gpu.download(x)),
            "cancel": await stall_of(head.cancel),
        }
        for future in reversed(backlog):
            future.cancel()
        opened.set()
        return figures


async def compare():
    figures = {}
    for shape in READS:
        figures |= harness.named(shape, await overlap_costs(shape, STEPS))
    stalls = await stalls_beside_backlog()
    return figures | {f"backlog.{name}.stall_ms": each for name, each in stalls.items()}


def measure():
    gc.disable()  # a full collection of this many futures takes longer than anything measured here
    return asyncio.run(compare())


if __name__ == "__main__":
    harness.main(measure)
