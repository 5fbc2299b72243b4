"""Learns a function, checks a family, and records graphs for some of its buckets.

It goes in steps of one graph each, so that other work can have its turn between them. Each blocks.
"""

import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from aiogpu._capture.check.checker import Checker
from aiogpu._capture.check.packed import PackedChecker
from aiogpu._capture.check.samples import Samples
from aiogpu._capture.elements import Element
from aiogpu._capture.failures import explaining
from aiogpu._capture.function import Function
from aiogpu._capture.generator import Draws
from aiogpu._capture.graph import Graph
from aiogpu._capture.memory.learning import Learner, refuse_write
from aiogpu._capture.memory.regions import owners_of
from aiogpu._capture.memory.snapshot import written_by
from aiogpu._capture.routes import Route, layouts, side_by_side
from aiogpu._capture.signature import Sizes, cells
from aiogpu._devices.graphs import Recorder
from aiogpu._devices.unloader import unload_when_dropped
from aiogpu._errors import CaptureError
from aiogpu._pump import BATCHES_PER_REPLICA, BatchQueue, Bucket

_BYTE = np.dtype(np.uint8)
# Larger copies than this, made for the check, do not stay in the allocator's cache.
_MOST_CACHED_BYTES = 64 << 20
# Libraries take up to 0.1 s to plan each new shape, so more graphs than this are not waited for.
_MOST_GRAPHS_AT_ONCE = 24


class KeepsState(CaptureError):
    """Its calls may be neither joined nor padded."""


@dataclass(frozen=True, slots=True)
class Settings:
    replicas: int
    """How many a recording starts with."""
    most_replicas: int
    check: bool
    eager: bool
    chooses_replicas: bool
    """Or else the user has said how many calls may overlap."""


