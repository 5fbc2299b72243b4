"""A kernel loaded on a device."""

import bisect
import operator
from collections.abc import Callable
from dataclasses import dataclass

from aiogpu._program.signature import Signature

Triple = tuple[int, int, int]

WARP = 32


@dataclass(frozen=True, slots=True)
class Residency:
    """How many blocks of one kernel a device can hold at once."""

    multiprocessors: int
    blocks_by_warps: tuple[int, ...]
    """On one multiprocessor with no dynamic shared memory, for blocks of 1, 2, 3 ... warps."""
    shared_by_blocks: tuple[int, ...]
    """The most dynamic shared memory with which 1, 2, 3 ... blocks fit on one multiprocessor."""

    def blocks(self, threads: int, shared: int) -> int:
        by_threads = self.blocks_by_warps[(threads - 1) // WARP]
        by_shared = bisect.bisect_right(self.shared_by_blocks, -shared, key=operator.neg)
        return self.multiprocessors * min(by_threads, by_shared)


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
    residency: Callable[[], Residency]
    """The first call blocks."""
    max_cluster: int = 1
    """The most blocks in a cluster."""
    cooperative: bool = False
    """Whether all blocks of a launch must be resident at once."""
    cluster: Triple | None = None
    """The blocks in each cluster of a launch."""
    compiled_shape: tuple[int, int] | None = None
    """The threads per block and the dynamic shared memory, where the compiler chose them."""
    prints: bool = False
    """Whether it may call `printf`, whose output the driver keeps until it is asked to wait."""
    is_loop_free: bool = False
    """Whether no argument or value can make its threads take long."""
    uses_state: bool = False
    """Whether it may use a global that kernels change."""
    casts_addresses: bool = False
    """Whether it makes pointers of integers, so that any argument may lead to other arrays."""
