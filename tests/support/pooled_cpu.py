"""Gives the CPU device a GPU's rules for memory, so that tests without a GPU see those bugs too.

Every runtime shares one pool. A freed block is scribbled on, and is the next to be handed out.
Only a cached block can be had on the loop's thread, and only arrays may be dropped there.
"""

import collections
import dataclasses
import math
import weakref

import numpy as np

from aiogpu._devices.cpu.device import CpuDevice, CpuMemory
from aiogpu._devices.cuda.device import CudaDevice
from aiogpu._libraries.cpu_array import CpuArray

_SCRIBBLE = 0xA5


class PooledMemory(CpuMemory):
    def __init__(self):
        super().__init__()
        self._free = collections.defaultdict(list)
        self._driver = CpuMemory()

    def allocate_cached(self, shape, dtype):
        with self._lock:
            free = self._free[math.prod(shape) * dtype.itemsize]
            return self._lend(free.pop(), shape, dtype) if free else None

    def allocate(self, shape, dtype):
        with self._lock:
            nbytes = math.prod(shape) * dtype.itemsize
            if not self._free[nbytes]:
                self._driver._set_limit(self._limit)
                if (
                    self._limit is not None
                    and self._driver.stats(False).in_use + nbytes > self._limit
                ):
                    self.trim()
                self._free[nbytes].append(self._driver.allocate((nbytes,), np.dtype("u1"))._values)
            return self.allocate_cached(shape, dtype)

    def trim(self):
        self._free.clear()

    def stats(self, reset):
        stats = super().stats(reset)
        return dataclasses.replace(stats, cached=self._driver.stats(False).in_use - stats.in_use)

    def _lend(self, block, shape, dtype):
        loan = np.frombuffer(memoryview(block), np.uint8)  # which every view has for its base
        self._count(block.nbytes, 0)
        weakref.finalize(loan, self._take_back, block).atexit = False
        return CpuArray(np.ndarray(shape, dtype, loan))

    def _take_back(self, block):
        block[...] = _SCRIBBLE
        self._free[block.nbytes].append(block)
        self._count(-block.nbytes, 0)


def drops_freely(device, value):
    return isinstance(value, CpuArray) or CudaDevice.drops_freely(device, value)


def pool_the_cpu_device(monkeypatch):
    pool = PooledMemory()
    monkeypatch.setattr("aiogpu._devices.cpu.device.CpuMemory", lambda: pool)
    monkeypatch.setattr(CpuDevice, "drops_freely", drops_freely)
