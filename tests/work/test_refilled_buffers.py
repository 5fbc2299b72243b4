"""Work sees what a host array held at the call, or fails. It never sees a later frame."""

import random
import threading

import numpy as np
import pytest
from support.arrays import ints, listed
from support.holding import hold, keep_queued, opened, slow_compiler
from support.kernels import MODULE, ONE_THREAD, add, affine, cold_module, copy_one, put

import aiogpu
from aiogpu import Arg, ArgumentError

pytestmark = pytest.mark.anyio

MIB = 2**20
FRAMES = 5
BUFFERS = {
    "small": lambda: np.zeros(16, "i4"),
    "large": lambda: np.zeros(2 * MIB, "i4"),
    "reversed": lambda: np.zeros(50_000, "i4")[::-1],
    "column": lambda: np.zeros((3000, 1000), "i4")[:, 7],
    "swapped": lambda: np.zeros(16, ">i4"),
}
FIRST = "__global__ void first({} x, int* out) {{ *out = *x; }}"


async def by_upload(gpu):
    async def first_of(future):
        return (await listed(gpu, (await future)[-1:]))[0]

    return lambda buffer: first_of(gpu.upload(buffer))


async def by_launch(gpu, kernel=copy_one, wrap=lambda buffer: buffer):
    async def result(future, out):
        await future
        return out[0]

    def submit(buffer):
        out = np.zeros(1, "i4")
        return result(gpu.launch(kernel, (wrap(buffer), out), **ONE_THREAD), out)

    return submit


async def by_launch_without_const(gpu):
    await gpu.load(module := cold_module(FIRST.format("int*")))
    return await by_launch(gpu, module["first"])


async def by_batch(gpu):
    async def result(future, out):
        await future
        return out[1]

    def submit(buffer):
        out = np.zeros(2, "i4")
        steps = [copy_one.bind((buffer, part), **ONE_THREAD) for part in (out[:1], out[1:])]
        return result(gpu.launch_batch(steps), out)

    return submit


async def by_replay(gpu, shape):
    x, y = await gpu.empty(shape, "i4"), await gpu.empty(1, "i4")
    graph = await gpu.record([copy_one.bind((x, y), **ONE_THREAD)], inputs=[x], outputs=[y])

    async def result(future):
        return (await future)[0][0]

    return lambda buffer: result(graph.replay(buffer))


@pytest.mark.parametrize("layout", BUFFERS)
@pytest.mark.parametrize(
    "way", [by_upload, by_launch, by_launch_without_const, by_batch, by_replay]
)
async def test_a_buffer_is_refilled_while_its_work_is_queued(device, way, layout):
    buffer = BUFFERS[layout]()
    async with opened(device, max_streams=1) as (gpu, latch):
        submit = await (way(gpu, buffer.shape) if way is by_replay else way(gpu))
        await hold(latch)
        results = []
        for frame in range(FRAMES):
            buffer[:] = frame
            results.append(submit(buffer))
        buffer[:] = -1
        latch.release()
        assert [await each for each in results] == list(range(FRAMES))
    assert (buffer == -1).all()


@pytest.mark.parametrize("pointer", ["const int*", "int*"])
async def test_a_buffer_is_refilled_while_its_kernel_compiles(gpu, pointer):
    submit = await by_launch(gpu, cold_module(FIRST.format(pointer))["first"])
    buffer, results = np.zeros(4, "i4"), []
    with slow_compiler(gpu):
        for frame in range(FRAMES):
            buffer[:] = frame
            results.append(submit(buffer))
    assert [await each for each in results] == list(range(FRAMES))


@pytest.mark.parametrize("options", [{"max_batch": 4}, {"max_batch": 4, "eager": True}])
@pytest.mark.parametrize("width", [8, 3, 300_000], ids=["known", "new", "large"])
async def test_a_buffer_is_refilled_between_captured_calls(gpu, options, width):
    doubled = await gpu.capture(lambda x: 2 * x, ints(8)[None], **options)
    buffer, futures = np.zeros((1, width), "i4"), []
    for frame in range(20):
        buffer[:] = frame
        futures.append(doubled(buffer))
    buffer[:] = -1
    assert [np.unique(await each).tolist() for each in futures] == [[2 * i] for i in range(20)]


async def test_a_buffer_is_refilled_while_a_function_reads_it(gpu):
    began, refilled = threading.Event(), threading.Event()

    def total(x):
        began.set()
        assert refilled.wait(20)
        return int(x.sum())

    buffer, futures = np.zeros(4, "i4"), []
    for frame in range(FRAMES):
        buffer[:] = frame
        futures.append(gpu.run(total, x=buffer) if frame % 2 else gpu.run(total, buffer))
        assert began.wait(20)
    buffer[:] = -1
    refilled.set()
    assert [await each for each in futures] == [4 * frame for frame in range(FRAMES)]
    assert (buffer == -1).all()


async def test_what_a_function_writes_reaches_the_array_and_later_work(gpu):
    await gpu.load(MODULE)

    def increment(x):
        x += 1
        return x

    x = ints(4)
    first = gpu.run(increment, x)
    gpu.launch(affine, (x, 10, 0, 4), size=4)
    last = gpu.run(lambda state: increment(state["x"]), {"x": x})
    uploaded = gpu.upload(x)
    assert await first is await last is x
    assert x.tolist() == await listed(gpu, await uploaded) == [11, 21, 31, 41]


