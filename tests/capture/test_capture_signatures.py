"""Keywords, containers, constants, a value for each call, and any free axes."""

import collections
import dataclasses
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.capturing import affine, call_until_replayed, closed_gate, open_gate, rows
from support.tasks import results_of

from aiogpu import ArgumentError, Axis, CaptureError, RuntimeClosed

pytestmark = pytest.mark.anyio


@dataclasses.dataclass(frozen=True)
class Scores:
    total: object
    missing: object = None


class Encoding(collections.UserDict):
    """As a tokenizer's output, it is a mapping but no dict."""


async def test_keywords_and_containers_reach_the_function_as_they_came(capture):
    def score(inputs, *, pair):
        assert (type(inputs), type(pair)) == (Encoding, tuple)
        return Scores((inputs["ids"] * inputs["mask"]).sum(1) + pair[0][:, 0] - pair[1][:, 0])

    def arguments(x):
        return Encoding(mask=np.ones_like(x), ids=x), {"pair": (x, 3 * x)}

    example, kwargs = arguments(rows())
    captured = await capture(score, example, kwargs=Encoding(kwargs), max_batch=4, lengths=(8,))
    for x in (rows(2), rows(1, 5, width=7), rows(2)):
        inputs, kwargs = arguments(x)
        for given in (inputs, {"ids": x, "mask": inputs["mask"]}):
            result = await captured(given, **kwargs)
            assert (type(result), result.missing) == (Scores, None)
            assert_array_equal(result.total, x.sum(1) - 2 * x[:, 0])


@pytest.mark.parametrize(
    ("args", "kwargs", "reason"),
    [
        ([{"a": rows()}], {}, "keyword argument 'mask' is missing"),
        ([{"a": rows()}], {"masks": rows()}, "there is no keyword argument 'masks'"),
        ([{"b": rows()}], {"mask": rows()}, r"argument 1\['a'\] is missing"),
        ([rows()], {"mask": rows()}, "argument 1 has type ndarray, but its example had type dict"),
        ([{"a": rows()}, 1], {"mask": rows()}, "there is no argument 2"),
        ([{"a": rows()}], {"mask": None}, "keyword argument 'mask' has type NoneType"),
    ],
)
async def test_other_arguments_are_refused_at_once(gpu, args, kwargs, reason):
    captured = await gpu.capture(
        lambda x, mask: x["a"] * mask, {"a": rows()}, kwargs={"mask": rows()}
    )
    await captured({"a": rows()}, mask=rows())
    with pytest.raises(ArgumentError, match=reason):
        captured(*args, **kwargs)


@pytest.mark.parametrize("name", ["priority", "after"])
async def test_our_own_keywords_are_refused_as_examples(gpu, name):
    with pytest.raises(ArgumentError, match=f"{name}= is aiogpu's own"):
        await gpu.capture(lambda **kwargs: kwargs[name], kwargs={name: rows()})


async def test_only_calls_with_equal_constants_share_a_batch(gpu, latch, capture):
    def shifted(x, by, mode=None):
        return x + by + {None: 0, "twice": by}[mode] + 100 * isinstance(by, float)

    captured = await capture(shifted, rows(), 1, kwargs={"mode": None}, max_batch=8)
    constants = [(1, None), (2, None), (1.0, None), (True, "twice")] * 4
    for _ in range(3):
        futures = [captured(rows(), by, mode=mode) for by, mode in constants]
        wanted = [shifted(rows(), by, mode) for by, mode in constants]
        assert_array_equal(await results_of(futures), wanted)
    with pytest.raises(ArgumentError, match="ndarray stands where the example was a constant"):
        captured(rows(), rows(), mode=None)


