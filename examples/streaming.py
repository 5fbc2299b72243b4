"""Stream frames through upload, a kernel and download, with a progress bar. Needs tqdm."""

import asyncio

import numpy as np
from tqdm import tqdm

import aiogpu

module = aiogpu.Module("""
extern "C" __global__ void threshold(const float* frame, unsigned char* mask, float level, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) mask[i] = frame[i] > level;
}""")

FRAMES, SHAPE = 64, (240, 320)


async def camera():
    """Frame i has a bright square with sides of i pixels."""
    for side in range(FRAMES):
        await asyncio.sleep(0.002)  # stands for a socket or a disk
        frame = np.zeros(SHAPE, "float32")
        frame[:side, :side] = 1
        yield frame


async def main():
    async with aiogpu.Runtime() as gpu:

        async def detect(frame):
            mask = await gpu.empty(frame.shape, "uint8")
            await gpu.launch(module["threshold"], (frame, mask, 0.5, frame.size), size=frame.size)
            return mask

        bright = 0
        # While one frame is in the kernel, the next goes up and the one before comes down.
        async with aiogpu.pipeline(camera(), gpu.upload, detect, gpu.download) as masks:
            with tqdm(total=FRAMES, unit="frame") as progress:
                async for mask in masks:
                    bright += np.count_nonzero(mask)
                    progress.update()
        print(f"{bright} bright pixels in {FRAMES} frames")


asyncio.run(main())
