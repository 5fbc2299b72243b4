"""Passes a stream of items through stages, with the stages of different items overlapping."""

import asyncio
import contextlib
import inspect
from collections import Counter, deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import anyio
import numpy as np

from aiogpu._checks import check_count
from aiogpu._errors import ArgumentError, RuntimeClosed
from aiogpu._loops import running_loop
from aiogpu._loops.loop import Tasks
from aiogpu._loops.tasks import Failure, Signal
from aiogpu._snapshots import IMMUTABLE, Copy, Snapshot, members

Source = Iterable[Any] | AsyncIterable[Any]
Stage = Callable[[Any], Any]
_SOURCE = -1  # in place of a stage's index


def pipeline(
    source: Source, /, *stages: Stage, max_in_flight: int = 8, ordered: bool = True
) -> AbstractAsyncContextManager[AsyncIterator[Any]]:
    """Use it as `async with pipeline(items, gpu.upload, compute, gpu.download) as results`.

    Each stage takes what the one before gave, and returns a value or an awaitable of one. At most
    `max_in_flight` items have been read from `source` and not yet taken from `results`. Items
    enter each stage, and results come, in the source's order, unless `ordered` is false. The first
    error takes its item's place among the results and ends them. The source and plain stages may
    refill one buffer.

    Leaving the block cancels what is in flight, and closes `source` if it is a generator. Stages
    and a plain iterable run on the loop's thread, so they must not block.
    """
    if not isinstance(source, Iterable | AsyncIterable):
        raise ArgumentError(
            f"pipeline: the source has type {type(source).__name__}. Pass an iterable or an "
            "async iterable first, and then the stages."
        )
    for index, stage in enumerate(stages):
        if not callable(stage):
            raise ArgumentError(
                f"pipeline: stage {index} has type {type(stage).__name__}. Pass each stage as a "
                "function of one argument, as in pipeline(items, gpu.upload, gpu.download)."
            )
    bound = check_count("pipeline: max_in_flight", max_in_flight)
    return _Unopened(_running(source, stages, bound, ordered))


class _Unopened(AbstractAsyncContextManager[AsyncIterator[Any]]):
    def __init__(self, manager: AbstractAsyncContextManager[AsyncIterator[Any]]) -> None:
        self._manager = manager

    async def __aenter__(self) -> AsyncIterator[Any]:
        return await self._manager.__aenter__()

    async def __aexit__(self, *outcome: Any) -> bool | None:
        return await self._manager.__aexit__(*outcome)

    def __aiter__(self) -> NoReturn:
        raise ArgumentError(
            "pipeline: it is not open, and a bare `async for` could not clean up after a break. "
            "Use `async with pipeline(...) as results`, and iterate over `results`."
        )


@contextlib.asynccontextmanager
async def _running(
    source: Source, stages: tuple[Stage, ...], max_in_flight: int, ordered: bool
) -> AsyncIterator[AsyncIterator[Any]]:
    tasks = await running_loop().open_tasks()
    results = _Results(tasks, stages, max_in_flight, ordered)
    try:
        tasks.start(results.feed, source)
        yield results
    finally:
        results.close()
        await tasks.stop()
        if inspect.isgenerator(source):
            source.close()
        elif inspect.isasyncgen(source):
            with anyio.CancelScope(shield=True):
                await source.aclose()
        results.release_last_taken()
        results.write_back()


@dataclass(slots=True)
class _Item:
    value: Any
    moved: Signal
    entered: int = 0
    """How many stages."""
    done: bool = False
    snapshots: list[tuple[int, Snapshot]] = field(default_factory=list)
    """Those that its value may still use, each with the index of its giver."""


