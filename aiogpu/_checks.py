"""Checks of the plain settings that the public classes take."""

import inspect
import numbers
import warnings

from aiogpu._errors import ArgumentError


def check_count(where: str, value: object, least: int = 1, most: int | None = None) -> int:
    """Takes NumPy's integers too, so use the result."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        count = int(value)
        if count >= least and (most is None or count <= most):
            return count
    bounds = f"of {least} or more" if most is None else f"from {least} to {most}"
    raise ArgumentError(f"{where} is {value!r}. Pass an integer {bounds}.")


def check_seconds(where: str, value: object, *, optional: bool = True) -> None:
    """A time limit. If it is optional, None means no limit."""
    is_time = isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value) >= 0
    if not (is_time or (optional and value is None)):
        or_none = ", or None" if optional else ""
        raise ArgumentError(f"{where} is {value!r}. Pass seconds, from 0 up{or_none}.")


def warn_caller(message: str) -> None:
    """At the first frame outside aiogpu, whose depth depends on the way in."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("aiogpu."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, RuntimeWarning, stacklevel=level)
