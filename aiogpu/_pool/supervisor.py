"""Keeps one device supplied with workers, and with spares that take over from them."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

from aiogpu._pool.broadcasts import Broadcasts
from aiogpu._pool.handle import Recipe, WorkerHandle
from aiogpu._pool.transport import Placement

# How long the calls on a faulted worker have to report their own outcomes.
_FAULT_TIMEOUT = 2.0
_EXIT_TIMEOUT = 10.0
# A worker that ends sooner than this after its start may be part of a crash loop.
_STEADY_AFTER = 10.0
# Pauses between starts in a crash loop, so that it does not spawn processes flat out. They stay
# short while the workers answer calls, or one client's bad requests would keep all others waiting.
_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_PAUSE_IF_USEFUL = 0.5, 30.0, 2.0

_log = logging.getLogger("aiogpu")


class Supervisor:
    def __init__(
        self,
        recipe: Recipe,
        placement: Placement,
        broadcasts: Broadcasts,
        on_ready: Callable[[], None],
    ) -> None:
        self._broadcasts = broadcasts
        self._recipe, self._placement, self._on_ready = recipe, placement, on_ready
        self.size = placement.workers + placement.spares
        self.serving: list[WorkerHandle] = []
        """A worker that has ended stays here until it has a successor."""
        self.spares: list[WorkerHandle] = []
        self.trouble: Exception | None = None
        """Why the latest worker ended, or did not start."""
        self._standby: WorkerHandle | None = None
        """The next process to open. It has done its imports, and holds nothing of the device."""
        self._living: set[WorkerHandle] = set()
        self._closing = False

    def count_calls(self) -> int:
        return sum(len(each.calls) for each in self._living)

    async def start_one(self) -> WorkerHandle:
        worker, self._standby = self._standby, None
        if worker is not None and worker.end is not None:
            await self._remove(worker)
            worker = None
        worker = worker or self._new_process()
        try:
            await worker.open()
            await self._broadcasts.catch_up(worker)
        except Exception:
            await self._remove(worker)
            raise
        worker.has_answered = False  # a broadcast does not count
        vacant = len(self.serving) < self._placement.workers
        (self.serving if vacant else self.spares).append(worker)
        self._promote_spares()
        if self._placement.spares and self._standby is None:
            with contextlib.suppress(OSError, RuntimeError):  # the next start will report it
                self._standby = self._new_process()
        return worker

    def _new_process(self) -> WorkerHandle:
        worker = WorkerHandle(self._recipe, self._placement, self._promote_spares)
        self._living.add(worker)
        return worker

    def _promote_spares(self) -> None:
        if self._closing:
            return
        self.spares = [each for each in self.spares if each.end is None]
        for index, worker in enumerate(self.serving):
            if worker.end is not None and self.spares:
                successor = self.spares.pop(0)
                successor.restarts = worker.restarts + 1  # before another thread can see it
                self.serving[index] = successor
                self._on_ready()

    async def keep_replacing(self, worker: WorkerHandle) -> None:
        """Start a new process whenever this one, or a later one, ends. Runs until cancelled."""
        failures = 0
        while True:
            started = time.monotonic()
            await asyncio.wait((worker.retired,))
            self.trouble = worker.end
            _log.warning("Replacing %s. %s", worker, worker.end)
            early = time.monotonic() - started < _STEADY_AFTER and not worker.ended_on_purpose
            failures = failures + 1 if early else 0
            await worker.finish_calls(_FAULT_TIMEOUT)
            await self._remove(worker)  # first, since it holds memory that the next one needs
            if failures > 1:
                longest = _LONGEST_PAUSE_IF_USEFUL if worker.has_answered else _LONGEST_PAUSE
                await self._pause(failures - 1, longest, "keep ending soon after they start")
            while True:
                try:
                    worker = await self.start_one()
                    break
                except Exception as error:
                    self.trouble = error
                failures += 1
                await self._pause(max(failures - 1, 1), _LONGEST_PAUSE, "fail to start")

    async def _pause(self, count: int, longest: float, what: str) -> None:
        pause = min(_FIRST_PAUSE * 2 ** min(count - 1, 16), longest)
        _log.warning("New workers %s. Next try in %g s: %r", what, pause, self.trouble)
        await asyncio.sleep(pause)

    async def _remove(self, worker: WorkerHandle) -> None:
        worker.kill()
        await worker.exited(_EXIT_TIMEOUT)
        self._living.discard(worker)

    async def close(self, timeout: float) -> None:
        async def close_one(worker: WorkerHandle) -> None:
            await worker.close(timeout)
            await self._remove(worker)

        self._closing = True
        await asyncio.gather(*map(close_one, tuple(self._living)))

    def kill(self) -> None:
        self._closing = True
        for worker in self._living:
            worker.kill()