@pytest.mark.parametrize("count", [4, MIB, 3 * MIB])
@pytest.mark.parametrize("pinned", [False, True])
async def test_a_download_chains_to_a_launch_and_an_upload(gpu, count, pinned):
    await gpu.load(MODULE)
    host = await gpu.empty_pinned(count, "i4") if pinned else np.zeros(count, "i4")
    source = await gpu.upload(ints(count))
    gpu.download(source, out=host)
    gpu.launch(affine, (host, 2, 1, count), size=count)
    assert np.array_equal(await gpu.download(await gpu.upload(host)), 2 * ints(count) + 1)


async def test_a_reader_behind_a_cancelled_writer_sees_the_array_as_it_was(device):
    async with opened(device, max_streams=1) as (gpu, latch):
        host, target = ints(4), await gpu.zeros(4, "i4")
        await hold(latch)
        writer, reader = gpu.download(target, out=host), gpu.upload(host, out=target)
        writer.cancel()
        host[:] = -1
        latch.release()
        assert await listed(gpu, await reader) == [0, 1, 2, 3]


async def lent_array(gpu, kind):
    host = await gpu.empty_pinned(MIB, "i4") if kind == "pinned" else np.empty(3 * MIB, "i4")
    host[:] = 1
    return host


@pytest.mark.parametrize("kind", ["pinned", "huge"])
async def test_refilling_a_lent_array_fails_that_work_alone(device, kind):
    async with opened(device, max_streams=1) as (gpu, latch):
        host = await lent_array(gpu, kind)
        first, second = [await gpu.zeros(host.shape, "i4") for _ in range(2)]
        await hold(latch)
        early = [gpu.upload(host, out=first), gpu.launch(copy_one, (host, first), **ONE_THREAD)]
        host[:] = 2
        late = gpu.upload(host, out=second)
        latch.release()
        with pytest.raises(ArgumentError, match="upload: a host array was changed"):
            await early[0]
        with pytest.raises(aiogpu.AiogpuError):
            await early[1]
        assert (await gpu.download(await late) == 2).all()
        assert not (await gpu.download(first)).any()


async def test_refilling_a_huge_array_fails_a_function_and_a_captured_call(device):
    async with opened(device) as (gpu, latch):
        host = (await lent_array(gpu, "huge")).reshape(3, MIB)
        summed = await gpu.capture(lambda x: x[:, :1] + 0, ints(MIB)[None], max_batch=4)
        held = await hold(latch)
        gate = await gpu.zeros(2, "i4")
        await keep_queued(latch, gate)
        early = [
            summed(host, after=held),
            gpu.run(lambda _, x: None, gate, Arg(host, access="read")),
        ]
        mate = summed(np.full((1, MIB), 7, "i4"), after=held)
        host[:] = 2
        latch.release()
        for future in early:
            with pytest.raises(ArgumentError, match="a host array was changed"):
                await future
        assert (await mate).tolist() == [[7]]


@pytest.mark.parametrize("count", [4, MIB])
async def test_refilling_an_array_that_work_is_to_write_keeps_the_new_values(device, count):
    async with opened(device, max_streams=1) as (gpu, latch):
        host = ints(count)
        await hold(latch)
        future = gpu.launch(affine, (host, 2, 1, count), size=count)
        host[:] = -1
        latch.release()
        with pytest.raises(ArgumentError, match="affine: a host array was changed"):
            await future
    assert (host == -1).all()


@pytest.mark.slow
async def test_arrays_beyond_the_budget_are_lent(device):
    async with opened(device, max_streams=1) as (gpu, latch):
        host, target = np.ones(2 * MIB, "i4"), await gpu.zeros(2 * MIB, "i4")
        await hold(latch)
        futures = [gpu.upload(host, out=target) for _ in range(65)]
        host[:] = 2
        latch.release()
        await futures[63]
        with pytest.raises(ArgumentError, match="512 MiB"):
            await futures[64]
        again = gpu.upload(host, out=target)
        host[:] = 3
        assert (await gpu.download(await again) == 2).all()


@pytest.mark.parametrize("count", [4, MIB])
async def test_a_pinned_array_is_not_written_after_a_timeout(device, count):
    async with opened(device) as (gpu, latch):
        frame, x = await gpu.empty_pinned(count, "i4"), await gpu.upload(ints(count))
        latch.hold(writes=[x])
        await latch.entered()
        download = gpu.download(x, out=frame)
        await gpu.launch(put, (np.zeros(1, "i4"), 1), **ONE_THREAD)  # it is on the stream by now
        download.cancel()
        frame[:] = -1
        latch.release()
        await download.settled()
        assert (frame == -1).all()


@pytest.mark.parametrize("seed", range(4))
async def test_random_work_on_host_views_gives_what_blocking_calls_would(gpu, busy, seed):
    await gpu.load(MODULE)
    rng, width = random.Random(seed), 64 if seed % 2 else 20_000
    memory, model = ints(4 * width), ints(4 * width)
    inputs, checks = np.zeros(width, "i4"), []
    views = [slice(start, start + width) for start in range(0, 3 * width + 1, width // 2)]
    for step in range(150):
        view = rng.choice(views)
        match rng.randrange(4):
            case 0:
                inputs[:] = step
                gpu.launch(add, (inputs, memory[view], memory[view], width), size=width)
                model[view] += step
            case 1:
                gpu.run(lambda x: np.negative(x, out=x), memory[view])
                model[view] *= -1
            case 2:
                checks.append((gpu.upload(memory[view]), model[view].copy()))
            case 3 if rng.random() < 0.2:
                await gpu.drain()
                memory[view] = model[view] = step
    for future, expected in checks:
        assert np.array_equal(await gpu.download(await future), expected)
    await gpu.drain()
    assert np.array_equal(memory, model)
