"""Finds the kernels and globals of a loaded `CUmodule`. Its context must be current."""

import math

from aiogpu._devices.cuda import driver


def _can_introspect() -> bool:
    return driver.version() >= (12, 4)


def find_function(module: int, symbol: str) -> int | None:
    """The function, fully loaded: left lazy, its first launch would wait for running kernels."""
    with driver.ignoring("CUDA_ERROR_NOT_FOUND"):
        function = int(driver.call("cuModuleGetFunction", module, symbol.encode()))
        if _can_introspect():
            driver.call("cuFuncLoad", function)
        return function
    return None


def find_global(module: int, symbol: str) -> tuple[int, int] | None:
    """Its address and size."""
    with driver.ignoring("CUDA_ERROR_NOT_FOUND"):
        address, size = driver.call("cuModuleGetGlobal", module, symbol.encode())
        return int(address), size
    return None


def kernel_symbols(module: int) -> list[str] | None:
    """None with a driver older than CUDA 12.4."""
    if not _can_introspect():
        return None
    count = driver.call("cuModuleGetFunctionCount", module)
    functions = driver.call("cuModuleEnumerateFunctions", count, module) if count else []
    for function in functions:
        driver.call("cuFuncLoad", function)
    return [driver.call("cuFuncGetName", function).decode() for function in functions]


def parameter_sizes(function: int, most: float = math.inf) -> list[int] | None:
    """None with a driver older than CUDA 12.4."""
    if not _can_introspect():
        return None
    sizes: list[int] = []
    with driver.ignoring("CUDA_ERROR_INVALID_VALUE"):  # past the last parameter
        while len(sizes) < most:
            sizes.append(driver.call("cuFuncGetParamInfo", function, len(sizes))[1])
    return sizes
