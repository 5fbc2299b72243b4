"""Finds out whether there is a GPU, and what is missing if it cannot be used."""

import glob
import os
from pathlib import Path
from typing import Any

from aiogpu._devices.cuda import libcuda
from aiogpu._devices.loader import DeviceProperties
from aiogpu._errors import AiogpuError
from aiogpu._program.compiling.ahead_of_time import NoCompiler

# A discrete GPU, a Jetson, and the Windows Subsystem for Linux.
_DEVICE_FILES = ("dev/nvidia[0-9]*", "dev/nvgpu", "dev/nvhost-gpu", "usr/lib/wsl/lib/libcuda.so.1")
_CONTAINER_FILES = (".dockerenv", "run/.containerenv")
_CONTAINER_VARIABLES = ("container", "KUBERNETES_SERVICE_HOST")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_OR_CPU = 'To run without a GPU, use device="cpu" or set AIOGPU_DEVICE=cpu.'

_FORKED = (
    "CUDA was started before this process was forked, and a child cannot use it. Open runtimes "
    'only after the fork, or use the "spawn" start method.'
)
_STUB = "libcuda.so.1 is the toolkit's stub. Take its directory out of LD_LIBRARY_PATH."
_MISMATCH = "The driver's library and kernel module differ in version. Reboot, or reinstall it."
_START_FAILURES = {3: _FORKED, 34: _STUB, 803: _MISMATCH, 804: _MISMATCH}
_NO_DEVICE = 100

_started_in: int | None = None


def gpu_present(root: Path = Path("/")) -> bool:
    """Whether this process can see NVIDIA hardware, usable or not. Does not start CUDA."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.split(",")[0].strip() in ("", "-1", "NoDevFiles"):
        return False
    if any(glob.glob(pattern, root_dir=root) for pattern in _DEVICE_FILES):
        return True
    # A container sees its host's PCI devices, including those that it was not given.
    if any((root / name).exists() for name in _CONTAINER_FILES):
        return False
    if any(name in os.environ for name in _CONTAINER_VARIABLES):
        return False
    return any(map(_is_nvidia_gpu, root.glob("sys/bus/pci/devices/*")))


def require_cuda(ordinal: int) -> None:
    """Start CUDA and import CuPy, or raise an error that says what to install or do."""
    count = start_driver()
    if not 0 <= ordinal < count:
        raise AiogpuError(
            f"There is no device cuda:{ordinal}: this process sees {count}, numbered from 0. "
            "Choose another, or check CUDA_VISIBLE_DEVICES."
        )
    nvrtc = import_nvrtc()
    built_for, driver = nvrtc.getVersion()[0], libcuda.version()
    if built_for > driver[0]:
        raise AiogpuError(
            f"CuPy is built for CUDA {built_for}, but the driver supports only CUDA {driver[0]}."
            f"{driver[1]}. Update the driver, or uninstall cupy-cuda{built_for}x and "
            f"{install_advice(12)}"
        )
    device = read_properties(ordinal)
    major, minor = device.compute_capability
    if 10 * major + minor < min(nvrtc.getSupportedArchs()):
        raise AiogpuError(
            f"CUDA {built_for} cannot compile for the {device.name} (sm_{major}{minor}). "
            + (f"Uninstall CuPy and {install_advice(12)}" if built_for > 12 else _OR_CPU)
        )


def start_driver() -> int:
    """Start the driver and return the number of devices."""
    global _started_in
    if _started_in not in (None, os.getpid()):
        raise AiogpuError(_FORKED)
    try:
        libcuda.call("cuInit", 0)
        _started_in = os.getpid()
        count, version = libcuda.query("cuDeviceGetCount"), libcuda.version()
    except OSError as error:
        raise AiogpuError(
            "The NVIDIA driver (libcuda.so.1) was not found. Install it, or start the container "
            f"with --gpus all. {_OR_CPU}"
        ) from error
    except libcuda.DriverError as error:
        if error.status == _NO_DEVICE:
            remedy = f"Check nvidia-smi and CUDA_VISIBLE_DEVICES. {_OR_CPU}"
        else:
            remedy = _START_FAILURES.get(error.status, f"Check nvidia-smi. {_OR_CPU}")
        raise AiogpuError(f"Cannot start CUDA ({error}). {remedy}") from error
    if version[0] < 12:
        raise AiogpuError(
            f"The driver supports only CUDA {version[0]}.{version[1]}. Update it to one for "
            f"CUDA 12 or later. {_OR_CPU}"
        )
    return count


def import_nvrtc() -> Any:
    """CuPy's NVRTC binding, with the library loaded."""
    try:
        import cupy
    except ImportError as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        problem = "is not installed" if absent else f"cannot be imported ({str(error).strip()})"
        raise NoCompiler(f"CuPy {problem}. To get it, {install_advice()}") from error
    if int(cupy.__version__.split(".")[0]) < 14:
        raise NoCompiler(f"CuPy {cupy.__version__} is too old. Upgrade it: {install_advice()}")
    try:
        cupy.cuda.nvrtc.getVersion()
    except (ImportError, OSError, RuntimeError) as error:
        major = cupy.cuda.runtime.runtimeGetVersion() // 1000
        raise NoCompiler(f"NVRTC was not found. To get it, {install_advice(major)}") from error
    return cupy.cuda.nvrtc


def install_advice(major: int = 12) -> str:
    return (
        f'run `pip install ".[cu{major}]"` in a clone of aiogpu, or `pip install '
        f'cupy-cuda{major}x "cuda-toolkit[nvrtc,cudart]=={major}.*"`.'
    )


def read_properties(ordinal: int) -> DeviceProperties:
    """Needs a started driver, but no context."""
    device = libcuda.query("cuDeviceGet", ordinal)

    def attribute(number: int) -> int:
        return libcuda.query("cuDeviceGetAttribute", number, device)

    # The numbers are CUdevice_attribute values.
    return DeviceProperties(
        name=libcuda.device_name(device),
        multiprocessors=attribute(16),
        total_memory=libcuda.total_memory(device),
        compute_capability=(attribute(75), attribute(76)),
        max_threads_per_block=attribute(1),
        max_block=(attribute(2), attribute(3), attribute(4)),
        max_grid=(attribute(5), attribute(6), attribute(7)),
        max_shared_per_block=max(attribute(8), attribute(97)),
    )


def _is_nvidia_gpu(device: Path) -> bool:
    try:
        vendor, kind = (device / "vendor").read_text(), (device / "class").read_text()
    except OSError:
        return False
    return vendor.strip() == _NVIDIA and kind.startswith(_DISPLAY_CLASS)
