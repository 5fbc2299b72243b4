"""With many graphs, `capture` returns once every size can be served, and records the rest later."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.capturing import affine, closed_gate, rows
from support.polling import until
from support.tasks import results_of

from aiogpu import Axis
from aiogpu._capture.graph import Graph

pytestmark = pytest.mark.anyio

MANY = {"max_batch": 32, "lengths": (4, 8, 12, 16)}
FIRST, ALL = 2 * 4, 7 * 4


@pytest.fixture(autouse=True)
def one_replica(gpu, monkeypatch):
    monkeypatch.setattr(type(gpu._engine.device.arrays), "useful_replicas", 1)


async def assert_serves(captured, wanted=affine):
    await captured(rows(3))  # for which the first graphs are too large
    given = [rows(1 + n % 5, n, width=1 + n % 16) for n in range(40)]
    for x, result in zip(given, await results_of(list(map(captured, given))), strict=True):
        assert_array_equal(result, wanted(x))


async def test_graphs_serve_every_size_before_and_after_the_rest_are_recorded(gpu):
    captured = await gpu.capture(affine, rows(), **MANY)
    first = captured.stats()
    for _ in range(20):
        await captured(rows())
    await gpu.drain()
    assert first.graphs == captured.stats().graphs == FIRST
    await assert_serves(captured)
    await until(lambda: captured.stats().graphs == ALL)
    await assert_serves(captured)
    assert (captured.stats().eager_batches, captured.stats().pinned_bytes) == (
        0,
        first.pinned_bytes,
    )


async def test_a_change_meanwhile_starts_it_all_again(gpu):
    gain = [2]
    captured = await gpu.capture(lambda x: x * gain[0], rows(), **MANY)
    await assert_serves(captured, lambda x: x * 2)
    gain[0] = 3
    await assert_serves(captured, lambda x: x * 3)
    await until(lambda: captured.stats().graphs == FIRST)
    await assert_serves(captured, lambda x: x * 3)
    await until(lambda: captured.stats().graphs == ALL)
    await assert_serves(captured, lambda x: x * 3)


async def test_a_recording_makes_no_call_after_a_change(gpu, torch, latch, monkeypatch):
    model = torch.nn.BatchNorm1d(1).to(gpu.device).eval()
    captured = await gpu.capture(lambda x: model(x[:, None])[:, 0], torch.rand(1, 4), **MANY)

    def record(graph, trials, original=Graph.record):
        model.train()
        original(graph, trials)

    await captured(rows(3))
    monkeypatch.setattr(Graph, "record", record)
    # This starts the recording. It must not run, since a replay on the CPU device is a call.
    captured(rows(3), after=await closed_gate(gpu, latch)).cancel()
    latch.release()
    await until(lambda: model.training and not gpu.pending())
    assert model.num_batches_tracked.item() == 0


async def test_closing_meanwhile_leaves_nothing(gpu):
    captured = await gpu.capture(affine, rows(), **MANY)
    await captured(rows(3)), await captured(rows(3))
    await captured.aclose()
    assert not gpu.pending()
    assert (captured.stats().graphs, gpu.stats().memory.captured) == (0, 0)


async def test_progress_and_a_function_that_writes_wait_for_all(gpu):
    reports, scratch = [], await gpu.zeros((32, 16))

    def with_scratch(x):
        part = scratch[: len(x), : x.shape[1]]
        scratch[...] = 0
        part[...] = x
        return affine(part)

    watched = await gpu.capture(affine, rows(), progress=lambda *n: reports.append(n), **MANY)
    writing = await gpu.capture(with_scratch, rows(), **MANY)
    assert (reports[-1], watched.stats().graphs, writing.stats().graphs) == ((ALL, ALL), ALL, ALL)


async def test_a_packed_function_waits_for_all(gpu):
    totals = Axis(*range(16, 16 * 26, 16), packed=True, longest=16)
    captured = await gpu.capture(lambda x, packing: affine(x), rows(), max_batch=32, lengths=totals)
    assert captured.stats().graphs == 25
    await assert_serves(captured)


async def test_the_first_graphs_go_on_serving_if_the_rest_fail(gpu, monkeypatch, caplog):
    def record(graph, trials, original=Graph.record):
        if graph._sizes[0] == 8:
            raise MemoryError
        original(graph, trials)

    monkeypatch.setattr(Graph, "record", record)
    captured = await gpu.capture(affine, np.ones((1, 4), "f4"), **MANY)
    await assert_serves(captured)
    await until(lambda: "keeps only some of its graphs" in caplog.text)
    await assert_serves(captured)
    assert (captured.stats().graphs, captured.stats().eager_batches) == (FIRST, 0)
