"""Checks a family, and records graphs for some of its buckets. Everything here blocks.

It goes in steps of one graph each, so that other work can have its turn between them.
"""

import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from aiogpu._capture.check.checker import Checker
from aiogpu._capture.check.samples import Samples, resized
from aiogpu._capture.elements import Element, Host
from aiogpu._capture.failures import explaining
from aiogpu._capture.function import Function, Outputs
from aiogpu._capture.reachable import reachable_memory
from aiogpu._capture.routes import Route, layouts, side_by_side
from aiogpu._capture.signature import ROWS, Sizes, cells
from aiogpu._devices.graphs import Recorder
from aiogpu._devices.unloader import unload_when_dropped
from aiogpu._pump import BATCHES_PER_REPLICA, BatchQueue, Bucket

_BYTE = np.dtype(np.uint8)

_Graph = tuple[int, int, list[int], list[int]]
"""Its rows, its handle, and the addresses of its inputs and of its outputs."""


@dataclass(frozen=True, slots=True)
class Settings:
    replicas: int
    check: bool
    eager: bool


@dataclass(eq=False)
class Recording:
    """Each pending request holds this, and the memory goes some time after the last lets go."""

    recorders: list[Recorder] = field(default_factory=list)
    """One for each replica. Its graphs never run side by side, so they share its memory."""
    graph_count: int = 0
    device_bytes: int = 0
    pinned_bytes: int = 0
    made_at: int = field(default_factory=time.monotonic_ns)

    def release(self) -> None:
        """Give the memory back to the libraries' caches now. No request may be pending."""
        for recorder in self.recorders:
            recorder.close()


