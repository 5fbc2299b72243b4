"""`Captured`: turns each call into a request, and hands it to the route for its shapes."""

import collections
import functools
import itertools
import logging
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from aiogpu._capture import native_binder
from aiogpu._capture.axes import Axis
from aiogpu._capture.cache import Cache
from aiogpu._capture.function import Function
from aiogpu._capture.guard.state import Reached
from aiogpu._capture.memory.footprint import Footprint
from aiogpu._capture.recording import Settings
from aiogpu._capture.repeats import Outdated, request_to_repeat
from aiogpu._capture.routes import Route
from aiogpu._capture.signature import ROWS, Request, Signature, cells
from aiogpu._capture.stats import CapturedStats
from aiogpu._checks import check_count
from aiogpu._devices.device import Device
from aiogpu._engine.admission import NOTHING, Admission, After, Priority
from aiogpu._engine.allocation import produce_several
from aiogpu._engine.captures import Turn
from aiogpu._engine.engine import Engine
from aiogpu._errors import ArgumentError, RuntimeClosed
from aiogpu._libraries import TORCH, library_of
from aiogpu._loops.asyncio_loop import LaunchFuture
from aiogpu._pump import (
    CALL_STREAM,
    Direction,
    Mode,
    RequestBinder,
    SlotHandle,
    Work,
    batch_counters,
)
from aiogpu._run import check_function
from aiogpu._stats import merged, read_durations
from aiogpu._work.binding import Uses
from aiogpu._work.transfers import require_array

_MOST_REPLICAS = 128
_log = logging.getLogger("aiogpu")


