"""Tells the user's code from libraries', and says in a message where something happened."""

import sys
import sysconfig
import traceback
from collections.abc import Iterable
from types import FrameType

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# A line inside one of these says less than the line that called it.
_FOUNDATIONS = {"aiogpu", "cupy", "cupy_backends", "numpy", "torch", *sys.stdlib_module_names}


def is_users_frame(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    is_compiled = path.endswith(".pyx") or path.startswith("<frozen")
    return _package(frame) != "aiogpu" and not is_compiled and not path.startswith(_LIBRARY_FOLDERS)


def calling_frame() -> FrameType:
    """The innermost frame that is not part of an interception."""
    frame = sys._getframe(1)
    while frame.f_back and (
        _package(frame) == "aiogpu" or frame.f_globals.get("__name__") == "torch._ops"
    ):
        frame = frame.f_back
    return frame


def location(innermost_first: Iterable[tuple[FrameType, int]] | None = None) -> str:
    """A sentence that names the user's line and, if that called a library, the library's."""
    frames = list(innermost_first or traceback.walk_stack(sys._getframe()))
    named = [each for each in frames if _package(each[0]) not in _FOUNDATIONS][:1]
    named += [each for each in frames if is_users_frame(each[0]) and each not in named][:1]
    if named and is_users_frame(named[0][0]):
        del named[1:]
    lines = [
        f"{each.filename}:{each.lineno}" + (f": {each.line}" if each.line else "")
        for each in traceback.StackSummary.extract(iter(named))
    ]
    return " It happened at " + "\n  called from ".join(lines) if lines else ""


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
