"""Which names a piece of code reads and changes, as its bytecode shows."""

import collections
import dis
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

EVERY = "*"
"""Stands for every attribute, where code computes an attribute's name."""

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_APPENDERS = {"append", "appendleft", "clear", "extend", "insert"}
_MUTATORS = {"add", "move_to_end", "pop", "popitem", "popleft", "setdefault", "update"}
"""These may also give a result that depends on the object."""


class _Step(NamedTuple):
    operation: str
    argument: Any
    start: object
    """Where its expression begins in the source. All the steps of `a.b[c]` but `c` share that."""

    @property
    def name(self) -> str | None:
        is_named = self.operation.startswith(("LOAD_", "STORE_", "DELETE_"))
        return self.argument if is_named and isinstance(self.argument, str) else None


@dataclass(slots=True)
class Names:
    globals: set[str] = field(default_factory=set)
    of_receiver: set[str] = field(default_factory=set)
    """Attributes that it reads of its first argument."""
    of_others: set[str] = field(default_factory=set)
    """Attributes that it may read of any object."""
    methods: set[str] = field(default_factory=set)
    """Attributes that it may call of any object, which matter only if they are callable."""
    optional: set[str] = field(default_factory=set)
    """Those of `of_others` that it reads only if they exist."""
    after: dict[str, set[str]] = field(default_factory=lambda: collections.defaultdict(set))
    """For each name `a`, every `b` of an `a.b`."""
    changed: set[str] = field(default_factory=set)
    """Names and constant keys that it binds, and names whose container it changes."""
    used: set[str] = field(default_factory=set)
    """Names that it loads for another purpose than to change them."""
    carried: set[str] = field(default_factory=set)
    """Names that it uses and then changes, so that one call's value may reach the next."""
    computed: set[str] = field(default_factory=set)
    """Names that it binds to the result of an operator, as a counter is."""


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    names, steps = Names(), list(_steps(code))
    receiver = code.co_varnames[0] if code.co_argcount else None
    if any(
        step.operation in ("STORE_FAST", "STORE_DEREF") and step.name == receiver for step in steps
    ):
        receiver = None

    def note(owner: _Step, attribute: str, *, is_called: bool = False) -> None:
        is_local = owner.operation in ("LOAD_FAST", "LOAD_DEREF")
        if is_local and owner.name == receiver:
            names.of_receiver.add(attribute)
        else:
            (names.methods if is_called else names.of_others).add(attribute)
        names.after[owner.name or ""].add(attribute)

    for index, (before, step) in enumerate(itertools.pairwise(steps), 1):
        if step.operation in (*_ATTRIBUTE_LOADS, "LOAD_SUPER_ATTR"):
            note(before, step.argument, is_called=step.operation == "LOAD_METHOD")
        elif step.operation == "LOAD_CONST" and step.name and step.name.isidentifier():
            names.of_others.add(step.name)  # as for `self.__dict__["name"]`
        elif step.operation == "LOAD_GLOBAL":
            names.globals.add(step.argument)
            if step.argument in ("getattr", "hasattr", "vars"):
                owner, attribute = _looked_up(steps[index + 1 :])
                note(owner, attribute)
                names.optional.add(attribute)
    names.of_others.discard(EVERY)
    names.optional &= names.of_others
    _note_changes(names, steps)
    return names


def _steps(code: CodeType) -> Iterator[_Step]:
    """Its instructions, alike in every version of Python."""
    for each in dis.get_instructions(code):
        operation = each.opname.replace("_BORROW", "").replace("_CHECK", "")
        if operation == "LOAD_ATTR" and "NULL" in each.argrepr:
            operation = "LOAD_METHOD"
        start = each.positions and (each.positions.lineno, each.positions.col_offset)
        if operation.count("_FAST") == 2:  # two instructions in one
            first, second = operation.replace("FAST_", "FAST ").split()
            yield _Step(first, each.argval[0], start)
            yield _Step(second, each.argval[1], None)
        elif each.is_jump_target and operation in _ATTRIBUTE_LOADS:  # as in `(a or b).c`
            yield _Step("JOIN", None, None)
            yield _Step(operation, each.argval, start)
        elif operation == "KW_NAMES":
            yield _Step("LOAD_CONST", code.co_consts[each.arg or 0], None)
        elif operation not in ("EXTENDED_ARG", "PUSH_NULL"):
            yield _Step(operation, each.argval, start)


def _looked_up(arguments: list[_Step]) -> tuple[_Step, str]:
    """The object and the attribute in the arguments of a `getattr`."""
    end = 1
    while end < len(arguments) and arguments[end].operation in _ATTRIBUTE_LOADS:
        end += 1
    name = arguments[min(end, len(arguments) - 1)]
    rest = itertools.takewhile(lambda step: "CALL" not in step.operation, arguments[end:])
    is_built = any(each.operation.startswith(("FORMAT", "BINARY")) for each in rest)
    is_constant = name.operation == "LOAD_CONST" and name.name and not is_built
    return arguments[end - 1], name.argument if is_constant else EVERY


def _note_changes(names: Names, steps: list[_Step]) -> None:
    def calls(step: _Step, methods: set[str]) -> bool:
        return step.operation in _ATTRIBUTE_LOADS and step.argument in methods

    stores = [
        (index, step)
        for index, step in enumerate(steps)
        if step.operation.startswith(("STORE_", "DELETE_")) and step.operation != "STORE_FAST"
    ]
    computed = {
        step.start
        for index, step in stores
        if any(each.operation == "BINARY_OP" for each in steps[max(index - 3, 0) : index])
    }
    written = {step.start for _, step in stores}
    written |= {step.start for step in steps if calls(step, _APPENDERS)}
    # PyTorch's methods that work in place end in one underscore.
    in_place = {name for name in names.methods if name.endswith("_") and not name.endswith("__")}
    changed = written | {step.start for step in steps if calls(step, _MUTATORS | in_place)}
    changed |= {
        value.start
        for value, keywords in itertools.pairwise(steps)
        if type(keywords.argument) is tuple and keywords.argument[-1:] == ("out",)
    }
    aliases: dict[str, str] = {}  # as after `table = self.table`
    for before, step in itertools.pairwise(steps):
        if (name := step.name) is None:
            continue
        start = step.start
        if step.operation == "STORE_FAST":
            aliases[name] = before.name or name
            continue
        if step.operation == "LOAD_FAST":
            name = aliases.get(name, name)
        elif step.operation == "LOAD_CONST":
            start = before.start  # a key belongs to its container
        if start in changed:
            if name in names.used and name not in names.changed:
                names.carried.add(name)
            names.changed.add(name)
        if start in computed:
            names.computed.add(name)
        if start not in written:
            names.used.add(name)
