"""What we use of CuPy beyond its documented API. Importing this does not import CuPy.

The native binder also reads `ndarray._c_contiguous`.
"""

from pathlib import Path
from typing import Any

from aiogpu._errors import AiogpuError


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
