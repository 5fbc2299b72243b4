"""Takes architectures' names from standard input, and answers each with a line of JSON."""

import asyncio
import faulthandler
import json
import os
import sys
import time
import traceback

import numpy as np
import torch

import aiogpu
from benchmarks.sweep.architectures import ARCHITECTURES

REQUESTS, CALLERS, MOST_SECONDS = 16, 8, 40
# Graphs for further shapes are recorded while calls go on.
SECONDS_FOR_GRAPHS = 3
TOLERANCE = 2e-3


class Wrong(Exception):
    pass


def arrays_of(result):
    if isinstance(result, dict):
        result = list(result.values())
    if isinstance(result, list | tuple):
        return [array for each in result for array in arrays_of(each)]
    if isinstance(result, torch.Tensor):
        result = result.numpy(force=True)
    return [] if result is None else [result]


def as_tensors(request, device):
    return {
        name: torch.tensor(value, device=device) if isinstance(value, np.ndarray) else value
        for name, value in request.items()
    }


def error_of(result, wanted):
    """As a share of each array's largest value."""
    if type(result) is not type(wanted) and not isinstance(wanted, torch.Tensor):
        raise Wrong(f"it gave a {type(result).__name__} for a {type(wanted).__name__}")
    found, wanted = arrays_of(result), arrays_of(wanted)
    if (shapes := [each.shape for each in found]) != [each.shape for each in wanted]:
        raise Wrong(f"it gave the shapes {shapes} for {[each.shape for each in wanted]}")
    pairs = zip(found, wanted, strict=True)
    error = float(np.max([abs(a - b).max() / (abs(b).max() or 1) for a, b in pairs]))
    if not error < TOLERANCE:
        raise Wrong(f"it is off by {error:.2g} of the largest value, for the shapes {shapes}")
    return error


async def measure(gpu, architecture):
    torch.manual_seed(0)
    model, random = architecture.build().to(gpu.device).eval(), np.random.default_rng(0)
    requests = [architecture.request(random, 1 + index % 2) for index in range(REQUESTS)]
    with torch.no_grad():
        wanted = [model(**as_tensors(each, gpu.device)) for each in requests]
    example, began, errors = as_tensors(requests[0], "cpu"), time.monotonic(), []

    async def call_in_turn(first):
        for index in range(first, REQUESTS, CALLERS):
            errors.append(error_of(await captured(**requests[index]), wanted[index]))

    async with await gpu.capture(model, kwargs=example, **architecture.options) as captured:
        seconds, began, eager_before = time.monotonic() - began, time.monotonic(), None
        while eager_before != captured.stats().eager_batches:
            eager_before = captured.stats().eager_batches
            await asyncio.gather(*map(call_in_turn, range(CALLERS)))
            if time.monotonic() - began > SECONDS_FOR_GRAPHS:
                break
        stats = captured.stats()
    replays = sum(stats.batch_sizes.values()) - stats.eager_batches
    if replays <= 0:
        raise RuntimeError(f"No graph served a call: {stats}")
    figures = {"graphs": stats.graphs, "replays": replays, "eager_batches": stats.eager_batches}
    return figures | {"seconds": round(seconds, 2), "error": float(f"{max(errors):.2g}")}


def describe(error):
    parts = []
    while error is not None:
        frames = "".join(traceback.format_tb(error.__traceback__, limit=-4))
        parts.append(f"{frames}{type(error).__name__}: {str(error)[:900]}")
        error = error.__cause__
    return "\n  caused by\n".join(parts)


async def serve(answers):
    async with aiogpu.Runtime() as gpu:
        while name := sys.stdin.readline().strip():
            faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
            try:
                answer = {"outcome": "captured"} | await measure(gpu, ARCHITECTURES[name])
            except Exception as error:
                outcomes = {aiogpu.CaptureError: "refused", Wrong: "wrong"}
                answer = {"outcome": outcomes.get(type(error), "failed"), "cause": describe(error)}
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(answer | {"healthy": gpu.healthy}), file=answers, flush=True)
            if not gpu.healthy:
                os._exit(1)


if __name__ == "__main__":
    faulthandler.enable()
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False  # which would hide small errors
    # Libraries may print, so the answers keep standard output to themselves.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    asyncio.run(serve(answers))
    os._exit(0)  # PyTorch takes seconds to unload
