"""Awaiting asyncio code that runs on another thread, from asyncio or trio."""

import asyncio
import concurrent.futures
import threading
from typing import NoReturn, TypeVar

from aiogpu._loops import running_loop
from aiogpu._loops.loop import resolve

T = TypeVar("T")

_lock = threading.Lock()
_background: asyncio.AbstractEventLoop | None = None


def background_loop() -> asyncio.AbstractEventLoop:
    """An asyncio loop on a thread of aiogpu's.

    It never ends: Linux kills the processes of a local Ray when the thread that started them exits.
    """
    global _background
    with _lock:
        if _background is None:
            _background = asyncio.SelectorEventLoop()
            name = "aiogpu-background"
            threading.Thread(target=_background.run_forever, name=name, daemon=True).start()
        return _background


async def wait(future: concurrent.futures.Future[T]) -> T:
    """A cancel leaves the future running."""
    loop = running_loop()
    waiter = loop.new_waiter()
    future.add_done_callback(lambda _: loop.call_from_thread(lambda: resolve(waiter)))
    await waiter
    return future.result()


async def raise_cancelled(message: str) -> NoReturn:
    """Raise what awaiting a cancelled future raises on the running loop."""
    waiter = running_loop().new_waiter()
    waiter.cancel(message)
    await waiter
    raise AssertionError("A cancelled waiter gave a result.")


def reset_after_fork() -> None:
    global _lock, _background
    _lock, _background = threading.Lock(), None
