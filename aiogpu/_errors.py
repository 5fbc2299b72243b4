"""The exceptions aiogpu raises. Each message names the operation, the cause and the remedy."""


class AiogpuError(Exception):
    """Base of every aiogpu error."""


class CompileError(AiogpuError):
    """A module could not be read, compiled or loaded. `log` holds the compiler's own output."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message, log)
        self.log = log

    def __str__(self) -> str:
        message: str = self.args[0]
        return f"{message}\n{self.log}" if self.log else message


class ArgumentError(AiogpuError):
    """A value does not fit the operation it was passed to. Nothing ran."""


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
