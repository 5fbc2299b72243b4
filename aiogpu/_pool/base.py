"""The side of a pool that its callers see, whatever carries the calls."""

import asyncio
import concurrent.futures
import contextvars
import math
import os
import warnings
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Self, TypeVar

import anyio

from aiogpu._engine.options import check_int
from aiogpu._errors import AiogpuError, ArgumentError, RuntimeClosed
from aiogpu._loops import running_identity, threads
from aiogpu._pool.handle import WorkerHandle
from aiogpu._pool.router import Outcome, Router
from aiogpu._pool.supervisor import Supervisor
from aiogpu._pool.transport import Transport
from aiogpu._pool.worker import Settings
from aiogpu._runtime.runtime import Runtime

T = TypeVar("T")
Setup = Callable[[Runtime], Awaitable[Any] | AbstractAsyncContextManager[Any]]

_MOST = 1_000_000  # well within the 32 bits in which Ray counts calls


class BasePool:
    def __init__(
        self,
        transport: Transport,
        setup: Setup | None,
        grace: float | None,
        max_pending: int,
        start_timeout: float,
        runtime_options: Mapping[str, Any] | None,
    ) -> None:
        check_count("Pool: max_pending", max_pending, 1)
        _check_seconds("Pool: start_timeout", start_timeout)
        if grace is not None:
            _check_seconds("Pool: grace", grace)
        if setup is not None and not callable(setup):
            raise ArgumentError(f"Pool: setup is {setup!r}. Pass an async function of the runtime.")
        self._settings = Settings(_checked_options(runtime_options), setup, grace)
        self._transport = transport
        self._router = Router(transport, max_pending, start_timeout)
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

    async def call(self, fn: Callable[..., Awaitable[T]], /, *args: Any, retries: int = 0) -> T:
        """Await `fn(gpu, *args)` in the least loaded worker; with a setup, `fn(gpu, state, *args)`.

        Arguments and the result are copies, and an error keeps its class. Leave the arguments
        unchanged until the call ends. A cancel returns at once, and cancels `fn`. If the worker
        dies or its device faults, the call is run again up to `retries` times: pass that only if
        running it twice is safe.
        """
        if not self._is_open():
            raise RuntimeClosed(
                "call: the pool is not open in this process. Use `async with Pool() as pool`."
            )
        if not callable(fn):
            raise ArgumentError(f"call: fn is {fn!r}. Pass an async function, without calling it.")
        check_count("call: retries", retries, 0)
        routed = self._router.call(fn, args, retries)
        outcome: Outcome
        if asyncio._get_running_loop() is self._loop:
            outcome = await routed
        else:
            future = self._start(routed)
            try:
                outcome = await threads.wait(future)
            finally:
                future.cancel()
        if outcome.cancelled:
            await threads.raise_cancelled(f"The call was cancelled in its {self._transport.noun}.")
        if outcome.error is not None:
            raise outcome.error
        result: T = outcome.value
        return result

    @property
    def healthy(self) -> bool:
        """Whether the pool is open and at least one worker is ready. Any thread may ask."""
        return any(worker.end is None for _, worker in self._serving())

    def _serving(self) -> Iterator[tuple[Supervisor, WorkerHandle]]:
        for supervisor in self._router.supervisors if self._is_open() else ():
            for worker in tuple(supervisor.serving):
                yield supervisor, worker

    def _is_open(self) -> bool:
        return self._open_in == os.getpid() and not self._loop.is_closed()

    def _start(self, coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)


def check_count(where: str, value: object, least: int) -> None:
    check_int(where, value, least, _MOST)


def _check_seconds(where: str, value: object) -> None:
    if isinstance(value, bool) or not (isinstance(value, int | float) and 0 < value < math.inf):
        raise ArgumentError(f"{where} is {value!r}. Pass seconds, above 0.")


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
