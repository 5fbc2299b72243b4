"""How late a kernel's end is reported, and at what cost in CPU, for kernels of real lengths."""

import asyncio
import contextlib
import math
import os
import random
import statistics
import subprocess
import sys
import time

import cupy
import numpy as np

import aiogpu
from benchmarks import harness, kernels, peers
from benchmarks.awaiting import WIDTH, ByHand, WithAiogpu
from benchmarks.harness import clock

# The shortest and the longest kernel of each case, in microseconds.
FIXED = [(length, length) for length in (50, 100, 200, 500, 1000, 2000, 5000, 10_000, 20_000)]
RANDOM = [(50, 500), (500, 2000), (1000, 10_000), (50, 20_000)]
WARM_UPS = 4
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


@contextlib.contextmanager
def cpu_percent(figures):
    cpu, start = time.process_time(), clock()
    yield
    figures["cpu_percent"] = 100 * (time.process_time() - cpu) / (clock() - start)


def draw_lengths(shortest, longest, seconds):
    """About `seconds` of kernels, spread evenly on a logarithmic scale."""
    generator, lengths = random.Random(shortest), []
    while sum(lengths) < seconds * 1e6 and len(lengths) < 400:
        lengths.append(shortest * math.exp(generator.random() * math.log(longest / shortest)))
    return lengths


async def time_beyond(way, lengths):
    """The median and p99 of the time beyond each kernel's own, and the CPU meanwhile."""
    for length in lengths[-WARM_UPS:]:
        await way.spin(int(length * 1000))
    beyond, figures = [], {}
    with cpu_percent(figures):
        for length in lengths:
            start = clock()
            await way.spin(int(length * 1000))
            beyond.append((clock() - start) * 1e6 - length)
    p99 = float(np.percentile(beyond, 99))
    return figures | {"median_us": statistics.median(beyond), "p99_us": p99}


async def curve(ways, polling):
    figures = {}
    for shortest, longest in FIXED + RANDOM:
        seconds = min(max(200 * longest / 1e6, 0.2), 0.8)
        polled = await time_beyond(polling, draw_lengths(shortest, longest, seconds / 6))
        figures[f"{shortest}_{longest}.poll_0.median_us"] = polled["median_us"]
        for name, way in ways.items():
            lengths = draw_lengths(shortest, longest, seconds if name == "auto" else seconds / 6)
            found = await time_beyond(way, lengths)
            found["median_us"] -= polled["median_us"]
            found["p99_us"] -= polled["median_us"]
            figures |= {f"{shortest}_{longest}.{name}.{key}": found[key] for key in found}
            await asyncio.sleep(0.015)  # until no thread spins any more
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
        await asyncio.gather(*futures)
        late += list((seen - ended - min(offsets)) / 1000)
    return {"median_us": statistics.median(late), "max_us": max(late)}


def named(prefix, figures):
    return {f"{prefix}.{key}": float(value) for key, value in figures.items()}


async def compare():
    async with aiogpu.Runtime("cuda") as gpu, aiogpu.Runtime("cuda", wait="spin") as spinning:
        await gpu.load(kernels.module)
        auto, polling = WithAiogpu(gpu), ByHand(peers.polling(0), peers.make_streams())
        harness.settle_collector()
        figures = await curve({"auto": auto, "spin": WithAiogpu(spinning)}, polling)
        figures |= named("one_second.auto", await one_second(auto))
        figures |= named("arrivals.auto", await arrivals(auto))
        figures |= named("arrivals.poll_0", await arrivals(polling))
        return figures | named("full_gpu.auto", await beside_a_full_gpu(gpu))


def measure():
    return asyncio.run(compare())


if __name__ == "__main__":
    harness.main(measure)
