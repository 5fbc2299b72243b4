"""Records a function at one size, and compares the graph's replays with plain calls. It blocks."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from aiogpu._capture.check.checker import Checker
from aiogpu._capture.elements import Element, Host
from aiogpu._capture.failures import explaining
from aiogpu._capture.function import Function, Observation, Outputs
from aiogpu._capture.signature import ROWS, Sizes
from aiogpu._devices.graphs import Recorder
from aiogpu._errors import CaptureError
from aiogpu._libraries.interception import Invocation, SlotFaults, Transfers
from aiogpu._work.arrays import Array

_Trial = tuple[list[Host], Observation]
"""Arguments, and what a plain call made of them."""


class Graph:
    def __init__(
        self,
        function: Function,
        checker: Checker,
        recorder: Recorder,
        sizes: Sizes,
        addresses: list[int],
    ) -> None:
        self._function, self._checker, self._recorder = function, checker, recorder
        self._sizes, self._addresses, self._samples = sizes, addresses, checker.samples
        shapes = function.signature.batch_shapes(checker.samples.family, sizes)
        self._inputs = [
            function.arrays.at(address, shape, element.dtype, None)
            for address, shape, element in zip(
                addresses, shapes, function.batch_elements, strict=True
            )
        ]
        self._given = list(map(Element.wrap, function.batch_elements, self._inputs))
        self._warm_ups: list[Transfers] = []
        self._may_fault = function.arrays.replays_may_raise
        self._is_called = function.arrays.tensor_device == "cpu"  # so no transfer needs recording

    @property
    def for_the_pump(self) -> tuple[int, int, list[int], list[int]]:
        outputs = [each.address for each in self._outputs.arrays]
        return self._sizes[ROWS], self._handle, self._addresses, outputs

    def record(self, trials: int) -> None:
        """A replay must agree with each warm-up, and after several with a default-stream call."""
        function, guard = self._function, self._function.guard
        with self._at_work():
            # A plain call between the two could undo what the warm-up has cached.
            with function.in_turn():
                known = [self._samples.trying(self._warm_up) for _ in range(trials or 1)]
                self._fill(self._samples.examples(self._sizes))
                # Work that escapes the capture runs at once, and may write the state.
                with function.restoring_state():
                    reached = guard.arrays
                    guard.follow(self._capture)
            self._recorder.keep(guard.memory)
            if guard.arrays is not reached:  # as when it caches a table for each size
                function.footprint.include(guard.arrays)
            self._checker.check_shapes([each.shape for each in self._outputs.arrays], self._sizes)
            for _ in range(trials + (trials > 1)):
                self._checker.check_replay(functools.partial(self._compare, known))

    def check_again(self) -> None:
        """Whether a plain call of its size changes what it reads, as by refilling a table."""
        function, values = self._function, self._samples.varied(self._sizes)
        with self._at_work(), function.in_turn():
            self._fill(values)
            before = function.observe_call(self._replay)
            function.observe(self._samples.examples(self._sizes), self._samples.family.constants)
            self._fill(values)
            self._checker.check_unchanged(before, function.observe_call(self._replay))

    def replay_anew(self) -> None:
        with self._at_work(), self._function.restoring_state():
            self._fill(self._samples.varied(self._sizes))
            self._replay()

    @contextlib.contextmanager
    def _at_work(self) -> Iterator[None]:
        function = self._function
        with (
            explaining(function.signature, self._inputs),
            self._recorder.on_its_stream(has_weights=bool(function.footprint.read)),
        ):
            yield

    def _warm_up(self, *, waits_for_strays: bool = False) -> _Trial:
        function, values = self._function, self._samples.varied(self._sizes)
        self._fill(values)
        invocation = function.new_invocation()
        invocation.warm_ups = None if self._is_called else [{}]

        def call() -> Outputs:
            outputs = function.warm_up(self._given, self._samples.family.constants, invocation)
            if waits_for_strays:
                self._recorder.wait_for_strays()
            return outputs

        observed = function.observe_call(call)
        self._warm_ups += invocation.warm_ups or ()
        self._may_fault |= invocation.may_fault
        return values, observed

    def _compare(self, known: list[_Trial]) -> tuple[Observation, Observation] | None:
        if not known:
            with self._recorder.on_default_stream():
                known.append(self._warm_up(waits_for_strays=True))
        values, wanted = known.pop()
        self._fill(values)
        faults = int(self._recorder.faults[0])
        found = self._function.observe_call(self._replay)
        return (found, wanted) if self._recorder.faults[0] == faults else None

    def _capture(self) -> None:
        function, recorder = self._function, self._recorder
        template = function.new_invocation()
        template.graph, template.warm_ups = recorder, None if self._is_called else self._warm_ups
        if (slots := function.signature.slots) is not None:
            indices = self._inputs[slots.leaf]
            slots.set_padding_aside(indices.copy())  # whose kernels must be loaded by now
            template.may_assume = False
            if not function.footprint.state:  # or else the counter must tell it to undo the step
                template.rows = SlotFaults(
                    indices.data.ptr, len(indices), slots.progress.ctypes.data
                )
        # Weakly, since the CPU device's graphs keep this, and the function may lead back to them.
        recorded = functools.partial(
            _recorded,
            weakref.ref(function),
            self._samples.family.constants,
            template,
            function.guard.changes,
            recorder.faults if self._may_fault and function.footprint.state else None,
            self._inputs,
        )
        self._handle, arrays = recorder.capture(recorded, self._given)
        self._outputs = Outputs(self._checker.results.form, arrays)

    def _replay(self) -> Outputs:
        self._recorder.replay(self._handle)
        return self._outputs

    def _fill(self, values: list[Host]) -> None:
        if (slots := self._function.signature.slots) is not None:
            values = slots.for_a_check(values)
        for array, value in zip(self._inputs, values, strict=True):
            self._function.arrays.write(array, value)


def _recorded(
    reference: "weakref.ref[Function]",
    constants: Sequence[Any],
    template: Invocation,
    changes: int,
    faults: Host | None,
    own_inputs: Sequence[Any],
    inputs: Sequence[Any],
) -> list[Array]:
    function = reference()
    assert function is not None  # each request keeps it
    with contextlib.ExitStack() as stack:
        if faults is not None:
            stack.enter_context(_undoing_faults(function, faults))
        if (slots := function.signature.slots) is not None:
            slots.set_padding_aside(own_inputs[slots.leaf])
            if function.arrays.replays_may_raise:
                stack.enter_context(slots.undoing_failures(own_inputs[slots.leaf]))
        arrays = function.call(inputs, constants, dataclasses.replace(template)).arrays
        if template.graph is not None and template.rows is not None:
            template.graph.count_steps(template.rows)
        if function.guard.changes != changes:
            raise CaptureError(f"{function.label}: {function.guard.cause} changed while it ran.")
        return arrays


@contextlib.contextmanager
def _undoing_faults(function: Function, faults: Host) -> Iterator[None]:
    """A graph goes on after a bad index, so it ends by putting the state back if it met one."""
    counter = function.arrays.at(faults.ctypes.data, (), faults.dtype, faults)
    before = counter.copy()
    state = [each.view(function.device) for each in function.footprint.state]
    saved = [each.copy() for each in state]

    def undo(where: Any) -> None:
        for array, values in zip(state, saved, strict=True):
            np.copyto(array, values, where=where)

    try:
        yield
    except BaseException:
        with contextlib.suppress(Exception):  # a recording that has failed takes no more work
            undo(True)
        raise
    undo(counter != before)
