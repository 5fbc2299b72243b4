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

from aiogpu import Packing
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


async def replay(handle, stream):
    runtime.graphLaunch(handle, stream)  # the raw calls cost a fraction of PyTorch's own
    while runtime.streamQuery(stream):
        await asyncio.sleep(0)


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
        await replay(self._handles[bisect.bisect_left(self._sizes, count)], self._stream)
        return self._output[:count].copy()


class PackedGraphs:
    """Like `Graphs`, with one for each total of tokens. The device works out the positions."""

    def __init__(self, fn, totals, longest, width):
        rows = MAX_BATCH + -(-np.diff(totals, prepend=0).max() // longest)  # some for the padding
        ids = torch.zeros(totals[-1], dtype=torch.int64).pin_memory()
        offsets = torch.zeros(rows + 1, dtype=torch.int32).pin_memory()
        output = torch.zeros(MAX_BATCH, width).pin_memory()
        self._ids, self._offsets, self._output = ids.numpy(), offsets.numpy(), output.numpy()
        self._totals, self._steps = totals, longest * np.arange(1, rows + 1)

        def step(total):
            own_ids, bounds = (
                each.to("cuda", non_blocking=True) for each in (ids[:total], offsets)
            )
            places = torch.arange(total, device="cuda", dtype=torch.int32)
            row_ids = torch.searchsorted(bounds[1:], places, right=True)
            positions = (places - bounds[row_ids]).long()
            result = fn(own_ids, Packing(bounds, row_ids, positions, longest))
            output.copy_(result[:MAX_BATCH], non_blocking=True)

        stream, pool, self._graphs = torch.cuda.Stream(), torch.cuda.graph_pool_handle(), {}
        for total in reversed(totals):
            self._offsets[1:] = self._steps.clip(max=total)
            self._graphs[total] = record(lambda total=total: step(total), stream, pool)
        self._handles = {total: each.raw_cuda_graph_exec() for total, each in self._graphs.items()}
        self._stream = stream.cuda_stream

    async def run(self, rows):
        count, texts = len(rows), [ids[0] for ids, _ in rows]
        used = np.cumsum(list(map(len, texts)), out=self._offsets[1 : count + 1])[-1]
        total = self._totals[bisect.bisect_left(self._totals, used)]
        self._offsets[count + 1 :] = np.minimum(used + self._steps[:-count], total)
        np.concatenate(texts, out=self._ids[:used])
        await replay(self._handles[total], self._stream)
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
        self._start([Graphs(fn, example, sizes) for _ in range(count)])

    def _start(self, sets):
        self._idle, self._waiting, self._tasks = sets, collections.deque(), {}
        self._loop = asyncio.get_running_loop()

    def __call__(self, *arrays):
        future = self._loop.create_future()
        self._waiting.append((arrays, future))
        if self._idle:
            graphs = self._idle.pop()
            self._tasks[graphs] = self._loop.create_task(self._serve(graphs))
        return future

    def _take(self, waiting):
        return [waiting.popleft() for _ in range(min(len(waiting), MAX_BATCH))]

    async def _serve(self, graphs):
        while self._waiting:
            batch = self._take(self._waiting)
            results = await graphs.run([arrays for arrays, _ in batch])
            for (_, future), result in zip(batch, results, strict=True):
                future.set_result(result)
        self._idle.append(graphs)


class PackedBatches(GraphBatches):
    """Sets of graphs for packed texts. An idle set takes as many as fit."""

    def __init__(self, fn, totals, longest, width, count):
        self._most_tokens = totals[-1]
        self._start([PackedGraphs(fn, totals, longest, width) for _ in range(count)])

    def _take(self, waiting):
        batch, room = [], self._most_tokens
        while waiting and len(batch) < MAX_BATCH and (room := room - waiting[0][0][0].size) >= 0:
            batch.append(waiting.popleft())
        return batch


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
