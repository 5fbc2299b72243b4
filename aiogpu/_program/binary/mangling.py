"""Reads C++ symbol names, with the C++ runtime's own demangler."""

import ctypes
import functools
import re
from typing import Any

from aiogpu._program.scan import split_list


@functools.cache
def _runtime() -> tuple[Any, Any]:
    demangler, free = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"], ctypes.CDLL(None).free
    demangler.argtypes = [ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p]
    demangler.restype = ctypes.c_void_p
    free.argtypes, free.restype = [ctypes.c_void_p], None
    return demangler, free


def demangle(symbol: str) -> str | None:
    """The C++ spelling of a mangled symbol or type, or None if it cannot be read."""
    if not re.fullmatch(r"[\w$.]+", symbol):
        return None
    demangler, free = _runtime()
    address = demangler(symbol.encode(), None, None, ctypes.byref(ctypes.c_int()))
    if not address:
        return None
    text = ctypes.string_at(address).decode(errors="replace")
    free(address)
    return text.replace("(anonymous namespace)::", "")


def kernel_name(symbol: str) -> str:
    """What the source calls a kernel: `ns::scale<float, 4>` for its mangled symbol."""
    text = demangle(symbol) if symbol.startswith("_Z") else None
    if text is None:
        return symbol
    text = text.removeprefix("void ")
    depth = 0
    for index, character in enumerate(text):
        depth += (character == "<") - (character == ">")
        if character == "(" and not depth:
            return text[:index] or symbol
    return symbol


def split_types(text: str) -> list[str]:
    """The items of a comma-separated list of C++ types."""
    return ["".join(piece).strip() for piece in split_list(text)]
