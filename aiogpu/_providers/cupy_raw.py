"""`cupy.RawKernel` and `cupy.RawModule`, which are launched as the functions that CuPy loaded.

CuPy loads one copy of the code for all objects that have the same settings, and makes a new
`RawKernel` at each `get_function`. So we too have one `Module` for each set of settings.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from aiogpu._devices.cuda import driver, symbols
from aiogpu._devices.cuda.loader import CudaLoader, CudaProgram, cupy_driver_errors
from aiogpu._errors import ArgumentError, CompileError
from aiogpu._program.binary import images
from aiogpu._program.binary.mangling import kernel_name
from aiogpu._program.binary.traits import read_traits
from aiogpu._program.module import Kernel, Module
from aiogpu._program.names import canonical
from aiogpu._program.source import Entry, ProvidedSource
from aiogpu._program.text import reading
from aiogpu._program.text.files import clean_text
from aiogpu._providers.cupy_signatures import Probed, probe_signatures
from aiogpu._providers.provider import Provider, is_subclass, module_of
from aiogpu._third_party import cupy_internals


class Settings(NamedTuple):
    """The arguments of `cupy.RawModule`."""

    code: str | None
    path: str | None
    options: tuple[str, ...]
    backend: str
    translate_cucomplex: bool
    enable_cooperative_groups: bool
    name_expressions: tuple[str, ...] | None
    jitify: bool | None


class CupyProvider(Provider):
    def recognizes(self, kind: type) -> bool:
        return is_subclass(kind, "cupy", "RawKernel") or is_subclass(kind, "cupy", "RawModule")

    def kernel(self, candidate: Any) -> Kernel:
        if hasattr(candidate, "get_function"):
            raise ArgumentError(
                "Expected a kernel, but got a RawModule. "
                'Pick one of its kernels, as in module.get_function("name").'
            )
        module = self.module(candidate)
        assert isinstance(module._source, CupySource)
        return module._kernel(module._source.name_of(candidate.name))

    def module(self, candidate: Any) -> Module:
        return _memoized_modules()(cupy_internals.raw_settings(candidate))


@dataclass(frozen=True, eq=False, kw_only=True)
class CupySource(ProvidedSource):
    settings: Settings
    _names: dict[str, str] = field(default_factory=dict)
    """The name of each symbol that a `RawKernel` has stood for."""
    _probed: dict[tuple[str, ...], Probed] = field(default_factory=dict)

    def name_of(self, symbol: str) -> str:
        if (name := self._names.get(symbol)) is None:
            name = canonical(kernel_name(symbol))
            is_overload = name in tuple(self._names.values())
            name = self._names[symbol] = symbol if is_overload else name
        return name

    @property
    def kernel_names(self) -> tuple[str, ...]:
        expressions = map(canonical, self.settings.name_expressions or ())
        return tuple(dict.fromkeys([*super().kernel_names, *expressions]))

    def load(self, loader: CudaLoader, names: Sequence[str]) -> CudaProgram:
        """Loads every kernel of the module, so that one compile gives all their signatures."""
        loaded = self._build(loader, self.settings)
        expressions = {canonical(name): symbol for name, symbol in (loaded.mapping or {}).items()}
        taken = {name: symbol for symbol, name in self._names.copy().items()}
        listed = symbols.kernel_symbols(loaded.ptr)
        if listed is None:  # before CUDA 12.4
            listed = [*expressions.values(), *(taken.get(name, name) for name in names)]
        taken = {name: symbol for name, symbol in taken.items() if symbol in listed}
        own = {name: e.symbol for name, e in images.name_entries(dict.fromkeys(listed)).items()}
        # The compiler may not take a demangled name, so a name expression is asked for instead.
        spellings = {symbol: name for name, symbol in (own | expressions).items()}
        probed = self._probe(loader, spellings)
        entries = {}
        for name, symbol in (own | expressions | taken).items():
            signature = probed.signatures.get(spellings.get(symbol, ""))
            entries[name] = Entry(symbol, signature and replace(signature, name=name))
        traits = probed.traits
        if self.settings.path is not None:
            with contextlib.suppress(OSError):  # CuPy may have loaded it long ago
                traits = read_traits(Path(self.settings.path).read_bytes())
        if self.settings.enable_cooperative_groups:
            traits = traits._replace(cooperative=listed)
        return loader.borrow(self, loaded.ptr, loaded, entries, traits)

    def _probe(self, loader: CudaLoader, spellings: Mapping[str, str]) -> Probed:
        # Linking adds many kernels of the CUDA runtime's own, which the text does not name.
        known = self.kernel_names
        names = tuple(
            name
            for symbol, name in sorted(spellings.items())
            if not symbol.startswith("_Z")
            or name in known
            or name.partition("<")[0] in self.outline.kernels
        )

        def build(code: str) -> int:
            return int(
                self._build(loader, self.settings._replace(code=code, name_expressions=None)).ptr
            )

        if names not in self._probed:
            self._probed[names] = probe_signatures(self, names, loader, build)
        return self._probed[names]

    def _build(self, loader: CudaLoader, settings: Settings) -> Any:
        """CuPy's loaded module. It keeps these, so this is the one that the user's objects use."""
        import cupy

        with _compile_errors(self.name):
            return loader.in_cupy(lambda: cupy.RawModule(**settings._asdict()).module)


@functools.cache
def _memoized_modules() -> Callable[[tuple[Any, ...]], Module]:
    """Ours last exactly as long as CuPy's own: until `cupy.clear_memo()`."""
    memoized: Callable[[tuple[Any, ...]], Module] = sys.modules["cupy"].memoize()(_new_module)
    return memoized


def _new_module(values: tuple[Any, ...]) -> Module:
    settings = Settings(*values)
    read = reading.settings(settings.path or "<source>", settings.options)
    source = CupySource(
        read.name,
        text=None if settings.code is None else clean_text(settings.code),
        options=read.options,
        include_dirs=read.include_dirs,
        # This runs on the event loop, so headers are left on disk for the compiler to find.
        computed_includes=bool(read.include_dirs) or '"/' in (settings.code or ""),
        settings=settings,
    )
    return module_of(source)


@contextlib.contextmanager
def _compile_errors(name: str) -> Iterator[None]:
    try:
        yield
    except cupy_driver_errors() as error:
        raise driver.DriverError(error.status) from None
    except Exception as error:  # NVRTC, nvcc and Jitify each have their own
        raise CompileError(f"CuPy cannot compile {name}.", str(error).strip()) from error
