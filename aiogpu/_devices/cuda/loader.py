"""Loads modules on a GPU.

A load waits for running kernels and makes most other driver calls wait too, so nothing here may
hold the GIL in the driver. CuPy releases it to load a module, and so does cuda.bindings.
The exception is a thread's first load, when CuPy asks for the free memory with the GIL held. So
CuPy loads on one thread, which gets that over with when the loader is made.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from aiogpu._devices.cuda import discovery, driver, symbols
from aiogpu._devices.cuda.functions import describe_function
from aiogpu._devices.cuda.printing import prepare_printing
from aiogpu._devices.cuda.refusals import explain_refusal
from aiogpu._devices.job_thread import JobThread
from aiogpu._devices.unloader import unload_when_dropped
from aiogpu._errors import CompileError
from aiogpu._program.binary import declared, images
from aiogpu._program.binary.traits import Traits, read_traits
from aiogpu._program.compiling import nvrtc
from aiogpu._program.compiling.arch import arch_number, runs_on, split_arch_option
from aiogpu._program.compiling.scratch import temporary_directory
from aiogpu._program.function import Function
from aiogpu._program.names import unknown_kernel
from aiogpu._program.signature import Signature
from aiogpu._program.source import Entry, Image, ProvidedSource, Source, variable_symbol
from aiogpu._third_party import cupy_internals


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
        try:
            self.properties = discovery.read_properties(ordinal)
            self.context = driver.primary_context(ordinal)
        except driver.DriverError as error:
            raise explain_refusal(f"cuda:{ordinal}", error) from error
        major, minor = self.properties.compute_capability
        self.chip = 10 * major + minor
        self._cupy_thread = JobThread("aiogpu-loader")
        with contextlib.suppress(*cupy_driver_errors()):  # a broken device fails its first load
            self.in_cupy(cupy_internals.prepare_thread)

    def load(self, source: Source, names: Sequence[str]) -> CudaProgram:
        try:
            with driver.current(self.context):
                if isinstance(source, ProvidedSource):
                    return cast(CudaProgram, source.load(self, names))
                if source.text is None:
                    return self.load_image(source, source.images[0], names)
                for image in self._best_first(source.images):
                    if all(name in image.entries for name in names):
                        # If this driver refuses what was saved, the source is still there.
                        with contextlib.suppress(CompileError):
                            return self.load_image(source, image, names)
                ptx, cubin = compiled = self.compile(source, names)
                image = cubin if arch_number(cubin.arch or "0") == self.chip else ptx
                return self.load_image(replace(source, images=compiled), image, names)
        except driver.DriverError as error:
            raise explain_refusal(source.name, error) from error

    def signature(self, source: Source, name: str) -> Signature | None:
        return self.compile(source, [name])[0].entries[name].signature

    # These four are also for providers. The device's context must be current.

    def compile(self, source: Source, names: Sequence[str]) -> tuple[Image, ...]:
        """The PTX and the cubin."""
        # For a chip that NVRTC does not know, this gives code for the nearest older one.
        nearest = max(number for number in nvrtc.supported_archs() if number <= self.chip)
        arch = split_arch_option(source.options)[0] or f"sm_{nearest}"
        return nvrtc.compile_images(source, names, arch)

    def load_image(self, source: Source, image: Image, names: Sequence[str]) -> CudaProgram:
        with temporary_directory() as directory:
            path = directory / f"module.{image.kind}"
            path.write_bytes(image.data + b"\0" * (image.kind == "ptx"))  # which ends the text
            try:
                code = _Code(self.context, self._load_file(str(path)))
            except cupy_driver_errors() as error:
                refusal = driver.DriverError(error.status)
                raise explain_refusal(source.name, refusal, image, self.chip) from None
        self._unload_when_dropped(code, functools.partial(_unload, code.context, code.handle))
        # PTX shows more than the cubin that was made from it.
        ptx = (each for each in source.images if each.kind == "ptx" and each.arch == image.arch)
        traits = read_traits(next(ptx, image).data)
        return self._program(source, code, image.entries or _list_entries(code, names), traits)

    def borrow(
        self,
        source: Source,
        module: int,
        owner: object,
        entries: Mapping[str, Entry],
        traits: Traits,
    ) -> CudaProgram:
        """Use a `CUmodule` that another library has loaded, so that both see the same globals.

        It stays loaded while `owner` lives.
        """
        code = _Code(self.context, module)
        # The library unloads on the thread that drops the last reference.
        self._unload_when_dropped(code, [owner].clear)
        return self._program(source, code, entries, traits)

    def in_cupy(self, load: Callable[[], Any]) -> Any:
        def run() -> Any:
            with driver.current(self.context):
                return load()

        return self._cupy_thread.call(run)

    def _load_file(self, path: str) -> int:
        import cupy

        return int(self.in_cupy(lambda: cupy_internals.take_module(cupy.RawModule(path=path))))

    def _best_first(self, candidates: Sequence[Image]) -> list[Image]:
        return sorted(
            (image for image in candidates if runs_on(image, self.chip)),
            key=lambda image: (image.kind == "ptx", -arch_number(image.arch or "0")),
        )

    def _unload_when_dropped(self, code: _Code, unload: Callable[[], None]) -> None:
        def forget_and_unload() -> None:
            self._forget_kernels()
            unload()

        unload_when_dropped(code, forget_and_unload)

    def _program(
        self,
        source: Source,
        code: _Code,
        entries: Mapping[str, Entry],
        traits: Traits,
    ) -> CudaProgram:
        mangled = {entry.symbol for entry in entries.values()}
        for name in source.declared:
            if name not in entries and name not in mangled:
                raise unknown_kernel(source, name, entries)
        functions = {}
        for name, entry in entries.items():
            if handle := symbols.find_function(code.handle, entry.symbol):
                signature = _signature(source, name, entry, handle)
                function = describe_function(handle, signature, code, self.context, self.properties)
                functions[name] = replace(
                    function,
                    cooperative=entry.symbol in traits.cooperative,
                    prints=traits.printing is None or entry.symbol in traits.printing,
                    is_loop_free=entry.symbol in traits.loop_free,
                    uses_state=traits.stateful is None or entry.symbol in traits.stateful,
                )
        if any(each.prints for each in functions.values()):
            prepare_printing(self.context)
        return CudaProgram(source.name, code, functions)


def _list_entries(code: _Code, names: Sequence[str]) -> dict[str, Entry]:
    listed = symbols.kernel_symbols(code.handle)
    entries = images.name_entries(dict.fromkeys(names if listed is None else listed))
    return entries | {name: Entry(name, None) for name in names if name not in entries}


def _signature(source: Source, name: str, entry: Entry, handle: int) -> Signature:
    """The best-known signature that agrees with the sizes that the driver will copy."""
    signature = entry.signature
    # Counting parameters ends in a failed call, which compute-sanitizer reports. So we count only
    # where the signature may have come from other code than what is loaded.
    if signature is not None and not isinstance(source, ProvidedSource):
        sizes = None
    elif signature is not None and not source.computed_includes:
        sizes = symbols.parameter_sizes(handle, most=len(signature.parameters))
    else:
        sizes = symbols.parameter_sizes(handle)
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


def cupy_driver_errors() -> tuple[Any, ...]:
    import cupy

    # Both have a `status`, and the two sets of codes agree on the ones that a load can meet.
    return cupy.cuda.driver.CUDADriverError, cupy.cuda.runtime.CUDARuntimeError
