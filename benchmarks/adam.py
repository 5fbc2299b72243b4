"""Adam on 256M float32 parameters, against the device's copy bandwidth and PyTorch's fused Adam."""

import asyncio
import importlib.util

import numpy as np

import aiogpu
from aiogpu import ops
from benchmarks import harness

STEPS = 20  # queued together and timed as one, for every contender
LR, EPS = 1e-3, 1e-8
ADAM_PASSES = 7  # four arrays are read and three are written
TILES = 64


class Optimizer:
    def __init__(self, gpu, op, arrays):
        self.gpu, self.op, self.arrays, self.step = gpu, op, arrays, 0

    async def __call__(self):
        steps = range(self.step + 1, self.step + STEPS + 1)
        self.step += STEPS
        await asyncio.gather(
            *(self.op(self.gpu, *self.arrays, step=step, lr=LR, eps=EPS) for step in steps)
        )


def plain_copies(gpu, source, target):
    """The driver's own copy, with none of aiogpu in the way."""

    async def on_cpu():
        for _ in range(STEPS):
            np.copyto(target, source)

    async def on_gpu():
        import cupy

        for _ in range(STEPS):
            target.data.copy_from_device_async(source.data, source.nbytes)
        cupy.cuda.get_current_stream().synchronize()

    return on_cpu if gpu.device == "cpu" else on_gpu


def fused_adam(gpu, grad):
    import torch

    grad = torch.from_dlpack(grad)
    param = torch.zeros_like(grad, requires_grad=True)
    param.grad = grad
    optimizer = torch.optim.Adam([param], lr=LR, eps=EPS, fused=True)

    async def steps():
        for _ in range(STEPS):
            optimizer.step()
        if gpu.device != "cpu":
            torch.cuda.synchronize()

    return param, steps


async def run():
    async with aiogpu.Runtime() as gpu:
        size = 2**16 if gpu.device == "cpu" else 256 * 2**20
        tile = np.random.default_rng(0).standard_normal(size // TILES, "float32")
        param, grad, m, v, spare = [await gpu.zeros(size) for _ in range(5)]
        for part in grad.reshape(TILES, -1):
            await gpu.upload(tile, part)

        adam = Optimizer(gpu, ops.adam_step, (param, grad, m, v))
        actions = {"copy": plain_copies(gpu, grad, spare), "aiogpu": adam}
        if importlib.util.find_spec("torch"):
            their_param, actions["torch_fused"] = fused_adam(gpu, grad)
        else:
            print("PyTorch is not installed, so its fused Adam is left out.")
        times = await harness.in_turns(actions, rounds=7)

        # Under a constant gradient, the corrected moments are the gradient and its square.
        expected = -adam.step * LR * tile / (np.abs(tile) + EPS)
        for part in (slice(tile.size), slice(-tile.size, None)):
            np.testing.assert_allclose(await gpu.download(param[part]), expected, rtol=1e-3)
            np.testing.assert_array_equal(await gpu.download(spare[part]), tile)
            if "torch_fused" in times:
                theirs = their_param.detach()[part].cpu().numpy()
                np.testing.assert_allclose(theirs, expected, rtol=1e-3)

        gigabytes = STEPS * param.nbytes / 1e9
        copy_rate = 2 * gigabytes / times.pop("copy")
        figures = {"adam.copy.gb_per_s": copy_rate}
        for name, seconds in times.items():
            rate = ADAM_PASSES * gigabytes / seconds
            figures[f"adam.{name}.step_ms"] = seconds / STEPS * 1e3
            figures[f"adam.{name}.gb_per_s"] = rate
            figures[f"adam.{name}.of_copy_percent"] = 100 * rate / copy_rate
        return figures


def measure() -> dict[str, float]:
    return asyncio.run(run())


if __name__ == "__main__":
    harness.main(measure)
