"""Large batches are copied on several threads, and uploaded beside the previous replay."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.capturing import closed_gate

pytestmark = pytest.mark.anyio


def weighted(values, weights):
    return values * weights[:, None] + weights[:, None]


@pytest.mark.parametrize("copies", [1, 2])
async def test_each_caller_gets_its_own_rows(gpu, copies):
    random = np.random.default_rng(0)

    def request(rows, length):
        return random.integers(1, 99, (rows, length)), random.integers(1, 99, rows)

    options = {"max_batch": 4, "lengths": (40_000, 100_000), "copies": copies}
    captured = await gpu.capture(weighted, *request(1, 10), **options)
    requests = [request(1 + i % 5, random.integers(1, 100_000)) for i in range(30)]
    # Some have their large argument on the device, and share batches with the rest.
    sent = [(await gpu.upload(v) if i % 4 == 0 else v, w) for i, (v, w) in enumerate(requests)]
    calls = [captured(*each) for each in sent]
    for index, (call, each) in enumerate(zip(calls, requests, strict=True)):
        result = await gpu.download(await call) if index % 4 == 0 else await call
        assert_array_equal(result, weighted(*each))
    assert max(captured.stats().batch_sizes) == 4


@pytest.mark.parametrize(
    "layout",
    [np.asarray, np.asfortranarray, lambda x: x.astype(">i4")],
    ids=["packed", "strided", "swapped"],
)
async def test_rows_arrive_whole_wherever_a_chunk_ends(gpu, latch, layout):
    """Threads share a batch in chunks of 1 MiB, which here end inside rows and inside padding."""
    random = np.random.default_rng(0)

    def request(rows, length):
        return random.random(rows) < 0.5, random.integers(1, 99, (rows, length, 3), "i4")

    def by_position(flags, values):
        return ~flags, values * 2, values.sum(2)

    captured = await gpu.capture(by_position, *request(1, 10), max_batch=8, lengths=(70_001,))
    gate = await closed_gate(gpu, latch)
    shapes = [(3, 70_001), (1, 5), (2, 43_691), (4, 69_999), (3, 1), (8, 70_001)]
    requests = [request(*shape) for shape in shapes]
    calls = [captured(flags, layout(values), after=gate) for flags, values in requests]
    latch.release()
    for call, each in zip(calls, requests, strict=True):
        for found, wanted in zip(await call, by_position(*each), strict=True):
            assert_array_equal(found, wanted, strict=True)


async def test_unfilled_rows_of_a_large_batch_repeat_the_last(gpu):
    def with_last_row(values):
        return values[-1:] + 0 * values

    example = np.ones((1, 200_003), "i4")
    captured = await gpu.capture(with_last_row, example, max_batch=8, check=False)
    for rows in (8, 5, 3):
        values = np.random.default_rng(rows).integers(1, 99, (rows, 200_003), "i4")
        assert_array_equal(await captured(values), with_last_row(values))
