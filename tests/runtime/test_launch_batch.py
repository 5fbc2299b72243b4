"""Many launches for one future."""

import anyio
import numpy as np
import pytest
from support.arrays import ints, listed
from support.holding import keep_queued
from support.kernels import MODULE, ONE_THREAD, add, affine, count, count_slowly, fill_late
from support.polling import until

from aiogpu import Arg, ArgumentError, Pointer

pytestmark = pytest.mark.anyio

both_orders = pytest.mark.parametrize("ordered", [True, False])


@both_orders
@pytest.mark.parametrize("loaded", [True, False])
async def test_launches_that_conflict_run_in_the_order_given(gpu, ordered, loaded):
    await (gpu.load if loaded else gpu.unload)(MODULE)
    x, expected = await gpu.zeros(4, "i4"), 0
    steps = [(-1 if step % 3 else 1, step) for step in range(600)]
    batch = gpu.launch_batch(
        (affine.bind((x, *each, 4), size=4) for each in steps), ordered=ordered
    )
    for times, plus in steps:
        expected = expected * times + plus
    assert await listed(gpu, x) == [expected] * 4
    assert await batch is None


@both_orders
async def test_a_shape_that_repeats_gets_each_times_arguments_and_geometry(gpu, ordered):
    await gpu.load(MODULE)
    arrays = [await gpu.zeros((16, 300), "i4") for _ in range(12)]
    for start in range(0, 12, 3):  # three at once, so that one graph is wanted by several
        for turn in range(start, start + 3):
            n = 25 * (turn + 1)
            rows = enumerate(arrays[turn])
            batch = [
                affine.bind((row, 1, 100 * turn + i, 300), size=n, block=25) for i, row in rows
            ]
            gpu.launch_batch(batch, ordered=ordered)
        await gpu.drain()
    for turn, array in enumerate(arrays):
        expected = np.zeros((16, 300), "i4")
        expected[:, : 25 * (turn + 1)] = 100 * turn + ints(16)[:, None]
        np.testing.assert_array_equal(await gpu.download(array), expected)


@pytest.mark.parametrize(
    ("row", "use", "waits"),
    [
        (0, "reads", True),
        (2, "writes", True),
        (3, "writes", False),
        (4, "reads", True),
        (5, "reads", False),
        (5, "writes", True),
    ],
)
async def test_a_repeated_batch_waits_for_exactly_what_it_touches(gpu, latch, row, use, waits):
    await gpu.load(MODULE)
    rows = await gpu.zeros((6, 4), "i4")
    batch = [add.bind((rows[5], rows[5], rows[i], 4), size=4) for i in (4, 1, 0, 2)]
    for _ in range(10):
        await gpu.launch_batch(batch, ordered=False)
    latch.hold(**{use: [rows[row]]})
    await latch.entered()
    future = gpu.launch_batch(batch, ordered=False)
    with anyio.move_on_after(0.05 if waits else 8):
        await future.settled()
    assert future.done() != waits


async def test_more_shapes_than_the_cache_holds_stay_right(gpu):
    await gpu.load(MODULE)
    total = await gpu.zeros(1, "i4")
    for length in [*range(4, 80), *range(4, 10)]:
        for _ in range(3):
            gpu.launch_batch([count.bind((total,), **ONE_THREAD)] * length)
    assert await listed(gpu, total) == [3 * (sum(range(4, 80)) + sum(range(4, 10)))]


async def test_unordered_launches_run_side_by_side(gpu, latch):
    await gpu.unload(MODULE)  # so that no kernel has a reputation for being brief
    await gpu.load(MODULE)
    x = await gpu.zeros(3, "i4")
    launches = [
        fill_late.bind((latch.argument(), x[i : i + 1], i + 1, 1), **ONE_THREAD) for i in range(3)
    ]
    batch = gpu.launch_batch(launches, ordered=False)
    await latch.entered()
    assert batch.state == "running"
    latch.release()
    assert await listed(gpu, x) == [1, 2, 3]


@both_orders
@pytest.mark.parametrize("loaded", [True, False])
async def test_all_are_checked_before_any_runs(gpu, ordered, loaded):
    await (gpu.load if loaded else gpu.unload)(MODULE)
    total = await gpu.zeros(1, "i4")
    good = count.bind((total,), **ONE_THREAD)
    for bad, reason in [
        (count.bind((np.zeros(1),), **ONE_THREAD), "float64 array"),
        (count.bind((total,), size=-1), "size has -1"),
        (count.bind(total, size=1), "args has type"),
        (count, "expected kernel.bind"),
    ]:
        with pytest.raises(ArgumentError, match=f"launch_batch: item 2: .*{reason}"):
            await gpu.launch_batch([good, good, bad, good], ordered=ordered)
    for not_a_list in (good, None):
        with pytest.raises(ArgumentError, match="pass a list"):
            gpu.launch_batch(not_a_list)
    assert await listed(gpu, total) == [0]


