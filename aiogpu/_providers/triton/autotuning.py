"""`@triton.autotune`, with the choices kept in Triton's own cache so that both of us use them."""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable, Hashable
from typing import Any

from aiogpu._devices.device import Device
from aiogpu._errors import ArgumentError, CompileError, LaunchError
from aiogpu._program.module import BoundKernel
from aiogpu._providers.provider import Untuned
from aiogpu._providers.timing import CannotTime, EmptyGrid, time_launch
from aiogpu._providers.triton.function import unsupported, unwrapped
from aiogpu._providers.triton.source import TritonSource

_log = logging.getLogger("aiogpu")
_dtype_name = functools.lru_cache(maxsize=256)(str)  # NumPy takes microseconds over it


def chosen_config(name: str, tuner: Any, named: dict[str, Any]) -> Any:
    """The `triton.Config` for these arguments, or None if they have yet to be tuned for."""
    if len(tuner.configs) == 1:
        return tuner.configs[0]
    try:
        return tuner.cache.get(_tuning_key(tuner, named))
    except TypeError as error:
        raise ArgumentError(f"{name}: cannot autotune on {tuner.keys} ({error}).") from None


def configured(name: str, named: dict[str, Any], config: Any) -> dict[str, Any]:
    if config.pre_hook is not None:
        raise unsupported(name, "has a Config with a pre_hook")
    settings = config.all_kwargs()
    merged: dict[str, Any] = named | settings
    if len(merged) < len(named) + len(settings):
        repeated = ", ".join(each for each in settings if each in named)
        raise ArgumentError(f"{name}: the autotuner sets {repeated}. Leave that out of args.")
    return merged


class UntunedLaunch(Untuned):
    def __init__(
        self, name: str, tuner: Any, named: dict[str, Any], bind: Callable[[dict[str, Any]], Any]
    ) -> None:
        self.name, self.tuner = name, tuner
        self._cache, self._key = tuner.cache, _tuning_key(tuner, named)
        # Every alternative is bound now. Later, a grid function's variables may have changed.
        self._launches: dict[Any, BoundKernel] = {
            config: bind(configured(name, named, config)) for config in _pruned(name, tuner, named)
        }
        passed = {id(value): value for each in self._launches.values() for value in each.args}
        self.arguments = tuple(passed.values())

    def tuned(self) -> BoundKernel | None:
        return self._launches.get(self._cache.get(self._key))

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
            except (CompileError, LaunchError) as error:
                errors.append(error)
            except CannotTime as reason:
                _log.warning("%s is not tuned, and runs with %s: %s", self.name, config, reason)
                times = {config: 0.0}
                break
        if not times:
            raise errors[0]
        best = min(times, key=times.__getitem__)
        self._cache[self._key] = best
        return self._launches[best]

    def untried(self, device: Device) -> BoundKernel:
        *others, last = self._launches.values()
        for launch in others:
            with contextlib.suppress(CompileError):
                device.library.function(launch.kernel)
                return launch
        return last


def _time(launch: BoundKernel, device: Device, stream: int) -> float:
    function, source = device.library.function(launch.kernel), launch.kernel.module._source
    assert isinstance(source, TritonSource)
    if any(each.writes_computed_addresses for each in source.compiled.values()):
        raise CannotTime("it writes to addresses that it computes, which cannot be put back.")
    return time_launch(launch, function, device, stream)


def _tuning_key(tuner: Any, named: dict[str, Any]) -> Hashable:
    """As Triton makes it when the arguments are passed in order."""
    named = unwrapped(named)
    key = [named[name] for name in tuner.keys if name in named]
    for name in tuner.arg_names:
        if (dtype := getattr(named.get(name), "dtype", None)) is not None:
            key.append(_dtype_name(dtype))
    return tuple(key)


def _pruned(name: str, tuner: Any, named: dict[str, Any]) -> list[Any]:
    # Triton reads the arguments from the tuner, which another thread may be using.
    private = copy.copy(tuner)
    named = unwrapped(named)
    private.nargs = {each: named[each] for each in tuner.arg_names if each in named}
    options = {each: value for each, value in named.items() if each not in private.nargs}
    configs = list(private.prune_configs(options))
    if not configs:
        raise ArgumentError(f"{name}: prune_configs_by leaves no config. Keep at least one.")
    return configs
