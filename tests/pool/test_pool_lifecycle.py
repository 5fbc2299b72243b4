"""Opening and closing each kind of pool, and failing setups."""

import asyncio
import contextlib
import os
import signal
import traceback

import anyio
import numpy as np
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support.polling import until

import aiogpu
from pool.calls import alive, held, start_children, throw, visit, warm_up

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.slow,
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"workers": 0}, "is 0"),
        ({"max_pending": 1.5}, "max_pending is 1.5"),
        ({"start_timeout": "1"}, "start_timeout is '1'"),
        ({"grace": -1}, "grace is -1"),
        ({"grace": True}, "grace is True"),
        ({"grace": float("nan")}, "grace is nan"),
        ({"setup": "warm"}, "setup is 'warm'"),
        ({"runtime_options": {"streams": 1}}, "runtime_options"),
        ({"runtime_options": {"on_fault": print}}, "runtime_options"),
        ({"runtime_options": {"max_streams": 0}}, "max_streams is 0"),
    ],
)
async def test_bad_settings_are_refused_before_anything_starts(make_pool, settings, message):
    with pytest.raises(aiogpu.ArgumentError, match=message):
        make_pool(**{"workers": 1} | settings)


async def test_leaving_waits_for_calls_and_then_leaves_the_setup(make_pool, gate):
    @contextlib.asynccontextmanager
    async def setup(gpu):
        async with anyio.create_task_group():  # which must be left in the task that entered it
            yield await warm_up(gpu)
        gate.note(f"left with a healthy runtime: {gpu.healthy}")

    async def open_once_closing():
        await until(lambda: not pool.healthy)
        with pytest.raises(aiogpu.RuntimeClosed, match="not open"):
            await pool.call(visit)
        gate.open()

    async with make_pool(1, setup=setup) as pool:
        abandoned, call = [asyncio.create_task(pool.call(held, gate)) for _ in range(2)]
        (pid, _) = await gate.reached(count=2)
        abandoned.cancel()
        await gate.reached("cancelled")
        opener = asyncio.create_task(open_once_closing())
    assert await call == 3.0
    await opener
    assert gate.pids("left with a healthy runtime: True") == [pid]
    await until(lambda: not alive(pid))
    with pytest.raises(aiogpu.AiogpuError, match="only once"):
        await pool.__aenter__()


async def test_leaving_on_an_error_stops_the_calls(make_pool, gate):
    with contextlib.suppress(ZeroDivisionError):
        async with make_pool(1, setup=warm_up) as pool:
            call = asyncio.create_task(pool.call(held, gate, retries=3))
            (pid,) = await gate.reached()
            raise ZeroDivisionError
    with pytest.raises(aiogpu.RuntimeClosed, match="pool closed"):
        await call
    assert gate.pids("cancelled") == [pid]
    await until(lambda: not alive(pid))


async def test_a_workers_children_end_with_it(make_pool, caplog):
    async def survivors(gpu, children):
        return [each for each in children if alive(each)]

    async with make_pool(1, setup=start_children) as pool:
        first = await pool.call(survivors)
        os.kill(pool.workers()[0].pid, signal.SIGKILL)
        await until(lambda: not any(map(alive, first)))
        second = await pool.call(survivors, retries=1)
    assert len(first) == len(second) == 2
    await until(lambda: not any(map(alive, second)))


async def test_a_failing_setup_raises_its_own_error_and_leaves_no_worker(make_pool, gate):
    async def setup(gpu):
        gate.note("entered")
        if (await gate.reached(count=2))[0] == os.getpid():
            await gpu.load(aiogpu.Module("__global__ void broken() { undeclared(); }"))

    with pytest.raises(aiogpu.CompileError, match="undeclared"):
        await make_pool(2, setup=setup).__aenter__()
    await until(lambda: not any(map(alive, gate.pids())))


async def test_a_worker_that_dies_in_its_setup_fails_the_opening(make_pool):
    with pytest.raises(aiogpu.WorkerLost, match=r"status 3|died while it started"):
        await make_pool(1, setup=lambda gpu: os._exit(3)).__aenter__()


async def test_cancelling_the_opening_leaves_no_worker(make_pool, gate):
    async with anyio.create_task_group() as group:
        group.start_soon((pool := make_pool(1, setup=lambda gpu: gate.hold())).__aenter__)
        (pid,) = await gate.reached()
        group.cancel_scope.cancel()
    await until(lambda: not alive(pid) and pool._life.done())
    assert not gate.pids("open")


async def test_a_replacement_whose_setup_fails_is_tried_again(make_pool, gate, caplog):
    async def setup(gpu):
        gate.note("entered")
        if len(gate.pids()) > 1 and not gate.pids("open"):
            raise OSError("the weights are missing")
        return await warm_up(gpu)

    async with make_pool(1, setup=setup, max_pending=1) as pool:
        os.kill(pool.workers()[0].pid, signal.SIGKILL)
        await until(lambda: "weights are missing" in caplog.text)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(pool._router, "_start_timeout", 0.05)  # too short to start a worker in
            with pytest.raises(aiogpu.WorkerLost, match=r"was ready within.*weights are missing"):
                await pool.call(visit)
        waiting, refused = [asyncio.create_task(pool.call(visit)) for _ in range(2)]
        with pytest.raises(aiogpu.Overloaded):
            await refused
        gate.open()
        assert (await waiting)[0] == gate.pids()[-1]
    await until(lambda: not any(map(alive, gate.pids())))


async def test_an_error_that_ends_the_setup_is_logged_and_told_to_no_caller(make_pool, caplog):
    @contextlib.asynccontextmanager
    async def setup(gpu):
        async with asyncio.TaskGroup() as group:
            yield group

    async def fail_in_the_background(gpu, group, text):
        group.create_task(throw(gpu, group, ValueError, text))

    async with make_pool(np.int64(1), setup=setup, start_timeout=None) as pool:
        bystander = asyncio.create_task(pool.call(lambda gpu, group: anyio.sleep_forever()))
        await until(lambda: pool.workers()[0].calls)
        with contextlib.suppress(aiogpu.WorkerLost):
            await pool.call(fail_in_the_background, "Private".upper())
        with pytest.raises(aiogpu.WorkerLost, match="setup ended with an error") as caught:
            await bystander
    assert "PRIVATE" not in "".join(traceback.format_exception(caught.value))
    assert "ValueError: PRIVATE" in caplog.text


async def test_a_workers_operations_are_spans_under_the_callers_own(make_pool):
    async def setup(gpu):
        provider, exporter = TracerProvider(), InMemorySpanExporter()
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
        return exporter

    async def exported(gpu, exporter):
        return {
            each.attributes.get("aiogpu.tag"): each.parent and each.parent.span_id
            for each in exporter.get_finished_spans()
        }

    async def request(name):
        with tracer.start_as_current_span(name) as span, aiogpu.tag(name):
            await pool.call(round_trip)
        return name, span.get_span_context().span_id

    async def round_trip(gpu, exporter):
        await gpu.download(await gpu.zeros(4))

    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("app")
    async with make_pool(1, setup=setup, runtime_options={"spans": True}) as pool:
        parents = dict(await asyncio.gather(*map(request, "abc")))
        await pool.call(round_trip)
        assert await pool.call(exported) == parents | {None: None}
