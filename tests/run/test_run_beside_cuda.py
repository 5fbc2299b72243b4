"""Other users of CUDA in the same process: their graph captures, their errors and their faults."""

import contextlib
import subprocess
import sys
import threading
import time

import anyio
import numpy as np
import pytest
from support.busy import put_late
from support.polling import until
from support.tasks import results_of

from aiogpu import Module

pytestmark = [pytest.mark.anyio, pytest.mark.gpu]
on_cuda = pytest.mark.parametrize(("device", "anyio_backend"), [("cuda", "asyncio")], ids=["cuda"])
MODULE = Module("""
extern "C" __global__ void put(int* out, int value) { *out = value; }
extern "C" __global__ void copy_one(const int* in, int* out) { *out = *in; }
""")
PUT = MODULE["put"]


async def ordinary_work(gpu, x, value):
    out = np.zeros(1, "i4")
    gpu.launch(PUT, (x, value), grid=1, block=1)
    await gpu.launch(PUT, (out, value), grid=1, block=1)
    doubled = await gpu.run(lambda x: x * 2, x)
    copy = await gpu.upload(out)
    results = await results_of([gpu.download(doubled), gpu.download(copy)])
    assert [each[0] for each in results] == [2 * value, value]


@contextlib.contextmanager
def cupy_capture(cp, x, *, non_blocking, mode):
    replays = []
    with cp.cuda.Stream(non_blocking=non_blocking) as stream:
        stream.begin_capture(getattr(cp.cuda.runtime, f"streamCaptureMode{mode}"))
        put_late(x, 7, 0)
        yield replays
        replays.append(stream.end_capture().launch)


@contextlib.contextmanager
def torch_capture(torch, x):
    graph, tensor = torch.cuda.CUDAGraph(), torch.from_dlpack(x).zero_()
    with torch.cuda.graph(graph):
        tensor.fill_(7)
        yield [graph.replay]


@on_cuda
@pytest.mark.parametrize("how", ["launch", "run", "download"])
async def test_work_under_a_blocking_stream_follows_the_default_stream(gpu, cp, how):
    """On an idle GPU, since other launches would order the two streams by themselves."""
    await gpu.load(MODULE)
    x, out, blocking = await gpu.zeros(1, "i4"), np.zeros(1, "i4"), cp.cuda.Stream()
    for value in (1, 2, 3):
        put_late(x, value, 30)
        with blocking:
            if how == "launch":
                future = gpu.launch(MODULE["copy_one"], (x, out), grid=1, block=1)
            else:
                future = gpu.run(lambda: x.get(out=out)) if how == "run" else gpu.download(x, out)
        await future
        assert out[0] == value


@on_cuda
@pytest.mark.parametrize("kind", ["torch", "blocking", "global", "blocking and global"])
async def test_another_threads_capture_and_our_work_both_succeed(gpu, busy, cp, request, kind):
    x, target = await gpu.zeros(1, "i4"), await gpu.zeros(1, "i4")
    put_late(target, 0, 0)
    await ordinary_work(gpu, x, 1)
    if kind == "torch":
        capturing = torch_capture(request.getfixturevalue("torch"), target)
    else:
        mode = "Global" if "global" in kind else "Relaxed"
        capturing = cupy_capture(cp, target, non_blocking="blocking" not in kind, mode=mode)
    began, finish = threading.Event(), threading.Event()

    def capture_and_replay():
        with capturing as replays:
            began.set()
            assert finish.wait(30)
        replays[0]()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(anyio.to_thread.run_sync, capture_and_replay)
        try:
            assert await anyio.to_thread.run_sync(began.wait, 30)
            for value in range(4):
                await ordinary_work(gpu, x, value)
        finally:
            finish.set()
    assert (target.get().tolist(), gpu.healthy) == ([7], True)


