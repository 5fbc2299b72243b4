import asyncio
import itertools

import anyio
import numpy as np
import pytest

import aiogpu
from aiogpu import pipeline
from aiogpu.testing import Latch

pytestmark = pytest.mark.anyio

double = aiogpu.Module("""
extern "C" __global__ void twice(float* x, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] *= 2;
}""")["twice"]


class Gates:
    """A stage that holds each item until its own gate opens."""

    def __init__(self, count):
        self.gates = [anyio.Event() for _ in range(count)]
        self.inside = set()

    async def __call__(self, item):
        self.inside.add(item)
        try:
            with anyio.fail_after(20):
                await self.gates[item].wait()
        finally:
            self.inside.remove(item)
        return item

    async def open(self, *items):
        for item in items:
            await anyio.wait_all_tasks_blocked()
            self.gates[item].set()
        await anyio.wait_all_tasks_blocked()


async def count_up(stop):
    for item in range(stop):
        await anyio.lowlevel.checkpoint()
        yield item


async def collect(*args, **options):
    async with pipeline(*args, **options) as results:
        return [each async for each in results]


async def test_upload_compute_download(gpu):
    async def compute(x):
        await gpu.launch(double, (x, x.size), size=x.size)
        return x

    chunks = [np.full(1001 + i, i, "f4") for i in range(20)]
    results = await collect(chunks, gpu.upload, compute, gpu.download, np.sum)
    assert results == [2 * i * (1001 + i) for i in range(20)]


@pytest.mark.parametrize("source", [range, count_up])
@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("count", [0, 1, 30])
async def test_every_item_passes_every_stage(source, ordered, count):
    results = await collect(source(count), lambda x: x + 1, str, ordered=ordered, max_in_flight=3)
    assert (results if ordered else sorted(results, key=int)) == [str(i + 1) for i in range(count)]


@pytest.mark.parametrize(("ordered", "expected"), [(True, [0, 1, 2]), (False, [2, 0, 1])])
async def test_order(ordered, expected):
    stage = Gates(3)
    async with pipeline(range(3), stage, ordered=ordered) as results:
        await stage.open(2, 0, 1)
        assert [each async for each in results] == expected


@pytest.mark.parametrize(("ordered", "expected"), [(True, [0, 1, 2]), (False, [2, 0, 1])])
@pytest.mark.parametrize("kind", ["plain", "async"])
async def test_the_order_in_which_items_enter_a_stage(ordered, expected, kind):
    stage, entered = Gates(3), []

    async def append(item):
        entered.append(item)

    last = entered.append if kind == "plain" else append
    async with pipeline(range(3), stage, last, ordered=ordered):
        await stage.open(2, 0, 1)
    assert entered == expected


