"""Memory that only some graphs use, whichever libraries allocate it."""

import contextlib
from collections.abc import Iterator

from aiogpu._libraries import LIBRARIES
from aiogpu._libraries.library import ArrayLibrary, MemoryPool


class PrivateMemory:
    """One `MemoryPool` that is made of a pool for each library."""

    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal
        self._pools: dict[ArrayLibrary, MemoryPool] = {}

    @contextlib.contextmanager
    def receiving(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for library in LIBRARIES:
                if pool := self._pools.get(library) or library.new_pool(self._ordinal):
                    self._pools[library] = pool
                    stack.enter_context(pool.receiving())
            yield

    def segments(self) -> list[tuple[int, int]]:
        return [each for pool in self._pools.values() for each in pool.segments()]

    def release(self) -> None:
        pools, self._pools = self._pools, {}
        for pool in pools.values():
            pool.release()
