"""Small arrays, to and from a device."""

import numpy as np


def ints(n):
    """0 to n - 1, on the host."""
    return np.arange(n, dtype="i4")


async def uploaded(gpu, *values):
    return await gpu.upload(np.array(values, "i4"))


async def listed(gpu, array):
    return (await gpu.download(array)).tolist()


def library_of(gpu):
    """What a function given to `run` computes with."""
    if gpu.device == "cpu":
        return np
    import cupy

    return cupy
