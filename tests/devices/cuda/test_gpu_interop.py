"""CuPy's and PyTorch's arrays, streams and events, which exist only on a GPU."""

import weakref

import anyio
import numpy as np
import pytest
from support.arrays import ints, listed
from support.external_work import DlpackOnly, ExternalWork, InterfaceOnly, N, OldDlpackOnly
from support.holding import keep_queued, new_latch
from support.kernels import MODULE, ONE_THREAD, add, address_of, affine, gather, nothing

import aiogpu
from aiogpu import Arg, ArgumentError, DependencyError

pytestmark = [pytest.mark.anyio, pytest.mark.gpu]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def device():
    return "cuda"


@pytest.fixture
async def external(gpu, cp):
    await gpu.load(MODULE)
    external = ExternalWork(cp, gpu, await new_latch(gpu))
    # Whatever the driver or a library sets up on first use must not wait behind held work.
    warm = await gpu.zeros(N, "i4")
    await gpu.launch(affine, (warm, 1, 1, N), size=N)
    await gpu.launch(add, (warm, warm, warm, N), size=N)
    await gpu.launch(nothing, **ONE_THREAD, priority="high")
    await gpu.download(await gpu.copy(warm))
    await gpu.run(lambda: warm + 1)
    yield external
    external.latch.release()
    cp.cuda.runtime.deviceSynchronize()


WRAPPERS = [InterfaceOnly, DlpackOnly, OldDlpackOnly]


async def test_device_arrays_are_plain_cupy_arrays(gpu, cp):
    for array in (await gpu.upload(ints(4)), await gpu.empty(4), await gpu.zeros(4)):
        assert type(array) is cp.ndarray


@pytest.mark.parametrize("wrap", WRAPPERS)
async def test_a_foreign_array_is_used_in_place(gpu, wrap):
    x, seen = await gpu.upload(ints(N)), np.zeros(1, "u8")
    await gpu.launch(address_of, (wrap(x[3:]), seen), **ONE_THREAD)
    assert seen[0] == x.data.ptr + 12
    gpu.launch(affine, (wrap(x[8:]), 2, 0, N - 8), size=N - 8)
    assert await listed(gpu, wrap(x)) == [*range(8), *range(16, 2 * N, 2)]


