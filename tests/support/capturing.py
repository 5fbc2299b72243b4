"""Functions to capture. They use only what NumPy, CuPy and PyTorch share."""

import threading
import weakref

import anyio
import numpy as np

from support.holding import keep_queued
from support.polling import DEADLINE

WIDTH = 4
_counters = []


class UnseenEvent(threading.Event):
    """Setting an ordinary event would be a change to the state of a function that reads it."""

    __module__ = "aiogpu"


def rows(count=1, start=0, width=WIDTH):
    """No two elements are equal, and none is zero."""
    return np.arange(start + 1, start + 1 + count * width, dtype="f4").reshape(count, width)


def affine(x):
    return x * 2 + 1


def masked_mean(x, mask):
    return (x * mask).sum(1) / mask.sum(1).clip(1)


def row_sums(x, packing):
    """Of a packed array. It goes by all three arrays of the `Packing`."""
    offsets = packing.offsets
    places = offsets[packing.row_ids] + packing.positions
    is_inside = (offsets[:-1, None] <= places) & (places < offsets[1:, None])
    return (is_inside[(..., *[None] * (x.ndim - 1))] * x).sum(1)


async def numbering(gpu):
    """A function that tells each row the number of its batch. It needs `check=False`.

    Its counter is out of the capture's sight, since calls with state would share no batch.
    """
    _counters.append(await gpu.zeros(1))
    counter = weakref.ref(_counters[-1])

    def number(x):
        counter()[...] += 1
        return x[:, 0] * 0 + counter()

    return number


async def replays(captured, *args, **kwargs):
    """Whether a graph serves this call, which must be the only one pending."""
    before = captured.stats().eager_batches
    await captured(*args, **kwargs)
    return captured.stats().eager_batches == before


async def call_until_replayed(captured, *args, **kwargs):
    """Returns the first result that came from a graph."""
    with anyio.fail_after(DEADLINE):
        while True:
            before = captured.stats().eager_batches
            result = await captured(*args, **kwargs)
            if captured.stats().eager_batches == before:
                return result
            await anyio.sleep(0.001)


async def closed_gate(gpu, latch):
    """For `after=`: futures that keep calls on the host, and free them all at one moment."""
    return await keep_queued(latch, await gpu.zeros(2, "i4"))


async def open_gate(gpu, latch):
    await gpu.run(int)  # by now the pump has seen every earlier call
    latch.release()
