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
import numpy as np

import aiogpu
from benchmarks import harness, kernels, peers
from benchmarks.awaiting import WIDTH, ByHand, WithAiogpu
from benchmarks.harness import clock, named

# The shortest and the longest kernel of each case, in microseconds.
LENGTHS = [(100, 100), (500, 500), (2000, 2000), (20_000, 20_000), (50, 20_000)]
ARRIVALS_PER_S, ARRIVALS, ROUNDS = 10_000, 4000, 3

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
    figures = {}
    for shortest, longest in LENGTHS:
        seconds = min(100 * longest / 1e6, 0.5)
        many, few = (draw_lengths(shortest, longest, each) for each in (seconds, seconds / 5))
        ways = {"poll_0": (polling, few, 1), "auto": (auto, many, 8), "spin": (spinning, few, 1)}
        for name, arguments in ways.items():
            figures |= named(f"{shortest}_{longest}.{name}", await time_beyond(*arguments))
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


async def compare():
    async with aiogpu.Runtime("cuda") as gpu, aiogpu.Runtime("cuda", wait="spin") as spinning:
        await gpu.load(kernels.module)
        auto, polling = WithAiogpu(gpu), ByHand(peers.polling(0), peers.make_streams())
        harness.settle_collector()
        figures = named("kernel", await curve(polling, auto, WithAiogpu(spinning)))
        ways = {"aiogpu": auto, "poll_0": polling}
        rounds = [{name: await arrivals(way) for name, way in ways.items()} for _ in range(ROUNDS)]
        return figures | {
            f"arrivals.{name}.{key}": statistics.median(each[name][key] for each in rounds)
            for name in ways
            for key in rounds[0][name]
        }


def measure():
    return asyncio.run(compare())


if __name__ == "__main__":
    harness.main(measure)
