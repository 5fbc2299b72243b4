"""Loops, threads and processes come and go without a hang, a crash or a leak."""

import asyncio
import contextlib
import gc
import os
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import pytest
import trio
import uvloop
from support.arrays import uploaded
from support.holding import new_latch, opened
from support.kernels import ONE_THREAD, fill_late, nothing
from support.polling import DEADLINE, until
from support.process_scenarios import answer, run_scenario

import aiogpu
from aiogpu._devices.cpu.device import CpuDevice
from aiogpu._devices.cuda.device import CudaDevice

RUNNERS = {
    "asyncio": lambda main: asyncio.run(main()),
    "uvloop": lambda main: uvloop.run(main()),
    "trio": trio.run,
}


@pytest.fixture(params=RUNNERS)
def run(request, device, monkeypatch):
    monkeypatch.setenv("AIOGPU_DEVICE", device)
    return RUNNERS[request.param]


def native_threads():
    found = {}
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if (name := (task / "comm").read_text().strip()).startswith("aiogpu"):
                found[task] = name
    return found


def resources():
    descriptors = set()
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if (target := os.readlink(link)).startswith(("anon_inode", "pipe", "socket")):
                descriptors.add((link.name, target))
    return {*native_threads(), *threading.enumerate(), *descriptors}


@contextlib.contextmanager
def nothing_leaks():
    before = resources()
    yield
    deadline = time.monotonic() + DEADLINE / 4
    while (leaked := resources() - before) and time.monotonic() < deadline:
        time.sleep(0.005)
    assert not leaked


def test_many_runs_in_a_row_with_the_default_runtime(run):
    async def main():
        runtimes.append(await aiogpu.current_runtime())
        return await answer()

    runtimes = []
    run(main)
    with nothing_leaks():
        assert [run(main) for _ in range(10)] == [42] * 10
    assert not any(each.healthy for each in runtimes)
    engines = [weakref.ref(each._engine) for each in runtimes]
    runtimes.clear()
    gc.collect()
    assert [each for each in engines if each() is not None] == []


def test_the_default_runtime_waits_for_what_runs_when_its_loop_ends(run):
    async def main():
        gpu = await aiogpu.current_runtime()
        latch, x = await new_latch(gpu, deadline=0.05), await uploaded(gpu, 0)
        running = aiogpu.launch(fill_late, (latch.argument(), x, 7, 1), **ONE_THREAD)
        await latch.entered()
        return running

    assert run(main).state == "finished"


def test_a_loop_that_ends_while_the_default_runtime_opens(run):
    async def main():
        return aiogpu.launch(nothing, **ONE_THREAD)

    run(answer)
    with nothing_leaks():
        assert run(main).state in ("dropped", "finished")


def test_work_left_on_a_closed_loop_does_not_break_the_next_runtime(device, monkeypatch, caplog):
    async def leave_work():
        gpu = await aiogpu.Runtime(max_streams=1).__aenter__()
        await asyncio.sleep(0.05)  # until the workers' timer has stopped
        return gpu, [gpu.run(lambda: None) for _ in range(2)]

    monkeypatch.setenv("AIOGPU_DEVICE", device)
    # As on a GPU, where what the work kept alive is dropped on a worker thread.
    monkeypatch.setattr(CpuDevice, "drops_freely", CudaDevice.drops_freely)
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        left, futures = loop.run_until_complete(leave_work())
    assert asyncio.run(answer()) == 42
    assert (left.healthy, left.pending()) == (False, ())
    assert all(each.state in ("finished", "failed") for each in futures)


def test_a_loop_that_is_closed_without_shutting_down_is_cleaned_up_after(device, monkeypatch):
    monkeypatch.setenv("AIOGPU_DEVICE", device)
    asyncio.run(answer())
    with nothing_leaks():
        for _ in range(5):
            with contextlib.closing(asyncio.new_event_loop()) as loop:
                assert loop.run_until_complete(answer()) == 42
        asyncio.run(answer())


def test_two_loops_on_two_threads(run):
    async def main():
        gpu = await aiogpu.current_runtime()
        both.wait(DEADLINE)
        assert [await answer() for _ in range(100)] == [42] * 100
        return gpu

    both = threading.Barrier(2)
    run(answer)
    with nothing_leaks(), ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, [main, main])
    assert first is not second


@pytest.mark.anyio
async def test_the_wrong_loop_or_thread_is_a_clear_error(device):
    async def launch():
        gpu.launch(nothing, **ONE_THREAD)

    async def wait():
        await running.settled()

    async with opened(device) as (gpu, latch):
        running = latch.hold()
        with ThreadPoolExecutor(1) as pool:
            attempts = [pool.submit(gpu.launch, nothing, **ONE_THREAD)]
            for main in (launch, wait, gpu.drain, gpu.aclose, gpu.wait_for_room):
                attempts += [pool.submit(RUNNERS[name], main) for name in ("asyncio", "trio")]
            for attempt in attempts:
                with pytest.raises(aiogpu.AiogpuError, match="another event loop or thread"):
                    attempt.result(DEADLINE / 4)
            with pytest.raises(aiogpu.AiogpuError, match="No event loop"):
                pool.submit(aiogpu.launch, nothing, **ONE_THREAD).result()
        assert (gpu.healthy, len(gpu.pending())) == (True, 1)


def switches(threads):
    statuses = [(task / "status").read_text() for task in threads]
    return [[line for line in each.splitlines() if "ctxt_switches" in line] for each in statuses]


@pytest.mark.anyio
async def test_nothing_wakes_while_idle(device):
    before = native_threads()
    async with opened(device) as (gpu, _):
        await gpu.launch(nothing, **ONE_THREAD)
        threads = [task for task in native_threads() if task not in before]
        assert "aiogpu-pump" in map(native_threads().get, threads)

        async def quiet_for_a_while():
            counts = switches(threads), gpu.stats().wakes
            await anyio.sleep(0.1)
            asleep = all("S (sleep" in (task / "status").read_text() for task in threads)
            return asleep and (switches(threads), gpu.stats().wakes) == counts

        await until(quiet_for_a_while)


@pytest.mark.slow
def test_ctrl_c_drops_the_queue_and_ends_the_program(device):
    result = run_scenario("interrupt", device, status=-signal.SIGINT)
    assert result.stdout == "finished dropped MainThread\n"
    assert result.stderr.endswith("KeyboardInterrupt\n")


@pytest.mark.slow
def test_the_interpreter_exits_with_work_in_flight(device):
    assert run_scenario("exit_with_work_in_flight", device).stdout == "done\n"


@pytest.mark.slow
def test_a_fork_keeps_modules_and_refuses_the_parents_runtime(device):
    assert run_scenario("fork", device).stdout == "done\n"


@pytest.mark.slow
def test_importing_and_declaring_start_nothing():
    assert run_scenario("declare", "auto").stdout == "done\n"
