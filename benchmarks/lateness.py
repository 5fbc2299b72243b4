"""How late the end of work is reported, and at what cost in CPU, for work of real lengths."""

import asyncio
import contextlib
import os
import random
import statistics
import subprocess
import sys
import time

import cupy
import cupyx
import numpy as np
from cuda.bindings import driver

import aiogpu
from benchmarks import harness, kernels, peers
from benchmarks.awaiting import WIDTH, ByHand, WithAiogpu
from benchmarks.harness import clock
from benchmarks.tables.waiting import FIXED_LENGTHS, RANDOM_LENGTHS

ARRIVALS_PER_S, ARRIVALS = 10_000, 4000

# Another process sends the requests, so that pacing them costs this one nothing.
SENDER = f"""
import os, random, time
os.read(0, 1)
due = time.perf_counter()
for _ in range({ARRIVALS}):
    due += random.expovariate({ARRIVALS_PER_S})
    while time.perf_counter() < due:
        pass
    os.write(1, b"x")
"""

stamping = aiogpu.Module(
    kernels.SOURCE
    + r"""
extern "C" __global__ void stamp(unsigned long long address, long long duration) {
    const long long start = nanoseconds();
    while (nanoseconds() - start < duration) {}
    *(long long*)address = nanoseconds();
}"""
)

# The limit is for the capture's check, which tries other values.
spin_for = cupy.RawKernel(
    kernels.SOURCE
    + r"""
extern "C" __global__ void spin_for(const long long* duration, long long* echo) {
    const long long start = nanoseconds(), limit = min(*duration, 20000000LL);
    while (nanoseconds() - start < limit) {}
    *echo = *duration;
}""",
    "spin_for",
)


def spin_and_echo(duration):
    echo = cupy.empty_like(duration)
    spin_for((1,), (1,), (duration, echo))
    return echo


class WithCapture:
    def __init__(self, captured):
        self._captured, self._duration = captured, np.zeros(1, "i8")

    async def spin(self, nanoseconds):
        self._duration[0] = nanoseconds
        assert (await self._captured(self._duration))[0] == nanoseconds


class GraphByHand:
    """The same function and its two copies as one graph, polled on the loop."""

    def __init__(self):
        self._stream, self._poll = peers.make_streams(1)[0], peers.polling(0)
        self._host, self._device = cupyx.zeros_pinned(2, "i8"), cupy.zeros(2, "i8")
        host, device = self._host.ctypes.data, self._device.data.ptr
        cupy.cuda.Device().synchronize()
        with self._stream as stream:
            stream.begin_capture()
            driver.cuMemcpyAsync(device, host, 8, stream.ptr)  # CuPy refuses to capture these
            spin_for((1,), (1,), (self._device[:1], self._device[1:]))
            driver.cuMemcpyAsync(host + 8, device + 8, 8, stream.ptr)
            self._graph = stream.end_capture()

    async def spin(self, nanoseconds):
        self._host[0] = nanoseconds
        self._graph.launch(self._stream)
        await self._poll(self._stream)
        assert self._host[1] == nanoseconds


@contextlib.contextmanager
def cpu_percent(figures):
    cpu, start = time.process_time(), clock()
    yield
    figures["cpu_percent"] = 100 * (time.process_time() - cpu) / (clock() - start)


def draw_lengths(shortest, longest, seconds):
    """About `seconds` of lengths in random order. They are evenly spaced on a logarithmic scale,
    so that few have the same median as many."""
    mean = np.geomspace(shortest, longest).mean()
    count = int(np.clip(seconds * 1e6 / mean, 7, 400))
    lengths = [shortest * (longest / shortest) ** ((i + 0.5) / count) for i in range(count)]
    random.Random(shortest).shuffle(lengths)
    return lengths


async def time_beyond(way, lengths, warm_ups):
    """The median and p99 of the time beyond the work's own, and the CPU meanwhile."""
    for length in lengths[-warm_ups:]:
        await way.spin(int(length * 1000))
    beyond, figures = [], {}
    with cpu_percent(figures):
        for length in lengths:
            start = clock()
            await way.spin(int(length * 1000))
            beyond.append((clock() - start) * 1e6 - length)
    await asyncio.sleep(0.012)  # until no thread spins any more
    p99 = float(np.percentile(beyond, 99))
    return figures | {"median_us": statistics.median(beyond), "p99_us": p99}


