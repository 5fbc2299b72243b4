"""Warms up, captures and checks the graphs for one family of shapes. Everything here blocks."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from aiogpu._capture.check import Checker, Results
from aiogpu._capture.failures import explaining
from aiogpu._capture.function import Element, Function, Host, Outputs
from aiogpu._capture.reachable import reachable_memory
from aiogpu._capture.settings import Settings
from aiogpu._devices.device import Shape
from aiogpu._devices.graphs import Recorder
from aiogpu._devices.unloader import unload_when_dropped
from aiogpu._pump import BATCHES_PER_COPY, CapturedFunction, GraphSet

_ALIGNMENT = 256
_BYTE = np.dtype(np.uint8)

_Graph = tuple[int, int, list[int], list[int]]
"""Its rows, its handle, and the addresses of its inputs and of its outputs."""


@dataclass(eq=False)
class Family:
    """Each pending call holds this, and the memory goes some time after the last lets go."""

    results: Results
    sets: dict[int, GraphSet] = field(default_factory=dict)
    """By padded length."""
    recorders: list[Recorder] = field(default_factory=list)
    """One for each copy. Its sizes never run side by side, so they share its memory."""
    graph_count: int = 0
    device_bytes: int = 0
    pinned_bytes: int = 0
    last_prepared: int = 0

    @property
    def last_used(self) -> int:
        return max([self.last_prepared, *(each.last_used for each in self.sets.values())])

    def release(self) -> None:
        """Give the memory back to the libraries' caches now. No call may be pending."""
        for recorder in self.recorders:
            recorder.close()


def capture_family(
    function: Function, settings: Settings, examples: list[Host], native: CapturedFunction
) -> Family:
    with function.arrays.private_plans() as plans, function.restoring_generator():
        checker = Checker(function, settings, examples)
        family = Family(checker.results)
        try:
            builder = _Builder(function, settings, checker, [each.shape for each in examples])
            for length in settings.lengths or (1,):
                family.sets[length] = builder.new_set(native, length)
            # Streams of its own, or its checks would share a workspace with other families' calls.
            for index, stream in enumerate(function.arrays.capture_streams(settings.copies)):
                family.recorders.append(recorder := stream.new_recorder())
                unload_when_dropped(family, recorder.close)
                with explaining(function.label, examples):
                    builder.add_copy(family, index, recorder)
                recorder.keep(plans.take())
        except BaseException:
            family.release()
            raise
    family.recorders[0].keep(builder.reached)
    return family


