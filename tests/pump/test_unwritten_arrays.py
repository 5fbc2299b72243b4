"""A new array whose first writer was lost holds another request's data, so nothing may read it."""

import gc

import numpy as np
import pytest
from support.arrays import ints, listed, uploaded
from support.holding import keep_queued, opened
from support.kernels import ONE_THREAD, affine, copy_one, put, stoppable

from aiogpu import Arg, DependencyError

pytestmark = pytest.mark.anyio
NEVER_WRITTEN = "a new array that nothing has written"


@pytest.fixture
async def held(device):
    """A runtime, its latch, and an array on which work stays queued."""
    async with opened(device) as (gpu, latch):
        gate = await uploaded(gpu, 5, 5)
        await keep_queued(latch, gate)
        yield gpu, latch, gate


async def without_writer(gpu, gate):
    new = await gpu.empty(4, "i4")
    gpu.launch(copy_one, (gate, new), **ONE_THREAD).cancel()
    return new


READERS = {
    "download": lambda gpu, x: gpu.download(x),
    "view": lambda gpu, x: gpu.download(x[1:3]),
    "copy": lambda gpu, x: gpu.copy(x),
    "launch": lambda gpu, x: gpu.launch(copy_one, (x, ints(1)), **ONE_THREAD),
    "in place": lambda gpu, x: gpu.launch(affine, (x, 2, 1, 4), size=4),
    "run": lambda gpu, x: gpu.run(lambda x: x.sum(), x),
}


@pytest.mark.parametrize("reader", READERS)
async def test_readers_fail_however_late_they_come(held, reader):
    gpu, latch, gate = held
    new = await gpu.empty(4, "i4")
    writer = gpu.launch(copy_one, (gate, new), **ONE_THREAD)
    queued = READERS[reader](gpu, new)
    writer.cancel()
    latch.release()
    with pytest.raises(DependencyError, match=f"{NEVER_WRITTEN}: copy_one was to write it"):
        await queued
    await gpu.drain()
    for _ in range(2):
        with pytest.raises(DependencyError, match=NEVER_WRITTEN):
            await READERS[reader](gpu, new)


WRITERS = {
    "the same kernel": lambda gpu, x, five: gpu.launch(copy_one, (five, x), **ONE_THREAD),
    "another kernel": lambda gpu, x, five: gpu.launch(put, (x, 5), **ONE_THREAD),
    "fill": lambda gpu, x, five: gpu.fill(x, 5),
    "upload": lambda gpu, x, five: gpu.upload(np.full(4, 5, "i4"), out=x),
    "run": lambda gpu, x, five: gpu.run(lambda x: x.fill(5), Arg(x, access="write")),
}


@pytest.mark.parametrize("writer", WRITERS)
async def test_writing_the_array_makes_it_readable(held, writer):
    gpu, latch, gate = held
    new = await without_writer(gpu, gate)
    WRITERS[writer](gpu, new, gate)
    result = gpu.download(new)
    latch.release()
    assert (await result)[0] == 5


async def test_a_function_that_raised_may_be_tried_again_but_not_read_after(gpu):
    def write(x, value):
        x.fill(1 // value)

    new = await gpu.empty(2, "i4")
    with pytest.raises(ZeroDivisionError):
        await gpu.run(write, new, 0)
    with pytest.raises(DependencyError, match=NEVER_WRITTEN):
        await gpu.download(new)
    await gpu.run(write, new, 1)
    assert await listed(gpu, new) == [1, 1]


async def test_only_the_part_that_lost_its_writer_is_refused(held):
    gpu, latch, gate = held
    new = await gpu.empty(4, "i4")
    gpu.fill(new[:2], 3)
    gpu.launch(copy_one, (gate, new[2:]), **ONE_THREAD).cancel()
    latch.release()
    assert await listed(gpu, new[:2]) == [3, 3]
    with pytest.raises(DependencyError):
        await gpu.download(new)


async def test_the_loss_passes_on_to_the_new_outputs_of_readers(held):
    gpu, latch, gate = held
    first, second = await without_writer(gpu, gate), await gpu.empty(1, "i4")
    latch.release()
    with pytest.raises(DependencyError):
        await gpu.launch(copy_one, (first, second), **ONE_THREAD)
    with pytest.raises(DependencyError, match=NEVER_WRITTEN):
        await gpu.download(second)


async def test_an_array_that_was_written_outlives_a_cancelled_writer(held):
    gpu, latch, gate = held
    new = await gpu.empty(1, "i4")
    gpu.launch(put, (new, 9), **ONE_THREAD)
    gpu.launch(copy_one, (gate, new), **ONE_THREAD).cancel()
    result = gpu.download(new)
    latch.release()
    assert (await result).tolist() == [9]


async def test_a_view_outlives_its_array_and_is_still_refused(held):
    gpu, latch, gate = held
    view = (await without_writer(gpu, gate)).reshape(2, 2)
    latch.release()
    await gpu.drain()
    gc.collect()
    with pytest.raises(DependencyError):
        await gpu.download(view)


async def test_the_memory_is_readable_once_another_array_has_it(held):
    gpu, latch, gate = held
    lost = [await without_writer(gpu, gate) for _ in range(20)]
    latch.release()
    await gpu.drain()
    lost.clear()
    again = [await uploaded(gpu, i, i, i, i) for i in range(20)]
    assert [await listed(gpu, each) for each in again] == [[i] * 4 for i in range(20)]


async def test_a_graph_whose_first_replay_was_cancelled_replays(held):
    gpu, latch, gate = held
    middle, out = await gpu.empty(1, "i4"), await gpu.empty(1, "i4")
    steps = [copy_one.bind(pair, **ONE_THREAD) for pair in ((gate, middle), (middle, out))]
    graph = await gpu.record(steps, outputs=[out])
    graph.replay().cancel()
    second = graph.replay()
    latch.release()
    assert (await second)[0].tolist() == [5]


async def test_a_kernel_that_its_token_stopped_has_not_written_a_new_array(device):
    async with opened(device) as (gpu, latch):
        new = await gpu.empty(4, "i4")
        future = gpu.launch(stoppable, (latch.argument(), new), **ONE_THREAD)
        await latch.entered()
        future.cancel()
        with pytest.raises(DependencyError, match=NEVER_WRITTEN):
            await gpu.download(new)
