"""Finds the provider for an object that is passed as a kernel or a module."""

from typing import Any

from aiogpu._devices.device import Device
from aiogpu._errors import ArgumentError
from aiogpu._program.module import BoundKernel, Kernel, Module
from aiogpu._providers.cuda_core import CudaCoreProvider
from aiogpu._providers.cupy_raw import CupyProvider
from aiogpu._providers.provider import Provider, Untuned, cached_by_type
from aiogpu._providers.triton.provider import TritonProvider

_PROVIDERS = (CupyProvider(), TritonProvider(), CudaCoreProvider())
# Their kernels are launched by code of their own, which cannot be taken apart.
_LAUNCHING_LIBRARIES = {"cupy": "CuPy", "cupyx": "CuPy", "numba": "Numba", "numba_cuda": "Numba"}


def as_kernel(kernel: Any, *, signature: str | None = None) -> Kernel:
    """The `Kernel` for a `cupy.RawKernel` or a `cuda.core.Kernel`, as `bind` needs.

    `signature` is a C parameter list, for a kernel that has no source to learn it from.
    """
    found = kernel if isinstance(kernel, Kernel) else _require(kernel).kernel(kernel)
    return found if signature is None else found._with_signature(signature)


def as_module(candidate: object) -> Module:
    """The module itself, or the module of a kernel."""
    if isinstance(candidate, Module):
        return candidate
    if isinstance(candidate, Kernel):
        return candidate.module
    if (provider := provider_for(type(candidate))) is not None:
        return provider.module(candidate)
    raise ArgumentError(
        f"Expected a module, but got a {type(candidate).__name__}. "
        "Pass an aiogpu.Module or a cupy.RawModule."
    )


def translate(launch: BoundKernel, device: Device) -> BoundKernel | Untuned:
    """The launch as one of a `Kernel`."""
    if isinstance(launch.kernel, Kernel):
        return launch
    provider = provider_for(type(launch.kernel)) or _require(launch.kernel)
    return provider.translate(launch, device)


@cached_by_type
def provider_for(kind: type) -> Provider | None:
    return next((each for each in _PROVIDERS if each.recognizes(kind)), None)


def _require(candidate: object) -> Provider:
    kind: type = type(candidate)
    if (provider := provider_for(kind)) is not None:
        return provider
    library = _LAUNCHING_LIBRARIES.get(kind.__module__.partition(".")[0])
    if isinstance(candidate, Module):
        remedy = 'Pick one of its kernels, as in module["name"].'
    elif isinstance(candidate, BoundKernel):
        remedy = "Pass bound kernels to launch_batch."
    elif library is not None and callable(candidate):
        remedy = (
            f"Only {library} can launch that. Call it in a function, and pass the function to "
            "gpu.capture, or to gpu.run."
        )
    else:
        remedy = (
            'Pass module["name"], or a kernel of CuPy, Triton or cuda.core. '
            "For a Python function, use run or capture."
        )
    raise ArgumentError(f"Expected a kernel, but got a {kind.__name__}. {remedy}")
