"""Unloads code on a background thread, because an unload waits for running kernels."""

import os
import queue
import threading
import weakref
from collections.abc import Callable

# SimpleQueue.put is the one hand-over that is safe inside a finalizer.
_unloads: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
_thread: threading.Thread | None = None
_lock = threading.Lock()


def unload_when_dropped(owner: object, unload: Callable[[], object]) -> None:
    """Call `unload`, which must not raise or refer to `owner`, after `owner` is collected.

    It is not called at interpreter exit, nor in a forked child.
    """
    global _thread
    with _lock:
        if _thread is None:
            _thread = threading.Thread(
                target=_serve, args=(_unloads,), name="aiogpu-unloader", daemon=True
            )
            _thread.start()
    weakref.finalize(owner, _unloads.put, unload).atexit = False


def _serve(unloads: queue.SimpleQueue[Callable[[], object]]) -> None:
    while True:
        unloads.get()()


def _reset_in_child() -> None:
    # The parent's finalizers keep the old queue, which nothing in the child reads.
    global _unloads, _thread, _lock
    _unloads, _thread, _lock = queue.SimpleQueue(), None, threading.Lock()


os.register_at_fork(after_in_child=_reset_in_child)
