"""Serves calls without graphs: those of an eager function, and those whose graphs are not made yet.

Each call is a `run` of its own as far as the pump knows. Whichever has its turn on the thread takes
the others that are waiting and have its shape along, so these batches need no timer either.
"""

import collections
import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from aiogpu._errors import CaptureError
from aiogpu._loops.asyncio_loop import LaunchFuture
from aiogpu._pump import MAX_SKIPS, Work, WorkKind
from aiogpu._runtime.admission import Admission
from aiogpu._runtime.call_queue import CallQueue
from aiogpu._runtime.capture.check import Results
from aiogpu._runtime.capture.function import Function, Host, Outputs, fill_template
from aiogpu._runtime.capture.settings import CallShape, Settings
from aiogpu._runtime.engine import Engine
from aiogpu._runtime.held import Held
from aiogpu._runtime.outcomes import duplicate
from aiogpu._work.arrays import Array
from aiogpu._work.binding import Uses

Prepare = Callable[[CallShape, Callable[[], list[Host]]], Results | None]
"""Gets a family of shapes ready, given a way to fetch examples of it."""


@dataclass(slots=True, eq=False)
class _Call:
    held: Held
    shape: CallShape

    @property
    def arguments(self) -> list[Array]:
        """Only the ticket holds them, so that a cancel releases them."""
        arguments: list[Array] = self.held.ticket.keep[0]
        return arguments


@dataclass
class Counters:
    batches_by_rows: collections.Counter[int] = field(default_factory=collections.Counter)
    used: int = 0
    computed: int = 0
    waits: tuple[int, float, int, int] = (0, 0, 0, 0)

    def add_wait(self, wait: int) -> None:
        count, total, least, most = self.waits
        self.waits = count + 1, total + wait, min(least, wait) if count else wait, max(most, wait)


