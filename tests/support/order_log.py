"""A device array in which kernels record the order that they ran in."""

import numpy as np

import aiogpu
from support.arrays import listed
from support.kernels import ONE_THREAD, append


async def new_log(gpu, capacity):
    return await gpu.upload(np.zeros(capacity + 1, np.int32))


async def read_log(gpu, log):
    count, *entries = await listed(gpu, log)
    return entries[:count]


def note(gpu, log, value, **options):
    """Append to the log without being ordered by it."""
    return gpu.launch(append, (aiogpu.Arg(log, access="none"), value), **ONE_THREAD, **options)
