"""Calls, streams, slots and broadcasts through a pool whose worker is killed again and again.

It fails on a wrong or outdated answer, and on growth in memory, descriptors or processes.
"""

import asyncio
import collections
import contextlib
import logging
import os
import random
import signal
import subprocess

import numpy as np
import psutil

import aiogpu
from benchmarks import harness

KILLS, CLIENTS, ITEMS = 12, 4, 6
SIZES = (8, 8, 20_000, 200_000)  # in a message, beside it, and in several chunks
MIB = 2**20
ALLOWED_GROWTH = 32 * MIB

module = aiogpu.Module("""
extern "C" __global__ void stamp(int* x, const int* version, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] = i ? x[i] + 1 : *version;
}""")


async def setup(gpu):
    await gpu.load(module)
    slots = await gpu.slots(2, total=0)

    def count(slot):
        slots["total"][slot] += 1
        return slots["total"][slot]

    return {
        "version": await gpu.zeros(1, "i4"),
        "child": subprocess.Popen(["sleep", "600"]),
        "slots": slots,
        "count": await gpu.capture(count, slots, max_batch=2),
    }


async def update(gpu, state, weights):
    assert weights.min() == weights.max()
    state["version"] = await gpu.upload(weights[:1])
    return state["child"].pid


async def stamp(gpu, state, x):
    await gpu.launch(module["stamp"], (x, state["version"], x.size), size=x.size)
    return x


async def stamps(gpu, state, x):
    for _ in range(ITEMS):
        yield await stamp(gpu, state, x)


async def counts(gpu, state, first):
    async with state["slots"].open(total=first) as slot:
        for _ in range(ITEMS):
            yield (await state["count"](slot)).item()


async def slots_in_use(gpu, state):
    return state["slots"].stats().in_use


class Load:
    def __init__(self, pool):
        self.pool, self.random = pool, random.Random(0)
        self.counts = collections.Counter()
        self.newest = self.promised = 0
        self.children = set()
        self.buffers = {size: np.empty(size, "i4") for size in SIZES}

    def refilled(self, value):
        buffer = self.buffers[self.random.choice(SIZES)]
        buffer[:] = value
        return buffer

    def check(self, x, value, oldest):
        assert oldest <= x[0] <= self.newest, (oldest, x[0], self.newest)
        assert (x[1:] == value).all()

    async def call(self):
        value, oldest = self.random.randrange(2**30), self.promised
        self.check(await self.pool.call(stamp, self.refilled(value)), value + 1, oldest)

    async def stream(self):
        first = value = self.random.randrange(2**30)
        oldest, wanted = self.promised, self.random.randint(1, 2 * ITEMS)
        stream = self.pool.stream(stamps, self.refilled(value))
        async for x in stream:
            self.check(x, value := value + 1, oldest)
            oldest = self.promised
            if value - first == wanted:
                return await stream.aclose() if wanted % 2 else None
        assert value - first == ITEMS

    async def slot(self):
        first = value = self.random.randrange(2**30)
        async for total in self.pool.stream(counts, first):
            assert total == (value := value + 1)
        assert value - first == ITEMS

    async def broadcast(self):
        await asyncio.sleep(0.01)
        version = self.newest = self.newest + 1
        self.children.update(await self.pool.broadcast(update, self.refilled(version)))
        self.promised = version

    async def attempt(self, request):
        try:
            async with asyncio.timeout(self.random.choice([None, None, self.random.random() / 50])):
                await request()
            end = "answered"
        except TimeoutError:
            end = "cancelled"
        except aiogpu.WorkerLost:
            end = "lost"
        self.counts[f"{request.__name__}.{end}.count"] += 1

    async def run(self, kills):
        """Only the first worker is killed, so that growth would show in the second."""
        async with contextlib.AsyncExitStack() as stack:
            for request in [self.broadcast, *[self.call, self.stream, self.slot] * CLIENTS]:
                clients = harness.background(lambda request=request: self.attempt(request))
                await stack.enter_async_context(clients)
            for _ in range(kills):
                await asyncio.sleep(0.3)
                os.kill(victim := self.pool.workers()[0].pid, signal.SIGKILL)
                await until(lambda victim=victim: self.has_replaced(victim))
        await until(lambda: not any(each.calls for each in self.pool.workers()))

    def has_replaced(self, pid):
        first = self.pool.workers()[0]
        return first.pid != pid and first.spares


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.01)


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def in_use(pool):
    both = psutil.Process(), psutil.Process(pool.workers()[1].pid)
    return (
        sum(each.memory_info().rss for each in both),
        sum(each.num_fds() for each in both),
        len(both[0].children()),
    )


async def soak(device, kills):
    async with aiogpu.Pool(device, workers=2, setup=setup, grace=30) as pool:
        load = Load(pool)
        await load.run(max(kills // 4, 1))
        early = in_use(pool)
        await load.run(kills)
        memory, descriptors, processes = np.subtract(in_use(pool), early).tolist()
        assert memory < ALLOWED_GROWTH, memory
        assert (descriptors, processes, pool.workers()[1].restarts) == (0, 0, 0)
        assert not any(await pool.broadcast(slots_in_use))
        await until(lambda: sum(map(is_alive, load.children)) <= 3)
    await until(lambda: not any(map(is_alive, load.children)))
    kinds, ends = ("call", "stream", "slot", "broadcast"), ("answered", "cancelled", "lost")
    assert all(load.counts[f"{kind}.answered.count"] for kind in kinds)
    keys = [f"{kind}.{end}.count" for kind in kinds for end in ends]
    return {key: load.counts[key] for key in keys} | {"growth.host.mib": memory / MIB}


def measure():
    logging.getLogger("aiogpu").setLevel(logging.ERROR)
    return asyncio.run(soak(os.environ.get("AIOGPU_DEVICE") or "cuda:0", KILLS))


if __name__ == "__main__":
    harness.main(measure)
