"""Requests per second, latency and CPU use, for requests of one row. Every check is on."""

import asyncio
import functools
import statistics

import torch

import aiogpu
from benchmarks import harness
from benchmarks.models import by_hand, workloads
from benchmarks.models.clients import ROUNDS, compare
from benchmarks.models.workloads import MAX_BATCH

CROWD = 256
FULL_BATCHES = CROWD // MAX_BATCH  # the GPU does most when all of them overlap
LENGTHS = (32, 64, 128, 192, 256)

minilm = functools.cache(workloads.minilm)


async def capture(gpu, fn, requests, **options):
    return await gpu.capture(fn, *map(torch.from_numpy, requests.arguments[0]), **options)


async def alone(gpu):
    texts = workloads.texts(embed := minilm())
    contenders = {
        "aiogpu": await capture(gpu, embed, texts, max_batch=MAX_BATCH),
        "by_hand": by_hand.Copies(embed, texts.arguments[0], 1),
    }
    return await compare(contenders, texts, 1)


async def crowd(gpu):
    texts = workloads.texts(embed := minilm())
    contenders = {
        "aiogpu": await capture(gpu, embed, texts, max_batch=MAX_BATCH, copies=FULL_BATCHES),
        "one_copy": await capture(gpu, embed, texts, max_batch=MAX_BATCH),
        "by_hand": by_hand.GraphBatches(embed, texts.arguments[0], FULL_BATCHES),
        "batched": by_hand.Batched(embed),
    }
    return await compare(contenders, texts, CROWD)


async def few(gpu):
    texts = workloads.texts(embed := minilm())
    contenders = {
        "aiogpu": await capture(gpu, embed, texts, max_batch=MAX_BATCH, copies=FULL_BATCHES),
        "by_hand": by_hand.GraphBatches(embed, texts.arguments[0], FULL_BATCHES),
    }
    return await compare(contenders, texts, MAX_BATCH)


async def lengths(gpu):
    texts = workloads.texts(embed := minilm(), 8, LENGTHS[-1])
    contenders = {
        "aiogpu": await capture(gpu, embed, texts, max_batch=MAX_BATCH, lengths=LENGTHS),
        "batched": by_hand.Batched(embed),
    }
    return await compare(contenders, texts, CROWD)


async def eager(gpu):
    texts = workloads.texts(embed := minilm())
    contenders = {
        "aiogpu": await capture(gpu, embed, texts, max_batch=MAX_BATCH, eager=True),
        "batched": by_hand.Batched(embed),
    }
    return await compare(contenders, texts, CROWD)


async def resnet(gpu):
    pictures = workloads.pictures(classify := workloads.resnet50())
    contenders = {"aiogpu": await capture(gpu, classify, pictures, max_batch=MAX_BATCH)}
    figures = await compare(contenders, pictures, CROWD, seconds=0.8)
    bare = by_hand.BareReplays(classify, pictures.arguments[0])
    rounds = [bare.measure(replays=50) for _ in range(ROUNDS)]
    return figures | {f"bare.{key}": statistics.median(r[key] for r in rounds) for key in rounds[0]}


async def copies(gpu):
    texts = workloads.texts(embed := minilm())
    contenders = {
        "aiogpu": await capture(gpu, embed, texts, copies=8),
        "by_hand": by_hand.Copies(embed, texts.arguments[0], 8),
    }
    return await compare(contenders, texts, 64)


async def chain(gpu):
    signals = workloads.signals()
    (example,) = signals.arguments[0]
    contenders = {
        "aiogpu": await gpu.capture(workloads.cepstrum, example),
        "cupy": by_hand.synchronized(workloads.cepstrum, example),
    }
    return await compare(contenders, signals, 1)


async def run(scenes):
    figures = {}
    for scene in scenes:
        async with aiogpu.Runtime() as gpu:
            figures |= {f"{scene.__name__}.{key}": each for key, each in (await scene(gpu)).items()}
    return figures


def measure() -> dict[str, float]:
    return asyncio.run(run([alone, few, crowd, lengths, eager, resnet, copies, chain]))


if __name__ == "__main__":
    harness.main(measure)
