"""Calls that reach every worker, and that new workers repeat. Runs on the pool's loop."""

import asyncio
import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Hashable
from typing import Any

from aiogpu._errors import AiogpuError, WorkerLost
from aiogpu._pool.handle import WorkerHandle
from aiogpu._pool.pickling import Failure, Pickled

_Result = Pickled | Failure | AiogpuError
"""The last is the end of a worker that gave no reply."""


class Broadcasts:
    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._latest: dict[Hashable, tuple[int, Pickled]] = {}
        self._numbers = itertools.count(1)
        # Broadcasts take turns, and no worker joins the pool during one.
        self._lock = asyncio.Lock()

    async def send(
        self, key: Hashable, request: Pickled, members: Callable[[], list[WorkerHandle]]
    ) -> list[Pickled]:
        """Gives nothing if there was no worker to call."""
        await self._lock.acquire()
        task = self._sending = asyncio.create_task(self._send(key, request, members()))
        task.add_done_callback(lambda _: self._lock.release())
        await asyncio.wait((task,))  # a cancel must not leave some workers out
        if isinstance(results := task.result(), AiogpuError):
            raise results
        return results

    async def _send(
        self, key: Hashable, request: Pickled, workers: list[WorkerHandle]
    ) -> list[Pickled] | AiogpuError:
        outcomes = await asyncio.gather(*(self._call(each, request) for each in workers))
        results = [each for each in outcomes if isinstance(each, Pickled)]
        failures = {
            worker: each
            for worker, each in zip(workers, outcomes, strict=True)
            if not isinstance(each, Pickled)
        }
        if results:
            self._latest.pop(key, None)  # so that it goes last
            self._latest[key] = next(self._numbers), request
            for worker in failures:
                worker.dismiss("it missed a broadcast")
        return _error(failures, len(results)) if failures else results

    async def catch_up(self, worker: WorkerHandle) -> None:
        """The caller must add the worker to the members before it awaits anything else."""
        done = await self._repeat(worker, 0)  # the bulk of it, while others may still broadcast
        async with self._lock:
            await self._repeat(worker, done)

    async def _repeat(self, worker: WorkerHandle, done: int) -> int:
        for number, request in [each for each in self._latest.values() if each[0] > done]:
            if not isinstance(outcome := await self._call(worker, request), Pickled):
                raise WorkerLost(f"Pool: {worker} failed to repeat a broadcast: {_text(outcome)}")
            done = number
        return done

    async def _call(self, worker: WorkerHandle, request: Pickled) -> _Result:
        if worker.end is not None:
            return worker.end
        try:
            async with asyncio.timeout(self._timeout):
                reply, _ = await worker.send(request).answer()
        except TimeoutError:
            reply = Failure(None, f"it outlasted start_timeout={self._timeout:g} s", "")
        if isinstance(reply, Pickled | WorkerLost):
            return reply
        if not isinstance(reply, Failure):
            if (end := worker.end) is not None:
                return end
            reply = Failure(None, "it was cancelled, or its reply was lost", "")
        if reply.began:  # it may have changed half of the state
            worker.dismiss("a broadcast failed in it")
        return reply


def _error(failures: dict[WorkerHandle, Failure | AiogpuError], successes: int) -> AiogpuError:
    ends = [each for each in failures.values() if isinstance(each, AiogpuError)]
    kind = type(ends[0]) if len(ends) == len(failures) else AiogpuError
    effect = (
        f"It holds in the other {successes}, and the replacements of these will repeat it"
        if successes
        else "The pool keeps its earlier state, and replaces each worker in which fn began"
    )
    lines = "".join(f"\n  {worker}: {_text(each)}" for worker, each in failures.items())
    error = kind(f"broadcast: fn failed in {len(failures)} of the workers. {effect}.{lines}")
    for worker, each in failures.items():
        if isinstance(each, Failure) and each.traceback:
            error.__cause__ = each.error(str(worker))
            break
    return error


def _text(failure: Failure | AiogpuError) -> str:
    return failure.summary if isinstance(failure, Failure) else str(failure)


def function_key(fn: Any, enclosing: tuple[object, ...] = ()) -> Hashable:
    """Equal for the closures and partials of one `def`, unless they wrap different functions."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    if not hasattr(fn, "__code__"):
        return type(fn).__module__, type(fn).__qualname__
    wrapped = []
    for cell in fn.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is empty
            if inspect.isfunction(inner := cell.cell_contents) and inner not in enclosing:
                wrapped.append(function_key(inner, (*enclosing, inner)))
    return fn.__module__, fn.__qualname__, fn.__code__, *wrapped
