"""Runs users' CuPy and PyTorch functions on pooled streams."""

import contextlib
import contextvars
import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from aiogpu._errors import ArgumentError
from aiogpu._loops.asyncio_loop import LaunchFuture
from aiogpu._loops.loop import listen
from aiogpu._program.arguments import Pointer
from aiogpu._pump import Mode, Ticket, Work, WorkKind
from aiogpu._runtime.admission import Admission
from aiogpu._runtime.engine import Engine, State
from aiogpu._work.arrays import BUFFERS, External, HostMismatch
from aiogpu._work.binding import Uses
from aiogpu._work.values import Mismatch

_SCALARS = frozenset({bool, complex, float, int, str, type(None)})
# The body of such a function would run later, with no stream and in no order.
_DEFERS_ITS_BODY = (
    inspect.iscoroutinefunction,
    inspect.isgeneratorfunction,
    inspect.isasyncgenfunction,
)


class Calls:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._unsettled = 0

    def submit(
        self,
        admission: Admission,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        inline: bool,
    ) -> LaunchFuture[Any]:
        engine = self._engine
        if not callable(function) or any(test(function) for test in _DEFERS_ITS_BODY):
            raise ArgumentError(f"run: {function!r} is not a plain function. Pass one.")
        label = f"run({_name_of(function)})"
        work, uses = Work(label), Uses(engine.device)
        given: set[int] = set()
        enclosing: set[int] = set()

        def record(argument: Any, mode: Mode | None = Mode.UPDATE) -> Any:
            value, mode = uses.unwrap(argument, mode)
            if value is not argument:
                return _map_leaves(value, functools.partial(record, mode=mode), enclosing)
            if _is_shared_memory(value):
                with contextlib.suppress(HostMismatch):  # no other operation would take it
                    uses.add_any(value, mode)
            given.add(id(value))
            return value

        def adopt(value: Any) -> Any:
            return (
                value if id(value) in given else engine.device.adopt(value, callers, self._on_drop)
            )

        try:
            args, kwargs = _map_leaves((args, kwargs), record, enclosing)
        except Mismatch as mismatch:
            raise ArgumentError(f"{label}: an argument {mismatch}") from None
        uses.flush(work)
        work.kind = WorkKind.BORROW
        call = functools.partial(contextvars.copy_context().run, function, *args, **kwargs)
        future = engine.submit(admission, work, [call, uses.keep], uses.external)
        callers = engine.device.caller_streams()

        held = engine.held(future)

        def execute(stream: int) -> Any:
            with engine.device.using_stream(stream):
                result = held.ticket.keep[0]()
            if inspect.iscoroutine(result):
                result.close()
                raise ArgumentError(
                    f"{label}: it returned a coroutine, which has not run. Pass a plain function, "
                    "and await async ones yourself."
                )
            return _map_leaves(result, adopt, set())

        def on_grant(stream: int) -> None:
            if not inline:
                return held.in_worker(engine.callers, lambda: execute(stream), held.proceed)
            # From a callback of its own, so that a Ctrl-C in it loses nobody else's outcome.
            engine.loop.call_soon(lambda: held.run(lambda: held.proceed(execute(stream))))

        held.on_grant(on_grant)
        self._unsettled += 1
        listen(future._ticket, self._settled)
        return future

    def _settled(self, _: Ticket) -> None:
        self._unsettled -= 1

    def _on_drop(self, memory: object) -> None:
        # A call submitted from now on waits for the caller's stream anyway. One that is already
        # pending does not, so it must not be given this memory before that stream has caught up.
        if self._unsettled and not self._engine.inherited:
            streams = self._engine.device.caller_streams()
            release = functools.partial(self._release_later, memory, streams)
            self._engine.loop.call_from_thread(release)

    def _release_later(self, memory: object, streams: External) -> None:
        engine = self._engine
        if engine.state is not State.STOPPED and engine.fault is None:
            admission = Admission(0, [], streams + engine.device.caller_streams(), None)
            engine.submit(admission, Work("release"), [memory], internal=True)


def _is_shared_memory(value: object) -> bool:
    # Only looks: a property may compute, as a picture's `__array_interface__` decodes it.
    if isinstance(value, (np.ndarray, Pointer, *BUFFERS)) or hasattr(type(value), "__dlpack__"):
        return True
    return inspect.getattr_static(value, "__cuda_array_interface__", None) is not None


def _name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", None)
    return (
        name.encode(errors="replace").decode() if isinstance(name, str) else type(function).__name__
    )


def _map_leaves(value: Any, convert: Callable[[Any], Any], enclosing: set[int]) -> Any:
    """Convert what is inside tuples, lists and dicts. One that does not change is not copied."""
    if type(value) in _SCALARS or id(value) in enclosing:
        return value
    if not isinstance(value, tuple | list | dict):
        return convert(value)
    before = list(value.values() if isinstance(value, dict) else value)
    if _SCALARS.issuperset(map(type, before)):
        return value
    enclosing.add(id(value))
    after = [_map_leaves(each, convert, enclosing) for each in before]
    enclosing.remove(id(value))
    if all(new is old for new, old in zip(after, before, strict=True)):
        return value
    return _refilled(value, after)


def _refilled(container: Any, items: list[Any]) -> Any:
    """A copy with other items. A subclass is kept, whatever its constructor takes."""
    if not isinstance(container, dict):
        with contextlib.suppress(TypeError, ValueError):
            changed: Any = type(container)(items)
            if list(map(id, changed)) == list(map(id, items)):
                return changed
    if isinstance(container, tuple):
        changed = tuple.__new__(type(container), items)
        getattr(changed, "__dict__", {}).update(getattr(container, "__dict__", {}))
        return changed
    changed = copy.copy(container)
    keys = container if isinstance(container, dict) else range(len(items))
    for key, item in zip(keys, items, strict=True):
        changed[key] = item
    return changed
