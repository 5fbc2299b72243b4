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
        contenders = {"compiled": await gpu.capture(compiled, *examples)}
        contenders["plain"] = await gpu.capture(embed, *examples)
        harness.wait_for_turn()
        return await compare(contenders, texts, 1)


def measure() -> dict[str, float]:
    return {f"alone.{key}": each for key, each in asyncio.run(alone()).items()}


if __name__ == "__main__":
    harness.main(measure, prepares=True)
