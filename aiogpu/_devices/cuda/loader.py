"""Loads modules on a GPU.

A load waits for running kernels and makes most other driver calls wait too, so nothing here may
hold the GIL in the driver. CuPy releases it to load a module, and so does cuda.bindings.
The exception is a thread's first load, when CuPy asks for the free memory with the GIL held. So
CuPy loads on one thread, which gets that over with when the loader is made.
"""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from aiogpu._devices.cuda import discovery, driver, symbols
from aiogpu._devices.cuda.refusals import explain_refusal
from aiogpu._devices.job_thread import JobThread
from aiogpu._devices.unloader import unload_when_dropped
from aiogpu._errors import CompileError
from aiogpu._program.binary import declared, images
from aiogpu._program.compiling import nvrtc
from aiogpu._program.compiling.arch import arch_number, runs_on, split_arch_option
from aiogpu._program.function import Function
from aiogpu._program.names import build_with_valid_names, canonical, unknown_kernel
from aiogpu._program.signature import Signature
from aiogpu._program.source import Entry, Foreign, Image, Source, variable_symbol
from aiogpu._third_party import cupy_internals

# In order of preference. 256 suits most kernels, so another must give more occupancy to win.
_BLOCK_SIZES = (256, 128, 512, 1024, 64, 32)


@dataclass(frozen=True, eq=False)
class _Code:
    """A `CUmodule`, which is unloaded some time after this object is dropped."""

    context: int
    handle: int


@dataclass(frozen=True, slots=True)
class CudaProgram:
    name: str
    code: _Code
    functions: Mapping[str, Function] = field(repr=False)

    def symbol(self, name: str) -> tuple[int, int] | None:
        try:
            with driver.current(self.code.context):
                found = symbols.find_global(self.code.handle, variable_symbol(name))
                # An extern "C" variable keeps its plain name inside a namespace.
                return found or symbols.find_global(self.code.handle, name.rpartition("::")[2])
        except driver.DriverError as error:
            raise explain_refusal(self.name, error) from error


