"""A process outlives any number of captures. A failure is a crash, so this uses a subprocess."""

import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, numpy as np, torch, aiogpu

async def main():
    async with aiogpu.Runtime("cuda") as gpu:
        one = torch.ones(1, 64, device="cuda")
        # Each capture has a numbered pool, and Python never frees the numbers up to 256.
        for _ in range(300):
            torch.cuda.graph_pool_handle()
        for count in range(8):
            add = await gpu.capture(lambda x: x * 2 + one, torch.rand(1, 64), max_batch=2)
            print((await add(np.full((1, 64), count, "f4"))).mean())
            await add.aclose()

asyncio.run(main())
"""


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_a_process_survives_more_than_256_private_pools(torch):
    command = [sys.executable, "-X", "faulthandler", "-c", PROGRAM]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    assert list(map(float, done.stdout.split())) == [2 * count + 1 for count in range(8)]
