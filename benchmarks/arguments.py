"""What it costs to submit a launch or a captured call, for each kind of argument."""

import asyncio
import statistics

import cupy
import numpy as np
import torch

import aiogpu
from benchmarks import harness, kernels

WIDTH, LAUNCHES, ROUNDS = 32, 200, 60
MAX_BATCH, LENGTHS, LENGTH = 64, (16, 32), 24


async def launches():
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


def masked_sum(x, mask):
    return (x * mask).sum(1)


async def captured_calls():
    rows = np.arange(LAUNCHES * LENGTH, dtype="f4").reshape(LAUNCHES, 1, LENGTH)
    mask, sums = np.ones((1, LENGTH), "f4"), rows.sum(2).tolist()
    kinds = {
        "packed": np.array,
        "strided": lambda x: x.repeat(2, 1)[:, ::2],
        "cupy": cupy.asarray,
        "torch": lambda x: torch.from_numpy(x).cuda(),
    }
    requests = {name: [(to(x), to(mask)) for x in rows] for name, to in kinds.items()}
    cupy.cuda.Device().synchronize()
    async with aiogpu.Runtime("cuda") as gpu:
        # Or else copies would be recorded during so short a run, and take the GIL from it.
        options = {"max_batch": MAX_BATCH, "lengths": LENGTHS, "copies": 4}
        of_arrays = await gpu.capture(masked_sum, *requests["packed"][1], **options)
        of_tensors = await gpu.capture(masked_sum, *requests["torch"][1], **options)
        harness.settle_collector()
        requests["keywords"] = requests["packed"]
        of_keywords = await gpu.capture(masked_sum, kwargs={"x": rows[1], "mask": mask}, **options)
        samples = {name: [] for name in requests}
        for turn in range(ROUNDS):
            for name, arguments in requests.items():
                call = of_tensors if name == "torch" else of_arrays
                start = harness.clock()
                if name == "keywords":
                    futures = [of_keywords(x=x, mask=mask) for x, mask in arguments]
                else:
                    futures = [call(x, mask) for x, mask in arguments]
                samples[name].append(harness.clock() - start)
                results = [await future for future in futures]
                if turn in (0, ROUNDS - 1):
                    assert [each.tolist() for each in results] == sums
                del futures, results  # so that freeing them is not timed as the next submission
    return {
        f"captured_{name}.submit_us": statistics.median(samples[name]) / LAUNCHES * 1e6
        for name in requests
    }


def measure():
    return asyncio.run(launches()) | asyncio.run(captured_calls())


if __name__ == "__main__":
    harness.main(measure)
