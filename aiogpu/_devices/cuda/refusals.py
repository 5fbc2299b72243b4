"""Explains why the driver would not load a module."""

import contextlib
import re

from aiogpu._devices.cuda import driver
from aiogpu._errors import AiogpuError, CompileError, DeviceFault
from aiogpu._program.compiling.arch import runs_on
from aiogpu._program.source import Image
from aiogpu._pump import is_cuda_fault

_LOG_BYTES = 1 << 16
_REMEDIES = {
    "CUDA_ERROR_OUT_OF_MEMORY": "Free some device memory and try again.",
    "CUDA_ERROR_DEVICE_UNAVAILABLE": (
        "Another process has the device to itself. Stop it, or choose another device."
    ),
    "CUDA_ERROR_INVALID_IMAGE": (
        "The code is damaged, or was built by a newer CUDA than the driver's. Build it again."
    ),
    "CUDA_ERROR_INVALID_PTX": "Correct the PTX.",
    "CUDA_ERROR_JIT_COMPILER_NOT_FOUND": (
        "The driver's PTX compiler is missing. Reinstall the driver, or load a cubin."
    ),
    "CUDA_ERROR_FILE_NOT_FOUND": "Check the path.",
    "CUDA_ERROR_NOT_FOUND": 'Check the name. CuPy finds a plain name only if it is extern "C".',
}


def explain_refusal(
    name: str, error: driver.DriverError, image: Image | None = None, chip: int = 0
) -> AiogpuError:
    """The error to raise. With an `image`, the device's context must be current."""
    if is_cuda_fault(error.status):
        return DeviceFault(
            f"Cannot load {name}: an earlier kernel broke the device ({error}). "
            "Restart the process."
        )
    log = "" if image is None else _jit_log(image.data)
    if error.name == "CUDA_ERROR_UNSUPPORTED_PTX_VERSION" or "Unsupported .version" in log:
        stated = (
            re.search(rb"^\s*\.version\s+([\d.]+)", image.data, re.MULTILINE) if image else None
        )
        number = f" (version {stated[1].decode()})" if stated else ""
        major, minor = driver.version()
        reason = (
            f"its PTX{number} is newer than the driver, which supports CUDA {major}.{minor}. "
            f"Update the driver, or build it with CUDA {major}.{minor} or older."
        )
    elif image is not None and not runs_on(image, chip):
        reason = (
            f"it was built for {image.arch}, but this GPU is sm_{chip}. "
            f"Build it for sm_{chip}, or load its source."
        )
    elif error.name == "CUDA_ERROR_NO_BINARY_FOR_GPU" and (image is None or image.kind != "ptx"):
        this = f"sm_{chip}" if chip else "this GPU"
        reason = f"it holds no code for {this}. Build it for {this}, or include PTX."
    else:
        remedy = _REMEDIES.get(error.name, "Check that the code was built for this GPU.")
        reason = f"the driver refused it ({error}). {remedy}"
    return CompileError(f"Cannot load {name}: {reason}", log)


def _jit_log(image: bytes) -> str:
    """Load an image that is known to fail, for the log that CuPy does not keep."""
    log, option = bytearray(_LOG_BYTES), driver.api().CUjit_option
    options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
    with contextlib.suppress(driver.DriverError):
        loaded = driver.call("cuModuleLoadDataEx", image, 2, options, [log, len(log)])
        driver.call("cuModuleUnload", loaded)
    return log.partition(b"\0")[0].decode(errors="replace").strip()
