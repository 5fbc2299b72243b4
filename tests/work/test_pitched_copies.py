"""Crops, columns and other views of a device array, copied in each direction."""

import numpy as np
import pytest
from support.arrays import ints, listed
from support.holding import keep_queued

from aiogpu import ArgumentError

pytestmark = pytest.mark.anyio

VIEWS = {
    "a crop": ((37, 53), "u1", lambda x: x[3:30, 5:48]),
    "the last column": ((1000, 3), "f4", lambda x: x[:, 2]),
    "every third": ((100,), "c16", lambda x: x[1::3]),
    "a crop of each channel": ((2, 3, 20, 30), "f2", lambda x: x[..., 2:9, 4:21]),
    "one channel of a crop": ((20, 30, 3), "u1", lambda x: x[2:9, 4:21, 1]),
    "a transpose": ((5, 700), "i4", lambda x: x.T),
    "a crop too large to stage at once": ((1200, 1001), "i4", lambda x: x[7:1100, 3:900]),
    "a long column": ((400_000, 2), "f8", lambda x: x[:, 1]),
    "nothing": ((4, 4), "i4", lambda x: x[:0, ::2]),
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def noise(shape, dtype, seed):
    return np.random.default_rng(seed).integers(0, 250, shape).astype(dtype)


@pytest.mark.parametrize(("shape", "dtype", "view"), VIEWS.values(), ids=VIEWS)
async def test_a_view_is_read_and_written_and_its_gaps_are_left_alone(gpu, shape, dtype, view):
    host = noise(shape, dtype, 0)
    device = await gpu.upload(host)
    pinned = await gpu.empty_pinned(view(host).shape, dtype)
    np.testing.assert_array_equal(await gpu.download(view(device)), view(host))
    np.testing.assert_array_equal(await gpu.download(view(device), out=pinned), view(host))
    np.testing.assert_array_equal(await gpu.download(await gpu.copy(view(device))), view(host))

    pinned[...], other = noise(pinned.shape, dtype, 1), noise(shape, dtype, 2)
    for copy, source, values in [
        (gpu.upload, pinned, pinned),
        (gpu.upload, view(other), view(other)),
        (gpu.copy, await gpu.upload(pinned), pinned),
        (gpu.copy, view(await gpu.upload(other)), view(other)),
    ]:
        copy(source, out=view(device))
        view(host)[...] = values
        np.testing.assert_array_equal(await gpu.download(device), host)


async def test_views_of_one_array_are_copied_unless_they_overlap(gpu):
    x = await gpu.upload(ints(8).reshape(2, 4))
    await gpu.copy(x[:, :2], out=x[:, 2:])
    await gpu.copy(x[:, :2], out=x[:, :2])
    await gpu.upload(np.int32([8, 9]).tobytes(), out=x[:, 0])
    assert await listed(gpu, x) == [[8, 1, 0, 1], [9, 5, 4, 5]]
    for source, target in [(x[:, :2], x[:, 1:3]), (x[:, :2], x[:, :2].T)]:
        with pytest.raises(ArgumentError, match="overlap"):
            gpu.copy(source, out=target)


async def test_a_view_is_ordered_to_its_last_row_and_can_be_cancelled(gpu, latch):
    x = await gpu.zeros((4, 4), "i4")
    await keep_queued(latch, x[3])
    gpu.fill(x[3], 5)
    dropped, reader = gpu.upload(ints(4), out=x[:, 1]), gpu.download(x[:, 1])
    assert dropped.cancel()
    latch.release()
    assert (await reader).tolist() == [0, 0, 0, 5]


async def test_a_view_without_evenly_spaced_rows_is_refused(gpu):
    x = await gpu.empty((600, 601), "f8")  # so large that a copy is allocated on a thread
    for view, reason in [(x[::-1], "reversed"), (x[::2, ::2], "would take 300 copies")]:
        with pytest.raises(ArgumentError, match=reason):
            gpu.download(view)
        with pytest.raises(ArgumentError, match=reason):
            gpu.copy(view)
    assert gpu.pending() == ()
