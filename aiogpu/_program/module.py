"""`Module` and `Kernel`: code that is declared here and compiled when a device first needs it."""

import contextlib
import operator
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from aiogpu._errors import AiogpuError, ArgumentError
from aiogpu._program import names, pickling
from aiogpu._program.binary import images, saved
from aiogpu._program.compiling.ahead_of_time import Arch, build_images
from aiogpu._program.compiling.toolkit import MissingPackage
from aiogpu._program.copying import PASSED_AS_IS, copy_arguments, copy_value
from aiogpu._program.plans import PlanCache
from aiogpu._program.source import ProvidedSource, Source
from aiogpu._program.text import reading
from aiogpu._program.text.files import MAX_BINARY_BYTES, read_file, write_output
from aiogpu._program.text.reading import StrPath
from aiogpu._program.variants import Variant
from aiogpu._pump import bind_as_is, register_bind

Dimensions = int | Sequence[int] | None
GridFunction = Callable[[dict[str, Any]], Dimensions]
"""For a Triton kernel: gives the grid from the arguments, by name."""
Arguments = Sequence[Any] | Mapping[str, Any]


class Module:
    """CUDA C++, PTX, a cubin or a fatbin, and the kernels in it.

    Declaring one reads its headers but compiles nothing and touches no GPU. `options` are NVRTC's.
    `signatures` gives kernels that have no source a C parameter list, by name.
    """

    __slots__ = ("__weakref__", "_kernels", "_missing", "_path", "_settings", "_source")

    def __init__(
        self,
        source: str | bytes,
        *,
        options: Iterable[str] = (),
        include_dirs: Iterable[StrPath] = (),
        signatures: Mapping[str, str] | None = None,
    ) -> None:
        settings = reading.settings("<source>", options, include_dirs, signatures)
        self._start(settings, reading.read_content(settings, source, _working_directory()), None)

    @classmethod
    def from_file(
        cls,
        path: StrPath,
        *,
        options: Iterable[str] = (),
        include_dirs: Iterable[StrPath] = (),
        signatures: Mapping[str, str] | None = None,
    ) -> Self:
        """Read a module from a file, whose content tells its kind."""
        path = _absolute(path)
        settings = reading.settings(path, options, include_dirs, signatures)
        return cls._of(settings, reading.read_path(settings, path), path)

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read what `save` wrote. It holds code, so load only files that you trust."""
        path = _absolute(path)
        source = saved.decode(path, read_file(path, lambda _: MAX_BINARY_BYTES))
        return cls._of(Source(path), source, path)

    def save(self, path: StrPath, *, arch: Arch = None) -> None:
        """Write the module to one file, atomically. This compiles, so it blocks.

        The file holds the source, and PTX and a cubin for each of `arch` (such as "sm_90") with
        the template instances named so far. A path that ends in .ptx gets the PTX alone.
        """
        target = Path(_absolute(path))
        if target.suffix in (".cu", ".cuh", ".cubin", ".fatbin"):
            raise ArgumentError(
                f"Cannot save to {target}: a saved module is not a {target.suffix} file. "
                "End the name in .aiogpu, or in .ptx for the PTX alone."
            )
        if target.suffix == ".ptx":
            content = self.ptx(arch).encode()
        else:
            try:
                content = saved.encode(self._compiled(arch))
            except MissingPackage as error:
                if arch:
                    raise
                message = f"{target} holds source only, and will compile when loaded. {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
                content = saved.encode(self._source)
        try:
            write_output(target, content)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise AiogpuError(f"Cannot save to {target}: {reason}. Choose another path.") from error

    def ptx(self, arch: Arch = None) -> str:
        """The PTX, with its signatures. This may compile, so it blocks. It needs no GPU."""
        found = [image for image in self._compiled(arch).images if image.kind == "ptx"]
        if not found:
            raise ArgumentError(
                f"{self._source.name} is a binary, whose PTX cannot be read. Use its source."
            )
        if arch and len(found) > 1:
            raise ArgumentError(f"PTX is for one architecture, not {arch!r}. Name one.")
        if self._source.text is None:
            return found[0].data.decode(errors="replace")
        return images.ptx_with_signatures(found[0])

    @property
    def path(self) -> Path | None:
        """The file that the module was read from."""
        return None if self._path is None else Path(self._path)

    @property
    def files(self) -> tuple[Path, ...]:
        """The module's file and the headers that it includes, which are what a reload reads."""
        headers = () if self._source.bundled else self._source.headers
        return tuple(Path(path) for path in (self._path, *headers) if path is not None)

    def __getitem__(self, name: str) -> "Kernel":
        """The kernel `name`, such as "saxpy", "ns::reduce" or "scale<float, 4>"."""
        try:
            return self._kernels[name]
        except (KeyError, TypeError):
            pass
        return self._kernel(names.resolve(self._source, name))

    def __contains__(self, name: object) -> bool:
        try:
            resolved = names.resolve(self._source, name)
        except KeyError:
            return False
        known = resolved in self._kernels or names.is_declared(self._source, resolved)
        return known and resolved not in self._missing

    def __iter__(self) -> Iterator[str]:
        """The names of the plain kernels, and of the template instances named so far."""
        return (name for name in self._names_for(self._source) if name not in self._missing)

    def __repr__(self) -> str:
        return f"<aiogpu.Module {self._path or ', '.join(self)}>"

    def __getstate__(self) -> dict[str, Any]:
        settings, source = map(pickling.to_state, (self._settings, self._source))
        return {
            "settings": settings,
            "source": source,
            "path": self._path,
            "named": [*self._kernels],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        settings, source = map(pickling.from_state, (state["settings"], state["source"]))
        self._start(settings, source, state["path"], state["named"])

    # The rest is for the layers above. Pickles by aiogpu 0.1.0 call `_of` and `_kernel`.

    @classmethod
    def _of(
        cls, settings: Source, source: Source, path: str | None, named: Iterable[str] = ()
    ) -> Self:
        module = cls.__new__(cls)
        module._start(settings, source, path, named)
        return module

    def _start(
        self, settings: Source, source: Source, path: str | None, named: Iterable[str] = ()
    ) -> None:
        self._settings, self._source, self._path = settings, source, path
        self._kernels = {name: Kernel(self, name) for name in named}
        self._missing: frozenset[str] = frozenset()  # names that a compiler refused

    def _kernel(self, name: str) -> "Kernel":
        kernel = self._kernels.get(name) or self._kernels.setdefault(name, Kernel(self, name))
        if kernel._plans.source is not self._source:  # made while another thread reloaded
            kernel._drop_plans()
        return kernel

    def _names_for(self, source: Source) -> list[str]:
        """Every kernel to ask a compiler for."""
        found = dict.fromkeys(source.kernel_names)
        for name in tuple(self._kernels):
            if name not in found:
                with contextlib.suppress(KeyError):
                    found[names.resolve(source, name)] = None
        return list(found)

    def _read_again(self, content: str | bytes | None) -> Source:
        """A new snapshot with the same settings, of `content` or else of what is on disk."""
        current = self._source
        if isinstance(current, ProvidedSource):
            raise ArgumentError("Another library owns this code. Use an aiogpu.Module to reload.")
        if content is None and self._path is not None:
            return reading.read_path(self._settings, self._path)
        if content is None and current.text is None:
            return replace(current)
        directory = _working_directory() if self._path is None else os.path.dirname(self._path)
        settings = current if current.bundled else self._settings
        if self._path is None and current.directory is not None:
            directory = current.directory  # the working directory may have changed since
        text = (current.as_written or current.text) if content is None else content
        return reading.read_content(settings, text, directory)

    def _replace_source(self, source: Source) -> None:
        self._source = source
        self._drop_plans()

    def _drop_plans(self) -> None:
        for kernel in tuple(self._kernels.values()):
            kernel._drop_plans()

    def _note_compiled(self, source: Source, asked: Iterable[str], found: Iterable[str]) -> None:
        """Stop listing the names that a compiler did not find."""
        if source is self._source:
            self._missing = self._missing.union(asked).difference(found)

    def _compiled(self, arch: Arch) -> Source:
        source = self._source
        if source.text is None and not source.images:
            raise ArgumentError(f"Another library holds {source.name}. Use Module.from_file.")
        if source.text is None and arch:
            raise ArgumentError(f"{source.name} is already compiled. Leave out the architecture.")
        wanted = list(self)
        if source.text is None or (source.images and not arch and wanted == [*source.kernel_names]):
            return source
        arch = arch or [image.arch for image in source.images if image.arch]
        return replace(source, images=build_images(source, wanted, arch))


class Kernel:
    """One kernel of a module. Get it with `module[name]`."""

    __slots__ = ("__weakref__", "_plans", "_variant", "_variants", "module", "name")

    def __init__(self, module: Module, name: str) -> None:
        self.module = module
        self.name = name
        self._plans = PlanCache(module._source)
        self._variant = Variant()
        # Each variant is a kernel with plans of its own, so a plain launch pays nothing for them.
        self._variants: dict[Variant, Kernel] = {}

    def bind(
        self,
        args: Arguments = (),
        *,
        size: Dimensions = None,
        grid: Dimensions = None,
        block: Dimensions = None,
        shared_mem: int = 0,
        cooperative: bool = False,
        cluster: Dimensions = None,
    ) -> "BoundKernel":
        """Describe one launch for `launch_batch`, which is what checks it. Values are copied."""
        if cooperative is not False or cluster is not None:
            kernel = self._with_attributes(cooperative, cluster)
            return kernel.bind(args, size=size, grid=grid, block=block, shared_mem=shared_mem)
        bound: BoundKernel | None = bind_as_is(self, args, size, grid, block, shared_mem)
        if bound is not None:
            return bound
        size, grid, block = map(copy_value, (size, grid, block))
        return BoundKernel(self, copy_arguments(args), size, grid, block, shared_mem)

    def __repr__(self) -> str:
        return f"<aiogpu.Kernel {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._variant == Variant():
            return operator.getitem, (self.module, self.name)
        return Kernel._as_variant, (self.module._kernel(self.name), tuple(self._variant))

    def _with_attributes(self, cooperative: bool, cluster: Dimensions) -> "Kernel":
        return self._as_variant(self._variant.with_attributes(self.name, cooperative, cluster))

    def _with_signature(self, signature: str) -> "Kernel":
        return self._as_variant(self._variant.with_signature(self.name, signature))

    def _as_variant(self, fields: tuple[Any, ...]) -> "Kernel":
        plain, variant = self.module._kernel(self.name), Variant(*fields)
        if variant == plain._variant:
            return plain
        if variant not in plain._variants:
            kernel = Kernel(self.module, self.name)
            kernel._variant = variant
            plain._variants.setdefault(variant, kernel)
            kernel._drop_plans()  # in case another thread has reloaded the module meanwhile
        return plain._variants[variant]

    def _drop_plans(self) -> None:
        for kernel in tuple(self._variants.values()):
            kernel._drop_plans()
        self._plans = PlanCache(self.module._source)
        if self._plans.source is not self.module._source:  # another thread has just reloaded
            self._drop_plans()


class BoundKernel(NamedTuple):
    """A kernel with its arguments and geometry. Native code reads the fields by position."""

    kernel: Kernel
    args: Arguments = ()
    size: Dimensions = None
    grid: Dimensions | GridFunction = None
    block: Dimensions = None
    shared_mem: int = 0


register_bind(Kernel.bind, BoundKernel, PASSED_AS_IS)


def _absolute(path: StrPath) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise ArgumentError(f"{path!r} is not a path. Pass a str or a pathlib.Path.")
    return os.path.abspath(os.fsdecode(path))


def _working_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return "/"
