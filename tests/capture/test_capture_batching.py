"""`max_batch`, `lengths` and `copies`: joining, splitting and padding."""

import asyncio
import time
import weakref

import anyio
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.arrays import library_of
from support.capturing import UnseenEvent, affine, closed_gate, numbering, open_gate, rows
from support.polling import DEADLINE, until
from support.tasks import results_of

from aiogpu import ArgumentError, CaptureError, Runtime, tag

pytestmark = pytest.mark.anyio


async def test_a_lone_call_is_a_batch(capture):
    captured = await capture(affine, rows(), max_batch=64)
    for count in (1, 1, 3):
        assert_array_equal(await captured(rows(count)), affine(rows(count)))
    assert captured.stats().batch_sizes == {1: 2, 3: 1}


async def test_calls_that_wait_are_joined(gpu, latch):
    captured = await gpu.capture(affine, rows(), max_batch=8)
    gate, xs = await closed_gate(gpu, latch), [rows(2, 100 * i) for i in range(12)]
    futures = [captured(x, after=gate) for x in xs]
    await open_gate(gpu, latch)
    assert_array_equal(await results_of(futures), [affine(x) for x in xs])
    assert captured.stats().batch_sizes == {8: 3}


def test_tasks_that_call_again_and_again_come_to_share_one_batch():
    def slow(x):
        time.sleep(0.02)  # in every replay, on the CPU device
        return affine(x)

    async def caller(captured, number):
        await asyncio.sleep(0.01 * min(number, 1))
        for step in range(16):
            x = rows(1, 100 * number + step)
            assert_array_equal(await captured(x), affine(x))

    async def main():
        async with Runtime("cpu") as gpu:
            captured = await gpu.capture(slow, rows(), max_batch=8, copies=2, check=False)
            await asyncio.gather(*(caller(captured, number) for number in range(4)))
            return captured.stats().batch_sizes

    assert asyncio.run(main()).get(4, 0) >= 8


async def test_eager_calls_are_joined_while_the_function_is_busy(gpu):
    armed, began, finish = (UnseenEvent() for _ in range(3))

    def slow_once(x):
        if armed.is_set():
            began.set()
            assert finish.wait(DEADLINE)
        return affine(x)

    captured = await gpu.capture(slow_once, rows(), max_batch=8, eager=True)
    armed.set()
    futures = [captured(rows())]
    await until(began.is_set)
    futures += [captured(rows(1, i)) for i in range(1, 9)]
    try:
        with anyio.fail_after(DEADLINE / 12):
            await until(lambda: captured.stats().queued == 8)
    finally:
        finish.set()
    assert_array_equal(await results_of(futures), [affine(rows(1, i)) for i in range(9)])
    assert captured.stats().batch_sizes == {1: 1, 8: 1}


@pytest.mark.parametrize("on_device", [False, True])
async def test_a_larger_call_is_split(gpu, capture, on_device):
    captured = await capture(lambda x: (affine(x), x.sum(1)), rows(), max_batch=4)
    x = rows(11)
    results = await captured(await gpu.upload(x) if on_device else x)
    assert [each.tolist() for each in results] == [affine(x).tolist(), x.sum(1).tolist()]
    assert captured.stats().batch_sizes == {4: 2, 3: 1}


async def test_a_call_with_no_rows_gives_no_rows(capture):
    captured = await capture(affine, rows(), max_batch=4)
    for _ in range(2):
        assert_array_equal(await captured(rows(0)), rows(0), strict=True)


async def test_a_cancelled_call_takes_no_row(gpu, latch, capture):
    captured = await capture(affine, rows(), max_batch=8)
    gate = await closed_gate(gpu, latch)
    futures = [captured(rows(1, i), after=gate) for i in range(8)]
    for future in futures[::2]:
        future.cancel()
    await open_gate(gpu, latch)
    assert_array_equal(await results_of(futures[1::2]), [affine(rows(1, i)) for i in (1, 3, 5, 7)])
    assert [each.state for each in futures] == ["dropped", "finished"] * 4
    assert sum(size * count for size, count in captured.stats().batch_sizes.items()) == 4


async def test_only_an_axis_that_follows_the_length_is_cut_back(capture):
    def outputs(x):
        return affine(x), x.sum(1), x.sum(1)[:, None].repeat(8, 1)

    captured = await capture(outputs, rows(width=8), max_batch=2, lengths=(8, 16))
    for width in (1, 5, 8, 9, 16):
        x = rows(3, width=width)
        for found, wanted in zip(await captured(x), outputs(x), strict=True):
            assert_array_equal(found, wanted, strict=True)


async def test_lengths_need_no_max_batch_and_leave_other_axes_alone(capture):
    def scaled(x, by):
        return x * by[:, None, None]

    x, by = rows(2, width=15).reshape(2, 5, 3), rows(width=2)[0]
    captured = await capture(scaled, x, by, lengths=(8,))
    for length in (2, 5):
        part = x[:, :length].copy()
        assert_array_equal(await captured(part, by), scaled(part, by), strict=True)


