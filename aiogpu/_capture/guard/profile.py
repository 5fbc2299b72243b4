"""The code that ran in a function's calls, and the names that this code uses."""

import collections
import functools
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar, cast

from aiogpu._capture.guard.names import Names, names_in
from aiogpu._pump import call_profiled
from aiogpu._third_party import torch_state

T = TypeVar("T")
_FOUNDATIONS = ("aiogpu", "cupy", "cupyx", "jax", "numba", "numpy", "onnxruntime", "triton")
Scope = dict[str, Any]
_Ran = dict[int, tuple[CodeType, Scope, set[int]]]
"""By the code's id: the code, its globals, and the ids of its first arguments' classes."""


def package_of(module: object) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


@functools.cache
def is_infrastructure(module: str | None) -> bool:
    """Whether the module is Python's, ours or a like one, and so holds no model's settings."""
    if str(module).startswith(torch_state.COMPILER_PACKAGES):
        return True
    return package_of(module) in (*_FOUNDATIONS, *sys.stdlib_module_names)


def is_installed(scope: Scope) -> bool:
    return "-packages" in str(scope.get("__file__"))


class Profile:
    def __init__(self) -> None:
        self.attributes: set[str] = set()
        """Those that may be read of any object."""
        self.methods: set[str] = set()
        self.optional: set[str] = set()
        self.of_receiver: dict[int, set[str]] = collections.defaultdict(set)
        """By the id of a class: the attributes that are read of its instances alone."""
        self.after: dict[str, set[str]] = collections.defaultdict(set)
        self.steady: _Ran = {}
        """What ran in calls that were warm. A first call also imports, compiles and tunes."""
        self._first: _Ran = {}
        self._mentions: dict[tuple[str, bool], list[Names]] = {}

    def call(self, call: Callable[[], T], *, is_steady: bool) -> T:
        ran: _Ran = {}
        try:
            return cast(T, call_profiled(call, ran, not is_steady))
        finally:
            # A new size may be compiled, and no setting of the model is in the code that does it.
            compiles = any(
                scope.get("__name__") == torch_state.TRACER for _, scope, _ in ran.values()
            )
            known = self.steady if is_steady and not compiles else self._first
            for key, (code, scope, receivers) in ran.items():
                known.setdefault(key, (code, scope, set()))[2].update(receivers)
            self._mentions = {}

    def gather(self) -> None:
        for code, scope, receivers in self.steady.values():
            if package_of(scope.get("__name__")) not in ("aiogpu", "logging"):
                names = self.include(code)
                for each in receivers if names.of_receiver else ():
                    self.of_receiver[each] |= names.of_receiver

    def include(self, code: CodeType) -> Names:
        names = names_in(code)
        self.attributes |= names.of_others
        self.methods |= names.methods
        self.optional |= names.optional
        for name, attributes in names.after.items():
            self.after[name] |= attributes
        return names

    def changes(self, name: str) -> bool:
        """Whether the code binds that name, or changes a container of that name."""
        return any(name in each.changed for each in self._mentioning(name))

    def carries(self, name: str, *, exactly: bool = False) -> bool:
        return any(name in each.carried for each in self._mentioning(name, exactly=exactly))

    def computes(self, name: str) -> bool:
        return any(name in each.computed for each in self._mentioning(name))

    def uses(self, name: str, *, exactly: bool = False) -> bool:
        return any(name in each.used for each in self._mentioning(name, exactly=exactly))

    def sets_attributes_of(self, owner: int) -> bool:
        """Whether an instance of the class with that id had its `__setattr__` called."""
        return any(
            code.co_name == "__setattr__" and owner in receivers
            for code, _, receivers in list(self.steady.values())
        )

    def _mentioning(self, name: str, *, exactly: bool = False) -> list[Names]:
        """`exactly` leaves out libraries' local variables, which may merely have the same name."""
        if (found := self._mentions.get((name, exactly))) is None:
            found = self._mentions[name, exactly] = [
                names_in(code)
                for code, scope, _ in [*self.steady.values(), *self._first.values()]
                if name in (*code.co_names, *code.co_freevars, *code.co_consts)
                or (name in code.co_varnames and not (exactly and is_installed(scope)))
                if code.co_name not in ("__init__", "<module>")
                and package_of(module := scope.get("__name__")) != "aiogpu"
                and not (exactly and is_infrastructure(module))
            ]
        return found
