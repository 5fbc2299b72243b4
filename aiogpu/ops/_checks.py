"""Checks the arguments of an operation before it is queued."""

import math
import numbers
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiogpu import ArgumentError, Runtime, Stream

_FLOATS = (np.dtype("float32"), np.dtype("float64"))


@dataclass(frozen=True, slots=True)
class Operand:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    address: int
    strides: tuple[int, ...] | None
    """In bytes. None for an array that is packed in C order."""
    read_only: bool
    on_host: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bounds(self) -> tuple[int, int]:
        """The lowest address that it touches, and the one past the highest."""
        if self.strides is None or not self.size:
            return self.address, self.address + self.size * self.dtype.itemsize
        reach = [(count - 1) * step for count, step in zip(self.shape, self.strides, strict=True)]
        low = self.address + sum(each for each in reach if each < 0)
        return low, low + sum(map(abs, reach)) + self.dtype.itemsize


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_in_host_memory(value: object) -> bool:
    """True of NumPy's arrays and of the CPU device's."""
    return isinstance(value, np.ndarray) or hasattr(value, "__cpu_array_interface__")


def check_runtime(operation: str, gpu: object) -> None:
    if not isinstance(gpu, Runtime | Stream):
        raise ArgumentError(
            f"{operation}: the first argument has type {type(gpu).__name__}. Pass a Runtime or a "
            f"Stream, as in {operation}(gpu, ...)."
        )


def operands(operation: str, **arrays: object) -> list[Operand]:
    """Describe arrays that must all be float32 or all be float64."""
    described = [_describe(operation, name, value) for name, value in arrays.items()]
    first = described[0]
    for each in described:
        if each.dtype not in _FLOATS:
            raise ArgumentError(
                f"{operation}: {each.name} is {each.dtype}. Convert it to float32 or float64."
            )
        if each.dtype != first.dtype:
            raise ArgumentError(
                f"{operation}: {each.name} is {each.dtype}, but {first.name} is {first.dtype}. "
                "Convert them to one dtype."
            )
    return described


def _describe(operation: str, name: str, value: Any) -> Operand:
    try:
        if is_tensor(value):
            value = value.detach() if value.is_cuda else value.detach().numpy()
        if isinstance(value, np.ndarray):
            # The CPU device's arrays are those that have CuPy's get().
            interface, on_host = value.__array_interface__, not hasattr(value, "get")
        elif is_in_host_memory(value):
            interface, on_host = value.__cpu_array_interface__, False
        else:
            interface, on_host = value.__cuda_array_interface__, False
        address, read_only = interface["data"]
        shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
    except (AttributeError, KeyError, RuntimeError, TypeError) as error:
        remedy = "Await it first" if hasattr(value, "__await__") else "Pass a dense float array"
        raise ArgumentError(
            f"{operation}: {name} is a {type(value).__name__} that cannot be used as an array. "
            f"{remedy}."
        ) from error
    strides = interface.get("strides")
    if strides is not None and _is_packed(shape, strides, dtype.itemsize):
        strides = None
    return Operand(name, shape, dtype, address or 0, strides, read_only, on_host)


def _is_packed(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    steps = (itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    axes = zip(shape, strides, steps, strict=True)
    return 0 in shape or all(count == 1 or found == step for count, found, step in axes)


def check_output(operation: str, output: Operand, everything: list[Operand]) -> None:
    axes = zip(output.shape, output.strides or (), strict=False)
    if output.read_only or any(count > 1 and step == 0 for count, step in axes):
        raise ArgumentError(
            f"{operation}: {output.name} is read-only or broadcast, but it is written. Pass a copy."
        )
    low, high = output.bounds
    for other in everything:
        other_low, other_high = other.bounds
        if other is not output and max(low, other_low) < min(high, other_high):
            raise ArgumentError(
                f"{operation}: {output.name} is written, but its memory overlaps {other.name}'s. "
                "Give each its own array."
            )


def number(
    operation: str,
    name: str,
    value: object,
    dtype: np.dtype[Any],
    *,
    least: float = -math.inf,
    below: float = math.inf,
) -> float:
    """A real number in a range, that is also finite as `dtype`."""
    largest = float(np.finfo(dtype).max)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        exact = value if isinstance(value, int) else float(value)
        if least <= exact < below and abs(exact) <= largest:
            return float(exact)
    wanted = f" of at least {least:.3g}" if least > -math.inf else ""
    wanted += f" and below {below:.3g}" if below < math.inf else ""
    raise ArgumentError(f"{operation}: {name} is {value!r}. Pass a finite {dtype} number{wanted}.")
