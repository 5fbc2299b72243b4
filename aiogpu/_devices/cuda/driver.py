"""Checked calls of the CUDA driver. `cuda.bindings` releases the GIL in each, as any can block."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from aiogpu._program.compiling.toolkit import import_binding


class DriverError(Exception):
    """A call failed. `name` is the status as the driver spells it: "CUDA_ERROR_NOT_FOUND"."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status
        names = (each.name for each in api().CUresult if each == status)
        self.name: str = next(names, f"CUDA error {status}")

    def __str__(self) -> str:
        return self.name


@functools.cache
def api() -> Any:
    """`cuda.bindings.driver`, for its enums and structs. Importing it does not start CUDA."""
    return import_binding("driver")


def call(function: str, *arguments: object) -> Any:
    """The function's one output, or a list of several. Handles may be passed as ints."""
    status, *outputs = getattr(api(), function)(*arguments)
    if status != 0:
        raise DriverError(int(status))
    return outputs[0] if len(outputs) == 1 else outputs


@contextlib.contextmanager
def ignoring(name: str) -> Iterator[None]:
    """Leave the block quietly if a call in it fails with this status."""
    try:
        yield
    except DriverError as error:
        if error.name != name:
            raise


def version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    number = call("cuDriverGetVersion")
    return number // 1000, number % 1000 // 10


def device_attribute(ordinal: int, name: str) -> int:
    """For a name such as "MULTIPROCESSOR_COUNT"."""
    attribute = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", attribute, call("cuDeviceGet", ordinal)))


def function_attribute(function: int, name: str) -> int:
    """For a name such as "NUM_REGS"."""
    attribute = getattr(api().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
    return int(call("cuFuncGetAttribute", attribute, function))


def primary_context(ordinal: int) -> int:
    """Starts the context, which then lasts as long as the process."""
    return int(call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", ordinal)))


@contextlib.contextmanager
def current(context: int) -> Iterator[None]:
    """Make `context` this thread's, and then restore the one that it had.

    A thread that had none keeps this one, because CuPy remembers that it saw a context here.
    """
    previous = int(call("cuCtxGetCurrent"))
    call("cuCtxSetCurrent", context)
    try:
        yield
    finally:
        if previous not in (0, context):
            api().cuCtxSetCurrent(previous)


@contextlib.contextmanager
def pushed(context: int) -> Iterator[None]:
    """Like `current`, but a thread that had no context has none again, and so keeps its device."""
    call("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        api().cuCtxPopCurrent()
