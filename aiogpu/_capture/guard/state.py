"""Walks from a function through the names that its code used, and watches what it finds."""

import collections
import contextlib
import enum
import functools
import gc
import weakref
from collections.abc import Callable, Iterable
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from aiogpu._capture.guard.names import EVERY
from aiogpu._capture.guard.profile import (
    Profile,
    Scope,
    is_infrastructure,
    is_installed,
    package_of,
)
from aiogpu._capture.guard.readings import host_values, read_tensor, switches
from aiogpu._libraries import CPU, TORCH, Mismatch
from aiogpu._pump import ABSENT, TensorLayout, Watch
from aiogpu._third_party import torch_state
from aiogpu._work.arrays import loaded
from aiogpu._work.named import Holder

# A model is a few thousand objects, but a bound method may lead to the whole application.
_MOST_OBJECTS = 200_000
_PLAIN = frozenset([bool, bytes, complex, float, int, str, type(None), object, CodeType, FrameType])
_IMMUTABLE_TYPE = 1 << 8
# What these hold changes all the time, and never reaches a kernel.
_UNRELATED = {
    "_asyncio", "_io", "_queue", "_thread", "aiogpu", "asyncio", "concurrent", "jax", "jaxlib",
    "logging", "numba", "queue", "trio", "triton",
}  # fmt: skip


class Kind(enum.Enum):
    NAMES = enum.auto()
    """Some of the variables of a module, a class, an object or a closure."""
    DICT = enum.auto()
    """Or a set."""
    ITEMS = enum.auto()
    VALUE = enum.auto()
    TENSOR = enum.auto()
    SWITCH = enum.auto()


class Reach(enum.Enum):
    NAMED = enum.auto()
    WHOLE = enum.auto()
    """Below `torch.compile`, whose code does not run as Python, so that any name may matter."""
    UNWATCHED = enum.auto()
    """Within a library's cache, which matters only for its arrays."""


class Place(NamedTuple):
    path: str
    name: str
    """The last variable or attribute on the path."""
    reach: Reach = Reach.NAMED

    def attribute(self, name: str) -> "Place":
        return Place(f"{self.path}.{name}" if self.path else name, name, self.reach)

    def item(self, key: object) -> "Place":
        if self.name in torch_state.MODULE_MEMBERS and isinstance(key, str):
            return self._replace(path=self.path.rpartition(".")[0]).attribute(key)
        text = repr(key) if type(key) in _PLAIN else "..."
        return self._replace(path=f"{self.path}[{text}]")


class Subject(NamedTuple):
    kind: Kind
    place: Place
    keys: tuple[str, ...] = ()
    owner: int = 0
    """The id of a tensor, or of the class of the object whose attributes these are."""


class Reached(NamedTuple):
    path: str
    array: Any
    """One of the device's arrays, or a tensor on the device."""
    memory: object
    """Keeps the memory alive, even if the tensor is given another storage."""


class Arrays(NamedTuple):
    """What counts as being on the device."""

    array_type: type
    tensor_device: str
    are_tensors: bool = True
    """Whether the function gets any."""


