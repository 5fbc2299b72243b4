import anyio
import numpy as np
import pytest

import aiogpu
from aiogpu import ops

pytestmark = pytest.mark.anyio

# The arithmetic does not depend on the loop.
one_loop = pytest.mark.parametrize("anyio_backend", ["asyncio"])
both_steps = pytest.mark.parametrize("op", [ops.adam_step, ops.lamb_step])
SETTINGS = {"lr": 0.05, "betas": (0.8, 0.99), "eps": 1e-4}
TOLERANCE = {"float32": 2e-5, "float64": 1e-12}


def reference(op, arrays, step, lr, betas, eps, weight_decay=0.0, decoupled=False):
    param, grad, m, v = (each.astype("f8") for each in arrays)
    if op is ops.adam_step and not decoupled:
        grad = grad + weight_decay * param
    m = betas[0] * m + (1 - betas[0]) * grad
    v = betas[1] * v + (1 - betas[1]) * grad**2
    update = m / (1 - betas[0] ** step) / (np.sqrt(v / (1 - betas[1] ** step)) + eps)
    if op is ops.lamb_step or decoupled:
        update = update + weight_decay * param
    if op is ops.lamb_step and param.any() and update.any():
        update = update * np.linalg.norm(param) / np.linalg.norm(update)
    return [param - lr * update, arrays[1].copy(), m, v]


def state(shape, dtype="float32"):
    param, grad, m, v = np.random.default_rng(0).normal(size=(4, *np.atleast_1d(shape)))
    return [each.astype(dtype) for each in (param, grad, m, v**2)]


async def upload(gpu, arrays):
    return [await gpu.upload(each) for each in arrays]


async def download(gpu, arrays):
    return [await gpu.download(each) for each in arrays]


def assert_close(found, expected):
    for each, wanted in zip(found, expected, strict=True):
        tolerance = TOLERANCE[each.dtype.name]
        np.testing.assert_allclose(each, wanted, rtol=tolerance, atol=tolerance)


@one_loop
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(
    ("op", "decay"),
    [
        (ops.adam_step, {}),
        (ops.adam_step, {"weight_decay": 0.1}),
        (ops.adam_step, {"weight_decay": 0.1, "decoupled": True}),
        (ops.lamb_step, {}),
        (ops.lamb_step, {"weight_decay": 0.1}),
    ],
)
async def test_a_step_matches_the_reference(gpu, op, decay, dtype):
    for shape in [0, 1, 3, 1024, 1025, (37, 271)]:
        host = state(shape, dtype)
        arrays = await upload(gpu, host)
        await op(gpu, *arrays, step=3, **SETTINGS, **decay)
        assert_close(await download(gpu, arrays), reference(op, host, 3, **SETTINGS, **decay))


@one_loop
async def test_lamb_on_more_elements_than_its_grid_covers_at_once(gpu):
    host = state(600_001, "float64")
    arrays = await upload(gpu, host)
    await ops.lamb_step(gpu, *arrays, step=1, **SETTINGS)
    assert_close(await download(gpu, arrays), reference(ops.lamb_step, host, 1, **SETTINGS))


@one_loop
@both_steps
@pytest.mark.parametrize("dtype", TOLERANCE)
async def test_unaligned_slices_give_the_same_bits_and_spare_their_neighbours(gpu, op, dtype):
    for size in (2, 1023, 1024, 3001):
        host, outcomes = state(size, dtype), []
        for offsets in [(0,) * 4, (1,) * 4, (3,) * 4, (0, 1, 0, 0), (1, 2, 3, 0)]:
            padded = [
                np.pad(each, (offset, 5), constant_values=7)
                for each, offset in zip(host, offsets, strict=True)
            ]
            wholes = await upload(gpu, padded)
            slices = [each[offset:-5] for each, offset in zip(wholes, offsets, strict=True)]
            await op(gpu, *slices, step=2, **SETTINGS)
            outcomes.append(await download(gpu, slices))
            for whole, offset in zip(await download(gpu, wholes), offsets, strict=True):
                assert [*whole[:offset], *whole[-5:]] == [7] * (offset + 5)
        assert_close(outcomes[0], reference(op, host, 2, **SETTINGS))
        np.testing.assert_array_equal(outcomes, [outcomes[0]] * len(outcomes))


@both_steps
async def test_steps_of_several_layers_keep_their_order_without_awaits(gpu, op):
    expected = [state(size) for size in (2001, 777)]
    layers = [await upload(gpu, each) for each in expected]
    for step in range(1, 6):
        for layer in layers:
            op(gpu, *layer, step=step, **SETTINGS)
        expected = [reference(op, each, step, **SETTINGS) for each in expected]
    for layer, wanted in zip(layers, expected, strict=True):
        assert_close(await download(gpu, layer), wanted)


@both_steps
async def test_on_a_stream_and_on_host_arrays(gpu, op):
    host = state(101)
    expected = reference(op, host, 1, **SETTINGS)
    async with gpu.stream() as stream:
        await op(stream, *host, step=1, **SETTINGS)
    assert_close(host, expected)


