"""Every runtime of this process, from its opening until its threads have ended."""

import contextlib
import contextvars
import time
from dataclasses import dataclass
from typing import Any

from aiogpu._engine.engine import State
from aiogpu._engine.lifecycle import Lifecycle
from aiogpu._errors import AiogpuError


@dataclass(eq=False)
class Entry:
    lifecycle: Lifecycle
    runtime: Any = None
    """Set while `aiogpu.launch` may choose it."""
    closer: Any = None
    """For a default runtime, the async generator that closes it with its loop."""


_entries: set[Entry] = set()
_inherited: list[Entry] = []
_enclosing: contextvars.ContextVar[object] = contextvars.ContextVar("aiogpu", default=None)


def add(lifecycle: Lifecycle) -> Entry:
    for other in tuple(_entries):
        if other.lifecycle.engine.loop.is_closed():
            other.lifecycle.stop()
        forget_if_ended(other)
    _entries.add(entry := Entry(lifecycle))
    return entry


def forget_if_ended(entry: Entry) -> None:
    engine = entry.lifecycle.engine
    in_use = entry.runtime is not None and not engine.loop.is_closed()
    if not engine.inherited and entry.lifecycle.has_ended() and not in_use:
        _entries.discard(entry)
        if entry.closer is not None:  # loops complain of a generator that is just dropped
            with contextlib.suppress(StopIteration, RuntimeError):  # the latter if it is closing
                entry.closer.aclose().send(None)


def enter(entry: Entry, runtime: object) -> contextvars.Token[object]:
    entry.runtime = runtime
    return _enclosing.set(runtime)


def leave(entry: Entry, token: contextvars.Token[object] | None = None) -> None:
    entry.runtime = None
    if token is not None:
        with contextlib.suppress(ValueError):  # left in another task than it was entered in
            _enclosing.reset(token)
    forget_if_ended(entry)


def find(loop: object) -> Any:
    """The enclosing runtime, else the one that is open on this loop, else its default, or None."""
    enclosing, closed, default = _enclosing.get(), None, None
    entered = []
    for entry in tuple(_entries):  # a copy, because another thread's runtime may close meanwhile
        runtime, engine = entry.runtime, entry.lifecycle.engine
        if runtime is None or engine.loop.identity is not loop:
            continue
        if engine.state is State.STOPPED:
            # Inside its block it raises, rather than let a default open behind the user's back.
            closed = runtime if runtime is enclosing else closed
        elif runtime is enclosing:
            return runtime
        elif entry.closer is None:
            entered.append(runtime)
        else:
            default = runtime
    if len(entered) > 1:
        raise AiogpuError(
            f"{len(entered)} runtimes are open on this loop, and none encloses this task. "
            "Call the method of the one you mean."
        )
    return entered[0] if entered else default or closed


def stop_at_exit() -> None:
    began = time.monotonic()
    for entry in tuple(_entries):
        entry.lifecycle.stop_for_exit(began)


def reset_after_fork() -> None:
    _inherited.extend(_entries)  # collecting a default's closer would wake the parent's loop
    _entries.clear()
