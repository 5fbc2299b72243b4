"""Passes a stream of items through stages, with the stages of different items overlapping."""

import asyncio
import contextlib
import inspect
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, NoReturn

import anyio

from aiogpu._checks import check_count
from aiogpu._errors import ArgumentError, RuntimeClosed
from aiogpu._loops import running_loop
from aiogpu._loops.loop import Tasks
from aiogpu._loops.tasks import Failure, Signal

Source = Iterable[Any] | AsyncIterable[Any]
Stage = Callable[[Any], Any]


def pipeline(
    source: Source, /, *stages: Stage, max_in_flight: int = 8, ordered: bool = True
) -> AbstractAsyncContextManager[AsyncIterator[Any]]:
    """Use it as `async with pipeline(items, gpu.upload, compute, gpu.download) as results`.

    Each stage takes what the one before gave, and returns a value or an awaitable of one. At most
    `max_in_flight` items have been read from `source` and not yet taken from `results`. With
    `ordered=False` results come as they complete. The first error takes its item's place among
    the results and ends them.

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


@dataclass(slots=True)
class _Item:
    value: Any
    done: bool = False


class _Results:
    def __init__(
        self, tasks: Tasks, stages: tuple[Stage, ...], max_in_flight: int, ordered: bool
    ) -> None:
        self._tasks, self._stages, self._ordered = tasks, stages, ordered
        self._max_in_flight = max_in_flight
        self._in_flight = 0
        # In the order of delivery: a entry joins when its item is read, or else when it is done.
        self._items: deque[_Item] = deque()
        self._source_failure: Failure | None = None
        self._feeding = True
        self._ended = self._closed = False
        self._room, self._progress = Signal(tasks), Signal(tasks)

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        """A cancel loses no result."""
        while not (self._items and self._items[0].done):
            if self._closed:
                await anyio.lowlevel.checkpoint_if_cancelled()  # if that is what closed it
                raise RuntimeClosed("pipeline: it is closed. Iterate inside its `async with`.")
            if self._ended or not (self._feeding or self._in_flight):
                failure, self._source_failure = self._source_failure, None
                raise StopAsyncIteration if failure is None else failure.exception()
            await self._progress.wait()
        value = self._items.popleft().value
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

    def _end(self) -> None:
        self._ended, self._feeding, self._source_failure = True, False, None
        self._items.clear()
        self._progress.notify()

    async def feed(self, source: Source) -> None:
        try:
            items = aiter(source) if isinstance(source, AsyncIterable) else iter(source)
            while self._feeding:
                if self._in_flight >= self._max_in_flight:
                    await self._room.wait()
                elif isinstance(items, AsyncIterator):
                    self._admit(await anext(items))
                else:
                    self._admit(next(items))
        except (StopIteration, StopAsyncIteration):
            pass
        except (Exception, asyncio.CancelledError) as error:
            if not self._ended:
                self._source_failure = Failure("pipeline", error)
        except BaseException:
            self.close()
            raise
        finally:
            self._feeding = False
            self._progress.notify()

    def _admit(self, item: Any) -> None:
        if self._feeding:
            entry = _Item(item)
            self._in_flight += 1
            if self._ordered:
                self._items.append(entry)
            self._tasks.start(self._process, entry)

    async def _process(self, entry: _Item) -> None:
        try:
            for stage in self._stages:
                if self._ended:
                    return
                entry.value = stage(entry.value)
                if inspect.isawaitable(entry.value):
                    entry.value = await entry.value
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