@on_cuda
@pytest.mark.parametrize("method", ["run", "run_inline"])
@pytest.mark.parametrize("spoiled", [False, True], ids=["open", "spoiled"])
async def test_a_function_that_raises_in_its_own_capture_fails_alone(
    gpu, busy, cp, method, spoiled
):
    def fail():
        stream = cp.cuda.get_current_stream()
        stream.begin_capture()
        if spoiled:
            with pytest.raises(cp.cuda.runtime.CUDARuntimeError):
                cp.cuda.runtime.streamSynchronize(stream.ptr)
        raise KeyError("mine")

    x, run = await gpu.zeros(1, "i4"), getattr(gpu, method)
    await ordinary_work(gpu, x, 1)
    before = [run(cp.full, 1, value) for value in range(4)]
    failing = run(fail)
    after = [run(cp.full, 1, value) for value in range(4, 8)]
    with pytest.raises(KeyError, match="mine"):
        await failing
    assert [int(each[0]) for each in await results_of(before + after)] == [*range(8)]
    await ordinary_work(gpu, x, 2)
    assert gpu.healthy


@on_cuda
@pytest.mark.parametrize("method", ["run", "run_inline"])
async def test_a_functions_own_capture_swallows_no_other_call(gpu, busy, cp, method):
    began = threading.Event()

    def capture_and_replay(x, value):
        stream = cp.cuda.get_current_stream()
        stream.begin_capture()
        put_late(x, value, 0)
        began.set()
        time.sleep(0.2)  # long enough for another call to start, if it may
        stream.end_capture().launch(stream)

    x, other = await gpu.zeros(1, "i4"), await gpu.zeros(1, "i4")
    put_late(x, 0, 0)
    await ordinary_work(gpu, other, 1)
    future = gpu.run(capture_and_replay, x, 7)
    await until(began.is_set)
    assert (await getattr(gpu, method)(lambda x: x * 2, other)).tolist() == [2]
    for value in range(4):
        await ordinary_work(gpu, other, value)
    await future
    assert x.get().tolist() == [7]


@on_cuda
async def test_a_librarys_error_that_is_not_sticky_is_no_fault(gpu, busy, cp):
    empty = cp.RawKernel('extern "C" __global__ void empty() {}', "empty")
    with pytest.raises(cp.cuda.driver.CUDADriverError, match="INVALID_VALUE"):
        await gpu.run(empty, (1,), (4096,), ())
    with pytest.raises(cp.cuda.runtime.CUDARuntimeError, match="MemoryAllocation"):
        await gpu.run(cp.cuda.runtime.malloc, 1 << 50)
    await ordinary_work(gpu, await gpu.zeros(1, "i4"), 1)
    assert gpu.healthy


FAULT = """
import asyncio, contextlib, os, sys, time
import cupy, aiogpu

def fault():
    cupy.RawKernel('extern "C" __global__ void k() { *(volatile int*)8 = 1; }', "k")((1,), (1,), ())
    cupy.cuda.get_current_stream().synchronize()

async def main(met_by):
    faults = []
    async with aiogpu.Runtime("cuda", on_fault=faults.append) as gpu:
        with contextlib.suppress(RuntimeError, aiogpu.DeviceFault):
            await (gpu.run(fault) if met_by == "run" else asyncio.to_thread(fault))
        if met_by == "load":
            try:
                await gpu.load(aiogpu.Module('extern "C" __global__ void k() {}'))
            except aiogpu.DeviceFault:
                assert not gpu.healthy
            else:
                raise AssertionError("it loaded")
        deadline = time.monotonic() + 5
        while (gpu.healthy or not faults) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        print(gpu.healthy, *[type(each).__name__ for each in faults], flush=True)
        os._exit(0)

asyncio.run(main(sys.argv[1]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("met_by", ["load", "run", "another library"])
def test_a_fault_that_no_launch_met_is_reported(met_by):
    done = subprocess.run(
        [sys.executable, "-c", FAULT, met_by], capture_output=True, text=True, timeout=60
    )
    assert done.stdout.split() == ["False", "DeviceFault"], done.stderr
