"""Fit a network with one hidden layer, with aiogpu.ops and three small kernels."""

import asyncio

import numpy as np

import aiogpu
from aiogpu import ops

module = aiogpu.Module("""
extern "C" __global__ void activate(float* hidden, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) hidden[i] = tanhf(hidden[i]);
}

extern "C" __global__ void activate_backward(const float* hidden, float* grad, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) grad[i] *= 1 - hidden[i] * hidden[i];
}

extern "C" __global__ void subtract(float* output, const float* target, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) output[i] -= target[i];
}""")

SAMPLES, INPUTS, HIDDEN, STEPS = 256, 4, 32, 200


class Layer:
    async def start(self, gpu, weights):
        self.weights = await gpu.upload(weights.astype("float32"))
        self.grad, self.m, self.v = [await gpu.zeros(weights.shape) for _ in range(3)]
        return self


async def main():
    random = np.random.default_rng(0)
    inputs = random.uniform(-1, 1, (SAMPLES, INPUTS)).astype("float32")
    targets = np.sin(inputs.sum(axis=1, keepdims=True))

    async with aiogpu.Runtime() as gpu:
        x, y = await gpu.upload(inputs), await gpu.upload(targets)
        first = await Layer().start(gpu, random.normal(0, 0.5, (INPUTS, HIDDEN)))
        second = await Layer().start(gpu, random.normal(0, 0.2, (HIDDEN, 1)))
        hidden, hidden_grad = [await gpu.empty((SAMPLES, HIDDEN)) for _ in range(2)]
        error = await gpu.empty((SAMPLES, 1))
        n, scale = hidden.size, 2 / SAMPLES

        for step in range(1, STEPS + 1):
            # A whole step is queued at once. Each operation waits for those whose arrays it uses.
            await asyncio.gather(
                ops.gemm(gpu, x, first.weights, hidden),
                gpu.launch(module["activate"], (hidden, n), size=n),
                ops.gemm(gpu, hidden, second.weights, error),
                gpu.launch(module["subtract"], (error, y, SAMPLES), size=SAMPLES),
                ops.gemm(gpu, hidden, error, second.grad, alpha=scale, transpose_a=True),
                ops.gemm(gpu, error, second.weights, hidden_grad, alpha=scale, transpose_b=True),
                gpu.launch(module["activate_backward"], (hidden, hidden_grad, n), size=n),
                ops.gemm(gpu, x, hidden_grad, first.grad, transpose_a=True),
                *(
                    ops.adam_step(gpu, each.weights, each.grad, each.m, each.v, step=step, lr=0.02)
                    for each in (first, second)
                ),
            )
            if step == 1 or step % 50 == 0:
                print(f"step {step:3}: loss {np.mean(await gpu.download(error) ** 2):.5f}")


asyncio.run(main())
