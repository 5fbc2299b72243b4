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
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from aiogpu._devices.loader import Loader, Program
from aiogpu._errors import AiogpuError, ArgumentError, CompileError
from aiogpu._program import names
from aiogpu._program.compiling.probe import blamed
from aiogpu._program.function import Function
from aiogpu._program.module import Kernel, Module
from aiogpu._program.signature import Parameter
from aiogpu._program.source import Source
from aiogpu._program.usage import with_usage

_TYPE_KERNEL = "aiogpu_type_of"


@dataclass(slots=True)
class _Loaded:
    program: Program
    functions: dict[str, Function]
    used: set[str] = field(default_factory=set)
    globals_exposed: bool = False
    written: set[str] = field(default_factory=set)
    """The globals that the host has set."""
    types: dict[str, Parameter | None] = field(default_factory=dict)
    """A pointer to each global that has been asked about."""


class Global(NamedTuple):
    address: int
    nbytes: int
    owner: object
    """Keeps the address valid."""
    pointer: Parameter | None
    """The type of a pointer to it, if there is source to tell."""
    source: Source
    written: set[str]
    """Whoever writes the global adds its name here, so that a reload keeps the value."""


@dataclass(frozen=True, slots=True)
class Reload:
    """New code that is loaded, and that nothing leads to yet."""

    module: Module
    source: Source
    fresh: _Loaded
    copies: list[tuple[int, int, int]]
    """The target, the source and the size of each global that is to keep its value."""
    old_source: Source
    old: _Loaded | None
    written: set[str]
    """What `old.written` was."""

    def swap(self) -> bool:
        """Never blocks. False if the module has changed meanwhile, and must be prepared again."""
        old, module = self.old, self.module
        if module._source is not self.old_source or (old and old.written != self.written):
            return False
        module._replace_source(self.source)
        module._note_compiled(self.source, self.source.kernel_names, self.fresh.functions)
        return True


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

    def symbol(self, module: Module, name: str) -> Global:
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
            pointer = self._type_of(source, loaded, name)
            return Global(*found, loaded.program, pointer, source, loaded.written)

    def unload(self, module: Module | None) -> None:
        """Forget a module, or all. The code goes once no work in flight needs it."""
        with self._lock:
            states = [item for item in self._states.items() if module is None or item[0] is module]
        for each, state in states:
            with state.lock:
                state.loaded.clear()
                each._drop_plans()

    def prepare_reload(self, module: Module, content: str | bytes | None) -> Reload:
        """Load `content`, or what is now on disk. The old code serves until the swap."""
        state = self._state(module)
        with state.lock:
            old_source, source = module._source, module._read_again(content)
            old, fresh = state.loaded.get(old_source), self._build(module, source)
            fresh.used = set() if old is None else set(old.used)
            for name in sorted(fresh.used - fresh.functions.keys()):
                # Half-saved files compile too, so losing a kernel that is in use is a bad edit.
                raise CompileError(
                    f"Cannot reload {source.name}: kernel {name!r} is in use, but the new "
                    "code lacks it. Restore it, or unload the module first.",
                    self._reason_for_lack(source, name),
                )
            for other in list(_libraries):
                there = other._state(module).loaded.get(old_source)
                if other is not self and there and _lasting(old_source, there, source):
                    raise CompileError(
                        f"Cannot reload {source.name}: its globals are in use on another device, "
                        "and would be reset there. Unload the module on that device first."
                    )
            written = set() if old is None else set(old.written)
            copies = [] if old is None else self._carry_over(old_source, old, source, fresh)
            state.loaded[source] = fresh
            return Reload(module, source, fresh, copies, old_source, old, written)

    def _carry_over(
        self, old_source: Source, old: _Loaded, source: Source, fresh: _Loaded
    ) -> list[tuple[int, int, int]]:
        copies = []
        for name in _lasting(old_source, old, source):
            before, after = old.program.symbol(name), fresh.program.symbol(name)
            if before is None or after is None:
                continue
            is_alike = before[1] == after[1]
            if name in old.written:
                types = self._type_of(old_source, old, name), self._type_of(source, fresh, name)
                if not is_alike or (all(types) and types[0] != types[1]):
                    raise CompileError(
                        f"Cannot reload {source.name}: the global {name!r} has been written, but "
                        "the new code changes its type. Restore it, or unload the module first."
                    )
                fresh.written.add(name)
            if is_alike:
                copies.append((after[0], *before))
        fresh.globals_exposed = bool(copies)
        return copies

    def _type_of(self, source: Source, loaded: _Loaded, name: str) -> Parameter | None:
        """The compiler tells it as the parameter of a kernel that is made for the purpose."""
        if name not in loaded.types:
            loaded.types[name] = None
            if source.text is not None:
                text = f"{source.text}\n\n__global__ void {_TYPE_KERNEL}(decltype(&{name})) {{}}"
                with contextlib.suppress(AiogpuError):  # no NVRTC, or source that only nvcc takes
                    if found := self.loader.signature(replace(source, text=text), _TYPE_KERNEL):
                        loaded.types[name] = with_usage(found, source.outline).parameters[0]
        return loaded.types[name]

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


def _lasting(old_source: Source, old: _Loaded, source: Source) -> list[str]:
    """The globals whose values a reload keeps: what the host set, and what kernels may have.

    An edit of an initial value must take effect. So must an edit of a macro that it names.
    """
    unedited = [
        name
        for name, words in old_source.outline.definitions.items()
        if old.used
        and words == source.outline.definitions.get(name)
        and "__constant__" not in words
        and not ("=" in words and any(map(str.isidentifier, words[words.index("=") :])))
    ]
    return sorted(old.written.union(unedited))


_libraries: weakref.WeakSet[Library] = weakref.WeakSet()


def reset_after_fork() -> None:
    for library in _libraries:
        library._lock = threading.Lock()
        for state in library._states.values():
            state.lock = threading.Lock()