@both_orders
async def test_an_empty_batch_and_empty_launches_finish(gpu, ordered):
    total = await gpu.zeros(1, "i4")
    await gpu.launch_batch([], ordered=ordered)
    await gpu.launch_batch([count.bind((total,), size=0)] * 2, ordered=ordered)
    await gpu.launch_batch(
        [count.bind((total,), grid=n, block=1) for n in (2, 0, 3)], ordered=ordered
    )
    assert await listed(gpu, total) == [5]


@both_orders
@pytest.mark.parametrize("n", [8, 300_000])
async def test_host_arrays_go_up_once_and_come_back_once(gpu, ordered, n):
    x, y = ints(n), np.ones(n, "i4")
    launches = [add.bind((x, y, y, n), size=n), affine.bind((y[: n // 2], 2, 0, 4), size=4)] * 2
    await gpu.launch_batch(launches, ordered=ordered)
    expected = 2 * ints(n) + 1
    expected[:4] = 6 * ints(4) + 4
    np.testing.assert_array_equal(y, expected)
    assert (gpu.stats().bytes_uploaded, gpu.stats().bytes_downloaded) == (8 * n, 4 * n)


@both_orders
async def test_a_batch_takes_its_turn_and_a_queued_one_can_be_cancelled(gpu, latch, ordered):
    await gpu.load(MODULE)
    x = await gpu.upload(ints(4))
    await keep_queued(latch, x)
    launches = [affine.bind((x, 2, 0, 4), size=4)] * 3
    cancelled, kept = (gpu.launch_batch(launches, ordered=ordered) for _ in range(2))
    reader = gpu.download(x)
    cancelled.cancel()
    assert (kept.state, reader.state) == ("queued", "queued")
    latch.release()
    assert (await reader).tolist() == [0, 8, 16, 24]
    await cancelled.settled()
    assert cancelled.state == "dropped"


@both_orders
async def test_a_cancel_drops_what_has_not_started(gpu, latch, ordered):
    await gpu.unload(MODULE)  # a kernel that has never run is taken to be slow
    await gpu.load(MODULE)
    x = await gpu.zeros(1, "i4")
    first = fill_late.bind((latch.argument(), x, 7, 1), **ONE_THREAD)
    holder = count.bind((x,), **ONE_THREAD)
    batch = gpu.launch_batch([first, *[holder] * 100], ordered=ordered)
    await latch.entered()
    batch.cancel()
    assert batch.state == "running"
    latch.release()
    await batch.settled()
    assert batch.state == "dropped"
    # Unordered launches are queued on the device behind the one that they depend on, 32 deep.
    assert 7 <= (await listed(gpu, x))[0] <= (7 if ordered else 7 + 32)


async def test_a_long_batch_is_issued_in_slices_and_leaves_host_arrays_alone_if_cut(gpu):
    await gpu.load(MODULE)
    progress, host = await gpu.empty_pinned(1, "i4"), np.zeros(1, "i4")
    progress[:] = 0
    args = (Arg(Pointer(progress.ctypes.data, owner=progress)), 3_000_000)
    await gpu.launch(count_slowly, args, **ONE_THREAD)
    launches = [count.bind((host,), **ONE_THREAD), *[count_slowly.bind(args, **ONE_THREAD)] * 250]
    batch = gpu.launch_batch(launches)
    await until(lambda: progress[0] >= 3)
    batch.cancel()
    at_cancel = int(progress[0])
    await batch.settled()
    assert (batch.state, host[0]) == ("dropped", 0)
    assert progress[0] <= at_cancel + 2


@both_orders
async def test_a_batch_wakes_the_loop_at_most_once(gpu, ordered):
    await gpu.load(MODULE)
    totals = await gpu.zeros((64, 1), "i4")
    before = gpu.stats().wakes
    await gpu.launch_batch([count.bind((each,), **ONE_THREAD) for each in totals], ordered=ordered)
    assert gpu.stats().wakes - before <= 1
    assert await listed(gpu, totals) == [[1]] * 64
