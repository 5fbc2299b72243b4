"""Does a setup's imports ahead of time, since they are often most of what a start takes."""

import contextlib
import dis
import functools
import inspect
import itertools
from typing import Any

_PROLOGUE = {"RESUME", "RETURN_GENERATOR", "POP_TOP", "COPY_FREE_VARS", "MAKE_CELL"}
_OF_AN_IMPORT = {"LOAD_CONST", "LOAD_SMALL_INT", "IMPORT_NAME", "IMPORT_FROM", "EXTENDED_ARG"}
_LEADING = _PROLOGUE | _OF_AN_IMPORT | {"STORE_FAST", "STORE_DEREF"}


def run_leading_imports(function: Any) -> None:
    """Only those before its first other statement, which might set up their environment."""
    while isinstance(function, functools.partial):
        function = function.func
    with contextlib.suppress(Exception):  # the function will meet it too
        function, constants = inspect.unwrap(function), []
        steps = dis.get_instructions(function)
        for step in itertools.takewhile(lambda each: each.opname in _LEADING, steps):
            if step.opname.startswith("LOAD"):
                constants.append(step.argval)
            elif step.opname == "IMPORT_NAME":
                level, names = constants[-2:]
                __import__(step.argval, function.__globals__, None, names, level)
