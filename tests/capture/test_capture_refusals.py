"""A function that a replay or a batch would change is refused, with the cause and the remedy."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.arrays import library_of, listed
from support.capturing import affine, masked_mean, rows

import aiogpu
from aiogpu import CaptureError

pytestmark = pytest.mark.anyio
# For many cases of a comparison that is the same on every device.
ON_THE_CPU = pytest.mark.parametrize(("device", "anyio_backend"), [("cpu", "asyncio")], ids=["cpu"])


@pytest.fixture(autouse=True)
async def everything_still_works(gpu):
    earlier = await gpu.capture(affine, rows())
    yield
    later = await gpu.capture(affine, rows())
    for captured in (earlier, later):
        assert_array_equal(await captured(rows(1, 5)), affine(rows(1, 5)))
    assert await listed(gpu, await gpu.run(library_of(gpu).ones, 1)) == [1]
    assert gpu.healthy


def branch(x):
    return x + 1 if x.sum() > 0 else x - 1


def item(x):
    return x / x.max().item()


def as_float(x):
    return x / float(x[0, 0])


def download(x):
    return x + len(x.get())


@pytest.mark.parametrize("function", [branch, item, as_float, download])
@pytest.mark.parametrize("check", [True, False])
async def test_waiting_for_the_device_is_refused_with_the_line(gpu, function, check):
    with pytest.raises(CaptureError, match=r"waits for the device.*eager=True") as raised:
        await gpu.capture(function, rows(), check=check)
    lines, first = inspect.getsourcelines(function)
    assert f"{__file__}:{first + 1}: {lines[1].strip()}" in str(raised.value)
    eager = await gpu.capture(function, rows(), eager=True)
    assert (await eager(rows())).shape == (1, 4)


async def test_a_shape_that_depends_on_values_is_refused(gpu):
    with pytest.raises(CaptureError, match="eager=True"):
        await gpu.capture(lambda x: x[x > 2], rows())


MIXING = {
    "centred": lambda x: x - x.mean(0),
    "scaled by the largest": lambda x: x / x.max(),
    "reversed": lambda x: x[::-1],
    "running total": lambda x: x.cumsum(0),
    "the first row": lambda x: x + x[:1],
    "the batch's size": lambda x: x / len(x),
    "slightly": lambda x: x + x.mean(0) / 50,
}


@ON_THE_CPU
@pytest.mark.parametrize("name", MIXING)
@pytest.mark.parametrize("example", ["distinct", "ones", "zeros", "ints"])
async def test_mixing_rows_is_refused(capture, name, example):
    x = {"distinct": rows(), "ints": rows().astype("i4")}.get(example)
    x = getattr(np, example)((1, 4), "f4") if x is None else x
    with pytest.raises(CaptureError, match=r"other rows.*max_batch"), np.errstate(all="ignore"):
        await capture(lambda x: MIXING[name](x + 1), x, max_batch=8)


@ON_THE_CPU
@pytest.mark.parametrize("ids", [[101, 102], [101, 2023, 102], [101, 2023, 2003, 102]], ids=str)
async def test_mixing_rows_is_refused_for_an_example_of_few_ids(gpu, ids):
    table = await gpu.upload(np.random.default_rng(0).random((3000, 2)))
    with pytest.raises(CaptureError, match="other rows"):
        await gpu.capture(
            lambda x: MIXING["centred"](table[x].sum(1)), np.array([ids]), max_batch=8
        )


@ON_THE_CPU
@pytest.mark.parametrize("masked", [-1e4, -1e9, np.finfo("f4").min, -np.inf])
async def test_a_masked_logit_hides_no_fault(gpu, masked):
    def masking(function):
        return lambda x: np.concatenate([function(x), np.full_like(x[:, :1], masked)], 1)

    with pytest.raises(CaptureError, match="other rows"):
        await gpu.capture(masking(MIXING["centred"]), rows(), max_batch=4)
    with pytest.raises(CaptureError, match="padded"):
        await gpu.capture(masking(lambda x: x.mean(1)[:, None]), rows(), lengths=(4, 16))
    captured = await gpu.capture(masking(affine), rows(), max_batch=4)
    assert_array_equal(await captured(rows(2)), masking(affine)(rows(2)))


async def test_padding_an_argument_that_is_broadcast_is_refused(capture):
    def scale(x, gain):
        return x * gain

    with pytest.raises(CaptureError, match=r"shorter arguments.*broadcast"):
        await capture(scale, rows(), rows(width=1), lengths=(8,))
    captured = await capture(scale, rows(), rows(), lengths=(8,))
    with pytest.raises(aiogpu.ArgumentError, match="must have one size"):
        await captured(rows(), rows(width=1))
    captured = await capture(lambda x, by: x * by[:, None], rows(), np.ones(1, "f4"), lengths=(8,))
    assert_array_equal(await captured(rows(), np.full(1, 2, "f4")), 2 * rows())


async def test_arguments_of_two_lengths_are_taken_if_only_their_sums_matter(capture):
    query, text = rows(width=3), rows(width=6)
    captured = await capture(lambda q, t: q.sum(1) * t.sum(1), query, text, lengths=(8,))
    assert (await captured(text, query[:, :2])).tolist() == [21 * 3]
    with pytest.raises(CaptureError, match=r"shorter arguments.*changes its shape"):
        await capture(lambda q, t: (affine(q), affine(t)), query, text, lengths=(8,))


async def test_the_remedy_for_random_numbers_in_batches_works(gpu):
    def noisy(x):
        return x + library_of(gpu).random.random(x.shape)

    with pytest.raises(CaptureError, match="eager=True and check=False"):
        await gpu.capture(noisy, rows(), max_batch=4)
    captured = await gpu.capture(noisy, rows(), max_batch=4, eager=True, check=False)
    assert len({(await captured(rows())).tobytes() for _ in range(5)}) == 5


@pytest.mark.parametrize("function", [lambda x: x.sum(), lambda x: x.sum(0), lambda x: x.T])
async def test_a_result_without_the_rows_is_refused(capture, function):
    with pytest.raises(CaptureError, match="axis 0"):
        await capture(function, rows(), max_batch=8)


PADDING = {
    "mean": lambda x: x.mean(1),
    "least": lambda x: x.min(1),
    "last": lambda x: x[:, -1],
    "reversed": lambda x: x[:, ::-1],
    "softmax": lambda x: 2 ** (x / 8) / (2 ** (x / 8)).sum(1, keepdims=True),
}


@ON_THE_CPU
@pytest.mark.parametrize("name", PADDING)
@pytest.mark.parametrize("lengths", [(4,), (4, 16), (5,)], ids=str)
async def test_depending_on_padding_is_refused(capture, name, lengths):
    with pytest.raises(CaptureError, match=r"padded.*mask"):
        await capture(PADDING[name], rows(), lengths=lengths)


async def test_the_remedies_for_rows_and_padding_work(capture):
    with pytest.raises(CaptureError, match="other rows"):
        await capture(MIXING["centred"], rows(), max_batch=4)
    assert_allclose(await (await capture(MIXING["centred"], rows(2)))(rows(2)), [[-2] * 4, [2] * 4])
    with pytest.raises(CaptureError, match="padded"):
        await capture(PADDING["mean"], rows(), lengths=(4, 16))
    captured = await capture(masked_mean, rows(), rows() * 0 + 1, max_batch=4, lengths=(4, 16))
    x = rows(3, width=7)
    assert_allclose(await captured(x, x * 0 + 1), x.mean(1))


async def test_a_result_whose_padding_cannot_be_cut_off_is_refused(capture):
    def outer_product(x):
        return (x[:, :, None] * x[:, None, :]).reshape(len(x), -1)

    with pytest.raises(CaptureError, match="depends on axis 1 of argument 1"):
        await capture(outer_product, rows(), lengths=(4, 8))


async def test_a_failed_capture_restores_declared_state(gpu):
    total = await gpu.upload(rows())

    def accumulate(x):
        total[...] += x
        return total / float(x.sum())

    with pytest.raises(CaptureError, match="waits for the device"):
        await gpu.capture(accumulate, rows(), writes=[total])
    assert await listed(gpu, total) == rows().tolist()


@pytest.mark.parametrize("check", [True, False])
async def test_random_numbers_are_fresh_or_refused(gpu, check):
    def noisy(x):
        return x + library_of(gpu).random.random(x.shape)

    try:
        captured, refusal = await gpu.capture(noisy, rows(), check=check), ""
    except CaptureError as error:
        captured, refusal = await gpu.capture(noisy, rows(), eager=True), str(error)
    assert not refusal or "random numbers" in refusal
    assert len({(await captured(rows())).tobytes() for _ in range(5)}) == 5


@pytest.mark.parametrize("result", [1.0, "text", object()], ids=lambda x: type(x).__name__)
async def test_a_result_that_is_no_array_is_refused(gpu, result):
    with pytest.raises(CaptureError, match="Return device arrays"):
        await gpu.capture(lambda x: (x, result), rows())


async def test_the_functions_own_error_is_not_hidden(capture):
    def broken(x):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        await capture(broken, rows())


async def test_the_check_tolerates_half_precision(gpu):
    weights = await gpu.upload(np.random.default_rng(0).normal(size=(256, 64)).astype("f2"))

    def project(x):
        """Rounds differently for one row, as a library that chooses kernels by size does."""
        products = x[:, :, None] * weights
        return products.sum(1) if len(x) == 1 else products[:, ::-1].cumsum(1)[:, -1]

    x = np.random.default_rng(1).normal(size=(1, 256)).astype("f2")
    captured = await gpu.capture(project, x, max_batch=4)
    assert_allclose(await captured(x), x.astype("f4") @ await gpu.download(weights), atol=0.3)


async def test_the_check_invents_no_index(gpu):
    seen = set()

    def look_up(ids):
        seen.update(ids.get().ravel().tolist())
        return ids * 2

    example = np.array([[101, 7, 2000, 102]])
    await gpu.capture(look_up, example, max_batch=8, lengths=(4, 8), eager=True)
    assert seen == {0, 7, 101, 102, 2000}


async def test_running_out_of_memory_fails_the_capture_and_nothing_else(device, gpu):
    limit = gpu.stats().memory.in_use + (16 << 20)
    async with aiogpu.Runtime(device, memory_limit=limit) as limited:
        x = rows(width=1 << 16)
        with pytest.raises(CaptureError, match=r"out of memory.*max_batch"):
            await limited.capture(affine, x, max_batch=256)
        captured = await limited.capture(affine, x, max_batch=4)
        assert_array_equal(await captured(x), affine(x))
