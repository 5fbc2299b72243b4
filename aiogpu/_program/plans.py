"""Where a kernel keeps the plans that runtimes have made for it."""

import itertools
from typing import Any

from aiogpu._program.source import Source

_generations = itertools.count()


class PlanCache(dict[Any, Any]):
    """A kernel's plans by device key, for one generation of its code. The native binder reads it.

    When the code is reloaded or unloaded, the kernel gets a new cache and this one is left as it
    is. So a launch that took this cache before a reload still leads to the old code, and a plan
    that is stored late does no harm.
    """

    __slots__ = ("generation", "source")

    def __init__(self, source: Source) -> None:
        self.generation = next(_generations)  # no other cache has this number
        self.source = source