async def test_a_call_that_is_too_long_is_refused(capture):
    captured = await capture(affine, rows(), lengths=(4, 8))
    with pytest.raises(ArgumentError, match=r"9 elements.*8"):
        await captured(rows(width=9))


async def test_short_calls_are_not_padded_to_the_length_of_long_ones(gpu, latch):
    captured = await gpu.capture(affine, rows(), max_batch=8, lengths=(4, 64))
    gate = await closed_gate(gpu, latch)
    futures = [captured(rows(width=width), after=gate) for width in (4, 64) * 8]
    await open_gate(gpu, latch)
    await results_of(futures)
    stats = captured.stats(reset=True)
    assert (stats.batch_sizes, stats.padding) == ({8: 2}, 0)
    await captured(rows(width=16))
    assert captured.stats().padding == 0.75


@pytest.mark.parametrize(("common", "rare"), [(4, 64), (64, 4)])
async def test_a_rare_length_does_not_starve(gpu, latch, capture, common, rare):
    captured = await capture(
        await numbering(gpu), rows(), max_batch=4, lengths=(4, 64), check=False
    )
    await results_of(captured(rows(count, width=n)) for count in (1, 2, 3, 4) for n in (4, 64))
    gate = await closed_gate(gpu, latch)
    futures = [captured(rows(width=rare if i == 8 else common), after=gate) for i in range(400)]
    await open_gate(gpu, latch)
    numbers = np.concatenate(await results_of(futures))
    assert np.count_nonzero(numbers < numbers[8]) < 100


@pytest.mark.parametrize("noisy", ["another length", "one large call"])
async def test_a_tag_waits_for_few_batches_of_another(gpu, latch, noisy):
    captured = await gpu.capture(
        await numbering(gpu), rows(), max_batch=4, lengths=(4, 64), check=False
    )
    gate = await closed_gate(gpu, latch)
    with tag("noisy"):
        calls = [rows(width=64)] * 200 if noisy == "another length" else [rows(200)]
        backlog = [captured(x, after=gate) for x in calls]
    with tag("quiet"):
        quiet = captured(rows(), after=gate)
    await open_gate(gpu, latch)
    numbers = np.concatenate(await results_of(backlog))
    assert len(numbers) == 200
    assert np.count_nonzero(numbers < await quiet) <= 3 * 4


async def test_a_table_that_is_cached_for_each_length_stays_right(gpu):
    class Positions:
        table = ()

        def __call__(self, x):
            if len(self.table) != x.shape[1]:
                self.table = x[0] * 0 + library_of(gpu).arange(x.shape[1], dtype="f4")
                tables.append(weakref.ref(self.table))
            return x * self.table

    tables = []
    captured = await gpu.capture(Positions(), rows(), lengths=(8, 32, 128))
    assert {len(each()) for each in tables if each() is not None} >= {8, 32, 128}
    for width in (100, 20, 5):
        assert_array_equal(await captured(x := rows(width=width)), x * np.arange(width))


async def test_a_bad_value_in_a_new_shape_fails_one_caller(gpu):
    def look_up(ids):
        if int(ids.max()) > 9:
            raise IndexError
        began.set()
        assert finish.wait(DEADLINE)
        return ids

    began, finish = UnseenEvent(), UnseenEvent()
    finish.set()
    captured = await gpu.capture(look_up, np.array([[1, 2]]), max_batch=8, eager=True)
    began.clear()
    finish.clear()
    first = captured(np.array([[1, 2]]))
    await until(began.is_set)
    bad, good = captured(np.array([[1, 2, 3], [1, 2, 99]])), captured(np.array([[1, 2, 3]]))
    await until(lambda: captured.stats().queued == 2)
    finish.set()
    assert [(await each).tolist() for each in (first, good)] == [[[1, 2]], [[1, 2, 3]]]
    with pytest.raises((CaptureError, IndexError)):
        await bad


@pytest.mark.parametrize("on_device", [False, True])
async def test_padding_holds_nothing_of_an_earlier_caller(gpu, capture, on_device):
    def everything_seen(x):
        return x[:, 0] * 0 + (x == 999).sum() + (x != x).sum(), x.sum(1)

    captured = await capture(everything_seen, rows(), max_batch=4, lengths=(4, 8), check=False)
    for count, width in [(3, 5), (1, 1), (3, 3), (1, 8)] * 2:
        for secret in (999, np.nan) * 2:
            await captured(np.full((4, 8), secret, "f4"))
        x = rows(count, width=width)
        seen, sums = await captured(await gpu.upload(x) if on_device else x)
        assert (seen.tolist(), sums.tolist()) == ([0] * count, x.sum(1).tolist())


async def test_each_copy_has_graphs_and_memory_of_its_own(gpu):
    one, three = [(await gpu.capture(affine, rows(), copies=n)).stats() for n in (1, 3)]
    assert three.graphs == 3 * one.graphs > 0
    assert three.device_bytes == 3 * one.device_bytes > 0
    assert three.pinned_bytes == 3 * one.pinned_bytes > 0
