"""A million launches, a fifth of them cancelled, beside a thread that uses CuPy and loads modules.

Then requests of every kind, with timeouts, on asyncio and on trio, and a pool under kills.
It fails on a wrong result, an unsettled future, or memory that grows.
"""

import asyncio
import random
import threading
from pathlib import Path

import anyio
import cupy
import numpy as np

import aiogpu
from benchmarks import harness, kernels, mixed_requests, pool_soak
from benchmarks.harness import clock

LAUNCHES, WAVE, BUFFERS, WIDTH = 1_000_000, 1000, 200, 32
CANCELLED_SHARE, HOST_SHARE = 0.2, 0.05
MIXED_SECONDS = 4
MIB = 2**20
ALLOWED_GROWTH = 16 * MIB


def neighbour(stop, loads):
    image = aiogpu.Module(kernels.SOURCE).ptx().encode()
    with cupy.cuda.Stream(non_blocking=True):
        while not stop.wait(0.02):
            module = cupy.cuda.function.Module()
            module.load(image)
            x = cupy.zeros(WIDTH, "f4")
            module.get_function("increment")((1,), (WIDTH,), (x, np.int32(WIDTH)))
            loads.append(float(x.sum()) == WIDTH)


def memory_in_use(gpu):
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    free, total = cupy.cuda.runtime.memGetInfo()
    return {
        "host": resident_pages * 4096,
        "pinned": gpu.stats().memory.pinned,
        "device": total - free,
    }


def growth(early, late):
    grown = {name: late[name] - early[name] for name in late}
    assert max(grown.values()) < ALLOWED_GROWTH, grown
    return {f"growth.{name}.mib": each / MIB for name, each in grown.items()}


async def wave(gpu, rng, buffers, expected):
    launched = []
    for _ in range(WAVE):
        index = None if rng.random() < HOST_SHARE else rng.randrange(BUFFERS)
        array = np.zeros(WIDTH, "f4") if index is None else buffers[index]
        future = gpu.launch(kernels.increment, (array, WIDTH), size=WIDTH)
        launched.append((future, index, array))
    doomed = rng.sample(launched, int(WAVE * CANCELLED_SHARE))
    for future, _, _ in doomed:
        future.cancel()
    at_cancel = [(array, array.copy()) for _, index, array in doomed if index is None]
    await gpu.drain()

    assert all(np.array_equal(array, copy) for array, copy in at_cancel)
    dropped = 0
    for future, index, array in launched:
        state = future.state
        assert future.done()
        assert state == "finished" or (state == "dropped" and future.cancelled())
        dropped += state == "dropped"
        if index is not None:
            expected[index] += state == "finished"
        elif not future.cancelled():
            assert (array == 1).all()
    return dropped


async def soak():
    async with aiogpu.Runtime("cuda") as gpu:
        await gpu.load(kernels.module)
        memory = await gpu.zeros((BUFFERS, WIDTH))
        buffers, expected = list(memory), [0] * BUFFERS
        rng, stop, loads = random.Random(0), threading.Event(), []
        beside = asyncio.create_task(asyncio.to_thread(neighbour, stop, loads))
        start, dropped, waves = clock(), 0, LAUNCHES // WAVE
        try:
            for number in range(waves):
                dropped += await wave(gpu, rng, buffers, expected)
                if number == waves // 4:
                    early = memory_in_use(gpu)
            late = memory_in_use(gpu)
        finally:
            stop.set()
            await beside
        elapsed = clock() - start
        assert (await gpu.download(memory) == np.array(expected)[:, None]).all()
        assert loads
        assert all(loads)
        assert not gpu.pending()
    counts = {"launches.count": LAUNCHES, "dropped.count": dropped, "loads.count": len(loads)}
    return counts | growth(early, late) | {"elapsed.s": elapsed}


def mixed(loop):
    counts, early, late = anyio.run(
        mixed_requests.serve, MIXED_SECONDS, memory_in_use, backend=loop
    )
    figures = {f"{kind}.{end}.count": n for kind in counts for end, n in counts[kind].items()}
    return {f"{loop}.{key}": each for key, each in (figures | growth(early, late)).items()}


def measure():
    pool = {f"pool.{key}": each for key, each in pool_soak.measure().items()}
    return pool | asyncio.run(soak()) | mixed("asyncio") | mixed("trio")


if __name__ == "__main__":
    harness.main(measure)
