"""Serves calls without graphs: those of an eager function, and those whose graphs are not made yet.

Each call is a `run` of its own as far as the pump knows. Whichever has its turn on the thread takes
the others that are waiting and have its shape along, so these batches need no timer either.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from aiogpu._capture.check import Results
from aiogpu._capture.function import Function, Host, Outputs, fill_template
from aiogpu._capture.settings import CallShape, Settings
from aiogpu._capture.stats import Counters
from aiogpu._capture.waiting_calls import Call, WaitingCalls
from aiogpu._engine.admission import Admission
from aiogpu._engine.engine import Engine
from aiogpu._engine.outcomes import duplicate
from aiogpu._errors import CaptureError
from aiogpu._loops.asyncio_loop import LaunchFuture
from aiogpu._pump import Work, WorkKind
from aiogpu._stats import timing_of
from aiogpu._tags import current_name
from aiogpu._work.arrays import Array
from aiogpu._work.binding import Uses

Prepare = Callable[[CallShape, Callable[[], list[Host]]], Results | None]
"""Gets a family of shapes ready, given a way to fetch examples of it."""


class PlainCalls:
    def __init__(self, engine: Engine, function: Function, settings: Settings) -> None:
        self._engine, self._function, self._settings = engine, function, settings
        self._queue = engine.call_queue("run" if settings.eager else "capture")
        self.waiting = WaitingCalls(settings.max_batch or 1)
        self.counters = Counters()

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
        call = Call(self._engine.held(future), shape, admission.priority, current_name())

        def enqueue(_stream: int) -> None:
            self.waiting.add(call)
            self._queue.put(functools.partial(self._serve, prepare))

        call.held.on_grant(enqueue)
        return future

    def _serve(self, prepare: Prepare) -> None:
        device, begun = self._engine.device, list[Call]()
        if not (calls := self.waiting.take_batch()):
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

    def _outcomes(
        self, calls: list[Call], prepare: Prepare
    ) -> list[tuple[Any, BaseException | None]]:
        """After a failure each call is tried alone, so that one bad value fails one caller."""
        if not calls:
            return []
        try:
            function, first = self._function, calls[0]
            results = prepare(first.shape, lambda: function.download_arguments(first.arguments))
            return [(each, None) for each in self._batch(calls, results)]
        except BaseException as error:
            # A capture is too slow to try again for each call.
            if len(calls) == 1 or (isinstance(error, CaptureError) and not self._settings.eager):
                return [(None, error), *((None, duplicate(error)) for _ in calls[1:])]
        return [outcome for call in calls for outcome in self._outcomes([call], prepare)]

    def _batch(self, calls: list[Call], results: Results | None) -> list[Any]:
        function, settings = self._function, self._settings
        rows, length = sum(call.shape.rows for call in calls), calls[0].shape.padded_length
        inputs = [self._join(calls, index, rows, length) for index in range(len(function.elements))]
        outputs, arrays = self._call_in_parts(inputs, rows)
        self._count(calls, rows, length)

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

    def _join(self, calls: list[Call], index: int, rows: int, length: int) -> Any:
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

    def _count(self, calls: list[Call], rows: int, length: int) -> None:
        counters, most = self.counters, self._settings.max_batch or 1
        sizes = [min(rows - start, most) for start in range(0, rows, most)]
        counters.add(sizes, [timing_of(call.held.ticket).queued for call in calls])
        counters.used += sum(call.shape.rows * call.shape.length for call in calls)
        counters.computed += rows * length
