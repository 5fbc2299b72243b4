"""A runtime's settings, checked."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

from aiogpu._checks import check_count, check_seconds
from aiogpu._errors import ArgumentError, DeviceFault


@dataclass(frozen=True, slots=True)
class Options:
    max_streams: int
    max_pending: int
    memory_limit: int | None
    watchdog: float | None
    close_timeout: float | None
    on_fault: Callable[[DeviceFault], object] | None
    timing: bool
    trace: int
    nvtx: bool
    spans: object
    wait: str

    def __post_init__(self) -> None:
        self._check_count("max_streams", 1, 128)
        self._check_count("max_pending", 1, 2**31)
        self._check_count("trace", 0, 2**31)
        if self.memory_limit is not None:
            self._check_count("memory_limit", 1, 2**62)
        check_seconds("Runtime: watchdog", self.watchdog)
        check_seconds("Runtime: close_timeout", self.close_timeout)
        if self.wait not in ("auto", "spin"):
            raise ArgumentError(f'Runtime: wait is {self.wait!r}. Use "auto" or "spin".')
        if self.on_fault is not None and not callable(self.on_fault):
            raise ArgumentError(f"Runtime: on_fault is {self.on_fault!r}. Pass a function.")
        if inspect.iscoroutinefunction(self.on_fault):
            raise ArgumentError(
                "Runtime: on_fault is an async function, which nothing would await. Pass a plain "
                "one, such as one that sets an event."
            )

    def _check_count(self, name: str, least: int, most: int) -> None:
        count = check_count(f"Runtime: {name}", getattr(self, name), least, most)
        object.__setattr__(self, name, count)
