"""When a result is ready, and how long its memory stays the caller's."""

import dataclasses
import time

import numpy as np
import pytest
from support.busy import pause, put_late
from support.tasks import results_of

from aiogpu import ArgumentError, Module

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.gpu,
    pytest.mark.parametrize(("device", "anyio_backend"), [("cuda", "asyncio")], ids=["cuda"]),
    pytest.mark.usefixtures("busy"),
]
MODULE = Module("""
extern "C" __global__ void put(int* out, int value) { *out = value; }
extern "C" __global__ void copy_one(const int* in, int* out) { *out = *in; }
""")
ONE_THREAD = {"grid": 1, "block": 1}


@dataclasses.dataclass
class Output:
    x: object


def filler(xp):
    where = {"device": "cuda"} if xp.__name__ == "torch" else {}
    return lambda value: xp.full((4096,), value, dtype=xp.int32, **where)


@pytest.fixture
def jax():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX for CUDA")
    return jax


@pytest.mark.parametrize("library", ["cp", "torch"])
async def test_a_result_in_any_object_is_safe_on_the_default_stream(gpu, request, library):
    full = filler(request.getfixturevalue(library))
    copies = []
    for value in range(12):
        result = (await gpu.run(lambda value: Output(full(value)), value)).x
        later = [gpu.run(full, -1) for _ in range(3)]
        time.sleep(0.001)  # so that they do not wait for what follows
        pause(4)
        copies.append(result + 0)
        del result
        await results_of(later)
    assert [int(each.min()) for each in copies] == [*range(12)]


@pytest.mark.parametrize("boxed", [False, True], ids=["bare", "dataclass"])
async def test_a_result_is_safe_on_a_side_stream_after_record_stream(gpu, cp, torch, boxed):
    full, side, copies = filler(torch), torch.cuda.Stream(), []
    for value in range(12):
        result = await gpu.run(lambda value: Output(full(value)) if boxed else full(value), value)
        result = result.x if boxed else result
        result.record_stream(side)
        with torch.cuda.stream(side), cp.cuda.Stream.from_external(side):
            pause(4)
            copies.append(result.clone())
        del result
        await results_of(gpu.run(full, -1) for _ in range(3))
    await gpu.wait(side)
    assert [int(each.min()) for each in copies] == [*range(12)]


@pytest.mark.filterwarnings("ignore")  # that one thread leaves the GPU idle
async def test_run_waits_for_a_numba_kernel_on_its_default_stream(gpu, cp, numba_cuda):
    cuda = numba_cuda

    @cuda.jit
    def count(x, steps):
        for _ in range(steps):
            cuda.nanosleep(100_000)
        x[0] = steps

    def enqueue(address, steps):
        memory = cp.cuda.UnownedMemory(address, 4, None)
        view = cp.ndarray(1, "i4", cp.cuda.MemoryPointer(memory, 0))
        count[1, 1](cuda.as_cuda_array(view, sync=False), steps)

    x = await gpu.empty_pinned(1, "i4")
    for steps in (1, 500, 501):
        await gpu.run(enqueue, x.ctypes.data, steps)
        assert x[0] == steps


async def test_run_waits_for_any_work_on_the_default_stream(gpu, cp):
    def enqueue(address, value):
        with cp.cuda.Stream.null:
            put_late(np.uintp(address), value, 50)

    x = await gpu.empty_pinned(1, "i4")
    for value in (1, 2):
        await gpu.run(enqueue, x.ctypes.data, value)
        assert x[0] == value


@pytest.mark.parametrize("boxed", [False, True], ids=["bare", "dict"])
async def test_a_jax_result_is_ready_when_run_resolves(gpu, jax, boxed):
    @jax.jit
    def slow(x):
        for _ in range(30):
            x = jax.numpy.sin(x * 1e9)  # whose range reduction is slow
        return {"x": x} if boxed else x

    x = jax.numpy.ones(1 << 27)
    jax.block_until_ready(await gpu.run(slow, x))
    for _ in range(3):
        result = await gpu.run(slow, x)
        assert (result["x"] if boxed else result).is_ready()


async def test_a_jax_array_may_be_read_but_not_written(gpu, jax):
    x, out = jax.numpy.full(1, 7, "int32"), np.zeros(1, "i4")
    await gpu.launch(MODULE["copy_one"], (x, out), **ONE_THREAD)
    with pytest.raises(ArgumentError, match="read-only"):
        await gpu.launch(MODULE["put"], (x, 1), **ONE_THREAD)
    with pytest.raises(ArgumentError, match="read-only"):
        await gpu.fill(x, 1)
    assert (out.tolist(), x.tolist()) == ([7], [7])


async def test_allocation_honours_cupys_allocator(gpu, cp):
    own, before = cp.cuda.MemoryPool(), cp.cuda.get_allocator()
    await gpu.empty(512, "u1")  # which leaves a block in the default pool
    cp.cuda.set_allocator(own.malloc)
    try:
        arrays = [await gpu.empty(512, "u1"), await gpu.upload(np.ones(512, "u1"))]
        arrays += [await gpu.copy(arrays[1]), await gpu.run(cp.ones, 512, "u1")]
    finally:
        cp.cuda.set_allocator(before)
    assert own.used_bytes() == 4 * 512
    assert [int(each.sum()) for each in arrays[1:]] == [512] * 3
