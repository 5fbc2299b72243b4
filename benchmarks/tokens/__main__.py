"""Token generation with slots, beside hand-made graphs and transformers. Every check is on.

It takes a model and a load, such as `1b steady`, so that all four can prepare side by side.
"""

import asyncio
import itertools
import statistics
import sys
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
REFRESHING_TOKENS = 32
# The shapes of SmolLM2-135M and of Llama 3.2 1B.
_FIELDS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
MODELS = {"135m": ((49152, 576, 1536, 30, 9), 3), "1b": ((128256, 2048, 8192, 16, 32), 8)}
_random = np.random.default_rng(0)


def llama(name):
    sizes, key_heads = MODELS[name]
    config = transformers.LlamaConfig(
        **dict(zip(_FIELDS.split(), sizes, strict=True)), num_key_value_heads=key_heads
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        return transformers.LlamaForCausalLM(config).half().eval()


async def load(contender, prompts, delays, count):
    """Also gives each client's tokens."""
    firsts, gaps = [], []

    async def client(prompt, delay):
        await asyncio.sleep(delay)
        times, tokens = [harness.clock()], []
        async for token in contender.generate(prompt, count):
            times.append(harness.clock())
            tokens.append(token)
        firsts.append(times[1] - times[0])
        gaps.extend(b - a for a, b in itertools.pairwise(times[1:]))
        return tokens

    start, cpu_start = harness.clock(), time.process_time()
    texts = await asyncio.gather(*map(client, prompts, delays))
    elapsed, cpu = harness.clock() - start, time.process_time() - cpu_start
    return np.array(texts), {
        "tokens_per_s": len(prompts) * count / elapsed,
        "first_token_ms": statistics.median(firsts) * 1e3,
        "between_p99_ms": harness.percentile(gaps, 0.99) * 1e3,
        "cpu_percent": cpu / elapsed * 100,
    }


def new_prompts(lengths):
    """Which no cache of prefixes has seen."""
    return [_random.integers(10, 40_000, length).tolist() for length in lengths]


async def one_round(contenders, lengths, seconds):
    prompts, delays = new_prompts(lengths), _random.uniform(0, seconds, len(lengths))
    texts, figures = [], {}
    for name, contender in contenders.items():
        tokens, found = await load(contender, prompts, delays, NEW)
        figures |= harness.named(name, found)
        texts.append(tokens[:, :4])
    # Random weights make near ties, after which two right texts differ.
    assert len(prompts) == 1 or all((each == texts[0]).mean() > 0.8 for each in texts), texts
    return figures


async def compare(name, callers, context, scenes):
    model, figures = llama(name), {}
    async with aiogpu.Runtime("cuda") as gpu:
        contenders = {
            "aiogpu": await Decoder().start(gpu, model, callers, context, greedy=True),
            "by_hand": peers.ByHand(model, callers, context),
            "transformers": peers.ContinuousBatching(model, callers, context),
        }
        for lengths, seconds, _ in scenes.values():
            await one_round(contenders, lengths, seconds)  # transformers records its graphs here
        harness.settle_collector()
        harness.wait_for_turn()
        # The GPU has been idle, and aiogpu's estimates of time are from while it was shared.
        prompts = new_prompts([PROMPT] * CLIENTS)
        await load(contenders["aiogpu"], prompts, [0] * CLIENTS, REFRESHING_TOKENS)
        for scene, (lengths, seconds, rounds) in scenes.items():
            samples = [await one_round(contenders, lengths, seconds) for _ in range(rounds)]
            medians = {key: statistics.median(each[key] for each in samples) for key in samples[0]}
            figures |= harness.named(scene, medians)
        contenders["transformers"].close()
    return figures


def measure(name, kind):
    if kind == "steady":
        scenes = {"many": ([PROMPT] * CLIENTS, 0, 2), "one": ([PROMPT], 0, 1)}
        return asyncio.run(compare(name, CLIENTS, PROMPT + NEW, scenes))
    lengths = np.random.default_rng(0).integers(8, LONGEST_PROMPT + 1, CROWD)
    scenes = {"arriving": (lengths, ARRIVAL_SECONDS, 1)}
    return asyncio.run(compare(name, CROWD, LONGEST_PROMPT + NEW, scenes))


if __name__ == "__main__":
    harness.main(measure, prepares=True, part=sys.argv[1:])
