"""Seeded properties of host arrays: any layout, any byte order, any size, and overlapping."""

import math

import numpy as np
import pytest
from support.arrays import ints
from support.kernels import MODULE, ONE_THREAD, add, add_serially, address_of, affine, gather

from aiogpu import Arg, ArgumentError

pytestmark = pytest.mark.anyio

# Up to 64 KiB travel in one piece, and more go in chunks of 1 MiB.
SIZES = {"small": (1, 4000, 150), "slot": (60_000, 70_000, 30), "chunks": (2**20, 3 * 2**20, 8)}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def random_view(rng, dtype, nbytes):
    """Random bytes, and a function that makes one random view of them or of a copy."""
    dtype = np.dtype(dtype).newbyteorder(rng.choice(["<", ">"]))
    shape = [int(each) for each in rng.integers(1, 8, rng.integers(0, 3))]
    shape.insert(rng.integers(len(shape) + 1), -(-nbytes // (dtype.itemsize * math.prod(shape))))
    steps = [int(each) for each in rng.choice([1, 1, -1, 2, -2], len(shape))]
    whole = [count * abs(step) for count, step in zip(shape, steps, strict=True)]
    offset, order = int(rng.choice([0, 0, 1, 8])), rng.permutation(len(shape))
    memory = np.frombuffer(rng.bytes(offset + math.prod(whole) * dtype.itemsize + 8), "u1").copy()

    def view(of):
        packed = np.ndarray(whole, dtype, of, offset)
        return packed[tuple(slice(None, None, step) for step in steps)].transpose(order)

    return memory, view


def native_bytes(array):
    return (array if array.dtype.isnative else array.byteswap()).tobytes()


@pytest.mark.parametrize("sizes", SIZES)
async def test_any_view_uploads_and_downloads(gpu, sizes):
    least, most, rounds = SIZES[sizes]
    for seed in range(rounds):
        rng = np.random.default_rng(seed)
        dtype = rng.choice(["u1", "i2", "f2", "i4", "f4", "u8", "f8", "c8", "c16"])
        memory, view = random_view(rng, dtype, int(rng.integers(least, most)))
        device = await gpu.upload(view(memory))
        assert (device.shape, device.dtype) == (view(memory).shape, dtype), seed
        assert (await gpu.download(device)).tobytes() == native_bytes(view(memory)), seed

        found, expected = np.zeros_like(memory), np.zeros_like(memory)
        await gpu.download(device, out=view(found))
        view(expected)[...] = view(memory)
        assert found.tobytes() == expected.tobytes(), seed


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.slow
async def test_any_view_is_a_launch_argument(gpu, sizes):
    least, most, rounds = SIZES[sizes]
    for seed in range(rounds):
        rng = np.random.default_rng(seed)
        memory, view = random_view(rng, "i4", int(rng.integers(least, most)))
        expected, x = memory.copy(), view(memory)
        x[...] = view(expected)[...] = rng.integers(-1000, 1000, x.shape)
        position = ints(x.size).reshape(x.shape)
        view(expected)[...] += position
        await gpu.launch(add, (x, position, x, x.size), size=x.size)
        assert memory.tobytes() == expected.tobytes(), seed


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("length", [64, 40_000, 600_000])
async def test_slices_that_overlap_on_the_host_overlap_on_the_device(gpu, length, pinned):
    memory = await gpu.empty_pinned(length, "i4") if pinned else np.empty(length, "i4")
    for seed in range(40 if length == 64 else 5):
        rng = np.random.default_rng(seed)
        memory[:] = rng.integers(0, 2, length)
        source, target = (int(each) for each in rng.integers(0, 16, 2))
        count = int(rng.integers(1, 24))
        ends = length - rng.integers(0, 16, 2)
        expected = memory.copy()
        for i in range(count):
            expected[target + i] += expected[source + i]
        args = (memory[source : ends[0]], memory[target : ends[1]], count)
        await gpu.launch(add_serially, args, **ONE_THREAD)
        np.testing.assert_array_equal(memory, expected, err_msg=f"seed {seed}")


async def test_a_broadcast_view_can_be_read(gpu):
    ones, total = np.broadcast_to(np.int32(1), (4, 5)), np.zeros((4, 5), "i4")
    await gpu.launch(add, (ones, np.broadcast_to(ints(5), (4, 5)), total, 20), size=20)
    assert total.tolist() == [[1, 2, 3, 4, 5]] * 4


async def test_views_that_interleave_or_only_read_may_share_memory(gpu):
    x, total = ints(8), np.zeros(8, "i4")
    await gpu.launch(add, (x, x[::-1], total, 8), size=8)
    assert total.tolist() == [7] * 8
    await gpu.launch(add, (x[::2], x[::2], x[1::2], 4), size=4)
    assert x.tolist() == [0, 0, 2, 4, 4, 8, 6, 12]


async def test_an_overlap_that_the_device_cannot_mirror_is_refused(gpu):
    x = ints(8)
    shifted = np.ndarray(4, "i4", x, 2)
    for source, reason in [
        (x[::-1], "shares memory"),
        (x.view(">i4"), "shares memory"),
        (shifted, "multiple of 4"),
    ]:
        with pytest.raises(ArgumentError, match=reason):
            await gpu.launch(add_serially, (source, x, 4), **ONE_THREAD)
    assert x.tolist() == [*range(8)]


async def test_only_numbers_are_byte_swapped(gpu):
    with pytest.raises(ArgumentError, match="byte order"):
        await gpu.launch(address_of, (np.zeros(2, ">U3"), np.zeros(1, "u8")), **ONE_THREAD)


async def test_only_what_may_be_written_comes_back(gpu):
    await gpu.load(MODULE)
    x, y = ints(8), ints(8)
    await gpu.launch(add, (x, y, np.zeros(8, "i4"), 8), size=8)
    await gpu.launch(affine, (Arg(x, access="read"), 0, 0, 8), size=8)
    assert x.tolist() == [*range(8)]
    assert (gpu.stats().bytes_uploaded, gpu.stats().bytes_downloaded) == (4 * 32, 32)


@pytest.mark.parametrize("length", [8, 300_000])
async def test_launches_on_one_host_array_run_in_order(gpu, length):
    x = ints(length)
    futures = [gpu.launch(affine, (x, 2, step, length), size=length) for step in range(4)]
    await futures[-1]
    np.testing.assert_array_equal(x, 16 * ints(length) + 11)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
async def test_an_array_over_4_gib_is_uploaded_copied_filled_and_downloaded(gpu):
    length = 2**32 + 4099
    marks = np.array([0, 2**31 - 1, 2**31, 2**32 - 1, 2**32, length - 1])
    host = np.zeros(length, "u1")
    host[marks] = [1, 2, 3, 4, 5, 6]
    first = await gpu.upload(host)
    second = await gpu.copy(first)
    gpu.fill(first, 9)
    assert (await gpu.download(first[-2:])).tolist() == [9, 9]
    host[marks] = 0
    await gpu.download(second, out=host)
    assert host[marks].tolist() == [1, 2, 3, 4, 5, 6]
    assert np.count_nonzero(host) == len(marks)
    del first, second
    await gpu.trim()


async def test_a_strided_host_argument_keeps_its_layout(gpu):
    table, out = np.asfortranarray(ints(6).reshape(2, 3)), np.zeros(3, "i4")
    for view, step, expected in [
        (table, 2, [0, 1, 2]),
        (table.astype(">i4"), 2, [0, 1, 2]),
        (table[1], 2, [3, 4, 5]),
        (table[:, ::-1], -2, [2, 1, 0]),
        (np.broadcast_to(table[1, 1], 3), 0, [4, 4, 4]),
    ]:
        await gpu.launch(gather, (Arg(view, strided=True), step, out, 3), size=3)
        assert out.tolist() == expected
    await gpu.launch(affine, (Arg(table, strided=True), 1, 10, 3), size=3)
    assert table.tolist() == [[10, 11, 2], [13, 4, 5]]
    for view, reason in [(table[0], "view with gaps"), (np.zeros(3, "i4,i1")["f0"], "misalign")]:
        with pytest.raises(ArgumentError, match=reason):
            gpu.launch(affine, (Arg(view, strided=True), 1, 10, 3), size=3)
