"""Callers keep state in slots, share batches, and never notice each other."""

import contextlib
import random

import anyio
import numpy as np
import pytest
from support.capturing import closed_gate, open_gate
from support.polling import until
from support.tasks import results_of

import aiogpu
from aiogpu import ArgumentError, CaptureError, DependencyError

pytestmark = pytest.mark.anyio
ROOM = 6


def row(*values):
    return np.array([values], "f4")


async def summing(gpu, capture, count=8, **options):
    slots = await gpu.slots(count, total=np.zeros(2, "f4"), steps=0)

    def add(slot, x):
        slots["total"][slot] += x
        slots["steps"][slot] += 1
        return slots["total"][slot], slots["steps"][slot]

    return slots, await capture(add, slots, row(1, 2), **{"max_batch": 8} | options)


async def history(gpu, capture, torch, count=4):
    """Two functions over one table. Appending to a full history is an index out of range."""
    gpu._engine.device.arrays.replays_may_raise = False  # these do not, so steps may run ahead
    slots = await gpu.slots(count, values=torch.zeros(ROOM), length=0)
    values, length = slots["values"], slots["length"]

    def append(slot, x):
        values[slot, length[slot]] = x
        length[slot] += 1
        return values[slot].sum(1)

    def halve(slot):
        values[slot] /= 2
        return values[slot].sum(1)

    options = {"max_batch": 4}
    return (
        slots,
        await capture(append, slots, np.float32(1), **options),
        await capture(halve, slots, **options),
    )


async def test_queued_steps_run_in_order_and_share_batches(gpu, capture, latch):
    slots, add = await summing(gpu, capture)
    async with contextlib.AsyncExitStack() as stack:
        own = [await stack.enter_async_context(slots.open()) for _ in range(5)]
        gate = await closed_gate(gpu, latch)
        futures = [[add(slot, row(slot.index, 1), after=gate) for _ in range(3)] for slot in own]
        await open_gate(gpu, latch)
        for slot, steps in zip(own, futures, strict=True):
            found = [(total.tolist(), count.item()) for total, count in await results_of(steps)]
            assert found == [([[slot.index * n, n]], n) for n in (1, 2, 3)]
    assert max(add.stats().batch_sizes) == 5
    assert (await gpu.download(slots["steps"]))[:8].tolist() == [3] * 5 + [0] * 3


async def test_callers_that_are_answered_together_stay_together(gpu):
    slots = await gpu.slots(16, total=np.zeros(1, "f4"))
    matrix = await gpu.zeros((400, 400) if gpu.device == "cpu" else (4096, 4096))

    def step(slot):
        slots["total"][slot] += 1 + (matrix @ matrix @ matrix)[0, 0]
        return slots["total"][slot]

    advance = await gpu.capture(step, slots, max_batch=16, check=False)

    async def caller():
        async with slots.open() as slot:
            for count in range(1, 41):
                assert await advance(slot) == count

    async with anyio.create_task_group() as group:
        for _ in range(7):
            group.start_soon(caller)
    assert sum(advance.stats().batch_sizes.values()) < 60  # two groups would make 80


async def test_callers_that_queue_ahead_stay_together_too(gpu, torch):
    gpu._engine.device.arrays.replays_may_raise = False
    slots = await gpu.slots(16, total=torch.zeros(1))
    matrix = torch.zeros((400, 400) if gpu.device == "cpu" else (4096, 4096), device=gpu.device)

    def step(slot):
        slots["total"][slot] += 1 + (matrix @ matrix @ matrix)[0, 0]
        return slots["total"][slot]

    advance = await gpu.capture(step, slots, max_batch=16, check=False)

    async def caller(steps):
        async with slots.open() as slot:
            ahead = advance(slot)
            for count in range(1, steps):
                current, ahead = ahead, advance(slot)
                assert await current == count
            assert await ahead == steps

    async with anyio.create_task_group() as group:
        for steps in range(30, 41):
            group.start_soon(caller, steps)
    assert sum(advance.stats().batch_sizes.values()) < 60


