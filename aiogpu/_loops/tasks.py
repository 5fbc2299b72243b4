"""What the batcher and pipelines build on a loop's `Tasks`."""

from aiogpu._errors import DependencyError
from aiogpu._loops.loop import Tasks, Waiter


class Signal:
    """Wakes the tasks that wait for a condition, which then look at it again."""

    def __init__(self, tasks: Tasks) -> None:
        self._new_waiter = tasks.new_waiter
        self._waiters: list[Waiter] = []

    def wait(self) -> Waiter:
        self._waiters = [each for each in self._waiters if not each.done()]
        self._waiters.append(self._new_waiter())
        return self._waiters[-1]

    def notify(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)


class Failure:
    """A job's error, on its way to the tasks that will raise it."""

    def __init__(self, owner: str, error: BaseException) -> None:
        if not isinstance(error, Exception):
            # Raised as it is, a CancelledError would pass for a cancel of the receiving task.
            cause = error
            error = DependencyError(f"{owner}: the work for this item ended with {cause!r}.")
            error.__cause__ = cause
        self._error, self._traceback = error, error.__traceback__

    def exception(self) -> BaseException:
        """With its first traceback, which would otherwise grow with each task that raises it."""
        return self._error.with_traceback(self._traceback)
