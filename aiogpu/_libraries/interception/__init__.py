"""Stands between a captured function and the few library operations that a graph cannot take.

Only the thread that calls the function is affected, and only those operations cost more.
"""

import contextlib
from collections.abc import Iterator

from aiogpu._libraries.interception import cupy_routines, torch_operators
from aiogpu._libraries.interception.invocation import (
    Graph,
    HostRead,
    Invocation,
    SlotFaults,
    Transfers,
    current,
)

__all__ = ["Graph", "HostRead", "Invocation", "SlotFaults", "Transfers", "intercepting"]


@contextlib.contextmanager
def intercepting(invocation: Invocation) -> Iterator[None]:
    if invocation.device_type == "cuda":
        cupy_routines.install()
    outer, current.invocation = current.invocation, invocation
    try:
        with torch_operators.intercepting(invocation):
            yield
    finally:
        current.invocation = outer
