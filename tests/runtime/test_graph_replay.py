"""Steps that are recorded once and replayed with new inputs."""

import gc
import weakref

import anyio
import numpy as np
import pytest
from support.arrays import ints, listed
from support.holding import keep_queued
from support.kernels import MODULE, ONE_THREAD, add, affine, count
from support.polling import until

import aiogpu
from aiogpu import ArgumentError, Copy, RuntimeClosed

pytestmark = pytest.mark.anyio


async def tripler(gpu, n):
    """A graph of x that gives 3 * x + 5, and x."""
    x, y = await gpu.empty(n, "i4"), await gpu.empty(n, "i4")
    steps = [Copy(x, y), affine.bind((y, 2, 0, n), size=n), add.bind((x, y, y, n), size=n)]
    steps += [affine.bind({"x": y, "times": 1, "plus": 1, "n": n}, size=n)] * 5
    return await gpu.record(steps, inputs=[x], outputs=[y, x])


@pytest.mark.parametrize("n", [0, 8, 300_000])
async def test_inputs_and_outputs_may_be_on_the_host_or_the_device(gpu, n):
    graph = await tripler(gpu, n)
    for given in (ints(n), ints(n).astype(">i4")[::-1]):
        y, x = await graph.replay(given)
        np.testing.assert_array_equal(y, 3 * given + 5)
        np.testing.assert_array_equal(x, given)
    out = [await gpu.empty(n, "i4"), await gpu.empty_pinned(n, "i4")]
    results = await graph.replay(await gpu.upload(-ints(n)), out=out)
    assert [id(each) for each in results] == [id(each) for each in out]
    np.testing.assert_array_equal(await gpu.download(out[0]), 5 - 3 * ints(n))
    np.testing.assert_array_equal(out[1], -ints(n))


async def test_recording_runs_nothing_and_each_replay_runs_everything_once(gpu):
    total = await gpu.zeros(1, "i4")
    graph = await gpu.record(count.bind((total,), **ONE_THREAD) for _ in range(300))
    assert await listed(gpu, total) == [0]
    assert [await graph.replay() for _ in range(3)] == [()] * 3
    assert await listed(gpu, total) == [900]
    assert await (await gpu.record([])).replay() == ()


async def test_many_tasks_replay_at_once_among_other_traffic(gpu):
    graph, other, results = await tripler(gpu, 8), await gpu.zeros(8, "i4"), {}

    async def request(number):
        gpu.launch_batch([affine.bind((other, 1, 1, 8), size=8)] * 7)
        results[number] = (await graph.replay(np.full(8, number, "i4")))[0].tolist()

    async with anyio.create_task_group() as tasks:
        for number in range(40):
            tasks.start_soon(request, number)
    assert results == {number: [3 * number + 5] * 8 for number in range(40)}
    assert await listed(gpu, other) == [280] * 8


async def test_a_replay_is_ordered_by_its_inputs_and_by_the_arrays_inside_it(gpu, latch):
    x, weights = await gpu.zeros(4, "i4"), await gpu.zeros(4, "i4")
    graph = await gpu.record([add.bind((x, weights, x, 4), size=4)], inputs=[x], outputs=[x])
    given = await gpu.zeros(4, "i4")
    await keep_queued(latch, weights)
    gpu.fill(weights, 10)
    gpu.fill(given, 1)
    first, cancelled = graph.replay(given), graph.replay(ints(4))
    gpu.fill(given, 2)
    gpu.fill(weights, 20)
    second = graph.replay(given)
    cancelled.cancel()
    latch.release()
    assert [(await each)[0].tolist() for each in (first, second)] == [[11] * 4, [22] * 4]
    assert cancelled.state == "dropped"


async def test_an_input_may_be_one_of_the_graphs_own_arrays(gpu):
    x, y = await gpu.upload(ints(4)), await gpu.upload(10 * ints(4))
    graph = await gpu.record([affine.bind((x, 1, 1, 4), size=4)], inputs=[x, y], outputs=[x, y])
    assert [each.tolist() for each in await graph.replay(x, y)] == [[1, 2, 3, 4], [0, 10, 20, 30]]
    for inputs, out in [
        ((y, x), None),
        ((ints(4), x), None),
        ((x, y), [y, x]),
        ((x, y), [ints(4), x]),
    ]:
        with pytest.raises(ArgumentError, match="overlaps"):
            graph.replay(*inputs, out=out)


@pytest.mark.slow
async def test_a_graph_keeps_its_arrays_and_its_code(gpu):
    module = aiogpu.Module("__global__ void stamp(int* x) { *x = 1; }")
    x = await gpu.zeros(1, "i4")
    graph = await gpu.record([module["stamp"].bind((x,), **ONE_THREAD)] * 4, outputs=[x])
    await gpu.unload(module)
    alive = weakref.ref(x)
    del module, x
    gc.collect()
    future = graph.replay()
    assert alive() is not None
    del graph
    assert (await future)[0].tolist() == [1]
    await until(lambda: alive() is None)


@pytest.mark.slow
async def test_a_graph_runs_neither_old_code_nor_on_old_globals(gpu):
    source = "__constant__ int n = 1; __global__ void stamp(int* x) { *x = n; }"
    module, x = aiogpu.Module(source), await gpu.zeros(1, "i4")
    for change, expected in (
        (lambda: gpu.reload(module, source.replace("1", "2")), 1),
        (lambda: gpu.unload(module), 2),
    ):
        graph = await gpu.record([module["stamp"].bind((x,), **ONE_THREAD)], outputs=[x])
        assert (await graph.replay())[0].tolist() == [expected]
        await change()
        with pytest.raises(aiogpu.AiogpuError, match="Record the graph again"):
            graph.replay()


async def test_a_bad_recording_says_which_step(gpu):
    await gpu.load(MODULE)
    x = await gpu.zeros(4, "i4")
    good = count.bind((x,), **ONE_THREAD)
    for bad, reason in [
        (count.bind((ints(1),), **ONE_THREAD), "is a host array"),
        (count.bind((x,)), "give either size="),
        (Copy(x, x[:2]), "cannot copy"),
        (Copy(ints(4), x), "source is a host array"),
        (print, "expected kernel.bind"),
    ]:
        with pytest.raises(ArgumentError, match=f"record: step 1: .*{reason}"):
            await gpu.record([good, bad])
    for steps, arrays, reason in [
        (good, {}, "pass a list"),
        ([good], {"inputs": x}, "must be a list"),
        ([good], {"outputs": [ints(4)]}, "output 0 is a host array"),
        ([good], {"inputs": [x, x[1:]]}, "input 1 overlaps input 0"),
    ]:
        with pytest.raises(ArgumentError, match=reason):
            await gpu.record(steps, **arrays)


async def test_a_bad_replay_is_refused_and_harms_nothing(device):
    async with aiogpu.Runtime(device) as gpu:
        graph = await tripler(gpu, 4)
        for inputs, out, reason in [
            ((), None, "has 1 inputs and 2 outputs, but got 0 and 2"),
            ((ints(5),), None, "input 0: cannot copy"),
            (([0] * 4,), None, "input 0 has type list"),
            ((ints(4),), ints(4), "out must be a list"),
            ((ints(4),), [ints(4), bytes(16)], "output 1 is read-only"),
        ]:
            with pytest.raises(ArgumentError, match=reason):
                graph.replay(*inputs, out=out)
        assert (await graph.replay(ints(4)))[0].tolist() == [5, 8, 11, 14]
    with pytest.raises(RuntimeClosed):
        graph.replay(ints(4))
