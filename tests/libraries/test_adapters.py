"""What each library's adapter says of its arrays, and does for a captured function."""

import pickle

import numpy as np
import pytest
from support.arrays import ints
from support.kernels import add

from aiogpu import ArgumentError
from aiogpu._libraries import CPU, describe, describe_result, library_of

pytestmark = pytest.mark.anyio


@pytest.fixture
def jax(device):
    jax = pytest.importorskip("jax")
    if (jax.default_backend() == "gpu") != (device == "cuda"):
        pytest.skip("needs JAX on this device")
    return jax


def read_only(array):
    view = array[:]
    view.flags.writeable = False
    return view


def test_only_memory_that_nothing_can_write_is_immutable():
    data = bytes(4096)
    for value in (data, memoryview(data)[8:], np.frombuffer(data, "f4").reshape(2, -1)[:, ::2]):
        assert describe(value, CPU).immutable
    unpickled = pickle.loads(pickle.dumps(ints(1024), 4))  # which may write its `bytes`
    for value in (bytearray(4), read_only(ints(4)), unpickled, read_only(unpickled)):
        assert not describe(value, CPU).immutable


async def test_a_wrapped_array_shares_its_memory_under_the_named_dtype(gpu, torch):
    x = await gpu.upload(np.array([0x3F80, 0x4000], "i2"))
    tensor = library_of(torch.ones(1)).wrap(x, "bfloat16")
    assert (tensor.data_ptr(), tensor.tolist()) == (x.data.ptr, [1, 2])
    assert library_of(ints(1)).wrap(x, "int16") is x


async def test_a_result_is_packed_and_on_the_device(gpu, torch):
    x, ordinal = await gpu.upload(ints(6).reshape(2, 3)), gpu._engine.device.target.ordinal
    for whole in (x, torch.from_dlpack(x)):
        assert describe_result(whole, ordinal).address == x.data.ptr
        packed = describe_result(whole.T, ordinal)
        assert (packed.shape, packed.strides, packed.on_device) == ((3, 2), None, True)
    assert [describe_result(each, ordinal) for each in (ints(2), 1.0, b"")] == [None] * 3


async def test_a_jax_array_is_only_read(gpu, jax):
    x, out = jax.numpy.arange(4), ints(4) * 0
    await gpu.launch(add, (x, x, out, 4), size=4)
    assert out.tolist() == [0, 2, 4, 6]
    with pytest.raises(ArgumentError, match="is a JAX array"):
        gpu.launch(add, (out, out, x, 4), size=4)
    assert gpu._engine.device.describe(x).immutable == (gpu.device == "cpu")


async def test_an_eager_function_with_jax_examples_gets_jax_arrays(gpu, jax):
    double = jax.jit(lambda x: x * 2)
    captured = await gpu.capture(double, jax.numpy.ones((1, 4), "i4"), max_batch=4, eager=True)
    futures = [captured(ints(4)[None] + each) for each in range(6)]
    for each, future in enumerate(futures):
        assert (await future).tolist() == [(2 * (ints(4) + each)).tolist()]
