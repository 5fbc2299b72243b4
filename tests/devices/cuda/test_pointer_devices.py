"""With several GPUs, the driver is asked which one an exported pointer is on."""

import types

import numpy as np
import pytest

from aiogpu._devices.cuda import interop
from aiogpu._work.values import Mismatch

pytestmark = pytest.mark.gpu


def test_an_interface_is_checked_against_the_runtimes_gpu(monkeypatch):
    import cupy

    def exported(address):
        interface = {"data": (address, False), "shape": (4,), "typestr": "<f4", "version": 3}
        return types.SimpleNamespace(__cuda_array_interface__=interface)

    on_gpu, on_host = cupy.zeros(4, "f4"), np.zeros(4, "f4")
    assert interop._several_gpus() == (cupy.cuda.runtime.getDeviceCount() > 1)
    monkeypatch.setattr(interop, "_several_gpus", lambda: True)
    assert interop.describe(exported(on_gpu.data.ptr), 0).shape == (4,)
    with pytest.raises(Mismatch, match="is on cuda:0, but this runtime is on cuda:1"):
        interop.describe(exported(on_gpu.data.ptr), 1)
    with pytest.raises(Mismatch, match="does not point to device memory"):
        interop.describe(exported(on_host.ctypes.data), 0)
