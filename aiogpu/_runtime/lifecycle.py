"""Opens and closes an engine, also when its loop or the interpreter ends first."""

import atexit
import contextlib
import copy
import logging
import os
import time
from collections.abc import Callable

import anyio

from aiogpu._loops.loop import Waiter, resolve
from aiogpu._runtime.engine import Engine

# How long running work may take to end when a runtime is left on an error or a cancel.
ABORT_TIMEOUT = 5.0
_THREAD_TIMEOUT = 0.25
_JOIN_NANOSECONDS = 300_000

_log = logging.getLogger("aiogpu")
_living: set["Lifecycle"] = set()


class Lifecycle:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.before_closing: set[Callable[[], None]] = set()
        self._opened: list[Waiter] = []
        self._limit_to_restore: list[int | None] = []
        for other in tuple(_living):
            if other.engine.loop.is_closed():
                other.stop()
        _living.add(self)
        engine.loaders.submit(engine.device.open, self._on_open)

    async def wait_until_open(self) -> None:
        engine = self.engine
        if not engine.started and not engine.stopped:
            self._opened.append(waiter := engine.loop.new_waiter())
            await waiter
        if engine.open_error is not None:
            raise copy.copy(engine.open_error) from engine.open_error.__cause__
        engine.check_usable("Runtime")

    def _on_open(self, _: object, error: BaseException | None) -> None:
        engine = self.engine
        try:
            if error is not None:
                raise error
            if (limit := engine.options.memory_limit) is not None:
                self._limit_to_restore.append(engine.device.memory.set_limit(limit))
            engine.start()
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
        try:
            if drop:
                # Newest first, so that nothing starts in the place of what is dropped.
                for ticket in reversed(engine.frontend.tickets()):
                    ticket.cancel()
            for callback in tuple(self.before_closing):
                callback()
            with anyio.move_on_after(timeout, shield=drop):
                if not engine.loop.is_closed():
                    await engine.drain()
                    while engine.frontend.newest_id:  # leases, which end with their last work
                        await anyio.sleep(0.001)
        except BaseException:
            if not drop:
                await self.close(min(timeout or ABORT_TIMEOUT, ABORT_TIMEOUT), drop=True)
            raise
        finally:
            self.stop()
        with anyio.move_on_after(_THREAD_TIMEOUT, shield=True):
            while not self._threads_ended():
                await anyio.sleep(0.001)

    def stop(self) -> None:
        """Fail whatever is left, and tell every thread to end. Never waits for the device."""
        engine, frontend = self.engine, self.engine.frontend
        if engine.stopped:
            return
        engine.stopped = True
        _living.discard(self)
        running = frontend.count_states()[1]
        frontend.stop()
        with contextlib.suppress(RuntimeError):  # waking a waiter fails if its loop is closed
            engine.refuse_new_work()
        while frontend.newest_id:
            engine.collect()
        if running:
            _log.warning(
                "Closed with %d operations still on %s. Their memory is leaked, not freed.",
                *(running, engine.device.key),
            )
        engine.loop.unwatch(frontend.descriptor)
        frontend.detach()
        frontend.join(0)
        for workers in (engine.loaders, engine.allocators, engine.callers):
            workers.close()
        for limit in self._limit_to_restore:
            engine.device.memory.set_limit(limit)
        self._wake_openers()

    def _threads_ended(self) -> bool:
        engine = self.engine
        pools = (engine.loaders, engine.allocators, engine.callers)
        return engine.frontend.join(_JOIN_NANOSECONDS) and all(each.ended for each in pools)


@atexit.register
def _stop_pumps() -> None:
    # A pump that outlived the interpreter would call a driver that is being unloaded. Nothing is
    # collected, so the memory of unfinished work stays where it is.
    frontends = [each.engine.frontend for each in _living]
    for frontend in frontends:
        frontend.stop()
    deadline = time.monotonic() + _THREAD_TIMEOUT
    for frontend in frontends:
        frontend.join(int(max(deadline - time.monotonic(), 0) * 1e9))


os.register_at_fork(after_in_child=_living.clear)
