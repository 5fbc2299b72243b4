"""Runs a benchmark, prints its figures and records them with the machine they came from."""

import asyncio
import contextlib
import functools
import gc
import importlib.metadata
import json
import os
import platform
import signal
import statistics
import sys
import time
import traceback
from pathlib import Path

import aiogpu

RESULTS = Path(os.environ.get("AIOGPU_BENCH_RESULTS", Path(__file__).parent / "results"))
_PACKAGES = ("cupy-cuda12x", "cupy-cuda13x", "numpy", "torch", "transformers", "triton", "uvloop")
TAKES_TURNS = "AIOGPU_BENCH_TAKES_TURNS"

clock = time.perf_counter


def main(measure, *, prepares=False, part=()):
    """`measure` returns its figures, or yields them in lots, which outlast a later failure.

    If it `prepares`, it calls `wait_for_turn` itself, before it measures anything.
    """
    path = Path(sys.argv[0])
    name = ".".join([path.parent.name if path.stem == "__main__" else path.stem, *part])
    status, figures = 0, {}
    try:
        if transformers := sys.modules.get("transformers"):
            _ = transformers.BertModel  # most of its import is put off until a model is named
        if not prepares:
            wait_for_turn()
        found = measure(*part)
        for lot in [found] if isinstance(found, dict) else found:
            figures |= lot
            for key, value in lot.items():
                print(f"  {f'{name}.{key}':<66} {value:>12,.{0 if abs(value) >= 1000 else 2}f}")
            record(name, figures)
    except Exception:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    # The runner ends what is left, so it need not wait for a peer's threads or PyTorch's exit.
    (os._exit if TAKES_TURNS in os.environ else sys.exit)(status)


def wait_for_turn():
    """Under `python -m benchmarks`, stops this process until it has the machine to itself."""
    if TAKES_TURNS in os.environ:
        signal.raise_signal(signal.SIGSTOP)


def record(name, figures):
    machine = describe_machine()
    # Only a GPU's figures are worth publishing.
    if machine["cuda"]:
        RESULTS.mkdir(parents=True, exist_ok=True)
        kept = {"machine": machine, "figures": {k: round(v, 3) for k, v in figures.items()}}
        (RESULTS / f"{name}.json").write_text(json.dumps(kept, indent=1) + "\n")


def named(prefix, figures):
    return {f"{prefix}.{key}": float(value) for key, value in figures.items()}


@functools.cache
def describe_machine():
    async def ask():
        async with aiogpu.Runtime() as gpu:
            return gpu.properties.name, gpu.device != "cpu"

    device, cuda = asyncio.run(ask())
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    cores = len(os.sched_getaffinity(0))
    return {"device": device, "cuda": cuda, "cores": cores, "versions": versions}


def percentile(samples, share):
    return sorted(samples)[min(int(len(samples) * share), len(samples) - 1)]


def settle_collector():
    """Keep full collections from walking the imported libraries, as servers are advised to."""
    gc.collect()
    gc.freeze()


async def seconds(action):
    start = clock()
    await action()
    return clock() - start


async def median_seconds(action, repeats, warm_ups=1):
    for _ in range(warm_ups):
        await action()
    return statistics.median([await seconds(action) for _ in range(repeats)])


async def in_turns(actions, rounds, repeats=1):
    """The median time of each action, taking turns so that a slow spell hits them all alike."""
    samples = {name: [] for name in actions}
    for _ in range(rounds):
        for name, action in actions.items():
            samples[name].append(await median_seconds(action, repeats))
    return {name: statistics.median(times) for name, times in samples.items()}


@contextlib.asynccontextmanager
async def background(step):
    """Await `step` again and again for as long as the block runs."""
    running = True

    async def repeat():
        while running:
            await step()

    task = asyncio.create_task(repeat())
    await asyncio.sleep(0)
    try:
        yield
    finally:
        running = False
        await task


async def busy_slice():
    end = clock() + 100e-6
    while clock() < end:
        pass
    await asyncio.sleep(0)


async def worst_stall(action):
    """The longest that a task which only yields had to wait while `action` ran."""
    worst = 0.0

    async def beat():
        nonlocal worst
        start = clock()
        await asyncio.sleep(0)
        worst = max(worst, clock() - start)

    async with background(beat):
        await action()
    return worst