@dataclass
class _Builder:
    function: Function
    settings: Settings
    checker: Checker
    shapes: list[Shape]
    is_first: bool = True
    reached: dict[int, object] = field(default_factory=dict)
    """What the function held at each capture, since it may cache a table for each size."""

    def new_set(self, native: CapturedFunction, length: int) -> GraphSet:
        results = self.checker.results
        inputs = [
            self._row_layout(shape, element, self.settings.has_length(shape))
            for shape, element in zip(
                self._input_shapes(1, length), self.function.elements, strict=True
            )
        ]
        outputs = [
            self._row_layout(shape, element, free[1:2] == (-1,))
            for shape, element, free in zip(
                results.shapes_for(1, length), results.elements, results.shapes, strict=True
            )
        ]
        return GraphSet(native, inputs, outputs, length)

    def add_copy(self, family: Family, index: int, recorder: Recorder) -> None:
        # The largest first, so that the rest fit in the memory that it leaves.
        row_counts, lengths = self.settings.row_counts[::-1], sorted(family.sets, reverse=True)
        results, most = self.checker.results, (row_counts[0], lengths[0])
        input_bytes = self._input_offsets(*most)[-1]
        output_bytes = sum(map(_nbytes, results.shapes_for(*most), results.elements))
        memory = recorder.allocate(input_bytes)
        # Results take the place of the inputs, which have left by then.
        allocate_pinned = self.function.device.memory.allocate_pinned
        shape = (max(input_bytes, output_bytes),)
        pinned = [allocate_pinned(shape, _BYTE) for _ in range(BATCHES_PER_COPY)]
        recorder.keep(pinned)
        staging = [recorder.allocate(input_bytes) for _ in pinned]
        checks: list[Callable[[], None]] = []
        for length in lengths:
            graphs = [self._capture(recorder, memory, rows, length, checks) for rows in row_counts]
            family.sets[length].set_copy(
                index, graphs[::-1], [each.ctypes.data for each in pinned], staging
            )
            family.graph_count += len(graphs)
        # A later size's warm-up may have refilled an array that an earlier graph reads.
        for check in checks[:-1]:
            check()
        recorder.finish()
        family.device_bytes += recorder.nbytes
        family.pinned_bytes += sum(each.nbytes for each in pinned)

    def _capture(
        self,
        recorder: Recorder,
        memory: int,
        rows: int,
        length: int,
        checks: list[Callable[[], None]],
    ) -> _Graph:
        """Adds to `checks` a way to check the graph again."""
        function, arrays, samples = self.function, self.function.arrays, self.checker.samples
        addresses = [memory + offset for offset in self._input_offsets(rows, length)[:-1]]
        shapes = self._input_shapes(rows, length)
        inputs = [
            arrays.at(address, shape, element.dtype, None)
            for address, shape, element in zip(addresses, shapes, function.elements, strict=True)
        ]
        given = list(map(function.as_given, inputs, function.elements))

        def fill(values: list[Host]) -> None:
            for array, value in zip(inputs, values, strict=True):
                arrays.write(array, value)

        def replay() -> Outputs:
            recorder.replay(handle)
            return outputs

        def observe(values: list[Host], call: Callable[[], Outputs]) -> list[Host]:
            fill(values)
            return function.observe(call)[1]

        def check(trial: int) -> None:
            self.checker.check_replay(observe(trials[trial], replay), plain[trial])

        with explaining(function.label, inputs):
            examples = samples.examples(rows, length)
            trials = [samples.varied(rows, length) if self.settings.check else examples]
            if self.settings.check and self.is_first:
                # Work on another stream races with the check, and could pass one trial by luck.
                trials += [samples.varied(rows, length), examples]
            self.is_first = False
            # The warm-up is also what the replay must agree with.
            plain = [observe(each, lambda: function.call(given)) for each in trials]
            fill(examples)
            handle, outputs = self._record(recorder, given)
            self.checker.check_shapes([each.shape for each in outputs.arrays], rows, length)
            if self.settings.check:
                for trial in range(len(trials)):
                    check(trial)
                checks.append(lambda: check(0))
        return rows, handle, addresses, [each.address for each in outputs.arrays]

    def _record(self, recorder: Recorder, given: list[Any]) -> tuple[int, Outputs]:
        function = self.function
        # Work that escapes the capture runs at once, and may write the declared state.
        with function.restoring_state():
            handle, arrays = recorder.capture(lambda inputs: function.call(inputs).arrays, given)
        for each in reachable_memory(function.fn):
            self.reached[id(each)] = each
        return handle, Outputs(None, arrays, self.checker.results.elements)

    def _input_shapes(self, rows: int, length: int) -> list[Shape]:
        return [self.settings.resized(shape, rows, length) for shape in self.shapes]

    def _input_offsets(self, rows: int, length: int) -> list[int]:
        """Where each input starts, and then where the last ends."""
        sizes = map(_nbytes, self._input_shapes(rows, length), self.function.elements)
        return [0, *itertools.accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)]

    @staticmethod
    def _row_layout(shape: Shape, element: Element, has_length: bool) -> tuple[int, int]:
        """Each index of axis 0 is padded by itself."""
        if has_length:
            return shape[0], _nbytes(shape[1:], element)
        return 1, _nbytes(shape, element)


def _nbytes(shape: Shape, element: Element) -> int:
    return math.prod(shape) * element.dtype.itemsize
