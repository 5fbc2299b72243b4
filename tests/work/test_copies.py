"""Uploads, downloads, copies on the device and fills."""

import array
import mmap

import anyio
import ml_dtypes
import numpy as np
import pytest
from support.arrays import ints, listed
from support.holding import keep_queued
from support.kernels import MODULE, ONE_THREAD, affine, fill_late

from aiogpu import ArgumentError

pytestmark = pytest.mark.anyio

DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
RECORD = np.dtype([("id", "u1"), ("mass", "f8"), ("tag", "i2")])


async def test_every_dtype_and_rank_makes_the_round_trip(gpu):
    for dtype in DTYPES:
        for shape in [(), (0,), (3, 0, 2), (1,), (2, 3, 4)]:
            host = np.arange(1, 1 + np.prod(shape, dtype=int)).astype(dtype).reshape(shape)
            device = await gpu.upload(host)
            assert (device.shape, device.dtype) == (shape, host.dtype)
            back = await gpu.download(await gpu.copy(device))
            assert type(back) is np.ndarray
            np.testing.assert_array_equal(back, host, strict=True)


async def test_records_make_the_round_trip(gpu):
    host = np.array([(1, 2.5, -3), (4, 5.5, -6)], RECORD)
    assert await listed(gpu, await gpu.upload(host)) == host.tolist()


async def test_buffers_and_read_only_arrays_upload(gpu):
    frozen = ints(3)
    frozen.flags.writeable = False
    mapped = mmap.mmap(-1, 3)
    mapped[:] = b"\0\1\2"
    for host, dtype in [
        (frozen, "i4"),
        (b"\0\1\2", "u1"),
        (bytearray(b"\0\1\2"), "u1"),
        (memoryview(b"\0x\1x\2")[::2], "u1"),
        (memoryview(ints(3)), "i4"),
        (array.array("d", [0, 1, 2]), "f8"),
        (mapped, "u1"),
    ]:
        device = await gpu.upload(host)
        assert (device.dtype, await listed(gpu, device)) == (dtype, [0, 1, 2])
    assert (await gpu.upload(b"")).shape == (0,)


async def test_bytes_fit_any_device_array_of_their_size(gpu):
    device, back = await gpu.empty((2, 3), "i4"), bytearray(24)
    assert await gpu.upload(ints(6).tobytes(), out=device) is device
    assert await gpu.download(device, out=back) is back
    assert back == ints(6).tobytes()


async def test_an_offset_slice_is_copied_in_place(gpu):
    x = await gpu.upload(ints(8))
    gpu.upload(-ints(2) - 1, out=x[1:3])
    gpu.copy(x[:3], out=x[5:])
    gpu.copy(x, out=x)
    assert await listed(gpu, x[1:]) == [-1, -2, 3, 4, 0, -1, -2]


async def test_what_cannot_be_copied_is_refused_with_the_reason(gpu):
    x, frozen = await gpu.upload(ints(8)), np.broadcast_to(np.int32(1), 8)
    for call, reason in [
        (lambda: gpu.upload([1, 2]), "type list, which is not an array"),
        (lambda: gpu.upload(np.float32), "not an array"),
        (lambda: gpu.upload(np.array([None])), "Python objects"),
        (lambda: gpu.upload(np.array(["text"])), "cannot hold <U4"),
        (lambda: gpu.upload(np.zeros(1, "M8[s]")), "cannot hold datetime64"),
        (lambda: gpu.upload(np.ma.masked_array([1], [True])), "mask would be lost"),
        (lambda: gpu.upload(np.zeros(1, [("a", ">f4")])), "byte order"),
        (lambda: gpu.upload(np.zeros(1, [("a", ">f4", 2)])), "byte order"),
        (lambda: gpu.upload(x), "must be a host array"),
        (lambda: gpu.upload(ints(8), out=ints(8)), "must be on the device"),
        (lambda: gpu.upload(ints(7), out=x), r"shape \(7,\) into int32 of shape \(8,\)"),
        (lambda: gpu.upload(np.zeros(8, "f4"), out=x), "float32 .* into int32"),
        (lambda: gpu.upload(bytes(31), out=x), "cannot copy"),
        (lambda: gpu.download(ints(8)), "must be on the device"),
        (lambda: gpu.download(x[::-2]), "strided"),
        (lambda: gpu.download(x, out=frozen), "read-only"),
        (lambda: gpu.download(x, out=bytes(32)), "read-only"),
        (lambda: gpu.download(x, out=x), "must be a host array"),
        (lambda: gpu.copy(x[:4], out=x[1:5]), "overlap"),
        (lambda: gpu.fill(ints(8), 0), "must be on the device"),
        (lambda: gpu.fill(x[::2], 0), "strided"),
    ]:
        with pytest.raises(ArgumentError, match=reason):
            call()
    assert gpu.pending() == ()
    assert await listed(gpu, x) == [*range(8)]


