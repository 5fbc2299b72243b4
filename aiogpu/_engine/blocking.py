"""Tells whether a thread's call is blocked on the host: asleep, or waiting for a file or a lock.

Waiting for the GIL or for the GPU does not count, nor does anything inside a GPU library, such as
a compile. Another thread would only wait there too, and would build its own workspaces.
"""

import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType

_GPU_LIBRARIES = frozenset({"cupy", "cupyx", "jax", "numba", "torch", "triton"})
# A call that stays on one line for this long may be polling for what another call has yet to do.
_STUCK = 0.25

_Site = tuple[CodeType, int]


@dataclass(slots=True)
class _Sighting:
    call: object
    site: _Site | None
    cpu: int
    here_since: float
    still_since: float


class BlockDetector:
    """Each answer compares the thread with how it was at the last question."""

    def __init__(self, wait_for_driver: Callable[[], None]) -> None:
        self._wait_for_driver = wait_for_driver
        self._last: dict[threading.Thread, _Sighting] = {}
        self._blocking_sites: set[_Site] = set()

    def is_blocked(self, thread: threading.Thread, call: object) -> bool:
        now, site, cpu = time.monotonic(), _site_of(thread), _cpu_time(thread)
        last = self._last.get(thread)
        if last is None or last.call is not call or last.site != site:
            self._last[thread] = _Sighting(call, site, cpu, now, now)
            return False
        if site is None:
            return False
        if cpu != last.cpu:
            last.cpu, last.still_since = cpu, now
        elif site in self._blocking_sites:
            return True
        # A thread that waits for the GIL runs for a moment once in each switch interval.
        if now - last.still_since < 1.2 * sys.getswitchinterval() or _is_runnable(thread):
            return now - last.here_since > _STUCK
        # While a module loads, every thread that calls the driver sleeps.
        self._wait_for_driver()
        if time.monotonic() - now > sys.getswitchinterval() or _cpu_time(thread) != cpu:
            last.still_since = time.monotonic()
            return now - last.here_since > _STUCK
        self._blocking_sites.add(site)
        return True


def call_users_function(function: Callable[..., object], args: tuple[object, ...]) -> object:
    """Marks where aiogpu's own frames end, also if the function is not written in Python."""
    return function(*args)


def _site_of(thread: threading.Thread) -> _Site | None:
    """Where the thread is, unless the standard library is working there for us or a GPU library."""
    innermost = sys._current_frames().get(thread.ident or 0)
    frame: FrameType | None = innermost
    while frame is not None and _module_of(frame).partition(".")[0] in sys.stdlib_module_names:
        frame = frame.f_back
    if frame is None or innermost is None:
        return None
    module = _module_of(frame)
    is_ours = module.startswith("aiogpu._") and frame.f_code is not call_users_function.__code__
    if is_ours or module.partition(".")[0] in _GPU_LIBRARIES:
        return None
    return innermost.f_code, innermost.f_lasti


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _cpu_time(thread: threading.Thread) -> int:
    return time.clock_gettime_ns(time.pthread_getcpuclockid(thread.ident or 0))


def _is_runnable(thread: threading.Thread) -> bool:
    """As it is when it only lacks a core."""
    status = Path(f"/proc/self/task/{thread.native_id}/stat").read_bytes()
    return status.rpartition(b")")[2].split()[0] == b"R"
