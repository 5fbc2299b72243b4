"""Finds the CUDA packages that the `cu12` and `cu13` extras install, or says how to get them."""

import contextlib
import ctypes
import functools
import importlib
import importlib.metadata
import importlib.util
import os
import re
from pathlib import Path
from typing import Any

from aiogpu._errors import AiogpuError
from aiogpu._third_party import cupy_internals

C_HEADERS = Path(__file__).parent / "c_headers"
"""What device code can use of <stdint.h>, <math.h> and their like, on either device."""
_CCCL_OVERRIDES = Path(__file__).parent / "cccl_overrides"

LIBRARIES = ("cublas", "cufft", "curand", "cusolver", "cusparse")
"""What the `libs` extra installs. CuPy loads each at its first use."""
# In the words of the dynamic linker and of cuda.pathfinder.
_LIBRARY = rf"lib({'|'.join(LIBRARIES)})\w*\.so"
_MISSING_LIBRARY = re.compile(rf'{_LIBRARY}[.\d]*: cannot open|Failure finding "{_LIBRARY}')


class MissingPackage(AiogpuError):
    """CuPy, cuda.bindings or NVRTC is not installed."""


def extras(major: int) -> str:
    """The parts of the cuda-toolkit package that hold NVRTC and CUDA's headers."""
    return "nvrtc,cudart," + ("nvcc" if major == 12 else "crt")


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def installed_cupys() -> list[str]:
    return list(filter(installed_version, ("cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x")))


def suitable_major() -> int:
    """The CUDA that suits the driver and cuda-bindings, whose version PyTorch pins."""
    driver = ctypes.c_int(13000)
    with contextlib.suppress(OSError):  # this call does not start CUDA
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))
    bindings = installed_version("cuda-bindings") or ""
    return 12 if 0 < driver.value < 13000 or bindings.startswith("12.") else 13


def install_advice(major: int | None = None) -> str:
    major, cupys = major or suitable_major(), installed_cupys()
    # They share one folder, so removing either breaks the other.
    clashes = set(cupys) - {f"cupy-cuda{major}x"}
    first = f"`pip uninstall {' '.join(cupys)}`, then " if clashes else ""
    advice = (
        f'run {first}`pip install ".[cu{major}]"` in a clone of aiogpu, or `pip install '
        f'cupy-cuda{major}x "cuda-bindings=={major}.*" "cuda-toolkit[{extras(major)}]=={major}.*"`.'
    )
    if major == 12 and installed_version("torch"):
        advice += " PyTorch must be a build for CUDA 12, which PyPI's is not from 2.11 on."
    return advice


def libraries_advice() -> str:
    major = suitable_major()
    return (
        f'To get the libraries that CuPy calls, run `pip install ".[cu{major},libs]"` in a clone '
        f'of aiogpu, or `pip install "cuda-toolkit[{",".join(LIBRARIES)}]=={major}.*"`.'
    )


def lacks_library(error: BaseException) -> bool:
    """Which of these CuPy raises depends on the library, and on CuPy's version."""
    kinds = ImportError, OSError, RuntimeError
    return isinstance(error, kinds) and any(
        isinstance(each, str) and _MISSING_LIBRARY.search(each) for each in error.args
    )


def missing_libraries() -> list[str]:
    """Loads the others."""
    missing = []
    for name in LIBRARIES:
        try:
            _pathfinder().load_nvidia_dynamic_lib(name)
        except (OSError, RuntimeError):
            missing.append(name)
    return missing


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
