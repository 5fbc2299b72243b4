"""A call is ordered, cancelled, prioritised, bounded, timed, traced and counted like a launch."""

import gc
import threading
import weakref

import anyio
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import kernels
from support.arrays import ints, listed
from support.capturing import affine, closed_gate, numbering, open_gate, rows
from support.holding import keep_queued, opened, stays_queued
from support.polling import DEADLINE, until
from support.tasks import results_of

import aiogpu
from aiogpu import ArgumentError, DependencyError, Overloaded, RuntimeClosed

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
async def loaded_kernels(gpu):
    await gpu.load(kernels.MODULE)


def triple(gpu, x):
    return gpu.launch(kernels.affine, (x, 3, 0, 4), size=4)


@pytest.mark.parametrize("reached", ["as an argument", "through reads"])
async def test_a_call_sees_earlier_writes_and_no_later_ones(gpu, latch, capture, reached):
    x = await gpu.upload(ints(4))
    if reached == "as an argument":
        captured, given = await capture(lambda x: x + 0, x), x
    else:
        captured, given = await capture(lambda y: x + y, ints(4), reads=[x]), ints(4) * 0
    await captured(given)
    await keep_queued(latch, x)
    futures = []
    for _ in range(3):
        triple(gpu, x)
        futures.append(captured(given))
    triple(gpu, x)
    assert await stays_queued(gpu, *futures)
    latch.release()
    assert [each[1] for each in await results_of(futures)] == [3, 9, 27]


async def test_a_call_sees_what_an_earlier_download_puts_in_its_host_array(gpu, latch, capture):
    captured, x, host = await capture(affine, ints(4)), await gpu.upload(ints(4)), ints(4) * 0
    await captured(host)
    await keep_queued(latch, x)
    gpu.download(x, out=host)
    future = captured(host)
    latch.release()
    assert (await future).tolist() == [1, 3, 5, 7]


async def test_a_call_runs_beside_other_readers(gpu, latch, capture):
    x = await gpu.upload(ints(4))
    captured = await capture(lambda y: x + y, x, reads=[x])
    await captured(x)
    held = latch.hold(reads=[x])
    await latch.entered()
    assert await listed(gpu, await captured(x)) == [0, 2, 4, 6]
    assert held.state == "running"


async def test_declared_state_is_restored_and_then_changes_in_order(gpu, latch, capture):
    total = await gpu.upload(ints(4))

    def accumulate(x):
        total[...] = total * 2 + x
        return total

    captured = await capture(accumulate, ints(4), writes=[total])
    assert await listed(gpu, total) == [0, 1, 2, 3]
    await captured(-ints(4))
    await keep_queued(latch, total)
    futures = []
    for priority in ("low", "normal", "high"):
        futures.append(captured(ints(4), priority=priority))
        triple(gpu, total)
    latch.release()
    assert [each[1] for each in await results_of(futures)] == [3, 19, 115]
    assert (await listed(gpu, total))[1] == 345


async def test_a_new_shape_changes_declared_state_once(gpu, capture):
    calls = await gpu.zeros(1)

    def counting(x):
        calls[...] += 1
        return x + calls

    captured = await capture(counting, rows(), writes=[calls])
    results = await results_of(captured(rows(width=width)) for width in (4, 5, 4, 5, 6))
    assert [each[0, 0] for each in results] == [2, 3, 4, 5, 6]


async def test_an_idle_copy_serves_a_few_calls_while_another_is_busy():
    began, finish = threading.Event(), threading.Event()

    def slow_when_negative(x):  # the CPU device calls it for each batch
        if (x._values.view(np.ndarray) < 0).any():
            began.set()
            assert finish.wait(DEADLINE)
        return affine(x)

    async with aiogpu.Runtime("cpu") as gpu:
        captured = await gpu.capture(slow_when_negative, rows(), max_batch=8, copies=2)
        slow = captured(-rows())
        try:
            await until(began.is_set)
            for count in (1, 3):
                with anyio.fail_after(DEADLINE / 4):
                    results = await results_of([captured(rows()) for _ in range(count)])
                assert_array_equal(results, [affine(rows())] * count)
            assert not slow.done()
        finally:
            finish.set()
        assert_array_equal(await slow, affine(-rows()))


async def test_state_and_copies_exclude_each_other(gpu):
    with pytest.raises(ArgumentError, match="copies"):
        await gpu.capture(affine, rows(), writes=[await gpu.zeros(1)], copies=2)


async def test_after_is_a_real_dependency_in_both_directions(gpu, latch, capture):
    captured, x = await capture(affine, rows()), await gpu.upload(ints(4))
    await keep_queued(latch, x)
    kept, dropped = triple(gpu, x), triple(gpu, x)
    following, orphan = captured(rows(), after=kept), captured(rows(), after=[dropped])
    later = gpu.launch(kernels.nothing, **kernels.ONE_THREAD, after=following)
    assert await stays_queued(gpu, following, orphan, later)
    dropped.cancel()
    latch.release()
    await later
    assert following.state == "finished"
    with pytest.raises(DependencyError):
        await orphan


async def test_a_call_that_is_cancelled_while_queued_never_runs(gpu, latch, capture):
    captured = await capture(await numbering(gpu), rows(), check=False)
    before = await captured(rows())
    future = captured(x := rows(), after=await closed_gate(gpu, latch))
    alive = weakref.ref(x)
    del x
    assert alive() is not None
    with anyio.move_on_after(0):
        await future
    latch.release()
    await future.settled()
    assert (future.cancelled(), future.state) == (True, "dropped")
    assert await captured(rows()) == before + 1
    await until(lambda: alive() is None)


