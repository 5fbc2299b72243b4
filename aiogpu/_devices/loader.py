"""What a device must do to turn source into functions. Every call here may block."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from aiogpu._program.function import Function
from aiogpu._program.signature import Signature
from aiogpu._program.source import Source


@dataclass(frozen=True, slots=True)
class DeviceProperties:
    """A device's identity and limits. Sizes are in bytes."""

    name: str
    multiprocessors: int
    total_memory: int
    compute_capability: tuple[int, int]
    max_threads_per_block: int
    max_block: tuple[int, int, int]
    max_grid: tuple[int, int, int]
    max_shared_per_block: int
    """Static plus dynamic shared memory."""


class Program(Protocol):
    """Loaded code, with globals of its own.

    The code stays loaded while this object or the `owner` of any of its functions is alive.
    Dropping them must not block: see `aiogpu._devices.unloader`.
    """

    @property
    def functions(self) -> Mapping[str, Function]:
        """A function for each name that was asked for."""

    def symbol(self, name: str) -> tuple[int, int] | None:
        """The address and size of a global such as `table` or `ns::table`, if there is one."""


class Loader(Protocol):
    @property
    def properties(self) -> DeviceProperties: ...

    def load(self, source: Source, names: Sequence[str]) -> Program:
        """Compile and load a new copy of `source`, with the kernels `names` (perhaps none).

        Raises `CompileError`. Its log must be the compiler's own for a text that ends with
        `probe.epilogue(names)`, because that is how a bad name is told from a bad source.
        Several threads may be in this call at once.
        """

    def signature(self, source: Source, name: str) -> Signature | None:
        """Compile the kernel `name` for its signature, and load nothing. Raises `CompileError`."""
