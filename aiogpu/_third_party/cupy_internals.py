"""What we use of CuPy beyond its documented API. Importing this does not import CuPy.

The native binder also reads `ndarray._c_contiguous`.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from aiogpu._errors import AiogpuError

_CUBLAS = "cupy_backends.cuda.libs.cublas"
# All that matmul, dot, einsum and asfortranarray call. They look these up at each call.
_PRODUCTS = (
    *("gemmEx", "gemmBatchedEx", "gemmStridedBatchedEx", "sgeam", "dgeam"),
    *(f"{letter}gemm{form}Batched" for letter in "sdcz" for form in ("", "Strided")),
)
# CuPy may give a batched routine a data type, which cuBLAS's C++ header makes a compute type.
_COMPUTE_TYPES = {0: 68, 4: 68, 1: 70, 5: 70}  # real and complex, of 32 and of 64 bits


def header_directories(package: Path) -> list[Path]:
    """CuPy's own headers and its copies of CUB, Thrust and libcu++, given its package's folder."""
    bundled = package / "_core" / "include"
    found = [*(bundled / "cupy/_cccl" / part for part in ("cub", "thrust", "libcudacxx")), bundled]
    for directory in found:
        if not directory.is_dir():
            raise AiogpuError(f"This CuPy has no headers in {directory}. Install CuPy 14.")
    return found


def prepare_thread() -> None:
    """Have CuPy do now what it does before a thread's first launch or load.

    It asks the driver for the free memory, with the GIL held.
    """
    import cupy

    cupy.cuda.device.from_pointer(0)


def take_module(raw_module: Any) -> int:
    """Load a `RawModule`, and take over its `CUmodule`, which CuPy would never unload."""
    loaded = raw_module.module
    handle: int = loaded.ptr
    loaded.ptr = 0
    return handle


def raw_settings(raw: Any) -> tuple[Any, ...]:
    """The arguments of the `RawModule` that a `RawKernel` or a `RawModule` gets its code from.

    They are in the order of its constructor. Some can be read only from what is pickled.
    """
    if hasattr(raw, "get_function"):
        _, _, _, _, jitify, _, expressions, _, translate = raw.__reduce__()[2]  # sorted by name
    else:
        state = raw.__getstate__()
        jitify, translate = state["jitify"], state["translate_cucomplex"]
        expressions = state["name_expressions"]
    code = (raw.code, raw.file_path, raw.options, raw.backend)
    return *code, translate, raw.enable_cooperative_groups, expressions, jitify or None


def wrap_array_constructor(wrapper: Callable[..., Any]) -> None:
    """Sends `array`, `asarray` and `asanyarray` to `wrapper`, as `_wrap` describes."""
    _wrap(sys.modules["cupy._core"], "array", wrapper)


def wrap_products(wrapper: Callable[..., None]) -> None:
    """CuPy refuses all of cuBLAS in a capture, only because it does not check the conditions."""
    for name in _PRODUCTS:
        if hasattr(module := sys.modules.get(_CUBLAS), name):
            _wrap(module, name, wrapper)


def wrap_choice_of_nvmath(wrapper: Callable[..., bool]) -> None:
    """From 14.3, CuPy leaves its FFTs to nvmath, except in a capture."""
    if hasattr(module := sys.modules["cupy.fft._fft"], "_use_nvmath"):
        _wrap(module, "_use_nvmath", wrapper)


def new_cublas_handle() -> int:
    return int(sys.modules[_CUBLAS].create())


def call_cublas(name: str, *arguments: int) -> None:
    """A routine as CuPy's binding names and takes it, without that binding's refusal."""
    if name.endswith("BatchedEx"):
        *first, compute_type, algorithm = arguments
        arguments = (*first, _COMPUTE_TYPES.get(compute_type, compute_type), algorithm)
    symbol = f"cublas{name[0].upper()}{name[1:]}" + ("_v2" if name.startswith("set") else "")
    # Each argument is an integer or a pointer, and so has a register or 8 bytes of the stack.
    if status := getattr(_cublas_library(), symbol)(*map(ctypes.c_int64, arguments)):
        raise sys.modules[_CUBLAS].CUBLASError(status)


@functools.cache
def _cublas_library() -> ctypes.CDLL:
    pathfinder = sys.modules["cuda.pathfinder"]
    return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)  # as CuPy finds it


def _wrap(module: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """For good, and only once. `wrapper` gets the name and the original before the arguments."""
    if not isinstance(original := getattr(module, name), functools.partial):
        setattr(module, name, functools.partial(wrapper, name, original))
