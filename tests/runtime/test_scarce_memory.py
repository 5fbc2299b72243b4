"""Running short of device memory holds up neither the loop nor high priority."""

import contextlib
import gc
import threading

import anyio
import pytest
from support.holding import hold, opened
from support.kernels import ONE_THREAD, append, nothing
from support.order_log import new_log, read_log
from support.polling import DEADLINE, until

import aiogpu
from aiogpu._devices import pausing

pytestmark = pytest.mark.anyio

MIB = 2**20


@pytest.fixture
def anyio_backend():
    return "asyncio"


@contextlib.contextmanager
def full_collections():
    seen = []

    def note(phase, details):
        if details["generation"] == 2 and threading.current_thread().name == "aiogpu-memory":
            seen.append(phase)

    gc.callbacks.append(note)
    try:
        yield seen
    finally:
        gc.callbacks.remove(note)


async def until_paused(gpu):
    async def ordinary_work_waits():
        launch = gpu.launch(nothing, **ONE_THREAD)
        await gpu.launch(nothing, **ONE_THREAD, priority="high")
        await anyio.sleep(0.05)
        return launch.state == "queued"

    await until(ordinary_work_waits)


async def test_a_pause_waits_for_running_work_and_lets_only_high_priority_start(device):
    entered, leave = threading.Event(), threading.Event()

    def pause():
        with pausing.paused(gpu.device):
            entered.set()
            leave.wait(DEADLINE)

    async with opened(device) as (gpu, latch), anyio.create_task_group() as tasks:
        log = await new_log(gpu, 100)
        async with gpu.stream() as stream:
            latch.hold(writes=[log])
            await latch.entered()
            tasks.start_soon(anyio.to_thread.run_sync, pause)
            await until_paused(gpu)
            chain = [gpu.launch(append, (log, i), **ONE_THREAD) for i in range(100)]
            leased, cancelled = stream.launch(nothing, **ONE_THREAD), gpu.zeros(1)
            await gpu.launch(nothing, **ONE_THREAD, priority="high")
            assert not entered.is_set()
            latch.release()
            await until(entered.is_set)
            cancelled.cancel()
            await gpu.launch(nothing, **ONE_THREAD, priority="high")
            assert not any(each.done() for each in (*chain, leased))
            assert cancelled.state == "dropped"
            leave.set()
        assert await read_log(gpu, log) == list(range(100))


async def limit_with_room(room):
    async with aiogpu.Runtime("cuda") as plain:
        gc.collect()
        await plain.trim()
        memory = plain.stats().memory
        return memory.in_use + memory.cached + room


@pytest.mark.gpu
@pytest.mark.parametrize("cause", ["trim", "limit"])
async def test_high_priority_passes_a_free_that_waits_for_a_kernel(cause):
    limit = await limit_with_room(256 * MIB)
    async with opened("cuda", memory_limit=limit) as (gpu, latch):
        await gpu.empty(200 * MIB, "u1")
        held = await hold(latch)

        async def free():
            await (gpu.trim() if cause == "trim" else gpu.empty(220 * MIB, "u1"))

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(free)
            await until_paused(gpu)
            assert (await gpu.zeros(100 * MIB, "u1", priority="high")).nbytes == 100 * MIB
            assert (held.state, gpu.stats().memory.limit) == ("running", limit)
            latch.release()
        memory = gpu.stats().memory
        assert memory.in_use + memory.cached <= limit


@pytest.mark.gpu
@pytest.mark.parametrize("limited", [True, False])
async def test_a_refusal_runs_no_full_collection(limited):
    limit = await limit_with_room(64 * MIB) if limited else None
    async with aiogpu.Runtime("cuda", memory_limit=limit) as gpu:
        kept = await gpu.empty(40 * MIB, "u1")
        await gpu.empty(8 * MIB, "u1")
        # The second is within the device's size, but the context takes some of that.
        too_much = 40 * MIB if limited else gpu.properties.total_memory - 64 * MIB
        with full_collections() as seen, pytest.raises(aiogpu.LaunchError, match="cannot allocate"):
            await gpu.empty(too_much, "u1")
        assert seen == []
        cycle = [kept]
        cycle.append(cycle)
        del kept, cycle
        await anyio.sleep(0)
        assert (await gpu.zeros(40 * MIB, "u1")).nbytes == 40 * MIB


@pytest.mark.gpu
async def test_cupys_allocator_is_used_and_never_on_the_loop():
    import cupy

    pool, threads = cupy.cuda.MemoryPool(), set()

    def allocator(nbytes):
        threads.add(threading.get_ident())
        return pool.malloc(nbytes)

    async with aiogpu.Runtime("cuda") as gpu:
        await gpu.empty(MIB, "u1")  # which the default pool now has cached
        try:
            cupy.cuda.set_allocator(allocator)
            zeros = await gpu.zeros(MIB, "u1")
            assert (pool.used_bytes(), (await gpu.download(zeros)).any()) == (MIB, False)
            assert threading.get_ident() not in threads
            cupy.cuda.set_allocator(None)
            with pytest.raises(aiogpu.LaunchError, match="cannot allocate"):
                await gpu.empty(2**50, "u1")
        finally:
            cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)
        assert gpu._engine.device.memory.allocate_cached(zeros.shape, zeros.dtype) is not None