async def test_no_item_overtakes_one_that_failed():
    stage, entered = Gates(3), []
    async with pipeline(range(3), stage, lambda x: 1 // (1 - x), entered.append) as results:
        await stage.open(2, 1, 0)
        await anext(results)
        with pytest.raises(ZeroDivisionError):
            await anext(results)
    assert entered == [1]


async def test_different_items_are_in_different_stages_at_once():
    stages = [Gates(3) for _ in range(3)]
    async with pipeline(range(3), *stages):
        await stages[0].open(0, 1)
        await stages[1].open(0)
        assert [stage.inside for stage in stages] == [{2}, {1}, {0}]


@pytest.mark.parametrize("ordered", [True, False])
async def test_a_slow_reader_holds_back_the_source(ordered):
    source = itertools.count()
    async with pipeline(source, max_in_flight=4, ordered=ordered) as results:
        await anext(results)
        await anyio.wait_all_tasks_blocked()
    assert next(source) == 5


async def test_a_result_does_not_wait_for_a_quiet_source():
    async def source():
        yield 7
        await anyio.sleep_forever()

    async with pipeline(source()) as results:
        with anyio.fail_after(20):
            assert await anext(results) == 7


@pytest.mark.parametrize("kind", ["sync", "async"])
@pytest.mark.parametrize("how", ["break", "error", "cancel"])
async def test_leaving_cancels_the_stages_and_closes_the_source(kind, how):
    stage, closed = Gates(10), []

    def sync_source():
        try:
            yield from range(10)
        finally:
            closed.append(True)

    async def async_source():
        try:
            for item in range(10):
                yield item
        finally:
            await anyio.lowlevel.checkpoint()
            closed.append(True)

    source = sync_source() if kind == "sync" else async_source()
    caught = None
    with anyio.CancelScope() as scope:
        try:
            async with pipeline(source, stage, max_in_flight=3) as results:
                await stage.open(0)
                async for _ in results:
                    assert stage.inside == {1, 2}
                    if how == "break":
                        break
                    if how == "error":
                        raise KeyError("reader")
                    scope.cancel()
        except KeyError as error:
            caught = error
    assert (stage.inside, closed) == (set(), [True])
    assert (caught is not None, scope.cancelled_caught) == (how == "error", how == "cancel")
    with pytest.raises(aiogpu.RuntimeClosed, match="async with"):
        await anext(results)


async def test_leaving_drops_queued_gpu_work(device):
    futures = []

    def compute(_):
        futures.append(gpu.launch(double, (x, 8), size=8))
        return futures[-1]

    async with aiogpu.Runtime(device, max_streams=1) as gpu, Latch(gpu) as latch:
        x = await gpu.upload(np.ones(8, "f4"))
        await gpu.load(double.module)
        latch.hold()
        await latch.entered()
        async with pipeline(range(100), compute, max_in_flight=3):
            await anyio.wait_all_tasks_blocked()
        for future in futures:
            await future.settled()
        latch.release()
        assert [future.state for future in futures] == ["dropped"] * 3
        assert (await gpu.download(x))[0] == 1


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (KeyError("stage"), KeyError),
        (asyncio.CancelledError(), aiogpu.DependencyError),
        (StopIteration(), RuntimeError),
        (StopAsyncIteration(), RuntimeError),
    ],
)
async def test_a_stage_error_comes_in_its_place_and_ends_the_results(error, kind):
    def fragile(item):
        if item == 2:
            raise error
        return item

    async with pipeline(itertools.count(), fragile) as results:
        assert [await anext(results), await anext(results)] == [0, 1]
        with pytest.raises(kind):
            await anext(results)
        assert [each async for each in results] == []


async def test_an_unordered_error_does_not_wait_for_earlier_items():
    stage = Gates(2)
    async with pipeline(range(2), stage, lambda x: 1 / (x - 1), ordered=False) as results:
        await stage.open(1)
        with pytest.raises(ZeroDivisionError):
            await anext(results)
    assert stage.inside == set()


@pytest.mark.parametrize("ordered", [True, False])
async def test_a_source_error_comes_after_the_items_before_it(ordered):
    async with pipeline((2 // (2 - i) for i in range(5)), ordered=ordered) as results:
        assert {await anext(results), await anext(results)} == {1, 2}
        with pytest.raises(ZeroDivisionError):
            await anext(results)


async def test_a_timeout_on_one_read_loses_nothing():
    stage = Gates(2)
    async with pipeline(range(2), stage) as results:
        with anyio.move_on_after(0.001) as scope:
            await anext(results)
        assert scope.cancelled_caught
        await stage.open(0, 1)
        assert [each async for each in results] == [0, 1]


async def test_a_cancel_around_the_block_reaches_a_busy_reader_as_a_cancel():
    with anyio.CancelScope() as scope:
        async with pipeline(range(3), lambda _: anyio.sleep_forever()) as results:
            scope.cancel()
            with anyio.CancelScope(shield=True):
                await anyio.wait_all_tasks_blocked()
            await anext(results)
    assert scope.cancelled_caught


async def test_several_readers_share_the_results():
    seen = []

    async def read(results):
        seen.extend([each async for each in results])

    with anyio.fail_after(20):
        async with pipeline(count_up(50)) as results, anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(read, results)
    assert sorted(seen) == list(range(50))


@pytest.mark.parametrize(
    ("args", "options", "words"),
    [
        ((print, [1]), {}, "source has type"),
        (([1], str, [str]), {}, "stage 1 has type list"),
        (([1], str), {"max_in_flight": 0}, "max_in_flight is 0"),
    ],
)
def test_bad_arguments_are_named(args, options, words):
    with pytest.raises(aiogpu.ArgumentError, match=words):
        pipeline(*args, **options)


async def test_iterating_without_entering_says_how_to_enter():
    with pytest.raises(aiogpu.ArgumentError, match="async with pipeline"):
        aiter(pipeline([1], str))