@dataclass(eq=False)
class RecordingJob:
    function: Function
    settings: Settings
    samples: Samples
    checker: Checker | None
    """None until the family has been checked."""
    buckets: list[Sizes]
    most_rows: int
    queue: BatchQueue
    fallback: Bucket

    def __post_init__(self) -> None:
        self.recording, self.routes = Recording(), list[Route]()
        counts = self.function.signature.axes[ROWS].sizes
        # The largest first, so that the rest fit in the memory that it leaves.
        self._row_counts = [each for each in reversed(counts) if each <= self.most_rows]
        self.buckets.sort(key=cells, reverse=True)
        self.graph_total = len(self.buckets) * len(self._row_counts) * self.settings.replicas
        self._steps = self._take_steps()

    def step(self) -> bool:
        """Returns whether there are more. One that raises has released what the job took."""
        function = self.function
        try:
            with function.arrays.private_plans() as plans, function.restoring_generator():
                has_more = next(self._steps, False)
                for recorder in self.recording.recorders[-1:]:
                    recorder.keep(plans.take())
        except BaseException:
            self.recording.release()
            raise
        return has_more

    def _take_steps(self) -> Iterator[bool]:
        function, settings = self.function, self.settings
        if self.checker is None:
            self.checker = Checker(function, self.samples, eager=settings.eager)
            if settings.check:
                self.checker.check_function()
            yield True
        self.routes += (self._new_route(self.checker, each) for each in self.buckets)
        # Streams of its own, or its checks would share a workspace with other graphs' replays.
        streams = function.arrays.capture_streams(settings.replicas if self.buckets else 0)
        for stream in streams:
            self.recording.recorders.append(recorder := stream.new_recorder())
            unload_when_dropped(self.recording, recorder.close)
            with explaining(function.signature, self.samples.unpadded()):
                yield from self._add_replica(self.checker, recorder)

    def _new_route(self, checker: Checker, padded: Sizes) -> Route:
        function, results, family = self.function, checker.results, self.samples.family
        signature = function.signature
        inputs = list(map(signature.row_shape, signature.shapes(family, padded)))
        outputs = list(map(signature.row_shape, results.shapes(padded)))
        bucket = Bucket(self.queue, self.most_rows, cells(padded))
        bucket.set_graphs(
            layouts(inputs, function.elements),
            layouts(outputs, results.form.elements),
            None if function.state else self.fallback,
        )
        may_grow = self.most_rows < signature.max_rows
        return Route(family, bucket, padded, results, self.recording, may_grow)

    def _add_replica(self, checker: Checker, recorder: Recorder) -> Iterator[bool]:
        function, results, recording = self.function, checker.results, self.recording
        largest = [resized(each, ROWS, self.most_rows) for each in self.buckets]
        input_bytes = max(self._input_offsets(each)[-1] for each in largest)
        output_bytes = max(
            sum(map(Element.nbytes, results.form.elements, results.shapes(each)))
            for each in largest
        )
        memory = recorder.allocate(input_bytes)
        # Results take the place of the inputs, which have left by then.
        shape = (max(input_bytes, output_bytes),)
        allocate_pinned = function.device.memory.allocate_pinned
        pinned = [allocate_pinned(shape, _BYTE) for _ in range(BATCHES_PER_REPLICA)]
        recorder.keep(pinned)
        staging = [recorder.allocate(input_bytes) for _ in pinned]
        checks: list[Callable[[], None]] = []
        for route, padded in zip(self.routes, self.buckets, strict=True):
            graphs = []
            for rows in self._row_counts:
                graph, check = self._add_graph(
                    checker, recorder, memory, resized(padded, ROWS, rows)
                )
                graphs.append(graph)
                checks += [check] if rows == self.most_rows and self.settings.check else []
                recording.graph_count += 1
                yield True
            route.bucket.add_replica(
                graphs[::-1], [each.ctypes.data for each in pinned], staging, 0
            )
        # A later size's warm-up may have refilled an array that an earlier graph reads.
        for check in checks if len(checks) * len(self._row_counts) > 1 else ():
            check()
        recorder.finish()
        recording.device_bytes += recorder.nbytes
        recording.pinned_bytes += sum(each.nbytes for each in pinned)

    def _add_graph(
        self, checker: Checker, recorder: Recorder, memory: int, sizes: Sizes
    ) -> tuple[_Graph, Callable[[], None]]:
        """Also gives a way to check the graph again."""
        function, arrays, samples = self.function, self.function.arrays, self.samples
        addresses = [memory + offset for offset in self._input_offsets(sizes)[:-1]]
        shapes = function.signature.shapes(samples.family, sizes)
        inputs = [
            arrays.at(address, shape, element.dtype, None)
            for address, shape, element in zip(addresses, shapes, function.elements, strict=True)
        ]
        given = list(map(Element.wrap, function.elements, inputs))
        call = functools.partial(function.call, constants=samples.family.constants)

        def fill(values: list[Host]) -> None:
            for array, value in zip(inputs, values, strict=True):
                arrays.write(array, value)

        def replay() -> Outputs:
            recorder.replay(handle)
            return outputs

        def observe(values: list[Host], how: Callable[[], Outputs]) -> list[Host]:
            fill(values)
            return function.observe(how)[1]

        def check_again() -> None:
            values = samples.varied(sizes)
            checker.check_replay(observe(values, replay), observe(values, lambda: call(given)))

        with explaining(function.signature, inputs):
            examples = samples.examples(sizes)
            trials = [samples.varied(sizes) if self.settings.check else examples]
            if self.settings.check and not self.recording.graph_count:
                # Work on another stream races with the check, and could pass one trial by luck.
                trials += [samples.varied(sizes), examples]
            # A plain call between the two could undo what the warm-up has cached.
            with function.lock:
                # The warm-up is also what the replay must agree with.
                plain = [observe(each, lambda: call(given)) for each in trials]
                fill(examples)
                handle, outputs = self._record(checker, recorder, call, given)
            checker.check_shapes([each.shape for each in outputs.arrays], sizes)
            for values, wanted in zip(trials, plain, strict=True) if self.settings.check else ():
                checker.check_replay(observe(values, replay), wanted)
        return (sizes[ROWS], handle, addresses, [a.address for a in outputs.arrays]), check_again

    def _record(
        self, checker: Checker, recorder: Recorder, call: Callable[..., Outputs], given: list[Any]
    ) -> tuple[int, Outputs]:
        function = self.function
        # Work that escapes the capture runs at once, and may write the declared state.
        with function.restoring_state():
            handle, arrays = recorder.capture(lambda inputs: call(inputs).arrays, given)
        # At each capture, since the function may cache a table for each size.
        recorder.keep(reachable_memory(function.fn))
        return handle, Outputs(checker.results.form, arrays)

    def _input_offsets(self, sizes: Sizes) -> list[int]:
        shapes = self.function.signature.shapes(self.samples.family, sizes)
        return side_by_side(shapes, self.function.elements)
