"""What only a real graph shows: streams, libraries' plans and pools, and no Python in a replay."""

import ctypes
import gc
import queue
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.busy import pause, put_late
from support.capturing import affine, rows
from support.tasks import in_tasks, results_of

from aiogpu import CaptureError

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.gpu,
    pytest.mark.parametrize(("device", "anyio_backend"), [("cuda", "asyncio")], ids=["cuda"]),
    pytest.mark.usefixtures("busy"),
]
MIB = 1 << 20


@pytest.fixture(autouse=True)
async def everything_still_works(gpu, cp):
    yield
    captured = await gpu.capture(affine, rows())
    assert_array_equal(await captured(rows(1, 5)), affine(rows(1, 5)))
    assert float(await gpu.run(lambda: cp.random.random(4).max())) < 1
    assert gpu.healthy


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f4")


async def test_a_call_needs_no_python_and_no_gil(gpu):
    calls = []
    captured = await gpu.capture(lambda x: calls.append(1) or affine(x), rows(), max_batch=4)
    calls.clear()
    sleep_holding_the_gil, interval = ctypes.PyDLL(None).usleep, sys.getswitchinterval()
    sys.setswitchinterval(60)
    try:
        futures, deadline = [captured(rows(3, i)) for i in range(20)], time.monotonic() + 10
        while {each.state for each in futures} != {"finished"}:
            assert time.monotonic() < deadline
            sleep_holding_the_gil(1000)
    finally:
        sys.setswitchinterval(interval)
    assert_array_equal(await results_of(futures), [affine(rows(3, i)) for i in range(20)])
    assert calls == []


async def test_a_capture_does_not_wait_for_the_whole_device(gpu, latch):
    options = {"max_batch": 4, "lengths": (4, 8)}
    warm = await gpu.capture(affine, rows(), **options)  # loading a kernel does wait
    # So does the driver when it makes room for more graphs. Closing these leaves room.
    for spare in [await gpu.capture(affine, rows(), **options) for _ in range(2)]:
        await spare.aclose()
    held = latch.hold()
    await latch.entered()
    for captured in (await gpu.capture(affine, rows(), **options), warm):
        assert_array_equal(await captured(rows(3)), affine(rows(3)))
    assert held.state == "running"


async def test_a_call_follows_the_callers_stream(gpu, cp):
    x, side = await gpu.zeros(1, "i4"), cp.cuda.Stream(non_blocking=True)
    captured = await gpu.capture(affine, x)
    for value, stream in enumerate([cp.cuda.Stream.null, side] * 2):
        with stream:
            put_late(x, value, 20)
            future = captured(x)
        assert (await future).tolist() == [affine(value)]


@pytest.mark.parametrize("copies", [1, 4])
async def test_a_cupy_chain_with_an_fft_is_right_beside_run(gpu, cp, copies):
    def chain(x, xp=cp):
        spectrum = abs(xp.fft.fft(x * 2 + 1, axis=1))
        return xp.sort(spectrum, axis=1).cumsum(1)[:, ::64] / spectrum.sum(1, keepdims=True)

    width = 3 << 14  # too long for one pass, so the plan has a work area
    captured = await gpu.capture(chain, noise(1, width), max_batch=4, copies=copies)

    async def client(index):
        for step in range(4):
            x = noise(1 + step % 3, width, seed=10 * index + step)
            future = captured(x) if index % 4 else gpu.run(lambda x: chain(cp.array(x)).get(), x)
            assert_allclose(await future, chain(x, np), atol=1e-3)

    await in_tasks(client, 12)


async def test_copies_overlap_on_the_device(gpu, cp):
    """Each replay waits, for two seconds at most, until three have begun."""
    meet = cp.RawKernel(
        """extern "C" __global__ void meet(int* arrived, const int* wanted, int* out) {
            atomicAdd(arrived, 1);
            for (int i = 0; i < 20000 && atomicAdd(arrived, 0) < *wanted; ++i) __nanosleep(100000);
            *out = atomicAdd(arrived, 0);
        }""",
        "meet",
    )
    arrived = await gpu.zeros(1, "i4")
    unseen = weakref.ref(arrived)  # or the replays would take turns at it

    def function(wanted):
        meet((1,), (1,), (unseen(), wanted, out := cp.empty_like(wanted)))
        return out

    captured = await gpu.capture(function, np.zeros(1, "i4"), copies=3, check=False)
    await gpu.fill(arrived, 0)
    assert_array_equal(await results_of(captured(np.full(1, 3, "i4")) for _ in range(3)), 3)


