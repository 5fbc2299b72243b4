"""Programs that need a process of their own. `run_scenario` runs one by its name."""

import asyncio
import contextlib
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np

import aiogpu
from support.arrays import uploaded
from support.forking import in_child
from support.holding import hold, new_latch, opened
from support.kernels import ONE_THREAD, cold_module, crash, fill_late, nothing, put


def run_scenario(name, device, *args, status=0):
    result = subprocess.run(
        [sys.executable, "-W", "error", "-m", __name__, name, *args],
        cwd=Path(__file__).parents[1],
        env={**os.environ, "AIOGPU_DEVICE": device},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert result.returncode == status, result.stderr
    assert "Exception ignored" not in result.stderr
    assert status or "Traceback" not in result.stderr, result.stderr
    return result


def error_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except aiogpu.AiogpuError as error:
        return error
    raise AssertionError(f"{function} raised nothing")


async def check_fault(device, how, *, has_run=False):
    faults = []
    async with opened(device, max_streams=2, on_fault=faults.append) as (gpu, latch):
        x = await uploaded(gpu, 0)
        if has_run:
            brief = await new_latch(gpu, deadline=0.001)
            await gpu.launch(crash, (brief.argument(), 0, 8), **ONE_THREAD)
        chained = latch.argument(writes=[x])
        futures = [gpu.launch(crash, (chained, {"assert": 1, "illegal": 2}[how], 8), **ONE_THREAD)]
        await latch.entered()
        futures += [gpu.launch(put, (x, i), **ONE_THREAD) for i in range(48)] + [gpu.download(x)]
        latch.release()
        for future in futures:
            await future.settled()
            error = future.exception()
            assert len(faults) == 1
            assert (type(error), future.state) == (aiogpu.DeviceFault, "failed"), error
            for part in (how, "Running then: crash", "Only a new process"):
                assert part in str(error), error
        assert not gpu.healthy
        assert isinstance(error_of(gpu.launch, nothing, **ONE_THREAD), aiogpu.DeviceFault)
        assert isinstance(error_of(gpu.download, x), aiogpu.DeviceFault)
        assert gpu.pending() == ()
    assert [type(each) for each in faults] == [aiogpu.DeviceFault]


def fault(how, which_launch):
    asyncio.run(check_fault("auto", how, has_run=which_launch == "second"))


def fault_in_a_backlog(how):
    async def main():
        async with opened("auto", max_streams=4) as (gpu, latch):
            released, submitted = latch.argument(), threading.Event()
            latch.release()
            if how == "assert":
                kernel, good, bad = crash, (released, 0, 0), (released, 1, 0)
            else:
                scratch = aiogpu.Arg(await uploaded(gpu, 0), access="none")
                kernel, good, bad = put, (scratch, 1), (aiogpu.Pointer(8), 1)
            start = gpu.run(submitted.wait, 30)
            calls = [good] * 1000 + [bad] + [good] * 1000
            futures = [gpu.launch(kernel, args, **ONE_THREAD, after=start) for args in calls]
            submitted.set()
            outcomes = await asyncio.gather(*futures, return_exceptions=True)
        assert outcomes.count(None) >= 500
        assert isinstance(outcomes[1000], aiogpu.DeviceFault), outcomes[1000]

    asyncio.run(main())


def interrupt():
    async def main():
        async with opened("auto", max_streams=1) as (gpu, latch):
            futures.extend([await hold(latch), gpu.launch(nothing, **ONE_THREAD)])
            # Leaving releases the latch first, so this keeps the stream busy meanwhile.
            futures.append((await new_latch(gpu, deadline=0.2)).hold())
            futures.append(gpu.launch(nothing, **ONE_THREAD))
            os.kill(os.getpid(), signal.SIGINT)
            await futures[0]

    futures = []
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        asyncio.run(main())
    finally:
        once_a_process = {"aiogpu-loader", "aiogpu-unloader"}
        threads = {each.name for each in threading.enumerate()} - once_a_process
        print(futures[0].state, futures[-1].state, *threads)


def exit_with_work_in_flight():
    """On a loop that was abandoned and on one still running, with a compile under way."""

    async def start():
        gpu = await aiogpu.current_runtime()
        latch = await new_latch(gpu, deadline=0.3 if gpu.device != "cpu" else 100)
        x = await uploaded(gpu, 0)
        gpu.launch(fill_late, (latch.argument(), x, 7, 1), **ONE_THREAD)
        await latch.entered()
        for i in range(100):
            gpu.launch(put, (x, i), **ONE_THREAD)
        unseen = f'extern "C" __global__ void k() {{}} // {time.time_ns()}'
        gpu.launch(cold_module(unseen)["k"], **ONE_THREAD)

    async def keep_launching():
        with contextlib.suppress(aiogpu.RuntimeClosed):
            while True:
                await aiogpu.launch(nothing, **ONE_THREAD)
                busy.set()

    busy = threading.Event()
    threading.Thread(target=asyncio.run, args=(keep_launching(),), daemon=True).start()
    assert busy.wait(30)
    asyncio.new_event_loop().run_until_complete(start())


async def answer():
    out = np.zeros(1, np.int32)
    await aiogpu.launch(put, (out, 42), **ONE_THREAD)
    return int(out[0])


def fork():
    def works():
        assert asyncio.run(answer()) == 42

    async def main():
        async def uses_the_parents():
            for error in (error_of(gpu.launch, nothing, **ONE_THREAD), error_of(gpu.stats)):
                assert isinstance(error, aiogpu.RuntimeClosed)
                assert "fork" in str(error)
            assert not gpu.healthy
            await gpu.aclose()
            if gpu.device == "cpu":
                assert await answer() == 42
            else:  # CUDA itself does not survive a fork
                (error,) = await asyncio.gather(answer(), return_exceptions=True)
                assert isinstance(error, aiogpu.AiogpuError), error
                assert "fork" in str(error), error

        async with opened("auto") as (gpu, latch):
            running = await hold(latch)
            assert in_child(lambda: asyncio.run(uses_the_parents())) == 0
            latch.release()
            await running

    assert in_child(works) == 0
    asyncio.run(main())


def out_of_host_memory(megabytes):
    async def main():
        async with opened("cpu", max_pending=10**7) as (gpu, latch):
            x = await gpu.zeros(2, "i4")
            latch.hold(writes=[x])
            await latch.entered()
            args, (_, most) = (x, 1), resource.getrlimit(resource.RLIMIT_AS)
            pages = int(Path("/proc/self/statm").read_text().split()[0])
            room = pages * resource.getpagesize() + int(megabytes) * 2**20
            resource.setrlimit(resource.RLIMIT_AS, (room, most))
            try:
                while True:
                    gpu.launch(put, args, **ONE_THREAD)
            except MemoryError:
                resource.setrlimit(resource.RLIMIT_AS, (most, most))
            latch.release()
            await gpu.launch(put, (x[1:], 2), **ONE_THREAD)
            assert (await gpu.download(x)).tolist() == [1, 2]
            await gpu.drain()

    asyncio.run(main())


def declare():
    import pickle

    pickle.loads(pickle.dumps(put)).bind((np.zeros(1, np.int32), 1), **ONE_THREAD)
    aiogpu.Runtime("cuda")
    assert not {"cupy", "torch", "trio"} & sys.modules.keys()
    assert threading.active_count() == 1
    with open("/proc/self/maps") as maps:
        assert [line for line in maps if "libcuda" in line or "libnvrtc" in line] == []


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    print("done")
