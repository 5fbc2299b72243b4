"""Awaiting kernels with aiogpu and by hand: latency, throughput, lateness and CPU use."""

import asyncio
import collections
import statistics
import time

import cupy
import numpy as np
import uvloop

import aiogpu
from benchmarks import harness, kernels, peers
from benchmarks.harness import clock

WIDTH = 32
TASKS, GATHERED, CHAIN = 256, 10_000, 20
# A round of tasks or of gather takes under 50 ms, so it varies most.
ROUNDS = {"round_trip": 5, "tasks": 11, "gather": 11, "chain": 5, "long_kernel": 3, "busy_loop": 3}
# These need a Python thread, and are so much slower that fewer samples do.
THREADED = ("thread_spinning", "thread_blocking", "callback")


class WithAiogpu:
    def __init__(self, gpu):
        self._gpu = gpu

    def tiny(self, index, buffer):
        return self._gpu.launch(kernels.increment, (buffer, WIDTH), size=WIDTH)

    def chain(self, buffer):
        for _ in range(CHAIN):
            last = self._gpu.launch(kernels.increment, (buffer, WIDTH), size=WIDTH)
        return last

    def spin(self, nanoseconds):
        return self._gpu.launch(kernels.spin, (nanoseconds,), grid=1, block=1)


class AsOneBatch(WithAiogpu):
    def chain(self, buffer):
        step = kernels.increment
        return self._gpu.launch_batch(
            [step.bind((buffer, WIDTH), size=WIDTH) for _ in range(CHAIN)]
        )


class ByHand:
    def __init__(self, wait, streams):
        self._wait, self._streams = wait, streams
        self._increment, self._spin = kernels.cupy_kernel("increment"), kernels.cupy_kernel("spin")
        self._width = np.int32(WIDTH)

    def tiny(self, index, buffer):
        stream = self._streams[index % peers.STREAMS]
        self._increment((1,), (WIDTH,), (buffer, self._width), stream=stream)
        return self._wait(stream)

    def chain(self, buffer):
        stream = self._streams[0]
        for _ in range(CHAIN):
            self._increment((1,), (WIDTH,), (buffer, self._width), stream=stream)
        return self._wait(stream)

    def spin(self, nanoseconds):
        self._spin((1,), (1,), (np.int64(nanoseconds),), stream=self._streams[0])
        return self._wait(self._streams[0])


class Ceiling:
    """No device: plain futures, which one callback resolves in bulk."""

    def __init__(self):
        self._loop, self._waiting = asyncio.get_running_loop(), []

    def tiny(self, index, buffer):
        if not self._waiting:
            self._loop.call_soon(self._resolve)
        self._waiting.append(future := self._loop.create_future())
        return future

    def _resolve(self):
        waiting, self._waiting = self._waiting, []
        for future in waiting:
            future.set_result(None)


class Workloads:
    """Each method gives its figures for one way, and counts the launches that it makes."""

    def __init__(self):
        self._memory = cupy.zeros((GATHERED, WIDTH), "f4")
        self._buffers = list(self._memory)
        self._launches = 0
        cupy.cuda.Device().synchronize()

    def check(self):
        assert self._memory.get().sum(dtype="f8") == self._launches * WIDTH

    async def round_trip(self, way, few):
        buffer, times = self._buffers[0], []
        for _ in range(200 if few else 2000):
            start = clock()
            await way.tiny(0, buffer)
            times.append(clock() - start)
        self._launches += len(times)
        p99 = harness.percentile(times, 0.99)
        return {"median_us": statistics.median(times) * 1e6, "p99_us": p99 * 1e6}

    async def tasks(self, way, few):
        each = 3 if few else 40

        async def client(index, buffer):
            for _ in range(each):
                await way.tiny(index, buffer)

        start = clock()
        await asyncio.gather(*map(client, range(TASKS), self._buffers))
        self._launches += 0 if isinstance(way, Ceiling) else TASKS * each
        return {"per_s": TASKS * each / (clock() - start)}

    async def gather(self, way, few):
        count = GATHERED // 10 if few else GATHERED
        start = clock()
        await asyncio.gather(*map(way.tiny, range(count), self._buffers))
        self._launches += 0 if isinstance(way, Ceiling) else count
        return {"per_s": count / (clock() - start)}

    async def chain(self, way, few):
        repeats = 20 if few else 100
        elapsed = await harness.median_seconds(lambda: way.chain(self._buffers[0]), repeats)
        self._launches += CHAIN * (repeats + 1)
        return {"median_us": elapsed * 1e6}

    async def long_kernel(self, way, few):
        for _ in range(2):
            await way.spin(20_000_000)
        cpu, start = time.process_time(), clock()
        elapsed = await harness.median_seconds(lambda: way.spin(20_000_000), 5, warm_ups=0)
        share = (time.process_time() - cpu) / (clock() - start)
        return {"late_us": (elapsed - 0.020) * 1e6, "cpu_percent": share * 100}

    async def busy_loop(self, way, few):
        async def bounded():
            # A starved thread can wait for seconds, so the loop goes quiet after 100 ms.
            nonlocal quiet_at
            quiet_at = clock() + 0.1
            await way.spin(200_000)

        def step():
            return harness.busy_slice() if clock() < quiet_at else asyncio.sleep(0.001)

        quiet_at = clock() + 0.1
        async with harness.background(step):
            elapsed = await harness.median_seconds(bounded, 1 if few else 40, 0 if few else 3)
        return {"late_us": (elapsed - 200e-6) * 1e6}


async def compare(names, workload_names):
    async with aiogpu.Runtime("cuda") as gpu:
        await gpu.load(kernels.module)
        streams, workloads = peers.make_streams(), Workloads()
        ways = {name: ByHand(wait, streams) for name, wait in peers.all_waits().items()}
        ways["aiogpu"] = WithAiogpu(gpu)
        ways = {name: way for name, way in ways.items() if names is None or name in names}
        ceiling = {"ceiling": Ceiling()}
        extra = {"chain": {"aiogpu_batch": AsOneBatch(gpu)}, "tasks": ceiling, "gather": ceiling}
        harness.settle_collector()
        samples = collections.defaultdict(list)
        for workload in workload_names:
            for _ in range(ROUNDS[workload]):
                for name, way in (ways | extra.get(workload, {})).items():
                    figures = await getattr(workloads, workload)(way, name in THREADED)
                    for figure, value in figures.items():
                        samples[f"{workload}.{name}.{figure}"].append(value)
        workloads.check()
    return {key: statistics.median(values) for key, values in samples.items()}


def measure():
    workloads = list(ROUNDS)
    figures = {f"asyncio.{k}": v for k, v in asyncio.run(compare(None, workloads)).items()}
    on_uvloop = uvloop.run(compare(("blocking", "poll_0", "aiogpu"), workloads))
    return figures | {f"uvloop.{k}": v for k, v in on_uvloop.items()}


if __name__ == "__main__":
    harness.main(measure)
