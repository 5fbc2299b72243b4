"""Allocation, pinned and managed memory, the limit, and trimming."""

import gc
import threading

import anyio
import numpy as np
import pytest
from support.arrays import ints, listed
from support.kernels import MODULE, affine

import aiogpu
from aiogpu import ArgumentError, LaunchError
from aiogpu._devices.cpu import device as cpu

pytestmark = pytest.mark.anyio

MIB = 2**20


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def settled_memory(gpu):
    await gpu.drain()
    await anyio.lowlevel.checkpoint()  # the loop holds the future that woke this task
    return gpu.stats().memory


async def test_empty_and_zeros_have_the_shape_and_dtype_asked_for(gpu):
    for shape, axes in [(3, (3,)), ((), ()), ([2, 0], (2, 0)), ((np.int64(600), 600), (600, 600))]:
        dirty = await gpu.empty(shape)
        assert (dirty.shape, dirty.dtype) == (axes, "f4")
        await gpu.fill(dirty, 1)
        del dirty
        zeros = await gpu.download(await gpu.zeros(shape, "i4"))
        np.testing.assert_array_equal(zeros, np.zeros(axes, "i4"), strict=True)


async def test_a_bad_shape_or_dtype_is_refused(gpu):
    shapes = [-1, 2.0, None, (2, "3"), (1,) * 65, (0, 2**70), 2**62]
    for shape, dtype in [*((each, "f4") for each in shapes), (1, "text"), (1, object), (1, "U3")]:
        for allocate in (gpu.empty, gpu.zeros, gpu.empty_pinned):
            with pytest.raises(ArgumentError, match=allocate.__name__):
                await allocate(shape, dtype)


async def test_running_out_of_memory_leaves_the_runtime_usable(gpu):
    with pytest.raises(LaunchError, match="empty: cannot allocate 1,125,899,906,842,624 bytes"):
        await gpu.empty(2**50, "u1")
    assert gpu.healthy
    assert await listed(gpu, await gpu.zeros(2, "i4")) == [0, 0]