async def test_a_numpy_scalar_is_a_value_for_each_call(gpu, latch, capture):
    captured = await capture(lambda x, by: x * by[:, None], rows(), np.float32(1), max_batch=16)
    values = [np.float32(2), np.array(3, "f4"), 4.0, 5, await gpu.upload(np.array(6, "f4"))]
    await results_of([captured(rows(2), by) for by in values])
    gate = await closed_gate(gpu, latch)
    captured.stats(reset=True)
    futures = [captured(rows(2), by, after=gate) for by in values]
    await open_gate(gpu, latch)
    found = [each.tolist() for each in await results_of(futures)]
    assert found == [(by * rows(2)).tolist() for by in range(2, 7)]
    with pytest.raises(ArgumentError, match="float32 cannot hold"):
        captured(rows(), 1e60)


async def test_text_is_padded_beside_a_picture_of_any_size(gpu, capture):
    def match(text, picture, weights):
        return {
            "score": text.sum(1) + picture.sum((1, 2, 3)) * weights.sum(1),
            "map": picture[:, 1],
        }

    def arguments(count, tokens, height, width):
        values = np.random.default_rng(tokens).integers(1, 9, (count, 3, height, width))
        return rows(count, width=tokens), values.astype("f4"), rows(count, width=2)

    axes = {"text": {1: Axis(4, 8)}, 1: {2: Axis(3, 6), -1: Axis(5, 10)}}
    captured = await capture(match, *arguments(1, 3, 2, 4), max_batch=4, axes=axes)
    choose = random.Random(0)
    for _ in range(8):
        calls = [arguments(*map(choose.randint, [1] * 4, (5, 8, 6, 10))) for _ in range(12)]
        sent = [(t, await gpu.upload(p) if choose.random() < 0.3 else p, w) for t, p, w in calls]
        for call, found in zip(calls, await results_of([captured(*s) for s in sent]), strict=True):
            assert {k: v.tolist() for k, v in found.items()} == {
                k: v.tolist() for k, v in match(*call).items()
            }


async def test_with_several_free_axes_a_bucket_is_recorded_when_it_is_needed(gpu):
    axes = {0: {0: Axis(2, 4, 8), 1: Axis(4, 8, 16)}}
    captured = await gpu.capture(affine, rows(2), axes=axes)
    assert captured.stats().graphs == 1
    assert_array_equal(await call_until_replayed(captured, x := rows(7, width=9)), affine(x))
    assert captured.stats().graphs == 2


def frames(x):
    """As two convolutions have: a window of 5 every 3 samples, and then of 2 every 2."""
    first = x[:, :-4:3] + x[:, 4::3]
    return first[:, :-1:2] + first[:, 1::2]


FOLLOWERS = {
    "offset": lambda x: x[:, 1:],
    "stride": lambda x: x[:, ::3],
    "frames": frames,
    "repeated": lambda x: x[:, :, None].repeat(2, 2).reshape(len(x), -1),
    "pairs": lambda x: x[:, :, None] * x[:, None, 2:],
    "last axis": lambda x: x[:, None, :].repeat(3, 1),
}


@pytest.mark.parametrize("name", FOLLOWERS)
async def test_a_result_is_cut_back_through_an_offset_or_a_stride(gpu, capture, name):
    captured = await capture(FOLLOWERS[name], rows(width=20), max_batch=2, lengths=(24, 64))
    for width in range(8, 65):
        x = rows(1 + width % 3, width=width)
        found = await captured(await gpu.upload(x) if width % 5 == 0 else x)
        assert found.tolist() == FOLLOWERS[name](x).tolist(), width


async def test_the_check_covers_each_axis(capture):
    axes = {"x": {1: Axis(8), 2: Axis(8)}}
    with pytest.raises(CaptureError, match="changes when axis 2 of argument 1 is padded"):
        await capture(lambda x: x.sum(1).mean(1), rows(width=6).reshape(1, 2, 3), axes=axes)


async def test_a_failure_under_padding_names_the_axes(gpu):
    weights = await gpu.upload(rows(width=3))
    with pytest.raises(CaptureError, match=r"axis 1 of argument 2.*axes="):
        await gpu.capture(
            lambda t, p: t.sum(1) + (p * weights).sum(1), rows(), rows(width=3), lengths=(8,)
        )


