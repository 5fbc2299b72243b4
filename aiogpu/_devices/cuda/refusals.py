"""Explains why the driver would not load a module."""

import re

from aiogpu._devices.cuda import libcuda
from aiogpu._errors import AiogpuError, CompileError, DeviceFault
from aiogpu._program.compiling.ahead_of_time import runs_on
from aiogpu._program.source import Image

_NO_BINARY_FOR_GPU, _UNSUPPORTED_PTX_VERSION = 209, 222
# After these, the context fails every call.
_FAULTS = {214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719}
_REMEDIES = {
    2: "Free some device memory and try again.",
    46: "Another process has the device to itself. Stop it, or choose another device.",
    200: "The code is damaged, or was built by a newer CUDA than the driver's. Build it again.",
    218: "Correct the PTX.",
    221: "The driver's PTX compiler is missing. Reinstall the driver, or load a cubin.",
    301: "Check the path.",
    libcuda.ERROR_NOT_FOUND: 'Check the name. CuPy finds a plain name only if it is extern "C".',
}


def explain_refusal(
    name: str, error: libcuda.DriverError, image: Image | None = None, chip: int = 0
) -> AiogpuError:
    """The error to raise. With an `image`, the device's context must be current."""
    if error.status in _FAULTS:
        return DeviceFault(
            f"Cannot load {name}: an earlier kernel broke the device ({error}). "
            "Restart the process."
        )
    log = "" if image is None else libcuda.jit_log(image.data)
    if error.status == _UNSUPPORTED_PTX_VERSION or "Unsupported .version" in log:
        stated = (
            re.search(rb"^\s*\.version\s+([\d.]+)", image.data, re.MULTILINE) if image else None
        )
        number = f" (version {stated[1].decode()})" if stated else ""
        major, minor = libcuda.version()
        reason = (
            f"its PTX{number} is newer than the driver, which supports CUDA {major}.{minor}. "
            f"Update the driver, or build it with CUDA {major}.{minor} or older."
        )
    elif image is not None and not runs_on(image, chip):
        reason = (
            f"it was built for {image.arch}, but this GPU is sm_{chip}. "
            f"Build it for sm_{chip}, or load its source."
        )
    elif error.status == _NO_BINARY_FOR_GPU and (image is None or image.kind != "ptx"):
        this = f"sm_{chip}" if chip else "this GPU"
        reason = f"it holds no code for {this}. Build it for {this}, or include PTX."
    else:
        remedy = _REMEDIES.get(error.status, "Check that the code was built for this GPU.")
        reason = f"the driver refused it ({error}). {remedy}"
    return CompileError(f"Cannot load {name}: {reason}", log)
