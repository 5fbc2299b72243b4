"""Launches that the native short cut declines, including those whose kernel is not loaded yet.

Such a launch is queued at once as a placeholder that counts every array as written, so it keeps
its turn. When its code arrives it is bound, and the order is worked out again.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from aiogpu._devices.device import Device
from aiogpu._engine.admission import Admission
from aiogpu._engine.allocation import supply_scratch
from aiogpu._engine.engine import Engine, State
from aiogpu._engine.held import Held
from aiogpu._engine.outcomes import duplicate
from aiogpu._errors import ArgumentError
from aiogpu._launch.loading import PlanRequest
from aiogpu._launch.tuning import Tuning
from aiogpu._loops.asyncio_loop import LaunchFuture
from aiogpu._loops.loop import listen
from aiogpu._program.module import BoundKernel, Dimensions, Kernel
from aiogpu._providers.provider import Untuned
from aiogpu._providers.registry import translate
from aiogpu._pump import Mode, Plan, Ticket, Work
from aiogpu._work.binding import Uses, bind_launches, guess_uses, take_snapshots
from aiogpu._work.values import Mismatch

BATCH = "launch_batch"
# Launches bound between two turns of the loop.
_BINDINGS_PER_TURN = 100


@dataclass(slots=True)
class _Request:
    """How to bind some launches. They are kept apart, so that a cancel releases their arrays."""

    label: str
    plans: dict[Kernel, Plan]
    is_batch: bool = False
    ordered: bool = True
    snapshots: dict[int, object] | None = None

    def prefix(self, index: int) -> str:
        return f"{BATCH}: item {index}: " if self.is_batch else ""


@dataclass(slots=True)
class _Cold:
    held: Held
    admission: Admission
    request: _Request
    error: BaseException | None = None


@dataclass(slots=True)
class _Load:
    withdraw: Callable[[], bool]
    waiting: dict[Ticket, _Cold] = field(default_factory=dict)


def normalized(prefix: str, launch: object, device: Device) -> BoundKernel:
    """With a `Kernel`, and with its arguments in a tuple or a dict."""
    if not isinstance(launch, BoundKernel):
        raise ArgumentError(
            f"{prefix}expected kernel.bind(args, size=...), but got a {type(launch).__name__}."
        )
    try:
        launch = translate(launch, device)
    except ArgumentError as error:
        raise ArgumentError(f"{prefix}{error}") from None
    if isinstance(launch, Untuned):
        raise ArgumentError(
            f"{prefix}{launch.name} has not been tuned for these arguments. Await one launch of "
            "it first."
        )
    kernel, args = launch.kernel, launch.args
    if not isinstance(args, tuple | list | Mapping):
        raise ArgumentError(
            f"{prefix}{kernel.name}: args has type {type(args).__name__}. Pass a tuple, as in "
            "(x,), or a dict by parameter name."
        )
    if type(args) is tuple:
        return launch
    return BoundKernel(
        kernel, dict(args) if isinstance(args, Mapping) else tuple(args), *launch[2:]
    )


def detached(launch: BoundKernel) -> BoundKernel:
    """With values that the caller cannot change any more, for a launch that is packed later."""
    kernel, args, size, grid, block, shared_mem = launch
    grid = cast(Dimensions, grid)  # a function is left for the binder to refuse
    return kernel.bind(args, size=size, grid=grid, block=block, shared_mem=shared_mem)


def _are_current(plans: dict[Kernel, Plan], key: str) -> bool:
    return all(kernel._plans.get(key) is plan for kernel, plan in plans.items())


class Launcher:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._loading: dict[tuple[int, ...], _Load] = {}

    def launch(self, admission: Admission, launch: BoundKernel | Untuned) -> LaunchFuture[None]:
        """`launch` has been through `translate`."""
        if isinstance(launch, Untuned):
            return self._submit_untuned(admission, launch)
        launch = normalized("", launch, self._engine.device)
        return self._submit(admission, _Request(launch.kernel.name, {}), [launch])

    def launch_batch(
        self, admission: Admission, launches: Iterable[BoundKernel], ordered: bool
    ) -> LaunchFuture[None]:
        if isinstance(launches, BoundKernel) or not isinstance(launches, Iterable):
            raise ArgumentError(f"{BATCH}: pass a list of kernel.bind(args, size=...).")
        launches = list(launches)
        self._engine.expect_launches(len(launches))
        return self._submit(admission, _Request(BATCH, {}, True, ordered), launches)

    def _submit(
        self, admission: Admission, request: _Request, launches: list[Any]
    ) -> LaunchFuture[None]:
        engine = self._engine
        if (bound := self._bind(request, launches, engine.state is State.OPEN)) is None:
            return self._submit_cold(admission, request, list(map(detached, launches)))
        work, uses = bound
        scratch = work.scratch_to_allocate
        future = engine.submit(admission, work, uses.keep, uses.external)
        if scratch:
            supply_scratch(engine, engine.held(future), scratch)
        return future

    def _bind(
        self, request: _Request, launches: list[Any], is_ready: bool
    ) -> tuple[Work, Uses] | None:
        """Bind natively, or else in Python. None unless the runtime and every kernel are ready.

        Unless they are bound natively, this normalizes `launches` and notes the plans it finds.
        """
        device, plans, work = self._engine.device, request.plans, Work(request.label)
        key = device.key
        # The native binder takes each kernel's current plan, which a reload may have replaced.
        is_current = not plans or _are_current(plans, key)
        if is_ready and is_current and (used := work.bind_all(key, (*launches,))) is not None:
            uses = Uses(device, [launches, used])
        else:
            named = []
            for index, each in enumerate(launches):
                prefix = request.prefix(index)
                launches[index] = each = normalized(prefix, each, device)
                if (plan := plans.get(each.kernel) or each.kernel._plans.get(key)) is not None:
                    named.append((prefix, each, plans.setdefault(each.kernel, plan)))
            if not is_ready or len(named) < len(launches):
                return None
            work, uses = Work(request.label), Uses(device, snapshots=request.snapshots)
            bind_launches(work, uses, device.target, named)
        if not request.ordered:
            work.run_side_by_side()
        return work, uses

    def _guess(self, request: _Request, launches: list[BoundKernel]) -> tuple[Work, Uses]:
        work, uses = Work(request.label), Uses(self._engine.device, on_host=[])
        for launch in launches:
            guess_uses(uses, launch, request.plans.get(launch.kernel))
        uses.flush(work)
        return work, uses

    def _submit_cold(
        self, admission: Admission, request: _Request, launches: list[BoundKernel]
    ) -> LaunchFuture[None]:
        engine, request.snapshots = self._engine, take_snapshots(launches)
        work, uses = self._guess(request, launches)
        future = engine.submit(admission, work, [launches, uses.keep], uses.external, held=True)
        self._load(_Cold(engine.held(future), admission, request), launches)
        return future

    def _submit_untuned(self, admission: Admission, untuned: Untuned) -> LaunchFuture[None]:
        engine, uses = self._engine, Uses(self._engine.device, on_host=[])
        for value in untuned.arguments:
            with contextlib.suppress(Mismatch):  # binding reports it, with the parameter's name
                uses.add_any(value, Mode.UPDATE)
        tuning = Tuning(engine, admission, untuned, uses)
        work, launches = Work(untuned.name), list[BoundKernel]()
        uses.flush(work)
        future = engine.submit(admission, work, [launches, uses.keep], uses.external, held=True)
        cold = _Cold(engine.held(future), admission, _Request(untuned.name, {}))

        def load(launch: BoundKernel) -> None:
            launches.append(launch)
            self._load(cold, launches)

        tuning.deliver_to(cold.held, load)
        return future

    def _load(self, cold: _Cold, launches: Iterable[BoundKernel]) -> None:
        known = cold.request.plans
        request = PlanRequest(each.kernel for each in launches if each.kernel not in known)
        if (key := request.key) not in self._loading:
            done = functools.partial(self._loaded, key)
            self._loading[key] = _Load(request.submit(self._engine, done))
        self._loading[key].waiting[cold.held.ticket] = cold
        listen(cold.held.ticket, functools.partial(self._forget, key))

    def _forget(self, key: tuple[int, ...], ticket: Ticket) -> None:
        """A cancelled launch is not pending, so `max_pending` would not bound those kept here."""
        if load := self._loading.get(key):
            load.waiting.pop(ticket, None)
            if not load.waiting and load.withdraw():
                del self._loading[key]

    def _loaded(
        self, key: tuple[int, ...], plans: dict[Kernel, Plan] | None, error: BaseException | None
    ) -> None:
        waiting = list(self._loading.pop(key).waiting.values())
        for cold in waiting:
            cold.request.plans.update(plans or {})
            cold.error = error
        self._take_turns(self._release(waiting))

    def _take_turns(self, steps: Iterator[bool]) -> None:
        """Let the loop turn wherever `steps` yields true."""
        if any(steps):
            self._engine.loop.call_soon(functools.partial(self._take_turns, steps))

    def _release(self, waiting: list[_Cold]) -> Iterator[bool]:
        for count, cold in enumerate(waiting, start=1):
            if cold.error is None and not cold.held.unwanted:
                cold.held.run(self._amend, cold)
            yield count % _BINDINGS_PER_TURN == 0
        self._engine.reorder()
        # Newest first, so that each launch gets its own error and not one that is passed on.
        for count, cold in enumerate(reversed(waiting), start=1):
            if cold.error is not None:
                cold.held.fail(duplicate(cold.error))
            yield count % (5 * _BINDINGS_PER_TURN) == 0
        for count, cold in enumerate(waiting, start=1):
            cold.held.proceed()
            yield count % (10 * _BINDINGS_PER_TURN) == 0

    def _amend(self, cold: _Cold) -> None:
        held = cold.held
        launches = held.ticket.keep[0]
        try:
            work, uses = cast(tuple[Work, Uses], self._bind(cold.request, launches, is_ready=True))
        except Exception as error:
            # It will fail, but only those who read what it would have written should fail too.
            cold.error = error.with_traceback(None)
            work, uses = self._guess(cold.request, launches)
        if work.scratch_to_allocate:
            supply_scratch(self._engine, held, work.scratch_to_allocate)
        held.keep(uses.keep)
        cold.admission.mark(work)
        held.amend(work)
