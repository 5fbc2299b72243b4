"""Joins the pump to one event loop: takes work in, and hands outcomes back."""

import contextvars
import logging
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from aiogpu._devices.device import Device
from aiogpu._errors import ArgumentError, DeviceFault, Overloaded, RuntimeClosed
from aiogpu._loops.asyncio_loop import LaunchFuture
from aiogpu._loops.loop import Loop, Waiter, WorkView, listen, wrong_loop
from aiogpu._pump import Cause, Frontend, Mode, Streams, Ticket, Verdict, Work
from aiogpu._runtime import outcomes
from aiogpu._runtime.options import Options, usable_cores
from aiogpu._runtime.spinning import allow_spinning
from aiogpu._runtime.waiters import Waiters
from aiogpu._runtime.workers import GilYield, Workers
from aiogpu._work.arrays import External
from aiogpu._work.values import Mismatch

Priority = Literal["high", "normal", "low"]

_PRIORITIES = {"high": 0, "normal": 1, "low": 2}
_log = logging.getLogger("aiogpu")


class Lease(Protocol):
    """A leased stream, whose operations run on it in order."""

    ticket: Ticket

    def track(self, ticket: Ticket) -> None: ...


@dataclass(slots=True)
class Admission:
    """Where an operation goes and what it waits for."""

    priority: int
    needs: list[Ticket]
    external: External
    lease: Lease | None

    def mark(self, work: Work) -> None:
        if self.lease is not None:
            # Writing one byte that stands for the stream puts its operations in order.
            work.access(id(self.lease), 1, Mode.OVERWRITE)