async def test_opening_resets_the_whole_row(gpu, capture):
    slots, add = await summing(gpu, capture, count=1)
    async with slots.open() as slot:
        add(slot, row(np.nan, np.inf))  # which is still pending as the slot is left
    async with slots.open() as slot:
        assert (await add(slot, row(1, 2)))[0].tolist() == [[1, 2]]
    async with slots.open(total=await gpu.upload(row(5, 6)[0]), steps=7) as slot:
        total, steps = await add(slot, await gpu.upload(row(1, 2)))
        assert [(await gpu.download(a)).tolist() for a in (total, steps)] == [[[6, 8]], [8]]


async def test_a_cancelled_step_fails_the_later_steps_of_its_slot_alone(gpu, capture, latch):
    slots, add = await summing(gpu, capture)
    async with slots.open() as mine, slots.open() as other:
        gate = await closed_gate(gpu, latch)
        first, second, third = (add(mine, row(1, 1), after=gate) for _ in range(3))
        others = add(other, row(2, 2), after=gate)
        second.cancel()
        await open_gate(gpu, latch)
        assert [(await each)[1].item() for each in (first, others)] == [1, 1]
        for later in (third, add(mine, row(1, 1))):
            with pytest.raises(DependencyError, match="earlier step"):
                await later


async def test_running_past_the_end_fails_that_caller_alone(gpu, capture, torch, busy):
    slots, append, _ = await history(gpu, capture, torch)
    async with slots.open(length=ROOM - 1) as full, slots.open() as other:
        futures = [append(slot, 1.0) for _ in range(3) for slot in (full, other)]
        assert [(await each).item() for each in (futures[0], *futures[1::2])] == [1, 1, 2, 3]
        with pytest.raises(ArgumentError, match="out of range"):
            await futures[2]
        with pytest.raises(DependencyError):
            await futures[4]
    for _ in range(8):
        async with slots.open() as slot:
            assert await append(slot, 2.0) == 2
    assert gpu.healthy


async def test_padding_rows_never_grow_into_a_fault(gpu, torch):
    slots, append, _ = await history(gpu, gpu.capture, torch)
    for _ in range(2 * ROOM):
        async with slots.open() as a, slots.open() as b, slots.open() as c:
            found = await results_of([append(slot, 3.0) for slot in (a, b, c)])
            assert np.concatenate(found).tolist() == [3] * 3
    assert await gpu.run(lambda: int(slots["length"].max())) <= 2


async def test_waiting_is_in_turn_cancellable_and_bounded(device):
    async with aiogpu.Runtime(device, max_pending=3) as gpu:
        slots, served = await gpu.slots(1, x=0), []

        async def wait(name, scope):
            with scope:
                async with slots.open():
                    served.append(name)

        scopes = [anyio.CancelScope() for _ in range(3)]
        async with anyio.create_task_group() as group, slots.open():
            for name, scope in enumerate(scopes):
                group.start_soon(wait, name, scope)
                await until(lambda name=name: slots.stats().waiting == name + 1)
            with pytest.raises(aiogpu.Overloaded, match="wait for a slot"):
                await wait("too many", anyio.CancelScope())
            assert slots.stats() == aiogpu.SlotsStats(count=1, in_use=1, waiting=3)
            scopes[0].cancel()  # at the moment at which it is handed the slot
        assert served == [1, 2]
        assert slots.stats() == aiogpu.SlotsStats(count=1, in_use=0, waiting=0)


async def test_closing_the_runtime_ends_the_wait(device):
    async def wait():
        with pytest.raises(aiogpu.RuntimeClosed):
            async with slots.open():
                pass

    async with (
        contextlib.AsyncExitStack() as stack,
        anyio.create_task_group() as group,
        aiogpu.Runtime(device) as gpu,
    ):
        slots = await gpu.slots(1, x=0)
        await stack.enter_async_context(slots.open())
        group.start_soon(wait)
        await until(lambda: slots.stats().waiting)


