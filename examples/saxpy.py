"""Launch a kernel on host arrays, then gather launches on arrays that stay on the device."""

import asyncio

import numpy as np

import aiogpu

module = aiogpu.Module("""
extern "C" __global__ void saxpy(float a, const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}""")
saxpy = module["saxpy"]


async def main():
    n = 1 << 20
    x, y = np.ones(n, "f4"), np.zeros(n, "f4")
    await aiogpu.launch(saxpy, (2.0, x, y, n), size=n)  # host arrays travel both ways

    async with aiogpu.Runtime() as gpu:  # or keep data on the device
        dx = await gpu.upload(x)
        outs = [await gpu.upload(y) for _ in range(8)]
        work = asyncio.gather(*(gpu.launch(saxpy, (2.0, dx, out, n), size=n) for out in outs))
        await asyncio.wait_for(work, timeout=5)
        print(await gpu.download(outs[0]), "on", gpu.properties.name)


asyncio.run(main())
