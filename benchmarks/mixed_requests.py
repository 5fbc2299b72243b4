"""For the soak: requests of every kind at once, on any loop, many of which time out."""

import collections
import random

import anyio
import numpy as np

import aiogpu
from benchmarks import kernels

WIDTH, CLIENTS_OF_EACH_KIND, ITEMS = 32, 8, 4
TIMED_SHARE, DELAYED_SHARE, LONGEST_DELAY_NS = 0.3, 0.1, 20_000_000


def twice_plus_one(x):
    return x * 2 + 1


class Requests:
    """Each takes rows, and gives `twice_plus_one` of them."""

    KINDS = ("launch", "lease", "run", "batcher", "pipeline", "captured")

    def __init__(self, gpu, captured):
        self._gpu, self._captured = gpu, captured
        self.batches = aiogpu.Batcher(self._serve_batch, max_size=8, max_wait=0.0002)

    def _delay(self):
        """A lone operation ends within one turn of the loop, where no timeout could reach it."""
        if random.random() > DELAYED_SHARE:
            return []
        duration = random.randrange(LONGEST_DELAY_NS)
        return [self._gpu.launch(kernels.spin, (duration,), grid=1, block=1)]

    async def launch(self, rows, on=None):
        result = rows + 1
        await (on or self._gpu).launch(
            kernels.accumulate, (rows, result, rows.size), size=rows.size, after=self._delay()
        )
        return result

    async def lease(self, rows):
        async with self._gpu.stream() as stream:
            return await self.launch(rows, stream)

    async def run(self, rows):
        gpu = self._gpu
        return await gpu.download(await gpu.run(twice_plus_one, await gpu.upload(rows)))

    async def batcher(self, rows):
        return await self.batches(rows)

    async def _serve_batch(self, items):
        ends = np.cumsum([len(each) for each in items])
        return np.split(await self.launch(np.concatenate(items)), ends[:-1])

    async def pipeline(self, rows):
        gpu = self._gpu
        stages = gpu.upload, self._captured, gpu.download
        async with aiogpu.pipeline(rows[:, None], *stages, max_in_flight=3) as results:
            return np.concatenate([each async for each in results])

    async def captured(self, rows):
        return await self._captured(rows, after=self._delay())


async def client(request, counts, seed, end):
    rng, usual = random.Random(seed), 0.001
    while (start := anyio.current_time()) < end:
        rows = np.arange(rng.randint(1, ITEMS) * WIDTH, dtype="f4").reshape(-1, WIDTH)
        rows += rng.randrange(100_000)
        # Anywhere within the time that such a request takes, so that cancels hit every phase.
        timeout = rng.uniform(0, usual) if rng.random() < TIMED_SHARE else None
        with anyio.move_on_after(timeout) as scope, aiogpu.tag(rng.choice([None, "a", "b"])):
            assert np.array_equal(await request(rows), twice_plus_one(rows))
            usual += (anyio.current_time() - start - usual) / 8
        counts["cancelled" if scope.cancelled_caught else "answered"] += 1
        await anyio.lowlevel.checkpoint()


async def serve(seconds, memory_in_use):
    """The counts for each kind, and the memory in use after a quarter of the time and after all."""
    counts = {kind: collections.Counter() for kind in Requests.KINDS}
    memory = []
    async with aiogpu.Runtime() as gpu:
        await gpu.load(kernels.module)
        captured = await gpu.capture(twice_plus_one, np.ones((1, WIDTH), "f4"), max_batch=16)
        requests = Requests(gpu, captured)
        async with requests.batches:
            for share in (0.25, 0.75):
                end = anyio.current_time() + share * seconds
                async with anyio.create_task_group() as tasks:
                    for seed, kind in enumerate(Requests.KINDS * CLIENTS_OF_EACH_KIND):
                        tasks.start_soon(client, getattr(requests, kind), counts[kind], seed, end)
                await gpu.drain()
                memory.append(memory_in_use(gpu))
        await captured.aclose()
        assert not gpu.pending()
        assert gpu.healthy
    assert all(each["answered"] and each["cancelled"] for each in counts.values()), counts
    return counts, *memory
