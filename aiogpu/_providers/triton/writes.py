"""Finds out from Triton's IR which pointers a kernel may write through.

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


def find_writes(ir: str) -> Writes:
    flow = _Flow()
    for line in ir.splitlines():
        if match := _OPERATION.fullmatch(line):
            indent, results, operation, rest = match.groups("")
            flow.add(len(indent), results, operation, rest)
    written = flow.written()
    return Writes(
        frozenset(index for index, value in enumerate(flow.parameters) if value in written),
        not written.isdisjoint(flow.cast_from_integers),
    )


class _Flow:
    def __init__(self) -> None:
        self.parameters: list[_Value] = []
        self.cast_from_integers: list[_Value] = []
        self._definitions: Counter[str] = Counter()
        self._derived_from: defaultdict[_Value, list[_Value]] = defaultdict(list)
        self._escaped: list[_Value] = []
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
        elif operation not in _LOADS:
            self._escaped += operands

    def written(self) -> set[_Value]:
        found, unvisited = set(), list(self._escaped)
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
