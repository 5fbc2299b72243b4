"""Asks the driver for a loaded kernel's limits, and raises those that must be opted in to."""

import bisect
import contextlib
import functools

from aiogpu._devices.cuda import driver
from aiogpu._devices.loader import DeviceProperties
from aiogpu._program.function import WARP, Function, Residency
from aiogpu._program.signature import Signature

# In order of preference. 256 suits most kernels, so another must give more occupancy to win.
_BLOCK_SIZES = (256, 128, 512, 1024, 64, 32)
# The most on any GPU. On one that allows fewer, the driver refuses the launch.
_MAX_CLUSTER = 16
# For each thread that the GPU can hold, so 4 GiB on an H100. More waits for a launch that needs it.
_MOST_LOCAL_BYTES_AT_LOAD = 16 * 1024


def describe_function(
    handle: int, signature: Signature, owner: object, context: int, device: DeviceProperties
) -> Function:
    """`context` must be current."""
    attribute = functools.partial(driver.function_attribute, handle)

    def resident_threads(block: int) -> int:
        return block * _blocks_per_multiprocessor(handle, block, 0)

    max_threads = attribute("MAX_THREADS_PER_BLOCK")
    static_shared = attribute("SHARED_SIZE_BYTES")
    _opt_in(handle, "MAX_DYNAMIC_SHARED_SIZE_BYTES", device.max_shared_per_block - static_shared)
    max_cluster, cluster = 1, None
    if device.compute_capability >= (9, 0):
        _opt_in(handle, "NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
        x, y, z = (attribute(f"REQUIRED_CLUSTER_{axis}") for axis in ("WIDTH", "HEIGHT", "DEPTH"))
        max_cluster, cluster = _MAX_CLUSTER, (x, y, z) if x else None
    blocks = [block for block in _BLOCK_SIZES if block <= max_threads] or [max_threads]
    best_block = max(blocks, key=resident_threads)
    ordinal = int(driver.call("cuCtxGetDevice"))
    capacity = driver.device_attribute(ordinal, "MAX_THREADS_PER_MULTIPROCESSOR")
    local_bytes = attribute("LOCAL_SIZE_BYTES")
    _reserve_local_memory(local_bytes)
    return Function(
        handle=handle,
        signature=signature,
        max_threads=max_threads,
        best_block=best_block,
        occupancy=resident_threads(best_block) / capacity,
        registers=attribute("NUM_REGS"),
        static_shared=static_shared,
        max_dynamic_shared=attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES"),
        local_bytes=local_bytes,
        owner=owner,
        residency=functools.cache(lambda: _measure_residency(handle, context, device)),
        max_cluster=max_cluster,
        cluster=cluster,
    )


def _opt_in(function: int, name: str, value: int) -> None:
    """If the driver refuses, the old limit stays."""
    attribute = getattr(driver.api().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
    with contextlib.suppress(driver.DriverError):
        driver.call("cuFuncSetAttribute", function, attribute, value)


def _reserve_local_memory(nbytes: int) -> None:
    """Else the first launch would, which waits for running kernels and holds up all others."""
    stack = driver.api().CUlimit.CU_LIMIT_STACK_SIZE
    if 0 < nbytes <= _MOST_LOCAL_BYTES_AT_LOAD and nbytes > driver.call("cuCtxGetLimit", stack):
        with contextlib.suppress(driver.DriverError):  # the launch will report it
            driver.call("cuCtxSetLimit", stack, nbytes)


def _measure_residency(function: int, context: int, device: DeviceProperties) -> Residency:
    """A table, so that the event loop can check a grid without calling the driver."""

    def most_shared(blocks: int) -> int:
        def is_too_much(shared: int) -> bool:
            return _blocks_per_multiprocessor(function, 1, shared) < blocks

        return bisect.bisect_left(range(max_shared + 1), True, key=is_too_much) - 1

    with driver.current(context):
        max_shared = driver.function_attribute(function, "MAX_DYNAMIC_SHARED_SIZE_BYTES")
        sizes = range(1, driver.function_attribute(function, "MAX_THREADS_PER_BLOCK") + 1, WARP)
        by_warps = tuple(_blocks_per_multiprocessor(function, threads, 0) for threads in sizes)
        by_blocks = tuple(most_shared(blocks) for blocks in range(1, by_warps[0] + 1))
    return Residency(device.multiprocessors, by_warps, by_blocks)


def _blocks_per_multiprocessor(function: int, threads: int, shared: int) -> int:
    name = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
    return int(driver.call(name, function, threads, shared))