class State:
    """The state at the time of the walk. `subjects` describes those of `watch`, in their order."""

    def __init__(self, profile: Profile, device: Arrays, ignored: set[str]) -> None:
        self.watch = Watch()
        self.subjects: list[Subject] = []
        self.arrays: list[Reached] = []
        self.holders: dict[int, object] = {}
        """By id, the objects, containers and arrays that can be changed."""
        self.has_raw_kernels = False
        """Their modules may have `__device__` variables, which no array shows."""
        self._raw_types = (
            *(loaded("cupy", name) for name in ("RawKernel", "RawModule")),
            loaded("cupy.cuda.function", "Function"),
        )
        self._profile, self._ignored = profile, ignored
        self._array_type, self._device_type, self._gets_tensors = device
        self._tensor_type = loaded("torch", "Tensor")
        self._seen: dict[tuple[int, Reach | str], object] = {}
        self._left: collections.deque[tuple[Any, Place]] = collections.deque()
        self._class_names: dict[tuple[type, Reach], set[str]] = {}
        self._any_attribute = profile.attributes.union(
            profile.methods, *profile.of_receiver.values()
        )

    def add_values(self, values: dict[str, object]) -> "State":
        """All that they lead to, whatever names the code has used."""
        for path, value in values.items():
            self._reach(value, Place(path, "", Reach.WHOLE))
        self._walk()
        return self

    def add_function(self, function: object) -> "State":
        profile = self._profile
        self._reach(function, Place(type(function).__name__, ""))
        scopes: dict[int, tuple[Scope, set[str]]] = {}
        for code, scope, _ in profile.steady.values():
            if not is_infrastructure(scope.get("__name__")):
                scopes.setdefault(id(scope), (scope, set()))[1].update(
                    profile.include(code).globals
                )
        # The user's own first, so that an object gets the path by which the user knows it.
        self._walk()
        for scope, names in sorted(scopes.values(), key=lambda each: is_installed(each[0])):
            self._globals(scope, names, Reach.NAMED)
            self._walk()
        if self._tensor_type and (
            self._gets_tensors or any(s.kind is Kind.TENSOR for s in self.subjects)
        ):
            for path, read in switches().items():
                self._add(Subject(Kind.SWITCH, Place(path, "")), self.watch.add_reading(read))
        self._seen.clear()
        self.memory = [each.memory for each in self.arrays]
        return self

    def _walk(self) -> None:
        while self._left and len(self._seen) < _MOST_OBJECTS:
            self._visit(*self._left.popleft())

    def _reach(self, value: object, place: Place) -> None:
        if place.path in self._ignored:
            place = place._replace(reach=Reach.UNWATCHED)
        key = id(value), place.reach
        if type(value) not in _PLAIN and key not in self._seen:
            self._seen[key] = value
            self._left.append((value, place))

    def _add(self, subject: Subject, value: Any) -> Any:
        self.subjects.append(subject)
        return value

    def _visit(self, value: Any, place: Place) -> None:
        kind = type(value)  # which, unlike `isinstance`, runs none of the object's code
        if kind.__module__ == torch_state.OPERATORS:
            return
        if issubclass(kind, self._array_type):
            self.holders[id(value)] = value
            self.arrays.append(Reached(place.path, value, value))
        elif issubclass(kind, self._tensor_type):
            self._tensor(value, place)
        elif issubclass(kind, np.ndarray | bytearray):
            self._reading(functools.partial(host_values, np.asarray(value)), place)
        elif issubclass(kind, ModuleType):
            self._module(value, place)
        elif issubclass(kind, type):
            self._class(value, place.reach)
        elif kind is FunctionType:
            self._function(value, place)
        elif kind is MethodType or kind is BuiltinFunctionType:
            self._reach(getattr(value, "__func__", None), place)
            if not issubclass(type(value.__self__), ModuleType):
                self._reach(
                    value.__self__, place._replace(path=place.path if place.name else "self")
                )
        elif issubclass(kind, weakref.ref):
            # Not an array, which the recording would then keep alive.
            if not issubclass(type(target := value()), (self._array_type, self._tensor_type)):
                self._reach(target, place)
        elif issubclass(kind, self._raw_types):
            self.has_raw_kernels = True
        elif issubclass(kind, Holder):
            self._contents(value._held, place)
        elif package_of(kind.__module__) not in _UNRELATED:
            self._contents(value, place)
            self._object(value, place)

    def _tensor(self, tensor: Any, place: Place) -> None:
        try:
            storage = tensor.untyped_storage()
            read_tensor(tensor)
        except RuntimeError:  # it is sparse, or it wraps other tensors
            for each in torch_state.parts_of(tensor):
                self._reach(each, place)
            return
        if tensor.device.type == self._device_type:
            self.holders[id(tensor)] = tensor
            self.arrays.append(Reached(place.path, tensor, storage))
        elif tensor.device.type == "cpu":
            with contextlib.suppress(Mismatch):  # NumPy has no view of it
                self._reach(TORCH.describe(tensor, CPU).owner, place)
        if place.reach is Reach.UNWATCHED:
            return
        subject = Subject(Kind.TENSOR, place, owner=id(tensor))
        if offsets := torch_state.tensor_layout():
            self._add(subject, self.watch.add_tensor(tensor, read_tensor, TensorLayout(*offsets)))
        else:
            self._add(subject, self.watch.add_reading(functools.partial(read_tensor, tensor)))
        if vars(tensor):  # such as the scales of a quantized weight
            self._names(vars(tensor), self._any_attribute & vars(tensor).keys(), place)

    def _reading(self, read: Callable[[], Any], place: Place, kind: Kind = Kind.VALUE) -> Any:
        if place.reach is Reach.UNWATCHED:
            return read()
        return self._add(Subject(kind, place), self.watch.add_reading(read))

    def _names(self, scope: Scope, names: Iterable[str], place: Place, owner: int = 0) -> None:
        if not (keys := tuple(sorted(each for each in names if type(each) is str))):
            return
        if place.reach is Reach.UNWATCHED:
            values = list(map(scope.get, keys))
        else:
            subject = Subject(Kind.NAMES, place, keys, owner)
            values = self._add(subject, self.watch.add_dict(scope, keys))
        for key, value in zip(keys, values, strict=True):
            if type(value) not in _PLAIN:
                self._reach(value, place.attribute(key))

    def _globals(self, scope: Scope, names: set[str], reach: Reach) -> None:
        module = scope.get("__name__", "")
        place = Place("" if module == "__main__" else module, "", reach)
        # A library's caches, and the private flags that its own code sets.
        caches = {
            each
            for each in (names if is_installed(scope) else ())
            if "cache" in each.lower()
            or (each[0] == "_" and type(scope.get(each)) is bool and self._profile.changes(each))
        }
        self._names(scope, caches, place._replace(reach=Reach.UNWATCHED))
        self._names(scope, names - caches, place)

    def _module(self, module: ModuleType, place: Place) -> None:
        scope = vars(module)
        del self._seen[id(module), place.reach]  # since other code may know it by another name
        key = id(module), place.name
        if key in self._seen or is_infrastructure(scope.get("__name__")):
            return
        self._seen[key] = module
        names = set(self._profile.after[place.name])
        if not is_installed(scope):
            names |= self._any_attribute & scope.keys()
            if EVERY in names:
                names |= {each for each in list(scope) if not each.startswith("__")}
        self._globals(scope, names - {EVERY}, place.reach)

    def _function(self, function: FunctionType, place: Place) -> None:
        code, scope = function.__code__, function.__globals__
        if (original := torch_state.compiled_original(function)) is not None:
            return self._reach(original, place._replace(reach=Reach.WHOLE))
        if place.reach is Reach.WHOLE and not is_installed(scope):
            if not is_infrastructure(scope.get("__name__")):
                self._globals(scope, self._include_nested(code), place.reach)
        elif id(code) not in self._profile.steady and place.reach is not Reach.WHOLE:
            return
        inside = Place("", "", place.reach)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__" and (id(cell), place.reach) not in self._seen:
                self._seen[id(cell), place.reach] = cell
                subject = Subject(Kind.NAMES, inside, (name,))
                self._reach(
                    self._add(subject, self.watch.add_items(cell))[0], inside.attribute(name)
                )
        defaults = zip(
            code.co_varnames[: code.co_argcount][::-1],
            (function.__defaults__ or ())[::-1],
            strict=False,
        )
        for name, value in (*defaults, *(function.__kwdefaults__ or {}).items()):
            self._reach(value, inside.attribute(name))
        if not is_installed(scope):
            own = inside.attribute(function.__name__)
            self._names(vars(function), self._any_attribute & vars(function).keys(), own)

    def _include_nested(self, code: CodeType) -> set[str]:
        """Counts the code as having run, and returns its globals."""
        nested = (each for each in code.co_consts if isinstance(each, CodeType))
        return self._profile.include(code).globals.union(*map(self._include_nested, nested))

    def _class(self, kind: type, reach: Reach) -> set[str]:
        """Watches the class attributes that matter, in all the bases, and returns their names."""
        if (names := self._class_names.get((kind, reach))) is not None:
            return names
        bases = [each for each in kind.__mro__ if not each.__flags__ & _IMMUTABLE_TYPE]
        # The only way to a class's own dict, which `vars` hides behind a proxy.
        scopes = [gc.get_referents(vars(each))[0] for each in bases]
        names = self._class_names[kind, reach] = {
            name
            for base, scope in zip(bases, scopes, strict=True)
            for name, value in list(scope.items())
            if (
                type(value) is FunctionType and id(value.__code__) in self._profile.steady
                if name.startswith("__")
                else name in self._any_attribute
                or (reach is Reach.WHOLE and package_of(base.__module__) != "torch")
            )
        }
        for base, scope in zip(bases, scopes, strict=True):
            if not is_infrastructure(base.__module__):
                self._names(scope, names, Place(base.__name__, "", reach))
        return names

    def _contents(self, value: Any, place: Place) -> None:
        kind, is_watched = type(value), place.reach is not Reach.UNWATCHED
        pairs: Iterable[tuple[object, object]] = ()
        if issubclass(kind, dict) and dict.__contains__(value, "__builtins__"):
            return  # a module's globals, of which only the names that its code uses matter
        if issubclass(kind, dict):
            pairs = list(dict.items(value))
            if is_watched:
                flat = self._add(Subject(Kind.DICT, place), self.watch.add_dict(value, None))
                pairs = zip(flat[::2], flat[1::2], strict=True)
        elif issubclass(kind, list) and is_watched:
            pairs = enumerate(self._add(Subject(Kind.ITEMS, place), self.watch.add_items(value)))
        elif issubclass(kind, set):
            pairs = enumerate(self._reading(functools.partial(set, value), place, Kind.DICT))
        elif issubclass(kind, collections.deque):
            pairs = enumerate(self._reading(functools.partial(list, value), place, Kind.ITEMS))
        elif issubclass(kind, tuple | list | frozenset):
            pairs = enumerate(value)
        elif issubclass(kind, loaded("torch.jit", "ScriptModule")):
            pairs = [*value.named_parameters(), *value.named_buffers()]
        elif kind.__flags__ & _IMMUTABLE_TYPE:  # a partial, a property, an `lru_cache`...
            own = getattr(value, "__dict__", {})
            if hasattr(kind, "cache_info"):
                wrapped = getattr(own.get("__wrapped__"), "__globals__", {})
                reach = Reach.UNWATCHED if is_installed(wrapped) else place.reach
                place = Place(place.path, "cache", reach)
            for each in gc.get_referents(value):
                if each is not own:
                    self._reach(each, place)
        for key, each in pairs:
            if type(each) not in _PLAIN:
                self._reach(each, place.item(key))

    def _object(self, value: object, place: Place) -> None:
        profile, kind = self._profile, type(value)
        # Not a constant such as a dtype, which unrelated code names too.
        if (
            issubclass(kind, dict | list | set)
            or not kind.__flags__ & _IMMUTABLE_TYPE
            or kind is SimpleNamespace
        ):
            self.holders[id(value)] = value
        if kind in (dict, list, tuple, set, collections.OrderedDict):
            return
        inherited = self._class(kind, place.reach)
        own = profile.of_receiver.get(id(kind), set())
        for name in inherited:
            if type(slot := getattr(kind, name, None)) is MemberDescriptorType:
                read = functools.partial(_read_slot, slot, value)
                self._reach(self._reading(read, place.attribute(name)), place.attribute(name))
        with contextlib.suppress(AttributeError):
            scope = object.__getattribute__(value, "__dict__")
            present = set(scope)
            names = own | profile.optional | (profile.attributes & (present | inherited))
            names |= profile.methods & (inherited | {n for n in present if callable(scope.get(n))})
            if place.reach is Reach.WHOLE or EVERY in own or EVERY in profile.after[place.name]:
                names |= present | inherited
            self._names(scope, names - {EVERY} - torch_state.MODULE_BOOKKEEPING, place, id(kind))
            for name in present - names:  # which native code may read
                if issubclass(type(scope.get(name)), (self._array_type, self._tensor_type)):
                    unwatched = place.attribute(name)._replace(reach=Reach.UNWATCHED)
                    self._reach(scope.get(name), unwatched)


def _read_slot(slot: MemberDescriptorType, owner: object) -> object:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return ABSENT
