"""Clients that each send a request, wait for its answer, and send the next."""

import asyncio
import collections
import contextlib
import itertools
import statistics
import time

from benchmarks import harness

ROUNDS, SECONDS = 3, 0.3


async def load(call, requests, clients, seconds):
    """From the first request until the last answer. The latest answer to each is checked."""
    turns, answers, latencies = itertools.cycle(enumerate(requests.arguments)), {}, []
    clock = harness.clock

    async def client():
        while (asked := clock()) < end:
            index, arguments = next(turns)
            answers[index] = await call(*arguments)
            latencies.append(clock() - asked)

    start, cpu_start = clock(), time.process_time()
    end = start + seconds
    await asyncio.gather(*(client() for _ in range(clients)))
    elapsed, cpu = clock() - start, time.process_time() - cpu_start
    requests.check(answers)
    return {
        "requests_per_s": len(latencies) / elapsed,
        "p50_us": harness.percentile(latencies, 0.5) * 1e6,
        "p99_us": harness.percentile(latencies, 0.99) * 1e6,
        "cpu_percent": cpu / elapsed * 100,
    }


async def compare(contenders, requests, clients, seconds=SECONDS):
    """Medians by "contender.measure". A contender is a function, or a context that gives one."""
    samples = collections.defaultdict(list)
    harness.settle_collector()
    for recorded in [False] + [True] * ROUNDS:
        for name, contender in contenders.items():
            opened = contextlib.nullcontext(contender) if callable(contender) else contender
            async with opened as call:
                figures = await load(call, requests, clients, seconds if recorded else seconds / 2)
            for measure, value in figures.items() if recorded else ():
                samples[f"{name}.{measure}"].append(value)
    return {key: statistics.median(values) for key, values in samples.items()}
