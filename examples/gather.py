"""Run independent kernels side by side: gathered, and then as one batch."""

import asyncio

import numpy as np

import aiogpu

module = aiogpu.Module("""
// Counts the steps of the Collatz sequence from each of the numbers first, first + 1, ...
extern "C" __global__ void collatz(long long first, int* steps, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    int count = 0;
    for (long long x = first + i; x != 1; ++count) x = x % 2 ? 3 * x + 1 : x / 2;
    steps[i] = count;
}""")
collatz = module["collatz"]

PARTS, N = 10, 10_000


def report(how, parts):
    steps = np.concatenate(parts)
    print(f"{how}: {steps.argmax() + 1} takes the most steps, {steps.max()}")


async def main():
    async with aiogpu.Runtime() as gpu:

        async def count(first):
            steps = await gpu.empty(N, "int32")
            gpu.launch(collatz, (first, steps, N), size=N)
            return await gpu.download(steps)  # waits for the kernel that writes `steps`

        # The kernels share no array, so they may run at the same time.
        async with asyncio.timeout(60):
            report("gathered", await asyncio.gather(*(count(1 + i * N) for i in range(PARTS))))

        # One future for all of them costs less than one each.
        parts = [await gpu.empty(N, "int32") for _ in range(PARTS)]
        launches = [collatz.bind((1 + i * N, part, N), size=N) for i, part in enumerate(parts)]
        await gpu.launch_batch(launches, ordered=False)
        report("batched", await asyncio.gather(*map(gpu.download, parts)))


asyncio.run(main())
