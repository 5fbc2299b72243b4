"""What runs in each worker's process: one runtime, its warm state, and the calls."""

import asyncio
import contextlib
import contextvars
import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from aiogpu._errors import ArgumentError, DeviceFault, WorkerLost
from aiogpu._loops.asyncio_loop import LaunchFuture
from aiogpu._loops.loop import listen
from aiogpu._pool.context import within
from aiogpu._pool.pickling import Failure, Packer, Pickled, unpack
from aiogpu._pool.snapshots import check_lent_arrays
from aiogpu._pool.transport import GraceOver, Reply, Unfinished
from aiogpu._runtime.runtime import Runtime


class Settings(NamedTuple):
    runtime_options: Mapping[str, Any]
    setup: Callable[[Runtime], Any] | None
    grace: float | None


class Worker:
    def __init__(
        self, device: str, packer: Packer, on_end: Callable[[DeviceFault | WorkerLost], None]
    ) -> None:
        self._device, self._packer, self._on_end = device, packer, on_end
        self._state: tuple[object, ...] = ()
        self._calls: dict[int, asyncio.Task[Reply]] = {}
        # `Task.cancelling` would not do, since a failed TaskGroup leaves it raised.
        self._cancelled: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()
        self._watchers: set[asyncio.Task[None]] = set()
        self._accepting = True
        self._leave = asyncio.Event()

    async def open(self, settings: Pickled) -> str | Failure:
        """Open the runtime and run the setup. Returns the name of the device."""
        opened: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._life = asyncio.create_task(self._live(settings, opened))
        await asyncio.wait((opened, self._life), return_when=asyncio.FIRST_COMPLETED)
        if self._life.done() and (failure := self._life.result()) is not None:
            return failure
        return self._gpu.device

    async def _live(self, settings: Pickled, opened: asyncio.Future[None]) -> Failure | None:
        # One task enters and leaves, as a setup that holds a task group requires.
        try:
            options, setup, self._grace = _unpack_or_explain("the setup", settings)
            async with contextlib.AsyncExitStack() as stack:
                runtime = Runtime(self._device, on_fault=self._end, **options)
                self._gpu = await stack.enter_async_context(runtime)
                if setup is not None:
                    made = setup(self._gpu)
                    if isinstance(made, contextlib.AbstractAsyncContextManager):
                        made = stack.enter_async_context(made)
                    self._state = (await _awaitable("Pool: setup", made),)
                if self._grace is not None:
                    self._gpu._engine.observe(_note_submission)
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

    def start_call(self, number: int, call: Pickled) -> asyncio.Task[Reply]:
        """The task gives the reply, unless it is cancelled."""
        task = self._calls[number] = asyncio.create_task(self._answer(call))
        task.add_done_callback(lambda _: self._calls.pop(number))
        return task

    def cancel(self, number: int) -> bool:
        """False if the call has ended, or has not arrived yet."""
        if (task := self._calls.get(number)) is None:
            return False
        self._cancelled.add(task)
        return task.cancel()

    async def close(self) -> Failure | None:
        """Cancel the calls that are left, then leave the setup and the runtime."""
        self._accepting = False
        for number, task in self._calls.items():
            if task not in self._cancelled:  # a second cancel would interrupt its cleaning up
                self.cancel(number)
        if self._calls:
            await asyncio.wait(self._calls.values())
        self._leave.set()
        return await self._life

    async def _answer(self, call: Pickled) -> Reply:
        if not self._accepting:
            return Unfinished.NOT_STARTED
        if self._grace is None:
            return await self._run(call)
        _submitted.set(work := _SubmittedWork())
        try:
            return await self._run(call)
        finally:
            await self._account_for(work.finish(), self._grace)

    async def _run(self, call: Pickled) -> Reply:
        reply: Reply
        try:
            check_lent_arrays(call)
            fn, args, caller = _unpack_or_explain("the call", call)
            with within(caller):
                result = await _awaitable("call: fn", fn(self._gpu, *self._state, *args))
            reply = self._pack_result(result)
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            reply = self._packer.failure(error)
        if not self._gpu.healthy:
            await asyncio.sleep(0)  # the runtime tells of a fault from the loop's next turn
            self._end(DeviceFault("A call closed the worker's runtime. Leave it open."))
        return reply

    async def _account_for(self, unsettled: list[LaunchFuture[Any]], grace: float) -> None:
        """See to it that the worker is killed if a call's cancelled work outlasts `grace`."""
        if asyncio.current_task() in self._cancelled:
            # The pool times this reply. It must, since an endless kernel can block this loop too.
            while unsettled and self._accepting:
                await unsettled.pop().settled()
        elif abandoned := [each for each in unsettled if each.cancelled()]:  # by `fn` itself
            self._watchers.add(watcher := asyncio.create_task(self._watch(abandoned, grace)))
            watcher.add_done_callback(self._watchers.discard)

    async def _watch(self, abandoned: list[LaunchFuture[Any]], grace: float) -> None:
        try:
            async with asyncio.timeout(grace):
                for future in abandoned:
                    await future.settled()
        except TimeoutError:
            self._end(GraceOver(f"it was killed, since cancelled work outlasted {grace=:g} s"))

    def _pack_result(self, result: object) -> Pickled:
        try:
            # A copy, since the next call may write to an array that this one returned.
            return self._packer.pack(result).snapshot()
        except Exception as error:
            raise ArgumentError(
                f"call: fn ran, but its result cannot be pickled: {error}. Return host values."
            ) from error

    def _end(self, reason: DeviceFault | WorkerLost) -> None:
        if self._accepting:
            self._accepting = False
            self._on_end(reason)


class _SubmittedWork:
    """The unsettled operations of one call, and of the tasks that it started."""

    def __init__(self) -> None:
        self._futures: set[LaunchFuture[Any]] = set()
        self._finished = False

    def add(self, future: LaunchFuture[Any]) -> None:
        if not self._finished:
            self._futures.add(future)
            listen(future._ticket, lambda _: self._futures.discard(future))

    def finish(self) -> list[LaunchFuture[Any]]:
        self._finished = True
        return list(self._futures)


_submitted: contextvars.ContextVar[_SubmittedWork] = contextvars.ContextVar("aiogpu pool call")


def _note_submission(future: LaunchFuture[Any]) -> None:
    if (work := _submitted.get(None)) is not None:
        work.add(future)


def _awaitable(where: str, value: Any) -> Any:
    if not inspect.isawaitable(value):
        raise ArgumentError(
            f"{where} returned {type(value).__name__}, which cannot be awaited. Use `async def`."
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
