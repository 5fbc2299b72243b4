"""Chooses each request's route, records the graphs and replicas that calls need, and evicts them.

A request never waits for a recording. Until its bucket has graphs, the function itself serves it.
All of this runs on the loop.
"""

import collections
import dataclasses
import functools
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from aiogpu._capture.axes import padded
from aiogpu._capture.check.checker import Checker
from aiogpu._capture.check.packed import PackedSamples
from aiogpu._capture.check.samples import Samples
from aiogpu._capture.eager import EagerCalls
from aiogpu._capture.elements import Host
from aiogpu._capture.function import Function
from aiogpu._capture.guard.settling import Settling
from aiogpu._capture.guard.state import Reached
from aiogpu._capture.memory.regions import regions_of
from aiogpu._capture.recording import KeepsState, Recording, RecordingJob, Settings
from aiogpu._capture.routes import Route
from aiogpu._capture.signature import ROWS, Family, Request, Sizes, cells
from aiogpu._engine.admission import Admission
from aiogpu._engine.engine import Engine, State
from aiogpu._errors import CaptureError
from aiogpu._loops.asyncio_loop import LaunchFuture
from aiogpu._loops.loop import listen
from aiogpu._pump import OVERFLOWS_TO_GROW, BatchQueue, Bucket, Mode, Ticket, Work
from aiogpu._run import submit_call
from aiogpu._work.binding import Uses

# A shape is recorded at this call, and a refused one is tried again after ever more.
_CALLS_TO_RECORD, _FIRST_RETRY, _LAST_RETRY = 3, 16, 4096
_MOST_SIGHTINGS = 1024
# Recording competes with calls for the GIL, so it rests ten times as long as it has worked.
_REST = 10
_GROWTH = 4
# For what is recorded on demand.
_MOST_FAMILIES, _SHARE_OF_DEVICE = 16, 1 / 16
_NORMAL = 1
_log = logging.getLogger("aiogpu")


@dataclass(eq=False)
class _Checked:
    """A family whose requests may be joined and padded."""

    checker: Checker
    replays: dict[Sizes, Route] = field(default_factory=dict)
    calls: dict[Sizes, Route] = field(default_factory=dict)


