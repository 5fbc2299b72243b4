"""What a kernel prints has appeared when its await returns."""

import os
import subprocess
import sys

import pytest

from aiogpu import Module

SOURCE = r"""
__device__ __noinline__ void say(int n) { printf("kernel %d\n", n); }
extern "C" __global__ void prints(int n) { say(n); }
extern "C" __global__ void silent(int* x) { *x = 1; }
"""
PROGRAM = """
import asyncio, os, sys, aiogpu
from aiogpu.testing import Latch
device, source, kind = sys.argv[1:]
if kind == "cupy":
    import cupy
    kernel = cupy.RawKernel(source, "prints")
else:
    kernel = aiogpu.Module(source)["prints"]
ONE = dict(grid=1, block=1)

async def main():
    async with aiogpu.Runtime(device) as gpu:
        await gpu.inspect(kernel)
        bound = aiogpu.Module(source)["prints"].bind((7,), **ONE)
        graph = await gpu.record([bound] * 8)
        ways = [
            lambda: gpu.launch(kernel, (7,), **ONE),
            lambda: gpu.launch_batch([bound] * 8),
            lambda: graph.replay(),
            lambda: asyncio.gather(*(gpu.launch(kernel, (7,), **ONE) for _ in range(200))),
        ]
        async with Latch(gpu) as latch:
            held = latch.hold(priority="low")
            await latch.entered()
            for way in ways:
                for _ in range(3):  # repeated work reaches the GPU in other ways
                    await way()
                    os.write(1, b"awaited")
            assert not held.done()
asyncio.run(main())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "kind"),
    [
        ("cpu", "module"),
        pytest.param("cuda", "module", marks=pytest.mark.gpu),
        pytest.param("cuda", "cupy", marks=pytest.mark.gpu),
    ],
)
def test_output_comes_before_the_await_returns_even_into_a_pipe(device, kind):
    environment = os.environ | {"PYTHONUNBUFFERED": ""}
    command = [sys.executable, "-c", PROGRAM, device, SOURCE, kind]
    output = subprocess.check_output(command, env=environment, text=True)
    lines = [part.count("kernel 7\n") for part in output.split("awaited")]
    assert lines == [*[1] * 3, *[8] * 6, *[200] * 3, 0]


@pytest.mark.gpu
def test_only_a_kernel_that_can_reach_printf_pays(cuda_rig):
    module = Module(SOURCE)
    prints = {name: cuda_rig.library.function(module[name]).prints for name in module}
    assert prints == {"prints": True, "silent": False}
