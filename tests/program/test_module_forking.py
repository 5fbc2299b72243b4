"""A child can use the CPU device whatever the parent's threads were doing when it forked."""

import contextlib
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.forking import in_child
from support.polling import DEADLINE

from aiogpu._devices.cpu import device
from aiogpu._devices.cpu.loader import CpuLoader
from aiogpu._devices.cpu.toolchain import Compiler
from aiogpu._program import source
from aiogpu._program.compiling import toolkit
from aiogpu._program.module import Module


def new_kernel():
    return Module("__global__ void get(int* out) { *out = 7; }")["get"]


@contextlib.contextmanager
def paused_in(owner, name, work):
    """Runs `work` on a thread, which waits in its first call of `owner.name` during the block."""
    original, paused, proceed = getattr(owner, name), threading.Event(), threading.Event()

    def pause(*args):
        patch.undo()
        paused.set()
        proceed.wait()
        return original(*args)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(owner, name, pause)
        worked = pool.submit(work)
        try:
            assert paused.wait(DEADLINE)
            yield
        finally:
            proceed.set()
        worked.result()


def test_a_fork_during_a_load(cpu_rig):
    kernel = new_kernel()
    with paused_in(CpuLoader, "load", lambda: cpu_rig.answer(kernel)):
        assert in_child(lambda: cpu_rig.answer(kernel)) == 7


def test_a_fork_during_a_scan(cpu_rig):
    with paused_in(source, "scan", lambda: cpu_rig.answer(new_kernel())):
        assert in_child(lambda: cpu_rig.answer(new_kernel())) == 7


@pytest.mark.slow
def test_a_fork_during_an_unload(cpu_rig):
    for _ in range(10):
        kernels = [new_kernel() for _ in range(5)]
        assert list(map(cpu_rig.answer, kernels)) == [7] * 5
        del kernels
        gc.collect()
        time.sleep(0.0001)  # the unloader gets going
        assert in_child(lambda: cpu_rig.answer(new_kernel())) == 7


def test_a_fork_during_an_allocation():
    def allocate():
        return memory.allocate((4,), np.dtype("u1"))

    def drop_the_parents():
        arrays.clear()
        return memory.stats(reset=False).in_use

    memory = device.CpuMemory()
    arrays = [allocate()]
    with paused_in(device.CpuMemory, "_count", allocate):
        assert in_child(drop_the_parents) == 0


@pytest.mark.parametrize("compiler", ["cpu", "nvrtc"])
def test_a_child_that_exits_leaves_the_parents_compile_alone(
    compiler, cpu_rig, tmp_path, empty_cache, request
):
    (tmp_path / "seven.h").write_text("#define SEVEN 7")
    text = '#include "seven.h"\n__global__ void get(int* out) { *out = SEVEN; }'
    module = Module(text, include_dirs=[tmp_path])
    if compiler == "cpu":
        pause = paused_in(Compiler, "run", lambda: cpu_rig.answer(module["get"]))
    else:
        request.getfixturevalue("cupy")
        toolkit.fingerprint()  # cached now, so the next call of include_dirs is in mid-compile
        pause = paused_in(toolkit, "include_dirs", lambda: module.ptx("sm_80"))
    with pause:
        assert in_child(weakref.finalize._exitfunc) == 0  # which a normal exit calls
