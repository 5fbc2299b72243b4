"""The same handlers in plain CuPy.

Each request borrows a non-blocking stream with pinned and device buffers, all made in advance, so
nothing is allocated and only the way of waiting differs. None of these is safe to cancel.
"""

import asyncio
import math

import cupy
import cupyx
import numpy as np
from cupy.cuda.runtime import memcpyAsync, memcpyDeviceToHost, memcpyHostToDevice

from benchmarks.service.workload import AFFINE, CONNECTIONS, HEIGHT, VALUES, WIDTH
from examples.service import images, pipeline

BLOCK = 256


class Slot:
    def __init__(self, shape, dtype, device_arrays):
        self.stream = cupy.cuda.Stream(non_blocking=True)
        # A thread that waits for a blocking event sleeps rather than spins.
        self.event = cupy.cuda.Event(block=True, disable_timing=True)
        self.host = cupyx.empty_pinned(shape, dtype)
        self.device = tuple(cupy.empty(shape, dtype) for _ in range(device_arrays))
        host, size, stream = self.host.ctypes.data, self.host.nbytes, self.stream.ptr
        self.up = (self.device[0].data.ptr, host, size, memcpyHostToDevice, stream)
        self.down = (host, self.device[1].data.ptr, size, memcpyDeviceToHost, stream)

    def decode(self, body):
        pixels, kind = images.decode(body)
        self.host[...] = pixels
        return kind


async def blocking(slot):
    slot.stream.synchronize()


async def to_thread(slot):
    slot.event.record(slot.stream)
    await asyncio.to_thread(slot.event.synchronize)


async def polling(slot):
    while not slot.stream.done:
        await asyncio.sleep(0)


class ByHand:
    def __init__(self, wait, kernels, slots):
        self.wait = wait
        self.affine, self.blur, self.ink = kernels
        self.small_slots, self.large_slots = slots

    async def light(self, body):
        slot = self.small_slots.pop()
        slot.host[:] = np.frombuffer(body, np.float32)
        memcpyAsync(*slot.up)
        self.affine((1,), (VALUES,), slot.device, stream=slot.stream)
        memcpyAsync(*slot.down)
        await self.wait(slot)
        reply = slot.host.tobytes()
        self.small_slots.append(slot)
        return reply

    async def image(self, body):
        slot = self.large_slots.pop()
        kind = await asyncio.to_thread(slot.decode, body)
        pixels, first, second = slot.device
        width, height, zero, one = map(np.int32, (WIDTH, HEIGHT, 0, 1))
        geometry = (math.ceil(WIDTH * HEIGHT / BLOCK),), (BLOCK,)
        memcpyAsync(*slot.up)
        self.blur(*geometry, (pixels, first, width, height, one, zero), stream=slot.stream)
        self.blur(*geometry, (first, second, width, height, zero, one), stream=slot.stream)
        self.ink(*geometry, (second, pixels, first, width, height), stream=slot.stream)
        memcpyAsync(*slot.down)
        await self.wait(slot)
        reply = await asyncio.to_thread(images.encode, slot.host, kind)
        self.large_slots.append(slot)
        return reply


def versions():
    raw = cupy.RawModule(code=pipeline.SOURCE.read_text() + AFFINE)
    # `kernel` is the bare function, which spares a look-up at each launch.
    kernels = [raw.get_function(name).kernel for name in ("affine", "blur", "ink")]
    slots = (
        [Slot((VALUES,), np.float32, 2) for _ in range(CONNECTIONS["light"])],
        [Slot((HEIGHT, WIDTH, 4), np.uint8, 3) for _ in range(CONNECTIONS["image"])],
    )
    return {wait.__name__: ByHand(wait, kernels, slots) for wait in (blocking, to_thread, polling)}
