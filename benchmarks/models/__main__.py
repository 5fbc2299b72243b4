"""Requests per second, latency and CPU use, for requests of one row. Every check is on."""

import asyncio
import functools
import statistics

import torch

import aiogpu
from benchmarks import harness
from benchmarks.models import by_hand, workloads
from benchmarks.models.clients import ROUNDS, compare, load
from benchmarks.models.workloads import MAX_BATCH

CROWD, HANDFUL = 256, 8
FULL_BATCHES = CROWD // MAX_BATCH  # the GPU does most when all of them overlap
LENGTHS = (32, 64, 128, 192, 256)
TOTALS = (256, 1024, 2048, 3072, 4096, 4608, 5120, 6144, 7168, 8192)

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


async def with_default_options(gpu, texts, clients):
    """Once it has added the copies that this load asks for, which it records between bursts."""
    captured = await capture(gpu, minilm(), texts, max_batch=MAX_BATCH)
    for _ in range(FULL_BATCHES - 1):
        before, deadline = captured.stats().copies, harness.clock() + 3
        await load(captured, texts, clients, seconds=0.1)
        while captured.stats().copies == before < FULL_BATCHES and harness.clock() < deadline:
            await asyncio.sleep(0.02)
    return captured


async def crowd(gpu):
    texts = workloads.texts(embed := minilm())
    contenders = {
        "aiogpu": (captured := await with_default_options(gpu, texts, CROWD)),
        "one_copy": await capture(gpu, embed, texts, max_batch=MAX_BATCH, copies=1),
        "by_hand": by_hand.GraphBatches(embed, texts.arguments[0], FULL_BATCHES),
        "batched": by_hand.Batched(embed),
    }
    return await compare(contenders, texts, CROWD) | {"aiogpu.copies": captured.stats().copies}


async def few(gpu):
    texts = workloads.texts(embed := minilm())
    contenders = {
        "aiogpu": (captured := await with_default_options(gpu, texts, MAX_BATCH)),
        "by_hand": by_hand.GraphBatches(embed, texts.arguments[0], FULL_BATCHES),
    }
    figures = await compare(contenders, texts, MAX_BATCH)
    figures |= harness.named("handful", await compare(contenders, texts, HANDFUL))
    return figures | {"aiogpu.copies": captured.stats().copies}


async def lengths(gpu):
    """Texts of 8 to 256 tokens. Those named "log" are mostly short, as real ones are."""
    embed, embed_packed, longest = minilm(), workloads.packed_minilm(), LENGTHS[-1]
    texts, short_texts = (workloads.texts(embed, 8, longest, log_uniform=n) for n in (False, True))
    options, (ids, _) = {"max_batch": MAX_BATCH, "copies": FULL_BATCHES}, texts.arguments[0]
    tokens = aiogpu.Axis(*TOTALS, packed=True, longest=longest)
    width = len(texts.answers[0].wanted)
    packed_by_hand = by_hand.PackedBatches(embed_packed, TOTALS, longest, width, FULL_BATCHES)
    packed = await gpu.capture(embed_packed, torch.from_numpy(ids), lengths=tokens, **options)
    contenders = {
        "aiogpu": await capture(gpu, embed, texts, lengths=LENGTHS, **options),
        "packed": lambda ids, _mask: packed(ids),
        "packed_by_hand": packed_by_hand,
    }
    short = await compare(contenders, short_texts, CROWD)
    figures = await compare(contenders | {"batched": by_hand.Batched(embed)}, texts, CROWD)
    return figures | {f"log.{key}": each for key, each in short.items()}


async def eager(gpu):
    texts = workloads.texts(embed := minilm())
    contenders = {
        "aiogpu": await capture(gpu, embed, texts, max_batch=MAX_BATCH, eager=True),
        "batched": by_hand.Batched(embed),
    }
    return await compare(contenders, texts, CROWD)


async def resnet(gpu):
    pictures = workloads.pictures(classify := workloads.resnet50())
    contenders = {"aiogpu": await capture(gpu, classify, pictures, max_batch=MAX_BATCH, copies=1)}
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
