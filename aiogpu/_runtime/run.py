"""Runs users' CuPy and PyTorch functions, on the one stream that all calls share."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from aiogpu._devices.device import CAPTURE_POLL
from aiogpu._errors import ArgumentError
from aiogpu._loops.asyncio_loop import LaunchFuture
from aiogpu._program.arguments import Pointer
from aiogpu._pump import Mode, Work, WorkKind
from aiogpu._runtime.admission import Admission
from aiogpu._runtime.blocking import call_users_function
from aiogpu._runtime.engine import Engine
from aiogpu._runtime.held import Held, interrupted
from aiogpu._work.arrays import BUFFERS, HostMismatch
from aiogpu._work.binding import Uses
from aiogpu._work.containers import map_leaves
from aiogpu._work.values import Mismatch

Thread = Literal["run", "capture", "loop"]
"""Which thread makes a call. On a leased stream, "run" stands for that stream's own."""

# The body of such a function would run later, with no stream and in no order.
_DEFERS_ITS_BODY = (
    inspect.iscoroutinefunction,
    inspect.isgeneratorfunction,
    inspect.isasyncgenfunction,
)


def run(
    engine: Engine,
    admission: Admission,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    thread: Thread,
) -> LaunchFuture[Any]:
    label, uses = f"run({check_function('run', function)})", Uses(engine.device)
    given: set[int] = set()
    try:
        args, kwargs = map_leaves((args, kwargs), functools.partial(_record, uses, given))
    except Mismatch as mismatch:
        raise ArgumentError(f"{label}: an argument {mismatch}") from None
    context, hand_over = contextvars.copy_context(), engine.device.hand_over

    def call() -> Any:
        result = context.run(call_users_function, functools.partial(function, *args, **kwargs))
        if inspect.iscoroutine(result):
            result.close()
            raise ArgumentError(
                f"{label}: it returned a coroutine, which has not run. Pass a plain function, "
                "and await async ones yourself."
            )
        return map_leaves(result, lambda each: each if id(each) in given else hand_over(each))

    return submit_call(engine, admission, Work(label), uses, call, thread)


def submit_call(
    engine: Engine,
    admission: Admission,
    work: Work,
    uses: Uses,
    call: Callable[[], Any],
    thread: Thread,
) -> LaunchFuture[Any]:
    """Queue `call`, and resolve to its result once the work that it gave the device is done."""
    uses.flush(work)
    work.kind = WorkKind.CALL
    device, lease = engine.device, admission.lease
    # Only the ticket holds the call, so that its arguments are released with the operation.
    future = engine.submit(admission, work, [call, uses.keep], uses.external)
    held = engine.held(future)

    def on_grant(_stream: int) -> None:
        stream = device.call_stream if lease is None else lease.handle
        execute = functools.partial(_execute, engine, held, stream, thread == "loop")
        if thread == "loop":
            # From a callback of its own, so that a Ctrl-C in it loses nobody else's outcome.
            engine.loop.call_soon(execute)
        else:
            engine.call_queue(thread if lease is None else lease.handle).put(execute)

    held.on_grant(on_grant)
    return future


def _execute(engine: Engine, held: Held, stream: int, on_loop: bool) -> None:
    try:
        if on_loop and engine.device.is_capturing(stream):
            again = functools.partial(_execute, engine, held, stream, on_loop)
            return engine.loop.call_later(CAPTURE_POLL, again)
        with engine.device.using_stream(stream, may_block=not on_loop):
            if held.begin_call():
                held.end_call(held.ticket.keep[0]())
    except BaseException as error:
        if on_loop and not isinstance(error, Exception):
            held.fail_call(interrupted(held.ticket, error))
            raise
        held.fail_call(error)


def check_function(operation: str, function: Any) -> str:
    """Returns its name."""
    if not callable(function) or any(test(function) for test in _DEFERS_ITS_BODY):
        raise ArgumentError(f"{operation}: {function!r} is not a plain function. Pass one.")
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", None)
    return (
        name.encode(errors="replace").decode() if isinstance(name, str) else type(function).__name__
    )


def _record(uses: Uses, given: set[int], argument: Any, mode: Mode | None = Mode.UPDATE) -> Any:
    value, mode = uses.unwrap(argument, mode)
    if value is not argument:
        return map_leaves(value, functools.partial(_record, uses, given, mode=mode))
    if _is_shared_memory(value):
        with contextlib.suppress(HostMismatch):  # no other operation would take it
            uses.add_any(value, mode)
    given.add(id(value))
    return value


def _is_shared_memory(value: object) -> bool:
    # Only looks: a property may compute, as a picture's `__array_interface__` decodes it.
    if isinstance(value, (np.ndarray, Pointer, *BUFFERS)) or hasattr(type(value), "__dlpack__"):
        return True
    return inspect.getattr_static(value, "__cuda_array_interface__", None) is not None
