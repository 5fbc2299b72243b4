import asyncio
import contextvars
import gc
import random
import weakref

import anyio
import numpy as np
import pytest
from support.polling import until

import aiogpu
from aiogpu import Batcher

pytestmark = pytest.mark.anyio

NEVER = 3600
square = aiogpu.Module("""
extern "C" __global__ void square(long long* x, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] *= x[i];
}""")["square"]


class Negate:
    """A batch function that records its batches and can be held shut."""

    def __init__(self, held=False):
        self.batches, self.gate = [], anyio.Event()
        if not held:
            self.gate.set()

    async def __call__(self, items):
        self.batches.append(list(items))
        with anyio.fail_after(20):
            await self.gate.wait()
        return [-item for item in items]


class Callers:
    """Concurrent calls, each of which can be cancelled alone."""

    def __init__(self, group, batcher):
        self.group, self.batcher, self.outcomes, self.scopes = group, batcher, {}, {}

    async def start(self, items):
        for item in items:
            self.scopes[item] = anyio.CancelScope()
            self.group.start_soon(self._call, item)
        await anyio.wait_all_tasks_blocked()

    async def _call(self, item):
        with self.scopes[item]:
            try:
                self.outcomes[item] = await self.batcher(item)
            except Exception as error:
                self.outcomes[item] = error


async def call_all(batcher, items):
    with anyio.fail_after(20):
        async with anyio.create_task_group() as group:
            callers = Callers(group, batcher)
            await callers.start(items)
    return [callers.outcomes[item] for item in items]


async def test_full_batches_do_not_wait():
    fn = Negate()
    async with Batcher(fn, max_size=4, max_wait=NEVER) as batcher:
        assert await call_all(batcher, range(12)) == [-i for i in range(12)]
    assert [len(batch) for batch in fn.batches] == [4, 4, 4]


@pytest.mark.parametrize("max_wait", [0, 0.0002, 0.03])
async def test_a_lone_item_goes_after_max_wait(max_wait):
    async with Batcher(Negate(), max_size=4, max_wait=max_wait) as batcher:
        start = anyio.current_time()
        with anyio.fail_after(20):
            assert await batcher(5) == -5
        assert anyio.current_time() - start >= max_wait - 0.002


async def test_batches_in_flight_and_the_queue_are_bounded():
    fn = Negate(held=True)
    batcher = Batcher(fn, max_size=2, max_wait=NEVER, max_queued=4, max_in_flight=3)
    async with batcher, anyio.create_task_group() as group:
        callers = Callers(group, batcher)
        for first in range(0, 10, 2):
            await callers.start([first, first + 1])
        assert len(fn.batches) == 3
        with pytest.raises(aiogpu.Overloaded, match=r"4 items .* max_queued"):
            await batcher(99)
        callers.scopes[9].cancel()
        await anyio.wait_all_tasks_blocked()
        await callers.start([10])
        fn.gate.set()
    assert callers.outcomes == {i: -i for i in range(11) if i != 9}


async def test_a_queue_smaller_than_a_batch_goes_when_full():
    async with Batcher(Negate(), max_size=8, max_wait=NEVER, max_queued=2) as batcher:
        assert await call_all(batcher, [1, 2]) == [-1, -2]


async def test_an_all_cancelled_batch_calls_nothing():
    fn = Negate()
    batcher = Batcher(fn, max_size=8, max_wait=NEVER)
    async with anyio.create_task_group() as group, batcher:
        callers = Callers(group, batcher)
        await callers.start(range(5))
        for scope in callers.scopes.values():
            scope.cancel()
    assert fn.batches == []


@pytest.mark.parametrize("turns", range(6))
async def test_a_cancelled_item_never_reaches_fn_whenever_the_cancel_comes(turns):
    late = []

    async def fn(items):
        late.extend(item for item in items if callers.scopes[item].cancel_called)
        return items

    batcher = Batcher(fn, max_size=2, max_wait=0.01)
    async with batcher, anyio.create_task_group() as group:
        callers = Callers(group, batcher)
        await callers.start([0])
        group.start_soon(callers.start, [1])
        for _ in range(turns):
            await anyio.lowlevel.checkpoint()
        callers.scopes[0].cancel()
    assert late == []
    assert callers.outcomes[1] == 1


