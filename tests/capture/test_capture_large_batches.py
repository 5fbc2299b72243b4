"""Large inputs are uploaded beside the previous replay, which must not see them."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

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