class _Results:
    def __init__(
        self, tasks: Tasks, stages: tuple[Stage, ...], max_in_flight: int, ordered: bool
    ) -> None:
        self._tasks, self._stages, self._ordered = tasks, stages, ordered
        self._max_in_flight = max_in_flight
        self._in_flight = 0
        # In the order of delivery: an entry joins when its item is read, or else when it is done.
        self._items: deque[_Item] = deque()
        self._last_read: _Item | None = None
        self._last_taken: _Item | None = None
        # The source, or a stage, does not run while an array that it gave is lent.
        self._loans: Counter[int] = Counter()
        self._unwritten: list[Copy] = []
        self._recent_writes: deque[int] = deque(maxlen=max_in_flight)
        self._source_is_running = False
        self._source_failure: Failure | None = None
        self._feeding = True
        self._ended = self._closed = False
        self._room, self._progress = Signal(tasks), Signal(tasks)

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        """A cancel loses no result."""
        self.release_last_taken()
        while not (self._items and self._items[0].done):
            if self._closed:
                await anyio.lowlevel.checkpoint_if_cancelled()  # if that is what closed it
                raise RuntimeClosed("pipeline: it is closed. Iterate inside its `async with`.")
            if self._ended or not (self._feeding or self._in_flight):
                failure, self._source_failure = self._source_failure, None
                raise StopAsyncIteration if failure is None else failure.exception()
            await self._progress.wait()
        self.release_last_taken()  # another reader's
        entry = self._items.popleft()
        value, entry.value, self._last_taken = entry.value, None, entry
        self._in_flight -= 1
        self._room.notify()
        self._progress.notify()  # another reader may be waiting for the end
        if type(value) is Failure:
            self._end()
            raise value.exception()
        return value

    def close(self) -> None:
        self._closed = True
        self._end()

    def write_back(self) -> None:
        """Give the source's and the stages' own objects the changes made to their copies."""
        copies, self._unwritten = self._unwritten, []
        for each in copies:
            if each.is_array and self._source_is_running:  # it may be halfway through a refill
                self._unwritten.append(each)
            else:
                each.write_back("pipeline", self._recent_writes)

    def release_last_taken(self) -> None:
        entry, self._last_taken = self._last_taken, None
        if entry is not None and entry.snapshots:
            self._release(entry)

    def _release(self, entry: _Item) -> None:
        """End the snapshots that the entry's value no longer uses."""
        snapshots, entry.snapshots = entry.snapshots, []
        for giver, snapshot in reversed(snapshots):  # a later one may hold parts of an earlier one
            if snapshot.is_in_use_by(entry.value):
                entry.snapshots.insert(0, (giver, snapshot))
            else:
                self._unwritten += snapshot.copies
                self._loans[giver] -= len(snapshot.lent)
        self._room.notify()
        self.write_back()

    def _keep(self, entry: _Item, giver: int, snapshot: Snapshot) -> None:
        entry.value = snapshot.value
        if snapshot.copies or snapshot.lent:
            entry.snapshots.append((giver, snapshot))
            self._loans[giver] += len(snapshot.lent)

    def _end(self) -> None:
        self._ended, self._feeding, self._source_failure = True, False, None
        self._items.clear()
        self._progress.notify()

    async def feed(self, source: Source) -> None:
        try:
            items = aiter(source) if isinstance(source, AsyncIterable) else iter(source)
            may_refill = type(source) not in (list, tuple, np.ndarray)
            while self._feeding:
                if self._in_flight >= self._max_in_flight or self._loans[_SOURCE]:
                    await self._room.wait()
                    continue
                box = await self._read(items)
                if box:
                    self._admit(box, may_refill)
                else:
                    self._feeding = False
                self.write_back()
        except (Exception, asyncio.CancelledError) as error:
            if not self._ended:
                self._source_failure = Failure("pipeline", error)
        except BaseException:
            self.close()
            raise
        finally:
            self._feeding = False
            self._progress.notify()

    async def _read(self, items: Any) -> list[Any]:
        """The next item, in a box for `Snapshot`, or an empty box at the end."""
        self._source_is_running = True
        try:
            return [await anext(items) if isinstance(items, AsyncIterator) else next(items)]
        except (StopIteration, StopAsyncIteration):
            return []
        finally:
            self._source_is_running = False

    def _admit(self, box: list[Any], may_refill: bool) -> None:
        if not self._feeding:
            return
        entry, previous = _Item(None, Signal(self._tasks)), self._last_read
        if may_refill and type(box[0]) not in IMMUTABLE:
            self._keep(entry, _SOURCE, Snapshot(box))
        else:
            entry.value = box[0]
        self._in_flight += 1
        if self._ordered:
            self._items.append(entry)
            self._last_read = entry
        self._tasks.start(self._process, entry, previous)

    async def _pass_stages(self, entry: _Item, previous: _Item | None) -> None:
        for index, stage in enumerate(self._stages):
            # If the previous item has failed, this lasts until the block is left.
            while previous is not None and previous.entered <= index:
                await previous.moved.wait()
            while self._loans[index]:
                await self._room.wait()
            if self._ended:
                return
            inputs = members(entry.value)
            box = [stage(entry.value)]
            entry.entered += 1
            entry.moved.notify()
            if inspect.isawaitable(box[0]):
                entry.value = await box[0]
            elif type(box[0]) in IMMUTABLE:
                entry.value = box[0]
            else:
                self._keep(entry, index, Snapshot(box, inputs))
            if entry.snapshots:
                self._release(entry)

    async def _process(self, entry: _Item, previous: _Item | None) -> None:
        try:
            await self._pass_stages(entry, previous)
        except (Exception, asyncio.CancelledError) as error:
            entry.value, self._feeding = _stage_failure(error), False
        except BaseException:
            self.close()  # trio cancels these tasks itself, and then no reader may hang
            raise
        entry.done = True
        if not (self._ordered or self._ended):
            self._items.append(entry)
        self._progress.notify()


def _stage_failure(error: BaseException) -> Failure:
    if isinstance(error, StopAsyncIteration):  # which would pass for the end of the results
        cause, error = error, RuntimeError("pipeline: a stage raised StopAsyncIteration.")
        error.__cause__ = cause
    return Failure("pipeline", error)
