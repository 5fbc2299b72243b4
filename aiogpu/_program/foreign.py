"""Lets a `cupy.RawKernel` or `cupy.RawModule` stand where a `Kernel` or `Module` does."""

import sys
from dataclasses import replace
from typing import Any

from aiogpu._errors import ArgumentError
from aiogpu._program.binary.mangling import kernel_name
from aiogpu._program.module import BoundKernel, Kernel, Module
from aiogpu._program.names import canonical
from aiogpu._program.source import Foreign
from aiogpu._program.text import reading
from aiogpu._program.text.files import clean_text

# By id. CuPy's objects take no weak references, so each entry keeps its object alive, which keeps
# the id its own, until `_forget_unused` sees that nothing else does.
_adopted: dict[int, tuple[Module, Foreign]] = {}


def as_kernel(candidate: object) -> Kernel:
    if isinstance(candidate, Kernel):
        return candidate
    if _is_cupy(candidate, "RawKernel"):
        module, foreign = _adopted.get(id(candidate)) or _adopt(candidate)
        return module._kernel(foreign.kernel or "")
    if isinstance(candidate, Module) or _is_cupy(candidate, "RawModule"):
        remedy = 'Pick one of its kernels, as in module["name"].'
    elif isinstance(candidate, BoundKernel):
        remedy = "Pass bound kernels to launch_batch."
    else:
        remedy = 'Pass module["name"] or a cupy.RawKernel. For a Python function, use run.'
    raise ArgumentError(f"Expected a kernel, but got a {type(candidate).__name__}. {remedy}")


def as_module(candidate: object) -> Module:
    """The module itself, or the module of a kernel."""
    if isinstance(candidate, Module):
        return candidate
    if isinstance(candidate, Kernel):
        return candidate.module
    if _is_cupy(candidate, "RawModule") or _is_cupy(candidate, "RawKernel"):
        return (_adopted.get(id(candidate)) or _adopt(candidate))[0]
    raise ArgumentError(
        f"Expected a module, but got a {type(candidate).__name__}. "
        "Pass an aiogpu.Module or a cupy.RawModule."
    )


def _is_cupy(candidate: object, class_name: str) -> bool:
    return isinstance(candidate, getattr(sys.modules.get("cupy"), class_name, ()))


def _adopt(raw: Any) -> tuple[Module, Foreign]:
    if raw.enable_cooperative_groups:
        raise ArgumentError(
            "This CuPy kernel needs a cooperative launch, which launch() does not make. "
            "Call it inside run(), or drop enable_cooperative_groups if it has no grid barrier."
        )
    if _is_cupy(raw, "RawKernel"):
        foreign = Foreign(raw, canonical(kernel_name(raw.name)))
    else:
        foreign = Foreign(raw, None, tuple(map(canonical, raw.name_expressions or ())))
    settings = reading.settings(raw.file_path or "<source>", raw.options)
    source = replace(
        settings,
        text=None if raw.code is None else clean_text(raw.code),
        # This runs on the event loop, so headers are left on disk for the compiler to find.
        computed_includes=bool(settings.include_dirs) or '"/' in (raw.code or ""),
        foreign=foreign,
    )
    _forget_unused()
    return _adopted.setdefault(id(raw), (Module._of(settings, source, None), foreign))


def _forget_unused() -> None:
    for key, (_, foreign) in _adopted.copy().items():
        if sys.getrefcount(foreign.raw) <= 2:  # the field, and the argument
            _adopted.pop(key, None)
