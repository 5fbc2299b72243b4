"""CuPy's uploads and matrix products, which it refuses to record, and its choice of FFTs."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from aiogpu._libraries.interception.invocation import current
from aiogpu._third_party import cupy_internals

# What cuBLAS recommends for the newest GPUs. Without one it would allocate inside the graph.
_WORKSPACE_BYTES = 32 << 20


def install() -> None:
    """Before each call, since CuPy loads cuBLAS when it first needs it."""
    cupy_internals.wrap_array_constructor(_array)
    cupy_internals.wrap_products(_product)
    cupy_internals.wrap_choice_of_nvmath(_uses_nvmath)


def _uses_nvmath(_: str, original: Callable[[], bool]) -> bool:
    """A warm-up must make the plan that the recording will use."""
    return (current.invocation is None or current.invocation.warm_ups is None) and original()


def _array(_: str, original: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Any:
    invocation = current.invocation
    if invocation is None or invocation.warm_ups is None or not _is_on_host(value):
        return original(value, *args, **kwargs)
    host = np.asarray(value, args[0] if args else kwargs.get("dtype"))
    if invocation.graph is None:
        invocation.note("upload", host)
        return original(value, *args, **kwargs).copy()  # which compiles the kernel for below
    # A copy, since the function may write to it. To block would spoil the recording.
    return original(invocation.hoist(host).copy(), *args[:5], **kwargs | {"blocking": False})


def _is_on_host(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_on_host, value))
    return isinstance(value, np.ndarray | np.generic | int | float | complex | range)


def _product(name: str, original: Callable[..., None], *args: int) -> None:
    if current.invocation is None or current.invocation.warm_ups is None:
        return original(*args)
    cupy = sys.modules["cupy"]
    handle = _handle(stream := cupy.cuda.get_current_stream().ptr)
    workspace = cupy.cuda.alloc(_WORKSPACE_BYTES)  # a temporary of the graph, like any other
    cupy_internals.call_cublas("setStream", handle, stream)
    cupy_internals.call_cublas("setWorkspace", handle, workspace.ptr, _WORKSPACE_BYTES)
    return cupy_internals.call_cublas(name, handle, *args[1:])


@functools.cache  # made in a warm-up on a replica's stream, which lasts as long as the process
def _handle(stream: int) -> int:
    return cupy_internals.new_cublas_handle()
