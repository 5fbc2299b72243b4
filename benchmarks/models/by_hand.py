"""The ways to serve a function without aiogpu. None checks, orders or cancels anything."""

import asyncio
import bisect
import collections
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import torch
from cupy.cuda import runtime

from benchmarks import harness
from benchmarks.models.workloads import MAX_BATCH, plain_call


def record(step, stream, pool=None):
    with torch.cuda.stream(stream):
        step()  # the warm-up
        stream.synchronize()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        step()
        graph.capture_end()
    return graph


class Graphs:
    """A stream, pinned buffers, and for each size a graph that includes its copies."""

    def __init__(self, fn, example, sizes):
        def pinned(row):
            return torch.from_numpy(row.repeat(sizes[-1], 0)).pin_memory()

        inputs, output = list(map(pinned, example)), pinned(plain_call(fn, [example]))

        def step(rows):
            result = fn(*(each[:rows].to("cuda", non_blocking=True) for each in inputs))
            output[:rows].copy_(result, non_blocking=True)

        stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._graphs = [record(lambda n=n: step(n), stream, pool) for n in reversed(sizes)]
        self._handles = [each.raw_cuda_graph_exec() for each in reversed(self._graphs)]
        self._sizes, self._stream = sizes, stream.cuda_stream
        self._inputs, self._output = [each.numpy() for each in inputs], output.numpy()

    async def run(self, rows):
        count = len(rows)
        for buffer, column in zip(self._inputs, zip(*rows, strict=True), strict=True):
            np.concatenate(column, out=buffer[:count])
        # The raw calls cost a fraction of PyTorch's own.
        runtime.graphLaunch(self._handles[bisect.bisect_left(self._sizes, count)], self._stream)
        while runtime.streamQuery(self._stream):
            await asyncio.sleep(0)
        return self._output[:count].copy()


class Copies:
    """A graph of one row for each copy. Callers queue for an idle one."""

    def __init__(self, fn, example, count):
        self._idle = asyncio.Queue()
        for _ in range(count):
            self._idle.put_nowait(Graphs(fn, example, [1]))

    async def __call__(self, *arrays):
        graphs = await self._idle.get()
        result = await graphs.run([arrays])
        self._idle.put_nowait(graphs)
        return result


class GraphBatches:
    """Sets of graphs of 1, 2, 4 ... 64 rows. An idle set takes whatever waits, at once."""

    def __init__(self, fn, example, count):
        sizes = [1 << shift for shift in range(MAX_BATCH.bit_length())]
        self._idle = [Graphs(fn, example, sizes) for _ in range(count)]
        self._waiting, self._tasks = collections.deque(), {}
        self._loop = asyncio.get_running_loop()

    def __call__(self, *arrays):
        future = self._loop.create_future()
        self._waiting.append((arrays, future))
        if self._idle:
            graphs = self._idle.pop()
            self._tasks[graphs] = self._loop.create_task(self._serve(graphs))
        return future

    async def _serve(self, graphs):
        while waiting := self._waiting:
            batch = [waiting.popleft() for _ in range(min(len(waiting), MAX_BATCH))]
            results = await graphs.run([arrays for arrays, _ in batch])
            for (_, future), result in zip(batch, results, strict=True):
                future.set_result(result)
        self._idle.append(graphs)


class BareReplays:
    """Full batches, back to back on one stream, with no callers and no copies."""

    def __init__(self, fn, example):
        inputs = [torch.from_numpy(each.repeat(MAX_BATCH, 0)).cuda() for each in example]
        self._inputs, self._stream = inputs, torch.cuda.Stream()
        self._graph = record(lambda: fn(*inputs), self._stream)

    def measure(self, replays):
        start, cpu_start = harness.clock(), time.process_time()
        with torch.cuda.stream(self._stream):
            for _ in range(replays):
                self._graph.replay()
        self._stream.synchronize()
        elapsed, cpu = harness.clock() - start, time.process_time() - cpu_start
        return {"requests_per_s": replays * MAX_BATCH / elapsed, "cpu_percent": cpu / elapsed * 100}


class Batched:
    """The `batched` package around plain calls. One thread makes them, and so keeps its plans."""

    def __init__(self, fn):
        self._fn, self._thread = fn, ThreadPoolExecutor(1)

    async def __aenter__(self):
        from batched.aio import AsyncBatchProcessor

        async def call_batch(rows):
            return list(await loop.run_in_executor(self._thread, plain_call, self._fn, rows))

        loop = asyncio.get_running_loop()
        processor = AsyncBatchProcessor(call_batch, batch_size=MAX_BATCH, timeout_ms=1)
        self._processor = processor
        return lambda *arrays: processor(arrays)

    async def __aexit__(self, *_):
        # It has no way to close, and its polling task would run beside the other contenders.
        self._processor._task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._processor._task


def synchronized(fn, example):
    """CuPy on the loop's thread, which the download blocks."""
    on_device = cupy.asarray(example)

    async def call(array):
        on_device.set(array)
        return fn(on_device).get()

    return call