async def curve(polling, auto, spinning):
    """Lateness is beyond the median of polling."""
    figures = {}
    for shortest, longest in FIXED_LENGTHS + RANDOM_LENGTHS:
        seconds = min(100 * longest / 1e6, 0.5)
        many, few = (draw_lengths(shortest, longest, each) for each in (seconds, seconds / 5))
        polled = (await time_beyond(polling, few, 1))["median_us"]
        figures[f"{shortest}_{longest}.poll_0.median_us"] = polled
        for name, way, lengths, warm_ups in (("auto", auto, many, 8), ("spin", spinning, few, 1)):
            found = await time_beyond(way, lengths, warm_ups)
            found["median_us"] -= polled
            found["p99_us"] -= polled
            figures |= named(f"{shortest}_{longest}.{name}", found)
    return figures


async def one_second(way):
    figures = {}
    with cpu_percent(figures):
        await way.spin(1_000_000_000)
    return figures


async def arrivals(way):
    """Small requests that come at random times, whether or not the last has been answered."""
    loop, figures = asyncio.get_running_loop(), {}
    memory, times, done = cupy.zeros((ARRIVALS, WIDTH), "f4"), [], loop.create_future()
    requests, tasks = enumerate(list(memory)), []
    cupy.cuda.Device().synchronize()

    async def answer(index, buffer, start):
        await way.tiny(index, buffer)
        times.append(clock() - start)
        if len(times) == ARRIVALS:
            done.set_result(None)

    def receive():
        for _ in os.read(sender.stdout.fileno(), 4096):
            tasks.append(loop.create_task(answer(*next(requests), clock())))

    command, pipe = [sys.executable, "-S", "-c", SENDER], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as sender:
        await asyncio.sleep(0.05)
        loop.add_reader(sender.stdout, receive)
        with cpu_percent(figures):
            sender.stdin.close()
            await done
        loop.remove_reader(sender.stdout)
    assert (memory.get() == 1).all()
    return figures | {"median_us": statistics.median(times) * 1e6}


async def beside_a_full_gpu(gpu, bursts=15, count=96):
    """From a small kernel's end, by the GPU's clock, to its future's, when a kernel that fills the
    GPU for 10 ms starts in the middle of a burst of them."""
    await gpu.load(stamping)
    ended, seen, late = await gpu.empty_pinned(count, "i8"), np.zeros(count, "i8"), []

    def stamp(index, duration):
        address = ended.ctypes.data + index * ended.itemsize
        future = gpu.launch(stamping["stamp"], (address, duration), grid=1, block=1)
        future.add_done_callback(lambda _: seen.__setitem__(index, time.perf_counter_ns()))
        return future

    for _ in range(bursts):
        offsets = []  # between the two clocks
        for _ in range(20):
            await asyncio.gather(stamp(0, 0))
            offsets.append(seen[0] - ended[0])
        futures = [stamp(index, 100_000) for index in range(count // 2)]
        blocks = 2 * gpu.properties.multiprocessors
        futures.append(gpu.launch(kernels.spin, (10_000_000,), grid=blocks, block=1024))
        futures += [stamp(index, 100_000) for index in range(count // 2, count)]
        all_ended = asyncio.gather(*futures)
        yielded = time.perf_counter_ns()  # no callback can run before this
        await all_ended
        late += list((seen - np.maximum(ended + min(offsets), yielded)) / 1000)
    return {"median_us": statistics.median(late), "max_us": max(late)}


def named(prefix, figures):
    return {f"{prefix}.{key}": float(value) for key, value in figures.items()}


async def compare():
    async with aiogpu.Runtime("cuda") as gpu, aiogpu.Runtime("cuda", wait="spin") as spinning:
        await gpu.load(kernels.module)
        auto, polling = WithAiogpu(gpu), ByHand(peers.polling(0), peers.make_streams())
        example = np.zeros(1, "i8")
        captured = [await each.capture(spin_and_echo, example) for each in (gpu, spinning)]
        harness.settle_collector()
        figures = named("kernel", await curve(polling, auto, WithAiogpu(spinning)))
        figures |= named("captured", await curve(GraphByHand(), *map(WithCapture, captured)))
        figures |= named("one_second.auto", await one_second(auto))
        figures |= named("arrivals.auto", await arrivals(auto))
        figures |= named("arrivals.poll_0", await arrivals(polling))
        return figures | named("full_gpu.auto", await beside_a_full_gpu(gpu))


def measure():
    return asyncio.run(compare())


if __name__ == "__main__":
    harness.main(measure)