@pytest.mark.parametrize("wrap", WRAPPERS)
async def test_a_foreign_array_is_checked(gpu, wrap):
    x, out = await gpu.upload(ints(N)), np.zeros(N // 2, "i4")
    with pytest.raises(ArgumentError, match="float32 array"):
        await gpu.launch(affine, (wrap(x.view("f4")), 1, 1, N), size=N)
    with pytest.raises(ArgumentError, match="strided"):
        await gpu.launch(gather, (wrap(x[::2]), 2, out, len(out)), size=len(out))
    await gpu.launch(gather, (Arg(wrap(x[::2]), strided=True), 2, out, len(out)), size=len(out))
    assert out.tolist() == [*range(0, N, 2)]


async def test_a_read_only_or_malformed_interface_is_refused(gpu):
    x = await gpu.upload(ints(N))
    for changes, reason in [
        ({"data": (x.data.ptr, True)}, "read-only"),
        ({"typestr": "nonsense"}, "malformed"),
        ({"typestr": ">i4"}, "byte-swapped"),
    ]:
        with pytest.raises(ArgumentError, match=reason):
            await gpu.launch(affine, (InterfaceOnly(x, **changes), 1, 1, N), size=N)


async def test_an_array_of_another_device_is_refused(gpu):
    class Elsewhere(DlpackOnly):
        def __dlpack_device__(self):
            return 2, 7

    x = await gpu.upload(ints(N))
    with pytest.raises(ArgumentError, match="is on cuda:7, but this runtime is on cuda:0"):
        await gpu.launch(affine, (Elsewhere(x), 1, 1, N), size=N)
    with pytest.raises(ArgumentError, match="is on cuda:7"):
        gpu.run(print, Elsewhere(x))
    async with aiogpu.Runtime("cpu") as cpu:
        with pytest.raises(ArgumentError, match="is on a GPU"):
            cpu.download(x)


@pytest.mark.parametrize("wrap", WRAPPERS)
async def test_a_foreign_array_is_kept_alive_and_ordered(gpu, external, latch, wrap):
    x = await gpu.upload(ints(N))
    await keep_queued(latch, x)
    wrapped = wrap(x)
    future, alive = gpu.launch(affine, (wrapped, 1, 1, N), size=N), weakref.ref(wrapped)
    del wrapped
    assert (future.state, alive() is None) == ("queued", False)
    latch.release()
    assert await listed(gpu, x) == [*range(1, N + 1)]


async def test_the_stream_that_an_interface_names_is_waited_for(gpu, cp, external):
    x, total = await gpu.zeros(N, "i4"), np.zeros(N, "i4")
    side = cp.cuda.Stream(non_blocking=True)
    external.fill(side.ptr, x.data.ptr, 7)
    first, second = InterfaceOnly(x, stream=side.ptr), InterfaceOnly(x, stream=side.ptr)
    await external.holds_back(gpu.launch(add, (first, second, total, N), size=N))
    assert total.tolist() == [14] * N


async def test_a_dlpack_producer_is_waited_for(gpu, cp, external):
    x, side = await gpu.zeros(N, "i4"), cp.cuda.Stream(non_blocking=True)

    class OnItsOwnStream(DlpackOnly):
        def __dlpack__(self, **options):
            with side:
                return super().__dlpack__(**options)

    external.fill(side.ptr, x.data.ptr, 7)
    assert (await external.holds_back(gpu.download(OnItsOwnStream(x)))).tolist() == [7] * N


def plus_one(gpu, how, x, out):
    """Queue work that leaves x + 1 in `out`, which holds ones."""
    if how == "launch":
        return gpu.launch(add, (x, out, out, N), size=N)
    if how == "launch by name":
        return gpu.launch(add, {"x": x, "y": out, "sum": out, "n": N}, size=N)
    if how == "batch":
        return gpu.launch_batch([add.bind((x, out, out, N), size=N)])
    return gpu.run(lambda x, out: out.data.copy_from_device_async((x + 1).data, 4 * N), x, out)


@pytest.mark.parametrize("how", ["launch", "launch by name", "batch", "run"])
@pytest.mark.parametrize("which", ["default", "side"])
async def test_work_sees_what_is_on_the_current_cupy_stream(gpu, cp, external, which, how):
    x, out = await gpu.zeros(N, "i4"), await gpu.upload(np.ones(N, "i4"))
    with cp.cuda.Stream.null if which == "default" else cp.cuda.Stream(non_blocking=True) as stream:
        external.fill(stream.ptr, x.data.ptr, 7)
        future = plus_one(gpu, how, x, out)
    await external.holds_back(future)
    assert await listed(gpu, out) == [8] * N


async def test_a_side_stream_that_is_not_current_holds_nothing_back(gpu, cp, external):
    x, y = await gpu.zeros(N, "i4"), await gpu.upload(ints(N))
    side = cp.cuda.Stream(non_blocking=True)
    external.fill(side.ptr, x.data.ptr, 7)
    await gpu.launch(affine, (y, 1, 1, N), size=N)
    assert not side.done


async def test_a_side_stream_may_be_dropped_while_work_waits_for_it(gpu, cp, external):
    x = await gpu.zeros(N, "i4")
    with cp.cuda.Stream(non_blocking=True) as side:
        external.fill(side.ptr, x.data.ptr, 7)
        future = gpu.download(x)
    del side
    assert (await external.holds_back(future)).tolist() == [7] * N


@pytest.mark.parametrize("use", ["wait", "after"])
@pytest.mark.parametrize("kind", ["stream", "event", "protocol"])
async def test_a_cupy_stream_or_event_can_be_waited_for(gpu, cp, external, kind, use):
    x, side = await gpu.zeros(N, "i4"), cp.cuda.Stream(non_blocking=True)

    class Protocol:
        def __cuda_stream__(self):
            return 0, side.ptr

    external.fill(side.ptr, x.data.ptr, 7)
    foreign = {"stream": side, "event": side.record(), "protocol": Protocol()}[kind]
    if use == "wait":
        await external.holds_back(gpu.wait(foreign))
        assert side.done
    else:
        assert (await external.holds_back(gpu.download(x, after=foreign))).tolist() == [7] * N


async def test_an_event_that_was_never_recorded_is_not_waited_for(gpu, cp):
    future = gpu.wait(cp.cuda.Event())
    await future
    assert future.state == "finished"


async def test_a_wait_can_be_cancelled_while_the_stream_is_busy(gpu, cp, external):
    x, side = await gpu.zeros(N, "i4"), cp.cuda.Stream(non_blocking=True)
    external.fill(side.ptr, x.data.ptr, 7)
    future = gpu.wait(side)
    future.cancel()
    await future.settled()
    assert (future.state, side.done) == ("dropped", False)


async def test_a_stream_waits_for_work_that_is_still_queued(gpu, cp, external, latch):
    x, out = await gpu.upload(ints(N)), await gpu.zeros(N, "i4")
    side = cp.cuda.Stream(non_blocking=True)
    await keep_queued(latch, x)
    future = gpu.launch(affine, (x, 2, 0, N), size=N)
    waiting = gpu.make_wait(side, future)
    assert future.state == "queued"
    latch.release()
    await waiting
    out.data.copy_from_device_async(x.data, x.nbytes, side)
    assert (await gpu.download(out, after=side)).tolist() == [*range(0, 2 * N, 2)]


async def test_a_stream_waits_for_work_that_is_running(gpu, cp, external, latch):
    side = cp.cuda.Stream(non_blocking=True)
    held = latch.hold()
    await latch.entered()
    with anyio.fail_after(2):
        await gpu.make_wait(side, held)
    assert (held.state, side.done) == ("running", False)
    latch.release()
    await gpu.wait(side)
    await held


async def test_a_stream_cannot_wait_for_work_that_is_dropped(gpu, cp, external, latch):
    x, side = await gpu.upload(ints(N)), cp.cuda.Stream(non_blocking=True)
    held, _ = await keep_queued(latch, x)
    future = gpu.launch(affine, (x, 2, 0, N), size=N)
    waiting = gpu.make_wait(side, future)
    future.cancel()
    with pytest.raises(DependencyError):
        await waiting
    assert side.done
    for stream, work in [(cp.cuda.Event(), held), (side, side), (held, side)]:
        with pytest.raises(ArgumentError, match="make_wait"):
            gpu.make_wait(stream, work)


async def test_a_leased_stream_takes_other_libraries_work(gpu, cp, external):
    x = await gpu.zeros(N, "i4")
    async with gpu.stream() as stream:
        raw = cp.cuda.Stream.from_external(stream)
        assert raw.is_non_blocking
        assert await stream.run(lambda: cp.cuda.get_current_stream().ptr) == raw.ptr
        external.fill(raw.ptr, x.data.ptr, 7)
        stream.launch(affine, (x, 2, 0, N), size=N)
        await external.holds_back(stream.drain())
    assert await listed(gpu, x) == [14] * N


async def test_leaving_a_leased_stream_waits_for_raw_work(gpu, external):
    x = await gpu.zeros(N, "i4")

    async def release_later():
        await external.let_later_work_pass()
        external.latch.release()

    async with anyio.create_task_group() as tasks:
        async with gpu.stream() as stream:
            external.fill(stream.__cuda_stream__()[1], x.data.ptr, 7)
            tasks.start_soon(release_later)
        assert x.get().tolist() == [7] * N


async def test_a_leased_stream_has_its_priority(gpu, cp):
    found = []
    for priority in ("high", "normal", "low"):
        async with gpu.stream(priority=priority) as stream:
            found.append(cp.cuda.Stream.from_external(stream).priority)
    assert found[0] < found[1] <= found[2]


@pytest.mark.parametrize("method", ["run", "run_inline"])
async def test_run_resolves_only_once_its_gpu_work_is_done(gpu, cp, external, method):
    x = await gpu.zeros(N, "i4")

    def enqueue(x):
        external.fill(cp.cuda.get_current_stream().ptr, x.data.ptr, 7)
        return x + 1, cp.cuda.get_current_stream().ptr

    result, stream = await external.holds_back(getattr(gpu, method)(enqueue, x))
    assert stream != cp.cuda.Stream.null.ptr
    assert result.get().tolist() == [8] * N


async def test_run_inline_puts_back_the_callers_stream(gpu, cp):
    side = cp.cuda.Stream(non_blocking=True).use()
    try:
        assert await gpu.run_inline(lambda: cp.cuda.get_current_stream().ptr) != side.ptr
        assert cp.cuda.get_current_stream() is side
    finally:
        cp.cuda.Stream.null.use()


async def test_returning_one_array_again_and_again_piles_nothing_up(gpu):
    x = await gpu.zeros(N, "i4")
    await gpu.run(lambda: x)
    before = weakref.getweakrefcount(x)
    for _ in range(5):
        assert await gpu.run(lambda: x) is x
    assert weakref.getweakrefcount(x) == before


async def test_a_tensor_is_used_in_place(gpu, torch):
    x, seen = torch.from_numpy(ints(N)).cuda(), np.zeros(1, "u8")
    await gpu.launch(address_of, (x[3:], seen), **ONE_THREAD)
    assert seen[0] == x.data_ptr() + 12
    gpu.launch(affine, (x[8:], 2, 0, N - 8), size=N - 8)
    await gpu.launch(affine, (DlpackOnly(x), 1, 1, N), size=N)
    assert x.tolist() == [*range(1, 9), *range(17, 2 * N, 2)]


async def test_tensors_are_copied_filled_and_checked(gpu, torch):
    x = torch.empty(N, dtype=torch.int32, device="cuda")
    host = torch.from_numpy(ints(N))
    assert await gpu.upload(host, out=x) is x
    gpu.fill(x[:2], 9)
    assert (await gpu.download(x, out=host)).tolist() == [9, 9, *range(2, N)]
    await gpu.launch(affine, (host, 0, 5, N), size=N)
    assert host.tolist() == [5] * N
    for bad, reason in [
        (x.view(torch.float32), "float32 array"),
        (x.view(8, 8).T, "strided"),
        (x.view(torch.complex64).conj(), "conjugated"),
    ]:
        with pytest.raises(ArgumentError, match=reason):
            await gpu.launch(affine, (bad, 1, 1, 1), size=1)


async def test_tensors_that_numpy_cannot_describe_are_taken(gpu, torch):
    seen = np.zeros(1, "u8")
    for tensor in (
        torch.empty(4, dtype=torch.bfloat16, device="cuda"),
        torch.empty(4, device="cuda", requires_grad=True),
    ):
        await gpu.launch(address_of, (tensor, seen), **ONE_THREAD)
        assert seen[0] == tensor.data_ptr()


@pytest.mark.parametrize("which", ["default", "side"])
async def test_work_sees_what_is_on_the_current_pytorch_stream(gpu, torch, external, which):
    x, out = await gpu.zeros(N, "i4"), await gpu.upload(np.ones(N, "i4"))
    stream = torch.cuda.default_stream() if which == "default" else torch.cuda.Stream()
    with torch.cuda.stream(stream):
        external.fill(stream.cuda_stream, x.data.ptr, 7)
        future = gpu.launch(add, (x, out, out, N), size=N)
    await external.holds_back(future)
    assert await listed(gpu, out) == [8] * N


@pytest.mark.parametrize("kind", ["stream", "event"])
async def test_a_pytorch_stream_or_event_can_be_waited_for(gpu, torch, external, kind):
    x, side = await gpu.zeros(N, "i4"), torch.cuda.Stream()
    await gpu.wait(torch.cuda.Event())  # never recorded
    external.fill(side.cuda_stream, x.data.ptr, 7)
    foreign = side if kind == "stream" else side.record_event()
    download = gpu.download(x, after=[foreign])
    await external.holds_back(gpu.wait(foreign))
    assert side.query()
    assert (await download).tolist() == [7] * N


async def test_a_pytorch_stream_waits_for_a_future(gpu, torch, external, latch):
    x, side = torch.from_numpy(ints(N)).cuda(), torch.cuda.Stream()
    await keep_queued(latch, x)
    waiting = gpu.make_wait(side, gpu.launch(affine, (x, 2, 0, N), size=N))
    latch.release()
    await waiting
    with torch.cuda.stream(side):
        assert x.tolist() == [*range(0, 2 * N, 2)]


@pytest.mark.parametrize("method", ["run", "run_inline"])
async def test_run_gives_cupy_and_pytorch_the_same_stream(gpu, cp, torch, method):
    def compute(x):
        streams = torch.cuda.current_stream().cuda_stream, cp.cuda.get_current_stream().ptr
        return {"sum": x + 1, "streams": streams}

    x = torch.from_numpy(ints(N)).cuda()
    gpu.launch(affine, (x, 2, 0, N), size=N)
    with torch.cuda.stream(torch.cuda.Stream()):
        future = getattr(gpu, method)(compute, x)
    result = await future
    assert result["streams"][0] == result["streams"][1] != 0
    assert result["sum"].tolist() == [*range(1, 2 * N, 2)]
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