class CudaLoader:
    def __init__(self, ordinal: int, forget_kernels: Callable[[], None] = lambda: None) -> None:
        """Starts CUDA and the device's primary context, so it blocks.

        `forget_kernels` is called before any code is unloaded.
        """
        discovery.require_cuda(ordinal)
        self._forget_kernels = forget_kernels
        self.key = f"cuda:{ordinal}"
        try:
            self.properties = discovery.read_properties(ordinal)
            self._context = driver.primary_context(ordinal)
            self._threads_per_multiprocessor = driver.device_attribute(
                ordinal, "MAX_THREADS_PER_MULTIPROCESSOR"
            )
        except driver.DriverError as error:
            raise explain_refusal(self.key, error) from error
        major, minor = self.properties.compute_capability
        self._chip = 10 * major + minor
        self._cupy_thread = JobThread("aiogpu-loader")
        with contextlib.suppress(*_driver_errors()):  # a broken device fails its first load
            self._in_cupy(cupy_internals.prepare_thread)

    def load(self, source: Source, names: Sequence[str]) -> CudaProgram:
        try:
            with driver.current(self._context):
                if source.foreign is not None:
                    return self._adopt(source, source.foreign, names)
                if source.text is None:
                    return self._load_image(source, source.images[0], names)
                for image in self._best_first(source.images):
                    if all(name in image.entries for name in names):
                        # If this driver refuses what was saved, the source is still there.
                        with contextlib.suppress(CompileError):
                            return self._load_image(source, image, names)
                return self._load_image(source, self._compile(source, names), names)
        except driver.DriverError as error:
            raise explain_refusal(source.name, error) from error

    def _in_cupy(self, load: Callable[[], Any]) -> Any:
        def run() -> Any:
            with driver.current(self._context):
                return load()

        return self._cupy_thread.call(run)

    def _load_file(self, path: str) -> int:
        import cupy

        return int(self._in_cupy(lambda: cupy_internals.take_module(cupy.RawModule(path=path))))

    def _best_first(self, candidates: Sequence[Image]) -> list[Image]:
        return sorted(
            (image for image in candidates if runs_on(image, self._chip)),
            key=lambda image: (image.kind == "ptx", -arch_number(image.arch or "0")),
        )

    def _compile(self, source: Source, names: Sequence[str]) -> Image:
        # For a chip that NVRTC does not know, this gives code for the nearest older one.
        nearest = max(number for number in nvrtc.supported_archs() if number <= self._chip)
        arch = split_arch_option(source.options)[0] or f"sm_{nearest}"
        ptx, cubin = nvrtc.compile_images(source, names, arch)
        return cubin if arch_number(arch) == self._chip else ptx

    def _load_image(self, source: Source, image: Image, names: Sequence[str]) -> CudaProgram:
        with tempfile.NamedTemporaryFile(prefix="aiogpu-", suffix=f".{image.kind}") as file:
            file.write(image.data)
            file.flush()
            try:
                code = _Code(self._context, self._load_file(file.name))
            except _driver_errors() as error:
                refusal = driver.DriverError(error.status)
                raise explain_refusal(source.name, refusal, image, self._chip) from None
            self._unload_when_dropped(code, functools.partial(_unload, code.context, code.handle))
            return self._program(source, code, image.entries or _list_entries(code, names))

    def _adopt(self, source: Source, foreign: Foreign, names: Sequence[str]) -> CudaProgram:
        """Use the code that CuPy loaded, so that both launch it with the same globals."""
        with _cupy_errors(source.name):
            raw = foreign.raw
            loaded = self._in_cupy(lambda: (raw if foreign.kernel is None else raw.kernel).module)
        code = _Code(self._context, loaded.ptr)
        # CuPy unloads on the thread that drops the last reference.
        self._unload_when_dropped(code, [loaded].clear)
        mangled = {canonical(name): symbol for name, symbol in (loaded.mapping or {}).items()}
        if foreign.kernel is not None:
            mangled[foreign.kernel] = foreign.raw.name
        probed: Mapping[str, Entry] = {}
        if source.text is not None:
            # What only nvcc or Jitify can compile is left with parameter sizes alone.
            with contextlib.suppress(CompileError):
                probed = build_with_valid_names(names, lambda n: self._compile(source, n)).entries
        if source.text is None and foreign.kernel is None:
            return self._program(source, code, _list_entries(code, names))
        entries = {}
        for name in names:
            entry = probed.get(name, Entry(name, None))
            entries[name] = Entry(mangled.get(name, entry.symbol), entry.signature)
        return self._program(source, code, entries)

    def _unload_when_dropped(self, code: _Code, unload: Callable[[], None]) -> None:
        def forget_and_unload() -> None:
            self._forget_kernels()
            unload()

        unload_when_dropped(code, forget_and_unload)

    def _program(self, source: Source, code: _Code, entries: Mapping[str, Entry]) -> CudaProgram:
        mangled = {entry.symbol for entry in entries.values()}
        for name in source.declared:
            if name not in entries and name not in mangled:
                raise unknown_kernel(source, name, entries)
        functions = {}
        for name, entry in entries.items():
            if handle := symbols.find_function(code.handle, entry.symbol):
                signature = _signature(source, name, entry, handle)
                functions[name] = self._function(handle, signature, code)
        return CudaProgram(source.name, code, functions)

    def _function(self, handle: int, signature: Signature, code: _Code) -> Function:
        attribute = functools.partial(driver.function_attribute, handle)

        def resident_threads(block: int) -> int:
            name = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
            return block * int(driver.call(name, handle, block, 0))

        max_threads = attribute("MAX_THREADS_PER_BLOCK")
        static_shared = attribute("SHARED_SIZE_BYTES")
        dynamic_shared = self.properties.max_shared_per_block - static_shared
        # If the driver refuses, the attribute that is read back below is still the true limit.
        with contextlib.suppress(driver.DriverError):
            limit = (
                driver.api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            )
            driver.call("cuFuncSetAttribute", handle, limit, dynamic_shared)
        blocks = [block for block in _BLOCK_SIZES if block <= max_threads] or [max_threads]
        best_block = max(blocks, key=resident_threads)
        return Function(
            handle=handle,
            signature=signature,
            max_threads=max_threads,
            best_block=best_block,
            occupancy=resident_threads(best_block) / self._threads_per_multiprocessor,
            registers=attribute("NUM_REGS"),
            static_shared=static_shared,
            max_dynamic_shared=attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES"),
            local_bytes=attribute("LOCAL_SIZE_BYTES"),
            owner=code,
        )


def _list_entries(code: _Code, names: Sequence[str]) -> dict[str, Entry]:
    listed = symbols.kernel_symbols(code.handle)
    entries = images.name_entries(dict.fromkeys(names if listed is None else listed))
    return entries | {name: Entry(name, None) for name in names if name not in entries}


def _signature(source: Source, name: str, entry: Entry, handle: int) -> Signature:
    """The best-known signature that agrees with the sizes that the driver will copy."""
    signature, sizes = entry.signature, symbols.parameter_sizes(handle)
    if sizes is not None and (signature is None or sizes != [p.size for p in signature.parameters]):
        signature = images.signature_of(name, entry.symbol, list(map(declared.opaque, sizes)))
    if signature is None:
        raise CompileError(
            f"Cannot learn the parameters of {name!r} in {source.name} from this driver. "
            "Update it to one for CUDA 12.4 or later, or load the source, PTX or a cubin."
        )
    stated = source.declared.get(name, source.declared.get(entry.symbol))
    return signature if stated is None else declared.fit(declared.parse(name, stated), signature)


def _unload(context: int, handle: int) -> None:
    # After a device fault every call fails, and there is nothing left to release.
    with contextlib.suppress(driver.DriverError), driver.current(context):
        driver.call("cuModuleUnload", handle)


def _driver_errors() -> tuple[Any, ...]:
    import cupy

    # Both have a `status`, and the two sets of codes agree on the ones that a load can meet.
    return cupy.cuda.driver.CUDADriverError, cupy.cuda.runtime.CUDARuntimeError


@contextlib.contextmanager
def _cupy_errors(name: str) -> Iterator[None]:
    try:
        yield
    except _driver_errors() as error:
        raise explain_refusal(name, driver.DriverError(error.status)) from None
    except Exception as error:  # NVRTC, nvcc and Jitify each have their own
        raise CompileError(f"CuPy cannot compile {name}.", str(error).strip()) from error
