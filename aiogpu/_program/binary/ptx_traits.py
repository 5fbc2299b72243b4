"""Reads from PTX what a kernel does, itself or in the functions that it calls."""

import re

_FUNCTION = re.compile(r"\.(entry|func)\s+(?:\([^()]*\)\s*)?([\w$%]+)")
_READS_BARRIER = re.compile(r"%envreg[12]\b")
_TRAPS = re.compile(r"\btrap;")
_MAY_PRINT = re.compile(r"\bvprintf\b")
_CALL = re.compile(r"\bcall(?:\.uni)?\s+(?:\([^()]*\)\s*,\s*)?([\w$%]+)")


def grid_synchronizing_symbols(ptx: bytes) -> frozenset[str]:
    """The kernels that need a cooperative launch.

    `this_grid()` reads the address of the driver's barrier from two environment registers, and
    `sync()` traps if there is none. A kernel that only asks for its size or its ranks has no trap.
    """
    return _kernels_with(ptx, _READS_BARRIER, _TRAPS) if b"%envreg" in ptx else frozenset()


def printing_symbols(ptx: bytes) -> frozenset[str]:
    return _kernels_with(ptx, _MAY_PRINT) if b"vprintf" in ptx else frozenset()


def _kernels_with(ptx: bytes, *patterns: re.Pattern[str]) -> frozenset[str]:
    head, *parts = _FUNCTION.split(ptx.decode(errors="replace"))
    bodies: dict[str, str] = {}
    for symbol, body in zip(parts[1::3], parts[2::3], strict=True):
        bodies[symbol] = bodies.get(symbol, "") + body  # a declaration may come first

    kernels = {name for kind, name in zip(parts[::3], parts[1::3], strict=True) if kind == "entry"}
    mentioned = re.findall(r"[\w$%]+", _CALL.sub("", head + "".join(parts[2::3])))
    address_taken = (bodies.keys() & mentioned) - kernels

    def has_all(kernel: str) -> bool:
        reached, unvisited = {}, [kernel]
        while unvisited:
            if (symbol := unvisited.pop()) in bodies and symbol not in reached:
                reached[symbol] = bodies[symbol]
                unvisited += _CALL.findall(bodies[symbol])
                if ".callprototype" in bodies[symbol]:  # a call by pointer
                    unvisited += address_taken
        return all(any(map(each.search, reached.values())) for each in patterns)

    return frozenset(filter(has_all, kernels))
