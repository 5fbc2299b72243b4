"""A pipeline gives what a plain loop gives, and a batcher what plain calls give."""

import array
import collections
import dataclasses
import functools

import anyio
import numpy as np
import pytest
from support.tasks import in_tasks

import aiogpu
from aiogpu import Batcher, pipeline

pytestmark = [pytest.mark.anyio, pytest.mark.every_loop]

COUNT = 12
LARGE = (8 << 20) + 1
Pair = collections.namedtuple("Pair", "label data")


@dataclasses.dataclass(frozen=True, slots=True)
class Frame:
    data: object


def bytes_of(size):
    return np.zeros(size, "u1")


def in_one_dict(buffer, record={}):  # noqa: B006, the same dict is the point
    record["data"] = buffer
    return record


# How to make a buffer, to wrap it in an item, and to find it there.
FORMS = {
    "array": (bytes_of, lambda x: x, lambda x: x),
    "view": (bytes_of, lambda x: x[::-1][::-1], lambda x: x),
    "bytearray": (bytearray, lambda x: x, lambda x: x),
    "memoryview": (bytearray, memoryview, lambda x: x),
    "frombuffer": (
        bytearray,
        lambda x: np.frombuffer(memoryview(x).toreadonly(), "u1"),
        lambda x: x,
    ),
    "array.array": (lambda size: array.array("B", bytes(size)), lambda x: x, lambda x: x),
    "nested": (bytes_of, lambda x: ("a", [{"data": x}]), lambda x: x[1][0]["data"]),
    "one dict": (bytes_of, in_one_dict, lambda x: x["data"]),
    "namedtuple": (bytes_of, lambda x: Pair(1, x), lambda x: x.data),
    "dataclass": (bytes_of, Frame, lambda x: x.data),
}


def refilling(buffer, wrap=lambda x: x):
    for number in range(COUNT):
        buffer[0] = number
        yield wrap(buffer)


async def slowly(items):
    for item in items:
        yield item
        await anyio.lowlevel.checkpoint()


async def later(value):
    for _ in range(5):
        await anyio.lowlevel.checkpoint()
    return value


async def collect(*args, read=lambda x: x, **options):
    with anyio.fail_after(20):
        async with pipeline(*args, **options) as results:
            return [read(await later(each)) async for each in results]


def first(buffer):
    return int(buffer[0])


@pytest.mark.parametrize("size", [4, LARGE])
@pytest.mark.parametrize("form", FORMS)
async def test_a_source_may_refill_one_buffer(form, size):
    make, wrap, find = FORMS[form]
    for kind in (iter, slowly):
        source = kind(refilling(make(size), wrap))
        assert await collect(source, later, find, first) == list(range(COUNT))
        source = kind(refilling(make(size), wrap))
        found = await collect(source, later, read=lambda x: first(find(x)), ordered=False)
        assert sorted(found) == list(range(COUNT))


@pytest.mark.parametrize("size", [4, LARGE])
async def test_a_source_may_refill_a_tensor(torch, size):
    for source in (
        refilling(torch.zeros(size, dtype=torch.uint8)),
        refilling(torch.zeros(size, dtype=torch.bfloat16)),
        refilling(bytes_of(size), torch.from_numpy),
    ):
        assert await collect(source, later, first) == list(range(COUNT))


@pytest.mark.parametrize("dtype", ["M8[s]", "O", "U3", ">i4", "f4,i1"])
async def test_a_buffer_may_have_any_dtype(dtype):
    values, buffer = np.arange(COUNT).astype(dtype), np.zeros(1, dtype)
    source = (np.copyto(buffer, values[i : i + 1]) or buffer for i in range(COUNT))
    assert await collect(source, later, np.ndarray.item) == values.tolist()


async def test_a_source_may_refill_a_list():
    assert await collect(refilling([0]), later, first) == list(range(COUNT))


@pytest.mark.parametrize("size", [4, LARGE])
@pytest.mark.parametrize("pinned", [False, True])
async def test_each_frame_reaches_the_device(gpu, size, pinned):
    buffer = await gpu.empty_pinned(size, "u1") if pinned else bytes_of(size)
    assert await collect(refilling(buffer), gpu.upload, gpu.download, first) == list(range(COUNT))


async def test_a_source_may_refill_a_device_array(gpu):
    async def source():
        buffer = await gpu.zeros(4, "i4")
        for number in range(COUNT):
            await gpu.fill(buffer, number)
            yield buffer

    async def much_later(value):
        await gpu.run(int)
        return value

    assert await collect(source(), much_later, gpu.download, first) == list(range(COUNT))


@pytest.mark.parametrize("size", [4, LARGE])
@pytest.mark.parametrize("ordered", [True, False])
async def test_a_plain_stage_may_refill_one_buffer(size, ordered):
    buffer = bytes_of(size)

    def decode(record):
        buffer[0] = record["number"]
        record["data"] = buffer
        return record

    source = ({"number": number} for number in range(COUNT))
    found = await collect(source, decode, later, read=lambda x: first(x["data"]), ordered=ordered)
    assert sorted(found) == list(range(COUNT))


