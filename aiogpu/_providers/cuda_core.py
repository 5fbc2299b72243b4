"""`cuda.core` kernels, which are launched as the functions that `cuda.core` loaded."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from aiogpu._devices.cuda import driver
from aiogpu._devices.cuda.loader import CudaLoader, CudaProgram
from aiogpu._errors import ArgumentError
from aiogpu._program.binary.mangling import kernel_name
from aiogpu._program.binary.traits import Traits
from aiogpu._program.module import Kernel
from aiogpu._program.names import canonical
from aiogpu._program.source import Entry, ProvidedSource
from aiogpu._providers.provider import Provider, is_subclass, module_of

# `get_kernel` makes a new object at each call, so the latest kernels are remembered by value.
_REMEMBERED_KERNELS = 1024


class CudaCoreProvider(Provider):
    def recognizes(self, kind: type) -> bool:
        return is_subclass(kind, "cuda.core", "Kernel") or is_subclass(
            kind, "cuda.core", "ObjectCode"
        )

    def kernel(self, candidate: Any) -> Kernel:
        if hasattr(candidate, "get_kernel"):
            raise ArgumentError(
                'Expected a kernel, but got an ObjectCode. Pick one, as in code.get_kernel("name").'
            )
        return _kernel_for(candidate)


@dataclass(frozen=True, eq=False, kw_only=True)
class CudaCoreSource(ProvidedSource):
    kernel: Any
    symbol: str

    def load(self, loader: CudaLoader, names: Sequence[str]) -> CudaProgram:
        function = driver.call("cuKernelGetFunction", self.kernel.handle)
        module = int(driver.call("cuFuncGetModule", function))
        entries = {self.name: Entry(self.symbol, None)}
        return loader.borrow(self, module, self.kernel, entries, Traits())

    def state_owner(self, module: object) -> object:
        """A kernel shows neither its code nor, until it is loaded, which others it came with."""
        return CudaCoreSource


@functools.lru_cache(_REMEMBERED_KERNELS)
def _kernel_for(kernel: Any) -> Kernel:
    # This call belongs to no context, and so does not wait while code is being loaded.
    symbol = driver.call("cuKernelGetName", kernel.handle).decode()
    name = canonical(kernel_name(symbol))
    return module_of(CudaCoreSource(name, kernel=kernel, symbol=symbol))._kernel(name)
