"""A capture learns what its function reads and writes, with no declarations."""

import ctypes
import functools
import gc
import types
import weakref

import anyio
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.capturing import closed_gate, open_gate, rows
from support.holding import hold, stays_queued
from support.polling import until
from support.tasks import results_of

from aiogpu import ArgumentError, CaptureError
from aiogpu._capture.memory.regions import owners_of

pytestmark = pytest.mark.anyio
ONE = np.ones((1, 1), "f4")


async def test_calls_are_ordered_by_the_arrays_that_they_read(gpu, capture, latch):
    weights = await gpu.zeros(4)
    shift = await capture(lambda x: x + weights, rows(), max_batch=4)
    await hold(latch, writes=[weights])
    futures = []
    for value in range(1, 4):
        gpu.fill(weights, value)
        futures.append(shift(rows() * 0))
    gpu.fill(weights[2:], 9)
    assert await stays_queued(gpu, *futures)
    latch.release()
    assert [each.tolist() for each in await results_of(futures)] == [[[n] * 4] for n in (1, 2, 3)]


async def test_a_replaced_array_is_followed_at_once(gpu, latch):
    store = types.SimpleNamespace(offsets=await gpu.zeros(4))
    shift = await gpu.capture(lambda x: x + store.offsets, rows())
    store.offsets = await gpu.zeros(4)
    await hold(latch, writes=[store.offsets])
    gpu.fill(store.offsets, 2)
    future = shift(rows() * 0)
    await anyio.sleep(0.05)  # a launch could wait for the latch, behind the freeing of old graphs
    assert future.state == "queued"
    latch.release()
    assert (await future == 2).all()


async def test_a_tensor_that_aiogpu_writes_takes_its_turn(gpu, torch):
    gains, total = torch.ones(4, device=gpu.device), torch.zeros(4, device=gpu.device)
    add = await gpu.capture(lambda x: total.add_(x * gains), torch.ones(4), reads=[gains])
    source = await gpu.upload(np.full(4, 10, "f4"))
    await gpu.download(source)
    write = gpu.download if gpu.device == "cpu" else gpu.copy
    *_, last = await results_of(
        [add(np.ones(4, "f4")), write(source, out=gains), add(np.ones(4, "f4"))]
    )
    assert last.tolist() == [11] * 4


@pytest.mark.parametrize("check", [True, False])
async def test_state_is_found_and_neither_warm_ups_nor_padding_reach_it(gpu, capture, check):
    total = await gpu.zeros(1)

    def double(x):
        total[...] += (x * 0 + 1).sum()
        return 2 * x

    predict = await capture(double, ONE, max_batch=8, lengths=(4,), copies=2, check=check)
    assert (await gpu.download(total)).item() == 0
    futures = [predict(np.ones((3, 1 + index % 2), "f4")) for index in range(40)]
    assert (await gpu.download(total)).item() == 20 * (3 + 6)
    assert all((each == 2).all() for each in await results_of(futures))


def previous(state, x):
    before = state.copy()
    state[...] = x.sum()
    return x + before[:1]


def at_positions(state, x):
    state[x[:, 0].astype("i4") * 0 + 2] += 1
    return x


def flag(state, x):
    state[1] = 1
    return x


@pytest.mark.parametrize("function", [previous, at_positions, flag])
async def test_a_capture_leaves_memory_as_it_found_it(gpu, function):
    state, twin = await gpu.zeros(4), await gpu.zeros(4)
    captured = await gpu.capture(functools.partial(function, state), ONE, max_batch=4)
    assert not (await gpu.download(state)).any()
    futures = [captured(ONE * value) for value in range(5)]
    for value, future in enumerate(futures):
        wanted = await gpu.run(function, twin, await gpu.upload(ONE * value))
        assert await future == await gpu.download(wanted)
    assert (await gpu.download(state)).tolist() == (await gpu.download(twin)).tolist()


async def test_a_table_of_positions_is_state_although_no_result_reads_it(gpu):
    cache = await gpu.zeros((8, 2))

    def store(positions, values):
        cache[positions] = values
        return values

    example = np.array([[0, 1, 2]]), rows(3, width=2)[None]
    put = await gpu.capture(store, *example, max_batch=2, lengths=(4,))
    await put(np.array([[0, 1]]), np.full((1, 2, 2), 7, "f4"))
    await put(np.array([[4]]), np.full((1, 1, 2), 8, "f4"))
    assert (await gpu.download(cache))[:, 0].tolist() == [7, 7, 0, 0, 8, 0, 0, 0]


async def test_a_table_that_is_filled_on_first_use_stays_filled(gpu):
    lazy = types.SimpleNamespace(table=await gpu.zeros(4), is_filled=False)

    def shift(x):
        if not lazy.is_filled:
            lazy.table[...], lazy.is_filled = 5, True
        return x + lazy.table

    captured = await gpu.capture(shift, rows(), max_batch=4)
    assert (await captured(rows() * 0) == 5).all()