@dataclass(eq=False)
class Recording:
    """Each pending request holds this, and the memory goes some time after the last lets go."""

    recorders: list[Recorder] = field(default_factory=list)
    """One for each replica. Its graphs never run side by side, so they share its memory."""
    graph_count: int = 0
    device_bytes: int = 0
    pinned_bytes: int = 0
    made_at: int = field(default_factory=time.monotonic_ns)
    additions: list["Recording"] = field(default_factory=list)
    """Of the replicas that came later, whose memory would go if they were dropped."""
    is_partial: bool = False
    """It has only each bucket's largest and smallest graph, until a batch needs another."""

    @property
    def nbytes(self) -> int:
        return self.device_bytes + self.pinned_bytes

    @property
    def replica_bytes(self) -> int:
        return self.nbytes // len(self.recorders)

    def adopt(self, addition: "Recording") -> None:
        self.additions.append(addition)
        self.recorders += addition.recorders
        self.graph_count += addition.graph_count
        self.device_bytes += addition.device_bytes
        self.pinned_bytes += addition.pinned_bytes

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
    is_for_examples: bool = False
    extends: Recording | None = None
    """If given, the job records one more replica for that recording's `routes`."""
    routes: list[Route] = field(default_factory=list)
    may_be_partial: bool = False

    def __post_init__(self) -> None:
        self.recording = Recording()
        self._hand_overs: list[Callable[[], None]] = []
        self.buckets.sort(key=cells, reverse=True)
        graph_sizes = self.function.signature.graph_sizes
        self._sizes = [graph_sizes(each, self.most_rows) for each in self.buckets]
        self.graph_total = sum(map(len, self._sizes)) * self.settings.replicas
        self._steps = self._take_steps()

    def step(self) -> bool:
        """Returns whether there are more. One that raises has released what the job took."""
        function = self.function
        try:
            with function.arrays.private_plans() as plans:
                has_more = next(self._steps, False)
                for recorder in self.recording.recorders[-1:]:
                    recorder.keep(plans.take())
        except BaseException:
            self.recording.release()
            function.draws.take_back()
            raise
        return has_more

    def hand_over(self) -> None:
        """Gives the pump the graphs, which have all passed their checks. It does not block."""
        for add_replica in self._hand_overs:
            add_replica()

    def _take_steps(self) -> Iterator[bool]:
        function, settings, guard = self.function, self.settings, self.function.guard
        function.draws = Draws(function.device.target.ordinal)
        if self.checker is None:
            Learner(function, self.samples).learn()
            if guard.carried and not settings.eager:
                raise CaptureError(
                    f"{function.label}: each call puts a new array in {guard.carried}, which the "
                    "next call uses, but a replay would use the same array every time. Allocate it "
                    "once, at its full size, and write into it, as a static cache does. Or pass "
                    "eager=True."
                )
            if guard.has_run("onnxruntime") and not settings.eager:
                raise CaptureError(
                    f"{function.label}: it calls ONNX Runtime, which can abort the process inside "
                    "a recording. Pass eager=True."
                )
            yield True
            if (function.footprint.state or guard.carried) and function.signature.shares_rows:
                raise KeepsState(f"{function.label}: it has begun to keep state. Capture it again.")
            # An eager function that nothing is joined or cut for may return any shapes.
            if settings.eager and not function.signature.shares_rows:
                return
            kind = PackedChecker if function.signature.packer else Checker
            checker = kind(function, self.samples, eager=settings.eager)
            if settings.check:
                checker.check_function()
            self.checker = checker
            yield True
        if self.extends is None:
            self.routes += (self._new_route(self.checker, each) for each in self.buckets)
        elif self.extends.replica_bytes > function.arrays.spare_bytes():
            raise MemoryError("the device has too little memory to spare")
        for index in range(settings.replicas if self.buckets else 0):
            self.recording.recorders.append(recorder := function.arrays.new_recorder())
            unload_when_dropped(self.recording, recorder.close)
            with explaining(function.signature, self.samples.unpadded()):
                yield from self._add_replica(self.checker, recorder)
            if not index:
                yield True  # so that the next step follows the writers of all that was found
        if function.most_copied > _MOST_CACHED_BYTES:
            function.most_copied = 0
            function.device.memory.trim()

    def _new_route(self, checker: Checker, padded: Sizes) -> Route:
        function, results, family = self.function, checker.results, self.samples.family
        signature = function.signature
        inputs = list(map(signature.row_shape, signature.shapes(family, padded)))
        outputs = list(map(signature.row_shape, results.shapes(padded)))
        bucket = Bucket(self.queue, self.most_rows, cells(padded), signature.totals)
        is_packed = signature.packer.is_packed if signature.packer else ()
        bucket.set_graphs(
            layouts(inputs, function.elements, is_packed),
            layouts(outputs, results.form.elements, results.is_packed),
            self.fallback,
            signature.slots is not None
            and not function.footprint.state
            and not function.arrays.replays_may_raise,
        )
        bucket.allow_replica(
            self.settings.most_replicas > self.settings.replicas and not self._may_write
        )
        may_grow = self.most_rows < signature.max_rows
        return Route(family, bucket, padded, results, self.recording, may_grow)

    def _add_replica(self, checker: Checker, recorder: Recorder) -> Iterator[bool]:
        function, results, recording = self.function, checker.results, self.recording
        largest = [each[0] for each in self._sizes]
        input_bytes = max(self._input_offsets(each)[-1] for each in largest)
        output_bytes = max(
            sum(map(Element.nbytes, results.form.elements, results.batch_shapes(each)))
            for each in largest
        )
        memory = recorder.allocate(input_bytes)
        # Results take the place of the inputs, which have left by then.
        shape = (max(input_bytes, output_bytes),)
        allocate_pinned = function.device.memory.allocate_pinned
        pinned = [allocate_pinned(shape, _BYTE) for _ in range(BATCHES_PER_REPLICA)]
        recorder.keep(pinned)
        staging = [recorder.allocate(input_bytes) for _ in pinned]
        fullest: list[Graph] = []
        for route, graph_sizes in zip(self.routes, self._sizes, strict=True):
            graphs = []
            for sizes in graph_sizes:
                addresses = [memory + offset for offset in self._input_offsets(sizes)[:-1]]
                graph = Graph(function, checker, recorder, sizes, addresses)
                # To show work on another stream, and values read on the host that follow the data.
                is_thorough = sizes is self._sizes[-1][-1]
                graph.record(trials=self.settings.check * (3 if is_thorough else 1))
                graphs.append(graph)
                recording.graph_count += 1
                if recording.graph_count == 1:  # the largest, which shows what memory all will take
                    self._leave_out_middle_sizes(recorder.nbytes)
                yield True
            fullest.append(graphs[0])
            self._hand_overs.append(
                functools.partial(
                    route.bucket.add_replica,
                    [each.for_the_pump for each in reversed(graphs)],
                    [each.ctypes.data for each in pinned],
                    staging,
                    recorder.faults.ctypes.data,
                )
            )
        if self.is_for_examples and len(recording.recorders) == 1:  # it holds the loop up
            self._find_hidden_memory(recorder)
        recorder.keep([each.memory for each in function.footprint.hidden])
        slots = function.signature.slots
        # The function may have kept an argument or a temporary, as a hook does.
        own = recorder.own_ranges()
        untouched = [
            region
            for region in function.footprint.read + (slots.of_callers if slots else [])
            if not any(0 <= region.address - address < nbytes for address, nbytes in own)
        ]
        for graph in fullest if self.settings.check else ():
            for region in written_by(function.device, untouched, graph.replay_anew):
                refuse_write(function, region)
            # A later size's warm-up may have refilled an array that an earlier graph reads.
            if sum(map(len, self._sizes)) > 1:
                graph.check_again()
        recording.device_bytes += recorder.nbytes
        recording.pinned_bytes += sum(each.nbytes for each in pinned)

    def _leave_out_middle_sizes(self, replica_bytes: int) -> None:
        """If there are many, and a whole recording can be made while this one serves."""
        function = self.function
        if (
            self.may_be_partial
            and self.graph_total > _MOST_GRAPHS_AT_ONCE
            and any(len(each) > 2 for each in self._sizes)
            and not self._may_write
            and not function.signature.packer  # the pump expects a graph for each total
            and replica_bytes < function.arrays.spare_bytes()
        ):
            self.recording.is_partial = True
            for route, sizes in zip(self.routes, self._sizes, strict=True):
                del sizes[1:-1]
                route.bucket.allow_replica(True)  # so that it tells when it needs the rest

    @property
    def _may_write(self) -> bool:
        guard, scratch = self.function.guard, self.function.footprint.scratch
        return guard.sentry.keeps_state or guard.has_own_kernels or bool(scratch)

    def _find_hidden_memory(self, recorder: Recorder) -> None:
        """Native code and bare addresses lead to arrays that no name does."""
        footprint = self.function.footprint
        addresses = recorder.foreign_addresses([each.range for each in footprint.regions])
        if addresses:
            footprint.hidden += owners_of(self.function.device, addresses)
            footprint.include(self.function.guard.arrays)

    def _input_offsets(self, sizes: Sizes) -> list[int]:
        shapes = self.function.signature.batch_shapes(self.samples.family, sizes)
        return side_by_side(shapes, self.function.batch_elements)
