"""Joins concurrent requests into one call."""

import asyncio
import itertools
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Set
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

import anyio

from aiogpu._checks import check_count, check_seconds
from aiogpu._errors import AiogpuError, ArgumentError, Overloaded, RuntimeClosed
from aiogpu._loops import running_loop
from aiogpu._loops.loop import Waiter, resolve
from aiogpu._loops.tasks import Failure, Signal
from aiogpu._snapshots import IMMUTABLE, Snapshot, fingerprint, with_copied_arrays
from aiogpu._stats import BatchCounters, BatcherStats

Item = TypeVar("Item")
Result = TypeVar("Result")


class _Kept(Snapshot):
    """An item that could change while it waits."""

    def __init__(self, item: object) -> None:
        super().__init__([item])
        self._fingerprint = self.lent and fingerprint(self.lent)

    def checked_value(self) -> Any:
        if self.lent and fingerprint(self.lent) != self._fingerprint:
            raise ArgumentError(
                "Batcher: an array in the item changed after the call, and was too large to copy. "
                "Pass a new array each time, or await each call before you refill the array."
            )
        return self.value


class Batcher(Generic[Item, Result]):
    """Inside `async with`, `await batcher(item)` gives that item's share of `await fn(items)`.

    `fn` returns one result for each item, in order. An exception among them is raised to that
    item's caller alone. If `fn` raises or miscounts, it is called again for each item alone.

    A batch starts once `max_size` items wait or the oldest has waited `max_wait` seconds, and
    fewer than `max_in_flight` batches are running. With `max_queued` items waiting, a further call
    raises `Overloaded`.

    Leaving the block serves what is queued. Leaving on an error cancels `fn`, and the callers
    raise `RuntimeClosed`.
    """

    def __init__(
        self,
        fn: Callable[[list[Item]], Awaitable[Iterable[Result | BaseException]]],
        *,
        max_size: int,
        max_wait: float,
        max_queued: int = 10_000,
        max_in_flight: int = 1,
    ) -> None:
        if not callable(fn):
            raise ArgumentError(f"Batcher: fn is {fn!r}. Pass an async function of a list.")
        check_seconds("Batcher: max_wait", max_wait, optional=False)
        self._fn = fn
        self._max_wait = float(max_wait)
        self._max_queued = check_count("Batcher: max_queued", max_queued)
        self._max_in_flight = check_count("Batcher: max_in_flight", max_in_flight)
        # A batch cannot outgrow the queue, so a full queue has nothing to wait for.
        self._max_size = min(check_count("Batcher: max_size", max_size), self._max_queued)
        self._queue: OrderedDict[Waiter, tuple[Any, float]] = OrderedDict()
        self._in_flight: dict[int, dict[Waiter, Any]] = {}
        self._recent_writes: deque[int] = deque(maxlen=self._max_size * self._max_in_flight)
        self._entered = self._open = False
        self._counters = BatchCounters()

    async def __aenter__(self) -> Self:
        if self._entered:
            raise AiogpuError("Batcher: it was entered before. Make a new one.")
        self._entered = True
        self._tasks = await running_loop().open_tasks()
        self._changed, self._idle = Signal(self._tasks), Signal(self._tasks)
        self._open = True
        self._tasks.start(self._dispatch)
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._open = False
        try:
            if error is None and (self._queue or self._in_flight):
                self._changed.notify()
                await self._idle.wait()
        finally:
            self._abandon()
            await self._tasks.stop()

    def __call__(self, item: Item) -> Coroutine[Any, Any, Result]:
        """`fn` gets the item as it is now, even if a task awaits the call only later.

        A cancel returns at once. It withdraws the item, unless `fn` already has it.
        """
        return self._submit(item if type(item) in IMMUTABLE else _Kept(item))

    async def _submit(self, item: Any) -> Result:
        if not self._open:
            await anyio.lowlevel.checkpoint_if_cancelled()  # if that is what closed it
            raise RuntimeClosed("Batcher: it is not open. Call it inside `async with batcher`.")
        queue = self._queue
        queued = len(queue)
        if queued >= self._max_queued:
            raise Overloaded(
                f"Batcher: {queued} items are waiting. Try again later, or raise max_queued."
            )
        waiter = self._tasks.new_waiter()
        queue[waiter] = item, self._tasks.time()
        if queued == 0 or queued + 1 == self._max_size:
            self._changed.notify()
        try:
            outcome: Result | Failure = await waiter
        except BaseException:
            queue.pop(waiter, None)
            raise
        if isinstance(outcome, Failure):
            raise outcome.exception()
        if type(item) is _Kept:
            for each in item.copies:
                each.write_back("Batcher", self._recent_writes)
        return outcome

    def stats(self) -> BatcherStats:
        """A snapshot. Any thread may ask."""
        counters = self._counters
        return BatcherStats(len(self._queue), len(self._in_flight), counters.sizes, counters.wait)

    async def _dispatch(self) -> None:
        try:
            while self._open or self._queue or self._in_flight:
                if not self._queue or len(self._in_flight) >= self._max_in_flight:
                    await self._changed.wait()
                elif (delay := self._until_due()) > 0:
                    with anyio.move_on_after(delay):
                        await self._changed.wait()
                elif batch := self._take():
                    self._in_flight[id(batch)] = batch
                    self._tasks.start(self._serve, batch)
                    del batch  # or an idle batcher would keep its last items alive
        finally:
            # Also reached when a shutdown cancels every task, and then no caller may hang.
            self._open = False
            self._abandon()
            self._idle.notify()

    def _until_due(self) -> float:
        if len(self._queue) >= self._max_size or not self._open:
            return 0
        _, arrival = next(iter(self._queue.values()))
        return arrival + self._max_wait - self._tasks.time()

    def _take(self) -> dict[Waiter, Any]:
        batch: dict[Waiter, Any] = {}
        now, waits = self._tasks.time(), []
        while self._queue and len(batch) < self._max_size:
            waiter, (item, arrival) = self._queue.popitem(last=False)
            if not waiter.done():
                batch[waiter] = item
                waits.append(now - arrival)
        if batch:
            self._counters.add([len(batch)], waits)
        return batch

    async def _serve(self, batch: dict[Waiter, Any]) -> None:
        try:
            if not await self._try(batch):
                for waiter, item in batch.items():
                    if type(item) is _Kept:
                        for each in item.copies:
                            each.undo_changes()
                    await self._try({waiter: item})
        except (Exception, asyncio.CancelledError) as error:
            _fail(batch, error)
        except BaseException:
            _fail(batch, _closed())
            raise
        finally:
            self._in_flight.pop(id(batch), None)
            self._changed.notify()

    async def _try(self, batch: dict[Waiter, Any]) -> bool:
        """False if several items failed together. That error may quote any, so nobody gets it."""
        # A caller may have been cancelled since the batch was taken.
        waiting = {waiter: item for waiter, item in batch.items() if not waiter.done()}
        try:
            items = [i.checked_value() if type(i) is _Kept else i for i in waiting.values()]
            results = await self._call(items) if items else []
        except Exception as error:
            if len(waiting) > 1:
                return False
            results = [error]
        for waiter, result in zip(waiting, results, strict=True):
            if isinstance(result, BaseException):
                resolve(waiter, Failure("Batcher", result))
            else:  # fn may fill the same buffer for the next batch
                resolve(waiter, result if type(result) in IMMUTABLE else with_copied_arrays(result))
        return True

    async def _call(self, items: list[Item]) -> list[Any]:
        count = len(items)  # fn may change the list
        call = self._fn(items)
        if not isinstance(call, Awaitable):
            raise ArgumentError(
                f"Batcher: fn returned a {type(call).__name__}, which cannot be awaited. "
                "Define it with `async def`."
            )
        returned = await call
        if not isinstance(returned, Iterable) or isinstance(returned, Mapping | Set | str):
            raise ArgumentError(
                f"Batcher: fn returned a {type(returned).__name__}. Return a list with one "
                "result or exception for each item."
            )
        results = list(itertools.islice(returned, count + 1))
        if len(results) != count:
            amount = len(results) if len(results) < count else f"more than {count}"
            raise ArgumentError(
                f"Batcher: fn returned {amount} results for {count} items. Return one result "
                "or exception for each item, without any padding."
            )
        return results

    def _abandon(self) -> None:
        _fail(itertools.chain(self._queue, *self._in_flight.values()), _closed())
        self._queue.clear()
        self._in_flight.clear()


def _closed() -> RuntimeClosed:
    return RuntimeClosed("Batcher: it was closed by an error or a cancel before this item's end.")


def _fail(waiters: Iterable[Waiter], error: BaseException) -> None:
    failure = Failure("Batcher", error)
    for waiter in waiters:
        resolve(waiter, failure)
