"""Joins the pump to one event loop."""

import contextlib
import contextvars
import dataclasses
import enum
import functools
import logging
import time
from collections.abc import Callable
from typing import Any, get_args

from aiogpu import _stats
from aiogpu._devices import pausing
from aiogpu._devices.device import Device
from aiogpu._engine import debugging, outcomes
from aiogpu._engine.admission import Admission, Lease, OwnStream, Priority
from aiogpu._engine.call_queue import CallQueue
from aiogpu._engine.captures import Capture, WeakMembers
from aiogpu._engine.cores import usable_cores
from aiogpu._engine.delivery import Delivery
from aiogpu._engine.held import Held
from aiogpu._engine.options import Options
from aiogpu._engine.waiters import Waiters
from aiogpu._engine.workers import GilYield, Workers
from aiogpu._errors import ArgumentError, DeviceFault, Overloaded, RuntimeClosed
from aiogpu._loops.asyncio_loop import LaunchFuture
from aiogpu._loops.loop import Loop, WorkView, listen, wrong_loop
from aiogpu._pump import Frontend, Streams, Ticket, Work
from aiogpu._work.arrays import External
from aiogpu._work.values import Mismatch

_PRIORITIES = {name: number for number, name in enumerate(get_args(Priority))}
_MOST_THREADS_PER_MULTIPROCESSOR = 2048
_log = logging.getLogger("aiogpu")


class State(enum.IntEnum):
    """An engine only moves down this list, and may skip states."""

    OPENING = enum.auto()  # takes launches, which wait for the device
    OPEN = enum.auto()
    FAULTED = enum.auto()
    CLOSING = enum.auto()  # refuses new work, and finishes the rest
    STOPPED = enum.auto()


