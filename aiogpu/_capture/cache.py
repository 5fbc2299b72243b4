"""Chooses each request's route, records graphs for the shapes that recur, and evicts them.

A request never waits for a recording. Until its bucket has graphs, the function itself serves it.
All of this runs on the loop.
"""

import collections
import functools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from aiogpu._capture.axes import padded
from aiogpu._capture.check.checker import Checker
from aiogpu._capture.check.samples import Samples
from aiogpu._capture.eager import EagerCalls
from aiogpu._capture.elements import Host
from aiogpu._capture.function import Function
from aiogpu._capture.recording import Recording, RecordingJob, Settings
from aiogpu._capture.routes import Route
from aiogpu._capture.signature import ROWS, Family, Request, Sizes, cells
from aiogpu._engine.admission import Admission
from aiogpu._engine.engine import Engine, State
from aiogpu._loops.asyncio_loop import LaunchFuture
from aiogpu._loops.loop import listen
from aiogpu._pump import OVERFLOWS_TO_GROW, BatchQueue, Bucket, Mode, Ticket, Work
from aiogpu._run import submit_call
from aiogpu._work.binding import Uses

# A shape is recorded at this call, and a refused one is tried again after many more.
_CALLS_TO_RECORD, _CALLS_TO_RETRY = 3, 1000
_MOST_SIGHTINGS = 1024
# Recording competes with calls for the GIL, so it rests three times as long as it has worked.
_REST = 3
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
        self.calls = EagerCalls(engine, function)
        self.replays = BatchQueue(function.label, settings.replicas)
        self._families: dict[Family, _Checked] = {}
        self.recordings: dict[Recording, Family] = {}
        self._examples: Samples | None = None
        self._lasting: Recording | None = None  # that of the examples, which is never evicted
        self._releases: set[LaunchFuture[Any]] = set()
        self._sightings: collections.OrderedDict[object, int] = collections.OrderedDict()
        self._job: RecordingJob | None = None
        self._rest_until = 0.0
        self.is_closed = False

    async def prepare(
        self, request: Request, admission: Admission, progress: Callable[[int, int], object] | None
    ) -> None:
        """Check the examples' family and record it. Raises what the function raises."""
        function, uses = self._function, self._function.uses.copy()
        for each in request.arrays:
            uses.add(each, Mode.READ)

        def fetch() -> list[Host]:
            examples = list(map(function.download, request.arrays, function.elements))
            if not self._needs_recordings:  # which warms it up, and shows its errors
                with function.restoring_generator():
                    function.call_on_host(examples, request.family.constants)
            return examples

        examples = await self._submit(fetch, admission, uses)
        if not self._needs_recordings:
            return
        self._examples = Samples(function.signature, request.family, examples)
        job, reported = self._job_for_examples(self._examples), None
        try:
            while await self._submit(job.step):
                if progress and reported != (done := job.recording.graph_count):
                    progress(reported := done, job.graph_total)
        except BaseException as error:
            self._release([job.recording])
            if isinstance(error, Exception):
                await self._await_releases()
            raise
        self._lasting = self._install(job)

    def route(self, request: Request) -> tuple[Route, bool]:
        """And whether it will do for all such requests, until `on_change`."""
        checked = self._families.get(request.family)
        if checked is None or (not request.sizes[ROWS] and request.bucket not in checked.replays):
            route = Route(request.family, self.calls.alone, is_empty=not request.sizes[ROWS])
            if self._examples is not None and self._lasting is None and self._may_record:
                self._start(self._job_for_examples(self._examples))
            elif all(request.sizes) and self._recurs(request.family):
                route.examples = []
            return route, not self._needs_recordings and not route.is_empty
        if request.bucket in checked.replays:
            route = checked.replays[request.bucket]
            if route.may_grow and route.bucket.take_overflows() >= OVERFLOWS_TO_GROW:
                self._record_bucket(checked, request, _GROWTH * route.bucket.max_rows)
            return route, True
        if not self._settings.eager and self._recurs((request.family, request.bucket)):
            self._record_bucket(checked, request, request.sizes[ROWS])
        if request.bucket not in checked.calls:
            bucket = Bucket(
                self.calls.queue, self._function.signature.max_rows, cells(request.bucket)
            )
            results = checked.checker.results
            checked.calls[request.bucket] = Route(request.family, bucket, request.bucket, results)
        return checked.calls[request.bucket], self._settings.eager

    def learn_from(self, request: Request, route: Route, ticket: Ticket) -> None:
        """Once a request has ended well, its arrays are safe examples of its family."""
        family, bucket, rows = request.family, request.bucket, request.sizes[ROWS]

        def record(_: Ticket) -> None:
            if route.examples and family not in self._families and self._may_record:
                samples = Samples(self._function.signature, family, route.examples)
                self._start(self._new_job(samples, None, [bucket], rows))

        listen(ticket, record)

    def invalidate(self) -> None:
        """Forget every check and graph. The examples' are made again once calls go on."""
        self._job = self._lasting = None
        self._families.clear()
        self._sightings.clear()
        self._release(list(self.recordings))
        self.recordings = {}
        self._on_change()

    async def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self.invalidate()
        await self._await_releases()

    async def _await_releases(self) -> None:
        for release in list(self._releases):
            await release.settled()

    @property
    def _needs_recordings(self) -> bool:
        """An eager function that nothing is joined or cut for may return any shapes."""
        signature = self._function.signature
        return not self._settings.eager or signature.joins or bool(signature.padded_axes)

    @property
    def _may_record(self) -> bool:
        is_open = self._engine.state is State.OPEN and not self.is_closed
        return is_open and self._job is None and time.monotonic() >= self._rest_until

    def _recurs(self, key: object) -> bool:
        """Counts a call, and says whether to record now."""
        self._sightings[key] = count = self._sightings.pop(key, 0) + 1
        if len(self._sightings) > _MOST_SIGHTINGS:
            self._sightings.popitem(last=False)
        return count >= _CALLS_TO_RECORD and self._needs_recordings and self._may_record

    def _job_for_examples(self, samples: Samples) -> RecordingJob:
        """With several padded axes there are too many buckets, so the rest wait for their calls."""
        signature = self._function.signature
        axes = signature.axes[ROWS + 1 :]
        buckets = [(1, *map(padded, axes, samples.sizes[ROWS + 1 :]))]
        if len(axes) == 1:
            buckets = [(1, size) for size in axes[0].sizes]
        return self._new_job(samples, None, buckets, signature.max_rows)

    def _record_bucket(self, checked: _Checked, request: Request, rows: int) -> None:
        if self._may_record:
            checker = checked.checker
            self._start(self._new_job(checker.samples, checker, [request.bucket], rows))

    def _new_job(
        self, samples: Samples, checker: Checker | None, buckets: list[Sizes], rows: int
    ) -> RecordingJob:
        function, settings, signature = self._function, self._settings, self._function.signature
        most_rows = padded(signature.axes[ROWS], max(min(rows, signature.max_rows), 1))
        buckets = [] if settings.eager else buckets
        return RecordingJob(
            function, settings, samples, checker, buckets, most_rows, self.replays, self.calls.alone
        )

    def _start(self, job: RecordingJob) -> None:
        """Takes a job through its steps in the background."""
        self._job, began = job, time.monotonic()

        def step() -> bool | Exception:
            try:
                return job.step()
            except Exception as error:  # if it failed, work on the state would fail with it
                return error

        def stepped(future: LaunchFuture[bool | Exception], _: Ticket) -> None:
            error = None if future.cancelled() else future.exception()
            if error or job is not self._job or self._engine.state is not State.OPEN:
                self._job = None if job is self._job else self._job
                return self._release([job.recording])
            if (outcome := future.result()) is True:
                return go_on()
            self._job, now = None, time.monotonic()
            self._rest_until = now + _REST * (now - began)
            self._refuse(job, outcome) if outcome else self._keep(job)

        def go_on() -> None:
            future = self._submit(step)
            listen(future._ticket, functools.partial(stepped, future))

        go_on()

    def _keep(self, job: RecordingJob) -> None:
        if job.samples is self._examples and self._lasting is None:
            self._lasting = self._install(job)
        elif job.recording.device_bytes + job.recording.pinned_bytes > self._most_bytes:
            self._refuse(job, "its graphs would take too much memory")
        else:
            self._install(job)
            self._evict()

    def _refuse(self, job: RecordingJob, reason: object) -> None:
        family = job.samples.family
        _log.info("%s serves %s without graphs: %s", self._function.label, family.shapes, reason)
        for key in (family, *((family, each) for each in job.buckets)):
            self._sightings[key] = -_CALLS_TO_RETRY
        if (checked := self._families.get(family)) is not None:
            for route in map(checked.replays.get, job.buckets):
                if route is not None:
                    route.may_grow = False
            self._on_change()
        self._release([job.recording])

    def _install(self, job: RecordingJob) -> Recording:
        assert job.checker is not None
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

    def _evict(self) -> None:
        def last_used(recording: Recording) -> int:
            checked = self._families[self.recordings[recording]]
            routes = [each for each in checked.replays.values() if each.recording is recording]
            times = (each.bucket.last_used for each in routes or checked.calls.values())
            return max([recording.made_at, *times])

        others = sorted((r for r in self.recordings if r is not self._lasting), key=last_used)
        while others and (
            len(self._families) > _MOST_FAMILIES
            or sum(each.device_bytes + each.pinned_bytes for each in others) > self._most_bytes
        ):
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
        engine, function = self._engine, self._function
        if engine.state is not State.OPEN:
            return

        def release() -> None:
            for recording in recordings:
                recording.release()
            if not self._settings.eager:
                function.arrays.empty_caches()
                engine.device.memory.trim()

        work = Work("release()")
        for each in (*recordings, *([function] if self.is_closed else [])):
            work.order_on(each, Mode.OVERWRITE)
        admission = Admission(_NORMAL, [], (), None)
        future = submit_call(engine, admission, work, Uses(engine.device), release, "capture")
        self._releases.add(future)
        listen(future._ticket, lambda _: self._releases.discard(future))

    def _submit(
        self, step: Callable[[], Any], admission: Admission | None = None, uses: Uses | None = None
    ) -> LaunchFuture[Any]:
        engine, work = self._engine, Work("capture()")
        engine.check_usable("capture")
        work.order_on(self._function, Mode.READ)  # so that closing comes after it
        admission = admission or Admission(_NORMAL, [], engine.device.caller_streams(), None)
        thread: Any = "run" if self._settings.eager else "capture"
        return submit_call(
            engine, admission, work, uses or self._function.uses.copy(), step, thread
        )
