"""Fixtures for testing modules below the runtime: a library, and a way to call its functions."""

import ctypes
from pathlib import Path

import numpy as np
import pytest
from support.cpu_harness import call

from aiogpu._devices.cpu.loader import CpuLoader
from aiogpu._devices.cuda import driver
from aiogpu._devices.cuda.loader import CudaLoader
from aiogpu._devices.library import Library
from aiogpu._providers.registry import as_kernel
from aiogpu._work.values import pack_value


class Rig:
    """A library whose loads are recorded, and which can run a function on one block."""

    def __init__(self, loader):
        self.properties, self._backend = loader.properties, loader
        self.key = "cpu" if isinstance(loader, CpuLoader) else "cuda"
        self.loads = []
        self.before_load = lambda: None
        self.library = Library(self)

    def load(self, source, names):
        self.loads.append(tuple(names))
        self.before_load()
        return self._backend.load(source, names)

    def signature(self, source, name):
        return self._backend.signature(source, name)

    def answer(self, kernel, *values):
        """What a kernel writes to its first parameter, an int*."""
        out = np.zeros(1, np.int32)
        self.run(self.library.function(as_kernel(kernel)), out, *values)
        return int(out[0])

    def run(self, function, *values, threads=1, shared=0):
        if self.key == "cpu":
            self._launch(function, values, threads, shared)
            return
        import cupy

        staged = [cupy.asarray(v) if isinstance(v, np.ndarray) else v for v in values]
        self._launch(function, staged, threads, shared)
        for host, device in zip(values, staged, strict=True):
            if isinstance(host, np.ndarray):
                host[...] = device.get()

    def _launch(self, function, values, threads, shared):
        packed = map(_pack, function.signature.parameters, values)
        buffers = [ctypes.create_string_buffer(data, len(data)) for data in packed]
        assert len(buffers) == len(function.signature.parameters) == len(values)
        pointers = (ctypes.c_void_p * len(buffers))(*map(ctypes.addressof, buffers))
        if self.key == "cpu":
            call(function, pointers, block=threads, shared=shared)
        else:
            geometry = (1, 1, 1, threads, 1, 1, shared)
            driver.call(
                "cuLaunchKernel", function.handle, *geometry, 0, ctypes.addressof(pointers), 0
            )
            driver.call("cuCtxSynchronize")


def _pack(parameter, value):
    if isinstance(value, np.ndarray):
        return value.ctypes.data.to_bytes(8, "little")
    if hasattr(value, "__cuda_array_interface__"):
        return value.data.ptr.to_bytes(8, "little")
    return pack_value(parameter, value)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def rig(request):
    return request.getfixturevalue(f"{request.param}_rig")


@pytest.fixture
def cpu_rig():
    return Rig(CpuLoader())


@pytest.fixture
def cuda_rig():
    return Rig(CudaLoader(0))


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def fixtures():
    return Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AIOGPU_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
