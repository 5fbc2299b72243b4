"""Launches that the native short cut declines, including those whose kernel is not loaded yet.

Such a launch is queued at once as a placeholder that counts every array as written, so it keeps
its turn. When its code arrives it is bound, and the order is worked out again.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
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
from aiogpu._work.binding import Uses, bind_launches, guess_uses
from aiogpu._work.values import Mismatch

BATCH = "launch_batch"
# Launches bound between two turns of the loop.
_BINDINGS_PER_TURN = 100


@dataclass(slots=True)
class _Cold:
    held: Held
    admission: Admission
    is_batch: bool
    ordered: bool
    plans: dict[Kernel, Plan]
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


class Launcher:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._loading: dict[tuple[int, ...], _Load] = {}

    def launch(self, admission: Admission, launch: BoundKernel | Untuned) -> LaunchFuture[None]:
        """`launch` has been through `translate`."""
        if isinstance(launch, Untuned):
            return self._submit_untuned(admission, launch)
        launch = normalized("", launch, self._engine.device)
        return self._submit(admission, launch.kernel.name, (launch,), is_batch=False, ordered=True)

    def launch_batch(
        self, admission: Admission, launches: Iterable[BoundKernel], ordered: bool
    ) -> LaunchFuture[None]:
        if isinstance(launches, BoundKernel) or not isinstance(launches, Iterable):
            raise ArgumentError(f"{BATCH}: pass a list of kernel.bind(args, size=...).")
        launches = tuple(launches)
        self._engine.expect_launches(len(launches))
        return self._submit(admission, BATCH, launches, is_batch=True, ordered=ordered)

    def _submit(
        self,
        admission: Admission,
        label: str,
        launches: tuple[Any, ...],
        *,
        is_batch: bool,
        ordered: bool,
    ) -> LaunchFuture[None]:
        engine, key = self._engine, self._engine.device.key
        work, is_open = Work(label), engine.state is State.OPEN
        if is_open and (used := work.bind_all(key, launches)) is not None:
            uses = Uses(engine.device, [launches, used])
        else:
            launches = tuple(
                normalized(_prefix(is_batch, index), each, engine.device)
                for index, each in enumerate(launches)
            )
            kernels = dict.fromkeys(each.kernel for each in launches)
            plans = {each: each._plans[key] for each in kernels if key in each._plans}
            if len(plans) < len(kernels) or not is_open:
                return self._submit_cold(admission, label, launches, plans, is_batch, ordered)
            work, uses = self._bind(label, launches, plans, is_batch)
        if not ordered:
            work.run_side_by_side()
        scratch = work.scratch_to_allocate
        future = engine.submit(admission, work, uses.keep, uses.external)
        if scratch:
            supply_scratch(engine, engine.held(future), scratch)
        return future

    def _bind(
        self, label: str, launches: tuple[Any, ...], plans: dict[Kernel, Plan], is_batch: bool
    ) -> tuple[Work, Uses]:
        work, uses = Work(label), Uses(self._engine.device)
        named = (
            (_prefix(is_batch, i), each, plans[each.kernel]) for i, each in enumerate(launches)
        )
        bind_launches(work, uses, self._engine.device.target, named)
        return work, uses

    def _bind_natively(
        self, label: str, launches: tuple[Any, ...], plans: dict[Kernel, Plan]
    ) -> tuple[Work, Uses] | None:
        """The native binder takes each kernel's current plan, which a reload may have replaced."""
        device, work = self._engine.device, Work(label)
        if any(kernel._plans.get(device.key) is not plan for kernel, plan in plans.items()):
            return None
        used = work.bind_all(device.key, tuple(launches))
        return None if used is None else (work, Uses(device, [used]))

    def _guess(
        self, label: str, launches: tuple[BoundKernel, ...], plans: dict[Kernel, Plan]
    ) -> tuple[Work, Uses]:
        work, uses = Work(label), Uses(self._engine.device)
        for launch in launches:
            guess_uses(uses, launch, plans.get(launch.kernel))
        uses.flush(work)
        return work, uses

    def _submit_cold(
        self,
        admission: Admission,
        label: str,
        launches: tuple[BoundKernel, ...],
        plans: dict[Kernel, Plan],
        is_batch: bool,
        ordered: bool,
    ) -> LaunchFuture[None]:
        engine, launches = self._engine, tuple(map(detached, launches))
        work, uses = self._guess(label, launches, plans)
        future = engine.submit(admission, work, [launches, uses.keep], uses.external, held=True)
        self._load(_Cold(engine.held(future), admission, is_batch, ordered, plans), launches)
        return future

    def _submit_untuned(self, admission: Admission, untuned: Untuned) -> LaunchFuture[None]:
        engine, uses = self._engine, Uses(self._engine.device)
        for value in untuned.arguments:
            with contextlib.suppress(Mismatch):  # binding reports it, with the parameter's name
                uses.add_any(value, Mode.UPDATE)
        tuning = Tuning(engine, admission, untuned, uses)
        work, launches = Work(untuned.name), list[BoundKernel]()
        uses.flush(work)
        future = engine.submit(admission, work, [launches, uses.keep], uses.external, held=True)
        cold = _Cold(engine.held(future), admission, is_batch=False, ordered=True, plans={})

        def load(launch: BoundKernel) -> None:
            launches.append(launch)
            self._load(cold, launches)

        tuning.deliver_to(cold.held, load)
        return future

    def _load(self, cold: _Cold, launches: Iterable[BoundKernel]) -> None:
        request = PlanRequest(each.kernel for each in launches if each.kernel not in cold.plans)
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
            cold.plans.update(plans or {})
            cold.error = error
        self._amend_from(waiting, 0)

    def _amend_from(self, waiting: list[_Cold], start: int) -> None:
        engine, end = self._engine, start + _BINDINGS_PER_TURN
        for cold in waiting[start:end]:
            if cold.error is None and not cold.held.unwanted:
                cold.held.run(self._amend, cold)
        if end < len(waiting):
            return engine.loop.call_soon(functools.partial(self._amend_from, waiting, end))
        engine.reorder()
        self._fail_before(waiting, len(waiting))

    def _fail_before(self, waiting: list[_Cold], end: int) -> None:
        """Newest first, so that each launch gets its own error and not one that is passed on."""
        start = max(end - 5 * _BINDINGS_PER_TURN, 0)
        for cold in reversed(waiting[start:end]):
            if cold.error is not None:
                cold.held.fail(duplicate(cold.error))
        if start:
            return self._engine.loop.call_soon(functools.partial(self._fail_before, waiting, start))
        self._resume_from(waiting, 0)

    def _resume_from(self, waiting: list[_Cold], start: int) -> None:
        engine, end = self._engine, start + 10 * _BINDINGS_PER_TURN
        for cold in waiting[start:end]:
            cold.held.proceed()
        if end < len(waiting):
            engine.loop.call_soon(functools.partial(self._resume_from, waiting, end))

    def _amend(self, cold: _Cold) -> None:
        held, label = cold.held, cold.held.ticket.label
        launches = held.ticket.keep[0]  # only the ticket has them, so that a cancel releases them
        try:
            work, uses = self._bind_natively(label, launches, cold.plans) or self._bind(
                label, launches, cold.plans, cold.is_batch
            )
        except Exception as error:
            # It will fail, but only those who read what it would have written should fail too.
            cold.error = error.with_traceback(None)
            work, uses = self._guess(label, launches, cold.plans)
        else:
            if not cold.ordered:
                work.run_side_by_side()
            if work.scratch_to_allocate:
                supply_scratch(self._engine, held, work.scratch_to_allocate)
        held.keep(uses.keep)
        cold.admission.mark(work)
        held.amend(work)


def _prefix(is_batch: bool, index: int) -> str:
    return f"{BATCH}: item {index}: " if is_batch else ""