async def test_state_that_the_first_call_makes_is_refused(gpu):
    lazy = types.SimpleNamespace(total=None)

    def accumulate(x):
        if lazy.total is None:
            lazy.total = x * 0
        lazy.total[...] += x
        return lazy.total

    with pytest.raises(CaptureError, match=r"writes lazy\.total.*before the capture"):
        await gpu.capture(accumulate, rows())


async def test_scratch_is_never_shared_and_calls_are_still_joined(gpu, latch, busy):
    scratch = await gpu.zeros((8, 16))

    def echo(x):
        own = scratch[: len(x), : x.shape[1]]
        own[...] = x
        for _ in range(20):
            x = x + 1
        return own + x * 0

    captures = [await gpu.capture(echo, rows(), max_batch=8, copies=n) for n in (1, 2)]
    gate = await closed_gate(gpu, latch)
    requests = [rows(1, index, width=4 if index % 3 else 1 + index % 7) for index in range(300)]
    futures = [captures[index % 2](x, after=gate) for index, x in enumerate(requests)]
    await open_gate(gpu, latch)
    assert [each.tolist() for each in await results_of(futures)] == [x.tolist() for x in requests]
    assert all(max(each.stats().batch_sizes) > 1 for each in captures)


async def test_a_bad_index_leaves_the_state_alone(gpu, torch):
    table = torch.zeros(4, device=gpu.device)

    def count(index):
        table[index] += 1
        return table

    captured = await gpu.capture(count, torch.tensor([0, 2]))
    futures = [captured(np.array([1, last])) for last in (2, 99, 0)]
    with pytest.raises(ArgumentError, match="index 99"):
        await futures[1]
    assert [(await futures[i]).tolist() for i in (0, 2)] == [[0, 1, 1, 0], [1, 2, 1, 0]]


async def test_a_table_that_a_new_shape_refills_is_not_replayed_stale(gpu, torch, caplog):
    own = types.SimpleNamespace(table=torch.zeros(16, device=gpu.device), size=0)

    def scaled(x):
        if own.size != len(x):
            own.table.fill_(len(x))
            own.size = len(x)
        return x * own.table[: len(x)]

    captured = await gpu.capture(scaled, torch.ones(4))
    for size in (4, 7, 4, 4, 9, 4):
        assert (await captured(np.ones(size, "f4")) == size).all()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
async def test_memory_behind_a_bare_address_is_kept_and_ordered(gpu, cp, latch):
    source = 'extern "C" __global__ void add(float* x, const float* y) { x[0] += y[0]; }'
    kernel, hidden = cp.RawKernel(source, "add"), await gpu.upload(np.ones(1, "f4"))
    address, alive = ctypes.c_uint64(hidden.data.ptr), weakref.ref(hidden)

    def shift(x):
        kernel((1,), (1,), (y := x.copy(), np.uint64(address.value)))
        return y

    captured = await gpu.capture(shift, ONE)
    await hold(latch, writes=[hidden])
    gpu.fill(hidden, 2)
    assert await stays_queued(gpu, future := captured(ONE))
    latch.release()
    assert await future == 3
    del hidden
    gc.collect()
    assert alive() is not None
    await captured.aclose()
    await until(lambda: gc.collect() >= 0 and alive() is None)


async def test_a_hook_may_keep_an_intermediate_result(gpu, torch):
    model, features = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()).to(gpu.device), {}
    model[0].register_forward_hook(lambda _, __, y: features.update(inner=y))
    x = torch.rand(3, 4)
    both = await gpu.capture(lambda x: (model(x), features["inner"]), x, max_batch=4, copies=2)
    for _ in range(3):
        outer, inner = await both(x)
        assert_allclose(outer, np.tanh(inner), atol=1e-6)
    assert not both.stats().eager_batches


async def test_the_runtime_counts_what_captures_hold(gpu):
    assert gpu.stats().memory.captured == 0
    async with await gpu.capture(lambda x: x + 1, rows(), max_batch=4) as captured:
        assert gpu.stats().memory.captured == captured.stats().device_bytes > 0
    assert gpu.stats().memory.captured == 0


@pytest.mark.slow
async def test_a_large_state_is_compared_where_it_is(gpu):
    cache = await gpu.zeros((190, 1 << 18))

    def store(row, x):
        cache[row, :4] = x
        return cache[row, :8].sum(1)

    captured = await gpu.capture(store, np.array([3]), rows(), writes=[cache])
    assert_allclose(await captured(np.array([5]), rows()), [10])


async def test_only_the_owner_of_hidden_memory_is_read(gpu, torch):
    owner = torch.zeros(64, device=gpu.device)
    view = torch.from_dlpack(owner.__dlpack__())
    found = [each.array for each in owners_of(gpu._engine.device, [view.data_ptr() + 8])]
    assert [each is owner for each in found] == [True]
