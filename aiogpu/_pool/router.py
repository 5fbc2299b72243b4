"""A pool's life and its choice of worker. Runs on the pool's one loop, so it needs no locks."""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from aiogpu._errors import AiogpuError, ArgumentError, Overloaded, RuntimeClosed, WorkerLost
from aiogpu._pool.broadcasts import Broadcasts
from aiogpu._pool.handle import Recipe, RemoteCall, WorkerHandle
from aiogpu._pool.pickling import Failure, Pickled, unpack
from aiogpu._pool.supervisor import Supervisor
from aiogpu._pool.transport import Item, Transport, Unfinished
from aiogpu._pool.worker import Settings

# How long workers may take to close, once no call is awaited any more.
CLOSE_TIMEOUT = 10.0


class Outcome(NamedTuple):
    """Errors travel as values, since futures replace some of them between threads."""

    value: Any = None
    error: Exception | None = None
    cancelled: bool = False
    is_item: bool = False


@dataclass(slots=True)
class Call:
    """A call or a stream, from when it is made."""

    operation: str
    request: Pickled
    retries: int = 0
    remote: RemoteCall | None = None

    def cancel(self) -> None:
        if self.remote is not None:
            self.remote.cancel()


class Router:
    def __init__(self, transport: Transport, max_pending: int, start_timeout: float | None) -> None:
        self._transport = transport
        self._max_pending, self._start_timeout = max_pending, start_timeout
        self.supervisors: list[Supervisor] = []
        self.opened: concurrent.futures.Future[Outcome] = concurrent.futures.Future()
        self._broadcasts = Broadcasts(start_timeout)
        self._awaited = self._waiting = self._turn = 0
        self._draining = False
        self._changed, self._stopping = asyncio.Event(), asyncio.Event()

    async def live(self, settings: Settings) -> None:
        """Open, and serve until `stop`. A failure to open is told once all is cleaned up."""
        try:
            pickled = self.pack("Pool: setup", settings)
            recipe = Recipe(self._transport, pickled, self._start_timeout, settings.grace)
            async with self._transport.connect() as placements:
                supervisors = [
                    Supervisor(recipe, each, self._broadcasts, self._announce)
                    for each in placements
                ]
                try:
                    await self._serve(supervisors)
                finally:
                    self.stop()
                    for supervisor in supervisors:
                        supervisor.kill()
        except Exception as error:
            if self.opened.done():
                raise
            self.opened.set_result(Outcome(error=error))
        finally:
            if not self.opened.done():
                self.opened.set_result(Outcome(error=RuntimeClosed("Pool: its loop is ending.")))

    async def _serve(self, supervisors: list[Supervisor]) -> None:
        owners = [each for each in supervisors for _ in range(each.size)]
        stopping = asyncio.create_task(self._stopping.wait())
        tasks: list[asyncio.Task[Any]] = [asyncio.create_task(each.start_one()) for each in owners]
        try:
            starting = asyncio.gather(*tasks)
            starting.add_done_callback(lambda done: done.cancelled() or done.exception())
            either: list[asyncio.Future[Any]] = [starting, stopping]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if stopping.done():
                return
            started = zip(owners, starting.result(), strict=True)
            tasks = [asyncio.create_task(owner.keep_replacing(each)) for owner, each in started]
            self.supervisors = supervisors
            self.opened.set_result(Outcome())
            await stopping
        finally:
            for task in (*tasks, stopping):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await asyncio.gather(*(each.close(CLOSE_TIMEOUT) for each in supervisors))

    async def drain(self) -> None:
        """Wait until no call is awaited any more."""
        self._draining = True
        while self._awaited:
            await self._changed.wait()

    def stop(self) -> None:
        self._stopping.set()
        self._announce()

    async def outcome(self, step: Callable[[Call], Awaitable[Outcome]], call: Call) -> Outcome:
        """Run `advance`, `close_stream` or `broadcast`."""
        self._awaited += 1
        try:
            return await step(call)
        except Exception as error:
            return Outcome(error=error)
        finally:
            call.request.buffers.clear()  # or a stream, or an error's traceback, keeps the copies
            self._awaited -= 1
            if self._draining and not self._awaited:
                self._announce()

    async def advance(self, call: Call) -> Outcome:
        """Get a call's result, or the next item of a stream."""
        if call.remote is None:
            pending = self._waiting + sum(map(Supervisor.count_calls, self.supervisors))
            if pending >= self._max_pending:
                raise Overloaded(
                    f"{call.operation}: {pending} calls are pending. Try again later, or raise "
                    "max_pending."
                )
        # If a whole node has died, its other workers may still look ready.
        suspect_nodes: set[str] = set()
        while True:
            if call.remote is None:
                worker = self._least_loaded(suspect_nodes)
                worker = worker or await self._next_ready(call.operation, suspect_nodes)
                call.remote = worker.send(call.request)
            reply, end = await call.remote.answer()
            if isinstance(reply, Item):
                return Outcome(_unpack_result(call.operation, reply.pickled), is_item=True)
            if isinstance(reply, Pickled):
                return Outcome(_unpack_result(call.operation, reply))
            worker, call.remote = call.remote.worker, None
            if reply is Unfinished.NOT_STARTED:
                continue
            if end is None and reply is Unfinished.CANCELLED:
                return Outcome(cancelled=True)
            # The worker's end decides, not the error's class: CuPy and task groups raise their own.
            lost = end or (reply if isinstance(reply, WorkerLost) else None)
            if lost is None or isinstance(lost, RuntimeClosed) or not call.retries:
                if isinstance(reply, Failure):
                    return Outcome(error=reply.error(str(worker)))
                assert lost is not None
                return Outcome(error=_for_a_caller(call.operation, lost))
            call.retries -= 1
            suspect_nodes.add(worker.node)

    async def close_stream(self, call: Call) -> Outcome:
        assert call.remote is not None
        call.cancel()
        reply, _ = await call.remote.answer()
        if isinstance(reply, Failure):
            return Outcome(error=reply.error(str(call.remote.worker)))
        return Outcome()

    async def broadcast(self, key: Hashable, call: Call) -> Outcome:
        kept = await asyncio.to_thread(call.request.snapshot)  # later workers need lent arrays too
        while True:
            await self._next_ready("broadcast", set())
            if results := await self._broadcasts.send(key, kept, self._members):
                return Outcome([_unpack_result("broadcast", each) for each in results])

    def _members(self) -> list[WorkerHandle]:
        serving = [worker for each in self.supervisors for worker in each.serving]
        spares = [worker for each in self.supervisors for worker in each.spares]
        return [each for each in serving + spares if each.end is None]

    def _least_loaded(self, suspect_nodes: set[str]) -> WorkerHandle | None:
        if self._stopping.is_set():
            raise RuntimeClosed("The pool closed before a worker took the call.")
        workers = [worker for each in self.supervisors for worker in each.serving]
        # Starting the scan one further each time shares out the ties.
        self._turn = turn = (self._turn + 1) % len(workers)
        return min(
            (each for each in workers[turn:] + workers[:turn] if each.end is None),
            key=lambda each: (each.node in suspect_nodes, len(each.calls)),
            default=None,
        )

    async def _next_ready(self, operation: str, suspect_nodes: set[str]) -> WorkerHandle:
        self._waiting += 1
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._start_timeout):
                    while (worker := self._least_loaded(suspect_nodes)) is None:
                        await self._changed.wait()
                    return worker
        finally:
            self._waiting -= 1
        trouble = self.supervisors[0].trouble
        raise WorkerLost(
            f"{operation}: no worker was ready within {self._start_timeout:g} s. The last "
            f"trouble was: {trouble!r}"
        ) from trouble

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def pack(self, where: str, value: object) -> Pickled:
        """For any thread."""
        try:
            return self._transport.packer.pack(value)
        except Exception as error:
            raise ArgumentError(
                f"{where}, or a value that goes with it, cannot be pickled: {error}. Make such "
                "objects in the worker, with setup."
            ) from error


def _for_a_caller(operation: str, end: AiogpuError) -> AiogpuError:
    advice = " The call may or may not have run. If it is safe to run twice, pass retries."
    may_retry = operation == "call" and isinstance(end, WorkerLost)
    return type(end)(f"{operation}: {end}{advice if may_retry else ''}")


def _unpack_result(operation: str, pickled: Pickled) -> Any:
    try:
        return unpack(pickled)
    except Exception as error:
        raise ArgumentError(
            f"{operation}: fn ran, but its result cannot be unpickled here: {error!r}. Return "
            "values whose classes the caller can import."
        ) from error
