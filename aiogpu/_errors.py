"""The exceptions aiogpu raises. Each message names the operation, the cause and the remedy."""

import re

_LOG_LINES, _LOG_COLUMNS = 30, 300


class AiogpuError(Exception):
    """Base of every aiogpu error."""


class CompileError(AiogpuError):
    """A module could not be read, compiled or loaded. `log` holds the compiler's whole output."""

    def __init__(self, message: str, log: str = "", *, show_log: bool = True) -> None:
        super().__init__(message, log)
        self.log = log
        self._show_log = show_log

    def __str__(self) -> str:
        message: str = self.args[0]
        return f"{message}\n{_excerpt(self.log)}" if self.log and self._show_log else message


class ArgumentError(AiogpuError):
    """A value does not fit the operation it was passed to."""


class LaunchError(AiogpuError):
    """The device refused the work or had no memory for it. The runtime is still usable."""


class DependencyError(AiogpuError):
    """Work did not run because work that it needed failed or was dropped."""


class Overloaded(AiogpuError):
    """A bounded queue is full. Nothing was queued."""


class DeviceFault(AiogpuError):
    """A kernel broke the device. Only a new process can use a GPU again."""


class RuntimeClosed(AiogpuError):
    """The runtime is not open in this process."""


class WorkerLost(AiogpuError):
    """A pool's worker died with the call, which may have run, or there was none to take it."""


def _excerpt(log: str) -> str:
    """A short log whole. Of a long one, the part from its first error, which warnings may bury."""
    lines = log.split("\n")
    errors = (index for index, line in enumerate(lines) if re.search(r"\berror\b ?[:#]", line))
    start = max(0, min(next(errors, 0), len(lines) - _LOG_LINES))
    shown = "\n".join(line[:_LOG_COLUMNS] for line in lines[start : start + _LOG_LINES])
    return log if shown == log else f"{shown}\n[Cut. The error's `log` has all {len(lines)} lines.]"


class CaptureError(AiogpuError):
    """A function cannot be captured, or its replays would not give its results."""
