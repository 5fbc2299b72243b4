"""`AIOGPU_DEBUG=1`: one operation at a time, and a fault that says where it came from."""

import os
import subprocess
import sys

import anyio
import numpy as np
import pytest
from support.kernels import MODULE, ONE_THREAD, put

import aiogpu
from aiogpu.testing import Latch

PROGRAM = '''
import asyncio, sys, numpy as np, aiogpu

module = aiogpu.Module("""
__global__ void innocent(float* x) { for (int i = 0; i < 5; ++i) __nanosleep(1000000); }
__global__ void pick(const float* x, int n, int index) { if (index >= n) __trap(); }
""")

def look_up(gpu, x, index):
    return gpu.launch(module["pick"], (x, x.size, index), grid=1, block=32)

async def main():
    async with aiogpu.Runtime(sys.argv[1]) as gpu:
        await gpu.load(module)
        arrays = [await gpu.zeros((4, 8)) for _ in range(7)]
        work = [gpu.launch(module["innocent"], (x,), size=1) for x in arrays]
        work += [look_up(gpu, arrays[0], index) for index in (30, 31, 77, 29)]
        work += [gpu.launch(module["innocent"], (x,), size=1) for x in arrays]
        print((await asyncio.gather(*work, return_exceptions=True))[9])

asyncio.run(main())
'''


@pytest.mark.slow
def test_a_fault_names_one_kernel_its_arguments_and_its_line(device, tmp_path):
    (script := tmp_path / "main.py").write_text(PROGRAM)
    environment = os.environ | {"AIOGPU_DEBUG": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    message = subprocess.check_output([sys.executable, script, device], env=environment, text=True)
    assert "Running then: pick. " in message
    assert message.count("was running") == 1
    assert "launch(kernel=pick, args=(float32[4, 8], 32, 77), grid=1, block=32" in message
    assert message.endswith(
        f'"{script}", line 10, in look_up\n'
        '    return gpu.launch(module["pick"], (x, x.size, index), grid=1, block=32)\n'
    )


@pytest.mark.anyio
async def test_operations_run_one_at_a_time_also_beside_a_lease(device, monkeypatch):
    monkeypatch.setenv("AIOGPU_DEBUG", "1")
    outs = np.zeros((3, 1), "i4")
    async with aiogpu.Runtime(device) as gpu, gpu.stream() as stream:
        await gpu.load(MODULE)
        async with Latch(gpu) as latch:
            latch.hold()
            await latch.entered()
            others = [
                gpu.launch(put, (outs[0], 1), **ONE_THREAD),
                gpu.launch(put, (outs[1], 2), **ONE_THREAD, priority="high"),
                stream.launch(put, (outs[2], 3), **ONE_THREAD),
            ]
            await anyio.sleep(0.05)  # for any of them to start, if it could
            assert [each.state for each in others] == ["queued"] * 3
        for each in others:
            await each
    assert outs.ravel().tolist() == [1, 2, 3]