async def test_cupy_pytorch_and_triton_mix_in_one_function(gpu, cp, torch):
    add = pytest.importorskip("support.triton_kernels").add

    weights = torch.randn(64, 64, device="cuda")

    def mixed(x):
        product, y = x @ weights, torch.empty_like(x)
        add[(len(x),)](product, product, y, y.numel(), BLOCK=64)
        return torch.from_dlpack(cp.sort(cp.from_dlpack(y), axis=1)).relu()

    captured = await gpu.capture(mixed, torch.randn(1, 64), max_batch=8, copies=2)
    xs = [noise(1 + seed % 4, 64, seed=seed) for seed in range(24)]
    for x, found in zip(xs, await results_of(map(captured, xs)), strict=True):
        assert_allclose(found, np.sort(2 * x @ weights.cpu().numpy()).clip(0), atol=0.05)


@pytest.mark.parametrize("remedy", ["from_dlpack", "sum(-2)", "eager=True"])
async def test_cupys_matrix_product_works_or_names_ways_that_do(gpu, cp, torch, remedy):
    b = await gpu.upload(noise(16, 8))
    try:
        captured = await gpu.capture(lambda a: a @ b, noise(4, 16))
    except CaptureError as error:
        assert remedy in str(error)  # noqa: PT017
        function = {
            "from_dlpack": lambda a: cp.from_dlpack(torch.from_dlpack(a) @ torch.from_dlpack(b)),
            "sum(-2)": lambda a: (a[..., None] * b).sum(-2),
            "eager=True": lambda a: a @ b,
        }[remedy]
        captured = await gpu.capture(function, noise(4, 16), eager=remedy == "eager=True")
    assert_allclose(await captured(a := noise(4, 16, seed=1)), a @ b.get(), atol=1e-2)


@pytest.mark.parametrize("stream", ["default", "side", "forked"])
@pytest.mark.parametrize("into", ["a new array", "an old array"])
async def test_work_that_escapes_to_another_stream_is_refused(gpu, cp, stream, into):
    other = cp.cuda.Stream.null if stream == "default" else cp.cuda.Stream(non_blocking=True)
    old = await gpu.zeros((1, 4))

    def escaping(x):
        y = old if into == "an old array" else cp.empty_like(x)
        if stream == "forked":
            other.wait_event(cp.cuda.get_current_stream().record())
        with other:
            cp.add(x, 1, out=y)
        return y

    with pytest.raises(CaptureError, match=r"another stream.*current stream"):
        await gpu.capture(escaping, rows())


@pytest.mark.filterwarnings("ignore")  # that one block leaves the GPU idle
async def test_a_numba_kernel_is_captured_only_if_it_is_given_the_stream(gpu, cp, numba_cuda):
    cuda = numba_cuda

    @cuda.jit
    def increment(x):
        x[0, cuda.threadIdx.x] += 1

    def function(x, given=True):
        pause(2)  # so that a launch on another stream comes too early, in a warm-up too
        stream = cuda.external_stream(cp.cuda.get_current_stream().ptr) if given else 0
        increment[1, 4, stream](cuda.as_cuda_array(y := x.copy(), sync=False))
        return y

    with pytest.raises(CaptureError, match="another stream"):
        await gpu.capture(lambda x: function(x, given=False), rows())
    assert_array_equal(await (await gpu.capture(function, rows()))(rows(1, 7)), rows(1, 8))


async def test_a_table_that_is_refilled_for_each_length_is_refused(gpu, cp):
    table, filled_for = await gpu.zeros(32), [0]

    def scale(x):
        if filled_for != [length := x.shape[1]]:
            table[:length] = cp.arange(length)
            table[length:] = -1
            filled_for[0] = length
        return x * table[:length]

    with pytest.raises(CaptureError, match="when the size changes"):
        await gpu.capture(scale, rows(width=20), lengths=(8, 32))


async def test_a_side_stream_that_is_joined_again_is_captured(gpu, cp):
    side = cp.cuda.Stream(non_blocking=True)

    def forked(x):
        current, y = cp.cuda.get_current_stream(), cp.empty_like(x)
        side.wait_event(current.record())
        with side:
            pause(1)
            cp.add(x, 1, out=y)
        current.wait_event(side.record())
        return y * 2

    assert_array_equal(await (await gpu.capture(forked, rows()))(rows(1, 7)), 2 * rows(1, 8))


@pytest.mark.parametrize("what", ["stream", "device"])
async def test_a_synchronize_is_refused(gpu, cp, what):
    def waits(x):
        (cp.cuda.get_current_stream() if what == "stream" else cp.cuda.Device()).synchronize()
        return x + 1

    with pytest.raises(CaptureError, match=rf"waits for the device.*{__file__}"):
        await gpu.capture(waits, rows())


async def test_pytorch_synchronizes_the_device_beside_a_recording(gpu, cp, torch):
    recording = queue.SimpleQueue()

    def slow_to_record(x):
        if cp.cuda.get_current_stream().is_capturing():
            recording.put(None)
            time.sleep(0.2)
        return x + 1

    def synchronize():
        recording.get(timeout=20)
        torch.cuda.synchronize()

    torch.zeros(1, device="cuda")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(anyio.to_thread.run_sync, synchronize)
        captured = await gpu.capture(slow_to_record, torch.tensor(rows()))
    assert_array_equal(await captured(rows(1, 7)), rows(1, 8))


