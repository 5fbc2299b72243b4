"""`run` and `run_inline`: any function, with a pooled stream."""

import collections
import contextvars
import os
import threading
import weakref

import anyio
import numpy as np
import pytest
from support.arrays import ints, library_of, listed
from support.holding import keep_queued
from support.kernels import MODULE, affine
from support.polling import until

from aiogpu import Arg, ArgumentError, DependencyError

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["run", "run_inline"])
def run(request, gpu):
    return getattr(gpu, request.param)


def increment(x):
    x += 1


async def test_the_result_is_a_device_array_that_other_work_can_use(gpu, run):
    x = await gpu.upload(ints(4))
    result = await run(lambda x, *, by: x + by, x, by=1)
    gpu.launch(affine, (result, 2, 0, 4), size=4)
    assert await listed(gpu, result) == [2, 4, 6, 8]


async def test_only_run_leaves_the_loops_thread(gpu):
    assert await gpu.run(threading.get_ident) != threading.get_ident()
    assert await gpu.run_inline(threading.get_ident) == threading.get_ident()


async def test_every_keyword_and_the_context_reach_the_function(run):
    request = contextvars.ContextVar("request")
    request.set(7)
    keywords = {"fn": 1, "self": 2, "priority": 3, "after": 4}
    assert await run(lambda **given: (given, request.get()), **keywords) == (keywords, 7)


async def test_arguments_that_are_no_device_arrays_arrive_untouched(gpu, run):
    class Picture:
        @property
        def __array_interface__(self):
            raise AssertionError("this would decode the picture on the loop's thread")

    class ColumnWithGaps:
        def __dlpack__(self, **options):
            raise TypeError("it has missing values")

        __dlpack_device__ = __dlpack__

    circular = [1]
    circular.append(circular)
    values = [np.float32, library_of(gpu).ndarray, np.dtype("f4"), np.array([None]), Picture()]
    values += [np.ma.masked_array([1], [True]), ints(3), b"bytes", circular, {"a": [2]}, print]
    for value in [*values, ColumnWithGaps()]:
        assert await run(lambda given: given, value) is value


@pytest.mark.parametrize("copy", [lambda x: x.get(), lambda x: x.get().reshape(1, 3)[0]])
async def test_what_the_function_copies_to_the_host_is_a_host_array(gpu, run, copy):
    result = await run(copy, await gpu.upload(ints(3)))
    assert type(result) is np.ndarray
    assert await listed(gpu, await gpu.upload(result)) == [0, 1, 2]


async def test_containers_keep_their_types_both_ways(gpu, run):
    pair, x = collections.namedtuple("pair", "x y"), await gpu.upload(ints(3))

    def compute(given):
        assert type(given) is collections.OrderedDict
        return collections.OrderedDict(
            out=pair(given["in"].x + 1, [library_of(gpu).zeros(2, "i4")])
        )

    result = await run(compute, collections.OrderedDict({"in": pair(Arg(x, access="read"), 0)}))
    assert type(result) is collections.OrderedDict
    assert await listed(gpu, result["out"].x) == [1, 2, 3]
    assert await listed(gpu, result["out"].y[0]) == [0, 0]


class NamedTuple(tuple):
    def __new__(cls, name, item):
        self = super().__new__(cls, [item])
        self.name = name
        return self


class NamedList(list):
    def __init__(self, name, item):
        super().__init__([item])
        self.name = name


@pytest.mark.parametrize("named", [NamedTuple, NamedList])
async def test_a_container_may_have_a_constructor_of_its_own(gpu, run, named):
    given = named("x", Arg(await gpu.upload(ints(2)), access="read"))
    result = await run(lambda x: named(x.name, library_of(gpu).array(x[0])), given)
    assert (type(result), result.name, await listed(gpu, result[0])) == (named, "x", [0, 1])


async def test_a_containers_constructor_is_used_if_it_takes_the_items(gpu, run):
    class Frozen(list):
        __setitem__ = None

        def __init__(self, items):
            super().__init__(items)
            self.first = self[0]

    x = await gpu.upload(ints(2))
    assert await run(lambda given: given.first is x, Frozen([Arg(x, access="read")]))


async def test_a_native_tuple_keeps_its_type(gpu, run):
    result = await run(lambda: os.terminal_size([library_of(gpu).zeros(1, "i4"), 2]))
    assert (await listed(gpu, result.columns), result.lines) == ([0], 2)