async def test_priority_overtakes_calls_that_are_waiting(gpu, latch):
    captured = await gpu.capture(await numbering(gpu), rows(), check=False)
    gate = await closed_gate(gpu, latch)
    priorities = ["low", "low", "normal", "normal", "high", "high"]
    futures = [captured(rows(), priority=each, after=gate) for each in priorities]
    await open_gate(gpu, latch)
    assert np.concatenate(await results_of(futures)).argsort().tolist() == [4, 5, 2, 3, 0, 1]


@pytest.mark.parametrize("eager", [False, True])
async def test_calls_count_towards_max_pending(device, eager):
    async with opened(device, max_pending=6) as (gpu, latch):
        x = await gpu.zeros(2)
        captured = await gpu.capture(affine, rows(), reads=[x], eager=eager)
        await captured(rows())
        await keep_queued(latch, x)
        futures = [captured(rows()) for _ in range(4)]
        with pytest.raises(Overloaded):
            captured(rows())
        futures.pop().cancel()
        await gpu.wait_for_room()
        futures.append(captured(rows()))
        assert [each.kernel for each in gpu.pending()].count("capture(affine)") == 4
        latch.release()
        assert_array_equal(await results_of(futures), [affine(rows())] * 4)


@pytest.mark.parametrize("eager", [False, True])
async def test_calls_are_timed_traced_and_counted(device, eager):
    async with opened(device, timing=True, trace=100) as (gpu, latch):
        captured = await gpu.capture(affine, rows(), max_batch=4, eager=eager)
        gate = await closed_gate(gpu, latch)
        gpu.stats(reset=True)
        futures = [captured(rows(), after=gate) for _ in range(4)]
        await anyio.sleep(0.012)  # uvloop's timers may fire a millisecond early
        futures.pop().cancel()
        latch.release()
        await results_of(futures)
        for future in futures:
            assert future.timing.queued >= 0.01
            assert future.timing.running > 0
            assert future.timing.device >= 0
        stats = gpu.stats()
        counts = stats.kernels["capture(affine)"]
        assert (counts.launches, counts.cancellations, counts.failures) == (3, 1, 0)
        assert eager or stats.bytes_uploaded == stats.bytes_downloaded == 3 * rows().nbytes
        events = [e for e in gpu.trace()["traceEvents"] if e["name"] == "capture(affine)"]
        assert [each["args"]["state"] for each in events].count("finished") == 3
        own = captured.stats(reset=True)
        assert (own.name, own.queued, own.wait.count) == ("capture(affine)", 0, 3)
        assert own.wait.min >= 0.01
        assert (captured.stats().batch_sizes, captured.stats().wait.count) == ({}, 0)


async def test_drain_waits_for_calls(gpu, capture):
    captured = await capture(affine, rows(), max_batch=2)
    futures = [captured(rows(3)) for _ in range(20)]
    await gpu.drain()
    assert {each.state for each in futures} == {"finished"}


async def test_closing_finishes_earlier_calls_and_refuses_later_ones(gpu, capture):
    captured = await capture(affine, rows(), max_batch=2)
    await captured(rows())
    futures = [captured(rows(width=4 + i % 2)) for i in range(20)]
    await captured.aclose()
    assert [each.result()[0, 0] for each in futures] == [3] * 20
    with pytest.raises(RuntimeClosed, match="closed"):
        captured(rows())
    await captured.aclose()
    stats = captured.stats()
    assert (stats.graphs, stats.device_bytes, stats.pinned_bytes) == (0, 0, 0)


@pytest.mark.parametrize("how", ["closed", "dropped"])
@pytest.mark.slow
async def test_its_memory_goes_back(gpu, how):
    def held():
        gc.collect()
        memory = gpu.stats().memory
        return memory.in_use + memory.pinned

    await (await gpu.capture(affine, rows())).aclose()
    before, x = held(), rows(width=1 << 20)
    captured = await gpu.capture(affine, x)
    assert held() - before >= captured.stats().device_bytes >= 2 * x.nbytes
    future = captured(x)
    if how == "closed":
        await captured.aclose()
    else:
        del captured
    assert_array_equal(await future, affine(x))
    await until(lambda: held() - before < x.nbytes)


async def test_a_capture_that_is_cancelled_leaves_the_runtime_working(gpu):
    with anyio.move_on_after(0.001) as scope:
        await gpu.capture(affine, rows(), max_batch=64, lengths=range(4, 12))
    assert scope.cancelled_caught
    assert_array_equal(await (await gpu.capture(affine, rows()))(rows()), affine(rows()))


@pytest.mark.parametrize("eager", [False, True])
async def test_it_ends_with_its_runtime(device, eager):
    async with aiogpu.Runtime(device) as gpu:
        captured = await gpu.capture(affine, rows(), eager=eager)
        await captured(rows())
        last = captured(rows())
    assert_array_equal(last.result(), affine(rows()))
    with pytest.raises(RuntimeClosed):
        captured(rows())
    await captured.aclose()


async def test_closing_again_after_a_timeout_still_waits(gpu, latch):
    captured = await gpu.capture(affine, rows())
    future = captured(rows(), after=await closed_gate(gpu, latch))
    for _ in range(2):
        with anyio.move_on_after(0.01) as scope:
            await captured.aclose()
        assert scope.cancelled_caught
    latch.release()
    await captured.aclose()
    assert (future.state, captured.stats().graphs) == ("finished", 0)
