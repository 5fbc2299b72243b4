"""Serves a batch by calling the function: an eager one, or any for a shape that has no graphs.

The pump forms the batch and packs its rows as it would for a replay.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from aiogpu._capture.axes import padded
from aiogpu._capture.elements import Element
from aiogpu._capture.function import Function
from aiogpu._capture.packing import PACKED, Packer
from aiogpu._capture.results import Form
from aiogpu._capture.routes import Route, layouts, side_by_side
from aiogpu._capture.signature import ROWS, Sizes, cells
from aiogpu._devices.device import Shape
from aiogpu._engine.engine import Engine
from aiogpu._engine.held import carriable
from aiogpu._engine.outcomes import duplicate
from aiogpu._errors import CaptureError
from aiogpu._libraries.jax import JAX
from aiogpu._pump import BatchQueue, Bucket, EagerBatch, begin_batch

_BYTE = np.dtype(np.uint8)
_MOST_KEPT_BYTES = 64 << 20
_ALWAYS = 2**64 - 1


class _Member(NamedTuple):
    index_in_batch: int
    route: Route
    rows: int
    shapes: list[Shape]
    """Of one row of each argument."""
    on_device: bool


class EagerCalls:
    def __init__(self, engine: Engine, function: Function, *, is_eager: bool) -> None:
        self._engine, self._function = engine, function
        self._unrecorded = [] if is_eager else engine.unrecorded_calls
        self.queue = BatchQueue(function.label, 0, function.guard.sentry)
        self.alone = Bucket(self.queue, 0, 1, ())
        """For requests that share no batch."""
        self._host = np.empty(0, _BYTE)  # kept, since packing into new pages takes far longer

    def on_grant(self, _stream: int) -> None:
        try:
            self._engine.call_queue("run").put(self._serve)
        except RuntimeError as error:
            self._end(begin_batch(self._engine.frontend, self.queue), error)

    def _serve(self) -> None:
        device, batch = self._engine.device, None
        self._unrecorded.append(self._function.label)
        try:
            with self._function.in_turn(), device.using_stream(device.call_stream, restore=False):
                if (batch := begin_batch(self._engine.frontend, self.queue)) is not None:
                    self._answer(batch, [self._member(*each) for each in enumerate(batch.requests)])
                    batch.end()
        except BaseException as error:
            self._end(batch or begin_batch(self._engine.frontend, self.queue), error)
        finally:
            self._unrecorded.remove(self._function.label)

    def _end(self, batch: EagerBatch | None, error: BaseException) -> None:
        if batch is not None:
            for index in range(len(batch.requests)):
                batch.settle(
                    index, duplicate(carriable(self._function.label, error)), True, _ALWAYS
                )
            batch.end()

    def _member(self, index: int, request: tuple[Route, int, list[int], bool]) -> _Member:
        route, rows, extents, on_device = request
        shapes = self._function.signature.row_shapes(extents)
        return _Member(index, route, 0 if route.is_empty else rows, shapes, on_device)

    def _answer(self, batch: EagerBatch, members: list[_Member]) -> None:
        """After a failure each request is tried alone, so that one bad value fails one caller."""
        guard, outcomes, failed = self._function.guard, list[Any](), False
        guard.watch_replacements()
        # A change that only this thread has seen may be half made, and then the rest will show.
        is_complete = guard.sentry.stamp == guard.stamp_on_loop
        stamp, guard.is_serving = guard.sentry.stamp - guard.refills, True
        try:
            outcomes = self._results(batch, members) if members else []
        except BaseException as error:
            outcomes, failed = [carriable(self._function.label, error)], True
        last, guard.is_serving = guard.sentry.stamp, False
        whole_until = 0 if last - guard.refills != stamp else _ALWAYS if is_complete else last
        if len(outcomes) == len(members):
            for member, outcome in zip(members, outcomes, strict=True):
                batch.settle(member.index_in_batch, outcome, failed, whole_until)
        else:
            for member in members:
                self._answer(batch, [member])

    def _results(self, batch: EagerBatch, members: list[_Member]) -> list[Any]:
        function, route = self._function, members[0].route
        signature, arrays = function.signature, function.arrays
        # A request of a route with graphs is here to show its own error, or they are outdated.
        is_padded = route.padded is not None and route.recording is None
        shapes, packer = members[0].shapes, signature.packer
        if route.padded is not None and is_padded:
            sizes = max(map(self._sizes, members), key=cells) if packer else route.padded
            shapes = list(map(signature.row_shape, signature.shapes(route.family, sizes)))
        rows = sum(each.rows for each in members)
        inputs = self._upload(batch, members, self._rows_to_run(rows), shapes)
        examples = None if route.examples is None else list(map(arrays.download, inputs))
        slots = signature.slots
        with slots.undoing_failures(inputs[slots.leaf]) if slots else contextlib.nullcontext():
            if packer is None:
                form, outputs = self._call_in_parts(route, inputs)
            else:
                form, outputs = self._call_packed(packer, members, inputs)

        on_host = [] if all(m.on_device for m in members) else list(map(arrays.download, outputs))
        results, start = [], 0
        for member in members:
            own_form, own = form, outputs if member.on_device else on_host
            if route.results is not None and route.results.extents is None:
                own_form, which = form.items(start, start + member.rows)
                own = own[which]
            elif route.results is not None and is_padded:
                own = [each[start:] for each in own] if signature.joins else own
                cuts = route.results.cuts(self._sizes(member))
                own = [each[cut] for each, cut in zip(own, cuts, strict=True)]
            elif len(inputs[0] if signature.joins and inputs else ()) > rows:
                own = [each[:rows] for each in own]
            results.append(self._handed_over(own_form, own, member.on_device))
            start += member.rows
        if route.examples is not None and examples is not None:
            route.examples += examples
        return results

    def _rows_to_run(self, rows: int) -> int:
        """`jit` compiles for each shape, so JAX gets few of them."""
        signature = self._function.signature
        is_jax = any(each.library is JAX for each in self._function.elements)
        if not rows or not is_jax or signature.packer:
            return rows
        rest = (rows - 1) % signature.max_rows + 1
        return rows - rest + padded(signature.axes[ROWS], rest)

    def _upload(
        self, batch: EagerBatch, members: list[_Member], rows: int, row_shapes: list[Shape]
    ) -> list[Any]:
        function = self._function
        shapes = [function.signature.with_rows(rows, each) for each in row_shapes]
        *offsets, nbytes = side_by_side(shapes, function.elements)
        block = function.arrays.empty((max(nbytes, 1),), _BYTE)
        host = self._host if nbytes <= len(self._host) else np.empty(nbytes, _BYTE)
        self._host = host if nbytes <= _MOST_KEPT_BYTES else self._host
        memory = function.device.describe(block)
        assert memory is not None
        addresses = [memory.address + each for each in offsets]
        if nbytes:
            first, inputs = members[0].index_in_batch, layouts(row_shapes, function.elements)
            batch.upload(first, len(members), rows, inputs, addresses, host.ctypes.data)
        return [
            function.arrays.at(address, shape, element.dtype, block)
            for address, shape, element in zip(addresses, shapes, function.elements, strict=True)
        ]

    def _call(self, route: Route, inputs: Sequence[Any]) -> tuple[Form, list[Any]]:
        function = self._function
        given = list(map(Element.wrap, function.batch_elements, inputs))
        outputs = function.call(given, route.family.constants)
        return outputs.form, function.views(outputs)

    def _call_packed(
        self, packer: Packer, members: list[_Member], inputs: list[Any]
    ) -> tuple[Form, list[Any]]:
        lengths = [n for each in members for n in [self._sizes(each)[PACKED]] * each.rows]
        call = functools.partial(self._call, members[0].route)
        return packer.call(self._function.arrays, call, inputs, lengths)

    def _call_in_parts(self, route: Route, inputs: list[Any]) -> tuple[Form, list[Any]]:
        function, most = self._function, self._function.signature.max_rows
        rows = len(inputs[0]) if function.signature.joins and inputs else 1
        if rows <= most or (route.results is not None and route.results.extents is None):
            return self._call(route, inputs)
        wholes: list[Any] = []
        for start in range(0, rows, most):
            form, parts = self._call(route, [each[start : start + most] for each in inputs])
            if any(each.shape[:1] != (min(most, rows - start),) for each in parts):
                raise CaptureError(f"{function.label}: axis 0 of every result must be the rows.")
            wholes = wholes or [function.arrays.empty((rows, *a.shape[1:]), a.dtype) for a in parts]
            for whole, part in zip(wholes, parts, strict=True):
                whole[start : start + most] = part
        return form, wholes

    def _sizes(self, member: _Member) -> Sizes:
        signature = self._function.signature
        sizes = [member.rows, *(0 for _ in signature.padded_axes)]
        for leaf, shape in zip(signature.leaves, member.shapes, strict=True):
            for axis, size in zip(leaf.axes, signature.with_rows(member.rows, shape), strict=True):
                if axis is not None:
                    sizes[axis] = max(sizes[axis], size)
        return tuple(sizes)

    def _handed_over(self, form: Form, arrays: list[Any], on_device: bool) -> Any:
        """Copies, since a view would show the other callers' rows, or change with the state."""
        copies = [each.copy() for each in arrays]
        if on_device:
            return form.build_on_device(copies)
        return form.build_on_host(self._function.label, copies)
