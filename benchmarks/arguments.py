"""What it costs to submit a launch, for each kind of argument."""

import asyncio
import statistics

import cupy
import torch

import aiogpu
from benchmarks import harness, kernels

WIDTH, LAUNCHES, ROUNDS = 32, 200, 60


async def compare():
    async with aiogpu.Runtime("cuda") as gpu:
        await gpu.load(kernels.module)
        launch, kernel, arg = gpu.launch, kernels.accumulate, aiogpu.Arg
        arrays = cupy.ones(WIDTH, "f4"), list(cupy.zeros((LAUNCHES, WIDTH), "f4"))
        tensors = torch.ones(WIDTH).cuda(), [torch.zeros(WIDTH).cuda() for _ in range(LAUNCHES)]

        def plain(x, targets):
            return [launch(kernel, (x, y, WIDTH), size=WIDTH) for y in targets]

        def wrapped(x, targets):
            return [
                launch(kernel, (x, arg(y, access="atomic"), WIDTH), size=WIDTH) for y in targets
            ]

        ways = {
            "cupy": (plain, arrays),
            "cupy_arg": (wrapped, arrays),
            "torch": (plain, tensors),
            "torch_arg": (wrapped, tensors),
        }
        cupy.cuda.Device().synchronize()
        harness.settle_collector()
        samples = {name: [] for name in ways}
        for _ in range(ROUNDS):
            for name, (submit, values) in ways.items():
                start = harness.clock()
                futures = submit(*values)
                samples[name].append(harness.clock() - start)
                for future in futures:
                    await future
        assert all((y == 2 * ROUNDS).all() for y in (*arrays[1], *tensors[1]))
        return {
            f"{name}.submit_us": statistics.median(samples[name]) / LAUNCHES * 1e6 for name in ways
        }


def measure():
    return asyncio.run(compare())


if __name__ == "__main__":
    harness.main(measure)