class Engine:
    def __init__(self, loop: Loop, device: Device, options: Options) -> None:
        self.loop, self.device, self.options = loop, device, options
        self.state = State.OPENING
        self.fault: str | None = None
        self.open_error: BaseException | None = None
        self._cores = usable_cores()
        spans = options.spans is not False and _spans(options.spans, device.key)
        self._origins = debugging.Origins() if debugging.is_requested() else None
        watchdog = options.watchdog
        self.frontend = frontend = Frontend(
            max_streams=options.max_streams,
            max_pending=options.max_pending,
            cores=self._cores,
            timed=bool(options.timing or spans),
            watchdog=0 if watchdog is None else max(int(min(watchdog, 1e9) * 1e9), 1),
            trace_capacity=options.trace,
            serial=self._origins is not None,
            always_spin=options.wait == "spin",
            new_future=loop.new_launch_future,
            running_loop=loop.running,
            on_collected=self._on_collected,
            runs_callbacks=loop.lets_us_run_callbacks,
        )
        self.fast_replay = frontend.replay  # returns None unless all is plainly right
        self._pending, self._reports = frontend.pending, frontend.reports
        self.expect_launches, self.tickets = frontend.expect_launches, self._pending.tickets
        self.collect, self.reorder = frontend.collector.collect, frontend.reorder
        self.waiters = Waiters(self._pending, loop, options.max_pending)
        self._delivery = Delivery(
            frontend, loop, error_for=self._error_for, on_overdue=self._warn_overdue
        )
        self._observers: list[Callable[[LaunchFuture[Any]], None]] = []
        for observer in (options.nvtx and self._mark_range, spans, self._origins):
            if observer:
                self.observe(observer)
        # Apart, so that slow compiles hold up no allocation.
        self.gil_yield = GilYield(loop)
        self.loaders = Workers("load", 4, loop, self.gil_yield, frontend.check_health)
        self.allocators = Workers("memory", 2, loop, self.gil_yield, frontend.check_health)
        self._call_queues: dict[str | int, CallQueue] = {}
        self.unrecorded_calls: list[str] = []
        """The labels of the captures that are calling their function, for want of a graph."""
        self.captures = WeakMembers[Capture]()
        loop.watch(frontend.collector.descriptor, frontend.collector.on_wake)

    # Changes of state

    def start(self, streams: Streams) -> None:
        """Let work run. The device must be open."""
        frontend, device, loop = self.frontend, self.device, self.loop
        threads = (
            device.library.loader.properties.multiprocessors * _MOST_THREADS_PER_MULTIPROCESSOR
        )
        frontend.start(streams, device.key, device.caller_streams, threads)
        if self._cores >= device.cores_to_spin:
            spinner = frontend.spinner
            spinner.enable(
                loop.running,
                functools.partial(loop.call_soon, spinner.each_turn),
                loop.ready_callbacks,
                spinner.spin_in_await if loop.shows_ready_callbacks else None,
            )
        pausing.open_frontends[frontend] = device.key
        self._advance(State.OPEN)

    def refuse_new_work(self) -> None:
        self._advance(State.CLOSING)

    def stop(self, open_error: BaseException | None = None) -> None:
        """Fail whatever is left, and tell every thread to end. Never waits for the device."""
        frontend, self.open_error = self.frontend, open_error
        running = self._reports.count_states()[1]
        frontend.stop()
        with contextlib.suppress(RuntimeError):  # waking a waiter fails if its loop is closed
            self._advance(State.STOPPED)
        while not self.is_idle:
            self.collect()
        if running:
            _log.warning(
                "Closed with %d operations still on %s. Their memory is leaked, not freed.",
                *(running, self.device.key),
            )
        pausing.open_frontends.pop(frontend, None)
        self.loop.unwatch(frontend.collector.descriptor)
        frontend.detach()
        for workers in self._threads:
            workers.close()

    def join(self, timeout: float) -> bool:
        """Whether every thread has ended. It is also what ends the CPU device's streams."""
        pools = self._threads
        return self.frontend.join(int(timeout * 1e9)) and all(each.ended for each in pools)

    def stop_threads(self, pump_deadline: float, loader_deadline: float) -> None:
        """For the interpreter's exit. Nothing is collected, so unfinished work keeps its memory."""
        self.frontend.stop()
        self.loaders.abandon()
        self.frontend.join(int(max(pump_deadline - time.monotonic(), 0) * 1e9))
        self.loaders.join(loader_deadline)

    @property
    def _threads(self) -> tuple[Workers | CallQueue, ...]:
        return self.loaders, self.allocators, *self._call_queues.values()

    def _advance(self, state: State) -> None:
        self.state = max(self.state, state)
        self.frontend.fast_path = self.state is State.OPEN and not self._observers
        if self.state > State.OPEN:
            self.waiters.end()

    @property
    def inherited(self) -> bool:
        """Whether this process is a fork of the one that opened the engine."""
        return self.frontend.inherited

    @property
    def is_healthy(self) -> bool:
        """It asks the device, since another library may have broken it."""
        return self.state <= State.OPEN and not self.inherited and self.frontend.check_health()

    @property
    def is_idle(self) -> bool:
        return not (self._pending.newest_id or self._pending.count)

    # Admission and submission

    def check_thread(self, operation: str) -> None:
        self._check_process(operation)
        if self.loop.running() is not self.loop.identity and self.state is not State.STOPPED:
            raise wrong_loop(operation)

    def _check_process(self, operation: str) -> None:
        if self.frontend.inherited:
            raise RuntimeClosed(
                f"{operation}: this runtime was opened before a fork, and belongs to the parent. "
                "Open runtimes after forking; modules may be declared before."
            )

    def check_usable(self, operation: str) -> None:
        self.check_thread(operation)
        if self.state is State.FAULTED:
            raise DeviceFault(f"{operation}: {self.fault}")
        if self.state > State.FAULTED:
            raise RuntimeClosed(f"{operation}: the runtime is closed. Open a new one.")

    def admit(self, operation: str, priority: object, after: Any, lease: Lease | None) -> Admission:
        """Admit one operation, or raise."""
        self.check_usable(operation)
        if self._pending.count >= self.options.max_pending:
            raise Overloaded(
                f"{operation}: {self.options.max_pending} operations are pending, which is "
                "max_pending. Shed load, or await wait_for_room() before submitting."
            )
        if not isinstance(priority, str) or priority not in _PRIORITIES:
            raise ArgumentError(
                f'{operation}: priority is {priority!r}. Use "high", "normal" or "low".'
            )
        admission = Admission(_PRIORITIES[priority], [], self.device.caller_streams(), lease)
        # Every asyncio future is iterable, but iterating over one is how it is awaited.
        if hasattr(after, "__await__") or not hasattr(after, "__iter__"):
            after = () if after is None else (after,)
        for each in after:
            self._add_need(f"{operation}: after=", admission, each)
        return admission

    def _add_need(self, where: str, admission: Admission, need: object) -> None:
        if not isinstance(need, WorkView):
            admission.external += self.external(where, need, "a LaunchFuture or, on a GPU, ")
        elif need._ticket.reaped or need._ticket in self._pending:
            admission.needs.append(need._ticket)
        else:
            raise ArgumentError(f"{where} has a future of another runtime. Await it first.")

    def external(self, where: str, value: object, alternative: str = "") -> External:
        """Another library's stream or event."""
        try:
            if isinstance(value, WorkView):
                raise Mismatch("is a LaunchFuture, not a CuPy or PyTorch stream or event.")
            if isinstance(value, OwnStream):
                raise Mismatch("is an aiogpu stream. Use one of its futures instead.")
            if (found := self.device.external(value)) is None:
                raise Mismatch(
                    f"has type {type(value).__name__}. Pass {alternative}a CuPy or PyTorch "
                    "stream or event."
                )
        except Mismatch as mismatch:
            raise ArgumentError(f"{where} {mismatch}") from None
        return found

    def submit(
        self,
        admission: Admission,
        work: Work,
        keep: object,
        external: External = (),
        *,
        result: object = None,
        internal: bool = False,
        held: bool = False,
    ) -> LaunchFuture[Any]:
        """Queue `work`, keeping `keep` alive until the device is done with it.

        `drain` does not wait for an `internal` operation, and its failure is not logged.
        """
        lease = admission.lease
        if lease is not None:
            admission.mark(work)
        future: LaunchFuture[Any] = self.frontend.submit(
            work,
            keep,
            admission.priority,
            admission.needs,
            admission.external + external,
            held,
            None if lease is None else lease.ticket,
        )
        ticket = future._ticket
        ticket.result, ticket.internal = result, internal
        if lease is not None:
            lease.track(ticket)
        for observer in self._observers:
            observer(future)
        return future

    def held(self, future: LaunchFuture[Any]) -> Held:
        """Control of an operation that was submitted as held, or that will be granted a stream."""
        return Held(self.frontend, future._ticket)

    def call_queue(self, owner: str | int) -> CallQueue:
        """For "run", for "capture", or for the handle of a leased stream."""
        if owner not in self._call_queues:
            name = owner if isinstance(owner, str) else "lease"
            queue = CallQueue(name, self.device, self.gil_yield, overlaps=owner == "run")
            self._call_queues[owner] = queue
        return self._call_queues[owner]

    def observe(self, observer: Callable[[LaunchFuture[Any]], None]) -> None:
        """Call `observer` with each new future, as it is submitted. This slows launches down."""
        self._observers.append(observer)
        self._advance(self.state)

    def _mark_range(self, future: LaunchFuture[Any]) -> None:
        end_range = self.device.start_range(future._ticket.label)
        listen(future._ticket, lambda _: end_range())

    # Outcomes

    def _on_collected(
        self, messages: list[tuple[str, Ticket, Any]], last_references: list[object], halted: bool
    ) -> None:
        faulted = halted and self.fault is None and self._notice_fault()
        if messages:
            self._delivery.deliver(messages, last_references)
        if last_references:
            self.discard(last_references)
        if faulted:
            self._call_on_fault()
        self.waiters.review()

    def discard(self, objects: list[object]) -> None:
        """Empty the list, on a worker thread if dropping anything in it could block."""
        objects[:] = [each for each in objects if not self.device.drops_freely(each)]
        if objects:
            self.allocators.submit(objects.clear, lambda *_: None)

    def _error_for(self, ticket: Ticket) -> BaseException:
        if self.open_error is not None:
            return outcomes.duplicate(self.open_error)
        return outcomes.error_for(ticket, self.device, self.fault or "")

    def _warn_overdue(self, ticket: Ticket) -> None:
        label, limit = ticket.label, self.options.watchdog
        _log.warning("%s has been on %s for more than %g s", label, self.device.key, limit)

    def _notice_fault(self) -> bool:
        if (fault := self._reports.fault()) is None:
            return False
        self.fault = outcomes.fault_message(self.device, *fault)
        if self._origins is not None:
            self.fault += self._origins.explain_fault()
        self._advance(State.FAULTED)
        _log.error("%s", self.fault)
        return True

    def _call_on_fault(self) -> None:
        # Not scheduled, so that it has run before any task hears of the fault.
        if self.options.on_fault is not None and not self.loop.is_closed():
            try:
                contextvars.Context().run(self.options.on_fault, DeviceFault(self.fault))
            except (KeyboardInterrupt, SystemExit) as interrupt:
                self._delivery.raise_on_loop(interrupt)
            except Exception:
                _log.exception("on_fault raised an exception")

    # Snapshots, for any thread

    def stats(self, reset: bool) -> _stats.Stats:
        self._check_process("stats")
        memory = self.device.memory.stats(reset)
        memory = dataclasses.replace(
            memory,
            pinned=memory.pinned + self.device.native.pinned_bytes,
            captured=sum(each._held_bytes() for each in self.captures),
        )
        return _stats.read_stats(self._reports, self.options.max_streams, memory, reset)

    def pending(self) -> tuple[_stats.PendingOperation, ...]:
        self._check_process("pending")
        return _stats.read_pending(self._pending)

    def trace(self) -> dict[str, Any]:
        self._check_process("trace")
        return _stats.read_trace(self._reports, self.device.key)


def _spans(provider: object, device: str) -> Callable[[LaunchFuture[Any]], None]:
    from aiogpu._engine.spans import Spans  # which imports OpenTelemetry

    return Spans(provider, device)
