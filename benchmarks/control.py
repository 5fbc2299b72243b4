"""How soon a cancel frees the GPU, and high priority gets through."""

import asyncio
import statistics

import cupy

import aiogpu
from benchmarks import harness, kernels
from benchmarks.harness import clock

WIDTH, BLOCK = 32, 256
REPEATS = 15

stoppable = aiogpu.Module(
    kernels.SOURCE
    + r"""
extern "C" __global__ void until_cancelled(long long deadline, aiogpu::cancel_token token) {
    const long long start = nanoseconds();
    while (!token.cancelled() && nanoseconds() - start < deadline) {}
}

template <bool checks>
__global__ void iterate(float* out, int steps, aiogpu::cancel_token token) {
    float x = threadIdx.x;
    for (int step = 0; step < steps; ++step) {
        if (checks && token.cancelled()) return;
        for (int i = 0; i < 1000; ++i) x = x * 0.999f + 1.0f;
    }
    if (x < 0) out[0] = x;
}"""
)
checking, not_checking = stoppable["iterate<true>"], stoppable["iterate<false>"]


def summary(name, times):
    return {f"{name}.median_us": statistics.median(times) * 1e6, f"{name}.max_us": max(times) * 1e6}


async def cancelling(gpu, buffer, resident_blocks):
    times = []
    for _ in range(REPEATS):
        kernel = stoppable["until_cancelled"]
        future = gpu.launch(kernel, (1_000_000_000,), grid=resident_blocks, block=BLOCK)
        await asyncio.sleep(0.01)
        start = clock()
        future.cancel()
        await future.settled()
        times.append(clock() - start)

    def iterate(kernel):
        return lambda: gpu.launch(kernel, (buffer, 300), grid=resident_blocks, block=BLOCK)

    cost = await harness.in_turns({"on": iterate(checking), "off": iterate(not_checking)}, 3, 3)
    return summary("cancel", times) | {"token.cost_percent": (cost["on"] / cost["off"] - 1) * 100}


async def overtaking(gpu, buffer, resident_blocks):
    async def delay(priority, others):
        # 200 waves of 100 us blocks fill the GPU for 20 ms.
        filling = gpu.launch(kernels.spin, (100_000,), grid=200 * resident_blocks, block=BLOCK)
        rest = [gpu.launch(kernels.spin, (1000,), grid=1, block=BLOCK) for _ in range(others)]
        await asyncio.sleep(0.002)
        start = clock()
        await gpu.launch(kernels.increment, (buffer, WIDTH), size=WIDTH, priority=priority)
        elapsed = clock() - start
        await asyncio.gather(filling, *rest)
        return elapsed

    await delay("high", 64)
    figures = {}
    for priority in ("high", "normal"):
        figures |= summary(
            f"priority.{priority}", [await delay(priority, 64) for _ in range(REPEATS)]
        )
    return figures


async def compare():
    async with aiogpu.Runtime("cuda") as gpu:
        await gpu.load(kernels.module)
        await gpu.load(stoppable)
        buffer = await gpu.zeros(WIDTH)
        threads = cupy.cuda.Device().attributes["MaxThreadsPerMultiProcessor"]
        resident_blocks = gpu.properties.multiprocessors * (threads // BLOCK)
        harness.settle_collector()
        figures = await cancelling(gpu, buffer, resident_blocks)
        return figures | await overtaking(gpu, buffer, resident_blocks)


def measure():
    return asyncio.run(compare())


if __name__ == "__main__":
    harness.main(measure)