class Captured(RequestBinder):
    """A function that is replayed as CUDA graphs. Get one with `await gpu.capture(...)`.

    Call it with arguments like the examples, and perhaps `priority=` and `after=`. That queues the
    call, and gives a future of what the function returns. The results are new NumPy arrays if
    every argument is on the host, and else new device arrays.
    """

    def __init__(self, engine: Engine, function: Function, settings: Settings) -> None:
        super().__init__()
        self._engine, self._function = engine, function
        # Weakly, so that dropping this frees its memory without the garbage collector.
        own = weakref.ref(self)

        def on_change() -> None:
            if (binder := own()) is not None:
                binder._clear_routes()

        def on_outdated(*fields: Any) -> LaunchFuture[Any] | None:
            binder = own()
            assert binder is not None  # each request keeps it
            return binder._repeat(*fields)

        self._cache = Cache(engine, function, settings, on_change)
        self._repeats = 0
        function.guard.sentry.on_outdated = on_outdated
        engine.captures.add(self)

    if TYPE_CHECKING:

        def __call__(
            self, *args: Any, priority: Priority = "normal", after: After = NOTHING, **kwargs: Any
        ) -> LaunchFuture[Any]: ...

    def stats(self, *, reset: bool = False) -> CapturedStats:
        """Counters since the capture, or since the last call with `reset`. Any thread may ask."""
        cache, recordings = self._cache, self._cache.recordings
        counters = (
            batch_counters(self._engine.frontend, q, reset)
            for q in (cache.replays, cache.calls.queue)
        )
        sizes, used, computed, waits, queued = zip(*counters, strict=True)
        all_sizes = collections.Counter(sizes[0]) + collections.Counter(sizes[1])
        return CapturedStats(
            name=self._function.label,
            queued=sum(queued),
            batch_sizes=MappingProxyType(dict(sorted(all_sizes.items()))),
            padding=1 - sum(used) / sum(computed) if any(computed) else 0.0,
            wait=merged(*map(read_durations, waits)),
            eager_batches=sum(sizes[1].values()),
            eager_reason=cache.eager_reason,
            changes=self._function.guard.changes,
            last_change=self._function.guard.cause or None,
            repeats=self._repeats,
            copies=max((len(each.recorders) for each in recordings), default=0),
            graphs=sum(each.graph_count for each in recordings),
            device_bytes=self._held_bytes(),
            pinned_bytes=sum(each.pinned_bytes for each in recordings),
        )

    async def aclose(self) -> None:
        """Refuse new calls, wait for the rest, and give the memory back to the driver.

        Like `trim`, that makes launches wait for running kernels. A cancel leaves it to finish.
        """
        self._engine.check_thread("aclose")
        self._clear()
        await self._cache.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<aiogpu.Captured {self._function.label}>"

    def _submit(
        self, /, *args: Any, priority: Priority = "normal", after: After = NOTHING, **kwargs: Any
    ) -> LaunchFuture[Any]:
        """Gets the calls that the native binder declines."""
        engine, function, cache = self._engine, self._function, self._cache
        admission = engine.admit(function.label, priority, after, None)
        if cache.is_closed:
            raise RuntimeClosed(f"{function.label}: it is closed. Capture the function again.")
        return self._route(admission, function.signature.bind(engine.device, args, kwargs))

    def _repeat(
        self, route: Route, keep: object, fields: tuple[Any, ...]
    ) -> LaunchFuture[Any] | None:
        outdated, is_restless = Outdated(*fields), bool(self._cache.settling.restless)
        request = request_to_repeat(self._function, route, keep, outdated, is_restless=is_restless)
        if request is None:
            return None
        self._repeats += 1
        admission = Admission(outdated.priority, [], self._engine.device.caller_streams(), None)
        future = self._route(admission, request)
        future._ticket.repeats = outdated.repeats + 1
        return future

    def _turn_for(self, things: list[object]) -> Turn | None:
        guard, read_set = self._function.guard, self._function.footprint.read_set
        return Turn(read_set.stand_in, guard.between_calls) if guard.depends_on(things) else None

    def _held_bytes(self) -> int:
        return sum(each.device_bytes for each in self._cache.recordings)

    def _route(self, admission: Admission, request: Request) -> LaunchFuture[Any]:
        function, cache = self._function, self._cache
        cache.follow_changes()
        route, lasts = cache.route(request)
        uses = function.footprint.for_requests()
        if lasts and not uses.external:
            work = self._new_work(route, uses.copy())
            native_binder.add_route(
                self, self._engine.device.memory, function.signature, request, route, work
            )
        future = self._submit_request(admission, request, route, uses)
        future._ticket.plan, future._ticket.on_grant = route, cache.calls.on_grant
        if route.examples is not None:
            cache.learn_from(request, route, future._ticket)
        cache.record_again()
        return future

    def _submit_request(
        self, admission: Admission, request: Request, route: Route, uses: Uses
    ) -> LaunchFuture[Any]:
        engine, signature = self._engine, self._function.signature
        uses.keep += (self, request.slot)
        for each in request.arrays:
            uses.add(each, Mode.READ)

        def work_for(outputs: Sequence[Any]) -> Work:
            work, rows = self._new_work(route, uses.copy(), request.slot), request.sizes[ROWS]
            if not rows and not route.is_empty:
                return work
            results = [a for a in map(engine.device.describe, outputs) if a is not None]
            shapes = (signature.row_shape(each.shape) for each in (*request.arrays, *results))
            work.set_request(
                route.bucket, rows or 1, cells(request.sizes), [*itertools.chain(*shapes)]
            )
            for each in request.arrays:
                each.record_rows(work, Direction.TO_DEVICE)
            for each in results:
                each.record_rows(work, Direction.TO_HOST)
            return work

        if route.results is None or route.recording is None:  # the function's call makes them
            return engine.submit(admission, work_for(()), uses.keep, uses.external)
        form, shapes = route.results.form, route.results.shapes(request.sizes)
        wanted = [(shape, each.dtype) for shape, each in zip(shapes, form.elements, strict=True)]
        if not any(each.on_device for each in request.arrays):
            outputs = [np.empty(*each) for each in wanted]
            keep = [uses.keep, outputs]
            future = engine.submit(
                admission, work_for(outputs), keep, uses.external, result=outputs
            )
            future._ticket.build_result = functools.partial(form.build_on_host, signature.label)
            return future

        def build(outputs: list[Any]) -> tuple[Work, object]:
            uses.keep.append(outputs)
            return work_for(outputs), form.build_on_device(outputs)

        placeholder = self._new_work(route, uses.copy(), request.slot)
        placeholder.set_request(route.bucket, 1, 1, [])
        for each in request.arrays:
            if not each.on_device:
                each.record_use(placeholder, writes=False)
        return produce_several(engine, admission, placeholder, uses, wanted, build)

    def _new_work(self, route: Route, uses: Uses, slot: SlotHandle | None = None) -> Work:
        work = Work(self._function.label)
        if route.recording is not None:
            work.order_on(route.recording, Mode.READ)  # releasing comes after it
        uses.flush(work)
        if slot is not None:
            slot._add_to(work)
        return work


