"""The driver calls that loading needs. ctypes releases the GIL in each, since any can block."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p

ERROR_INVALID_VALUE = 1
ERROR_NOT_FOUND = 500

_JIT_ERROR_LOG_BUFFER, _JIT_ERROR_LOG_BUFFER_SIZE = 5, 6


class DriverError(Exception):
    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status

    def __str__(self) -> str:
        name = c_char_p()
        library().cuGetErrorName(self.status, byref(name))
        return name.value.decode() if name.value else f"CUDA error {self.status}"


@functools.cache
def library() -> ctypes.CDLL:
    """Raises OSError where there is no driver."""
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: object) -> None:
    """A plain int is passed as a C int, so wrap handles and sizes in their ctypes."""
    if status := getattr(library(), name)(*arguments):
        raise DriverError(status)


def query(name: str, *arguments: object) -> int:
    """Call a function whose first parameter receives an int."""
    result = c_int()
    call(name, byref(result), *arguments)
    return result.value


def version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    number = query("cuDriverGetVersion")
    return number // 1000, number % 1000 // 10


def device_name(device: int) -> str:
    name = ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), device)
    return name.value.decode(errors="replace")


def total_memory(device: int) -> int:
    size = c_size_t()
    call("cuDeviceTotalMem_v2", byref(size), device)
    return size.value


def retain_primary_context(device: int) -> int:
    context = c_void_p()
    call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context.value or 0


@contextlib.contextmanager
def current(context: int) -> Iterator[None]:
    """Make `context` this thread's, and then restore the one that it had.

    A thread that had none keeps this one, because CuPy remembers that it saw a context here.
    """
    previous = c_void_p()
    call("cuCtxGetCurrent", byref(previous))
    call("cuCtxSetCurrent", c_void_p(context))
    try:
        yield
    finally:
        if previous.value not in (None, context):
            library().cuCtxSetCurrent(previous)


@contextlib.contextmanager
def pushed(context: int) -> Iterator[None]:
    """Like `current`, but a thread that had no context has none again, and so keeps its device."""
    call("cuCtxPushCurrent_v2", c_void_p(context))
    try:
        yield
    finally:
        library().cuCtxPopCurrent_v2(byref(c_void_p()))


def jit_log(image: bytes) -> str:
    """Load an image that is known to fail, for the log that CuPy does not keep."""
    log = ctypes.create_string_buffer(1 << 16)
    options = (c_int * 2)(_JIT_ERROR_LOG_BUFFER, _JIT_ERROR_LOG_BUFFER_SIZE)
    values = (c_void_p * 2)(ctypes.addressof(log), len(log) - 1)
    module = c_void_p()
    if not library().cuModuleLoadDataEx(byref(module), c_char_p(image), 2, options, values):
        library().cuModuleUnload(module)
    return log.value.decode(errors="replace").strip()


def get_function(module: int, symbol: str) -> int | None:
    """The function, fully loaded: left lazy, its first launch would wait for running kernels."""
    function = c_void_p()
    status = library().cuModuleGetFunction(byref(function), c_void_p(module), symbol.encode())
    if status == ERROR_NOT_FOUND:
        return None
    if status:
        raise DriverError(status)
    if hasattr(library(), "cuFuncLoad"):
        call("cuFuncLoad", function)
    return function.value


def get_global(module: int, symbol: str) -> tuple[int, int] | None:
    address, size = ctypes.c_uint64(), c_size_t()
    status = library().cuModuleGetGlobal_v2(
        byref(address), byref(size), c_void_p(module), symbol.encode()
    )
    if status == ERROR_NOT_FOUND:
        return None
    if status:
        raise DriverError(status)
    return address.value, size.value


def list_symbols(module: int) -> list[str] | None:
    """The symbols of a module's kernels, or None with a driver older than CUDA 12.4."""
    if not hasattr(library(), "cuModuleEnumerateFunctions"):
        return None
    count = query("cuModuleGetFunctionCount", c_void_p(module))
    functions = (c_void_p * count)()
    if count:
        call("cuModuleEnumerateFunctions", functions, c_uint(count), c_void_p(module))
    symbols = []
    for function in functions:
        symbol = c_char_p()
        call("cuFuncLoad", c_void_p(function))
        call("cuFuncGetName", byref(symbol), c_void_p(function))
        symbols.append((symbol.value or b"").decode())
    return symbols


def parameter_sizes(function: int) -> list[int] | None:
    """None with a driver older than CUDA 12.4."""
    if not hasattr(library(), "cuFuncGetParamInfo"):
        return None
    sizes: list[int] = []
    offset, size = c_size_t(), c_size_t()
    while True:
        status = library().cuFuncGetParamInfo(
            c_void_p(function), c_size_t(len(sizes)), byref(offset), byref(size)
        )
        if status == ERROR_INVALID_VALUE:  # past the last one
            return sizes
        if status:
            raise DriverError(status)
        sizes.append(size.value)
