"""Every future settles, a failure spreads no further than it must, and none goes unseen."""

import asyncio
import gc

import anyio
import numpy as np
import pytest
from support.arrays import listed, uploaded
from support.holding import hold, opened, slow_compiler
from support.kernels import ONE_THREAD, cold_module, copy_one, crash, nothing, put
from support.polling import DEADLINE, until
from support.process_scenarios import check_fault, run_scenario

import aiogpu
from aiogpu._engine import allocation

pytestmark = pytest.mark.anyio

# It needs a cluster size from its launch, which only the driver checks.
CLUSTERED = aiogpu.Module(
    'extern "C" __global__ void __cluster_dims__() pairs(const int* in, int* out) {}'
)
BROKEN = '\n\nextern "C" __global__ void broken(const int* in, int* out) { *out = missing; }'


def fail(*_):
    raise KeyError("on purpose")


@pytest.fixture
async def log(caplog):
    """Everything logged, without the test runner's own exception handler in the way."""
    if (loop := asyncio._get_running_loop()) is not None:
        loop.set_exception_handler(None)
    return caplog


async def check_only_dependents_fail(gpu, latch, submit, error, match):
    """`submit(x, y)` must fail, and count as reading x and writing y."""
    x, y, z = await uploaded(gpu, 1), await uploaded(gpu, 2), await uploaded(gpu, 3)
    await hold(latch, writes=[x, y])
    failing = submit(x, y)
    reader = gpu.launch(copy_one, (y, z), **ONE_THREAD)
    dependents = [reader, gpu.download(z), gpu.launch(nothing, **ONE_THREAD, after=failing)]
    bystander = gpu.download(x)
    latch.release()
    with pytest.raises(error, match=match):
        await failing
    for future in [*dependents, gpu.launch(nothing, **ONE_THREAD, after=failing)]:
        with pytest.raises(aiogpu.DependencyError, match="which failed"):
            await future
        assert future.state == "failed"
    assert (failing.state, gpu.healthy) == ("failed", True)
    assert (await bystander).tolist() == [1]
    assert await listed(gpu, z) == [3]


async def test_a_failed_function_fails_only_its_dependents(device):
    def submit(x, y):
        return gpu.run(fail, aiogpu.Arg(x, access="read"), y)

    async with opened(device) as (gpu, latch):
        await check_only_dependents_fail(gpu, latch, submit, KeyError, "on purpose")


@pytest.mark.gpu
async def test_a_refused_launch_fails_only_its_dependents():
    def submit(x, y):
        return gpu.launch(CLUSTERED["pairs"], (x, y), **ONE_THREAD)

    async with opened("cuda") as (gpu, latch):
        if gpu.properties.compute_capability < (9, 0):
            pytest.skip("needs thread block clusters")
        await gpu.load(CLUSTERED)
        await check_only_dependents_fail(gpu, latch, submit, aiogpu.LaunchError, "pairs.*refused")


async def test_running_out_of_memory_fails_only_its_dependents(device):
    async with opened(device) as (gpu, _):
        huge = gpu.empty(1 << 50, np.uint8)
        dependent, bystander = (
            gpu.launch(nothing, **ONE_THREAD, after=huge),
            gpu.launch(nothing, **ONE_THREAD),
        )
        with pytest.raises(aiogpu.LaunchError, match=f"empty: cannot allocate {1 << 50:,} bytes"):
            await huge
        with pytest.raises(aiogpu.DependencyError, match="empty"):
            await dependent
        await bystander
        assert await listed(gpu, await uploaded(gpu, 5)) == [5]


async def test_a_compile_error_reaches_every_caller_and_spoils_all_their_arrays(device):
    async with opened(device) as (gpu, _):
        kernel, x, y = cold_module(BROKEN)["broken"], await uploaded(gpu, 1), await uploaded(gpu, 2)
        with slow_compiler(gpu):
            callers = [gpu.launch(kernel, (x, y), **ONE_THREAD) for _ in range(3)]
            reader = gpu.download(x)
        for future in callers:
            with pytest.raises(aiogpu.CompileError, match="missing") as caught:
                await future
            assert "(3)" in caught.value.log or ":3:" in caught.value.log
        assert len({id(each.exception()) for each in callers}) == 3
        with pytest.raises(aiogpu.DependencyError, match="broken"):
            await reader
        assert await listed(gpu, x) == [1]


