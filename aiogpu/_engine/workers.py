"""Python threads for the calls that block: compiling, allocating and freeing.

`ThreadPoolExecutor` would do, but that it waits for its threads at exit, and one of these may be
stuck behind a kernel that never ends.
"""

import functools
import queue
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sized
from typing import Any, TypeVar

from aiogpu._errors import RuntimeClosed
from aiogpu._loops.loop import Loop, Waiter, resolve

T = TypeVar("T")
Done = Callable[[Any, BaseException | None], None]

_BUSY_PERIOD, _IDLE_PERIOD = 0.001, 0.008
_HANDOVER = 50e-6


class GilYield:
    """Lets workers have the GIL now and then while the loop is busy.

    A busy loop drops the GIL at every poll and takes it back before a waiting thread has woken.
    That restarts the thread's timer for demanding it, so the thread can wait for seconds.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._queues: dict[int, Sized] = {}
        self._ticking = False
        self._wall = self._cpu = 0.0

    def serve(self, jobs: Sized) -> None:
        """Keep on until `jobs` is empty. Any thread may remove from it."""
        self._queues[id(jobs)] = jobs
        if not self._ticking and not self._loop.is_closed():
            self._schedule(_BUSY_PERIOD)

    def stop(self) -> None:
        self._queues.clear()

    def _schedule(self, delay: float) -> None:
        self._ticking = True
        self._wall, self._cpu = time.monotonic(), time.thread_time()
        self._loop.call_later(delay, self._tick)

    def _tick(self) -> None:
        self._ticking = False
        if any(self._queues.values()):
            busy = time.thread_time() - self._cpu > (time.monotonic() - self._wall) / 2
            if busy:
                time.sleep(_HANDOVER)
            self._schedule(_BUSY_PERIOD if busy else _IDLE_PERIOD)


class Workers:
    """Threads start on demand. Work is submitted from the loop's thread."""

    def __init__(
        self, name: str, limit: int, loop: Loop, gil_yield: GilYield, on_error: Callable[[], object]
    ) -> None:
        self._on_error = on_error
        self._name, self._limit, self._loop, self._gil_yield = name, limit, loop, gil_yield
        self._jobs: queue.SimpleQueue[tuple[Callable[[], object], Done] | None] = (
            queue.SimpleQueue()
        )
        self._threads: list[threading.Thread] = []
        self._waiters: set[Waiter] = set()
        self._backlogs: dict[Hashable, OrderedDict[Done, Callable[[], object]]] = {}
        self._unfinished: list[None] = []  # a count that `gil_yield` can watch
        self._closed = False

    def submit(self, job: Callable[[], object], done: Done, key: Hashable = None) -> None:
        """`done` gets the result and the exception, on the loop, unless the pool closes first.

        Jobs with the same key run in turn, and take no thread while they wait.
        """
        if self._closed:
            return
        if key is None:
            self._start(job, done)
        elif key in self._backlogs:
            self._backlogs[key][done] = job
        else:
            self._backlogs[key] = OrderedDict()
            self._start(job, functools.partial(self._start_next, key, done))

    def withdraw(self, done: Done, key: Hashable) -> bool:
        """Forget a job if it is still waiting for its key, and say whether it was."""
        return key in self._backlogs and self._backlogs[key].pop(done, None) is not None

    def _start_next(self, key: Hashable, done: Done, *outcome: Any) -> None:
        if backlog := self._backlogs.get(key):
            next_done, job = backlog.popitem(last=False)
            self._start(job, functools.partial(self._start_next, key, next_done))
        else:
            self._backlogs.pop(key, None)
        done(*outcome)

    def _start(self, job: Callable[[], object], done: Done) -> None:
        if len(self._threads) < min(len(self._unfinished) + 1, self._limit):
            thread = threading.Thread(target=self._serve, name=f"aiogpu-{self._name}", daemon=True)
            try:
                thread.start()
                self._threads.append(thread)
            except RuntimeError as error:
                if not self._threads:
                    return self._loop.call_soon(functools.partial(done, None, error))
        self._unfinished.append(None)
        self._gil_yield.serve(self._unfinished)
        self._jobs.put((job, done))

    async def call(self, job: Callable[[], T], key: Hashable = None) -> T:
        """A cancel returns at once, and leaves the job to finish if its turn has come."""
        if self._closed:
            raise RuntimeClosed("The runtime is closed. Open a new one.")
        waiter = self._loop.new_waiter()
        self._waiters.add(waiter)
        self.submit(job, done := functools.partial(resolve, waiter), key)
        try:
            result: T = await waiter
            return result
        finally:
            self._waiters.discard(waiter)
            self.withdraw(done, key)

    def close(self) -> None:
        self.abandon()
        self._backlogs.clear()
        self._gil_yield.stop()
        if not self._loop.is_closed():
            for waiter in self._waiters:
                resolve(waiter, error=RuntimeClosed("The runtime closed first. Open a new one."))

    @property
    def is_busy(self) -> bool:
        return bool(self._unfinished)

    @property
    def ended(self) -> bool:
        return not any(thread.is_alive() for thread in self._threads)

    def join(self, deadline: float) -> None:
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def abandon(self) -> None:
        """Tell the threads to end after the jobs they are on. For any thread."""
        self._closed = True
        for _ in self._threads:
            self._jobs.put(None)

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        item = self._jobs.get()
        if item is None:
            return False
        if self._closed:
            return True  # nobody wants it now, and what it holds is dropped here, off the loop
        job, done = item
        outcome: list[Any]
        try:
            outcome = [job(), None]
        except BaseException as error:
            outcome = [None, error]
        del item, job
        self._loop.call_from_thread(functools.partial(self._finish, done, outcome))
        return True

    def _finish(self, done: Done, outcome: list[Any]) -> None:
        self._unfinished.pop()
        if not self._closed:
            result, error = outcome
            outcome.clear()  # the worker may still be holding this list
            if error is not None:
                self._on_error()
            done(result, error)
