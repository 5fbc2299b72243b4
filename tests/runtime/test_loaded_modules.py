"""Introspection, globals, unloading and hot reload, through a runtime."""

import logging
import os
import threading

import anyio
import numpy as np
import pytest
from support.arrays import listed
from support.holding import keep_queued
from support.kernels import MODULE, ONE_THREAD, lasting, saxpy
from support.polling import until

import aiogpu
from aiogpu import ArgumentError, CompileError, Module

pytestmark = pytest.mark.anyio

GLOBALS = """
__constant__ int gain = 2;
__device__ int calls;
namespace lookup { __device__ float table[3] = {1, 2, 3}; }
__global__ void amplify(int* x) { *x = *x * gain + (int)lookup::table[2]; ++calls; }
"""


def version(number):
    return f"__global__ void stamp(int* x) {{ *x = {number}; }}"


async def stamped(gpu, module):
    x = np.zeros(1, "i4")
    await gpu.launch(module["stamp"], (x,), **ONE_THREAD)
    return x[0]


async def test_a_kernel_and_the_device_describe_themselves(gpu):
    info, limits = await gpu.inspect(saxpy), gpu.properties
    assert str(info.signature) == "saxpy(float a, const float* x, float* y, int n)"
    assert (info.static_shared, info.local_bytes) == (0, 0)
    assert info.max_threads == limits.max_threads_per_block == 1024
    assert 0 < info.occupancy <= 1
    assert (info.registers > 0) == (gpu.device != "cpu")
    assert limits.name
    assert min(limits.multiprocessors, limits.total_memory) > 0
    with pytest.raises(ArgumentError, match="size has -1"):
        info.geometry(-1)
    with pytest.raises(ArgumentError, match="Expected a kernel"):
        await gpu.inspect(MODULE)


async def test_globals_are_read_and_written_and_belong_to_one_module(gpu):
    module, twin, x = lasting(Module(GLOBALS)), lasting(Module(GLOBALS)), np.ones(1, "i4")
    assert (await gpu.read_global(module, "lookup::table", "f4")).tolist() == [1, 2, 3]
    await gpu.write_global(module, "gain", np.int32(5))
    await gpu.write_global(module, "lookup::table", np.array([30, 20, 10], ">f4")[::-1])
    await gpu.write_global(module, "calls", (7).to_bytes(4, "little"))
    gpu.launch(module["amplify"], (x,), **ONE_THREAD)
    assert (await gpu.read_global(module, "calls", "i4")).tolist() == [8]
    assert x[0] == 35
    assert (await gpu.read_global(twin, "gain", "i4")).tolist() == [2]


async def test_a_global_is_written_only_after_earlier_launches(gpu, latch):
    module, x = lasting(Module(GLOBALS)), await gpu.upload(np.ones(2, "i4"))
    await gpu.load(module)
    await gpu.read_global(module, "gain", "i4")  # in case the driver loads its data lazily
    await keep_queued(latch, x)
    gpu.launch(module["amplify"], (x,), **ONE_THREAD)

    async def write_is_queued():
        return ("write_global", "queued") in [(each.kernel, each.state) for each in gpu.pending()]

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(gpu.write_global, module, "gain", np.int32(100))
        await until(write_is_queued)
        latch.release()
    assert await listed(gpu, x) == [5, 1]


async def test_a_bad_use_of_a_global_is_refused(gpu):
    module = lasting(Module(GLOBALS))
    for call, reason in [
        (lambda: gpu.read_global(module, "gian", "i4"), "no global 'gian'.*gain"),
        (lambda: gpu.read_global(module, None, "i4"), "no global None"),
        (lambda: gpu.read_global(module, "gain", "f8"), "4 bytes"),
        (lambda: gpu.write_global(module, "gain", 3), "NumPy scalar"),
        (lambda: gpu.write_global(module, "gain", np.int64(3)), "has 4 bytes"),
        (lambda: gpu.write_global(module, "gain", np.float32(3)), "gain is a float32 .* int32"),
        (lambda: gpu.read_global(module, "lookup::table", "i4"), "is an int32 .* float32"),
        (lambda: gpu.write_global(GLOBALS, "gain", np.int32(3)), "Expected a module"),
    ]:
        with pytest.raises(ArgumentError, match=reason):
            await call()
    assert (await gpu.read_global(module, "gain", "i4")).tolist() == [2]


async def test_unloading_lets_queued_work_end_and_the_next_launch_starts_afresh(gpu, latch):
    module, x = lasting(Module(GLOBALS)), await gpu.upload(np.ones(2, "i4"))
    await gpu.write_global(module, "gain", np.int32(10))
    await gpu.load(module)
    await keep_queued(latch, x)
    queued = gpu.launch(module["amplify"], (x,), **ONE_THREAD)
    await gpu.unload(module)
    assert queued.state == "queued"
    latch.release()
    assert await listed(gpu, x) == [13, 1]
    gpu.launch(module["amplify"], (x,), **ONE_THREAD)
    assert await listed(gpu, x) == [29, 1]


