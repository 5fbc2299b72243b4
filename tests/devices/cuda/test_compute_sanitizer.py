"""Under compute-sanitizer, aiogpu adds no report of its own to the user's."""

import os
import re
import shutil
import subprocess
import sys

import pytest

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]

PROGRAM = '''
import asyncio, contextlib, sys
import cupy, numpy as np, aiogpu
from support import triton_kernels

SOURCE = """
extern "C" __global__ void bump(float* x, int index) {
    x[index] += 1;
}
"""
module = aiogpu.Module(SOURCE + """
__device__ int total;
__global__ void wait(aiogpu::cancel_token token) {
    for (int i = 0; i < 2000 && !token.cancelled(); ++i) __nanosleep(1000000);
}""", options=["-lineinfo"])
bump, one = module["bump"], {"grid": 1, "block": 1}

async def main():
    async with aiogpu.Runtime("cuda") as gpu:
        x = await gpu.zeros(4)
        await asyncio.gather(*(gpu.launch(bump, (x, 0), **one) for _ in range(20)))
        await gpu.launch(bump, (np.zeros(4, "f4"), 0), **one)
        await gpu.launch_batch([bump.bind((x, 1), **one)] * 8)
        graph = await gpu.record([bump.bind((x, 2), **one)], outputs=[x])
        await graph.replay()
        await gpu.run(cupy.negative, x, x)
        await gpu.launch(triton_kernels.put, (x[3:], 1.0), grid=1)
        await gpu.launch(cupy.RawKernel(SOURCE, "bump"), (x, np.int32(3)), **one)
        compiled = aiogpu.Module(aiogpu.Module(SOURCE).ptx())
        await gpu.launch(compiled["bump"], (x, np.int32(3)), **one)
        doubled = await gpu.capture(lambda rows: rows * 2, np.ones((1, 4), "f4"), max_batch=2)
        assert (await doubled(np.ones((2, 4), "f4"))).sum() == 16
        await gpu.write_global(module, "total", np.int32(1))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(gpu.launch(module["wait"], **one), 0.05)
        print((await gpu.download(x)).tolist())
        try:
            await gpu.launch(bump, (x, int(sys.argv[1])), **one)
        except aiogpu.DeviceFault:
            print("faulted")

asyncio.run(main())
'''


def sanitized(tmp_path, index):
    """What the program printed, and the sanitizer's reports."""
    pytest.importorskip("triton")
    (script := tmp_path / "main.py").write_text(PROGRAM)
    log = tmp_path / "log"
    command = ["compute-sanitizer", "--log-file", log, sys.executable, script, str(index)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output(command, env=environment, text=True, timeout=100)
    print(log.read_text())
    return printed, re.findall(r"^=+ (?!COMPUTE-SANITIZER)(\S.*)", log.read_text(), re.M)


def test_a_sound_program_has_no_report(tmp_path):
    printed, reports = sanitized(tmp_path, 0)
    assert printed == "[-20.0, -8.0, -1.0, 3.0]\n"
    assert reports == ["ERROR SUMMARY: 0 errors"]


def test_a_bad_index_is_the_one_bug_reported(tmp_path):
    printed, reports = sanitized(tmp_path, 1 << 28)
    assert printed.endswith("faulted\n")
    bug, *consequences, _summary = reports
    assert bug == "Invalid __global__ read of size 4 bytes"
    # After a fault, every call to the driver fails. CuPy makes some at exit.
    assert all("LAUNCH_FAILED" in each or "LaunchFailure" in each for each in consequences)
