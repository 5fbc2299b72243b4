"""Copies what a launch takes by value, since it may be packed long after the call."""

import ctypes
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from aiogpu._program.arguments import Arg

_MAX_REMEMBERED_TYPES = 256

# Types seen to need no copy. A batch pays for this on every argument, and `isinstance` is slower.
PASSED_AS_IS: set[type] = {type(None)}


def copy_arguments(args: Any) -> Any:
    """A tuple or a dict. What is neither a sequence nor a mapping is left for the checks."""
    if isinstance(args, tuple | list):
        return tuple(map(copy_value, args))
    if isinstance(args, Mapping):
        return {name: copy_value(value) for name, value in args.items()}
    return args


def copy_value(value: Any) -> Any:
    if type(value) in PASSED_AS_IS:
        return value
    if isinstance(value, list | np.void):
        return value.copy()
    if isinstance(value, ctypes.Structure):
        copied = type(value).from_buffer_copy(value)
        # An attribute may be what keeps the target of a pointer alive.
        getattr(copied, "__dict__", {}).update(getattr(value, "__dict__", {}))
        return copied
    if isinstance(value, Arg):
        inner = copy_value(value.value)
        return value if inner is value.value else replace(value, value=inner)
    if len(PASSED_AS_IS) < _MAX_REMEMBERED_TYPES:
        PASSED_AS_IS.add(type(value))
    return value
