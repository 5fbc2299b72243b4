"""Finds out whether there is a GPU, and what is missing if it cannot be used."""

import functools
import glob
import importlib.util
import os
from pathlib import Path

from aiogpu._devices.cuda import driver
from aiogpu._devices.loader import DeviceProperties
from aiogpu._errors import AiogpuError
from aiogpu._program.compiling import nvrtc
from aiogpu._program.compiling.toolkit import MissingPackage, install_advice

# A discrete GPU, a Jetson, and the Windows Subsystem for Linux.
_DEVICE_FILES = ("dev/nvidia[0-9]*", "dev/nvgpu", "dev/nvhost-gpu", "usr/lib/wsl/lib/libcuda.so.1")
# A container on WSL2 gets /dev/dxg, which any vendor's GPU has, and the driver somewhere in here.
_WSL_DEVICE, _WSL_DRIVER = "dev/dxg", "usr/lib/wsl/drivers/*/libcuda.so*"
_CONTAINER_FILES = (".dockerenv", "run/.containerenv")
_CONTAINER_VARIABLES = ("container", "KUBERNETES_SERVICE_HOST")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_OR_CPU = 'To run without a GPU, use device="cpu" or set AIOGPU_DEVICE=cpu.'

_NO_GPU = (
    "No NVIDIA GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES, and start a container "
    f"with --gpus all. {_OR_CPU}"
)
_FORKED = (
    "CUDA was started before this process was forked, and a child cannot use it. Open runtimes "
    'only after the fork, or use the "spawn" start method.'
)
_STUB = "libcuda.so.1 is the toolkit's stub. Take its directory out of LD_LIBRARY_PATH."
_MISMATCH = "The driver's library and kernel module differ in version. Reboot, or reinstall it."
_START_FAILURES = {
    "CUDA_ERROR_NOT_INITIALIZED": _FORKED,
    "CUDA_ERROR_STUB_LIBRARY": _STUB,
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": _MISMATCH,
    "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE": _MISMATCH,
    "CUDA_ERROR_NO_DEVICE": f"Check nvidia-smi and CUDA_VISIBLE_DEVICES. {_OR_CPU}",
}

_started_in: int | None = None


