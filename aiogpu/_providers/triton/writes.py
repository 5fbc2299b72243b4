"""Finds out from Triton's IR which pointers a kernel may write through or read.

A pointer is read-only if every value derived from it goes only to a load. Any use that is not
known to be harmless counts as a write, so an operation that is new to us costs overlap, not order.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

_VALUE = r"%[\w$.-]+(?:#\d+)?"
_OPERATION = re.compile(r'( *)(?:(%[^=]*) = )?"?(\w+\.[\w.]+)"?(.*)')
_LOADS = {"tt.load", "tt.descriptor_load"}
_DERIVE_A_POINTER = {
    "arith.select", "tt.addptr", "tt.advance", "tt.bitcast", "tt.broadcast", "tt.expand_dims",
    "tt.make_tensor_ptr", "tt.reshape", "tt.splat", "tt.trans",
}  # fmt: skip

# The IR uses a name again once its scope has ended, so a value is a name and a count.
_Value = tuple[str, int]


@dataclass(frozen=True, slots=True)
class Writes:
    parameters: frozenset[int]
    """The indexes of the kernel's parameters that it may write through."""
    computed_addresses: bool
    """Whether it may write through an integer that it casts to a pointer."""
    only_stored: frozenset[int] = frozenset()
    """Those of `parameters` that it never reads through."""
    casts_addresses: bool = False
    """Whether it makes a pointer of an integer that does not come from one of its own pointers."""


def find_writes(ir: str) -> Writes:
    flow = _Flow()
    for line in ir.splitlines():
        if match := _OPERATION.fullmatch(line):
            indent, results, operation, rest = match.groups("")
            flow.add(len(indent), results, operation, rest)
    written = flow.origins(flow.escaped + flow.stored)
    read = flow.origins(flow.escaped + flow.loaded)
    indexes = frozenset(index for index, value in enumerate(flow.parameters) if value in written)
    return Writes(
        indexes,
        not written.isdisjoint(flow.cast_from_integers),
        frozenset(index for index in indexes if flow.parameters[index] not in read),
        not flow.from_own_pointers.issuperset(flow.cast_from_integers),
    )


class _Flow:
    def __init__(self) -> None:
        self.parameters: list[_Value] = []
        self.cast_from_integers: list[_Value] = []
        self.from_own_pointers: set[_Value] = set()
        self.loaded: list[_Value] = []
        self.stored: list[_Value] = []
        self.escaped: list[_Value] = []
        self._definitions: Counter[str] = Counter()
        self._derived_from: defaultdict[_Value, list[_Value]] = defaultdict(list)
        # By indent: where each operand of the `scf.yield` in that operation's body goes.
        self._yield_targets: dict[int, list[list[_Value]]] = {}

    def add(self, indent: int, results: str, operation: str, rest: str) -> None:
        if operation == "tt.func":
            parameters = [self._define(name) for name in re.findall(rf"({_VALUE}):", rest)]
            if rest.startswith(" public"):
                self.parameters = parameters
            return
        operands = [self._value(name) for name in re.findall(_VALUE, rest)]
        defined = [self._define(name) for name in _result_names(results)]
        self._yield_targets.pop(indent, None)
        if operation == "tt.ptr_to_int" or (
            operation not in _LOADS and self.from_own_pointers.intersection(operands)
        ):
            self.from_own_pointers.update(defined)
        if operation in _DERIVE_A_POINTER:
            self._derived_from[defined[0]] += operands
        elif operation in ("scf.for", "scf.if"):
            self._yield_targets[indent] = targets = [[value] for value in defined]
            # The first assignment is to the loop's counter.
            carried = re.findall(rf"({_VALUE}) = ({_VALUE})", rest)[1:]
            for each, (name, initial) in zip(targets, carried, strict=False):
                start = self._value(initial)
                each.append(self._define(name))
                for target in each:
                    self._derived_from[target].append(start)
        elif operation == "scf.yield" and indent - 2 in self._yield_targets:
            for each, operand in zip(self._yield_targets[indent - 2], operands, strict=True):
                for target in each:
                    self._derived_from[target].append(operand)
        elif operation == "tt.int_to_ptr":
            self.cast_from_integers += defined
        elif operation in _LOADS:
            self.loaded += operands
        elif operation == "tt.store":
            self.stored += operands[:1]
            self.escaped += operands[1:]
        else:
            self.escaped += operands

    def origins(self, values: list[_Value]) -> set[_Value]:
        """The values, and all that they are derived from."""
        found, unvisited = set(), list(values)
        while unvisited:
            if (value := unvisited.pop()) not in found:
                found.add(value)
                unvisited += self._derived_from[value]
        return found

    def _define(self, name: str) -> _Value:
        self._definitions[name] += 1
        return self._value(name)

    def _value(self, name: str) -> _Value:
        return name, self._definitions[name]


def _result_names(results: str) -> list[str]:
    """`%a:2` defines `%a#0` and `%a#1`."""
    names = []
    for name, count in re.findall(rf"({_VALUE})(?::(\d+))?", results):
        names += [f"{name}#{index}" for index in range(int(count))] if count else [name]
    return names
