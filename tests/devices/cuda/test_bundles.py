"""Under a backlog, launches of kernels that cannot be slow share a stream and an event."""

import asyncio
import random
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.busy import kept_busy
from support.kernels import lasting

import aiogpu
from aiogpu.testing import Latch

pytestmark = [pytest.mark.anyio, pytest.mark.gpu]

MODULE = lasting(
    aiogpu.Module("""
extern "C" __global__ void add(int* x, int value) { x[threadIdx.x] += value; }
extern "C" __global__ void triple(int* x) { x[threadIdx.x] *= 3; }
extern "C" __global__ void wait(long long nanoseconds) {
    long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < nanoseconds);
}
""")
)
add, triple, wait = MODULE["add"], MODULE["triple"], MODULE["wait"]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def gpu():
    async with aiogpu.Runtime("cuda", max_streams=4) as runtime:
        await runtime.load(MODULE)
        yield runtime


async def test_bundles_keep_each_launchs_arguments_and_order_through_cancels(gpu):
    table, wanted, choices = (
        await gpu.zeros((512, 4), "i4"),
        np.zeros((512, 4), "i4"),
        random.Random(0),
    )
    rows = list(table)

    async def storm(share_of_triples):
        launches = []
        for _ in range(5000):
            row, value = choices.randrange(512), choices.randrange(1, 100)
            value = None if choices.random() < share_of_triples else value
            kernel, rest = (add, (value,)) if value else (triple, ())
            launches.append((gpu.launch(kernel, (rows[row], *rest), grid=1, block=4), row, value))
            if choices.random() < 0.02:
                choices.choice(launches[-50:])[0].cancel()
        for future, row, value in launches:
            await future.settled()
            if future.state == "finished":
                wanted[row] = wanted[row] + value if value else wanted[row] * 3
        assert_array_equal(await gpu.download(table), wanted)

    for share in (0, 0.3):
        await storm(share)
        async with kept_busy(gpu):
            await storm(share)


async def test_a_backlog_is_bundled_but_never_with_a_kernel_that_may_be_slow(gpu):
    gate, rows = await gpu.zeros(1), list(await gpu.zeros((256, 4), "i4"))
    for _ in range(100):  # so that all that is known of both is that they are quick
        await gpu.launch(wait, (0,), grid=1, block=1)
        await gpu.launch(add, (rows[0], 1), grid=1, block=4)
    async with Latch(gpu) as latch:
        held = latch.hold(writes=[gate, *rows])
        await latch.entered()
        quick = [gpu.launch(add, (row, 1), grid=1, block=4) for row in rows[:128]]
        slow = gpu.launch(wait, (aiogpu.Arg(500_000_000, reads=[gate]),), grid=1, block=1)
        quick += [gpu.launch(add, (row, 1), grid=1, block=4) for row in rows[128:]]
        latch.release()
        await held
    start = time.monotonic()
    await asyncio.gather(*quick)
    assert time.monotonic() - start < 0.4
    assert not slow.done()
    streams = [each._ticket.progress[-1] for each in quick]
    assert any(len(set(streams[at : at + 16])) == 1 for at in range(len(streams) - 16))
    await slow
