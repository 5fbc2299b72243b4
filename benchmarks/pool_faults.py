"""How long requests wait after two faults in a row, when `setup` builds and captures MiniLM.

The first fault uses the spare up, so the second waits for a new process.
"""

import asyncio
import contextlib
import logging

import numpy as np

import aiogpu
from benchmarks import harness
from benchmarks.harness import clock

IDS = np.arange(1, 33)[None]
SECONDS_UP = 10  # a worker that ends sooner counts toward a crash loop, which the pool slows down

faulty = aiogpu.Module('extern "C" __global__ void trap() { __trap(); }')


async def setup(gpu):
    from transformers import BertModel  # noqa: F401, which it would import only when it is used

    from benchmarks.models import workloads

    start = clock()
    await gpu.load(faulty)
    examples = [workloads.torch.from_numpy(each) for each in (IDS, np.ones_like(IDS))]
    embed = await gpu.capture(workloads.minilm(), *examples, max_batch=workloads.MAX_BATCH)
    return embed, clock() - start


async def answer(gpu, state):
    embed, setup_seconds = state
    return np.asarray(await embed(IDS, np.ones_like(IDS))), setup_seconds


async def trap(gpu, state):
    await gpu.launch(faulty["trap"], grid=1, block=1)


async def two_faults():
    logging.getLogger("aiogpu").setLevel(logging.ERROR)
    async with aiogpu.Pool(workers=1, setup=setup) as pool:
        expected, _ = await pool.call(answer)
        await asyncio.sleep(SECONDS_UP)
        harness.wait_for_turn()
        start = clock()
        for _ in range(2):
            with contextlib.suppress(aiogpu.DeviceFault):
                await pool.call(trap)
        vector, setup_seconds = await pool.call(answer)
        stall = clock() - start
        np.testing.assert_allclose(vector, expected, atol=1e-3)
        assert pool.workers()[0].restarts == 2
    return {"stall.s": stall, "setup.s": setup_seconds}


def measure():
    return asyncio.run(two_faults())


if __name__ == "__main__":
    harness.main(measure, prepares=True)
