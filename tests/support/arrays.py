"""Small arrays, to and from a device."""

import numpy as np

from aiogpu._libraries.cpu_array import CpuArray


def ints(n):
    """0 to n - 1, on the host."""
    return np.arange(n, dtype="i4")


async def uploaded(gpu, *values):
    return await gpu.upload(np.array(values, "i4"))


async def listed(gpu, array):
    return (await gpu.download(array)).tolist()


class OnTheCpuDevice:
    """NumPy, but like CuPy it makes device arrays."""

    ndarray = CpuArray

    def __init__(self, namespace):
        self._namespace = namespace

    def __getattr__(self, name):
        found = getattr(self._namespace, name)
        return found if isinstance(found, type) else OnTheCpuDevice(found)

    def __call__(self, *args, **kwargs):
        args = [each.get() if isinstance(each, CpuArray) else each for each in args]
        return CpuArray(np.asarray(self._namespace(*args, **kwargs)))


NUMPY = OnTheCpuDevice(np)


def library_of(gpu):
    """What a function given to `run` computes with."""
    if gpu.device == "cpu":
        return NUMPY
    import cupy

    return cupy
