"""What a capture costs apart from its replays: starting, new shapes, and a long queue of calls."""

import asyncio
import gc
import threading

import numpy as np
import torch
import transformers

import aiogpu
from benchmarks import harness
from benchmarks.models.workloads import DEVICE, DTYPE

SIDES = range(160, 448, 16)
BERT_GRAPHS = 54
BACKLOGS = {"graphs": 100_000, "eager": 20_000}


async def start_up(gpu):
    model = transformers.BertModel(transformers.BertConfig()).to(DEVICE, DTYPE).eval()

    @torch.inference_mode()
    def embed(ids, mask):
        return model(ids, mask).last_hidden_state[:, 0]

    ids = torch.randint(1000, 2000, (1, 12), device=DEVICE)
    embed(ids, mask := torch.ones_like(ids))  # the libraries' own start is not the capture's
    start = harness.clock()
    captured = await gpu.capture(
        embed, ids, mask, max_batch=64, lengths=(16, 32, 64, 128, 256, 512)
    )
    await captured(ids, mask)
    first_answer = harness.clock() - start
    async with asyncio.timeout(30):
        while captured.stats().graphs < BERT_GRAPHS:
            await captured(ids.repeat(3, 1), mask.repeat(3, 1))  # which needs the other sizes
            await asyncio.sleep(0.05)
    return {
        "bert.first_answer_s": first_answer,
        "bert.all_graphs_s": harness.clock() - start,
        "bert.graphs.count": captured.stats().graphs,
    }


async def new_shapes(gpu):
    """More sizes in turn than can keep their graphs, and then sizes that never recur."""
    resnet18 = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    model = transformers.ResNetModel(transformers.ResNetConfig(**resnet18)).to(DEVICE, DTYPE).eval()

    @torch.inference_mode()
    def describe(pixels):
        return model(pixels).pooler_output

    async def through_run(x):
        return await gpu.run(lambda: describe(torch.from_numpy(x).to(DEVICE)).cpu().numpy())

    def picture(height, width):
        return torch.rand(1, 3, height, width).to(DTYPE).numpy()

    captured = await gpu.capture(describe, torch.from_numpy(picture(224, 224)), max_batch=32)
    ways, figures = {"run": through_run, "aiogpu": captured}, {}
    streams = {
        "cycle": [picture(side, side + 8) for side in SIDES] * 40,
        "once": [picture(100 + each, 300) for each in range(12)],
    }
    for scene, pictures in streams.items():
        for x in pictures[: len(SIDES)]:  # cuDNN plans each size once, whoever calls
            await through_run(x)
        for name, call in ways.items():
            start = harness.clock()
            answers = [await call(x) for x in pictures]
            figures[f"{scene}.{name}.call_ms"] = (harness.clock() - start) / len(pictures) * 1e3
            assert np.allclose(answers[-1], await through_run(pictures[-1]), rtol=0.05, atol=0.05)
    return figures | {"cycle.device.mib": captured.stats().device_bytes / 2**20}


async def backlog_stall(gpu, count, eager):
    """The calls wait for an array that the function reads, and so are submitted as usual."""
    x, factor, opened = np.ones((1, 16), "f4"), await gpu.zeros(1), threading.Event()
    await gpu.fill(factor, 3)
    scale = await gpu.capture(lambda x: x * factor, x, max_batch=64, reads=[factor], eager=eager)
    await asyncio.gather(*(scale(x) for _ in range(256)))

    async def pile_up():
        gpu.fill(factor, 2, after=gpu.run(opened.wait, 20))
        futures = []
        for index in range(count):
            futures.append(scale(x))
            if index % 100 == 0:
                await asyncio.sleep(0)
        assert not futures[0].done()
        opened.set()
        while futures:
            assert (await futures.pop())[0, 0] == 2
            if len(futures) % 100 == 0:
                await asyncio.sleep(0)

    return await harness.worst_stall(pile_up)


async def backlogs(gpu):
    gc.disable()  # a full collection of this many futures takes longer than any other stall
    return {
        f"backlog.{name}.stall_ms": await backlog_stall(gpu, count, name == "eager") * 1e3
        for name, count in BACKLOGS.items()
    }


async def run(scene):
    async with aiogpu.Runtime(max_pending=2 * max(BACKLOGS.values())) as gpu:
        return await scene(gpu)


def measure():
    for scene in (start_up, new_shapes, backlogs):
        yield asyncio.run(run(scene))


if __name__ == "__main__":
    harness.main(measure)