async def test_the_limit_bounds_arrays_and_staging_until_the_runtime_closes(device):
    async with aiogpu.Runtime(device) as plain:
        await plain.load(MODULE)
        gc.collect()
        await plain.trim()
        before = plain.stats().memory
        limit = before.in_use + before.cached + 3 * MIB
    async with aiogpu.Runtime(device, memory_limit=limit) as gpu:
        assert gpu.stats().memory.limit == limit
        kept, host = await gpu.empty(2 * MIB, "u1"), np.ones(limit // 4 + 1, "i4")
        with pytest.raises(LaunchError, match="raise memory_limit"):
            await gpu.upload(host)
        with pytest.raises(LaunchError, match="raise memory_limit"):
            await gpu.launch(affine, (host, 0, 0, 8), size=8)
        assert host.all()
        del kept
        await settled_memory(gpu)
        assert (await gpu.empty(3 * MIB, "u1")).nbytes == 3 * MIB
    async with aiogpu.Runtime(device) as plain:
        assert plain.stats().memory.limit == before.limit


@pytest.mark.parametrize("closes_first", [0, 1])
async def test_of_overlapping_runtimes_the_least_limit_applies(device, closes_first, monkeypatch):
    shared = cpu.CpuMemory()  # as a GPU has one pool for the process
    monkeypatch.setattr(cpu, "CpuMemory", lambda: shared)
    limits = [2**40, 2**41]
    async with aiogpu.Runtime(device) as plain:
        before = plain.stats().memory.limit
        async with (
            aiogpu.Runtime(device, memory_limit=limits[0]) as first,
            aiogpu.Runtime(device, memory_limit=limits[1]) as second,
        ):
            assert second.stats().memory.limit == limits[0]
            await (first, second)[closes_first].aclose()
            assert plain.stats().memory.limit == limits[1 - closes_first]
        assert plain.stats().memory.limit == before


async def test_statistics_follow_what_is_in_use_and_the_peak(gpu):
    gc.collect()
    start = gpu.stats(reset=True).memory.in_use
    array = await gpu.empty(4 * MIB, "u1")
    assert gpu.stats().memory.in_use == start + 4 * MIB
    del array
    memory = await settled_memory(gpu)
    assert (memory.in_use, memory.peak) == (start, start + 4 * MIB)
    gpu.stats(reset=True)
    assert gpu.stats().memory.peak == start


async def test_a_launch_gives_back_the_memory_of_its_host_arrays(gpu):
    gc.collect()
    start = gpu.stats().memory.in_use
    await gpu.launch(affine, (ints(MIB), 1, 1, 8), size=8)
    memory = await settled_memory(gpu)
    assert memory.in_use == start
    assert memory.peak >= start + 4 * MIB


async def test_trim_gives_back_the_cache_away_from_the_loop(gpu, monkeypatch):
    memory, threads = gpu._engine.device.memory, []
    trim = memory.trim
    monkeypatch.setattr(memory, "trim", lambda: (threads.append(threading.get_ident()), trim()))
    await gpu.trim()
    kept = await gpu.upload(ints(8))
    await gpu.empty(gpu.stats().memory.cached + 64 * MIB, "u1")  # too large for what is left
    cached = (await settled_memory(gpu)).cached
    await gpu.trim()
    if gpu.device != "cpu":
        assert gpu.stats().memory.cached <= cached - 64 * MIB
    assert len(threads) == 2
    assert threading.get_ident() not in threads
    assert await listed(gpu, kept) == [*range(8)]


async def test_staging_memory_is_reused_and_does_not_grow_with_the_traffic(gpu):
    host, device = ints(MIB), await gpu.empty(MIB, "i4")
    before = gpu.stats().memory.pinned
    for future in [gpu.upload(host, out=device) for _ in range(24)]:
        await future
    assert 0 < gpu.stats().memory.pinned <= before + 32 * MIB


@pytest.mark.parametrize("length", [0, 8, 600_000])
async def test_a_pinned_array_goes_wherever_a_host_array_does(gpu, length):
    pinned = await gpu.empty_pinned(length, "i4")
    assert (type(pinned), pinned.shape, pinned.dtype) == (np.ndarray, (length,), "i4")
    pinned[:] = ints(length)
    await gpu.launch(affine, (pinned, 2, 0, length), size=length)
    device = await gpu.upload(pinned)
    await gpu.download(device, out=pinned[::-1])
    np.testing.assert_array_equal(pinned, 2 * ints(length)[::-1])
    await gpu.download(device[1:], out=pinned[:-1])
    np.testing.assert_array_equal(pinned[:-1], 2 * ints(length)[1:])


async def test_a_pinned_array_is_counted_and_skips_staging(gpu):
    gc.collect()
    before = gpu.stats().memory.pinned
    pinned = await gpu.empty_pinned(4 * MIB, "u1")
    assert gpu._engine.device.describe(pinned[8:]).pinned
    await gpu.download(await gpu.upload(pinned), out=pinned)
    assert gpu.stats().memory.pinned == before + 4 * MIB
    del pinned
    assert (await settled_memory(gpu)).pinned == before


async def test_managed_memory_is_prefetched_in_its_turn(gpu):
    length = MIB // 2
    if gpu.device == "cpu":
        managed = await gpu.empty(length, "i4")
    else:
        import cupy

        managed = cupy.ndarray(length, "i4", cupy.cuda.malloc_managed(4 * length))
        with pytest.raises(ArgumentError, match="not in managed memory"):
            gpu.prefetch(await gpu.empty(4))
    gpu.fill(managed, 3)
    gpu.prefetch(managed)
    launch = gpu.launch(affine, (managed, 2, 1, length), size=length)
    await gpu.prefetch(managed, "host")
    assert launch.state == "finished"
    assert (await gpu.download(managed) == 7).all()
    assert gpu.stats().kernels["prefetch"].launches == 2
    with pytest.raises(ArgumentError, match='Use "device" or "host"'):
        gpu.prefetch(managed, "gpu")
