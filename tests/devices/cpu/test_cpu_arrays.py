"""The CPU device's arrays accept and refuse what CuPy's do, so each test runs on both."""

import json
import pickle
import weakref

import numpy as np
import pytest
from support.arrays import ints, listed
from support.holding import keep_queued
from support.kernels import MODULE, ONE_THREAD, affine, put
from support.polling import until

import aiogpu
from aiogpu import ops

pytestmark = pytest.mark.anyio

REFUSED = [
    "np.asarray(x)",
    "np.array([x, x])",
    "np.ascontiguousarray(x)",
    "memoryview(x)",
    "x + host",
    "host * x",
    "x == host",
    "x + [1, 2, 3, 4]",
    "x + np.array(1)",
    "np.add(x, 1, out=host)",
    "np.concatenate([x, host])",
    "np.where(host > 1, x, 0)",
    "host.__iadd__(x)",
    "host.__setitem__(slice(None), x)",
    "host[x]",
    "x.__setitem__(slice(None), host)",
    "x.__setitem__(..., [1, 2, 3, 4])",
    "x.set(host.astype('f4'))",
    "x.set(host[:2])",
    "x.astype(object)",
    "x.ctypes",
    "json.dumps(x.sum())",
    "range(x[1])",
    "bool(x)",
    "len(x[0])",
    "hash(x[0])",
]
ACCEPTED = [
    "x * 2 + x",
    "np.float32(2) * x",
    "-x // 2 < 0",
    "x.sum()",
    "x[1]",
    "x[x > 1]",
    "x[host[::-1]]",
    "x[[0, 2]]",
    "x.reshape(2, 2).T[None, ..., 0]",
    "np.sqrt(x * x)",
    "np.add.reduce(x)",
    "np.concatenate([x, x])",
    "np.split(x, 2)[1]",
    "np.divmod(x, 3)[1]",
    "np.zeros_like(x)",
    "np.zeros_like(x, shape=2)",
    "x.__iadd__(1)",
    "x.__setitem__(slice(2), x[2:]) or x",
    "x.__setitem__(slice(2), 7) or x",
    "x.__setitem__([0, 1], host[2:]) or x",
    "x[1, ...].fill(9) or x",
    "list(x)[2]",
    "pickle.loads(pickle.dumps(x))",
]
ON_THE_HOST = [
    "x.tolist()",
    "(x.shape, x.dtype.name, x.nbytes, len(x), x.flags.c_contiguous)",
    "(int(x[1]), float(x.mean()), bool(x.any()), x[2].item())",
    "f'{x} {x.mean():.2f}'",
]


@pytest.fixture
def anyio_backend():
    return "asyncio"


def evaluate(expression, x):
    return eval(expression, {"np": np, "json": json, "pickle": pickle, "x": x, "host": ints(4)})


@pytest.mark.parametrize("expression", REFUSED)
async def test_what_cupy_refuses(gpu, expression):
    x = await gpu.upload(ints(4))
    with pytest.raises(
        (AttributeError, BufferError, IndexError, RuntimeError, TypeError, ValueError)
    ):
        await gpu.run(evaluate, expression, x)


@pytest.mark.parametrize("expression", ACCEPTED)
async def test_what_stays_on_the_device(gpu, expression):
    x = await gpu.upload(ints(4))
    result = await gpu.run(evaluate, expression, x)
    assert type(result) is type(x)
    assert await listed(gpu, result) == evaluate(expression, ints(4)).tolist()


@pytest.mark.parametrize("expression", ON_THE_HOST)
async def test_what_comes_to_the_host(gpu, expression):
    x = await gpu.upload(ints(4))
    assert await gpu.run(evaluate, expression, x) == evaluate(expression, ints(4))


async def test_numpy_makes_host_arrays_inside_run(gpu):
    def compute(x):
        x.set(2 * ints(4))
        return x.get() * 2, np.ones(2), isinstance(x, np.ndarray)

    doubled, ones, is_numpy = await gpu.run(compute, await gpu.zeros(4, "i4"))
    assert (type(doubled), type(ones), is_numpy) == (np.ndarray, np.ndarray, False)
    assert doubled.tolist() == [0, 4, 8, 12]


async def test_kernels_take_views_in_order_and_keep_them_alive(gpu, latch):
    await gpu.load(MODULE)
    x = await gpu.upload(ints(4))
    await keep_queued(latch, x)
    view = x[:]
    future, alive = gpu.launch(affine, (view, 10, 0, 4), size=4), weakref.ref(view)
    gpu.launch(put, (x[1], 7), **ONE_THREAD)
    del view
    assert (future.state, alive() is None) == ("queued", False)
    latch.release()
    assert await listed(gpu, await gpu.copy(x)) == [0, 7, 20, 30]
    del future
    await until(lambda: alive() is None)


async def test_an_element_is_no_scalar_argument(gpu):
    x = await gpu.upload(ints(4))
    with pytest.raises(aiogpu.ArgumentError, match="'value'"):
        await gpu.launch(put, (x, x[1]), **ONE_THREAD)


@pytest.mark.slow
async def test_the_ops_take_these_arrays():
    async with aiogpu.Runtime("cpu") as gpu:
        a = await gpu.upload(np.eye(2, dtype="f4") * 3)
        product = await ops.gemm(gpu, a, a)
        assert await listed(gpu, product) == [[9, 0], [0, 9]]
        await ops.adam_step(gpu, product, a, np.zeros_like(a), np.zeros_like(a), step=1, lr=1.0)
        np.testing.assert_allclose(await gpu.download(product), [[8, 0], [0, 8]], atol=1e-5)