def gpu_present(root: Path = Path("/")) -> bool:
    """Whether this process can see NVIDIA hardware, usable or not. Does not start CUDA."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.split(",")[0].strip() in ("", "-1", "NoDevFiles"):
        return False
    if any(glob.glob(pattern, root_dir=root) for pattern in _DEVICE_FILES):
        return True
    if (root / _WSL_DEVICE).exists() and glob.glob(_WSL_DRIVER, root_dir=root):
        return True
    # A container sees its host's PCI devices, including those that it was not given.
    if any((root / name).exists() for name in _CONTAINER_FILES):
        return False
    if any(name in os.environ for name in _CONTAINER_VARIABLES):
        return False
    return any(map(_is_nvidia_gpu, root.glob("sys/bus/pci/devices/*")))


def auto_means_gpu() -> bool:
    """Raises if CuPy is installed and no GPU is visible, since whoever installed it expects one."""
    if gpu_present():
        return True
    if importlib.util.find_spec("cupy") is not None:
        raise AiogpuError(_NO_GPU)
    return False


def require_cuda(ordinal: int) -> None:
    """Start CUDA and import CuPy, or raise an error that says what to install or do."""
    count = start_driver()
    if not 0 <= ordinal < count:
        raise AiogpuError(
            f"There is no device cuda:{ordinal}: this process sees {count}, numbered from 0. "
            "Choose another, or check CUDA_VISIBLE_DEVICES."
        )
    require_cupy()
    built_for, newest = nvrtc.version()[0], driver.version()
    if built_for > newest[0]:
        raise AiogpuError(
            f"The CUDA packages are for CUDA {built_for}, but the driver supports only CUDA "
            f"{newest[0]}.{newest[1]}. Update the driver, or {install_advice(12)}"
        )
    device = read_properties(ordinal)
    major, minor = device.compute_capability
    if 10 * major + minor < min(nvrtc.supported_archs()):
        raise AiogpuError(
            f"CUDA {built_for} cannot compile for the {device.name} (sm_{major}{minor}). "
            + (f"To get CUDA 12, {install_advice(12)}" if built_for > 12 else _OR_CPU)
        )


def start_driver() -> int:
    """Start the driver and return the number of devices."""
    global _started_in
    if _started_in not in (None, os.getpid()):
        raise AiogpuError(_FORKED)
    try:
        driver.call("cuInit", 0)
        _started_in = os.getpid()
        count, version = int(driver.call("cuDeviceGetCount")), driver.version()
    except MissingPackage as error:
        if gpu_present():
            raise
        raise AiogpuError(_NO_GPU) from error  # since installing the package would not help
    except RuntimeError as error:
        raise AiogpuError(
            "The NVIDIA driver (libcuda.so.1) was not found. Install it, or start the container "
            f"with --gpus all. {_OR_CPU}"
        ) from error
    except driver.DriverError as error:
        remedy = _START_FAILURES.get(error.name, f"Check nvidia-smi. {_OR_CPU}")
        raise AiogpuError(f"Cannot start CUDA ({error}). {remedy}") from error
    if version[0] < 12:
        raise AiogpuError(
            f"The driver supports only CUDA {version[0]}.{version[1]}. Update it to one for "
            f"CUDA 12 or later. {_OR_CPU}"
        )
    return count


def require_cupy() -> str:
    """Import CuPy, and return its version."""
    try:
        import cupy

        version = str(cupy.__version__)  # which the remains of an uninstalled CuPy lack
    except Exception as error:  # beside another CUDA's bindings, it is a TypeError
        if isinstance(error, OSError) and error.filename:  # it makes its cache folder on import
            raise AiogpuError(
                f"CuPy cannot be imported ({error}). Set CUPY_CACHE_DIR to a folder that this user "
                "can write."
            ) from error
        absent = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        cause = error.__cause__ or error  # CuPy wraps an ImportError in a page of advice
        reason = f"{type(cause).__name__}: {str(cause).strip()}"
        problem = "is not installed" if absent else f"cannot be imported ({reason})"
        raise MissingPackage(f"CuPy {problem}. To get it, {install_advice()}") from error
    if int(version.split(".")[0]) < 14:
        raise MissingPackage(f"CuPy {version} is too old. Upgrade it: {install_advice()}")
    return version


def read_properties(ordinal: int) -> DeviceProperties:
    """Needs a started driver, but no context."""
    device = driver.call("cuDeviceGet", ordinal)
    get = functools.partial(driver.device_attribute, ordinal)
    return DeviceProperties(
        name=driver.call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode(),
        multiprocessors=get("MULTIPROCESSOR_COUNT"),
        total_memory=driver.call("cuDeviceTotalMem", device),
        compute_capability=(get("COMPUTE_CAPABILITY_MAJOR"), get("COMPUTE_CAPABILITY_MINOR")),
        max_threads_per_block=get("MAX_THREADS_PER_BLOCK"),
        max_block=(get("MAX_BLOCK_DIM_X"), get("MAX_BLOCK_DIM_Y"), get("MAX_BLOCK_DIM_Z")),
        max_grid=(get("MAX_GRID_DIM_X"), get("MAX_GRID_DIM_Y"), get("MAX_GRID_DIM_Z")),
        max_shared_per_block=max(
            get("MAX_SHARED_MEMORY_PER_BLOCK"), get("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        ),
    )


def _is_nvidia_gpu(device: Path) -> bool:
    try:
        vendor, kind = (device / "vendor").read_text(), (device / "class").read_text()
    except OSError:
        return False
    return vendor.strip() == _NVIDIA and kind.startswith(_DISPLAY_CLASS)
