"""Loads kernels on the loader threads, one job at a time for each module.

The library locks a module while it compiles. Were its jobs not queued here, one slow module could
hold every loader thread, and all other modules would wait.
"""

import functools
import time
from collections.abc import Callable, Iterable

from aiogpu._devices.device import Device
from aiogpu._engine.engine import Engine
from aiogpu._engine.workers import Done
from aiogpu._program.module import Kernel
from aiogpu._pump import Plan
from aiogpu._work.plan import make_plan


class PlanRequest:
    """Plans for the code that some kernels have now, even if a reload comes before the load."""

    def __init__(self, kernels: Iterable[Kernel]) -> None:
        self._caches = {kernel: kernel._plans for kernel in kernels}
        self._module = next((kernel.module for kernel in self._caches), None)
        self._asked_at = time.monotonic()

    @property
    def key(self) -> tuple[int, ...]:
        """Equal for requests that give the same plans."""
        return tuple(cache.generation for cache in self._caches.values())

    def submit(self, engine: Engine, done: Done) -> Callable[[], bool]:
        """Returns a function that withdraws the job if it can."""
        engine.loaders.submit(functools.partial(self.load, engine.device), done, self._module)
        return functools.partial(engine.loaders.withdraw, done, self._module)

    async def wait(self, engine: Engine) -> dict[Kernel, Plan]:
        return await engine.loaders.call(functools.partial(self.load, engine.device), self._module)

    def load(self, device: Device) -> dict[Kernel, Plan]:
        """Blocks."""
        device.open()
        for kernel, cache in self._caches.items():
            if device.key not in cache:
                function = device.library.function(kernel, cache.source, self._asked_at)
                plan = make_plan(
                    kernel, cache.source, kernel._variant.apply(function), device.target
                )
                cache.setdefault(device.key, plan)
        return {kernel: cache[device.key] for kernel, cache in self._caches.items()}