async def test_survivors_of_a_mass_cancel_get_their_own_results(gpu):
    seen, gate = [], anyio.Event()

    async def fn(items):
        seen.extend(items)
        await gate.wait()
        values = np.array(items, "i8")
        await gpu.launch(square, (values, len(items)), size=len(items))
        return values

    await gpu.load(square.module)
    doomed = set(random.Random(1).sample(range(200), 160))
    async with Batcher(fn, max_size=16, max_wait=0.001) as batcher:
        async with anyio.create_task_group() as group:
            callers = Callers(group, batcher)
            await callers.start(range(200))
            started = set(seen)
            for item in doomed:
                callers.scopes[item].cancel()
            gate.set()
        assert callers.outcomes == {i: i * i for i in range(200) if i not in doomed}
        assert doomed & set(seen) == doomed & started != set()
        assert await call_all(batcher, range(50)) == [i * i for i in range(50)]


async def test_an_exception_among_the_results_fails_that_item_alone():
    error = ValueError("one")

    async def fn(items):
        return [{1: error, 2: asyncio.CancelledError()}.get(item, item) for item in items]

    async with Batcher(fn, max_size=4, max_wait=NEVER) as batcher:
        first, second, third, fourth = await call_all(batcher, range(4))
    assert (first, second, fourth) == (0, error, 3)
    assert isinstance(third, aiogpu.DependencyError)


@pytest.mark.parametrize(
    ("bad", "kind", "words"),
    [
        (KeyError("boom"), KeyError, "boom"),
        ([], aiogpu.ArgumentError, "0 results for 1 items"),
        ([1, 2, 3], aiogpu.ArgumentError, "more than 1 results"),
        (None, aiogpu.ArgumentError, "NoneType"),
        ({0: 1, 1: 2}, aiogpu.ArgumentError, "dict"),
    ],
)
async def test_a_bad_call_fails_the_item_that_causes_it(bad, kind, words):
    async def fn(items):
        if 0 not in items:
            return items
        if isinstance(bad, BaseException):
            raise bad
        return bad

    async with Batcher(fn, max_size=2, max_wait=NEVER) as batcher:
        failed, other = await call_all(batcher, [0, 1])
        assert (type(failed), other) == (kind, 1)
        assert words in str(failed)
        assert await call_all(batcher, [2, 3]) == [2, 3]


async def test_a_cancel_inside_fn_fails_that_batch_alone():
    async def fn(items):
        if 0 in items:
            raise asyncio.CancelledError
        return items

    async with Batcher(fn, max_size=2, max_wait=NEVER) as batcher:
        assert {*map(type, await call_all(batcher, [0, 1]))} == {aiogpu.DependencyError}
        assert await call_all(batcher, [2, 3]) == [2, 3]


async def test_no_error_leads_to_another_callers_text():
    async def fn(items):
        return [float(item) for item in items]

    async with Batcher(fn, max_size=4, max_wait=NEVER) as batcher:
        one, mine, yours, four = await call_all(batcher, ["1", "mine", "yours", "4"])
    assert (one, four) == (1, 4)
    for error, text in [(mine, "'mine'"), (yours, "'yours'")]:
        assert str(error).endswith(text)
        assert error.__context__ is error.__cause__ is None


async def test_an_item_that_is_cancelled_is_not_tried_again():
    seen = []

    async def fn(items):
        seen.append(items)
        if len(items) > 1:
            callers.scopes[1].cancel()
            await until(lambda: callers.scopes[1].cancelled_caught)
            raise KeyError
        return items

    batcher = Batcher(fn, max_size=3, max_wait=NEVER)
    async with batcher, anyio.create_task_group() as group:
        callers = Callers(group, batcher)
        await callers.start(range(3))
    assert sorted(seen[1:]) == [[0], [2]]


