"""Which runtime is open where."""

import contextlib
import contextvars
import os
from typing import TYPE_CHECKING

from aiogpu._errors import AiogpuError

if TYPE_CHECKING:
    from aiogpu._runtime.runtime import Runtime

Registration = contextvars.Token["Runtime | None"]

_enclosing: contextvars.ContextVar["Runtime | None"] = contextvars.ContextVar(
    "aiogpu", default=None
)
_open: list["Runtime"] = []


def register(runtime: "Runtime") -> Registration:
    _open.append(runtime)
    return _enclosing.set(runtime)


def unregister(runtime: "Runtime", registration: Registration) -> None:
    with contextlib.suppress(ValueError):  # after a fork
        _open.remove(runtime)
    with contextlib.suppress(ValueError):  # left in another task than it was entered in
        _enclosing.reset(registration)


def find(loop: object) -> "Runtime | None":
    """The enclosing runtime, or else the one that is open on this loop."""
    enclosing = _enclosing.get()
    if enclosing is not None and enclosing in _open and enclosing._engine.loop.identity is loop:
        return enclosing
    # A copy, because another thread's runtime may close meanwhile.
    here = [each for each in tuple(_open) if each._engine.loop.identity is loop]
    if len(here) > 1:
        raise AiogpuError(
            f"{len(here)} runtimes are open on this loop, and none encloses this task. "
            "Call the method of the one you mean."
        )
    return here[0] if here else None


os.register_at_fork(after_in_child=_open.clear)
