"""Token generation with slots, beside hand-made graphs and transformers. Every check is on."""

import asyncio
import itertools
import statistics
import time

import numpy as np
import torch
import transformers

import aiogpu
from benchmarks import harness
from benchmarks.tokens import peers
from examples.models.decoder import Decoder

PROMPT, NEW, CLIENTS = 32, 96, 64
CROWD, LONGEST_PROMPT, ARRIVAL_SECONDS = 256, 512, 2.0
ROUNDS = 2
# The shapes of SmolLM2-135M and of Llama 3.2 1B.
_FIELDS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
MODELS = {"135m": ((49152, 576, 1536, 30, 9), 3), "1b": ((128256, 2048, 8192, 16, 32), 8)}


def llama(name):
    sizes, key_heads = MODELS[name]
    config = transformers.LlamaConfig(
        **dict(zip(_FIELDS.split(), sizes, strict=True)), num_key_value_heads=key_heads
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        return transformers.LlamaForCausalLM(config).half().eval()


async def load(contender, prompts, delays):
    """Also gives each client's tokens."""
    firsts, gaps = [], []

    async def client(prompt, delay):
        await asyncio.sleep(delay)
        times, tokens = [harness.clock()], []
        async for token in contender.generate(prompt, NEW):
            times.append(harness.clock())
            tokens.append(token)
        firsts.append(times[1] - times[0])
        gaps.extend(b - a for a, b in itertools.pairwise(times[1:]))
        return tokens

    start, cpu_start = harness.clock(), time.process_time()
    texts = await asyncio.gather(*map(client, prompts, delays))
    elapsed, cpu = harness.clock() - start, time.process_time() - cpu_start
    return np.array(texts), {
        "tokens_per_s": len(prompts) * NEW / elapsed,
        "first_token_ms": statistics.median(firsts) * 1e3,
        "between_p99_ms": harness.percentile(gaps, 0.99) * 1e3,
        "cpu_percent": cpu / elapsed * 100,
    }


async def compare(contenders, lengths, seconds, rounds):
    random, samples = np.random.default_rng(0), {name: [] for name in contenders}
    harness.settle_collector()
    for _ in range(1 + rounds):  # with new prompts, which no cache of prefixes has seen
        prompts = [random.integers(10, 40_000, length).tolist() for length in lengths]
        delays, texts = random.uniform(0, seconds, len(prompts)), []
        for name, contender in contenders.items():
            tokens, figures = await load(contender, prompts, delays)
            samples[name].append(figures)
            texts.append(tokens[:, :4])
        # Random weights make near ties, after which two right texts differ.
        assert len(prompts) == 1 or all((each == texts[0]).mean() > 0.8 for each in texts), texts
    return {
        f"{name}.{key}": statistics.median(each[key] for each in rows[1:])
        for name, rows in samples.items()
        for key in rows[0]
    }


async def scenes(name, callers, context, loads):
    model, figures = llama(name), {}
    async with aiogpu.Runtime("cuda") as gpu:
        contenders = {
            "aiogpu": await Decoder().start(gpu, model, callers, context, greedy=True),
            "by_hand": peers.ByHand(model, callers, context),
            "transformers": peers.ContinuousBatching(model, callers, context),
        }
        for scene, arguments in loads.items():
            found = await compare(contenders, *arguments)
            figures |= {f"{name}.{scene}.{key}": value for key, value in found.items()}
        contenders["transformers"].close()
    return figures


def measure():
    figures, lengths = {}, np.random.default_rng(0).integers(8, LONGEST_PROMPT + 1, CROWD)
    steady = {"many": ([PROMPT] * CLIENTS, 0, ROUNDS), "one": ([PROMPT], 0, 1)}
    for name in MODELS:
        figures |= asyncio.run(scenes(name, CLIENTS, PROMPT + NEW, steady))
        crowd = {"crowd": (lengths, ARRIVAL_SECONDS, 1)}
        figures |= asyncio.run(scenes(name, CROWD, LONGEST_PROMPT + NEW, crowd))
    return figures


if __name__ == "__main__":
    harness.main(measure)
