"""Opening, closing, and which runtime the top-level functions use."""

import asyncio
import contextvars
import gc
import inspect
import sys
import warnings
import weakref

import anyio
import numpy as np
import pytest
from support.arrays import listed, uploaded
from support.holding import hold, new_latch, opened, slow_compiler
from support.kernels import MODULE, ONE_THREAD, cold_module, fill_late, nothing, put, stoppable
from support.polling import until

import aiogpu
from aiogpu._devices import choice

pytestmark = pytest.mark.anyio


async def test_leaving_waits_for_all_work(device):
    out = np.zeros(50, np.int32)
    async with aiogpu.Runtime(device, max_streams=1) as gpu:
        kernel = cold_module()["put"]
        futures = [gpu.launch(kernel, (out[i : i + 1], i), **ONE_THREAD) for i in range(50)]
    assert out.tolist() == list(range(50))
    assert all(each.done() for each in futures)


@pytest.mark.parametrize("how", ["error", "cancel", "cancel while leaving"])
async def test_leaving_abruptly_drops_the_queue_and_waits_for_the_rest(device, how):
    async def serve():
        with anyio.CancelScope() as scope:
            async with aiogpu.Runtime(device, max_streams=1) as gpu:
                latch, x = await new_latch(gpu), await uploaded(gpu, 0)
                futures.append(gpu.launch(fill_late, (latch.argument(), x, 7, 1), **ONE_THREAD))
                await latch.entered()
                futures.extend(gpu.launch(nothing, **ONE_THREAD) for _ in range(3))
                group.start_soon(release_once_dropped, latch)
                if how == "error":
                    raise KeyError
                scope.cancel()
                if how == "cancel":
                    await anyio.sleep_forever()
        assert scope.cancelled_caught

    async def release_once_dropped(latch):
        await futures[-1].settled()
        latch.release()

    futures = []
    async with anyio.create_task_group() as group:
        if how == "error":
            with pytest.raises(KeyError):
                await serve()
        else:
            await serve()
        assert [each.state for each in futures] == ["finished"] + ["dropped"] * 3
    with pytest.raises(aiogpu.RuntimeClosed, match="dropped"):
        await futures[1]


async def test_leaving_on_an_error_stops_kernels_with_a_token(device):
    gpu = await aiogpu.Runtime(device).__aenter__()
    latch, out = await new_latch(gpu), await uploaded(gpu, 0)
    future = gpu.launch(stoppable, (latch.argument(), out), **ONE_THREAD)
    await latch.entered()
    await gpu.__aexit__(KeyError, KeyError(), None)
    assert out.get().tolist() == [1]
    assert isinstance(future.exception(), aiogpu.RuntimeClosed)


async def test_past_the_deadline_memory_in_use_is_leaked_and_not_freed(device, caplog):
    async with opened(device, max_streams=1) as (gpu, latch):
        x, y = await uploaded(gpu, 0), await uploaded(gpu, 0)
        futures = [await hold(latch, writes=[x]), gpu.launch(put, (y, 1), **ONE_THREAD)]
        in_use, unused = weakref.ref(x), weakref.ref(y)
        del x, y
        await gpu.aclose(timeout=0.01)
    for future in futures:
        with pytest.raises(aiogpu.RuntimeClosed, match="longer timeout"):
            await future
    del futures, future
    await until(lambda: unused() is None)
    gc.collect()
    assert in_use() is not None
    assert "1 operations still on" in caplog.text


async def test_closing_does_not_wait_for_a_compile_past_the_deadline(device):
    async with opened(device) as (gpu, _):
        with slow_compiler(gpu) as (compiles, go):
            future = gpu.launch(cold_module()["nothing"], **ONE_THREAD)
            await until(lambda: compiles)
            await gpu.aclose(timeout=0)
            assert isinstance(future.exception(), aiogpu.RuntimeClosed)
            go.set()
    await until(lambda: gpu._engine.loaders.ended)


async def test_a_cancel_while_closing_keeps_the_deadline(device, caplog):
    async with opened(device) as (gpu, latch):
        running = await hold(latch)
        with anyio.move_on_after(0):
            await gpu.aclose(timeout=0.01)
        assert isinstance(running.exception(), aiogpu.RuntimeClosed)
    assert "still on" in caplog.text


async def test_several_tasks_can_close_at_once(device):
    async def close():
        await gpu.aclose()
        assert running.state == "finished"

    async with opened(device) as (gpu, latch), anyio.create_task_group() as group:
        running = await hold(latch)
        for _ in range(3):
            group.start_soon(close)
        await until(lambda: not gpu.healthy)
        with pytest.raises(aiogpu.RuntimeClosed):
            gpu.launch(nothing, **ONE_THREAD)
        latch.release()


async def test_a_runtime_that_is_not_open_says_so(device):
    async with aiogpu.Runtime(device) as closed:
        x = await uploaded(closed, 0)
    for gpu in (closed, aiogpu.Runtime(device)):
        assert not gpu.healthy
        for name, *args in [("launch", nothing), ("download", x), ("run", print), ("stream",)]:
            with pytest.raises(aiogpu.RuntimeClosed):
                getattr(gpu, name)(*args)
        for name, *args in [("load", MODULE), ("drain",), ("wait_for_room",), ("trim",)]:
            with pytest.raises(aiogpu.RuntimeClosed):
                await getattr(gpu, name)(*args)
        await gpu.aclose()
    with pytest.raises(aiogpu.AiogpuError, match="only once"):
        await closed.__aenter__()


