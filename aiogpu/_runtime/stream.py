"""A stream leased from the pool, for code that thinks in streams."""

import collections
from dataclasses import dataclass
from types import TracebackType
from typing import Self

from aiogpu._engine.admission import Admission, After, OwnStream, Priority
from aiogpu._engine.held import Held
from aiogpu._engine.lifecycle import Lifecycle
from aiogpu._errors import AiogpuError, ArgumentError, RuntimeClosed
from aiogpu._loops.asyncio_loop import LaunchFuture
from aiogpu._loops.loop import listen, resolve
from aiogpu._pump import Ticket, Work, WorkKind
from aiogpu._runtime.operations import Operations
from aiogpu._stats import LEASE


@dataclass(frozen=True, slots=True)
class StreamCounters:
    """How many of a leased stream's operations are in each state."""

    pending: int
    finished: int
    dropped: int
    failed: int


class _Lease:
    """Holds the stream until it is released and the last of its work has settled."""

    def __init__(self, held: Held) -> None:
        self.ticket = held.ticket
        self.handle = 0
        self.released = False
        self.unsettled: dict[int, Ticket] = {}
        self.settled: collections.Counter[str] = collections.Counter()
        self._held = held

    def track(self, ticket: Ticket) -> None:
        self.unsettled[ticket.id] = ticket
        listen(ticket, self._on_settled)

    def release(self) -> None:
        self.released = True
        if not self.handle:
            self.ticket.cancel()
        elif not self.unsettled:
            self._held.proceed()

    def _on_settled(self, ticket: Ticket) -> None:
        del self.unsettled[ticket.id]
        self.settled[ticket.state] += 1
        if self.released:
            self.release()


class Stream(Operations, OwnStream):
    """An ordered sequence of work on one stream. Get it with `async with gpu.stream()`.

    Leaving the block waits for the work, and leaving on an error cancels it.
    """

    def __init__(self, runtime: Operations, lifecycle: Lifecycle, priority: Priority) -> None:
        self._engine, self._launcher = runtime._engine, runtime._launcher
        self._lifecycle, self._priority = lifecycle, priority
        self._lease: _Lease | None = None

    @property
    def device(self) -> str:
        """As for its runtime."""
        return self._engine.device.key

    async def __aenter__(self) -> Self:
        engine = self._engine
        if self._lease is not None:
            raise AiogpuError("stream: it was entered before. Call gpu.stream() again.")
        admission, work = engine.admit("stream", self._priority, (), None), Work(LEASE)
        work.kind = WorkKind.LEASE
        self._ended = engine.submit(admission, work, (), internal=True)
        ticket, granted = self._ended._ticket, engine.loop.new_waiter()
        ticket.uncount()  # or waiting leases would leave no room for the holders' work
        held = engine.held(self._ended)
        lease = self._lease = _Lease(held)

        def on_grant(handle: int) -> None:
            lease.handle = handle
            resolve(granted)

        def on_settled(_: Ticket) -> None:
            lease.released = True
            self._lifecycle.before_closing.discard(lease.release)
            resolve(granted)

        held.on_grant(on_grant)
        listen(ticket, on_settled)
        self._lifecycle.before_closing.add(lease.release)
        try:
            await granted
            engine.check_usable("stream")
            if ticket.reaped:
                await self._ended
        except BaseException:
            lease.release()
            raise
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        lease = self._lease
        assert lease is not None
        lease.release()
        try:
            if error is None:
                await self._ended.settled()
                self._ended.result()
        finally:
            for ticket in reversed(list(lease.unsettled.values())):
                ticket.cancel()

    def __cuda_stream__(self) -> tuple[int, int]:
        """The raw stream, for `cupy.cuda.Stream.from_external` and the like.

        Our own work reaches it a moment after the call that queues it, so `await drain()` before
        enqueuing something directly that must come after.
        """
        lease = self._held("__cuda_stream__")
        if not self._engine.device.has_cuda_streams:
            raise AiogpuError("The CPU device has no CUDA streams. Use run() on this stream.")
        return 0, lease.handle

    def drain(self) -> LaunchFuture[None]:
        """Resolves once everything so far is done, whether queued here or on the raw stream."""
        admission, work = self._admit("drain", "normal", ()), Work("drain()")
        work.kind = WorkKind.BORROW
        future = self._engine.submit(admission, work, ())
        held = self._engine.held(future)
        held.on_grant(lambda _: held.proceed())
        return future

    def stats(self) -> StreamCounters:
        if (lease := self._lease) is None:
            return StreamCounters(0, 0, 0, 0)
        ends = (lease.settled[state] for state in ("finished", "dropped", "failed"))
        return StreamCounters(len(lease.unsettled), *ends)

    def _held(self, operation: str) -> _Lease:
        if self._lease is None or self._lease.released or not self._lease.handle:
            raise RuntimeClosed(
                f"{operation}: the stream is not leased. Use it inside `async with gpu.stream()`."
            )
        return self._lease

    def _admit(self, operation: str, priority: Priority, after: After) -> Admission:
        self._engine.check_usable(operation)
        if priority not in ("normal", self._priority):
            raise ArgumentError(
                f"{operation}: work on a stream has the stream's priority. "
                f"Use gpu.stream(priority={priority!r})."
            )
        return self._engine.admit(operation, self._priority, after, self._held(operation))
