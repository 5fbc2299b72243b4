"""As in plain CUDA, work under the default stream follows every blocking stream.

A capture on a blocking stream ends that for the whole process, so this test has its own.
"""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, cupy, numpy as np, aiogpu
from support.busy import pause, put_late

copy_one = aiogpu.Module("__global__ void k(const int* in, int* out) { *out = *in; }")["k"]

async def main():
    side, out = cupy.cuda.Stream(), np.zeros(1, "i4")

    def on_the_side(x, value):
        with side:
            put_late(x, value, 50)

    async def by_launch(x):
        await gpu.launch(copy_one, (x, out), size=1)
        return out

    async def by_run(x):
        return await gpu.run(lambda x: x.get(), x)

    async with aiogpu.Runtime("cuda") as gpu:
        x = await gpu.zeros(1, "i4")
        for read in (gpu.download, by_launch, by_run):
            await gpu.run(pause, 0)
            on_the_side(x, 0)
            await read(x)  # so that nothing is loaded later, which would wait for the device
            for value, is_loaded in enumerate([False, True], start=1):
                if is_loaded:
                    gpu.run(pause, 30)
                    await asyncio.sleep(0.005)
                on_the_side(x, value)
                print((await read(x)).item())
                await gpu.drain()
        await gpu.run(on_the_side, x, 3)
        print(side.done)

asyncio.run(main())
"""


@pytest.mark.gpu
def test_operations_and_the_end_of_a_call_wait_for_a_plain_cupy_stream():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, env=environment)
    assert done.stdout.split() == [*"121212", "True"], done.stderr