async def test_one_axis_has_one_size(gpu):
    tokens = Axis(8)
    axes = {"inputs": {1: tokens}}
    captured = await gpu.capture(lambda inputs: inputs[0] * inputs[1], [rows(), rows()], axes=axes)
    assert_array_equal(await captured([rows(width=6)] * 2), rows(width=6) ** 2)
    with pytest.raises(ArgumentError, match=r"argument 1\[1\] must have one size"):
        captured([rows(width=6), rows(width=5)])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"axes": {"y": {1: Axis(8)}}}, "names 'y', but the arguments are 0, 'x'"),
        ({"axes": {"x": {2: Axis(8)}}}, "axis 2 of argument 1.* cannot be padded"),
        ({"axes": {"x": {0: Axis(8)}}, "max_batch": 2}, "axis 0 is the rows"),
        ({"axes": {"x": {1: 8}}}, "axes has 8"),
        ({"axes": {"x": {"a": {1: Axis(8)}}}}, "has no array"),
        ({"axes": [1]}, "Pass a dict"),
        ({"axes": {}, "lengths": (8,)}, "only one"),
        ({"kwargs": [1]}, "Pass a mapping"),
        ({"name": "two\nlines"}, "printable"),
        ({"progress": 3}, "progress"),
    ],
    ids=str,
)
async def test_a_bad_option_is_refused(gpu, options, reason):
    with pytest.raises(ArgumentError, match=reason):
        await gpu.capture(affine, rows(), **options)


async def test_an_eager_function_may_return_a_list_with_any_shape_for_each_row(gpu, latch):
    def detect(x):
        return [{"boxes": row[row > 2], "count": (row > 2).sum()} for row in x]

    captured = await gpu.capture(detect, rows(), max_batch=8, lengths=(8,), eager=True)
    gate = await closed_gate(gpu, latch)
    futures = [captured(x, after=gate) for x in (rows(2), rows(1, -4), rows(1, 1, width=7))]
    await open_gate(gpu, latch)
    found = [[each["boxes"].tolist() for each in result] for result in await results_of(futures)]
    assert found == [[[3, 4], [5, 6, 7, 8]], [[]], [[3, 4, 5, 6, 7, 8]]]


async def test_a_cache_object_in_a_result_is_explained(gpu):
    with pytest.raises(CaptureError, match="use_cache=False"):
        await gpu.capture(lambda x: {"logits": x, "past": object()}, rows())


async def test_padding_never_reaches_state(gpu):
    cache = await gpu.zeros(16)

    def store(positions, values):
        cache[positions] = values
        return values * 0

    example = np.array([[5, 6, 7]]), rows(width=3)
    put = await gpu.capture(store, *example, max_batch=4, lengths=(4, 16), writes=[cache])
    await put(np.array([[0, 1, 2, 3]]), rows())
    await call_until_replayed(put, np.array([[4], [5], [6]]), rows(3, 4, width=1))
    assert (await gpu.download(cache)).tolist() == [1, 2, 3, 4, 5, 6, 7] + [0] * 9


async def test_a_wrong_shape_fails_no_other_caller_of_a_function_with_state(gpu):
    total = await gpu.zeros(4)

    def accumulate(x):
        total[...] += x
        return total

    add = await gpu.capture(accumulate, good := np.ones(4, "f4"), writes=[total])
    bad, *others = [add(x) for x in (np.ones(5, "f4"), good, good)]
    with pytest.raises(ValueError, match=r"(?i)shape"):
        await bad
    assert [each[0] for each in await results_of(others)] == [1, 2]


async def test_start_up_reports_progress_under_a_name_and_a_block_closes_it(gpu, caplog):
    caplog.set_level("INFO", "aiogpu")
    seen, options = [], {"max_batch": 2, "lengths": (4, 8), "name": "encoder"}
    captured = await gpu.capture(
        affine, rows(), **options, progress=lambda *each: seen.append(each)
    )
    assert seen == [(done, 4) for done in range(5)]
    assert "encoder is ready" in caplog.text
    async with captured:
        await captured(rows())
    assert (captured.stats().name, gpu.stats().kernels["encoder"].launches) == ("encoder", 1)
    with pytest.raises(RuntimeClosed):
        captured(rows())
