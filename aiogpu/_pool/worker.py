"""What runs in each worker's process: one runtime, its warm state, and the calls."""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from aiogpu._errors import ArgumentError, DeviceFault, WorkerLost
from aiogpu._loops.loop import resolve
from aiogpu._pool.children import end_children_with_this_process
from aiogpu._pool.context import within
from aiogpu._pool.grace import Grace, SubmittedWork, submitted
from aiogpu._pool.imports import run_leading_imports
from aiogpu._pool.pickling import Failure, Packer, Pickled, unpack
from aiogpu._pool.snapshots import check_lent_arrays
from aiogpu._pool.transport import Item, Reply, Unfinished, is_final
from aiogpu._runtime.runtime import Runtime

Send = Callable[[Reply], object]


class Settings(NamedTuple):
    runtime_options: Mapping[str, Any]
    setup: Callable[[Runtime], Any] | None
    grace: float | None
    start_timeout: float | None


class _Call:
    """It sends one reply each time that the pool asks, so no reply can overtake another."""

    task: asyncio.Task[Reply]

    def __init__(self, send: Send, forget: Callable[[], object]) -> None:
        self._send: Send | None = send
        self._forget = forget
        self._unsent: list[Reply] = []
        self._asked: asyncio.Future[None] | None = None
        self.work = SubmittedWork()
        # `Task.cancelling` would not do, since a failed TaskGroup leaves it raised.
        self.is_cancelled = False

    def ask(self, send: Send) -> None:
        self._send = send
        if self._unsent:
            self.reply(self._unsent.pop(0))
        elif self._asked is not None:
            resolve(self._asked)

    async def asked(self) -> None:
        self._asked = asyncio.get_running_loop().create_future()
        await self._asked

    def reply(self, reply: Reply) -> None:
        send, self._send = self._send, None
        if send is None:
            self._unsent.append(reply)
            return
        if is_final(reply):
            self._forget()
        send(reply)

    def on_done(self, task: asyncio.Task[Reply]) -> None:
        self.reply(Unfinished.CANCELLED if task.cancelled() else task.result())