class Engine:
    def __init__(self, loop: Loop, device: Device, options: Options) -> None:
        self.loop, self.device, self.options = loop, device, options
        self._cores = usable_cores()
        watchdog = options.watchdog
        self.frontend = Frontend(
            max_streams=options.max_streams,
            max_pending=options.max_pending,
            cores=self._cores,
            timed=bool(options.timing),
            watchdog=0 if watchdog is None else max(int(min(watchdog, 1e9) * 1e9), 1),
            trace_capacity=options.trace,
            new_future=loop.new_launch_future,
            running_loop=loop.running,
        )
        # Apart, so that slow compiles or functions hold up no allocation.
        gil_yield = GilYield(loop)
        self.loaders = Workers("load", 4, loop, gil_yield)
        self.allocators = Workers("memory", 2, loop, gil_yield)
        self.callers = Workers("run", options.max_streams + 4, loop, gil_yield)
        self.started = self.closing = self.stopped = False
        self.fault: str | None = None
        self.open_error: BaseException | None = None
        self.waiters = Waiters(self.frontend, loop, options.max_pending)
        loop.watch(self.frontend.descriptor, self._on_wake)

    def start(self, streams: Streams) -> None:
        """Let work run. The device must be open."""
        device = self.device
        self.frontend.start(streams, device.key, device.caller_streams)
        # Spinning pays only if the pump, and a CPU device's streams, have cores of their own.
        if self._cores >= (3 if device.key == "cpu" else 2):
            allow_spinning(self.frontend, self.loop, self.collect)
        self.frontend.fast_path = not (self.options.nvtx or self.closing)
        self.started = True

    def refuse_new_work(self) -> None:
        self.closing = True
        self.frontend.fast_path = False
        self.waiters.end()

    def check_thread(self, operation: str) -> None:
        if self.frontend.inherited:
            raise RuntimeClosed(
                f"{operation}: this runtime was opened before a fork, and belongs to the parent. "
                "Open runtimes after forking; modules may be declared before."
            )
        if self.loop.running() is not self.loop.identity and not self.stopped:
            raise wrong_loop(operation)

    def check_usable(self, operation: str) -> None:
        self.check_thread(operation)
        if self.closing:
            raise RuntimeClosed(f"{operation}: the runtime is closed. Open a new one.")
        if self.fault is not None:
            raise DeviceFault(f"{operation}: {self.fault}")

    def admit(self, operation: str, priority: object, after: Any, lease: Lease | None) -> Admission:
        """Admit one operation, or raise."""
        self.check_usable(operation)
        if self.frontend.pending >= self.options.max_pending:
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
        elif need._ticket.reaped or self.frontend.owns(need._ticket):
            admission.needs.append(need._ticket)
        else:
            raise ArgumentError(f"{where} has a future of another runtime. Await it first.")

    def external(self, where: str, value: object, alternative: str = "") -> External:
        try:
            if isinstance(value, WorkView):
                raise Mismatch("is a LaunchFuture, not a CuPy or PyTorch stream or event.")
            if hasattr(value, "_lease"):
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
        held: bool = False,
    ) -> LaunchFuture[Any]:
        """Queue `work`, keeping `keep` alive until the device is done with it."""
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
        if lease is not None:
            lease.track(future._ticket)
        if self.options.nvtx:
            end_range = self.device.start_range(future._ticket.label)
            listen(future._ticket, lambda _: end_range())
        return future

    def fail(self, ticket: Ticket, error: BaseException) -> None:
        """End held work with an error of our own."""
        if not ticket.reaped:
            ticket.result = error
            self.frontend.resume(ticket, Verdict.FAIL, 0, ())

    def _on_wake(self) -> None:
        self.frontend.clear_descriptor()
        self.collect()

    def collect(self) -> None:
        if (messages := self.frontend.collect()) is not None:
            events, last_references, halted = messages
            faulted = halted and self.fault is None and self._notice_fault()
            for kind, ticket, detail in events:
                if kind == "settled":
                    self._settle(ticket, detail, last_references)
                elif kind == "granted":
                    self._grant(ticket, detail)
                elif kind == "interrupted":
                    self._raise_on_loop(detail)
                elif not ticket.reaped:
                    _log.warning(
                        "%s has been on %s for more than %g s",
                        *(ticket.label, self.device.key, self.options.watchdog),
                    )
            if last_references:
                self.discard(last_references)
            if faulted:
                self._call_on_fault()
                self.waiters.end()
        self.waiters.review()

    def discard(self, objects: list[object]) -> None:
        """Empty the list, on a worker thread if dropping anything in it could block."""
        objects[:] = [each for each in objects if not self.device.drops_freely(each)]
        if objects:
            self.allocators.submit(objects.clear, lambda *_: None)

    def _grant(self, ticket: Ticket, stream: int) -> None:
        if ticket.cancel_requested or ticket.on_grant is None:
            self.frontend.resume(ticket, Verdict.DROP, 0, ())
        else:
            ticket.on_grant(ticket, stream)

    def _settle(self, ticket: Ticket, future: Waiter, last_references: list[object]) -> None:
        listeners, ticket.listeners = ticket.listeners or (), None
        if not self.loop.is_closed():
            if not future.done():
                self._resolve(ticket, future)
            for listener in listeners:
                listener(ticket)
        if ticket.result is not None:
            last_references.append(ticket.result)
            ticket.result = None

    def _resolve(self, ticket: Ticket, future: Waiter) -> None:
        if ticket.state == "finished" and not ticket.incomplete:
            future.set_result(ticket.result)
        else:
            if self.open_error is not None:
                error = outcomes.duplicate(self.open_error)
            else:
                error = outcomes.error_for(ticket, self._describe, self.fault or "")
            future.set_exception(error)
            if ticket.internal or (ticket.cancel_requested and ticket.cause is not Cause.FAULT):
                future.exception()  # we dropped it ourselves, so it is no messages to log
        ticket.result = None

    def _describe(self, status: int) -> str:
        return self.device.native.describe(status)

    def _notice_fault(self) -> bool:
        if (fault := self.frontend.fault()) is None:
            return False
        status, running = fault
        self.fault = outcomes.fault_message(self.device.key, self._describe(status), running)
        self.frontend.fast_path = False
        _log.error("%s", self.fault)
        return True

    def _call_on_fault(self) -> None:
        # Not scheduled, so that it has run before any task hears of the fault.
        if self.options.on_fault is not None and not self.loop.is_closed():
            try:
                contextvars.Context().run(self.options.on_fault, DeviceFault(self.fault))
            except (KeyboardInterrupt, SystemExit) as interrupt:
                self._raise_on_loop(interrupt)
            except Exception:
                _log.exception("on_fault raised an exception")

    def _raise_on_loop(self, interrupt: BaseException) -> None:
        """`collect` may be inside some request's `await`, where a server would catch an exit."""

        def throw() -> None:
            raise interrupt

        if self.loop.is_closed():
            throw()
        self.loop.call_soon(throw)