class PlainCalls:
    def __init__(
        self, engine: Engine, function: Function, settings: Settings, queue: CallQueue
    ) -> None:
        self._engine, self._function, self._settings, self._queue = (
            engine,
            function,
            settings,
            queue,
        )
        self._lock = threading.Lock()
        # By priority and shape.
        self._waiting: dict[tuple[int, object], collections.deque[_Call]] = {}
        self.counters = Counters()

    @property
    def queued(self) -> int:
        with self._lock:
            return sum(not call.held.unwanted for each in self._waiting.values() for call in each)

    def submit(
        self,
        admission: Admission,
        work: Work,
        uses: Uses,
        arguments: list[Array],
        shape: CallShape,
        prepare: Prepare,
    ) -> LaunchFuture[Any]:
        work.kind = WorkKind.JOINED_CALL
        future = self._engine.submit(admission, work, [arguments, uses.keep], uses.external)
        call = _Call(self._engine.held(future), shape)
        key = admission.priority, (shape.family, shape.padded_length)

        def enqueue(_stream: int) -> None:
            with self._lock:
                self._waiting.setdefault(key, collections.deque()).append(call)
            self._queue.put(functools.partial(self._serve, prepare))

        call.held.on_grant(enqueue)
        return future

    def _serve(self, prepare: Prepare) -> None:
        device, begun = self._engine.device, list[_Call]()
        if not (calls := self._take()):
            return
        try:
            with device.using_stream(device.call_stream):
                begun += (call for call in calls if call.held.begin_call())
                for call, (result, error) in zip(
                    begun, self._outcomes(begun, prepare), strict=True
                ):
                    call.held.end_call(result) if error is None else call.held.fail_call(error)
        except BaseException as error:
            for call in calls:
                call.held.fail_call(duplicate(error))

    def _take(self) -> list[_Call]:
        """The most urgent calls of one shape, unless others have been waiting far longer."""
        with self._lock:
            if not self._waiting:
                return []
            most_rows = self._settings.max_batch or 1

            def rank(key: tuple[int, object]) -> int:
                return self._waiting[key][0].held.ticket.id + key[0] * MAX_SKIPS * most_rows

            queue = self._waiting[key := min(self._waiting, key=rank)]
            calls, rows = [queue.popleft()], 0
            while (
                queue and (rows := rows + calls[-1].shape.rows) + queue[0].shape.rows <= most_rows
            ):
                calls.append(queue.popleft())
            if not queue:
                del self._waiting[key]
            return calls

    def _outcomes(
        self, calls: list[_Call], prepare: Prepare
    ) -> list[tuple[Any, BaseException | None]]:
        """After a failure each call is tried alone, so that one bad value fails one caller."""
        if not calls:
            return []
        try:
            function, first = self._function, calls[0]
            results = prepare(
                first.shape,
                lambda: list(map(function.download, first.arguments, function.elements)),
            )
            return [(each, None) for each in self._batch(calls, results)]
        except BaseException as error:
            if len(calls) == 1 or isinstance(error, CaptureError):
                return [(None, error), *((None, duplicate(error)) for _ in calls[1:])]
        return [outcome for call in calls for outcome in self._outcomes([call], prepare)]

    def _batch(self, calls: list[_Call], results: Results | None) -> list[Any]:
        function, settings = self._function, self._settings
        rows, length = sum(call.shape.rows for call in calls), calls[0].shape.padded_length
        inputs = [self._join(calls, index, rows, length) for index in range(len(function.elements))]
        outputs, arrays = self._call_in_parts(inputs, rows)
        self._count(calls, length)

        on_host = [all(not each.on_device for each in call.arguments) for call in calls]
        downloaded = list(map(function.arrays.download, arrays)) if any(on_host) else []
        values, start = [], 0
        for call, to_host in zip(calls, on_host, strict=True):
            own = []
            for index, element in enumerate(outputs.elements):
                array = (downloaded if to_host else arrays)[index]
                if settings.max_batch:
                    array = array[start : start + call.shape.rows]
                if results is not None and results.shapes[index][1:2] == (-1,):
                    array = array[:, : call.shape.length]
                array = array.copy()
                own.append(
                    element.on_host(function.label, array)
                    if to_host
                    else function.as_given(array, element)
                )
            values.append(fill_template(outputs.template, own))
            start += call.shape.rows
        return values

    def _join(self, calls: list[_Call], index: int, rows: int, length: int) -> Any:
        """One argument of all the calls, as a new device array."""
        function, settings = self._function, self._settings
        element, parts = function.elements[index], [call.arguments[index] for call in calls]
        on_host = not any(part.on_device for part in parts)
        shape = settings.resized(parts[0].shape, rows, length)
        joined = (np.zeros if on_host else function.arrays.zeros)(shape, element.dtype)
        start = 0
        for part in parts:
            view = function.view(part, element)
            place = [slice(start, start + size) for size in part.shape[:1]]
            place += [slice(size) for size in part.shape[1:2]]
            joined[tuple(place)] = (
                view if on_host or part.on_device else function.arrays.upload(view)
            )
            start += part.shape[0] if settings.max_batch else 0
        return function.arrays.upload(joined) if on_host else joined

    def _call_in_parts(self, inputs: list[Any], rows: int) -> tuple[Outputs, list[Any]]:
        function, most = self._function, self._settings.max_batch

        def call(inputs: Sequence[Any]) -> tuple[Outputs, list[Any]]:
            outputs = function.call(list(map(function.as_given, inputs, function.elements)))
            return outputs, list(map(function.view, outputs.arrays, outputs.elements))

        if most is None or rows <= most:
            return call(inputs)
        wholes: list[Any] = []
        for start in range(0, rows, most):
            outputs, arrays = call([each[start : start + most] for each in inputs])
            wholes = wholes or [
                function.arrays.zeros((rows, *a.shape[1:]), a.dtype) for a in arrays
            ]
            for whole, part in zip(wholes, arrays, strict=True):
                whole[start : start + most] = part
        return outputs, wholes

    def _count(self, calls: list[_Call], length: int) -> None:
        counters, most = self.counters, self._settings.max_batch or 1
        rows = sum(call.shape.rows for call in calls)
        counters.batches_by_rows.update(min(rows - start, most) for start in range(0, rows, most))
        counters.used += sum(call.shape.rows * call.shape.length for call in calls)
        counters.computed += rows * length
        for call in calls:
            _, submitted, started, *_ = call.held.ticket.progress
            counters.add_wait(started - submitted)
