"""An immutable snapshot of everything that a module is built from."""

import abc
import contextlib
import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from aiogpu._program.scan import Outline, scan
from aiogpu._program.signature import Signature

ImageKind = Literal["ptx", "cubin", "fatbin"]


@dataclass(frozen=True, slots=True)
class Entry:
    """A kernel in an image."""

    symbol: str
    signature: Signature | None
    """None where only the driver can tell, as in a compressed fatbin."""


@dataclass(frozen=True, slots=True)
class Image:
    """Code that the CUDA driver can load."""

    kind: ImageKind
    data: bytes = field(repr=False)
    arch: str | None = None
    """Such as "sm_90", where it is known."""
    entries: Mapping[str, Entry] = field(default_factory=dict, repr=False)
    """By kernel name. Empty where only the driver can list them."""


@dataclass(frozen=True, eq=False)
class Source:
    name: str
    """What compiler messages call the text: its path, or "<source>"."""
    text: str | None = field(default=None, repr=False)
    """CUDA C++, or None for a module that came as PTX, a cubin or a fatbin."""
    as_written: str | None = field(default=None, repr=False)
    """`text` before its absolute includes were made relative, for a reload."""
    options: tuple[str, ...] = ()
    """NVRTC options, without the include directories."""
    include_dirs: tuple[str, ...] = ()
    """Absolute paths, in search order."""
    directory: str | None = None
    """Where the quoted includes of `text` are sought first, if any is found there."""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The text of the user's own headers, by absolute path. Compilers read these, not the disk."""
    computed_includes: bool = False
    """Whether `headers` may be incomplete, as when a macro names a header."""
    bundled: bool = False
    """Whether this came from a saved file, so that its paths name nothing on this disk."""
    images: tuple[Image, ...] = ()
    declared: Mapping[str, str] = field(default_factory=dict)
    """The parameter lists that the user gave for kernels that have no source."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles by aiogpu 0.1.0 hold this class, along with values that it had cached."""
        vars(self).update(vars(Source("")))
        vars(self).update({f.name: state[f.name] for f in fields(self) if f.name in state})

    def state_owner(self, module: object) -> object:
        """Kernels that use mutable globals take turns if their sources give the same object."""
        return module

    @cached_property
    def outline(self) -> Outline:
        return scan([*self.headers.values(), self.text or ""], self.options)

    @cached_property
    def kernel_names(self) -> tuple[str, ...]:
        """The kernels that are known without compiling or being named."""
        if self.images:
            first, *others = (image.entries for image in self.images)
            return tuple(name for name in first if all(name in other for other in others))
        return tuple(name for name, kernel in self.outline.kernels.items() if not kernel.template)

    @cached_property
    def digest(self) -> str:
        """Differs whenever compiling `text` could give another result. For cache keys."""
        unknown = os.urandom(16) if self.computed_includes else b""
        places = (self.directory, self.include_dirs)
        parts = (self.name, self.text, self.options, places, self.headers, unknown)
        return hashlib.sha256(ascii(parts).encode()).hexdigest()

    def write_headers(self, root: Path) -> tuple[Path, list[str]]:
        """Copy the headers under `root`. Return where `text` belongs, and the paths to search."""
        for path, text in self.headers.items():
            copy = root / "headers" / path.lstrip("/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(f"{line_marker(path)}{text}\n", encoding="utf-8")
        copies = [root / "headers" / path.lstrip("/") for path in self.include_dirs]
        own = root / "headers" / self.directory.lstrip("/") if self.directory else root / "empty"
        for copy in (own, *copies):
            copy.mkdir(parents=True, exist_ok=True)  # "../x.h" resolves only from a real directory
        on_disk = (self.directory, *self.include_dirs, *map(os.path.dirname, self.headers))
        fallback = dict.fromkeys(filter(None, on_disk)) if self.computed_includes else {}
        return own, [*map(str, copies), *fallback]


class ProvidedSource(Source, abc.ABC):
    """Code that another library builds. The CPU device compiles its `text`, if it has any."""

    @abc.abstractmethod
    def load(self, loader: Any, names: Sequence[str]) -> Any:
        """`Loader.load` for a GPU, whose context is current. `aiogpu._providers` has the types."""


# Python 3.11 shares a lock between all instances, which a forked child could inherit held.
for _member in vars(Source).values():
    if isinstance(_member, cached_property) and hasattr(_member, "lock"):
        _member.lock = contextlib.nullcontext()


def line_marker(name: str) -> str:
    """The directive that makes the next line the first of the file `name`."""
    plain = "".join(c if c.isprintable() and c not in '"\\' else "_" for c in name)
    return f'#line 1 "{plain}"\n'


def variable_symbol(name: str) -> str:
    """The linker's name for the global variable `name`, which may be in a namespace."""
    scopes = name.removeprefix("::").split("::")
    if len(scopes) == 1:
        return scopes[0]
    return "_ZN" + "".join(f"{len(scope.encode())}{scope}" for scope in scopes) + "E"
