"""Chooses among the configs of `@triton.autotune` by timing them."""

import logging
from collections.abc import Callable
from typing import Any

from aiogpu._devices.device import Device
from aiogpu._errors import ArgumentError, CompileError, LaunchError
from aiogpu._program.module import BoundKernel
from aiogpu._providers.provider import Untuned
from aiogpu._providers.timing import CannotTime, EmptyGrid, time_launch
from aiogpu._providers.triton.source import TritonSource
from aiogpu._third_party.triton_internals import Tuner

_log = logging.getLogger("aiogpu")


class UntunedLaunch(Untuned):
    tuner: Tuner

    def __init__(
        self,
        name: str,
        tuner: Tuner,
        named: dict[str, Any],
        grid: Any,
        bind: Callable[[dict[str, Any]], Any],
    ) -> None:
        self.name, self.tuner, self._key = name, tuner, tuner.key(named)
        # Every alternative is bound now. Later, a grid function's variables may have changed.
        self._launches: dict[Any, BoundKernel] = {
            each: bind(tuner.configured(named, each)) for each in tuner.candidates(named, grid)
        }
        passed = {id(value): value for each in self._launches.values() for value in each.args}
        self.arguments = tuple(passed.values())

    def tuned(self) -> BoundKernel | None:
        return self._launches.get(self.tuner.chosen(self._key))

    def compile(self, device: Device, cancelled: Callable[[], bool]) -> None:
        for config, launch in [*self._launches.items()]:
            if cancelled() or self.tuned() is not None:
                return
            try:
                device.library.function(launch.kernel)
            except CompileError:
                if len(self._launches) == 1:
                    raise
                self._launches = {c: each for c, each in self._launches.items() if c is not config}

    def tune(self, device: Device, stream: int, cancelled: Callable[[], bool]) -> BoundKernel:
        times: dict[Any, float] = {}
        errors = []
        for config, launch in self._launches.items():
            if cancelled():
                return launch
            try:
                times[config] = _time(launch, device, stream)
            except (ArgumentError, EmptyGrid):
                return launch  # which is then refused, or runs nothing, in the usual way
            except LaunchError as error:
                errors.append(error)
            except CannotTime as reason:
                _log.warning("%s is not tuned, and runs with %s: %s", self.name, config, reason)
                times = {config: 0.0}
                break
        if not times:
            raise errors[0]
        best = min(times, key=times.__getitem__)
        self.tuner.choose(self._key, best)
        return self._launches[best]

    def untried(self) -> BoundKernel:
        return self.tuned() or next(iter(self._launches.values()))


def _time(launch: BoundKernel, device: Device, stream: int) -> float:
    function, source = device.library.function(launch.kernel), launch.kernel.module._source
    assert isinstance(source, TritonSource)
    if any(each.writes_computed_addresses for each in source.compiled.values()):
        raise CannotTime("it writes to addresses that it computes, which cannot be put back.")
    return time_launch(launch, function, device, stream)
