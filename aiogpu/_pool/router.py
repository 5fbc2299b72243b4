"""A pool's life and its choice of worker. Runs on the pool's one loop, so it needs no locks."""

import asyncio
import concurrent.futures
import contextlib
from typing import Any, NamedTuple

from aiogpu._errors import AiogpuError, ArgumentError, Overloaded, RuntimeClosed, WorkerLost
from aiogpu._pool.handle import Recipe, WorkerHandle
from aiogpu._pool.pickling import Failure, Pickled, unpack
from aiogpu._pool.supervisor import Supervisor
from aiogpu._pool.transport import Transport, Unfinished
from aiogpu._pool.worker import Settings

# How long workers may take to close, once no call is awaited any more.
CLOSE_TIMEOUT = 10.0


class Outcome(NamedTuple):
    """Errors travel as values, since futures replace some of them between threads."""

    value: Any = None
    error: Exception | None = None
    cancelled: bool = False


class Router:
    def __init__(self, transport: Transport, max_pending: int, start_timeout: float | None) -> None:
        self._transport = transport
        self._max_pending, self._start_timeout = max_pending, start_timeout
        self.supervisors: list[Supervisor] = []
        self.opened: concurrent.futures.Future[Outcome] = concurrent.futures.Future()
        self._awaited = self._waiting = self._turn = 0
        self._draining = False
        self._changed, self._stopping = asyncio.Event(), asyncio.Event()

    async def live(self, settings: Settings) -> None:
        """Open, and serve until `stop`. A failure to open is told once all is cleaned up."""
        try:
            pickled = self.pack("Pool: setup", settings)
            recipe = Recipe(self._transport, pickled, self._start_timeout, settings.grace)
            async with self._transport.connect() as placements:
                supervisors = [Supervisor(recipe, each, self._announce) for each in placements]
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

    async def call(self, call: Pickled, retries: int) -> Outcome:
        self._awaited += 1
        try:
            pending = self._waiting + sum(each.count_calls() for each in self.supervisors)
            if pending >= self._max_pending:
                raise Overloaded(
                    f"call: {pending} calls are pending. Try again later, or raise max_pending."
                )
            return await self._deliver(call, retries)
        except Exception as error:
            return Outcome(error=error)
        finally:
            call.buffers.clear()  # or an error's traceback would keep the copies
            self._awaited -= 1
            if self._draining and not self._awaited:
                self._announce()

    async def _deliver(self, call: Pickled, retries: int) -> Outcome:
        # If a whole node has died, its other workers may still look ready.
        suspect_nodes: set[str] = set()
        while True:
            worker = self._least_loaded(suspect_nodes) or await self._next_ready(suspect_nodes)
            reply, end = await worker.call(call)
            if isinstance(reply, Pickled):
                return Outcome(_unpack_result(reply))
            if reply is Unfinished.NOT_STARTED:
                continue
            if end is None and reply is Unfinished.CANCELLED:
                return Outcome(cancelled=True)
            # The worker's end decides, not the error's class: CuPy and task groups raise their own.
            lost = end or (reply if isinstance(reply, WorkerLost) else None)
            if lost is None or isinstance(lost, RuntimeClosed) or not retries:
                if isinstance(reply, Failure):
                    return Outcome(error=reply.error(str(worker)))
                assert lost is not None
                return Outcome(error=_for_a_call(lost))
            retries -= 1
            suspect_nodes.add(worker.node)

    def _least_loaded(self, suspect_nodes: set[str]) -> WorkerHandle | None:
        if self._stopping.is_set():
            raise RuntimeClosed("call: the pool closed before a worker took the call.")
        workers = [worker for each in self.supervisors for worker in each.serving]
        # Starting the scan one further each time shares out the ties.
        self._turn = turn = (self._turn + 1) % len(workers)
        return min(
            (each for each in workers[turn:] + workers[:turn] if each.end is None),
            key=lambda each: (each.node in suspect_nodes, len(each.calls)),
            default=None,
        )

    async def _next_ready(self, suspect_nodes: set[str]) -> WorkerHandle:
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
            f"call: no worker was ready within {self._start_timeout:g} s. The last "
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


def _for_a_call(end: AiogpuError) -> AiogpuError:
    advice = " The call may or may not have run. If it is safe to run twice, pass retries."
    return type(end)(f"call: {end}{advice if isinstance(end, WorkerLost) else ''}")


def _unpack_result(pickled: Pickled) -> Any:
    try:
        return unpack(pickled)
    except Exception as error:
        raise ArgumentError(
            f"call: fn ran, but its result cannot be unpickled here: {error!r}. Return values "
            "whose classes the caller can import."
        ) from error
