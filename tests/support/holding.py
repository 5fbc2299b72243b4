"""Ways to hold work in a known state: running, queued or compiling."""

import contextlib
import threading

import aiogpu
from aiogpu.testing import Latch
from support.kernels import MODULE, ONE_THREAD, nothing
from support.polling import DEADLINE


@contextlib.asynccontextmanager
async def opened(device, **options):
    """A runtime with the kernels loaded, and a latch."""
    async with aiogpu.Runtime(device, **{"close_timeout": 30, **options}) as gpu:
        await gpu.load(MODULE)
        async with Latch(gpu) as latch:
            yield gpu, latch


async def new_latch(gpu, deadline=20):
    """A latch outside any block: it holds until it is released, or for `deadline` seconds."""
    latch = await Latch(gpu, deadline=deadline).__aenter__()
    latch._deadline = DEADLINE  # for `entered`: a short hold may still take long to begin
    return latch


async def hold(latch, **uses):
    """At low priority, so that normal work waits for it on the host and not on its stream."""
    future = latch.hold(priority="low", **uses)
    await latch.entered()
    return future


async def keep_queued(latch, array):
    """Keep work on `array` on the host. Behind a single hold it would be put on the stream."""
    holds = [latch.hold(writes=[array[:1]]), latch.hold(writes=[array[1:]])]
    await latch.entered()
    return holds


async def stays_queued(gpu, *futures):
    """Whether they are still queued once later work has come and gone."""
    await gpu.launch(nothing, **ONE_THREAD)
    return all(future.state == "queued" for future in futures)


@contextlib.contextmanager
def slow_compiler(gpu):
    """Holds every compile until the block ends. Gives their sources, and an event to go on."""
    loader, compiles, go = gpu._engine.device.library.loader, [], threading.Event()
    real = loader.load

    def load(source, names):
        compiles.append(source)
        go.wait(DEADLINE)
        return real(source, names)

    loader.load = load
    try:
        yield compiles, go
    finally:
        del loader.load
        go.set()
