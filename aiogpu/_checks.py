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


def check_seconds(where: str, value: object) -> None:
    """A time limit, where None means no limit."""
    is_time = isinstance(value, int | float) and not isinstance(value, bool) and value >= 0
    if value is not None and not is_time:
        raise ArgumentError(f"{where} is {value!r}. Pass seconds, from 0 up, or None.")


def warn_caller(message: str) -> None:
    """At the first frame outside aiogpu, whose depth depends on the way in."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("aiogpu."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, RuntimeWarning, stacklevel=level)