@pytest.mark.parametrize(
    ("source", "copied"),
    [
        (lambda: (bytes_of(LARGE) for _ in range(3)), False),
        (lambda: ({"data": bytes_of(LARGE)[1:]} for _ in range(3)), False),
        (lambda: iter([np.frombuffer(bytes(LARGE), "u1")] * 3), False),
        (lambda: [bytes_of(LARGE)] * 3, False),
        (lambda: iter([bytes_of(8 << 20)] * 3), True),
    ],
)
async def test_items_overlap_unless_a_large_buffer_may_be_refilled(source, copied):
    inside = []

    async def hold(item):
        inside.append(item)
        await anyio.sleep_forever()

    async with pipeline(source(), lambda x: x, hold):
        await anyio.wait_all_tasks_blocked()
        assert len(inside) == 3
    if copied:
        assert not np.shares_memory(inside[0], inside[1])


async def test_the_source_goes_on_once_a_large_buffer_has_been_used():
    inside = []

    async def hold(number):
        inside.append(number)
        await anyio.sleep_forever()

    async with pipeline(refilling(bytes_of(LARGE)), later, first, hold, max_in_flight=3):
        await anyio.wait_all_tasks_blocked()
        assert inside == [0, 1, 2]


async def add_one(x):
    x += 1
    return await later(x)


@pytest.mark.parametrize("kind", [iter, slowly])
async def test_what_stages_and_the_reader_change_in_place_is_kept(kind):
    table, records = np.zeros((COUNT, 2), "i4"), [{"row": row} for row in np.zeros((COUNT, 2))]
    async with pipeline(kind(table), add_one) as results:
        async for row in results:
            row[1] = 7
        assert table.tolist() == [[1, 7]] * COUNT

    rows = [record["row"] for record in records]
    await collect(kind(records), lambda record: record.update(seen=True))
    assert all(each["seen"] and each["row"] is row for each, row in zip(records, rows, strict=True))


@pytest.mark.parametrize("kind", [iter, slowly])
async def test_a_stage_may_change_a_refilled_buffer_in_place(kind):
    def frames(buffer):
        for number in numbers:
            buffer[:] = number
            yield buffer

    async def annotate(record):
        record["sum"] = (await add_one(record["data"])).sum()
        return record["sum"]

    numbers = [0, 0, 0, 5, 5, 1, 0, 0, 0, 0, 9, 9]
    assert await collect(kind(frames(bytes_of(4))), add_one, first) == [n + 1 for n in numbers]
    source = refilling(bytes_of(1), functools.partial(in_one_dict, record={}))
    assert await collect(kind(source), annotate) == list(range(1, COUNT + 1))


async def test_no_change_is_written_into_a_refill_that_has_begun():
    async def frames(buffer):
        for number in range(COUNT):
            buffer[0] = 50
            await later(await later(None))
            buffer[1] = number
            yield buffer

    assert await collect(frames(bytes_of(2)), add_one, list) == [[51, n + 1] for n in range(COUNT)]


async def test_changes_to_what_items_share_are_not_lost_in_silence():
    shared = []
    with pytest.raises(aiogpu.ArgumentError, match=r"same list.*closure"):
        await collect(((n, shared) for n in range(3)), lambda item: item[1].append(item[0]))


async def outcomes_of(calls):
    async def outcome(index):
        try:
            return await calls[index]
        except Exception as error:
            return error

    return await in_tasks(outcome, len(calls))


@pytest.mark.parametrize("form", FORMS)
async def test_a_batcher_sees_an_item_as_it_was_at_the_call(form):
    async def fn(items):
        return [first(find(item)) for item in items]

    make, wrap, find = FORMS[form]
    async with Batcher(fn, max_size=5, max_wait=0) as batcher:
        assert await outcomes_of([*map(batcher, refilling(make(4), wrap))]) == list(range(COUNT))
        *early, last = await outcomes_of([*map(batcher, refilling(make(LARGE), wrap))])
    assert last == COUNT - 1
    assert all(type(each) is aiogpu.ArgumentError and "refill" in str(each) for each in early)


async def test_a_batch_function_may_refill_one_buffer_with_its_results():
    out = np.zeros((2, 1), "i4")

    async def fn(items):
        out[: len(items), 0] = items
        return out[: len(items)]

    async with Batcher(fn, max_size=2, max_wait=0) as batcher:
        found = await outcomes_of([*map(batcher, range(COUNT))])
    assert [*map(first, found)] == list(range(COUNT))


async def test_what_a_batch_function_changes_in_place_is_changed_once():
    async def fn(items):
        for item in items:
            item["data"] += item.pop("step")
        return [1 // first(item["data"]) for item in items]

    items = [{"data": np.array([n]), "step": 1} for n in (0, -1, 5)]
    arrays = [item["data"] for item in items]
    async with Batcher(fn, max_size=3, max_wait=0) as batcher:
        one, failed, zero = await outcomes_of([*map(batcher, items)])
    assert (one, type(failed), zero) == (1, ZeroDivisionError, 0)
    assert [*map(first, arrays)] == [1, -1, 6]
    assert [len(item) for item in items] == [1, 2, 1]
