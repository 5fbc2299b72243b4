"""The modules that are loaded on one device. Every method blocks and is thread-safe.

Invariants:
- Nothing stored here refers to a `Module` or a `Kernel`, so dropping those releases the code.
- A module's kernels on one device share one set of globals.
- `Kernel._plans` is replaced only once the code that it should lead to is in place.
"""

import contextlib
import copy
import os
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

from aiogpu._devices.loader import Loader, Program
from aiogpu._errors import ArgumentError, CompileError
from aiogpu._program import names
from aiogpu._program.compiling.probe import blamed
from aiogpu._program.function import Function
from aiogpu._program.module import Kernel, Module
from aiogpu._program.source import Source


@dataclass(slots=True)
class _Loaded:
    source: Source
    program: Program
    functions: dict[str, Function]
    used: set[str] = field(default_factory=set)
    globals_exposed: bool = False

    @property
    def globals_may_have_changed(self) -> bool:
        return self.globals_exposed or (bool(self.used) and self.source.outline.kernels_keep_state)


@dataclass(slots=True)
class _ModuleState:
    lock: threading.Lock = field(default_factory=threading.Lock)
    loaded: _Loaded | None = None
    failure: tuple[Source, str | None, CompileError] | None = None
    """The last failed load and the kernel it was for, for the threads that waited on it."""


class Library:
    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self._states: weakref.WeakKeyDictionary[Module, _ModuleState] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        _libraries.add(self)

    def function(self, kernel: Kernel) -> Function:
        """The kernel's code, compiled and loaded if need be."""
        module, name = kernel.module, kernel.name
        state = self._state(module)
        loaded = state.loaded
        # Taking no lock here lets old code serve while a reload compiles.
        if loaded is not None and loaded.source is module._source and name in loaded.used:
            return loaded.functions[name]
        with self._current(module, name) as loaded:
            if name not in loaded.functions:
                loaded = self._add(module, state, loaded, name)
            loaded.used.add(name)
            return loaded.functions[name]

    def load(self, module: Module) -> list[Kernel]:
        """Load the plain kernels, and the template instances that have been named."""
        with self._current(module) as loaded:
            # This skips names that have been refused, such as kernels that an #if removes.
            for name in list(module):
                if name not in loaded.functions and name not in loaded.source.kernel_names:
                    loaded = self._add(module, self._state(module), loaded, name)
            return [module._kernel(name) for name in loaded.functions]

    def symbol(self, module: Module, name: str) -> tuple[int, int, object]:
        """A global's address and size, and an object that keeps them valid."""
        with self._current(module) as loaded:
            is_name = isinstance(name, str) and name.replace("::", "_").isidentifier()
            found = loaded.program.symbol(name) if is_name else None
            if found is None:
                known = [other for other in loaded.source.outline.variables if other != name]
                hint = names.closest(str(name), known, "globals") if known else ""
                raise ArgumentError(
                    f"{loaded.source.name} has no global {name!r}. "
                    + (hint or "It must be __device__ or __constant__, and not static or const.")
                )
            loaded.globals_exposed = True
            return *found, loaded.program

    def unload(self, module: Module | None) -> None:
        """Forget a module, or all. The code goes once no work in flight needs it."""
        with self._lock:
            states = [item for item in self._states.items() if module is None or item[0] is module]
        for each, state in states:
            with state.lock:
                state.loaded = None
                each._drop_plans()

    def reload(self, module: Module, source: str | bytes | None) -> None:
        """Swap in `source`, or what is now on disk. After any error the old code still serves."""
        state = self._state(module)
        with state.lock:
            fresh = self._build(module, module._read_again(source))
            in_use = state.loaded.used if state.loaded is not None else set()
            for name in sorted(in_use - fresh.functions.keys()):
                # Half-saved files compile too, so losing a kernel that is in use is a bad edit.
                raise CompileError(
                    f"Cannot reload {fresh.source.name}: kernel {name!r} is in use, but the new "
                    "code lacks it. Restore it, or unload the module first.",
                    self._reason_for_lack(fresh.source, name),
                )
            fresh.used = set(in_use)
            self._install(module, state, fresh)
            module._source = fresh.source
            module._drop_plans()

    def _state(self, module: Module) -> _ModuleState:
        with self._lock:
            return self._states.get(module) or self._states.setdefault(module, _ModuleState())

    @contextlib.contextmanager
    def _current(self, module: Module, name: str | None = None) -> Iterator[_Loaded]:
        """Hold the module's lock, with its present source loaded."""
        state = self._state(module)
        earlier = state.failure
        with state.lock:
            source, failure = module._source, state.failure
            if failure is not None and failure is not earlier:
                failed_source, failed_name, reason = failure
                if failed_source is source and failed_name in (None, name):
                    raise copy.copy(reason)
            attempted = None
            try:
                loaded = state.loaded
                if loaded is None or loaded.source is not source:
                    loaded = self._install(module, state, self._build(module, source))
                attempted = name or ""
                yield loaded
            except CompileError as error:
                state.failure = (source, attempted, copy.copy(error))  # a copy has no traceback
                raise

    def _build(self, module: Module, source: Source) -> _Loaded:
        program = names.build_with_valid_names(
            module._names_for(source), lambda valid: self.loader.load(source, valid)
        )
        return _Loaded(source, program, dict(program.functions))

    def _install(self, module: Module, state: _ModuleState, loaded: _Loaded) -> _Loaded:
        state.loaded = loaded
        module._missing = module._missing.union(loaded.source.kernel_names) - {*loaded.functions}
        return loaded

    def _add(self, module: Module, state: _ModuleState, loaded: _Loaded, name: str) -> _Loaded:
        """Load a kernel that was named after its module was loaded, or say why it cannot be."""
        source = loaded.source
        # A second copy of the code would have globals of its own, so compile all of it again.
        whole = bool(source.outline.variables) and source.foreign is None
        wanted = [*loaded.functions, name] if whole else [name]
        try:
            names.resolve(source, name)
            program = None if source.text is None else self.loader.load(source, wanted)
            if program is None or name not in program.functions:
                raise names.unknown_kernel(source, name, loaded.functions)
        except (CompileError, names.UnknownKernel) as error:
            module._missing |= {name}
            undefined = isinstance(error, CompileError) and blamed(error.log, wanted)
            if undefined and not names.is_declared(source, name):
                raise names.unknown_kernel(source, name, loaded.functions) from error
            raise
        module._missing -= {name}
        if not whole:
            loaded.functions[name] = program.functions[name]
            return loaded
        if loaded.globals_may_have_changed:
            raise CompileError(
                f"Cannot add {name!r} to {source.name}: compiling it again would reset its "
                f"globals ({', '.join(source.outline.variables)}), which are in use. Take "
                f"module[{name!r}] before the module's first use, or reload the module."
            )
        state.loaded = _Loaded(source, program, dict(program.functions), set(loaded.used))
        module._drop_plans()
        return state.loaded

    def _reason_for_lack(self, source: Source, name: str) -> str:
        if source.text is not None and names.is_declared(source, name):
            try:
                self.loader.load(source, [name])
            except CompileError as error:
                return error.log
        return ""


_libraries: weakref.WeakSet[Library] = weakref.WeakSet()


def _unlock_in_child() -> None:
    for library in _libraries:
        library._lock = threading.Lock()
        for state in library._states.values():
            state.lock = threading.Lock()


os.register_at_fork(after_in_child=_unlock_in_child)
