"""Several runtimes share one process. None of this needs Ray."""

import asyncio
import concurrent.futures
import threading

import numpy as np
import pytest
from support.polling import DEADLINE

import aiogpu
from aiogpu.testing import Latch
from pool.calls import module


async def scaled(gpu, factor):
    x = np.ones(64, "f4")
    await gpu.launch(module["scale"], (x, factor, x.size), size=x.size)
    return set(x.tolist())


@pytest.mark.anyio
async def test_one_that_is_full_or_closed_does_not_hold_up_another(device):
    async with aiogpu.Runtime(device) as second:
        async with aiogpu.Runtime(device, max_streams=1, max_pending=1) as first:
            assert await scaled(second, 2.0) == {2.0}
            async with Latch(first) as latch:
                hold = latch.hold()
                await latch.entered()
                with pytest.raises(aiogpu.Overloaded):
                    await scaled(first, 3.0)
                assert await scaled(second, 4.0) == {4.0}
                assert (len(first.pending()), len(second.pending())) == (1, 0)
            await hold
            assert await aiogpu.current_runtime() is first
        assert await aiogpu.current_runtime() is second
        assert await scaled(second, 5.0) == {5.0}


@pytest.mark.anyio
async def test_a_fault_on_one_device_leaves_another_working(caplog):
    async with aiogpu.Runtime("cpu") as first, aiogpu.Runtime("cpu") as second:
        with pytest.raises(aiogpu.DeviceFault):
            await first.launch(module["trap"], grid=1, block=1)
        assert (first.healthy, second.healthy) == (False, True)
        assert await scaled(second, 2.0) == {2.0}


def test_each_thread_has_its_own_loop_and_runtime(device):
    all_open = threading.Barrier(3, timeout=DEADLINE)

    async def main(factor):
        async with aiogpu.Runtime(device) as gpu:
            await asyncio.to_thread(all_open.wait)
            assert await aiogpu.current_runtime() is gpu
            return set().union(*await asyncio.gather(*(scaled(gpu, factor) for _ in range(50))))

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        results = threads.map(lambda factor: asyncio.run(main(factor)), (2.0, 3.0, 4.0))
        assert list(results) == [{2.0}, {3.0}, {4.0}]
