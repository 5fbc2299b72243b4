"""What a kernel prints has appeared when its await returns."""

import os
import subprocess
import sys

import pytest

from aiogpu import Module
from aiogpu._providers.registry import as_kernel

SOURCE = r"""
__device__ __noinline__ void say(int n) { printf("kernel %d\n", n); }
extern "C" __global__ void prints(int n) { say(n); }
extern "C" __global__ void silent(int* x) { *x = 1; }
"""
PROGRAM = """
import asyncio, os, sys, aiogpu
from aiogpu.testing import Latch
device, source = sys.argv[1:]
kernel = aiogpu.Module(source)["prints"]
ONE = dict(grid=1, block=1)

async def main():
    async with aiogpu.Runtime(device) as gpu:
        bound = kernel.bind((7,), **ONE)
        graph = await gpu.record([bound] * 8)
        ways = [
            lambda: gpu.launch(kernel, (7,), **ONE),
            lambda: gpu.launch_batch([bound] * 8),
            lambda: graph.replay(),
            lambda: asyncio.gather(*(gpu.launch(kernel, (7,), **ONE) for _ in range(50))),
        ]
        async with Latch(gpu, deadline=5) as latch:
            held = latch.hold(priority="low")
            await latch.entered()
            for way in ways:
                for _ in range(2):  # repeated work reaches the GPU in other ways
                    await way()
                    os.write(1, b"awaited")
            assert not held.done()
asyncio.run(main())
"""


@pytest.mark.slow
def test_output_comes_before_the_await_returns_even_into_a_pipe(device):
    environment = os.environ | {"PYTHONUNBUFFERED": ""}
    command = [sys.executable, "-c", PROGRAM, device, SOURCE]
    output = subprocess.check_output(command, env=environment, text=True)
    lines = [part.count("kernel 7\n") for part in output.split("awaited")]
    assert lines == [1, 1, 8, 8, 8, 8, 50, 50, 0]


@pytest.mark.gpu
def test_only_a_kernel_that_can_reach_printf_pays(cuda_rig, cupy):
    module = Module(SOURCE)
    prints = {name: cuda_rig.library.function(module[name]).prints for name in module}
    assert prints == {"prints": True, "silent": False}
    raw = {name: as_kernel(cupy.RawKernel(SOURCE, name)) for name in module}
    assert {name: cuda_rig.library.function(raw[name]).prints for name in raw} == prints