class Cache:
    def __init__(
        self,
        engine: Engine,
        function: Function,
        settings: Settings,
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called when a route that was given out is no longer the right one."""
        self._engine, self._function, self._settings = engine, function, settings
        self._on_change = on_change
        self.calls = EagerCalls(engine, function, is_eager=settings.eager)
        self.replays = BatchQueue(function.label, settings.most_replicas, function.guard.sentry)
        function.guard.on_change = self.replays.outdate
        self.settling = Settling(function.label)
        self._replacements: dict[str, list[Reached]] = {}  # since the function was last learned
        self._refusal: str | None = None  # of the examples, in the function's present state
        self._calls_to_retry = _FIRST_RETRY
        self._families: dict[Family, _Checked] = {}
        self.recordings: dict[Recording, Family] = {}
        self._examples: Samples | None = None
        self._lasting: Recording | None = None  # that of the examples, which is never evicted
        self._releases: set[LaunchFuture[Any]] = set()
        self._sightings: collections.OrderedDict[object, tuple[int, int]] = (
            collections.OrderedDict()
        )
        """How many calls a shape without graphs has had, and when the last of them came."""
        self._job: RecordingJob | None = None
        self._rest_until = 0.0
        self.is_closed = False

    async def prepare(
        self, request: Request, admission: Admission, progress: Callable[[int, int], object] | None
    ) -> None:
        """Check the examples' family and record it. Raises what the function raises."""
        function, guard = self._function, self._function.guard
        uses, began = function.footprint.for_warm_ups(), time.monotonic()
        for each in request.arrays:
            uses.add(each, Mode.READ)

        def fetch() -> list[Host]:
            arrays = guard.arrays_behind({type(function.fn).__name__: function.fn})
            function.footprint.unknown = regions_of(function.device, arrays)
            return list(map(function.download, request.arrays, function.elements))

        examples = await self._submit(fetch, admission, uses)
        try:
            await self._record_examples(request.family, examples, progress)
        except KeepsState:  # padding would reach it
            if function.signature.packer is not None:
                raise CaptureError(
                    f"{function.label}: it keeps state from call to call, so its rows cannot be "
                    "packed. Leave out packed=True."
                ) from None
            function.signature = function.signature.exact()
            self._settings = dataclasses.replace(self._settings, replicas=1, most_replicas=1)
            family = dataclasses.replace(request.family, shapes=tuple(a.shape for a in examples))
            await self._record_examples(family, examples, progress)
        self.settling.seconds_to_record = time.monotonic() - began

    async def _record_examples(
        self, family: Family, examples: list[Host], progress: Callable[[int, int], object] | None
    ) -> None:
        self._examples = self._samples(family, examples)
        job, reported = self._job_for_examples(self._examples, None), None
        job.may_be_partial &= progress is None
        try:
            while await self._submit(job.step):
                self._function.footprint.unknown = []
                self._publish()
                if progress and job.checker and reported != (done := job.recording.graph_count):
                    progress(reported := done, job.graph_total)
        except BaseException as error:
            self._release([job.recording])
            if isinstance(error, Exception) and not isinstance(error, KeepsState):
                await self._await_releases()
            raise
        self._lasting = self._install(job)

    @property
    def eager_reason(self) -> str | None:
        restless = self.settling.restless
        return f"{restless} keeps changing" if restless else self._refusal

    def follow_changes(self) -> None:
        """Looks at the function's state, and forgets all that a change has outdated."""
        guard, footprint = self._function.guard, self._function.footprint
        holds, guard.stamp_on_loop = guard.sentry.holds(True), guard.sentry.stamp
        if holds:
            return
        guard.sentry.is_stale = False
        self.settling.note_change(guard.cause)
        replaced, guard.replaced = guard.replaced, {}
        self._replacements |= {
            path: guard.arrays_behind({path: new}) for path, new in replaced.items()
        }
        footprint.unknown = regions_of(
            self._engine.device, itertools.chain(*self._replacements.values())
        )
        footprint.hidden = []
        self._invalidate()

    def route(self, request: Request) -> tuple[Route, bool]:
        """And whether it will do for all such requests, until `on_change`."""
        checked = self._families.get(request.family)
        if checked is None or (not request.sizes[ROWS] and request.bucket not in checked.replays):
            route = Route(request.family, self.calls.alone, is_empty=not request.sizes[ROWS])
            if all(request.sizes) and self._recurs(request.family):
                route.examples = []
            return (
                route,
                not self._needs_checks and self._lasting is not None and not route.is_empty,
            )
        if request.bucket in checked.replays:
            route = checked.replays[request.bucket]
            if route.may_grow and route.bucket.take_overflows() >= OVERFLOWS_TO_GROW:
                self._record_bucket(checked, request, _GROWTH * route.bucket.max_rows)
            if route.bucket.take_crowding() and self._may_record:
                self._record_more(checked, route)
            return route, True
        if not self._settings.eager and self._recurs((request.family, request.bucket)):
            self._record_bucket(checked, request, request.sizes[ROWS])
        if request.bucket not in checked.calls:
            signature = self._function.signature
            bucket = Bucket(
                self.calls.queue, signature.max_rows, cells(request.bucket), signature.totals
            )
            results = checked.checker.results
            checked.calls[request.bucket] = Route(request.family, bucket, request.bucket, results)
        return checked.calls[request.bucket], self._settings.eager

    def record_again(self) -> None:
        """If a change has outdated the examples' graphs, and it is time."""
        if self._lasting is None and self._examples and self._refusal is None and self._may_record:
            self._start(self._job_for_examples(self._examples, None))

    def learn_from(self, request: Request, route: Route, ticket: Ticket) -> None:
        """Once a request has ended well, its arrays are safe examples of its family."""
        family, bucket, rows = request.family, request.bucket, request.sizes[ROWS]

        def record(_: Ticket) -> None:
            if route.examples and family not in self._families and self._may_record:
                self._start(
                    self._new_job(self._samples(family, route.examples), None, [bucket], rows)
                )

        listen(ticket, record)

    def _invalidate(self) -> None:
        """Forget every check and graph. The examples' are made again once calls go on."""
        self._job = self._lasting = self._refusal = None
        self._families.clear()
        self._sightings.clear()
        self._release(list(self.recordings))
        self.recordings = {}
        self._on_change()

    async def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._invalidate()
        await self._await_releases()

    async def _await_releases(self) -> None:
        while self._releases:  # a recording that was under way adds its own
            await (release := next(iter(self._releases))).settled()
            self._releases.discard(release)

    @property
    def _needs_checks(self) -> bool:
        return not self._settings.eager or self._function.signature.shares_rows

    @property
    def _may_record(self) -> bool:
        is_open = self._engine.state is State.OPEN and not self.is_closed
        is_due = time.monotonic() >= self._rest_until and not self.settling.restless
        return is_open and self._job is None and is_due

    def _samples(self, family: Family, examples: list[Host]) -> Samples:
        signature = self._function.signature
        kind = PackedSamples if signature.packer else Samples
        return kind(signature, family, examples, are_fixed=not self._settings.check)

    def _publish(self) -> None:
        self._function.footprint.publish(self._engine.frontend, [self.replays, self.calls.queue])

    def _recurs(self, key: object) -> bool:
        """Counts a call, and says whether to record now."""
        count, before = self._sightings.pop(key, (0, 0))
        self._sightings[key] = count + 1, time.monotonic_ns()
        if len(self._sightings) > _MOST_SIGHTINGS:
            self._sightings.popitem(last=False)
        if count + 1 < _CALLS_TO_RECORD or not (
            self._needs_checks and self._lasting and self._may_record
        ):
            return False
        # More shapes in turn than there is room for would otherwise evict each other for ever.
        others = [each for each in self.recordings if each is not self._lasting]
        largest = max((each.nbytes for each in others), default=0)
        return (
            not self._is_over(others, 1, largest)
            or min(map(self._last_used, others), default=0) < before
        )

    def _job_for_examples(self, samples: Samples, checker: Checker | None) -> RecordingJob:
        """With several padded axes there are too many buckets, so the rest wait for their calls."""
        signature = self._function.signature
        axes = signature.axes[ROWS + 1 :]
        buckets = [(1, *map(padded, axes, samples.sizes[ROWS + 1 :]))]
        if len(axes) == 1:
            buckets = [(1, size) for size in axes[0].sizes]
        job = self._new_job(samples, checker, buckets, signature.max_rows)
        job.is_for_examples = True
        job.may_be_partial = checker is None and self._settings.chooses_replicas
        return job

    def _record_bucket(self, checked: _Checked, request: Request, rows: int) -> None:
        if self._may_record:
            checker = checked.checker
            self._start(self._new_job(checker.samples, checker, [request.bucket], rows))

    def _record_more(self, checked: _Checked, route: Route) -> None:
        """The sizes that the route's recording lacks, or else another replica of all of it."""
        recording, checker = route.recording, checked.checker
        assert isinstance(recording, Recording)
        if recording.is_partial:
            return self._start(self._job_for_examples(checker.samples, checker))
        # The examples' graphs have a share of the memory to themselves.
        is_lasting = recording is self._lasting
        sharers = [each for each in self.recordings if (each is self._lasting) == is_lasting]
        if not self._is_over(sharers, 0, recording.replica_bytes):
            routes = [each for each in checked.replays.values() if each.recording is recording]
            buckets = [each.padded for each in routes if each.padded]
            job = self._new_job(checker.samples, checker, buckets, route.bucket.max_rows)
            settings = dataclasses.replace(self._settings, replicas=1)
            self._start(
                dataclasses.replace(job, settings=settings, extends=recording, routes=routes)
            )

    def _new_job(
        self, samples: Samples, checker: Checker | None, buckets: list[Sizes], rows: int
    ) -> RecordingJob:
        function, settings, signature = self._function, self._settings, self._function.signature
        rows = signature.max_rows if signature.packer else rows  # its graphs go by their totals
        most_rows = padded(signature.axes[ROWS], max(min(rows, signature.max_rows), 1))
        buckets = [] if settings.eager else buckets
        return RecordingJob(
            function,
            settings,
            samples,
            checker,
            buckets,
            most_rows,
            self.replays,
            self.calls.alone,
        )

    def _start(self, job: RecordingJob) -> None:
        """Takes a job through its steps in the background."""
        self._job, began, guard = job, time.monotonic(), self._function.guard
        writes, self._function.known_changes = guard.writes, guard.changes - guard.refills

        def step() -> bool | Exception:
            try:
                return job.step()
            except Exception as error:  # if it failed, work on the state would fail with it
                return error

        def stepped(future: LaunchFuture[bool | Exception], _: Ticket) -> None:
            error = None if future.cancelled() else future.exception()
            if self._engine.state is State.OPEN and not self.is_closed:
                self.follow_changes()
            if error or job is not self._job or self._engine.state is not State.OPEN:
                self._job = None if job is self._job else self._job
                return self._release([job.recording])
            self._publish()
            if (outcome := future.result()) is True:
                self._share_batches(job)
                return go_on()
            self._job, now = None, time.monotonic()
            if outcome is not False or not (job.is_for_examples or job.extends):
                self._rest_until = now + _REST * (now - began)
            if outcome is False:
                self._keep(job)
            elif guard.writes == writes:  # or else weights were loaded during the check
                self._refuse(job, outcome)

        def go_on() -> None:
            future = self._submit(step)
            listen(future._ticket, functools.partial(stepped, future))

        go_on()

    def _share_batches(self, job: RecordingJob) -> None:
        """The examples' graphs take long, so plain calls are joined from the check on."""
        family = job.samples.family
        if job.checker and job.samples is self._examples and family not in self._families:
            self._families[family] = _Checked(job.checker)
            self._replacements, self._function.footprint.unknown = {}, []

    def _keep(self, job: RecordingJob) -> None:
        if job.extends is not None:
            job.hand_over()
            job.extends.adopt(job.recording)
            may_add = len(job.extends.recorders) < self._settings.most_replicas
            for route in job.routes:
                route.bucket.allow_replica(may_add)
        elif job.is_for_examples:
            self._replacements, self._function.footprint.unknown = {}, []
            self._lasting = self._install(job)
        elif job.recording.nbytes > self._most_bytes:
            self._refuse(job, "its graphs would take too much memory")
        else:
            self._install(job)
            self._evict()

    def _refuse(self, job: RecordingJob, reason: object) -> None:
        family = job.samples.family
        if job.extends is not None:
            _log.info("%s gets no further copy: %s", self._function.label, reason)
            for each in job.routes:
                each.bucket.allow_replica(False)
            return self._release([job.recording])
        if job.is_for_examples and self._lasting is not None:
            _log.warning("%s keeps only some of its graphs: %s", self._function.label, reason)
            for sizes in job.buckets:
                self._families[family].replays[sizes].bucket.allow_replica(False)
            return self._release([job.recording])
        _log.info("%s serves %s without graphs: %s", self._function.label, family.shapes, reason)
        if self._lasting is None:
            self._refusal = str(reason)
        for key in (family, *((family, each) for each in job.buckets)):
            self._sightings[key] = -self._calls_to_retry, 0
        self._calls_to_retry = min(4 * self._calls_to_retry, _LAST_RETRY)
        if (checked := self._families.get(family)) is not None:
            for route in map(checked.replays.get, job.buckets):
                if route is not None:
                    route.may_grow = False
            self._on_change()
        self._release([job.recording])

    def _install(self, job: RecordingJob) -> Recording:
        if job.checker is None:
            return job.recording
        job.hand_over()
        family = job.samples.family
        checked = self._families.setdefault(family, _Checked(job.checker))
        outgrown = [
            checked.replays[each].recording for each in job.buckets if each in checked.replays
        ]
        checked.replays.update(zip(job.buckets, job.routes, strict=True))
        self.recordings = {**self.recordings, job.recording: family}
        for recording in list(self.recordings):
            if recording in outgrown:
                self._drop(recording)
        self._on_change()
        return job.recording

    @property
    def _most_bytes(self) -> float:
        return self._engine.device.library.loader.properties.total_memory * _SHARE_OF_DEVICE

    def _last_used(self, recording: Recording) -> int:
        checked = self._families[self.recordings[recording]]
        routes = [each for each in checked.replays.values() if each.recording is recording]
        times = (each.bucket.last_used for each in routes or checked.calls.values())
        return max([recording.made_at, *times])

    def _is_over(self, recordings: list[Recording], families: int = 0, nbytes: int = 0) -> bool:
        """Whether these are beyond the bounds, or would be with so much more."""
        nbytes += sum(each.nbytes for each in recordings)
        return len(self._families) + families > _MOST_FAMILIES or nbytes > self._most_bytes

    def _evict(self) -> None:
        others = sorted((r for r in self.recordings if r is not self._lasting), key=self._last_used)
        while others and self._is_over(others):
            self._drop(others.pop(0))

    def _drop(self, recording: Recording) -> None:
        family = self.recordings[recording]
        # A new dict, since any thread may ask for statistics.
        self.recordings = {r: f for r, f in self.recordings.items() if r is not recording}
        checked = self._families[family]
        checked.replays = {b: r for b, r in checked.replays.items() if r.recording is not recording}
        if family not in self.recordings.values():
            del self._families[family]
        self._sightings.pop(family, None)
        self._release([recording])
        self._on_change()

    def _release(self, recordings: list[Recording]) -> None:
        """Gives their memory back to the driver, once their requests have ended."""
        engine, function, is_last = self._engine, self._function, self.is_closed
        if engine.state is not State.OPEN or not (recordings or is_last):
            return

        def release() -> None:
            for recording in recordings:
                recording.release()
            if is_last:
                function.guard.forget()
                function.footprint.forget()
            if not self._settings.eager:
                function.arrays.empty_caches()
                engine.device.memory.trim()

        work = Work("release()")
        for each in recordings:
            work.order_on(each, Mode.OVERWRITE)
        if is_last:  # after all its requests and steps
            work.access(function.footprint.read_set.stand_in, 1, Mode.ORDER)
        admission = Admission(_NORMAL, [], (), None)
        future = submit_call(engine, admission, work, Uses(engine.device), release, "capture")
        self._releases.add(future)
        listen(future._ticket, lambda _: self._releases.discard(future))

    def _submit(
        self, step: Callable[[], Any], admission: Admission | None = None, uses: Uses | None = None
    ) -> LaunchFuture[Any]:
        engine, work = self._engine, Work("capture()")
        engine.check_usable("capture")
        admission = admission or Admission(_NORMAL, [], engine.device.caller_streams(), None)
        thread: Any = "run" if self._settings.eager else "capture"
        return submit_call(
            engine, admission, work, uses or self._function.footprint.for_warm_ups(), step, thread
        )
