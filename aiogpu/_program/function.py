"""A kernel loaded on a device."""

from dataclasses import dataclass

from aiogpu._program.signature import Signature


@dataclass(frozen=True, slots=True, eq=False)
class Function:
    handle: int
    """A `CUfunction`, or the address of a CPU entry point."""
    signature: Signature
    max_threads: int
    best_block: int
    """The threads per block that `size=` uses."""
    occupancy: float
    """The share of a multiprocessor's threads that blocks of `best_block` can fill."""
    registers: int
    static_shared: int
    max_dynamic_shared: int
    local_bytes: int
    owner: object
    """Keeps the code loaded. Dropping it on any thread must not block."""
