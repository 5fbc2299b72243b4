"""Finds the addresses that a CUDA graph holds."""

import contextlib
import ctypes
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from aiogpu._devices.cuda import driver
from aiogpu._devices.graphs import Range

_WORD = 8
# Counting parameters ends in a failed call, which compute-sanitizer would report as the user's bug.
_UNDER_SANITIZER = any(name.startswith("NV_SANITIZER") for name in os.environ)


Sizes = dict[int, list[int]]
"""Those of each kernel's parameters. It holds only while the kernels stay loaded."""


def words_in(graph: Any, sizes: Sizes) -> set[int]:
    """Every word that may be an address. A kernel's parameters have no types to go by."""
    return set(np.unique(np.frombuffer(b"".join(_parameters(graph, sizes)), np.uint64)).tolist())


def device_addresses(words: set[int], known: Sequence[Range]) -> list[int]:
    """Those that point into device memory, and into none of `known`."""
    found = np.array([each for each in words if 1 << 32 < each < 1 << 57], np.int64)
    for address, nbytes in known:
        found = found[(found < address) | (found > address + nbytes)]
    return [each for each in found.tolist() if not driver.api().cuMemGetAddressRange(each)[0]]


def _parameters(graph: Any, sizes: Sizes) -> Iterator[bytes]:
    kinds = driver.api().CUgraphNodeType
    _, count = driver.call("cuGraphGetNodes", graph, 0)
    for node in driver.call("cuGraphGetNodes", graph, count)[0] if count else ():
        # Drivers before 12.4 do not tell a kernel's parameters.
        with contextlib.suppress(driver.DriverError, RuntimeError):
            kind = driver.call("cuGraphNodeGetType", node)
            if kind == kinds.CU_GRAPH_NODE_TYPE_KERNEL:
                yield from _of_kernel(driver.call("cuGraphKernelNodeGetParams", node), sizes)
            elif kind == kinds.CU_GRAPH_NODE_TYPE_MEMCPY:
                copy = driver.call("cuGraphMemcpyNodeGetParams", node)
                yield np.array([int(copy.srcDevice), int(copy.dstDevice)], np.uint64).tobytes()
            elif kind == kinds.CU_GRAPH_NODE_TYPE_MEMSET:
                yield np.uint64(int(driver.call("cuGraphMemsetNodeGetParams", node).dst)).tobytes()
            elif kind == kinds.CU_GRAPH_NODE_TYPE_GRAPH:
                yield from _parameters(driver.call("cuGraphChildGraphNodeGetGraph", node), sizes)


def _of_kernel(launch: Any, known: Sizes) -> Iterator[bytes]:
    if (table := int(launch.kernelParams)) and not _UNDER_SANITIZER:
        function = int(launch.func)
        sizes = known[function] = known.get(function) or _parameter_sizes(function)
        places = (ctypes.c_void_p * len(sizes)).from_address(table)
        for place, size in zip(places, sizes, strict=True):
            yield ctypes.string_at(place, size // _WORD * _WORD)


def _parameter_sizes(function: int) -> list[int]:
    sizes: list[int] = []
    # An exception would leave our callers' frames, and their arrays, to the garbage collector.
    while not (found := driver.api().cuFuncGetParamInfo(function, len(sizes)))[0]:
        sizes.append(found[2])
    return sizes