async def test_one_batch_is_in_flight_by_default():
    fn = Negate(held=True)
    async with Batcher(fn, max_size=1, max_wait=0) as batcher, anyio.create_task_group() as group:
        await Callers(group, batcher).start(range(3))
        assert len(fn.batches) == 1
        fn.gate.set()


async def test_a_plain_function_is_refused():
    async with Batcher(lambda items: items, max_size=1, max_wait=0) as batcher:
        with pytest.raises(aiogpu.ArgumentError, match="async def"):
            await batcher(1)


async def test_leaving_serves_what_is_queued():
    batcher = Batcher(Negate(), max_size=8, max_wait=NEVER)
    async with anyio.create_task_group() as group, batcher:
        callers = Callers(group, batcher)
        await callers.start(range(3))
    assert callers.outcomes == {0: 0, 1: -1, 2: -2}


@pytest.mark.parametrize("how", ["error", "cancel", "cancel while leaving"])
async def test_leaving_badly_releases_every_caller(how):
    batcher = Batcher(Negate(held=True), max_size=2, max_wait=NEVER, max_in_flight=1)

    async def leave(scope):
        async with batcher:
            await callers.start(range(5))
            if how == "error":
                raise KeyError("body")
            scope.cancel()
            if how == "cancel":
                await anyio.sleep_forever()

    async with anyio.create_task_group() as group:
        callers = Callers(group, batcher)
        with anyio.CancelScope() as scope:
            if how == "error":
                with pytest.raises(KeyError, match="body"):
                    await leave(scope)
            else:
                await leave(scope)
    assert [type(each) for each in callers.outcomes.values()] == [aiogpu.RuntimeClosed] * 5


async def test_it_works_only_inside_its_one_block():
    batcher = Batcher(Negate(), max_size=1, max_wait=0)
    with pytest.raises(aiogpu.RuntimeClosed, match="async with"):
        await batcher(1)
    async with batcher:
        pass
    with pytest.raises(aiogpu.RuntimeClosed):
        await batcher(1)
    with pytest.raises(aiogpu.AiogpuError, match="entered before"):
        await batcher.__aenter__()


async def test_fn_sees_the_context_of_the_block_and_not_of_a_caller():
    variable = contextvars.ContextVar("variable")

    async def fn(items):
        return [variable.get()]

    variable.set("block")
    async with Batcher(fn, max_size=1, max_wait=0) as batcher:
        variable.set("caller")
        assert await batcher(0) == "block"


async def test_an_idle_batcher_keeps_no_item():
    async def fn(items):
        return [0]

    async with Batcher(fn, max_size=1, max_wait=0) as batcher:
        item = np.ones(1)
        reference = weakref.ref(item)
        await batcher(item)
        del item
        await anyio.wait_all_tasks_blocked()
        gc.collect()
        assert reference() is None


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_asyncio_may_enter_and_leave_in_different_tasks(anyio_backend):
    batcher = Batcher(Negate(), max_size=2, max_wait=0)
    await asyncio.create_task(batcher.__aenter__())
    assert await asyncio.gather(batcher(1), asyncio.create_task(batcher(2))) == [-1, -2]
    await asyncio.create_task(batcher.__aexit__(None, None, None))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("fn", None),
        ("max_size", 0),
        ("max_size", 2.5),
        ("max_wait", -1),
        ("max_wait", float("nan")),
        ("max_wait", "1"),
        ("max_queued", 0),
        ("max_in_flight", True),
    ],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(aiogpu.ArgumentError, match=f"{name} is"):
        Batcher(**{"fn": print, "max_size": 1, "max_wait": 0, name: value})


async def test_a_cancel_around_the_block_reaches_a_busy_caller_as_a_cancel():
    with anyio.CancelScope() as scope:
        async with Batcher(lambda _: anyio.sleep_forever(), max_size=1, max_wait=0) as batcher:
            scope.cancel()
            with anyio.CancelScope(shield=True):
                await anyio.wait_all_tasks_blocked()
            await batcher(1)
    assert scope.cancelled_caught