@pytest.mark.parametrize("already_failed", [False, True])
async def test_a_cold_launch_after_a_failure_spoils_only_what_it_would_have_written(
    device, already_failed
):
    async with opened(device) as (gpu, _):
        x, y, failure = await uploaded(gpu, 1), await uploaded(gpu, 2), gpu.run(fail)
        if already_failed:
            await until(failure.done)
        with slow_compiler(gpu):
            cold = gpu.launch(cold_module()["copy_one"], (x, y), **ONE_THREAD, after=failure)
            of_input, of_output = gpu.download(x), gpu.download(y)
            with pytest.raises(KeyError):
                await failure
        for future in (cold, of_output):
            with pytest.raises(aiogpu.DependencyError):
                await future
        assert (await of_input).tolist() == [1]


@pytest.mark.parametrize(
    ("arguments", "block", "cause"),
    [
        pytest.param(lambda x, y: (x, y, 1), 1 << 20, "block", id="geometry"),
        pytest.param(lambda x, y: (x, y), 1, "takes 3 arguments", id="too few"),
        pytest.param(lambda x, y: (0.5, x, y, 1), 1, "takes 3 arguments", id="too many"),
        pytest.param(lambda x, y: {"why": y, "x": x}, 1, "no parameter 'why'", id="misnamed"),
    ],
)
async def test_a_bad_cold_launch_spoils_only_what_it_would_have_written(
    device, arguments, block, cause
):
    async with opened(device) as (gpu, _):
        module = cold_module("__global__ void times(const int* x, int* y, int n) { *y = *x * n; }")
        x, y = await uploaded(gpu, 1), await uploaded(gpu, 2)
        bad = gpu.launch(module["times"], arguments(x, y), grid=1, block=block)
        of_input, of_output = gpu.download(x), gpu.download(y)
        with pytest.raises(aiogpu.ArgumentError, match=cause):
            await bad
        with pytest.raises(aiogpu.DependencyError):
            await of_output
        assert (await of_input).tolist() == [1]


async def test_a_cold_launch_that_lacks_an_array_spoils_those_that_it_has(device):
    async with opened(device) as (gpu, _):
        y = await uploaded(gpu, 2)
        bad, reader = gpu.launch(cold_module()["copy_one"], (y,), **ONE_THREAD), gpu.download(y)
        with pytest.raises(aiogpu.ArgumentError, match="takes 2 arguments"):
            await bad
        with pytest.raises(aiogpu.DependencyError):
            await reader


class Odd(Exception):
    """Cannot be copied, like any exception whose arguments are not its `args`."""

    def __init__(self, *, code):
        super().__init__(f"code {code}")


async def test_any_error_from_a_load_settles_its_launches(monkeypatch):
    def load(*_):
        raise Odd(code=5)

    async with opened("cpu") as (gpu, _):
        monkeypatch.setattr(type(gpu._engine.device.library.loader), "load", load)
        kernel = cold_module()["nothing"]
        for future in [gpu.launch(kernel, **ONE_THREAD) for _ in range(2)]:
            with anyio.fail_after(2), pytest.raises(Odd, match="code 5"):
                await future


@pytest.mark.parametrize("cancel_first", [True, False])
async def test_a_cancelled_overwrite_hides_no_failure(device, cancel_first):
    async with opened(device) as (gpu, latch):
        x = await uploaded(gpu, 1, 2)
        writer, overwrite = gpu.run(fail, x), gpu.fill(x, 3, after=latch.hold(priority="low"))
        reader = gpu.download(x)
        if cancel_first:
            overwrite.cancel()
        with pytest.raises(KeyError):
            await writer
        overwrite.cancel()
        latch.release()
        with pytest.raises(aiogpu.DependencyError, match="which failed"):
            await reader


