"""Opens and closes an engine, also when its loop or the interpreter ends first."""

import atexit
import contextlib
import logging
import math
import os
import time
import weakref
from collections.abc import Callable

import anyio

from aiogpu._loops.loop import Waiter, resolve
from aiogpu._pump import Streams
from aiogpu._runtime.engine import Engine
from aiogpu._runtime.outcomes import duplicate

# How long running work may take to end when a runtime is left on an error or a cancel.
ABORT_TIMEOUT = 5.0
_THREAD_TIMEOUT = 0.25
_JOIN_NANOSECONDS = 300_000

_log = logging.getLogger("aiogpu")
_living: set["Lifecycle"] = set()  # until their threads have ended


class Lifecycle:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.before_closing: set[Callable[[], None]] = set()
        self.exiting = False
        self._opened: list[Waiter] = []
        self._limit_to_restore: list[int | None] = []
        for other in tuple(_living):
            if other.engine.loop.is_closed():
                other.stop()
            if other.engine.stopped:
                other._forget_if_ended(0)
        _living.add(self)
        engine.loaders.submit(self._open, self._on_open)

    async def wait_until_open(self) -> None:
        engine = self.engine
        if not engine.started and not engine.stopped:
            self._opened.append(waiter := engine.loop.new_waiter())
            await waiter
        if engine.open_error is not None:
            raise duplicate(engine.open_error)
        engine.check_usable("Runtime")

    def _open(self) -> Streams:
        device = self.engine.device
        device.open()
        # The CPU device's streams are threads, which start when they are needed.
        return device.native.reserve(0 if device.key == "cpu" else self.engine.options.max_streams)

    def _on_open(self, streams: Streams, error: BaseException | None) -> None:
        engine = self.engine
        try:
            if error is not None:
                raise error
            if (limit := engine.options.memory_limit) is not None:
                self._limit_to_restore.append(engine.device.memory.set_limit(limit))
            engine.start(streams)
        except Exception as failure:
            engine.open_error = failure
            self.stop()
        self._wake_openers()

    def _wake_openers(self) -> None:
        while self._opened and not self.engine.loop.is_closed():
            resolve(self._opened.pop())

    async def close(self, timeout: float | None, *, drop: bool) -> None:
        """Wait for work to end, up to `timeout`, and stop. Dropping is shielded from cancels."""
        engine = self.engine
        if engine.frontend.inherited or engine.stopped:
            return
        engine.check_thread("aclose")
        engine.refuse_new_work()
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        try:
            if drop:
                # Newest first, so that nothing starts in the place of what is dropped.
                for ticket in reversed(engine.frontend.tickets()):
                    ticket.cancel()
            for callback in tuple(self.before_closing):
                callback()
            with anyio.move_on_after(timeout, shield=drop):
                if engine.loop.is_watching():
                    await engine.waiters.drain()
                # Leases, which end with their last work, and what a loop that is ending misses.
                while engine.frontend.newest_id:
                    await anyio.sleep(0.001)
                    engine.collect()
        except BaseException:
            if not drop:
                await self.close(self._timeout_left(deadline), drop=True)
            raise
        finally:
            self.stop()
        with anyio.move_on_after(_THREAD_TIMEOUT, shield=True):
            while not self._forget_if_ended(_JOIN_NANOSECONDS):
                await anyio.sleep(0.001)

    def _timeout_left(self, deadline: float) -> float:
        return max(min(deadline - time.monotonic(), self.abort_timeout), 0)

    @property
    def abort_timeout(self) -> float:
        chosen = self.engine.options.close_timeout
        return ABORT_TIMEOUT if chosen is None else chosen

    def stop(self) -> None:
        """Fail whatever is left, and tell every thread to end. Never waits for the device."""
        engine, frontend = self.engine, self.engine.frontend
        if engine.stopped:
            return
        engine.stopped = True
        running = frontend.count_states()[1]
        frontend.stop()
        with contextlib.suppress(RuntimeError):  # waking a waiter fails if its loop is closed
            engine.refuse_new_work()
        while frontend.newest_id or frontend.pending:
            engine.collect()
        if running:
            _log.warning(
                "Closed with %d operations still on %s. Their memory is leaked, not freed.",
                *(running, engine.device.key),
            )
        engine.loop.unwatch(frontend.descriptor)
        frontend.detach()
        for workers in (engine.loaders, engine.allocators, engine.callers):
            workers.close()
        for limit in self._limit_to_restore:
            engine.device.memory.set_limit(limit)
        self._wake_openers()
        self._forget_if_ended(0)

    def _forget_if_ended(self, timeout: int) -> bool:
        """Joining is also what ends the CPU device's streams, so it is tried until it works."""
        if self.exiting:
            return True  # a daemon thread that is in native code when Python ends would abort it
        engine = self.engine
        pools = (engine.loaders, engine.allocators, engine.callers)
        if ended := engine.frontend.join(timeout) and all(each.ended for each in pools):
            _living.discard(self)
        return ended


# Exit handlers run newest first. This registers weakref's before ours, which must run first so
# that no finalizer takes anything from under a thread.
weakref.finalize(Lifecycle, int)


@atexit.register
def _stop_threads() -> None:
    # A pump or a compile that outlived the interpreter would call a library that is being
    # unloaded. Nothing is collected, so the memory of unfinished work stays where it is.
    engines = []
    for lifecycle in tuple(_living):
        lifecycle.exiting = True
        engines.append(engine := lifecycle.engine)
        engine.frontend.stop()
        engine.loaders.abandon()
    start = time.monotonic()
    for engine in engines:
        engine.frontend.join(int(max(start + _THREAD_TIMEOUT - time.monotonic(), 0) * 1e9))
    for engine in engines:
        engine.loaders.join(start + ABORT_TIMEOUT)


os.register_at_fork(after_in_child=_living.clear)
