"""With a packed `Axis`, calls of any lengths lie end to end, and each gets its own results."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.capturing import call_until_replayed, closed_gate, open_gate, row_sums, rows
from support.tasks import results_of

import aiogpu
from aiogpu import ArgumentError, Axis, CaptureError

pytestmark = pytest.mark.anyio

TOKENS = Axis(8, 16, 32, packed=True, longest=12)
OPTIONS = {"max_batch": 4, "lengths": TOKENS}


def by_row_and_position(x, packing):
    return row_sums(x, packing), x * 100 + packing.positions


def assert_right(x, results):
    assert_array_equal(results[0], x.sum(1))
    assert_array_equal(results[1], x * 100 + np.arange(x.shape[1]))


async def together(gpu, latch, captured, calls):
    gate = await closed_gate(gpu, latch)
    futures = [captured(*each, after=gate) for each in calls]
    await open_gate(gpu, latch)
    for future in futures:
        await future.settled()
    return [future.exception() or future.result() for future in futures]


async def test_calls_of_different_lengths_share_a_batch_of_the_next_total(gpu, latch, capture):
    captured = await capture(by_row_and_position, rows(), **OPTIONS)
    given = [rows(1, 0, 1), rows(2, 10, 3), rows(1, 20, 5)]
    results = await together(gpu, latch, captured, zip(given))
    for x, result in zip(given, results, strict=True):
        assert_right(x, result)
    assert (captured.stats().batch_sizes, captured.stats().padding) == ({4: 1}, 1 - 12 / 16)


async def test_a_batch_ends_where_the_greatest_total_does(gpu, latch, capture):
    captured = await capture(by_row_and_position, rows(), **OPTIONS)
    given = [rows(1, start, 12) for start in range(4)]
    for x, result in zip(given, await together(gpu, latch, captured, zip(given)), strict=True):
        assert_right(x, result)
    assert captured.stats().batch_sizes == {2: 2}


@pytest.mark.parametrize("shape", [(9, 1), (3, 12), (11, 7), (4, 8), (0, 3), (2, 0)], ids=str)
async def test_a_call_may_be_larger_than_a_batch_or_empty(capture, shape):
    captured = await capture(by_row_and_position, rows(), **OPTIONS)
    x = rows(shape[0], 0, shape[1])
    for _ in range(2):  # the second goes through the native binder
        assert_right(x, await captured(x))


async def test_the_function_sees_callers_then_zeros_then_empty_rows(gpu, capture):
    def look(x, packing):
        offsets, ones = packing.offsets, x[:, None] * 0 + 1
        return ones * x, ones * packing.row_ids, ones * packing.positions, ones * offsets

    axis = Axis(9, packed=True, longest=3)
    captured = await capture(look, rows(1, 0, 2), max_batch=3, lengths=axis, check=False)
    x = rows(2, 0, 2)
    for given in (x, await gpu.upload(x)):
        await captured(rows(3, 50, 3))  # which must leave nothing behind
        results = [
            each if given is x else await gpu.download(each) for each in await captured(given)
        ]
        assert [each[0, 0].tolist() for each in results] == [
            [1, 2, 3, 4, 0, 0, 0, 0, 0],
            [0, 0, 1, 1, 2, 2, 2, 3, 3],
            [0, 1, 0, 1, 0, 1, 2, 0, 1],
            [0, 2, 4, 7, 9, 9, 9],
        ]


async def test_arguments_that_are_not_packed_are_by_row(gpu, latch, capture):
    def scale(x, shifts, gain, packing):
        return (x + shifts[packing.row_ids]) * gain[packing.row_ids][:, None]

    x, shifts = np.ones((1, 3, 2), "f4"), rows(1, 0, 2)
    captured = await capture(scale, x, shifts, np.float32(2), max_batch=4, axes={"x": {1: TOKENS}})
    calls = [(rows(n, 0, 2 * n).reshape(n, n, 2), rows(n, n, 2), np.float32(n)) for n in (1, 2, 3)]
    for (x, shifts, gain), found in zip(
        calls, await together(gpu, latch, captured, calls), strict=True
    ):
        assert_array_equal(found, (x + shifts[:, None]) * gain)


async def test_a_new_shape_is_packed_before_and_after_it_has_graphs(gpu):
    captured = await gpu.capture(row_sums, np.ones((1, 3, 2), "f4"), **OPTIONS)
    x = rows(2, 0, 15).reshape(2, 5, 3)
    assert_array_equal(await captured(x), x.sum(1))
    assert_array_equal(await call_until_replayed(captured, x), x.sum(1))


async def test_a_batch_that_several_threads_pack(gpu):
    def number(x, packing):
        return x + packing.positions + packing.offsets[packing.row_ids + 1] * 0

    axis = Axis(100_000, 400_000, packed=True, longest=150_000)
    captured = await gpu.capture(number, np.arange(4)[None], max_batch=4, lengths=axis)
    given = [np.arange(2 * n).reshape(2, n) for n in (150_000, 7, 33_333, 149_999)]
    for x, found in zip(given, await results_of(list(map(captured, given))), strict=True):
        assert_array_equal(found, x + np.arange(x.shape[1]))


async def test_a_row_that_is_too_long_is_refused_at_the_call(capture):
    captured = await capture(by_row_and_position, rows(), **OPTIONS)
    good = captured(rows())
    with pytest.raises(ArgumentError, match=r"has 13 elements, but the longest .* is 12"):
        captured(rows(width=13))
    assert_right(rows(), await good)


async def test_a_bad_token_fails_alone(gpu, latch, capture, torch, device):
    words, places = torch.arange(50.0, device=device), torch.arange(12.0, device=device) / 16

    def embed(ids, packing):
        values = words[ids] + places[packing.positions]
        return values.new_zeros(len(packing.offsets) - 1).index_add_(0, packing.row_ids, values)

    captured = await capture(embed, torch.tensor([[1, 2, 3]]), **OPTIONS)
    given = [[[4, 5]], [[6, 50, 7]], [[8] * 12], [[9] * 12] * 2 + [[99] * 12], [[1]]]
    outcomes = await together(gpu, latch, captured, zip(map(np.array, given)))
    for ids, outcome in zip(map(np.array, given), outcomes, strict=True):
        if ids.max() < 50:
            assert_allclose(outcome, (ids + np.arange(ids.shape[1]) / 16).sum(1))
        else:
            assert isinstance(outcome, ArgumentError)
            assert f"got the index {ids.max()}" in str(outcome)
    assert gpu.healthy


async def test_a_table_that_is_shorter_than_the_longest_row_is_found(capture, torch, device):
    places = torch.arange(12.0, device=device)
    with pytest.raises(CaptureError, match=r"no row of 32 positions.*longest="):
        await capture(
            lambda x, packing: x + places[packing.positions],
            torch.rand(1, 4),
            max_batch=4,
            lengths=Axis(8, 32, packed=True),
        )


MIXING = {
    "the whole batch": lambda x, packing: x - x.mean(),
    "the position before": lambda x, packing: x + np.roll(x, 1),
    "the position after": lambda x, packing: x + np.roll(x, -1),
    "the last padding": lambda x, packing: x + x[-1],
    "its start": lambda x, packing: x + packing.offsets[packing.row_ids],
    "its row's number": lambda x, packing: row_sums(x + packing.row_ids, packing),
    "the total": lambda x, packing: row_sums(x, packing) / len(x),
}


@pytest.mark.parametrize("what", MIXING)
async def test_the_check_finds_a_row_that_depends_on(capture, what):
    with pytest.raises(CaptureError, match="depends on its neighbours"):
        await capture(MIXING[what], rows(), **OPTIONS)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, packing: x[None], "must be the positions or the rows"),
        (lambda x, packing: x[:, None] * x * 0, "its results have the shapes"),
    ],
)
async def test_a_result_that_cannot_be_handed_out_is_refused(capture, function, reason):
    with pytest.raises(CaptureError, match=reason):
        await capture(function, rows(), **OPTIONS)


@pytest.mark.parametrize("width", [5, 31, 32])
async def test_mixed_neighbours_show_however_long_the_example_is(capture, width):
    totals = Axis(16, 32, packed=True)
    with pytest.raises(CaptureError, match="depends on its neighbours"):
        await capture(
            lambda x, packing: x.cumsum(0), rows(width=width), max_batch=8, lengths=totals
        )


async def test_a_function_that_keeps_state_is_refused(gpu):
    total = await gpu.zeros(1)

    def accumulate(x, packing):
        total[...] += x.sum()
        return x + total

    with pytest.raises(CaptureError, match="keeps state"):
        await gpu.capture(accumulate, rows(), **OPTIONS)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"lengths": TOKENS}, "needs max_batch"),
        ({"max_batch": 2, "axes": {0: {2: TOKENS}}}, "must be axis 1"),
        ({"max_batch": 2, "axes": {0: {1: TOKENS, 2: Axis(4)}}}, "the only Axis"),
        (OPTIONS | {"kwargs": {"packing": 1}}, "Rename"),
    ],
)
async def test_what_cannot_be_packed_is_refused(gpu, options, reason):
    with pytest.raises(ArgumentError, match=reason):
        await gpu.capture(row_sums, np.ones((1, 2, 2), "f4"), **options)


def test_longest_needs_packing_and_must_fit_a_total():
    assert repr(aiogpu.Axis(16, 8, packed=True)) == "aiogpu.Axis(8, 16, packed=True, longest=16)"
    for options in ({"longest": 4}, {"packed": True, "longest": 9}):
        with pytest.raises(ArgumentError, match="longest"):
            Axis(8, **options)
