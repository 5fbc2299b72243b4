"""Upload, compute and download as a pipeline, against each stage alone and against no overlap.

A stage alone has as many items in flight as the pipeline. The kernel is tuned to take as long as
the slower copy ("balanced", the hardest case) or twice that ("compute_bound"). The two copies slow
each other down, so they are also timed together, on unrelated buffers and with no pipeline.
"""

import asyncio
import functools

import numpy as np

import aiogpu
from benchmarks import harness

IN_FLIGHT = 8
ROUNDS = 3
MULTIPLIER, INCREMENT = 1664525, 1013904223

scramble = aiogpu.Module(
    """
extern "C" __global__ void scramble(unsigned* x, int n, int rounds, unsigned a, unsigned b) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    unsigned value = x[i];
    for (int round = 0; round < rounds; ++round) value = (value * a + b) ^ (value >> 15);
    x[i] = value;
}"""
)["scramble"]


class Stages:
    """Item i uses the buffers numbered i modulo IN_FLIGHT, which no other item in flight does."""

    def __init__(self, gpu, sources, buffers, targets):
        self.gpu, self.sources, self.buffers, self.targets = gpu, sources, buffers, targets
        self.rounds = 256

    async def upload(self, slot):
        await self.gpu.upload(self.sources[slot], self.buffers[slot])
        return slot

    async def compute(self, slot):
        x = self.buffers[slot]
        args = (x, x.size, self.rounds, MULTIPLIER, INCREMENT)
        await self.gpu.launch(scramble, args, size=x.size)
        return slot

    async def download(self, slot):
        await self.gpu.download(self.buffers[slot], self.targets[slot])
        return slot

    def check(self):
        sample = slice(None, None, self.sources[0].size // 16 - 1)
        values = np.array([each[sample] for each in self.sources])
        for _ in range(self.rounds):
            values = (values * np.uint32(MULTIPLIER) + np.uint32(INCREMENT)) ^ (values >> 15)
        np.testing.assert_array_equal([each[sample] for each in self.targets], values)


async def flow(items, *stages, in_flight=IN_FLIGHT):
    slots = (item % IN_FLIGHT for item in range(items))
    async with aiogpu.pipeline(slots, *stages, max_in_flight=in_flight) as results:
        async for _ in results:
            pass


async def each_alone(stage, items):
    """Without a pipeline, so that the yardstick does not share its costs."""

    async def repeat(slot):
        for _ in range(items // IN_FLIGHT):
            await stage(slot)

    await asyncio.gather(*map(repeat, range(IN_FLIGHT)))


async def tune(stages, ratio):
    async def seconds(stage):
        return await harness.median_seconds(lambda: each_alone(stage, 2 * IN_FLIGHT), 3)

    wanted = ratio * max(await seconds(stages.upload), await seconds(stages.download))
    for _ in range(3):
        stages.rounds = max(round(stages.rounds * wanted / await seconds(stages.compute)), 1)


async def scenario(stages, unrelated, ratio, items):
    await tune(stages, ratio)
    steps = {"upload": stages.upload, "compute": stages.compute, "download": stages.download}
    actions = {name: functools.partial(each_alone, step, items) for name, step in steps.items()}
    actions["both_copies"] = lambda: asyncio.gather(
        each_alone(stages.upload, items), each_alone(unrelated.download, items)
    )
    actions["pipeline"] = functools.partial(flow, items, *steps.values())
    times = await harness.in_turns(actions, ROUNDS)
    serial = functools.partial(flow, IN_FLIGHT, *steps.values(), in_flight=1)
    times["no_overlap"] = await harness.median_seconds(serial, ROUNDS) * items / IN_FLIGHT

    for target in stages.targets:
        target[:] = 0
    await actions["pipeline"]()
    stages.check()
    figures = {f"{name}.items_per_s": items / seconds for name, seconds in times.items()}
    slowest = max(times[name] for name in steps)
    return {**figures, "of_slowest_stage_percent": 100 * slowest / times["pipeline"]}


async def run():
    async with aiogpu.Runtime() as gpu:
        size, items = (2**14, 32) if gpu.device == "cpu" else (2**22, 192)
        buffers = [await gpu.empty(size, "uint32") for _ in range(2 * IN_FLIGHT)]
        pinned = [await gpu.empty_pinned(size, "uint32") for _ in range(2 * IN_FLIGHT)]
        for index, each in enumerate(pinned):
            each[:] = np.arange(index, index + size, dtype="uint32")
        pageable = [each.copy() for each in pinned]
        figures = {}
        for name, host, ratio, count in [
            ("pinned_balanced", pinned, 1, items),
            ("pinned_compute_bound", pinned, 2, items),
            ("pageable_balanced", pageable, 1, items // 2),
        ]:
            sources, targets = host[:IN_FLIGHT], host[IN_FLIGHT:]
            stages = Stages(gpu, sources, buffers[:IN_FLIGHT], targets)
            unrelated = Stages(gpu, sources, buffers[IN_FLIGHT:], targets)
            for key, value in (await scenario(stages, unrelated, ratio, count)).items():
                figures[f"pipeline.{name}.{key}"] = value
        return figures


def measure() -> dict[str, float]:
    return asyncio.run(run())


if __name__ == "__main__":
    harness.main(measure)