@pytest.mark.parametrize("error", [KeyError("odd"), StopIteration()], ids=repr)
@pytest.mark.parametrize("step", ["after a worker", "at a grant"])
async def test_a_step_of_held_work_that_raises_fails_that_work_alone(monkeypatch, step, error):
    def describe(*_):
        raise error

    async with opened("cpu", max_streams=1) as (gpu, _):
        x = await uploaded(gpu, 7)
        monkeypatch.setattr(allocation, "_describe", describe)
        if step == "at a grant":  # which is when a large host array gets device memory
            futures = [gpu.launch(put, (np.zeros(2**15, "i4"), 1), **ONE_THREAD) for _ in range(2)]
        else:
            futures = [gpu.empty(2**20, "i4") for _ in range(2)]
        bystander = gpu.download(x)
        with anyio.fail_after(DEADLINE):
            for future in futures:
                with pytest.raises((KeyError, RuntimeError)) as raised:
                    await future
                assert error in (raised.value, raised.value.__cause__)
            assert (await bystander).tolist() == [7]
        assert (gpu.healthy, gpu.pending()) == (True, ())


async def test_a_failure_that_nobody_awaits_is_logged(device, log):
    async with opened(device) as (gpu, latch):
        x = await uploaded(gpu, 0)
        await hold(latch, writes=[x])
        cancelled = gpu.launch(put, (x, 1), **ONE_THREAD)
        seen, unseen = (gpu.launch(nothing, **ONE_THREAD, after=cancelled) for _ in range(2))
        cancelled.cancel()
        await unseen.settled()
        await seen.settled()
        assert isinstance(seen.exception(), aiogpu.DependencyError)
        del cancelled, seen, unseen
        gc.collect()
    (record,) = log.records
    assert "never retrieved" in record.getMessage()
    assert "nothing" in record.getMessage()
    assert record.exc_info[0] is aiogpu.DependencyError


async def test_an_assert_on_the_cpu_device(caplog):
    await check_fault("cpu", "assert")
    (record,) = caplog.records
    assert (record.levelname, "crash" in record.getMessage()) == ("ERROR", True)


each_kind_of_fault = pytest.mark.parametrize(
    ("name", "how"),
    [
        ("cpu", "assert"),
        pytest.param("cuda", "assert", marks=pytest.mark.gpu),
        pytest.param("cuda", "illegal", marks=pytest.mark.gpu),
    ],
)


@each_kind_of_fault
@pytest.mark.parametrize("which_launch", ["first", "second"])
@pytest.mark.slow
def test_a_process_exits_cleanly_after_a_fault(name, how, which_launch):
    assert run_scenario("fault", name, how, which_launch).stdout.endswith("done\n")


@each_kind_of_fault
@pytest.mark.slow
def test_the_launch_that_faults_in_a_backlog_is_not_taken_for_finished(name, how):
    assert run_scenario("fault_in_a_backlog", name, how).stdout.endswith("done\n")


async def test_a_fault_wakes_everyone_who_waits(caplog):
    async def wait_for_room():
        with pytest.raises(aiogpu.DeviceFault):
            await gpu.wait_for_room()

    async with opened("cpu", max_pending=2) as (gpu, latch):
        with slow_compiler(gpu):
            crashing = gpu.launch(crash, (latch.argument(), 1, 0), **ONE_THREAD)
            cold = gpu.launch(cold_module()["nothing"], **ONE_THREAD)
            async with anyio.create_task_group() as group:
                for waiter in (wait_for_room, gpu.drain, crashing.settled):
                    group.start_soon(waiter)
                await anyio.wait_all_tasks_blocked()
                latch.release()
        assert {type(each.exception()) for each in (crashing, cold)} == {aiogpu.DeviceFault}


async def test_a_fault_in_cancelled_work_is_not_hidden(caplog):
    async with opened("cpu", on_fault=fail) as (gpu, latch):
        future = gpu.launch(crash, (latch.argument(), 1, 0), **ONE_THREAD)
        await latch.entered()
        future.cancel()
        latch.release()
        await until(lambda: "on purpose" in caplog.text)
        assert (future.state, gpu.healthy) == ("failed", False)
        assert "Running then: crash" in caplog.text
