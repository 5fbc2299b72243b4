"""The modules that are loaded on one device. Every method blocks and is thread-safe.

Invariants:
- Nothing stored here refers to a `Module` or a `Kernel`, so dropping those releases the code.
- Only weak references lead to a `Source`, so old code goes with the last launch that wants it.
- The kernels of one source on one device share one set of globals.
- A kernel's plans are dropped only once the code that it should lead to is in place.
"""

import contextlib
import copy
import math
import threading
import time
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
    program: Program
    functions: dict[str, Function]
    used: set[str] = field(default_factory=set)
    globals_exposed: bool = False


@dataclass(frozen=True, slots=True)
class _Failure:
    """A failed load. Those who had asked by then get its error, and later callers try again."""

    source: weakref.ref[Source]
    name: str | None
    """The kernel that failed, or None if the whole source did."""
    error: CompileError
    time: float


@dataclass(slots=True)
class _ModuleState:
    lock: threading.Lock = field(default_factory=threading.Lock)
    loaded: weakref.WeakKeyDictionary[Source, _Loaded] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    failure: _Failure | None = None


class Library:
    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self._states: weakref.WeakKeyDictionary[Module, _ModuleState] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        _libraries.add(self)

    def function(
        self, kernel: Kernel, source: Source | None = None, asked_at: float = math.inf
    ) -> Function:
        """The kernel's code, loaded if need be. `source` may be one that a reload has replaced.

        `asked_at` is the `time.monotonic()` of a request that has waited in a queue.
        """
        module, name = kernel.module, kernel.name
        source = source or module._source
        loaded = self._state(module).loaded.get(source)
        # Taking no lock here lets old code serve while a reload compiles.
        if loaded is not None and name in loaded.used:
            return loaded.functions[name]
        with self._holding(module, source, name, asked_at) as loaded:
            if name not in loaded.functions:
                loaded = self._add(module, source, loaded, name)
            loaded.used.add(name)
            return loaded.functions[name]

    def load(self, module: Module, asked_at: float = math.inf) -> list[Kernel]:
        """Load the plain kernels, and the template instances that have been named."""
        source = module._source
        with self._holding(module, source, asked_at=asked_at) as loaded:
            # This skips names that have been refused, such as kernels that an #if removes.
            for name in list(module):
                if name not in loaded.functions and name not in source.kernel_names:
                    loaded = self._add(module, source, loaded, name)
            return [module._kernel(name) for name in loaded.functions]

    def symbol(self, module: Module, name: str) -> tuple[int, int, object]:
        """A global's address and size, and an object that keeps them valid."""
        source = module._source
        with self._holding(module, source) as loaded:
            is_name = isinstance(name, str) and name.replace("::", "_").isidentifier()
            found = loaded.program.symbol(name) if is_name else None
            if found is None:
                known = [other for other in source.outline.variables if other != name]
                hint = names.closest(str(name), known, "globals") if known else ""
                raise ArgumentError(
                    f"{source.name} has no global {name!r}. "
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
                state.loaded.clear()
                each._drop_plans()

    def reload(self, module: Module, content: str | bytes | None) -> None:
        """Swap in `content`, or what is now on disk. After any error the old code still serves."""
        state = self._state(module)
        with state.lock:
            source = module._read_again(content)
            old, fresh = state.loaded.get(module._source), self._build(module, source)
            fresh.used = set() if old is None else set(old.used)
            for name in sorted(fresh.used - fresh.functions.keys()):
                # Half-saved files compile too, so losing a kernel that is in use is a bad edit.
                raise CompileError(
                    f"Cannot reload {source.name}: kernel {name!r} is in use, but the new "
                    "code lacks it. Restore it, or unload the module first.",
                    self._reason_for_lack(source, name),
                )
            state.loaded[source] = fresh
            module._replace_source(source)
            module._note_compiled(source, source.kernel_names, fresh.functions)

    def _state(self, module: Module) -> _ModuleState:
        with self._lock:
            return self._states.get(module) or self._states.setdefault(module, _ModuleState())

    @contextlib.contextmanager
    def _holding(
        self, module: Module, source: Source, name: str = "", asked_at: float = math.inf
    ) -> Iterator[_Loaded]:
        """Hold the module's lock, with `source` loaded."""
        state, asked_at = self._state(module), min(asked_at, time.monotonic())
        with state.lock:
            last = state.failure
            if (
                last
                and last.time > asked_at
                and last.source() is source
                and last.name in (None, name)
            ):
                raise copy.copy(last.error)
            attempted = None
            try:
                loaded = state.loaded.get(source)
                if loaded is None:
                    loaded = state.loaded[source] = self._build(module, source)
                    module._note_compiled(source, source.kernel_names, loaded.functions)
                attempted = name
                yield loaded
            except CompileError as error:
                kept = copy.copy(error)  # a copy has no traceback
                state.failure = _Failure(weakref.ref(source), attempted, kept, time.monotonic())
                raise

    def _build(self, module: Module, source: Source) -> _Loaded:
        program = names.build_with_valid_names(
            module._names_for(source), lambda valid: self.loader.load(source, valid)
        )
        return _Loaded(program, dict(program.functions))

    def _add(self, module: Module, source: Source, loaded: _Loaded, name: str) -> _Loaded:
        """Load a kernel that was named after its module was loaded, or say why it cannot be."""
        # A second copy of the code would have globals of its own, so compile all of it again.
        whole = bool(source.outline.variables)
        wanted = [*loaded.functions, name] if whole else [name]
        try:
            names.resolve(source, name)
            program = None if source.text is None else self.loader.load(source, wanted)
            if program is None or name not in program.functions:
                raise names.unknown_kernel(source, name, loaded.functions)
        except (CompileError, names.UnknownKernel) as error:
            module._note_compiled(source, asked=[name], found=[])
            undefined = isinstance(error, CompileError) and blamed(error.log, wanted)
            if undefined and not names.is_declared(source, name):
                raise names.unknown_kernel(source, name, loaded.functions) from error
            raise
        module._note_compiled(source, asked=[name], found=[name])
        if not whole:
            loaded.functions[name] = program.functions[name]
            return loaded
        if loaded.globals_exposed or (loaded.used and source.outline.kernels_keep_state):
            raise CompileError(
                f"Cannot add {name!r} to {source.name}: compiling it again would reset its "
                f"globals ({', '.join(source.outline.variables)}), which are in use. Take "
                f"module[{name!r}] before the module's first use, or reload the module."
            )
        loaded = _Loaded(program, dict(program.functions), set(loaded.used))
        self._state(module).loaded[source] = loaded
        module._drop_plans()
        return loaded

    def _reason_for_lack(self, source: Source, name: str) -> str:
        if source.text is not None and names.is_declared(source, name):
            try:
                self.loader.load(source, [name])
            except CompileError as error:
                return error.log
        return ""


_libraries: weakref.WeakSet[Library] = weakref.WeakSet()


def reset_after_fork() -> None:
    for library in _libraries:
        library._lock = threading.Lock()
        for state in library._states.values():
            state.lock = threading.Lock()