async def capture(
    engine: Engine,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None,
    *,
    max_batch: int | None,
    lengths: Sequence[int] | Axis | None,
    axes: Mapping[Any, Any] | None,
    copies: int | None,
    reads: Sequence[Any],
    writes: Sequence[Any],
    check: bool,
    eager: bool,
    name: str | None,
    progress: Callable[[int, int], object] | None,
) -> Captured:
    admission, device, began = (
        engine.admit("capture", "normal", (), None),
        engine.device,
        time.monotonic(),
    )
    label = _label(fn, name)
    if not isinstance(kwargs, Mapping | None):
        raise ArgumentError(f"{label}: kwargs has type {type(kwargs).__name__}. Pass a mapping.")
    if progress is not None:
        check_function("capture: progress", progress)
    examples = args, dict(kwargs or {})
    signature = Signature.of_examples(
        device, label, fn, examples, max_batch=max_batch, lengths=lengths, axes=axes
    )
    replicas = 1 if copies is None else check_count("capture: copies", copies, most=_MOST_REPLICAS)
    # Only the check shows that the graphs write nothing that replicas would share.
    most_replicas = device.arrays.useful_replicas if copies is None and check else replicas
    settings = Settings(replicas, most_replicas, bool(check), bool(eager), copies is None)
    uses = Uses(device)
    _declare(device, uses, f"{label}: reads", reads, Mode.READ)
    state = _declare(device, uses, f"{label}: writes", writes, Mode.UPDATE)
    # Declared arrays are older than any running call, so no call can have freed their memory.
    uses.external = tuple(each for each in uses.external if each[0] != CALL_STREAM)
    if (state or signature.slots) and settings.replicas > 1:
        raise ArgumentError(f"{label}: calls that write state cannot overlap. Leave out copies.")
    function = Function(device, fn, signature, Footprint(device, uses, state, signature.slots))
    request = signature.bind(device, *examples, are_examples=True)
    if not all(request.sizes):
        raise ArgumentError(f"{label}: the examples must not be empty.")

    captured = Captured(engine, function, settings)
    await captured._cache.prepare(request, admission, progress)
    native_binder.configure(captured, engine, function.signature, captured._cache.calls.on_grant)
    graphs, seconds = captured.stats().graphs, time.monotonic() - began
    _log.info("%s is ready after %.1f s, with %d graphs", label, seconds, graphs)
    for region in function.footprint.state[:1]:
        _log.info("%s keeps state in %s, so its calls run one at a time", label, region.path)
    return captured


def _label(fn: Callable[..., Any], name: object) -> str:
    own = check_function("capture", fn)
    if name is None:
        return f"capture({own})"
    if not isinstance(name, str) or not name.isprintable() or not name:
        raise ArgumentError(f"capture: name is {name!r}. Pass some printable text.")
    return name


def _declare(
    device: Device, uses: Uses, where: str, values: Sequence[Any], mode: Mode
) -> list[Reached]:
    if not isinstance(values, list | tuple):
        raise ArgumentError(f"{where} must be a list of device arrays.")
    for index, value in enumerate(values):
        # On the CPU device, host tensors stand in for a GPU's.
        on_device = (
            None if library_of(value) is TORCH and device.arrays.tensor_device == "cpu" else True
        )
        place = f"{where}[{index}]"
        uses.add(
            require_array(device, value, place, on_device=on_device, writes=mode is not Mode.READ),
            mode,
        )
    return [Reached(f"writes[{index}]", value, value) for index, value in enumerate(values)]