@one_loop
@pytest.mark.parametrize("zeroed", [[0], [1, 2, 3]], ids=["param", "update"])
async def test_lamb_trusts_a_layer_with_a_zero_norm_fully(gpu, zeroed):
    host = state(33)
    for index in zeroed:
        host[index][:] = 0
    expected = reference(ops.adam_step, host, 1, **SETTINGS)
    await ops.lamb_step(gpu, *host, step=1, **SETTINGS)
    assert_close(host, expected)


@one_loop
async def test_a_cancelled_lamb_step_is_all_or_nothing(gpu):
    # Large enough that the CPU device issues the two kernels apart.
    host = state(100_001)
    stepped = await upload(gpu, host)
    await ops.lamb_step(gpu, *stepped, step=1)
    outcomes = {"finished": await download(gpu, stepped), "dropped": host}
    for delay in (0, 0.001, 0.003, 0.01, 0.03):
        arrays = await upload(gpu, host)
        future = ops.lamb_step(gpu, *arrays, step=1)
        await anyio.sleep(delay)
        future.cancel()
        await future.settled()
        np.testing.assert_array_equal(await download(gpu, arrays), outcomes[future.state])


@one_loop
@both_steps
async def test_bad_arguments_are_named_and_change_nothing(gpu, op):
    host = state(8)
    good = dict(zip(["param", "grad", "m", "v"], await upload(gpu, host), strict=True))
    pending = gpu.zeros(8)
    for change, words in [
        ({"gpu": None}, "Pass a Runtime"),
        ({"grad": [0.0] * 8}, "grad is a list"),
        ({"m": pending}, "Await it first"),
        ({"grad": await gpu.zeros(9)}, r"grad has shape \(9,\)"),
        ({"m": await gpu.zeros(8, "f8")}, "m is float64, but param is float32"),
        ({"param": await gpu.zeros(8, "f2")}, "param is float16"),
        ({"v": (await gpu.zeros(16))[::2]}, "v is a strided view"),
        ({"v": good["m"]}, "m is written, but its memory overlaps v"),
        ({"grad": good["param"]}, "overlaps grad"),
        ({"m": np.frombuffer(bytes(32), "f4")}, "m is read-only"),
        ({"step": 0}, "step is 0"),
        ({"step": 1.0}, "step is 1.0"),
        ({"lr": -1}, "lr is -1"),
        ({"lr": 1e300}, "finite float32"),
        ({"lr": "1"}, "lr is '1'"),
        ({"betas": 0.9}, "Pass a pair"),
        ({"betas": (0.9, 1)}, r"betas\[1\] is 1"),
        ({"eps": 0}, "eps is 0"),
        ({"weight_decay": float("nan")}, "weight_decay is nan"),
    ]:
        with pytest.raises(aiogpu.ArgumentError, match=words):
            op(**{"gpu": gpu, **good, "step": 1, **change})
    np.testing.assert_array_equal(await download(gpu, good.values()), host)


def test_the_kernels_compile_for_a_gpu_with_wide_accesses(cp):
    kernels = ops._optimizers._MODULE.ptx("sm_90").split(".entry ")[1:]
    assert len(kernels) == 6
    for kernel in kernels:
        assert kernel.count("ld.global.v4.") + kernel.count("ld.global.v2.") >= 4


@one_loop
@pytest.mark.gpu
@pytest.mark.parametrize("decoupled", [False, True])
@pytest.mark.parametrize("dtype", TOLERANCE)
async def test_adam_matches_pytorch(dtype, decoupled):
    torch = pytest.importorskip("torch")
    start, *grads = (torch.from_numpy(each).cuda() for each in state(10_007, dtype))
    theirs, ours = (torch.nn.Parameter(start.clone()) for _ in range(2))
    m, v = torch.zeros_like(start), torch.zeros_like(start)
    kind = torch.optim.AdamW if decoupled else torch.optim.Adam
    settings = {**SETTINGS, "weight_decay": 0.1}
    optimizer = kind([theirs], **settings)
    async with aiogpu.Runtime("cuda") as gpu:
        for step, grad in enumerate(grads, start=1):
            theirs.grad = grad
            optimizer.step()
            await ops.adam_step(gpu, ours, grad, m, v, step=step, decoupled=decoupled, **settings)
    assert_close([ours.detach().cpu().numpy()], [theirs.detach().cpu().numpy()])


@one_loop
@pytest.mark.gpu
async def test_more_than_two_to_the_31_elements():
    import cupy

    size = 2**31 + 1029
    async with aiogpu.Runtime("cuda") as gpu:
        await gpu.trim()
        if cupy.cuda.runtime.memGetInfo()[0] < 17 * size:
            pytest.skip("needs 37 GB of free device memory")
        arrays = [await gpu.empty(size) for _ in range(4)]
        values = (2.0, 0.5, 0.25, 1.0)
        for op in (ops.adam_step, ops.lamb_step):
            for index, value in enumerate(values):
                await gpu.fill(arrays[index], value)
            await op(gpu, *arrays, step=2, **SETTINGS)
            expected = reference(op, [np.full(2000, value) for value in values], 2, **SETTINGS)
            for part in (slice(2000), slice(-2000, None)):
                assert_close(await download(gpu, [each[part] for each in arrays]), expected)
        arrays.clear()
        await gpu.drain()
        await gpu.trim()