async def test_a_cancelled_open_leaves_a_closed_runtime(device):
    gpu = aiogpu.Runtime(device)
    with anyio.CancelScope() as scope:
        scope.cancel()
        await gpu.__aenter__()
    assert scope.cancelled_caught
    with pytest.raises(aiogpu.RuntimeClosed):
        gpu.launch(nothing, **ONE_THREAD)


async def test_a_device_that_cannot_open_is_an_error_for_every_caller(monkeypatch):
    with pytest.raises(aiogpu.AiogpuError, match=r"99|GPU"):
        await aiogpu.Runtime("cuda:99").__aenter__()
    monkeypatch.setenv("AIOGPU_DEVICE", "cuda:99")
    for _ in range(2):
        futures = [aiogpu.launch(nothing, **ONE_THREAD) for _ in range(2)]
        for future in futures:
            with pytest.raises(aiogpu.AiogpuError, match=r"99|GPU"):
                await future
        assert futures[0].exception() is not futures[1].exception()


@pytest.mark.parametrize(
    "option",
    [
        {"device": "gpu"},
        {"max_streams": 0},
        {"max_streams": 129},
        {"max_pending": 1.5},
        {"watchdog": -1},
        {"watchdog": True},
        {"close_timeout": float("nan")},
        {"on_fault": 3},
        {"on_fault": asyncio.sleep},
    ],
    ids=lambda option: next(iter(option)),
)
def test_a_bad_option_is_named(option):
    with pytest.raises(aiogpu.ArgumentError, match=next(iter(option))):
        aiogpu.Runtime(**option)


async def test_the_current_runtime_is_the_enclosing_then_the_open_then_a_default(
    device, monkeypatch
):
    def launch_elsewhere():
        return contextvars.Context().run(aiogpu.launch, nothing, **ONE_THREAD)

    monkeypatch.setenv("AIOGPU_DEVICE", device)
    async with aiogpu.Runtime() as outer:
        await launch_elsewhere()
        async with aiogpu.Runtime() as inner:
            await aiogpu.launch(nothing, **ONE_THREAD)
            assert await aiogpu.current_runtime() is inner
            with pytest.raises(aiogpu.AiogpuError, match="2 runtimes"):
                launch_elsewhere()
        assert await aiogpu.current_runtime() is outer
    assert [each.stats().kernels["nothing"].launches for each in (outer, inner)] == [1, 1]

    default = await aiogpu.current_runtime()
    x = await uploaded(default, 0)
    await aiogpu.launch(put, (x, 1), **ONE_THREAD)
    assert (await listed(default, x), default.device[:3]) == ([1], device[:3])
    await default.aclose()
    assert await aiogpu.current_runtime() not in (default, outer)


async def test_a_runtime_that_was_closed_by_hand_gives_way_to_the_default(device, monkeypatch):
    """As in a notebook, whose cells share a context and never leave the runtime's block."""
    monkeypatch.setenv("AIOGPU_DEVICE", device)
    default = await aiogpu.current_runtime()
    own = await aiogpu.Runtime().__aenter__()
    assert await aiogpu.current_runtime() is own
    await own.aclose()
    await aiogpu.launch(nothing, **ONE_THREAD)
    assert default.stats().kernels["nothing"].launches == 1
    await default.aclose()
    await own.__aexit__(None, None, None)


async def open_a_runtime():
    async with aiogpu.Runtime() as gpu:
        assert gpu.device == "cpu"


async def launch_on_the_default():
    await aiogpu.launch(nothing, **ONE_THREAD)


@pytest.mark.parametrize("use", [open_a_runtime, launch_on_the_default])
async def test_auto_warns_once_when_it_falls_back(use, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setitem(sys.modules, "cupy", None)  # as if it were not installed
    choice._fall_back.cache_clear()
    for _ in range(2):  # whoever makes the warning an error must never get the CPU
        with pytest.raises(RuntimeWarning):
            await use()
    with warnings.catch_warnings(record=True, action="always") as caught:
        await use()
        await open_a_runtime()
    assert [(each.filename, "AIOGPU_DEVICE=cpu" in str(each.message)) for each in caught] == [
        (__file__, True)
    ]


@pytest.mark.parametrize("use", [open_a_runtime, launch_on_the_default])
async def test_auto_does_not_fall_back_if_cupy_is_installed(use, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setitem(sys.modules, "cupy", inspect)  # any module will do
    with pytest.raises(aiogpu.AiogpuError, match=r"No NVIDIA GPU.*AIOGPU_DEVICE=cpu"):
        await use()
    monkeypatch.undo()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("AIOGPU_DEVICE", "cpu")
    await use()


async def test_a_bad_device_in_the_environment_is_named(monkeypatch):
    monkeypatch.setenv("AIOGPU_DEVICE", "tpu")
    with pytest.raises(aiogpu.ArgumentError, match="AIOGPU_DEVICE is 'tpu'"):
        aiogpu.launch(nothing, **ONE_THREAD)


def test_all_lists_exactly_the_public_names():
    public = {
        name
        for name, value in vars(aiogpu).items()
        if not name.startswith("_") and not inspect.ismodule(value)
    }
    assert sorted(aiogpu.__all__) == sorted(public)
    assert [name for name in public if not getattr(aiogpu, name).__doc__] == []
    errors = [each for each in vars(aiogpu).values() if inspect.isclass(each)]
    assert all(
        issubclass(each, aiogpu.AiogpuError) for each in errors if issubclass(each, Exception)
    )
