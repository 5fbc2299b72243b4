"""Runs users' CuPy and PyTorch functions, on the one stream that all calls share."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Collection
from types import CodeType, CoroutineType
from typing import Any, Literal

from aiogpu._devices.device import CAPTURE_POLL, Device
from aiogpu._engine.admission import Admission
from aiogpu._engine.blocking import call_users_function
from aiogpu._engine.captures import Turn
from aiogpu._engine.engine import Engine
from aiogpu._engine.held import Held, interrupted
from aiogpu._errors import ArgumentError
from aiogpu._libraries import wait_for
from aiogpu._loops.asyncio_loop import LaunchFuture
from aiogpu._program.compiling import toolkit
from aiogpu._pump import Mode, Work, WorkKind
from aiogpu._work.arrays import External, loaded
from aiogpu._work.binding import Uses
from aiogpu._work.call_arguments import CallArguments
from aiogpu._work.containers import SCALARS, map_leaves
from aiogpu._work.named import named_by
from aiogpu._work.values import Mismatch

Thread = Literal["run", "capture", "loop"]
"""Which thread makes a call. On a leased stream, "run" stands for that stream's own."""

_Invoke = Callable[[Any], Any]
"""Makes a call from what its ticket keeps."""

_NO_ORIGINALS: dict[int, Any] = {}
# The body of such a function would run later, with no stream and in no order.
_DEFERS_ITS_BODY = inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


def run(
    engine: Engine,
    admission: Admission,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    thread: Thread,
) -> LaunchFuture[Any]:
    device, label = engine.device, f"run({check_function('run', function)})"
    work = Work(label)
    work.code = id(getattr(function, "__code__", None))
    external: External = ()
    try:
        # The collector sees into this, and needs a thread only for a last reference to memory.
        keep: list[Any] = [function, args, _NO_ORIGINALS]
        if kwargs or not _record_plain(device, work, args):
            given = CallArguments(device, args, kwargs)
            given.add_to(work)
            external = given.uses.external
            call = functools.partial(function, *given.args, **given.kwargs)
            keep = [call, (), given.originals, given.uses.keep]
    except Mismatch as mismatch:
        raise ArgumentError(f"{label}: an argument {mismatch}") from None
    turns = _order_by_names(engine, work, named_by(function), keep[1] or keep[2].values())
    context = contextvars.copy_context()

    def invoke(keep: list[Any]) -> Any:
        if turns:
            with contextlib.ExitStack() as stack:
                for turn in turns:
                    stack.enter_context(turn.during())
                result = context.run(call_users_function, keep[0], keep[1])
        else:
            result = context.run(call_users_function, keep[0], keep[1])
        if type(result) is CoroutineType:
            result.close()
            raise ArgumentError(
                f"{label}: it returned a coroutine, which has not run. Pass a plain function, "
                "and await async ones yourself."
            )
        if type(result) in SCALARS:
            return result
        given = keep[2]
        return map_leaves(
            result, lambda each: given[id(each)] if id(each) in given else wait_for(each)
        )

    return _submit(engine, admission, work, keep, external, invoke, thread)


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
    keep = [call, uses.keep]
    return _submit(engine, admission, work, keep, uses.external, lambda keep: keep[0](), thread)


def _submit(
    engine: Engine,
    admission: Admission,
    work: Work,
    keep: list[Any],
    external: External,
    invoke: _Invoke,
    thread: Thread,
) -> LaunchFuture[Any]:
    """Only the ticket holds `keep`, so that the arguments are released with the operation."""
    work.kind = WorkKind.CALL
    future = engine.submit(admission, work, keep, external)
    held, lease = engine.held(future), admission.lease

    def on_grant(_stream: int) -> None:
        stream = engine.device.call_stream if lease is None else lease.handle
        execute = functools.partial(_execute, engine, held, invoke, stream, thread == "loop")
        if thread == "loop":
            # From a callback of its own, so that a Ctrl-C in it loses nobody else's outcome.
            engine.loop.call_soon(execute)
        else:
            engine.call_queue(thread if lease is None else lease.handle).put(execute)

    held.on_grant(on_grant)
    return future


def _execute(engine: Engine, held: Held, invoke: _Invoke, stream: int, on_loop: bool) -> None:
    try:
        if on_loop and engine.device.is_capturing(stream):
            again = functools.partial(_execute, engine, held, invoke, stream, on_loop)
            return engine.loop.call_later(CAPTURE_POLL, again)
        with engine.device.using_stream(stream, may_block=not on_loop, restore=on_loop):
            if held.begin_call():
                held.end_call(invoke(held.ticket.keep))
    except BaseException as error:
        if on_loop and not isinstance(error, Exception):
            held.fail_call(interrupted(held.ticket, error))
            raise
        if toolkit.lacks_library(error):
            error.add_note(toolkit.libraries_advice())
        held.fail_call(error)


def check_function(operation: str, function: Any) -> str:
    """Returns its name."""
    inner = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    code = getattr(inner, "__code__", None)
    if not callable(inner) or (type(code) is CodeType and code.co_flags & _DEFERS_ITS_BODY):
        raise ArgumentError(f"{operation}: {function!r} is not a plain function. Pass one.")
    name = getattr(inner, "__name__", None)
    return name.encode(errors="replace").decode() if isinstance(name, str) else type(inner).__name__


def _order_by_names(
    engine: Engine, work: Work, named: list[object], given: Collection[object]
) -> list[Turn]:
    """Orders a call by the arrays that its function names, and the captures that it may change."""
    device = engine.device
    kinds = device.target.array_type, loaded("torch", "Tensor")
    for each in named:
        # An argument has an access of its own.
        if issubclass(type(each), kinds) and not any(each is other for other in given):
            with contextlib.suppress(Mismatch):  # it is another device's
                if (array := device.describe(each)) is not None:
                    work.access(*array.extent, Mode.ORDER)
    turns = [turn for each in engine.captures if (turn := each._turn_for([*named, *given]))]
    for turn in turns:
        work.access(turn.stand_in, 1, Mode.ORDER)
    return turns


def _record_plain(device: Device, work: Work, args: tuple[Any, ...]) -> bool:
    """The quick way, if there are only scalars and the device's own arrays."""
    arrays = [each for each in args if type(each) not in SCALARS]
    if not {device.target.array_type}.issuperset(map(type, arrays)):
        return False
    for each in arrays:
        if (array := device.describe(each)) is not None:
            array.record_access(work, Mode.UPDATE)
    return True
