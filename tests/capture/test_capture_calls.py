"""What a captured function takes and gives."""

import collections
import threading

import anyio
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.arrays import library_of, listed
from support.capturing import affine, call_until_replayed, closed_gate, rows
from support.polling import DEADLINE, until
from support.tasks import in_tasks, results_of

import aiogpu
from aiogpu import ArgumentError

pytestmark = pytest.mark.anyio


async def test_host_arrays_give_numpy_arrays(capture):
    captured = await capture(affine, rows(2))
    assert isinstance(captured, aiogpu.Captured)
    for start in range(3):
        result = await captured(x := rows(2, start))
        assert type(result) is np.ndarray
        assert_array_equal(result, affine(x), strict=True)


@pytest.mark.parametrize("example_on_device", [False, True])
async def test_one_device_argument_gives_device_arrays(gpu, capture, example_on_device):
    x = await gpu.upload(rows(2))
    captured = await capture(lambda x, y: x - y, x if example_on_device else rows(2), rows(2))
    for y in (rows(2, 5), await gpu.upload(rows(2, 5))):
        result = await captured(x, y)
        assert type(result) is type(x)
        assert await listed(gpu, result) == [[-5] * 4] * 2


async def test_the_function_gets_the_devices_arrays(gpu, capture):
    seen = []
    await capture(lambda x: seen.append(x) or x + 1, rows())
    kind = type(await gpu.empty(1))
    assert {isinstance(each, kind) for each in seen} == {True}


@pytest.mark.parametrize("on_device", [False, True])
async def test_a_result_keeps_its_containers_and_dtypes(gpu, capture, on_device):
    pair = collections.namedtuple("pair", "big total")

    def several(x):
        return {"pair": pair(x > 2, x.sum(1).astype("i8")), "list": [x, x[:, ::2]], "one": (-x,)}

    captured = await capture(several, rows(), max_batch=4)
    for x in (rows(3), rows(3, 7)):
        result = await captured(await gpu.upload(x) if on_device else x)
        assert [type(each) for each in result.values()] == [pair, list, tuple]
        for key, arrays in several(x).items():
            for found, wanted in zip(result[key], arrays, strict=True):
                found = await gpu.download(found) if on_device else found
                assert_array_equal(found, wanted, strict=True)


async def test_arguments_and_results_may_have_no_axes(capture):
    captured = await capture(lambda x, by: (x * by).sum(), rows(), np.array(1, "f4"))
    for by in (2, 3):
        assert_array_equal(
            await captured(rows(), np.array(by, "f4")), np.float32(10 * by), strict=True
        )


@pytest.mark.parametrize("on_device", [False, True])
async def test_no_later_call_changes_a_result(gpu, capture, on_device):
    captured = await capture(lambda x: x, rows(), max_batch=2)
    xs = [await gpu.upload(rows(1, i)) if on_device else rows(1, i) for i in range(20)]
    results = await results_of(map(captured, xs))
    await captured.aclose()
    assert [each.tolist() for each in results] == [rows(1, i).tolist() for i in range(20)]
    results[0][...] = 0
    assert (xs[0].tolist(), results[1].tolist()) == (rows().tolist(), rows(1, 1).tolist())


async def test_a_function_that_writes_its_argument_leaves_the_callers_alone(gpu, capture):
    def in_place(x):
        x += 1
        return x

    captured = await capture(in_place, example := rows())
    for x in (rows(), rows(), await gpu.upload(rows())):
        assert (await captured(x)).tolist() == rows(1, 1).tolist()
        assert x.tolist() == example.tolist() == rows().tolist()


async def test_a_host_array_may_have_any_layout(capture):
    captured = await capture(affine, rows(), max_batch=4)
    read_only = rows(4)
    read_only.flags.writeable = False
    views = [rows(8)[::2], rows(4).T, rows(4)[::-1], rows(4).astype(">f4"), read_only]
    # The first of a shape is checked in full, and the rest may take a short cut.
    for x in [rows(4), *views, np.broadcast_to(rows(), (4, 4)), memoryview(rows(4))]:
        assert_array_equal(await captured(x), affine(np.asarray(x)))


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.slow
async def test_large_arrays_arrive_whole(gpu, capture, on_device):
    captured = await capture(affine, rows(1, width=300_001), max_batch=2)
    x = rows(5, width=300_001)
    result = await captured(await gpu.upload(x) if on_device else x)
    assert_array_equal(await gpu.download(result) if on_device else result, affine(x))


async def test_a_bad_argument_fails_that_call_alone(gpu, latch, capture):
    captured = await capture(lambda x, y: x + y, rows(), rows(), max_batch=8)
    await captured(rows(), rows())
    gate = await closed_gate(gpu, latch)
    good = [captured(rows(), rows(), after=gate)]
    for arguments, reason in [
        ((rows(),), "argument 2 is missing"),
        ((rows(), rows().astype("f8")), "argument 2 is float64.*float32"),
        ((rows()[0], rows()), "argument 1 .* 1 ax"),
        ((rows(), rows(2)), "same number of rows"),
        ((rows(), "text"), "argument 2"),
        ((None, rows()), "argument 1"),
        ((rows().astype(object), rows()), "argument 1"),
    ]:
        with pytest.raises(ArgumentError, match=reason):
            await captured(*arguments)
        good.append(captured(rows(), rows(), after=gate))
    with pytest.raises(ArgumentError, match="priority"):
        await captured(rows(), rows(), priority="urgent")
    latch.release()
    assert_array_equal(await results_of(good), [2 * rows()] * 8)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"max_batch": 0}, "max_batch"),
        ({"max_batch": 2.5}, "max_batch"),
        ({"lengths": ()}, "lengths"),
        ({"lengths": 8}, "lengths"),
        ({"lengths": (-1, 8)}, "length"),
        ({"lengths": (2,)}, "longest of lengths"),
        ({"copies": 0}, "copies"),
        ({"reads": [rows()]}, r"reads\[0\]"),
        ({"writes": 3}, "writes"),
    ],
    ids=str,
)
async def test_a_bad_option_is_refused(gpu, options, reason):
    with pytest.raises(ArgumentError, match=reason):
        await gpu.capture(affine, rows(), **options)


