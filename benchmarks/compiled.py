"""What `torch.compile` adds inside a capture, for one client. Compiling takes a minute or so."""

import asyncio
import functools

import torch

import aiogpu
from benchmarks import harness
from benchmarks.models import workloads
from benchmarks.models.clients import compare


async def alone():
    embed = workloads.minilm()
    texts = workloads.texts(embed)
    examples = list(map(torch.from_numpy, texts.arguments[0]))
    compiled = workloads.minilm(functools.partial(torch.compile, dynamic=False))
    async with aiogpu.Runtime() as gpu:
        start = harness.clock()
        contenders = {"compiled": await gpu.capture(compiled, *examples)}
        startup = harness.clock() - start
        contenders["plain"] = await gpu.capture(embed, *examples)
        return await compare(contenders, texts, 1) | {"compiled.startup_s": startup}


def measure() -> dict[str, float]:
    return {f"alone.{key}": each for key, each in asyncio.run(alone()).items()}


if __name__ == "__main__":
    harness.main(measure)
