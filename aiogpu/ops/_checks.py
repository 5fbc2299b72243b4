"""Checks the arguments of an operation before it is queued."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiogpu import ArgumentError, Runtime, Stream
from aiogpu._libraries import CPU, Mismatch, describe

_FLOATS = (np.dtype("float32"), np.dtype("float64"))


@dataclass(frozen=True, slots=True)
class Operand:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    extent: tuple[int, int]
    """The lowest address that it touches, and the number of bytes up to the highest."""
    strides: tuple[int, ...] | None
    """In bytes. None for an array that is packed in C order."""
    read_only: bool
    on_host: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def operands(operation: str, gpu: object, **arrays: object) -> list[Operand]:
    """Describe arrays that must all be float32 or all be float64."""
    if not isinstance(gpu, Runtime | Stream):
        raise ArgumentError(
            f"{operation}: the first argument has type {type(gpu).__name__}. Pass a Runtime or a "
            f"Stream, as in {operation}(gpu, ...)."
        )
    ordinal = CPU if gpu.device == "cpu" else int(gpu.device.removeprefix("cuda:"))
    described = [_describe(operation, name, value, ordinal) for name, value in arrays.items()]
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


def _describe(operation: str, name: str, value: object, ordinal: int) -> Operand:
    try:
        if (array := describe(value, ordinal)) is None:
            remedy = "Await it first" if hasattr(value, "__await__") else "Pass a dense float array"
            raise Mismatch(f"is a {type(value).__name__}, which is not an array. {remedy}.")
    except Mismatch as mismatch:
        raise ArgumentError(f"{operation}: {name} {mismatch}") from None
    layout = array.shape, array.dtype, array.extent, array.strides
    return Operand(name, *layout, array.read_only, not array.on_device)


def check_output(operation: str, output: Operand, everything: list[Operand]) -> None:
    axes = zip(output.shape, output.strides or (), strict=False)
    if output.read_only or any(count > 1 and step == 0 for count, step in axes):
        raise ArgumentError(
            f"{operation}: {output.name} is read-only or broadcast, but it is written. Pass a copy."
        )
    low, nbytes = output.extent
    for other in everything:
        other_low, other_nbytes = other.extent
        overlap = min(low + nbytes, other_low + other_nbytes) - max(low, other_low)
        if other is not output and overlap > 0:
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
