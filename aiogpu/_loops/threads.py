"""The one thread that calls Ray, so that no caller's loop waits on it.

It never ends: Linux kills the processes of a local Ray when the thread that started them exits.
"""

import asyncio
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import anyio

T = TypeVar("T")

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None


def submit(coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    """Run a coroutine on the thread. Cancelling the future cancels it."""
    global _loop
    with _lock:
        if _loop is None:
            _loop = asyncio.SelectorEventLoop()
            threading.Thread(target=_loop.run_forever, name="aiogpu-ray", daemon=True).start()
        return asyncio.run_coroutine_threadsafe(coroutine, _loop)


async def wait(future: concurrent.futures.Future[T]) -> T:
    """Await the future from asyncio or trio. A cancel leaves it running."""
    done = anyio.Event()
    call_soon: Callable[[Callable[[], None]], object]
    try:
        call_soon = asyncio.get_running_loop().call_soon_threadsafe
    except RuntimeError:
        import trio

        call_soon = trio.lowlevel.current_trio_token().run_sync_soon

    def wake(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended
            call_soon(done.set)

    future.add_done_callback(wake)
    await done.wait()
    return future.result()


def cancelled_error(message: str) -> BaseException:
    """What awaiting a cancelled future raises on the caller's loop."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return concurrent.futures.CancelledError(message)  # only trio may raise trio.Cancelled
    return asyncio.CancelledError(message)


def _forget_in_child() -> None:
    global _lock, _loop
    _lock, _loop = threading.Lock(), None


os.register_at_fork(after_in_child=_forget_in_child)
