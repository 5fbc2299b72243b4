"""A thread that runs jobs in order for as long as the process lasts."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


class JobThread:
    """Unlike a `ThreadPoolExecutor`, it still serves once the main thread has returned."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def post(self, job: Callable[[], object]) -> None:
        """Queue a job that does not raise. This is safe inside a finalizer."""
        self._jobs.put(job)

    def call(self, job: Callable[[], Result]) -> Result:
        """Blocks."""
        outcome: Future[Result] = Future()

        def run() -> None:
            try:
                outcome.set_result(job())
            except BaseException as error:
                outcome.set_exception(error)

        self.post(run)
        return outcome.result()

    def _serve(self) -> None:
        while True:
            self._jobs.get()()
