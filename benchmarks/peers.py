"""The ways to await a CuPy stream by hand. Streams and events are made ahead and reused."""

import asyncio

import cupy

STREAMS = 32


def make_streams(count=STREAMS):
    return [cupy.cuda.Stream(non_blocking=True) for _ in range(count)]


class Events(list):
    def __init__(self, *, block=False):
        self._block = block

    def record(self, stream):
        event = self.pop() if self else cupy.cuda.Event(block=self._block, disable_timing=True)
        event.record(stream)
        return event


async def blocking(stream):
    stream.synchronize()


def polling(interval):
    events = Events()

    async def wait(stream):
        event = events.record(stream)
        while not event.done:
            await asyncio.sleep(interval)
        events.append(event)

    return wait


def in_thread(*, block):
    events = Events(block=block)

    async def wait(stream):
        event = events.record(stream)
        await asyncio.to_thread(event.synchronize)
        events.append(event)

    return wait


async def callback(stream):
    loop = asyncio.get_running_loop()
    done = loop.create_future()
    stream.launch_host_func(lambda _: loop.call_soon_threadsafe(done.set_result, None), None)
    await done


def all_waits():
    return {
        "blocking": blocking,
        "poll_0": polling(0),
        "poll_1ms": polling(0.001),
        "thread_spinning": in_thread(block=False),
        "thread_blocking": in_thread(block=True),
        "callback": callback,
    }
