"""Loads modules on the CPU device."""

import ctypes
import os
import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from aiogpu._devices.cpu.build import Kernel, build_executor, build_module, scratch_directory
from aiogpu._devices.cpu.toolchain import Compiler, find_compiler
from aiogpu._devices.loader import DeviceProperties
from aiogpu._devices.unloader import unload_when_dropped
from aiogpu._errors import CompileError
from aiogpu._program.compiling import probe
from aiogpu._program.function import WARP, Function, Residency
from aiogpu._program.signature import Signature
from aiogpu._program.source import Source, variable_symbol

# An H100's limits, so that what is refused there is refused here.
_MAX_THREADS = 1024
_MAX_STATIC_SHARED = 48 << 10
_MAX_SHARED = 227 << 10
_BEST_BLOCK = 256
# A launch's blocks run one after another.
_ONE_BLOCK = Residency(1, (1,) * (_MAX_THREADS // WARP), (_MAX_SHARED,))

_executor: ctypes.CDLL | None = None
_executor_lock = threading.Lock()


@dataclass(frozen=True, slots=True)
class CpuProgram:
    functions: Mapping[str, Function]
    _library: ctypes.CDLL
    _variables: Mapping[str, int]

    def symbol(self, name: str) -> tuple[int, int] | None:
        symbol = variable_symbol(name)
        size = self._variables.get(symbol)
        return None if size is None else (_address(self._library, symbol), size)


class CpuLoader:
    def __init__(self) -> None:
        self.properties = DeviceProperties(
            name="CPU",
            multiprocessors=len(os.sched_getaffinity(0)),
            total_memory=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
            compute_capability=(0, 0),
            max_threads_per_block=_MAX_THREADS,
            max_block=(1024, 1024, 64),
            max_grid=(2**31 - 1, 65535, 65535),
            max_shared_per_block=_MAX_SHARED,
        )

    def load(self, source: Source, names: Sequence[str]) -> CpuProgram:
        if source.text is None:
            raise CompileError(
                f"The CPU device cannot run {source.name}, which is PTX or a cubin. Use a GPU, or "
                "make the module from its CUDA C++ source."
            )
        compiler = find_compiler()
        build = build_module(compiler, source, names)
        executor = _address(_load_executor(compiler), "aiogpu_cpu_executor")
        library = _open(build.library)
        handle = ctypes.c_void_p(library._handle)
        # PyDLL keeps the GIL. A fork in mid-unload would leave the child's loader locked for ever.
        unload_when_dropped(library, lambda: ctypes.PyDLL(None).dlclose(handle))
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_address(library, "__aiogpu_attach"))(executor)
        functions = {
            name: _function(source, name, kernel, library)
            for name, kernel in zip(names, build.kernels, strict=True)
        }
        return CpuProgram(functions, library, build.variables)

    def signature(self, source: Source, name: str) -> Signature:
        (kernel,) = build_module(find_compiler(), source, [name]).kernels
        return probe.decode(source, name, kernel.mangled_signature)


def _function(source: Source, name: str, kernel: Kernel, library: ctypes.CDLL) -> Function:
    if kernel.static_shared > _MAX_STATIC_SHARED:
        raise CompileError(
            f"Cannot load {name!r}: it uses {kernel.static_shared} bytes of static shared memory, "
            f"and a GPU allows {_MAX_STATIC_SHARED}. Use `extern __shared__` and shared_mem=."
        )
    max_threads = min(kernel.thread_bound or _MAX_THREADS, _MAX_THREADS)
    definitions = source.outline.definitions.items()
    constants = {variable_symbol(name) for name, words in definitions if "__constant__" in words}
    return Function(
        handle=_address(library, kernel.entry),
        signature=probe.decode(source, name, kernel.mangled_signature),
        max_threads=max_threads,
        best_block=min(_BEST_BLOCK, max_threads),
        occupancy=1.0,
        registers=0,
        static_shared=kernel.static_shared,
        max_dynamic_shared=_MAX_SHARED - kernel.static_shared,
        local_bytes=0,
        owner=library,
        residency=lambda: _ONE_BLOCK,
        cooperative=kernel.cooperative,
        uses_state=not constants.issuperset(map(_as_if_exported, kernel.variables)),
    )


def _as_if_exported(symbol: str) -> str:
    """The symbol of a static variable, without the L that marks it so."""
    return re.sub(r"^_ZL\d+|(?<=\w)L(?=\d+\w+E$)", "", symbol)


def _open(image: bytes) -> ctypes.CDLL:
    """Load from a new file, because the loader would share one file's globals between its users."""
    with scratch_directory() as directory:
        path = directory / "module.so"
        path.write_bytes(image)
        return ctypes.CDLL(str(path), mode=os.RTLD_LOCAL)


def _address(library: ctypes.CDLL, symbol: str) -> int:
    return ctypes.addressof(ctypes.c_char.in_dll(library, symbol))


def _load_executor(compiler: Compiler) -> ctypes.CDLL:
    """The process's one executor. It is never unloaded: exiting threads run its clean-up."""
    global _executor
    with _executor_lock:
        if _executor is None:
            _executor = _open(build_executor(compiler))
        return _executor


def reset_after_fork() -> None:
    global _executor_lock
    _executor_lock = threading.Lock()