class Worker:
    def __init__(
        self, device: str, packer: Packer, on_end: Callable[[DeviceFault | WorkerLost], None]
    ) -> None:
        self._device, self._packer, self._on_end = device, packer, on_end
        self._state: tuple[object, ...] = ()
        self._calls: dict[int, _Call] = {}
        self._grace: Grace | None = None
        self._accepting = True
        self._leave = asyncio.Event()
        end_children_with_this_process()

    def load(self, settings: Pickled) -> None:
        """Import the setup's code. `open` reports a failure."""
        self._settings: Settings | Failure
        try:
            loaded: Settings = _unpack_or_explain("the setup", settings)
            run_leading_imports(loaded.setup)
            self._settings = loaded
        except BaseException as error:
            self._settings = self._packer.failure(error)

    async def open(self) -> str | Failure:
        """Open the runtime and run the setup. Returns the name of the device."""
        if isinstance(settings := self._settings, Failure):
            return settings
        opened: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._life = asyncio.create_task(self._live(settings, opened))
        await asyncio.wait((opened, self._life), return_when=asyncio.FIRST_COMPLETED)
        if self._life.done() and (failure := self._life.result()) is not None:
            return failure
        return self._gpu.device

    async def _live(self, settings: Settings, opened: asyncio.Future[None]) -> Failure | None:
        # One task enters and leaves, as a setup that holds a task group requires.
        try:
            options, setup, grace, start_timeout = settings
            async with contextlib.AsyncExitStack() as stack:
                runtime = Runtime(self._device, on_fault=self._end, **options)
                self._gpu = await stack.enter_async_context(runtime)
                if setup is not None:
                    made = setup(self._gpu)
                    if isinstance(made, contextlib.AbstractAsyncContextManager):
                        made = stack.enter_async_context(made)
                    self._state = (await _awaitable("Pool: setup", made),)
                if grace is not None:
                    self._grace = Grace(self._gpu._engine, grace, start_timeout, self._end)
                opened.set_result(None)
                await self._leave.wait()
        except BaseException as error:
            failure = self._packer.failure(error)
            if opened.done() and not self._leave.is_set():
                lost = WorkerLost("its setup ended with an error, which is in the log")
                lost.add_note(failure.traceback)
                self._end(lost)
            return failure
        return None

    def start_call(self, number: int, request: Pickled, send: Send) -> None:
        call = self._calls[number] = _Call(send, functools.partial(self._calls.pop, number))
        call.task = asyncio.create_task(self._answer(call, request))
        call.task.add_done_callback(call.on_done)

    def resume(self, number: int, send: Send) -> None:
        self._calls[number].ask(send)

    def cancel(self, number: int) -> bool:
        """False if the call has sent its last reply, or has not arrived yet."""
        if (call := self._calls.get(number)) is None:
            return False
        # Only once, since a second cancel would interrupt its cleaning up.
        if not call.is_cancelled and call.task.cancel():
            call.is_cancelled = True
            if self._grace is not None:
                restart = functools.partial(call.reply, Unfinished.PREPARING)
                self._grace.extend_until_done(call.task, call.work, restart)
        return True

    async def close(self) -> Failure | None:
        """Cancel the calls that are left, then leave the setup and the runtime."""
        self._accepting = False
        for number in self._calls:
            self.cancel(number)
        if self._calls:
            await asyncio.wait([each.task for each in self._calls.values()])
        self._leave.set()
        return await self._life

    async def _answer(self, call: _Call, request: Pickled) -> Reply:
        if not self._accepting:
            return Unfinished.NOT_STARTED
        if self._grace is None:
            return await self._run(call, request)
        submitted.set(call.work)
        try:
            return await self._run(call, request)
        finally:
            call.work.is_open = False
            if not call.is_cancelled:
                self._grace.watch_abandoned(call.work)
            elif self._accepting:
                # The pool times this reply. It must, since an endless kernel can block this loop.
                await call.work.settled()

    async def _run(self, call: _Call, request: Pickled) -> Reply:
        reply: Reply
        fn: Any = None
        made = None
        try:
            check_lent_arrays(request)
            operation, fn, args, caller = _unpack_or_explain("the call", request)
            with within(caller):
                made = fn(self._gpu, *self._state, *args)
                if operation == "stream":
                    made = self._iterate(call, _generator(made))
                reply = self._pack_result(operation, await _awaitable(f"{operation}: fn", made))
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            began = made is not None or not (fn is None or inspect.iscoroutinefunction(fn))
            reply = self._packer.failure(error)._replace(began=began)
        if not self._gpu.healthy:
            await asyncio.sleep(0)  # the runtime tells of a fault from the loop's next turn
            self._end(DeviceFault("A call closed the worker's runtime. Leave it open."))
        return reply

    async def _iterate(self, call: _Call, generator: AsyncGenerator[Any, Any]) -> None:
        """One task takes every step, as a generator with a timeout or a task group requires."""
        try:
            async with contextlib.aclosing(generator):
                step: Callable[[], Awaitable[Any]] = generator.__anext__
                while not call.is_cancelled:
                    call.reply(Item(self._pack_result("stream", await step())))
                    try:
                        await call.asked()
                        step = generator.__anext__
                    except asyncio.CancelledError as cancel:  # it may be the generator's own
                        step = functools.partial(generator.athrow, cancel)
        except* (StopAsyncIteration, GeneratorExit):  # a task group puts the second in a group
            pass

    def _pack_result(self, operation: str, result: object) -> Pickled:
        try:
            # A copy, since the next call may write to an array that this one returned.
            return self._packer.pack(result).snapshot()
        except Exception as error:
            raise ArgumentError(
                f"{operation}: fn ran, but its result cannot be pickled: {error}. Return host "
                "values."
            ) from error

    def _end(self, reason: DeviceFault | WorkerLost) -> None:
        if self._accepting:
            self._accepting = False
            self._on_end(reason)


def _generator(value: Any) -> AsyncGenerator[Any, Any]:
    if inspect.isasyncgen(value):
        return value
    if inspect.iscoroutine(value):
        value.close()
    raise ArgumentError(
        f"stream: fn returned {type(value).__name__}. Pass an `async def` that yields its items."
    )


def _awaitable(where: str, value: Any) -> Any:
    if not inspect.isawaitable(value):
        raise ArgumentError(
            f"{where} returned {type(value).__name__}, which cannot be awaited. Use `async def` "
            "and `return`: only pool.stream takes a function that yields."
        )
    return value


def _unpack_or_explain(what: str, pickled: Pickled) -> Any:
    try:
        return unpack(pickled)
    except Exception as error:
        raise ArgumentError(
            f"The worker cannot unpickle {what}: {error!r}. Make that code importable where the "
            "workers run. On Ray, install it on every node or send it with runtime_env."
        ) from error
