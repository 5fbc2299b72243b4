"""Checks of the plain settings that the public classes take."""

import inspect
import numbers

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
    if value is not None and not (isinstance(value, int | float) and _is_time(value)):
        raise ArgumentError(f"{where} is {value!r}. Pass seconds, from 0 up, or None.")


def callers_level() -> int:
    """The `stacklevel` that makes a warning point at the first frame outside aiogpu."""
    level, frame = 0, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("aiogpu."):
        level, frame = level + 1, frame.f_back
    return level


def _is_time(value: float) -> bool:
    return not isinstance(value, bool) and value >= 0
