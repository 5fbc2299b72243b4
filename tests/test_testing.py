"""aiogpu.testing, with its fixtures used from a project of their own."""

import os
import subprocess
import sys
from pathlib import Path

import anyio
import numpy as np
import pytest

import aiogpu
from aiogpu.testing import Latch, inject_fault, overloaded

pytest_plugins = ["pytester"]

HOME = Path.home()

USERS_TESTS = """
import anyio, numpy as np, pytest
import aiogpu
from aiogpu.testing import inject_fault, overloaded

pytestmark = [{mark}]
module = aiogpu.Module('''
__global__ void broadcast(int* out, int value) {{
    __shared__ int shared;
    if (threadIdx.x == 0) shared = value;
    out[threadIdx.x] = shared;
}}''')
left_holding = []

async def broadcast(value):
    out = np.zeros(64, "i4")
    await aiogpu.launch(module["broadcast"], (out, value), grid=1, block=64)
    return (out == value).all()

async def test_fault(cpu_runtime):
    await inject_fault(cpu_runtime)
    with pytest.raises(aiogpu.DeviceFault):
        await broadcast(1)

async def test_in_order(cpu_runtime):
    assert cpu_runtime.device == "cpu"
    assert await broadcast(np.random.randint(1, 2**30))

async def test_reversed(reversed_runtime):
    assert not await broadcast(np.random.randint(1, 2**30))

@pytest.mark.aiogpu(max_streams=1)
async def test_timeout(latch):
    left_holding.append(latch.hold())
    await latch.entered()
    with pytest.raises(TimeoutError), anyio.fail_after(0.05):
        await broadcast(1)

async def test_the_latch_was_released():
    assert left_holding[-1].state == "finished"

@pytest.mark.aiogpu(max_pending=4)
async def test_overload(cpu_runtime):
    async with overloaded(cpu_runtime):
        with pytest.raises(aiogpu.Overloaded, match="4 operations"):
            await broadcast(1)
    assert await broadcast(1)
"""


@pytest.fixture
def run_project(pytester, monkeypatch):
    paths = [str(Path(aiogpu.__file__).parent.parent), *filter(None, [os.getenv("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))
    monkeypatch.setenv("HOME", str(HOME))  # pytester moves it, and the compile cache with it
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(tests, *options, conftest=""):
        pytester.makeconftest(f"{conftest}\npytest_plugins = ['aiogpu.testing.fixtures']")
        pytester.makepyfile(tests)
        return pytester.runpytest_subprocess("-Werror", "--strict-markers", *options, timeout=100)

    return run


ANYIO = ["-p", "anyio.pytest_plugin"]
ASYNCIO = ["-p", "pytest_asyncio.plugin", "-o", "asyncio_default_fixture_loop_scope=session"]
WITHOUT_PYTEST_ASYNCIO = "import sys; sys.modules['pytest_asyncio'] = None"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mark", "options", "conftest", "loops"),
    [
        ("pytest.mark.anyio", ANYIO, WITHOUT_PYTEST_ASYNCIO, 2),
        ("pytest.mark.anyio", ANYIO + ASYNCIO, "", 2),
        ("pytest.mark.asyncio", ANYIO + ASYNCIO, "", 1),
        ("pytest.mark.asyncio(loop_scope='module')", ASYNCIO, "", 1),
        ("", [*ASYNCIO, "--asyncio-mode=auto"], "", 1),
    ],
    ids=["anyio alone", "anyio", "pytest-asyncio", "a shared loop", "auto mode"],
)
def test_the_fixtures(run_project, mark, options, conftest, loops):
    result = run_project(USERS_TESTS.format(mark=mark), *options, conftest=conftest)
    result.assert_outcomes(passed=6 * loops)


@pytest.mark.slow
def test_misused_fixtures_say_what_to_do(run_project):
    tests = """
    import pytest

    def test_not_async(cpu_runtime): ...

    @pytest.mark.asyncio
    @pytest.mark.aiogpu(device="cuda")
    async def test_device(cpu_runtime): ...
    """
    result = run_project(tests, *ASYNCIO)
    result.assert_outcomes(errors=2)
    result.stdout.fnmatch_lines(["*needs an async test. Mark it*", "*fixture chooses the device*"])


@pytest.mark.slow
def test_the_helpers_need_no_pytest():
    program = "import sys, aiogpu.testing; print('pytest' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


@pytest.mark.anyio
async def test_a_fault_reaches_running_and_queued_work(caplog):
    async with aiogpu.Runtime("cpu", max_streams=1) as gpu, Latch(gpu) as latch:
        futures = [latch.hold(), latch.hold()]
        await latch.entered(1)
        await inject_fault(gpu)
        assert not gpu.healthy
        for future in futures:
            with pytest.raises(aiogpu.DeviceFault, match="injected_fault"):
                await future
        await inject_fault(gpu)
    assert caplog.text.count("cpu faulted") == 1


@pytest.mark.gpu
@pytest.mark.asyncio
async def test_a_real_gpu_is_not_faulted():
    async with aiogpu.Runtime("cuda") as gpu:
        with pytest.raises(aiogpu.ArgumentError, match="whole process"):
            await inject_fault(gpu)
        assert not (await gpu.download(await gpu.zeros(4))).any()


@pytest.mark.anyio
@pytest.mark.parametrize("max_pending", [1, 100])
async def test_overload_lasts_for_its_block_even_if_that_fails(device, max_pending):
    async def fail_while_overloaded():
        async with overloaded(gpu):
            await anyio.sleep(0.01)
            await gpu.upload(np.ones(4))

    async with aiogpu.Runtime(device, max_pending=max_pending) as gpu:
        with pytest.raises(aiogpu.Overloaded, match="upload"):
            await fail_while_overloaded()
        assert gpu.pending() == ()
        assert (await gpu.download(await gpu.upload(np.ones(4)))).sum() == 4


@pytest.mark.asyncio
@pytest.mark.slow
async def test_overload_fills_the_default_queue():
    async with aiogpu.Runtime("cpu") as gpu:
        async with overloaded(gpu):
            with pytest.raises(aiogpu.Overloaded, match="100000 operations"):
                gpu.zeros(1)
        assert gpu.pending() == ()


@pytest.mark.anyio
async def test_a_latch_that_is_never_released_ends_and_says_so():
    async with aiogpu.Runtime("cpu") as gpu:
        with pytest.raises(TimeoutError, match="not released"):
            async with Latch(gpu, deadline=0.01) as latch:
                await latch.hold()
