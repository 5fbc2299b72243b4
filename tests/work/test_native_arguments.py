"""`Arg` and PyTorch's tensors bind in native code, with the rules that Python has."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
from support.arrays import ints, listed
from support.holding import keep_queued
from support.kernels import MODULE, ONE_THREAD, add, address_of, affine, gather, saxpy

from aiogpu import Arg, ArgumentError
from aiogpu._pump._native import Work

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def torch(gpu):
    """With the runtime's device as its default."""
    torch = pytest.importorskip("torch", minversion="2.10")
    await gpu.load(MODULE)
    with torch.device(gpu.device):
        yield torch


def binds_natively(gpu, kernel, *args):
    return Work("test").bind_all(gpu.device, (kernel.bind(args, **ONE_THREAD),)) is not None


def test_an_arg_is_the_same_frozen_value_however_it_is_made():
    arrays = [ints(1)]
    native = Arg(1, access="read", strided=True, reads=arrays)
    slow = Arg(value=1, access="read", strided=True, reads=arrays)
    arrays.clear()
    for each in (native, copy.copy(native), pickle.loads(pickle.dumps(native))):
        assert repr(each) == repr(slow)
    with pytest.raises(dataclasses.FrozenInstanceError):
        native.value = 2
    for make in (Arg, lambda: Arg(1, 2), lambda: Arg(1, value=1), lambda: Arg(1, read=[])):
        with pytest.raises(TypeError):
            make()


async def test_each_form_of_arg_binds_natively(gpu):
    await gpu.load(MODULE)
    x = await gpu.upload(ints(8))
    for each in [
        *(Arg(x, access=access) for access in (None, "read", "write", "atomic", "none")),
        Arg(x[::-2], strided=True),
        Arg(x[:1], reads=[x], writes=[x[::2]]),
        Arg(ints(4), access="read"),
    ]:
        assert binds_natively(gpu, affine, each, Arg(2), 0, 1), each


async def test_an_unpickled_array_binds_natively_and_one_with_many_axes_in_python(gpu):
    await gpu.load(MODULE)
    unpickled, deep = pickle.loads(pickle.dumps(ints(2))), ints(2).reshape(2, *[1] * 8)
    for host, is_native in ((unpickled, True), (deep, False)):
        assert binds_natively(gpu, affine, host, 2, 1, 2) == is_native
        await gpu.launch(affine, (host, 2, 1, 2), size=2)
        assert host.ravel().tolist() == [1, 3]


async def test_tensors_bind_natively_and_give_the_same_results(gpu, torch):
    x, y = torch.arange(4.0), torch.nn.Parameter(torch.ones(6))
    for target in (y, y[2:], Arg(y, access="write")):
        assert binds_natively(gpu, saxpy, 2.0, x, target, 4)
        await gpu.launch(saxpy, (2.0, x, target, 4), size=4)
    assert y.tolist() == [1, 5, 9, 15, 5, 7]
    for dtype in (torch.bfloat16, torch.bool, torch.complex64):
        assert binds_natively(gpu, address_of, torch.ones(2, dtype=dtype), np.zeros(1, "u8"))

    table, out = torch.arange(8, dtype=torch.int32), np.zeros(4, "i4")
    await gpu.launch(gather, (Arg(table[1::2], strided=True), 2, out, 4), size=4)
    assert out.tolist() == [1, 3, 5, 7]


async def test_a_tensor_whose_memory_is_not_its_values_is_refused(gpu, torch):
    y = torch.zeros(1)
    for x, reason in [
        (torch.ones(1, dtype=torch.float64), r"Convert it with x.to\(torch.float32\)"),
        (torch.ones(1, dtype=torch.int32), "is an int32 array"),
        (torch.ones(1, dtype=torch.complex64).conj().imag, "neg"),
        (torch.ones(1).to_sparse(), "(?i)sparse"),
        (torch.ones(1, device="meta"), "meta"),
    ]:
        with pytest.raises(ArgumentError, match=reason):
            gpu.launch(saxpy, (2.0, x, y, 1), size=1)
    conjugated = torch.ones(1, dtype=torch.complex64).conj()
    with pytest.raises(ArgumentError, match="conj"):
        gpu.launch(address_of, (conjugated, np.zeros(1, "u8")), size=1)


async def test_a_tensors_memory_outlives_the_tensor_and_its_pointing_elsewhere(gpu, torch, latch):
    out, x = await gpu.zeros(4, "i4"), torch.arange(4, dtype=torch.int32)
    # Beforehand, since loading PyTorch's kernels would wait for the latch.
    y, elsewhere = x + 1, torch.full((4,), -1, dtype=torch.int32)
    await keep_queued(latch, out)
    gpu.launch(add, (x, y, out, 4), size=4)
    x.set_(elsewhere)
    del y
    reusers = [torch.full((4,), -1, dtype=torch.int32) for _ in range(20)]
    latch.release()
    assert (await listed(gpu, out), len(reusers)) == ([1, 3, 5, 7], 20)


async def test_a_launch_from_inside_binding_harms_neither(gpu, torch):
    counter, futures = await gpu.zeros(1, "i4"), []

    class Launching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            futures.append(gpu.launch(affine, (counter, 1, 1, 1), size=1))
            return function(*args, **(kwargs or {}))

    x = torch.ones(2, dtype=torch.int32)
    with Launching():
        outer = gpu.launch(affine, (x, 3, 0, 2), size=2)
    await outer
    assert futures
    assert (x.tolist(), await listed(gpu, counter)) == ([3, 3], [len(futures)])