async def test_unloading_everything_resets_every_module(device):
    module = lasting(Module(GLOBALS))
    async with aiogpu.Runtime(device) as gpu:
        await gpu.write_global(module, "gain", np.int32(10))
        await gpu.unload()
        assert (await gpu.read_global(module, "gain", "i4")).tolist() == [2]


async def test_work_in_flight_ends_on_the_old_code_and_new_work_gets_the_new(gpu):
    module, old, new = lasting(Module(version(1))), np.zeros(1, "i4"), np.zeros(1, "i4")
    kernel, reloaded = module["stamp"], threading.Event()
    await gpu.load(module)
    # A latch would hold up the reload too, since a load waits for running kernels.
    gate = gpu.run(reloaded.wait, 30)
    queued = gpu.launch(kernel, (old,), **ONE_THREAD, after=gate)
    await gpu.reload(module, version(2))
    await gpu.launch(kernel, (new,), **ONE_THREAD)
    assert queued.state == "queued"
    reloaded.set()
    await queued
    assert (old[0], new[0]) == (1, 2)


@pytest.mark.slow
async def test_globals_outlive_a_reload_unless_their_initial_value_is_edited(gpu):
    module, x, reloaded = lasting(Module(GLOBALS)), np.ones(1, "i4"), threading.Event()
    await gpu.write_global(module, "gain", np.int32(5))
    await gpu.load(module)
    gpu.launch(module["amplify"], (x,), **ONE_THREAD, after=gpu.run(reloaded.wait, 30))
    await gpu.reload(module, GLOBALS.replace("2, 3}", "2, 100}"))
    later = gpu.launch(module["amplify"], (x,), **ONE_THREAD)
    reloaded.set()
    await later
    assert x[0] == (1 * 5 + 3) * 5 + 100
    await gpu.reload(module)
    assert (await gpu.read_global(module, "calls", "i4")).tolist() == [2]
    with pytest.raises(CompileError, match=r"'gain' has been written.*changes its type"):
        await gpu.reload(module, GLOBALS.replace("int gain", "float gain"))
    assert (await gpu.read_global(module, "gain", "i4")).tolist() == [5]


async def test_a_reload_checks_arguments_against_the_new_signature(gpu):
    module = lasting(Module(version(1)))
    assert await stamped(gpu, module) == 1
    await gpu.reload(module, "__global__ void stamp(float* x) {}")
    with pytest.raises(ArgumentError, match="takes float32"):
        await stamped(gpu, module)


async def test_a_broken_edit_leaves_the_old_code_serving(gpu):
    module = lasting(Module(version(1)))
    assert await stamped(gpu, module) == 1
    for source, reason in [(version("oops"), "oops"), ("__global__ void other() {}", "in use")]:
        with pytest.raises(CompileError, match=reason):
            await gpu.reload(module, source)
        assert await stamped(gpu, module) == 1
    with pytest.raises(ArgumentError):
        await gpu.reload(module, 5)


def save(path, text):
    """As an editor does, so that nothing reads half of it."""
    path.with_name("draft").write_text(text)
    os.replace(path.with_name("draft"), path)


@pytest.mark.slow
async def test_watching_follows_the_file_and_its_header_past_a_broken_edit(gpu, tmp_path, caplog):
    pytest.importorskip("watchfiles")
    source, header = tmp_path / "stamp.cu", tmp_path / "number.cuh"
    source.write_text(version(1))
    module = lasting(Module.from_file(source))
    assert await stamped(gpu, module) == 1

    async def serves(number):
        return await stamped(gpu, module) == number

    async def error_is_logged():
        return any(each.levelno == logging.ERROR for each in caplog.records)

    save(source, version("oops"))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(gpu.watch, module)
        await until(error_is_logged)
        assert "oops" in caplog.text
        assert await serves(1)
        save(header, "#define NUMBER 2")
        save(source, '#include "number.cuh"\n' + version("NUMBER"))
        await until(lambda: serves(2))
        save(header, "#define NUMBER 3")
        await until(lambda: serves(3))
        tasks.cancel_scope.cancel()


@pytest.mark.parametrize("first", [None, "#error oops"], ids=["missing", "broken"])
@pytest.mark.slow
async def test_watching_sees_the_repair_of_a_header_that_is_new(gpu, tmp_path, caplog, first):
    pytest.importorskip("watchfiles")
    source, header = tmp_path / "stamp.cu", tmp_path / "parts" / "number.cuh"
    source.write_text(version(1))
    module = lasting(Module.from_file(source))
    header.parent.mkdir()
    if first is not None:
        header.write_text(first)
    source.write_text('#include "parts/number.cuh"\n' + version("NUMBER"))

    async def error_is_logged():
        return "Not reloaded" in caplog.text

    async def is_repaired():
        return await stamped(gpu, module) == 2

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(gpu.watch, module)
        await until(error_is_logged)
        save(header, "#define NUMBER 2")
        await until(is_repaired)
        tasks.cancel_scope.cancel()
    assert caplog.text.count("Not reloaded") == 1


async def test_a_module_with_no_file_cannot_be_watched(gpu):
    with pytest.raises(ArgumentError, match="has no file"):
        await gpu.watch(lasting(Module(version(1))))
