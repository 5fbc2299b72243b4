"""Reads from the compiler's assembly what a GPU's driver would report about a module."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from aiogpu._devices.cpu.rewrite import BOUND_SYMBOL

_NAME = r"[^\s,;:@%$()\[\]+*#\"-]+"
_DEFINITION = re.compile(rf"^\s*\.type\s+({_NAME}),\s*[@%](\w+)", re.MULTILINE)
_SIZE = re.compile(rf"^\s*\.(?:size|comm)\s+({_NAME}),\s*(\d+)", re.MULTILINE)
_EXPORT = re.compile(rf"^\s*\.(?:globl|global|weak)\s+({_NAME})", re.MULTILINE)
_THREAD_LOCAL = re.compile(rf"^\s*\.section\s+\.t(?:bss|data)\.({_NAME})", re.MULTILINE)
_WRITABLE = re.compile(
    rf"^\s*\.(?:section\s+\.(?:bss\.|data\.(?!rel\.ro)(?:rel\.(?:local\.)?)?)|comm\s+)({_NAME})",
    re.MULTILINE,
)
_BOUND = re.compile(rf"{re.escape(BOUND_SYMBOL)}\s*[,=]\s*(\d+)")
_WORD = re.compile(_NAME)
# Calls within a library go to a private alias: GCC's f.localalias, Clang's .Lf$local.
_PRIVATE_ALIAS = re.compile(rf"\.localalias(?:\.\d+)?|\.L({_NAME})\$local")
_ALIAS = re.compile(rf"^\s*\.set\s+({_NAME}),\s*(?!\d)({_NAME})$", re.MULTILINE)
# These name a symbol, often the next one, without using it.
_DECLARATION = re.compile(
    r"^\s*\.(?:globa?l|weak|local|hidden|section|size|addrsig_sym)\b.*", re.MULTILINE
)
# Thread-locals that are not shared memory: ours, and the guards of initializers.
_BOOKKEEPING = re.compile(r"_ZL\d(?:threadIdx|blockIdx|blockDim|gridDim)|_ZZN8__aiogpu|_ZGV|__tls")
_OWN_VARIABLE = re.compile(r"_ZZ?N8__aiogpu|_ZL8warpSize")


@dataclass(slots=True)
class _Symbol:
    is_function: bool
    body: str = ""
    references: set[str] = field(default_factory=set)


class Assembly:
    """The symbols of a module that was compiled with -fdata-sections."""

    def __init__(self, text: str) -> None:
        text = _PRIVATE_ALIAS.sub(lambda match: match[1] or "", text)
        self._sizes = {name: int(size) for name, size in _SIZE.findall(text)}
        self._exported = set(_EXPORT.findall(text))
        self._thread_local = set(_THREAD_LOCAL.findall(text))
        self._writable = set(_WRITABLE.findall(text))
        self._symbols: dict[str, _Symbol] = {}
        pieces = _DEFINITION.split(_ALIAS.sub("", text))
        for name, kind, body in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
            self._symbols.setdefault(name, _Symbol(kind == "function")).body += body
        for alias, target in _ALIAS.findall(text):
            if target in self._symbols:
                self._symbols.setdefault(alias, _Symbol(True)).body += f"\n{target}"
        for symbol in self._symbols.values():
            words = _WORD.findall(_DECLARATION.sub("", symbol.body))
            symbol.references = self._symbols.keys() & words

    def variables(self) -> dict[str, int]:
        """The size of each global that the host can look up."""
        return {
            name: self._sizes.get(name, 0)
            for name, symbol in self._symbols.items()
            if name in self._exported and name not in self._thread_local and not symbol.is_function
        }

    def target(self, pointer: str) -> str:
        """The symbol whose address the variable `pointer` holds."""
        return next(iter(self._symbols[pointer].references - {pointer}))

    def shared_bytes(self, function: str, dynamic_arrays: Collection[str]) -> int:
        """The static shared memory that `function` and its callees use."""
        names = "|".join(map(re.escape, dynamic_arrays))
        dynamic = re.compile(rf"(?:^|\d)(?:{names})(?:E|_\d+|__\d+_)?$")
        return sum(
            self._sizes[name]
            for name in self._reachable(function)
            if name in self._thread_local
            and not _BOOKKEEPING.match(name)
            and not (dynamic_arrays and self._sizes[name] == 8 and dynamic.search(name))
        )

    def thread_bound(self, function: str) -> int | None:
        """The `__launch_bounds__` of the kernel that `function` calls."""
        bounds = (_BOUND.search(self._symbols[name].body) for name in self._reachable(function))
        return next((int(bound[1]) for bound in bounds if bound), None)

    def synchronizes_grid(self, function: str) -> bool:
        return any("__aiogpu_sync_grid" in name for name in self._reachable(function))

    def writable_variables(self, function: str) -> list[str]:
        reached = self._writable.intersection(self._reachable(function))
        return sorted(name for name in reached if not _OWN_VARIABLE.match(name))

    def _reachable(self, root: str) -> Iterator[str]:
        seen, pending = {root}, [root]
        while pending:
            name = pending.pop()
            yield name
            found = self._symbols[name].references - seen
            seen |= found
            pending += found