async def test_what_is_no_function_or_no_example_is_refused(gpu):
    for function in (None, anyio.sleep):
        with pytest.raises(ArgumentError, match="not a plain function"):
            await gpu.capture(function, rows())
    with pytest.raises(ArgumentError, match="example"):
        await gpu.capture(affine, object())


async def test_other_shapes_are_captured_on_demand(capture):
    captured = await capture(affine, rows(), max_batch=4)

    async def client(index):
        for count in (1, 3, 6):
            x = rows(count, index, width=3 + index % 4)
            assert_array_equal(await captured(x), affine(x), strict=True)

    await in_tasks(client, 8)


async def test_a_shape_that_does_not_recur_is_not_recorded(gpu):
    captured = await gpu.capture(affine, rows())
    for width in [*range(5, 41)] * 2:
        assert_array_equal(await captured(x := rows(1, width=width)), affine(x), strict=True)
    await gpu.drain()
    stats = captured.stats()
    assert (stats.graphs, stats.eager_batches) == (1, 72)


async def test_a_shape_that_recurs_gets_graphs_for_as_many_rows_as_it_needs(gpu):
    captured = await gpu.capture(affine, rows(), max_batch=16)
    first, x = captured.stats().graphs, rows(width=5)
    await call_until_replayed(captured, x)
    assert captured.stats().graphs == first + 1
    with anyio.fail_after(DEADLINE):
        while max(captured.stats().batch_sizes) < 16:
            assert_array_equal(await results_of(map(captured, [x] * 100)), [affine(x)] * 100)
    assert captured.stats().graphs == 2 * first


@pytest.mark.slow
async def test_the_cache_of_shapes_is_bounded(gpu):
    captured, counts = await gpu.capture(affine, rows()), []
    for width in [*range(1, 25), 1]:
        assert_array_equal(await call_until_replayed(captured, x := rows(width=width)), affine(x))
        counts.append(captured.stats().graphs)
    assert max(counts) == counts[-1] == 16
    captured.stats(reset=True)
    await captured(rows())
    assert captured.stats().eager_batches == 0


@pytest.mark.slow
async def test_shapes_are_evicted_by_memory_too(gpu, monkeypatch):
    captured = await gpu.capture(affine, rows())
    before = captured.stats().device_bytes
    await call_until_replayed(captured, rows(width=1 << 18))
    one = captured.stats().device_bytes - before + captured.stats().pinned_bytes
    monkeypatch.setattr("aiogpu._capture.cache.Cache._most_bytes", 2.5 * one)
    for width in range(1, 5):
        await call_until_replayed(captured, rows(width=(1 << 18) - width))
    assert captured.stats().graphs == 3


async def test_a_new_shape_stalls_neither_the_loop_nor_other_callers(gpu):
    began, finish = threading.Event(), threading.Event()

    def slow_when_wide(x):
        if x.shape[1] > 4:
            began.set()
            assert finish.wait(DEADLINE)
        return affine(x)

    captured = await gpu.capture(slow_when_wide, rows())
    wide = captured(rows(width=5))
    try:
        await until(began.is_set)
        with anyio.fail_after(DEADLINE / 4):
            assert_array_equal(await captured(rows()), affine(rows()))
            assert await listed(gpu, await gpu.run(library_of(gpu).ones, 1)) == [1]
        assert not wide.done()
    finally:
        finish.set()
    assert_array_equal(await wide, affine(rows(width=5)))


async def test_a_shape_that_the_function_refuses_fails_that_call_alone(capture):
    captured = await capture(lambda x: x.reshape(len(x), 2, -1), rows(), max_batch=4)
    odd, even = captured(rows(width=5)), captured(rows(width=6))
    with pytest.raises((aiogpu.CaptureError, ValueError), match="reshape"):
        await odd
    assert (await even).shape == (1, 2, 3)
    assert (await captured(rows())).shape == (1, 2, 2)


async def test_an_eager_function_may_read_values_and_choose_its_shape(gpu):
    captured = await gpu.capture(lambda x: x[x > float(x.mean())], rows(), eager=True)
    assert (await captured(np.array([[1, 1, 1, 9]], "f4"))).tolist() == [9]
    assert (await captured(rows())).tolist() == [3, 4]
    assert captured.stats().graphs == 0


async def test_a_value_that_an_eager_function_refuses_fails_that_call_alone(gpu, latch):
    def positive(x):
        if (x < 0).any():
            raise KeyError("negative")
        return affine(x)

    captured = await gpu.capture(positive, rows(), max_batch=8, eager=True)
    await results_of([captured(rows(count)) for count in (1, 3)])
    gate = await closed_gate(gpu, latch)
    first, bad, last = (captured(x, after=gate) for x in (rows(), -rows(), rows(1, 9)))
    latch.release()
    with pytest.raises(KeyError, match="negative"):
        await bad
    assert_array_equal(await results_of([first, last]), [affine(rows()), affine(rows(1, 9))])
