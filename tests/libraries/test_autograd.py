"""A backward pass refuses a tensor that aiogpu wrote after it was saved, and no other."""

import numpy as np
import pytest
from support.holding import hold
from support.kernels import MODULE, saxpy

import aiogpu
from aiogpu import Arg, ops

pytestmark = pytest.mark.anyio
N = 4
STALE = "modified by an inplace operation"


@pytest.fixture
async def x(gpu, torch):
    await gpu.load(MODULE)
    return torch.full((N,), 3.0, device=gpu.device)


@pytest.fixture
def on_device(gpu, x, monkeypatch):
    """Has the CPU device take tensors for device arrays."""
    device, describe = gpu._engine.device, gpu._engine.device.describe

    def as_on_a_gpu(value):
        if (array := describe(value)) is not None:
            array.on_device |= array.tensor is not None and gpu.device == "cpu"
        return array

    monkeypatch.setattr(device, "describe", as_on_a_gpu)


def forward(x):
    """Saves `x`. Gives the backward pass, which gives the gradient."""
    weight = x.new_ones(x.shape).requires_grad_()
    loss = (weight * x).sum()
    return lambda *_: loss.backward() or weight.grad.tolist()


def ones():
    return np.ones(N, "f4")


def add_one(gpu, y, **options):
    return gpu.launch(saxpy, (1.0, ones(), y, N), size=N, **options)


WRITES = {
    "launch": add_one,
    "a view": lambda gpu, x: gpu.launch(saxpy, (1.0, ones(), x[1:], 1), size=1),
    "by name": lambda gpu, x: gpu.launch(saxpy, {"a": 1.0, "x": ones(), "y": x, "n": N}, size=N),
    "after": lambda gpu, x: add_one(gpu, x, after=[]),
    "not ordered": lambda gpu, x: add_one(gpu, Arg(x, access="none")),
    "not ordered, by name": lambda gpu, x: gpu.launch(
        saxpy, {"a": 1.0, "x": ones(), "y": Arg(x, access="none"), "n": N}, size=N
    ),
    "batch": lambda gpu, x: gpu.launch_batch([saxpy.bind((1.0, ones(), x, N), size=N)] * 2),
    "adam": lambda gpu, x: ops.adam_step(gpu, x, ones(), ones(), ones(), step=1),
}
DEVICE_WRITES = {
    "fill": lambda gpu, x: gpu.fill(x, 0),
    "upload": lambda gpu, x: gpu.upload(ones(), out=x),
    "copy": lambda gpu, x: gpu.copy(x + 1, out=x),
    "declared": lambda gpu, x: add_one(gpu, Arg(ones(), writes=[x])),
    "not ordered": WRITES["not ordered, by name"],
}
on_cuda = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])


async def is_noticed(x, write):
    backward = forward(x)
    await write()
    try:
        backward()
    except RuntimeError as error:
        return STALE in str(error)
    return False


@pytest.mark.parametrize("how", WRITES)
@pytest.mark.parametrize("on_host", [False, True], ids=["device", "host"])
async def test_a_kernels_write_is_noticed(gpu, x, how, on_host):
    x = x.cpu() if on_host else x
    assert await is_noticed(x, lambda: WRITES[how](gpu, x))


@pytest.mark.usefixtures("on_device")
@pytest.mark.parametrize("how", DEVICE_WRITES)
async def test_a_write_that_needs_device_memory_is_noticed(gpu, x, how):
    assert await is_noticed(x, lambda: DEVICE_WRITES[how](gpu, x))


@on_cuda
async def test_a_product_is_noticed(gpu, x):
    assert await is_noticed(x, lambda: ops.gemm(gpu, x[None, :1] + 0, x[None] + 0, x[None]))


async def test_a_download_and_each_replay_into_a_host_tensor_are_noticed(gpu, x):
    source, host = await gpu.upload(ones()), x.cpu()
    assert await is_noticed(host, lambda: gpu.download(source, out=host))
    graph = await gpu.record([], outputs=[source])
    for _ in range(2):
        assert await is_noticed(host, lambda: graph.replay(out=[host]))


@pytest.mark.usefixtures("on_device")
@pytest.mark.parametrize("has_inputs", [False, True])
async def test_each_replay_is_noticed_and_recording_is_not(gpu, x, has_inputs):
    source, backward = await gpu.upload(ones()), forward(x)
    steps = [saxpy.bind((1.0, source, x, N), size=N)]
    graph = await gpu.record(steps, inputs=[source][:has_inputs])
    assert backward() == [3] * N
    for _ in range(2):
        assert await is_noticed(x, lambda: graph.replay(*[ones()][:has_inputs]))


@pytest.mark.usefixtures("on_device")
async def test_each_captured_call_that_declares_a_write_is_noticed(gpu, torch, x):
    alias = x.data  # with a version of its own, since the CPU device calls the function each time
    captured = await gpu.capture(lambda by: alias.add_(by) + 0, torch.ones(N), writes=[x])
    for _ in range(3):
        assert await is_noticed(x, lambda: captured(ones()))


async def test_a_first_launch_is_noticed_only_where_it_writes(gpu, x):
    source = "__global__ void assign(const float* x, float* y) { *y = *x; }"
    y, backward = x + 1, forward(x)
    assert await is_noticed(y, lambda: gpu.launch(aiogpu.Module(source)["assign"], (x, y), size=1))
    assert backward() == [3] * N


async def test_reading_is_no_write(gpu, x):
    backward = forward(x)
    await gpu.launch(saxpy, (1.0, x, ones(), N), size=N)
    await gpu.launch(saxpy, (0.0, ones(), Arg(x, access="read"), 0), size=1)
    await gpu.run(len, x)
    assert backward() == [3] * N


async def test_a_write_is_noticed_while_it_is_pending_and_if_it_ends_later(gpu, latch, x):
    forward(x)()  # so that PyTorch loads no kernel beside the latch
    before = forward(x)
    future = add_one(gpu, x, after=await hold(latch))
    with pytest.raises(RuntimeError, match=STALE):
        before()
    meanwhile = forward(x)
    latch.release()
    await future
    with pytest.raises(RuntimeError, match=STALE):
        meanwhile()


async def test_steps_that_are_ordered_without_awaits_are_not_refused(gpu, x):
    saved, gradients = [], []
    for _ in range(20):
        gpu.run(lambda x: saved.append(forward(x)), x)
        gradients.append(gpu.run(lambda x: saved.pop()(), x))
        add_one(gpu, x)
    assert [await each for each in gradients] == [[3 + step] * N for step in range(20)]


async def test_a_write_that_is_ordered_between_two_calls_is_noticed(gpu, x):
    saved = []
    gpu.run(lambda x: saved.append(forward(x)), x)
    add_one(gpu, x)
    with pytest.raises(RuntimeError, match=STALE):
        await gpu.run(lambda x: saved.pop()(), x)


@on_cuda
async def test_a_forward_pass_may_follow_make_wait(gpu, torch, latch, x):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        forward(x)()  # so that nothing is loaded or allocated beside the latch
    future = latch.hold(writes=[x])
    await latch.entered()
    await gpu.make_wait(side, future)
    with torch.cuda.stream(side):
        backward = forward(x)
    latch.release()
    await future
    with torch.cuda.stream(side):
        assert backward() == [3] * N


async def test_a_tensor_from_inference_mode_has_no_version_to_raise(gpu, torch, x):
    with torch.inference_mode():
        y = x + 1
        await add_one(gpu, y)
    await add_one(gpu, y)
    assert y.tolist() == [6] * N
