"""The longest the event loop is held up by what blocks other programs, and its cost when idle."""

import asyncio
import contextlib
import gc
import statistics
import uuid
from pathlib import Path

import numpy as np

import aiogpu
from aiogpu.testing import Latch
from benchmarks import harness, kernels

LARGE, BACKLOG, WIDTH = 256 * 2**20, 10_000, 32
REPEATS = 3


def pump_wake_ups():
    """How often aiogpu's native threads have gone to sleep."""
    total = 0
    for task in Path("/proc/self/task").iterdir():
        if (task / "comm").read_text().startswith("aiogpu"):
            status = dict(line.split(":\t") for line in (task / "status").read_text().splitlines())
            total += int(status["voluntary_ctxt_switches"])
    return total


class Scenes:
    def __init__(self, gpu, buffers):
        self._gpu, self._buffers = gpu, buffers

    def _tiny(self):
        return self._gpu.launch(kernels.increment, (self._buffers[0], WIDTH), size=WIDTH)

    async def _beside_long_kernel(self, action):
        async def scene():
            running = self._gpu.launch(kernels.spin, (600_000_000,), grid=1, block=1)
            async with harness.background(self._tiny):
                await action()
            await running

        return await harness.worst_stall(scene)

    async def cold_load(self):
        # The comment keeps it out of every cache.
        cold = aiogpu.Module(f"// {uuid.uuid4()}\n{kernels.SOURCE}")["increment"]
        return await self._beside_long_kernel(
            lambda: self._gpu.launch(cold, (self._buffers[1], WIDTH), size=WIDTH)
        )

    async def trim(self):
        await self._gpu.empty(LARGE, np.uint8)
        return await self._beside_long_kernel(self._gpu.trim)

    async def out_of_memory(self):
        async def refused():
            with contextlib.suppress(aiogpu.LaunchError):
                await self._gpu.empty(self._gpu.properties.total_memory, np.uint8)

        self._heap = [[i] for i in range(500_000)]  # which a full collection would walk
        gc.collect()  # or the collection that is now due would be counted
        return await harness.worst_stall(refused)

    async def large_copy(self):
        host, results = np.ones(LARGE, np.uint8), []

        async def scene():
            results.append(await self._gpu.download(await self._gpu.upload(host)))

        return await harness.worst_stall(scene)

    async def backlog(self):
        gpu, shared = self._gpu, self._buffers[0]
        async with Latch(gpu) as latch:

            async def scene():
                latch.hold(writes=[shared])
                for index, buffer in enumerate(self._buffers[1:]):
                    gpu.launch(kernels.accumulate, (shared, buffer, WIDTH), size=WIDTH)
                    if index % 100 == 0:
                        await asyncio.sleep(0)
                latch.release()
                await gpu.drain()

            return await harness.worst_stall(scene)


async def compare():
    async with aiogpu.Runtime("cuda") as gpu:
        await gpu.load(kernels.module)
        scenes = Scenes(gpu, list(await gpu.zeros((BACKLOG + 1, WIDTH))))
        harness.settle_collector()
        figures = {}
        for name in ("cold_load", "trim", "out_of_memory", "large_copy", "backlog"):
            stalls = [await getattr(scenes, name)() for _ in range(REPEATS)]
            figures[f"{name}.median_ms"] = statistics.median(stalls) * 1e3
            figures[f"{name}.worst_ms"] = max(stalls) * 1e3
        await asyncio.sleep(0.1)
        before = pump_wake_ups() + gpu.stats().wakes
        await asyncio.sleep(1)
        figures["idle.wakes_per_s"] = pump_wake_ups() + gpu.stats().wakes - before
        return figures


def measure():
    return asyncio.run(compare())


if __name__ == "__main__":
    harness.main(measure)