async def test_wrong_slots_and_values_are_refused_at_once(gpu):
    (slots, add), others = await summing(gpu, gpu.capture), await gpu.slots(1, x=0)
    async with slots.open() as slot, others.open() as foreign:
        await add(slot, row(1, 2))
        for wrong in (foreign, slots, 0):
            with pytest.raises(ArgumentError, match="no slot of"):
                add(wrong, row(1, 2))
        with pytest.raises(ArgumentError, match="one row"):
            add(slot, np.ones((2, 2), "f4"))
        assert (await add(slot, row(1, 2)))[1] == 2
    with pytest.raises(ArgumentError, match="has been left"):
        add(slot, row(1, 2))
    for values in (
        {"totl": 0},
        {"total": np.zeros(3, "f4")},
        {"total": np.zeros(2)},
        {"steps": 0.5},
    ):
        with pytest.raises(ArgumentError, match=next(iter(values))):
            await slots.open(**values).__aenter__()
    assert slots.stats().in_use == 0


def writes_all(total, slot, x):
    total[...] += 1
    return x


def writes_the_first(total, slot, x):
    total[0] += x.sum()
    return x


def reads_all(total, slot, x):
    before = total.sum(0)
    total[slot] += x
    return x + before


def counts_padding(total, slot, x):
    total[slot] += x.shape[1]
    return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (writes_all, "not those of its slots"),
        (writes_the_first, "not those of its slots"),
        (reads_all, "other rows"),
        (counts_padding, "padded with zeros"),
    ],
)
async def test_a_function_that_reaches_beyond_its_slot_is_refused(gpu, capture, function, reason):
    slots = await gpu.slots(2, total=np.zeros(1, "f4"))
    lengths = (4,) if function is counts_padding else None
    async with slots.open(total=5):
        with pytest.raises(CaptureError, match=reason):
            await capture(
                lambda slot, x: function(slots["total"], slot, x),
                slots,
                row(1),
                max_batch=4,
                lengths=lengths,
            )
        assert (await gpu.download(slots["total"]))[0] == 5


@pytest.mark.every_loop
@pytest.mark.parametrize("seed", range(3))
async def test_random_callers_agree_with_a_serial_model(gpu, capture, torch, busy, seed):
    slots, append, halve = await history(gpu, capture, torch)
    answers, every_step = [], []

    async def session(rng):
        async with slots.open() as slot:
            values, steps, is_lost = [], [], False
            for _ in range(rng.randint(1, 10)):
                if appends := rng.random() < 0.7:
                    values.append(float(rng.randint(1, 64)))
                else:
                    values = [each / 2 for each in values]
                future = append(slot, values[-1]) if appends else halve(slot)
                every_step.append(future)
                steps.append((future, sum(values), len(values) > ROOM, is_lost))
                is_lost |= len(values) > ROOM or (rng.random() < 0.1 and future.cancel())
                if rng.random() < 0.5:
                    await future.settled()
            for future, wanted, overflows, follows_a_loss in steps:
                await future.settled()
                if future.cancelled():
                    continue
                if follows_a_loss or overflows:
                    assert type(future.exception()) is (
                        DependencyError if follows_a_loss else ArgumentError
                    )
                else:
                    answers.append((future.result().item(), wanted))

    async def caller(rng):
        for _ in range(8):
            with anyio.move_on_after(rng.choice([0, 0.001, 100, 100])):
                await session(rng)

    async with anyio.create_task_group() as group:
        for index in range(7):
            group.start_soon(caller, random.Random(100 * seed + index))
    await gpu.drain()
    errors = {type(each.exception()) for each in every_step if not each.cancelled()}
    assert errors <= {type(None), ArgumentError, DependencyError}
    assert len(answers) > 30
    assert [found for found, _ in answers] == [wanted for _, wanted in answers]
    assert slots.stats().in_use == 0
