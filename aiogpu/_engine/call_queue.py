"""The thread that makes calls of library code, one after another.

Libraries keep plans, generators and workspaces for each thread, so one thread serves for as long as
it can. A spare thread takes the next call only while every running call is blocked on the host.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable

from aiogpu._devices.device import Device
from aiogpu._engine.blocking import BlockDetector
from aiogpu._engine.workers import GilYield

Job = Callable[[], object]
"""Must not raise."""

# Each look at the running calls takes the GIL from them, so it is seldom unless they do block.
_SHORTEST_PAUSE, _FIRST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.002, 0.016


class _Caller(threading.Thread):
    def __init__(self, name: str, device: Device, unfinished: list[None]) -> None:
        super().__init__(name=name, daemon=True)
        self.jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self.job: Job | None = None
        self._device, self._unfinished = device, unfinished

    def run(self) -> None:
        self._device.native.enter_thread()
        while (job := self.jobs.get()) is not None:
            self.job = job
            job()
            self.job = job = None
            self._unfinished.pop()


class CallQueue:
    def __init__(self, name: str, device: Device, gil_yield: GilYield, *, overlaps: bool) -> None:
        self._name, self._device, self._gil_yield = f"aiogpu-{name}", device, gil_yield
        self._unfinished: list[None] = []  # a count that any thread can change
        self._first = _Caller(self._name, device, self._unfinished)
        self._spares: list[_Caller] = []
        self._watcher = threading.Thread(target=self._watch, name=self._name, daemon=True)
        self._overlaps = overlaps
        self._has_backlog, self._closed = threading.Event(), threading.Event()

    def put(self, job: Job) -> None:
        """For the loop's thread. Raises `RuntimeError` if the system has no thread to spare."""
        if self._first.ident is None:
            self._first.start()
        if self._overlaps and self._unfinished and self._watcher.ident is None:
            self._watcher.start()
        self._gil_yield.serve(self._unfinished)
        self._unfinished.append(None)
        self._first.jobs.put(job)
        if len(self._unfinished) > 1 and not self._has_backlog.is_set():
            self._has_backlog.set()

    def close(self) -> None:
        """Tell the threads to end. Calls that have not begun must be unwanted by now."""
        self._closed.set()
        self._has_backlog.set()
        if self._watcher.ident is None:
            self._first.jobs.put(None)

    @property
    def is_busy(self) -> bool:
        return bool(self._unfinished)

    @property
    def ended(self) -> bool:
        return not any(each.is_alive() for each in (self._watcher, self._first, *self._spares))

    def _watch(self) -> None:
        self._device.native.enter_thread()
        detector = BlockDetector(self._device.wait_for_driver)
        while self._has_backlog.wait() and not self._closed.is_set():
            self._has_backlog.clear()
            pause = _FIRST_PAUSE
            while not self._first.jobs.empty() and not self._closed.is_set():
                time.sleep(pause)
                busy = [self._first, *(each for each in self._spares if each.job)]
                answers = [detector.is_blocked(each, each.job) for each in busy]
                if all(answers):
                    self._hand_to_spare()
                pause = _SHORTEST_PAUSE if all(answers) else min(2 * pause, _LONGEST_PAUSE)
            if self._closed.is_set():
                break
        # Only now, because the detector must not ask about a thread that has ended.
        for each in (self._first, *self._spares):
            each.jobs.put(None)

    def _hand_to_spare(self) -> None:
        # Without a new thread, the call waits for the first.
        with contextlib.suppress(queue.Empty, RuntimeError):
            spare = next((each for each in self._spares if each.job is None), None)
            if spare is None:
                spare = _Caller(self._name, self._device, self._unfinished)
                spare.start()
                self._spares.append(spare)
            spare.job = self._first.jobs.get_nowait()
            spare.jobs.put(spare.job)
