"""Unloads code on a background thread, because an unload waits for running kernels."""

import threading
import weakref
from collections.abc import Callable

from aiogpu._devices.job_thread import JobThread

_thread: JobThread | None = None
_lock = threading.Lock()


def unload_when_dropped(owner: object, unload: Callable[[], object]) -> None:
    """Call `unload`, which must not raise or refer to `owner`, after `owner` is collected.

    It is not called at interpreter exit, nor in a forked child.
    """
    global _thread
    with _lock:
        _thread = _thread or JobThread("aiogpu-unloader")
    weakref.finalize(owner, _thread.post, unload).atexit = False


def reset_after_fork() -> None:
    # The parent's finalizers keep the old queue, which nothing in the child reads.
    global _thread, _lock
    _thread, _lock = None, threading.Lock()
