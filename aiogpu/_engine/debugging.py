"""`AIOGPU_DEBUG=1`: remembers where each operation came from, so that a fault can say."""

import inspect
import os
import reprlib
import sys
import traceback
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from aiogpu._libraries.cpu_array import CpuArray
from aiogpu._loops.asyncio_loop import LaunchFuture
from aiogpu._loops.loop import listen
from aiogpu._program.arguments import Arg, Pointer
from aiogpu._program.module import BoundKernel, Kernel
from aiogpu._pump import Ticket
from aiogpu._stats import is_internal

_MOST_FRAMES = 3


def is_requested() -> bool:
    return os.environ.get("AIOGPU_DEBUG", "").strip() not in ("", "0")


class _Origin(NamedTuple):
    ticket: Ticket
    call: str
    stack: traceback.StackSummary


class Origins:
    """An observer of an engine that runs one operation at a time."""

    def __init__(self) -> None:
        self._unsettled: dict[int, _Origin] = {}

    def __call__(self, future: LaunchFuture[Any]) -> None:
        ticket = future._ticket
        if is_internal(ticket.label):
            return
        # The outermost of aiogpu's own frames is the method that the user called.
        method = sys._getframe()
        while method.f_back is not None and _is_ours(method.f_back):
            method = method.f_back
        callers = traceback.walk_stack(method.f_back or method)
        stack = traceback.StackSummary.extract(callers, limit=_MOST_FRAMES, lookup_lines=False)
        stack.reverse()
        self._unsettled[key := ticket.id] = _Origin(ticket, _describe_call(method), stack)
        listen(ticket, lambda _: self._forget(key))

    def _forget(self, key: int) -> None:
        del self._unsettled[key]

    def explain_fault(self) -> str:
        """Call this before the operations that the fault ended are delivered."""
        return "".join(
            f"\n{ticket.label} was running. It came from {call}, at:\n{''.join(stack.format())}"
            for ticket, call, stack in self._unsettled.values()
            for state, _, started, *_ in (ticket.progress,)
            if started and state != "finished"
        ).rstrip()


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "aiogpu"


def _describe_call(method: FrameType) -> str:
    names, starred, double_starred, values = inspect.getargvalues(method)
    given = {name: values.get(name) for name in (*names, starred, double_starred) if name}
    return f"{method.f_code.co_name}({_describe_fields(given)})"


def _describe_fields(fields: dict[str, Any]) -> str:
    return ", ".join(
        f"{name}={_BRIEF.repr(value)}"
        for name, value in fields.items()
        if name != "self" and value is not None and not (type(value) in (tuple, dict) and not value)
    )


class _Brief(reprlib.Repr):
    """Shows no array's contents, which would mean waiting for the device."""

    def __init__(self) -> None:
        super().__init__()
        self.maxtuple = self.maxlist = self.maxdict = 32

    def repr_instance(self, value: Any, level: int) -> str:
        if isinstance(value, Kernel):
            return value.name
        if isinstance(value, BoundKernel):
            return f"bind({_describe_fields(value._asdict())})"
        if value is None or isinstance(value, int | float | complex | np.generic):
            return str(value)
        if isinstance(value, Arg):
            return f"Arg({self.repr1(value.value, level)})"
        if isinstance(value, Pointer):
            return f"Pointer({value.address:#x})"
        if isinstance(value, CpuArray) or all(hasattr(type(value), n) for n in ("dtype", "shape")):
            return f"{value.dtype}{list(value.shape)}"
        return value.__qualname__ if inspect.isroutine(value) else f"<{type(value).__name__}>"


_BRIEF = _Brief()