async def test_an_access_applies_to_every_array_in_a_container(gpu, latch, run):
    x = await gpu.upload(ints(4))
    reading = latch.hold(reads=[x])
    await latch.entered()
    assert await run(lambda given: given["x"][0] is x, Arg({"x": [x]}, access="read"))
    writers = [
        run(len, Arg([x], access="write")),
        run(len, Arg([x])),
        run(len, Arg([Arg(x, access="write")], access="read")),
    ]
    reader = run(len, Arg((x,), access="read"))
    await run(int)
    assert [each.state for each in (reading, *writers, reader)] == ["running", *["queued"] * 4]


async def test_array_arguments_count_as_written_at_any_depth(gpu, latch, run):
    await gpu.load(MODULE)
    x = await gpu.upload(ints(4))
    await run(increment, x)
    latch.hold(reads=[x])
    await latch.entered()
    calls = [run(increment, x), run(lambda given: increment(given["x"][0]), given={"x": [x]})]
    gpu.launch(affine, (x, 2, 0, 4), size=4)
    await run(int)
    assert [each.state for each in calls] == ["queued", "queued"]
    latch.release()
    assert await listed(gpu, x) == [6, 8, 10, 12]


async def test_an_array_marked_as_read_runs_beside_other_readers(gpu, latch, run):
    x = await gpu.upload(ints(4))
    held = latch.hold(reads=[x])
    await latch.entered()
    assert await run(len, Arg(x, access="read")) == 4
    assert held.state == "running"


async def test_an_array_that_a_closure_uses_can_be_declared(gpu, latch, run):
    x = await gpu.upload(ints(4))
    await keep_queued(latch, x)
    future = run(lambda _: len(x), Arg(None, writes=[x]))
    await run(int)
    assert future.state == "queued"
    latch.release()
    assert await future == 4


async def test_an_exception_reaches_the_caller_and_those_who_read_the_output(gpu, latch, run):
    def fail(x):
        raise KeyError("lost")

    x = await gpu.upload(ints(4))
    await keep_queued(latch, x)
    failing, reader = run(fail, x), gpu.download(x)
    latch.release()
    with pytest.raises(KeyError, match="lost"):
        await failing
    with pytest.raises(DependencyError, match=r"run\(fail\)"):
        await reader
    with pytest.raises(RuntimeError, match="StopIteration"):
        await run(next, iter(()))
    assert (failing.state, await listed(gpu, x)) == ("failed", [0, 1, 2, 3])


async def test_what_is_not_a_plain_function_is_refused(run):
    for function in (None, anyio.sleep):
        with pytest.raises(ArgumentError, match="not a plain function"):
            run(function)
    with pytest.raises(ArgumentError, match="take device arrays"):
        run(print, Arg(None, reads=[ints(1)]))


async def test_a_call_that_is_cancelled_while_queued_is_never_made(gpu, latch, run):
    x, calls = await gpu.upload(ints(4)), []
    await keep_queued(latch, x)
    future = run(calls.append, x)
    future.cancel()
    latch.release()
    await gpu.drain()
    assert (future.state, calls) == ("dropped", [])


async def test_a_cancel_returns_at_once_and_the_call_keeps_its_arguments_and_its_turn(gpu):
    began, finish = threading.Event(), threading.Event()

    class Token:
        pass

    def slow(x, token):
        began.set()
        assert finish.wait(10)
        x += 1

    x, token = await gpu.upload(ints(4)), Token()
    future, alive = gpu.run(slow, x, token), weakref.ref(token)
    del token
    assert await anyio.to_thread.run_sync(began.wait, 10)
    with anyio.move_on_after(0):
        await future
    reader = gpu.download(x)
    assert (future.cancelled(), future.state, reader.state) == (True, "running", "queued")
    assert alive() is not None
    finish.set()
    assert (await reader).tolist() == [1, 2, 3, 4]
    await until(lambda: alive() is None)


async def test_calls_run_side_by_side(gpu):
    barrier = threading.Barrier(4, timeout=10)
    futures = [gpu.run(barrier.wait) for _ in range(4)]
    assert sorted([await each for each in futures]) == [0, 1, 2, 3]


async def test_a_function_whose_body_would_run_later_is_refused(run):
    async def coroutine():
        raise AssertionError("it ran")

    def generator():
        yield

    async def async_generator():
        yield

    for function in (generator, async_generator):
        with pytest.raises(ArgumentError, match="not a plain function"):
            run(function)
    with pytest.raises(ArgumentError, match="returned a coroutine"):
        await run(lambda: coroutine())