async def test_fill_sets_every_element_and_no_other(gpu):
    cases = [("?", True), ("i1", -2), ("i2", 258), ("u4", 2**32 - 2), ("i8", -(2**40))]
    cases += [("u8", 2**64 - 1), ("f2", 1.5), ("f4", np.float64(0.1)), ("f8", -0.0), ("f8", 3)]
    cases += [("f4", np.inf), ("c8", 1 + 2j), ("c16", 1 - 2j), (RECORD, (1, 2.5, -3)), (RECORD, 0)]
    cases += [(ml_dtypes.bfloat16, 1.5)]
    for dtype, value in cases:
        for length in (0, 1, 37):
            expected = np.ones(length + 2, dtype)
            device = await gpu.upload(expected)
            gpu.fill(device[1:-1], value)
            expected[1:-1] = value
            assert (await gpu.download(device)).tobytes() == expected.tobytes(), (dtype, value)


async def test_fill_refuses_a_value_that_it_would_change(gpu):
    cases = [("u1", 256), ("u4", -1), ("i4", 1.5), ("?", 2), ("f2", 1e6), ("f4", 1j), ("f4", "1")]
    for dtype, value in [*cases, ("f4", None), ("f4", [1.0]), (RECORD, 1), (RECORD, (1, 2))]:
        with pytest.raises(ArgumentError, match="cannot hold"):
            gpu.fill(await gpu.empty(2, dtype), value)


async def test_copies_and_fills_take_their_turn(gpu, latch):
    await gpu.load(MODULE)
    x, y = await gpu.zeros(8, "i4"), await gpu.zeros(8, "i4")
    await keep_queued(latch, x)
    before = gpu.download(x)
    gpu.upload(ints(8), out=x)
    gpu.launch(affine, (x, 2, 0, 8), size=8)
    snapshot = gpu.copy(x)
    gpu.fill(x[:4], 9)
    gpu.copy(x, out=y)
    after = gpu.download(y)
    assert {each.state for each in (before, snapshot, after)} == {"queued"}
    latch.release()
    assert (await after).tolist() == [9, 9, 9, 9, 8, 10, 12, 14]
    assert await listed(gpu, await snapshot) == [*range(0, 16, 2)]
    assert (await before).tolist() == [0] * 8


async def test_a_copy_into_new_memory_keeps_its_turn_while_that_is_allocated(gpu):
    x = await gpu.upload(ints(600_001))
    snapshot = gpu.copy(x)
    gpu.fill(x, -1)
    np.testing.assert_array_equal(await gpu.download(await snapshot), ints(600_001))


async def test_a_host_array_orders_the_copies_that_share_it(gpu, latch):
    x, y, host = await gpu.upload(ints(8)), await gpu.zeros(8, "i4"), np.zeros(8, "i4")
    await keep_queued(latch, x)
    gpu.download(x, out=host)
    upload = gpu.upload(host, out=y)
    assert upload.state == "queued"
    latch.release()
    assert await listed(gpu, y) == [*range(8)]


async def test_cancelled_copies_and_fills_never_happen(gpu, latch):
    x, y, host = await gpu.upload(ints(8)), await gpu.zeros(8, "i4"), np.zeros(8, "i4")
    await keep_queued(latch, x)
    futures = [gpu.download(x, out=host), gpu.copy(x, out=y), gpu.copy(x), gpu.fill(x, 1)]
    futures += [gpu.upload(-ints(8), out=x), gpu.prefetch(x[:0], after=futures[0])]
    for future in reversed(futures):
        with anyio.move_on_after(0):
            await future
    latch.release()
    await gpu.drain()
    assert {each.state for each in futures} == {"dropped"}
    assert await listed(gpu, x) == [*range(8)]
    assert await listed(gpu, y) == host.tolist() == [0] * 8


@pytest.mark.parametrize("length", [8, 600_000])
async def test_a_cancelled_launch_does_not_write_its_host_array(gpu, latch, length):
    await gpu.load(MODULE)
    host = ints(length)
    future = gpu.launch(fill_late, (latch.argument(), host, 7, 8), **ONE_THREAD)
    await latch.entered()
    future.cancel()
    latch.release()
    await future.settled()
    np.testing.assert_array_equal(host, ints(length))


async def test_a_small_request_wakes_the_loop_at_most_once(gpu):
    await gpu.load(MODULE)
    host, before = ints(256), gpu.stats().wakes
    await gpu.launch(affine, (host, 2, 0, 256), size=256)
    assert gpu.stats().wakes - before <= 1
    assert host.tolist() == [*range(0, 512, 2)]


@pytest.mark.parametrize("length", [4, 1 << 20])
async def test_a_big_endian_record_is_allocated_in_the_machines_order(gpu, length):
    made = await gpu.zeros(length, np.dtype([("a", ">f4", (3,))]))
    assert made.dtype == np.dtype([("a", "<f4", (3,))])
    assert (await gpu.download(made[-1:]))["a"].tolist() == [[0, 0, 0]]
    with pytest.raises(ArgumentError, match="byte order"):
        gpu.upload(np.zeros(length, [("a", ">f4", (3,))]))
