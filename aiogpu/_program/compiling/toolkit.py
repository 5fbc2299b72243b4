"""Finds the CUDA packages that the `cu12` and `cu13` extras install, or says how to get them."""

import functools
import importlib
import importlib.util
import os
from pathlib import Path
from typing import Any

from aiogpu._errors import AiogpuError
from aiogpu._third_party import cupy_internals

C_HEADERS = Path(__file__).parent / "c_headers"
"""What device code can use of <stdint.h>, <math.h> and their like, on either device."""
_CCCL_OVERRIDES = Path(__file__).parent / "cccl_overrides"


class MissingPackage(AiogpuError):
    """CuPy, cuda.bindings or NVRTC is not installed."""


def extras(major: int) -> str:
    """The parts of the cuda-toolkit package that hold NVRTC and CUDA's headers."""
    return "nvrtc,cudart," + ("nvcc" if major == 12 else "crt")


def install_advice(major: int = 12) -> str:
    return (
        f'run `pip install ".[cu{major}]"` in a clone of aiogpu, or `pip install '
        f'cupy-cuda{major}x "cuda-bindings=={major}.*" "cuda-toolkit[{extras(major)}]=={major}.*"`.'
    )


def import_binding(name: str) -> Any:
    """`cuda.bindings.driver` or `cuda.bindings.nvrtc`."""
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise MissingPackage(
            f"cuda.bindings cannot be imported ({error}). To get it, {install_advice()}"
        ) from error


def cupy_directory() -> Path:
    """Found without importing CuPy, which takes a second and makes a folder in the user's home."""
    spec = importlib.util.find_spec("cupy")
    if spec is None or spec.origin is None:
        raise MissingPackage(f"CuPy is not installed. To get it, {install_advice()}")
    return Path(spec.origin).parent


@functools.cache
def cuda_headers() -> str | None:
    """The directory of cuda_fp16.h and its like, found as CuPy finds it."""
    directory: str | None = _pathfinder().find_nvidia_header_directory("cudart")
    return directory


@functools.cache
def include_dirs() -> tuple[str, ...]:
    """What NVRTC searches after the user's own directories."""
    # CUDA 12's wheels keep a part of <mma.h> with nvcc.
    nvcc = _pathfinder().find_nvidia_header_directory("nvcc")
    bundled = cupy_internals.header_directories(cupy_directory())
    found = (C_HEADERS, _CCCL_OVERRIDES, *bundled, cuda_headers(), nvcc)
    return tuple(str(path) for path in found if path is not None)


@functools.cache
def fingerprint() -> tuple[object, ...]:
    """Changes with NVRTC or its headers. A patch release keeps NVRTC's version number."""
    paths = [_pathfinder().load_nvidia_dynamic_lib("nvrtc").abs_path, *include_dirs()]
    paths += sorted([*C_HEADERS.iterdir(), *_CCCL_OVERRIDES.rglob("*")])
    return tuple((str(path), os.stat(path).st_mtime_ns) for path in paths if path)


def _pathfinder() -> Any:
    return importlib.import_module("cuda.pathfinder")
