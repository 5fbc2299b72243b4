"""What a library of kernels must supply for the runtime to launch them."""

import abc
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from aiogpu._devices.device import Device
from aiogpu._program.module import BoundKernel, Kernel, Module
from aiogpu._program.source import ProvidedSource

T = TypeVar("T")


class Untuned(abc.ABC):
    """A launch whose kernel must first be chosen by timing the alternatives."""

    name: str
    arguments: tuple[Any, ...]
    """Every value that the launch may use."""
    tuner: object
    """Launches that have the same tuner are tuned one at a time."""

    @abc.abstractmethod
    def tuned(self) -> BoundKernel | None:
        """The launch, if the choice has been made meanwhile."""

    @abc.abstractmethod
    def compile(self, device: Device, cancelled: Callable[[], bool]) -> None:
        """Load the alternatives, and drop those that fail. Raises if all do. Blocks."""

    @abc.abstractmethod
    def tune(self, device: Device, stream: int, cancelled: Callable[[], bool]) -> BoundKernel:
        """Make the choice on `stream`, writing to none of the arguments. Blocks."""

    @abc.abstractmethod
    def untried(self) -> BoundKernel:
        """Any alternative that is left."""


class Provider(abc.ABC):
    """Turns one library's objects into a `Kernel`, whose module has a `ProvidedSource`.

    These methods run on the event loop, so they neither compile nor call the driver. That is left
    to the source's `load`.
    """

    @abc.abstractmethod
    def recognizes(self, kind: type) -> bool: ...

    @abc.abstractmethod
    def kernel(self, candidate: Any) -> Kernel: ...

    def module(self, candidate: Any) -> Module:
        return self.kernel(candidate).module

    def translate(self, launch: BoundKernel, device: Device) -> BoundKernel | Untuned:
        """The same launch as one of a `Kernel`, with one argument for each parameter."""
        return BoundKernel(self.kernel(launch.kernel), *launch[1:])


def cached_by_type(function: Callable[[Any], T]) -> Callable[[type], T]:
    return functools.lru_cache(maxsize=256)(function)


def is_subclass(kind: type, module: str, name: str) -> bool:
    """False if the module has not been imported, since it can have made no object then."""
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


def module_of(source: ProvidedSource) -> Module:
    return Module._of(source, source, None)