async def test_a_cupy_generator_is_fresh_or_refused(gpu, cp):
    generator = cp.random.default_rng(0)
    try:
        captured = await gpu.capture(lambda x: x + generator.random(4), rows(), check=False)
    except CaptureError as error:
        assert "random numbers" in str(error)  # noqa: PT017
    else:
        assert len({(await captured(rows())).tobytes() for _ in range(5)}) == 5


@pytest.mark.parametrize("library", ["cp", "torch"])
async def test_no_cache_and_no_other_work_can_take_its_memory(gpu, cp, torch, request, library):
    xp = request.getfixturevalue(library)
    where = {"device": "cuda"} if library == "torch" else {}
    weights = [xp.asarray(noise(1, 4096), **where)]

    def function(x):
        return xp.fft.ifft(xp.fft.fft(x * 2)).real * weights[0]

    def scribble():
        return [xp.full((1 << size,), np.nan, **where) for size in [*range(7, 21)] * 4]

    captured = await gpu.capture(function, xp.asarray(noise(1, 4096)), max_batch=4)
    gc.collect()
    await gpu.run(lambda: cp.fft.config.get_plan_cache().clear())
    torch.cuda.empty_cache()
    await gpu.trim()
    scribbles = [*scribble(), *await gpu.run(scribble)]
    x = noise(4, 4096, seed=1)
    assert_allclose(await captured(x), 2 * x * noise(1, 4096), atol=1e-3)
    assert all(xp.isnan(each).all() for each in scribbles)


def reserved(gpu, torch):
    memory = gpu.stats().memory
    return memory.in_use + memory.cached + torch.cuda.memory_reserved()


@pytest.mark.parametrize("library", ["cp", "torch"])
async def test_sizes_share_memory_and_closing_gives_it_back(gpu, torch, request, library):
    xp = request.getfixturevalue(library)

    def with_a_temporary(x):
        return (x[:, :, None] * x[:, None, :]).sum(2)  # 4 MiB for each row

    torch.zeros(1, device="cuda")
    await (await gpu.capture(with_a_temporary, example := xp.asarray(noise(1, 1024)))).aclose()
    await gpu.trim()
    before = reserved(gpu, torch)
    captured = await gpu.capture(with_a_temporary, example, max_batch=32)
    assert 128 * MIB <= captured.stats().device_bytes < 192 * MIB
    await captured.aclose()
    assert reserved(gpu, torch) - before < 32 * MIB


async def test_memory_that_a_function_kept_past_the_close_comes_back_later(gpu, cp, torch):
    def keeping(x):
        temporary = cp.zeros(64 * MIB, "u1")
        if cp.cuda.get_current_stream().is_capturing():
            kept.put(temporary)
        return x + temporary[:4]

    kept = queue.SimpleQueue()
    await gpu.trim()
    before = reserved(gpu, torch)
    await (await gpu.capture(keeping, rows())).aclose()
    assert reserved(gpu, torch) - before >= 64 * MIB
    kept.get_nowait()
    gc.collect()
    await gpu.trim()
    assert reserved(gpu, torch) - before < 32 * MIB


@pytest.mark.parametrize("library", ["cp", "torch"])
@pytest.mark.parametrize("when", ["warming up", "capturing"])
async def test_running_out_of_memory_keeps_nothing(gpu, cp, torch, request, library, when):
    xp = request.getfixturevalue(library)
    where = {"device": "cuda"} if library == "torch" else {}

    def greedy(x):
        if len(x) == 8 and (when == "warming up" or cp.cuda.get_current_stream().is_capturing()):
            return [xp.empty(size, dtype=xp.uint8, **where) for size in (256 * MIB, 1 << 45)]
        return x + 1

    torch.zeros(1, device="cuda")
    other = await gpu.capture(affine, example := xp.asarray(rows()))
    before = torch.cuda.memory_allocated() + gpu.stats().memory.in_use
    with pytest.raises(CaptureError, match=r"out of memory.*max_batch") as raised:
        await gpu.capture(greedy, example, max_batch=8)
    assert torch.cuda.memory_allocated() + gpu.stats().memory.in_use - before < 128 * MIB, raised
    assert_array_equal(await other(rows()), affine(rows()))


async def test_another_thread_draws_random_numbers_during_a_capture(gpu, cp, torch):
    draws = []

    def function(x):
        if cp.cuda.get_current_stream().is_capturing():
            draws.append(thread.submit(lambda: torch.rand(1, device="cuda").item()).result(10))
        return x + 1

    torch.rand(1, device="cuda")
    with ThreadPoolExecutor(1) as thread:
        await gpu.capture(function, torch.ones(1, 4), max_batch=4)
    assert len(set(draws)) == len(draws) > 1
