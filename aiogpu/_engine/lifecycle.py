"""Opens and closes an engine, also when its loop ends first."""

import math
import time
from collections.abc import Callable

import anyio

from aiogpu._engine.engine import Engine, State
from aiogpu._engine.outcomes import duplicate
from aiogpu._loops.loop import Waiter, resolve
from aiogpu._pump import Streams

# How long running work may take to end when a runtime is left on an error or a cancel.
ABORT_TIMEOUT = 5.0
THREAD_TIMEOUT = 0.25
_JOIN_TIMEOUT = 300e-6


class Lifecycle:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.before_closing: set[Callable[[], None]] = set()
        self._opened: list[Waiter] = []
        self._is_limited = self._exiting = False
        engine.loaders.submit(self._open, self._on_open)

    async def wait_until_open(self) -> None:
        engine = self.engine
        if engine.state is State.OPENING:
            self._opened.append(waiter := engine.loop.new_waiter())
            await waiter
        if engine.open_error is not None:
            raise duplicate(engine.open_error)
        engine.check_usable("Runtime")

    def _open(self) -> Streams:
        device = self.engine.device
        device.open()
        # Other streams are threads, which start when they are needed.
        lanes = self.engine.options.max_streams if device.has_cuda_streams else 0
        return device.native.reserve(lanes)

    def _on_open(self, streams: Streams, error: BaseException | None) -> None:
        engine = self.engine
        try:
            if error is not None:
                raise error
            if (limit := engine.options.memory_limit) is not None:
                engine.device.memory.limits.add(self, limit)
                self._is_limited = True
            engine.start(streams)
        except Exception as failure:
            self.stop(failure)
        self._wake_openers()

    def _wake_openers(self) -> None:
        while self._opened and not self.engine.loop.is_closed():
            resolve(self._opened.pop())

    async def close(self, timeout: float | None, *, drop: bool) -> None:
        """Wait for work to end, up to `timeout`, and stop. Dropping is shielded from cancels."""
        engine = self.engine
        if engine.inherited or engine.state is State.STOPPED:
            return
        engine.check_thread("aclose")
        engine.refuse_new_work()
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        try:
            if drop:
                # Newest first, so that nothing starts in the place of what is dropped.
                for ticket in reversed(engine.tickets()):
                    ticket.cancel()
            for callback in tuple(self.before_closing):
                callback()
            with anyio.move_on_after(timeout, shield=drop):
                if engine.loop.is_watching():
                    await engine.waiters.drain()
                # Leases, which end with their last work, and what a loop that is ending misses.
                engine.collect()
                while not engine.is_idle:
                    await anyio.sleep(0.001)
                    engine.collect()
        except BaseException:
            if not drop:
                left = min(deadline - time.monotonic(), self.abort_timeout)
                await self.close(max(left, 0), drop=True)
            raise
        finally:
            self.stop()
        with anyio.move_on_after(THREAD_TIMEOUT, shield=True):
            while not self.has_ended(_JOIN_TIMEOUT):
                await anyio.sleep(0.001)

    @property
    def abort_timeout(self) -> float:
        chosen = self.engine.options.close_timeout
        return ABORT_TIMEOUT if chosen is None else chosen

    def stop(self, open_error: BaseException | None = None) -> None:
        """Fail whatever is left, and tell every thread to end. Never waits for the device."""
        if self.engine.state is not State.STOPPED:
            self.engine.stop(open_error)
            if self._is_limited:
                self.engine.device.memory.limits.remove(self)
            self._wake_openers()

    def has_ended(self, timeout: float = 0) -> bool:
        """Whether the engine has stopped, and its threads too."""
        # A daemon thread that is in native code when Python ends would abort it.
        return self._exiting or (self.engine.state is State.STOPPED and self.engine.join(timeout))

    def stop_for_exit(self, began: float) -> None:
        """A pump or a compile that outlived the interpreter would call an unloaded library."""
        self._exiting = True
        self.engine.stop_threads(began + THREAD_TIMEOUT, began + ABORT_TIMEOUT)
