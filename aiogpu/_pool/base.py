"""The side of a pool that its callers see, whatever carries the calls."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import os
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import anyio

from aiogpu._checks import check_count, check_seconds
from aiogpu._errors import AiogpuError, ArgumentError, RuntimeClosed
from aiogpu._loops import running_identity, threads
from aiogpu._pool.broadcasts import function_key
from aiogpu._pool.context import read_context
from aiogpu._pool.router import Call, Outcome, Router
from aiogpu._pool.snapshots import Snapshots
from aiogpu._pool.stream import PoolStream
from aiogpu._pool.transport import Transport
from aiogpu._pool.worker import Settings
from aiogpu._runtime.runtime import Runtime

T = TypeVar("T")
Setup = Callable[[Runtime], Awaitable[Any] | AbstractAsyncContextManager[Any]]
_Step = Callable[[Call], Awaitable[Outcome]]

_MOST_PENDING = 1_000_000  # well within the 32 bits in which Ray counts calls


@dataclass(frozen=True, slots=True)
class WorkerStatus:
    """While a worker is not `ready`, `pid` and `node` are those of the process that ended."""

    ready: bool
    calls: int
    restarts: int
    pid: int
    device: str
    spares: int
    """How many spares are ready on its device."""
    trouble: str | None
    """Why the latest process on its device ended, or did not start."""
    node: str = ""
    """Ray's id of its machine."""


