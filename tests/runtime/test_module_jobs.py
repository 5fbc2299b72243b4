"""A module's compiles run one at a time, and a launch gets the code that it was submitted with."""

import gc
import itertools
import subprocess
import sys

import anyio
import numpy as np
import pytest
from support.holding import slow_compiler
from support.kernels import ONE_THREAD
from support.polling import DEADLINE, until

import aiogpu

pytestmark = pytest.mark.anyio

MANY = 8  # more than there are loader threads


def storing(value):
    return "".join(f"__global__ void k{i}(int* out) {{ *out = {value}; }}\n" for i in range(MANY))


def launch_each(gpu, module):
    outs = np.zeros((MANY, 1), "i4")
    return outs, [gpu.launch(module[f"k{i}"], (outs[i],), **ONE_THREAD) for i in range(MANY)]


async def test_a_slow_module_holds_up_no_other(gpu):
    loaded = aiogpu.Module("__device__ int seven = 7;")
    await gpu.load(loaded)
    with slow_compiler(gpu) as (compiles, go):
        slow = aiogpu.Module(storing(1))
        outs, futures = launch_each(gpu, slow)
        async with anyio.create_task_group() as tasks:
            for index in range(MANY):
                tasks.start_soon(gpu.load, slow)
                tasks.start_soon(gpu.inspect, slow[f"k{index}"])
            await until(lambda: compiles)
            with anyio.fail_after(DEADLINE / 2):
                assert await gpu.read_global(loaded, "seven", "i4") == 7
            assert not any(future.done() for future in futures)
            go.set()
        for future in futures:
            await future
    assert (len(compiles), outs.sum()) == (1, MANY)


async def test_a_broken_module_is_compiled_once_for_all_who_wait(gpu):
    with slow_compiler(gpu) as (compiles, go):
        _, futures = launch_each(gpu, aiogpu.Module(storing("nowhere")))
        go.set()
        for future in futures:
            with pytest.raises(aiogpu.CompileError, match="nowhere"):
                await future
    assert len(compiles) == 1


@pytest.mark.slow
async def test_what_is_cancelled_during_a_compile_leaves_nothing_behind(gpu):
    module, out = aiogpu.Module(storing(1)), await gpu.zeros(1, "i4")
    bound = [module[name].bind((out,), **ONE_THREAD) for name in module]
    batches = itertools.permutations(bound, 5)  # each asks for a load of its own

    async def objects_after(rounds):
        for batch in itertools.islice(batches, rounds):
            for future in gpu.launch_batch(bound[:1]), gpu.launch_batch(batch):
                future.cancel()
                await future.settled()
            with anyio.move_on_after(0):
                await gpu.load(module)
        gc.collect()
        return len(gc.get_objects())

    with slow_compiler(gpu) as (compiles, go):
        before = await objects_after(10)
        assert await objects_after(1000) - before < 500
        go.set()
        await gpu.launch_batch(bound)
    assert (len(compiles), await gpu.download(out)) == (1, 1)


@pytest.mark.parametrize("reloader", ["the same runtime", "another runtime"])
async def test_a_cold_batch_runs_the_code_from_before_a_reload(gpu, device, reloader):
    busy, module = aiogpu.Module(storing(0)), aiogpu.Module(storing(1))
    outs = np.zeros((3, 1), "i4")
    kernels = busy["k0"], module["k0"], module["k1"]
    loader = gpu._engine.device.library.loader
    async with aiogpu.Runtime(device) as other:
        with slow_compiler(gpu) as (compiles, go):
            batch = gpu.launch_batch(
                [k.bind((out,), **ONE_THREAD) for k, out in zip(kernels, outs, strict=True)]
            )
            await until(lambda: compiles)
            # Only the first module's compile is held, so the reload overtakes the batch.
            loader.load = type(loader).load.__get__(loader)
            await (gpu if reloader == "the same runtime" else other).reload(module, storing(2))
            go.set()
            await batch
    assert outs.ravel().tolist() == [0, 1, 1]
    await gpu.launch(module["k1"], (outs[0],), **ONE_THREAD)
    assert outs[0] == 2


@pytest.mark.slow
def test_modules_load_after_the_main_thread_has_returned(device):
    code = f"""
import asyncio, threading, numpy as np, aiogpu
async def serve():
    async with aiogpu.Runtime({device!r}) as gpu:
        await gpu.load(aiogpu.Module("__global__ void k() {{}}"))
        opened.set()
        threading.main_thread().join()
        out = np.zeros(1, "i4")
        module = aiogpu.Module("__global__ void k(int* x) {{ *x = 5; }}")
        await gpu.launch(module["k"], (out,), size=1)
        print(out[0])
opened = threading.Event()
threading.Thread(target=asyncio.run, args=(serve(),)).start()
opened.wait({DEADLINE})"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("5\n", "")


async def test_each_of_many_cold_launches_gets_the_compile_error(gpu):
    broken, x = aiogpu.Module("__global__ void k(int* x) { typo; }")["k"], await gpu.zeros(1, "i4")
    futures = [gpu.launch(broken, (x,), **ONE_THREAD) for _ in range(1200)]
    for future in futures:
        with pytest.raises(aiogpu.CompileError, match="typo"):
            await future