class BasePool:
    def __init__(
        self,
        transport: Transport,
        setup: Setup | None,
        grace: float | None,
        max_pending: int,
        start_timeout: float | None,
        runtime_options: Mapping[str, Any] | None,
    ) -> None:
        max_pending = check_count("Pool: max_pending", max_pending, most=_MOST_PENDING)
        check_seconds("Pool: start_timeout", start_timeout)
        check_seconds("Pool: grace", grace)
        if setup is not None and not callable(setup):
            raise ArgumentError(f"Pool: setup is {setup!r}. Pass an async function of the runtime.")
        self._settings = Settings(_checked_options(runtime_options), setup, grace, start_timeout)
        self._transport = transport
        self._router = Router(transport, max_pending, start_timeout)
        self._snapshots = Snapshots()
        self._has_spans = bool(self._settings.runtime_options.get("spans"))
        self._entered = False
        self._open_in: int | None = None

    async def __aenter__(self) -> Self:
        if self._entered:
            raise AiogpuError("A pool opens only once. Make a new Pool.")
        # The caller's own loop if it can be, since a thread starves for the GIL beside a busy loop.
        loop = running_identity()
        if self._transport.blocks or not isinstance(loop, asyncio.AbstractEventLoop):
            loop = threads.background_loop()
        self._loop, self._entered = loop, True
        self._life = contextvars.Context().run(self._start, self._router.live(self._settings))
        try:
            if (error := (await threads.wait(self._router.opened)).error) is not None:
                raise error
            if self._transport.warning is not None:
                warnings.warn(self._transport.warning, RuntimeWarning, stacklevel=2)
        except BaseException:
            # Not awaited, since a cancel would then have to wait until Ray has started.
            self._loop.call_soon_threadsafe(self._router.stop)
            raise
        self._open_in = os.getpid()
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        inherited, self._open_in = self._open_in != os.getpid(), None
        if inherited or self._life.done():
            return
        try:
            if error is None:
                await threads.wait(self._start(self._router.drain()))
        finally:
            self._loop.call_soon_threadsafe(self._router.stop)
            with anyio.CancelScope(shield=True):
                await threads.wait(self._life)

    def call(
        self, fn: Callable[..., Awaitable[T]], /, *args: Any, retries: int = 0
    ) -> Coroutine[Any, Any, T]:
        """Await `fn(gpu, *args)` in the least loaded worker; with a setup, `fn(gpu, state, *args)`.

        `fn` gets copies of the arguments as they are now, and runs once the result is awaited. An
        error keeps its class. A cancel returns at once, and cancels `fn`. If the worker dies or its
        device faults, the call is run again up to `retries` times: pass that only if running it
        twice is safe.
        """
        return self._result(self._router.advance, self._new_call("call", fn, args, retries))

    def stream(self, fn: Callable[..., AsyncIterator[T]], /, *args: Any) -> PoolStream[T]:
        """Iterate over the async generator `fn` in a worker. It gets its arguments as in `call`.

        The generator runs only while you wait for its next item. It is closed when you call
        `aclose`, cancel that wait, or drop the stream. A lost worker ends it with `WorkerLost`.
        """
        call, router = self._new_call("stream", fn, args), self._router
        return PoolStream(
            next_item=functools.partial(self._outcome, router.advance, call),
            close=functools.partial(self._close_stream, call),
            cancel=functools.partial(self._cancel, call),
        )

    def broadcast(
        self, fn: Callable[..., Awaitable[T]], /, *args: Any
    ) -> Coroutine[Any, Any, list[T]]:
        """Call `fn` in every worker and spare, and give their results.

        A later worker repeats the latest broadcast of each function, after `setup`. A worker in
        which `fn` fails is replaced, and the error names it. A broadcast that has begun goes on
        after a cancel.
        """
        step = functools.partial(self._router.broadcast, function_key(fn))
        return self._result(step, self._new_call("broadcast", fn, args))

    def _new_call(
        self, operation: str, fn: object, args: tuple[Any, ...], retries: int = 0
    ) -> Call | ArgumentError:
        """An error is kept for the `await`, so that `gather` can tell it from the other calls."""
        if not callable(fn):
            return ArgumentError(f"{operation}: fn is {fn!r}. Pass a function, without calling it.")
        try:
            retries = check_count("call: retries", retries, 0)
            contents = operation, fn, args, read_context(self._has_spans)
            request = self._router.pack(f"{operation}: fn", contents)
            return Call(operation, self._snapshots.take(request), retries)
        except ArgumentError as error:
            return error

    async def _result(self, step: _Step, call: Call | ArgumentError) -> Any:
        return (await self._outcome(step, call)).value

    async def _outcome(self, step: _Step, call: Call | ArgumentError) -> Outcome:
        """Run a step of the router on the pool's loop, and raise its error here."""
        if isinstance(call, ArgumentError):
            raise call
        if not self._is_open():
            raise RuntimeClosed(
                f"{call.operation}: the pool is not open in this process. Use "
                "`async with Pool() as pool`."
            )
        routed = self._router.outcome(step, call)
        if asyncio._get_running_loop() is self._loop:
            outcome = await routed
        else:
            future = self._start(routed)
            try:
                outcome = await threads.wait(future)
            finally:
                future.cancel()
        if outcome.cancelled:
            await threads.raise_cancelled("The call was cancelled in its worker.")
        if outcome.error is not None:
            raise outcome.error
        return outcome

    async def _close_stream(self, call: Call | ArgumentError) -> None:
        if self._is_open():  # or else closing the pool closes the generator
            await self._outcome(self._router.close_stream, call)

    def _cancel(self, call: Call | ArgumentError) -> None:
        """For any thread."""
        if isinstance(call, Call) and self._is_open():
            with contextlib.suppress(RuntimeError):  # the loop has just closed
                self._loop.call_soon_threadsafe(call.cancel)

    @property
    def healthy(self) -> bool:
        """Whether the pool is open and at least one worker is ready. Any thread may ask."""
        return any(each.ready for each in self.workers())

    def workers(self) -> tuple[WorkerStatus, ...]:
        """A snapshot of each worker, or nothing unless the pool is open. Any thread may ask."""
        return tuple(
            WorkerStatus(
                ready=worker.end is None,
                calls=len(worker.calls),
                restarts=worker.restarts,
                pid=worker.pid,
                device=worker.device,
                spares=len(supervisor.spares),
                trouble=None if trouble is None else f"{type(trouble).__name__}: {trouble}",
                node=worker.node,
            )
            for supervisor in (self._router.supervisors if self._is_open() else ())
            for trouble in (supervisor.trouble,)
            for worker in tuple(supervisor.serving)
        )

    def _is_open(self) -> bool:
        return self._open_in == os.getpid() and not self._loop.is_closed()

    def _start(self, coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)


def _checked_options(given: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        options = dict(given or {})
        Runtime("cpu", on_fault=None, **options)
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            f"Pool: runtime_options is {given!r}. Pass a dict of Runtime's keyword arguments, "
            "other than device and on_fault."
        ) from error
    return options
