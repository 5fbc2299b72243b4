"""Values and errors on their way between processes.

Ray's own pickling would deliver arrays that are read-only views of its store, errors wrapped in
its own classes, and a new copy of a module with every call, to be loaded again each time.
"""

import contextlib
import functools
import io
import pickle
import traceback
import uuid
import weakref
from typing import Any, NamedTuple

import numpy as np
from ray.cloudpickle import CloudPickler

from aiogpu import AiogpuError, Module

_KEPT_MODULES = 256

_names: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()
_arrived: weakref.WeakValueDictionary[tuple[str, str], Module] = weakref.WeakValueDictionary()


class Parcel(NamedTuple):
    pickled: bytes
    buffers: list[np.ndarray[Any, Any]]
    """The contents of arrays, kept apart because Ray and NumPy copy them without the GIL."""


def pack(value: object) -> Parcel:
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    _Pickler(file, 5, buffers.append).dump(value)  # type: ignore[no-untyped-call]
    return Parcel(file.getvalue(), [np.frombuffer(each.raw(), np.uint8) for each in buffers])


def unpack(parcel: Parcel) -> Any:
    return pickle.loads(parcel.pickled, buffers=[each.copy() for each in parcel.buffers])


class Failure(NamedTuple):
    parcel: Parcel | None
    summary: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        summary = "".join(traceback.format_exception_only(error)).strip()
        text = "".join(traceback.format_exception(error)).rstrip()
        # An exit or an interrupt is the actor's own, and must not end the caller.
        for form in (error, _WithoutInit(error)) if isinstance(error, Exception) else ():
            with contextlib.suppress(Exception):
                if unpack(parcel := pack(form)).args == error.args:
                    return cls(parcel, summary, text)
        with contextlib.suppress(Exception):  # arguments need not compare equal to their copies
            if isinstance(error, Exception):
                return cls(pack(error), summary, text)
        return cls(None, summary, text)

    def error(self, actor: str) -> Exception:
        error: Exception = AiogpuError(
            f"The actor raised an error that cannot be raised here: {self.summary}"
        )
        if self.parcel is not None:
            with contextlib.suppress(Exception):
                error = unpack(self.parcel)
        error.add_note(f"Raised in {actor}:\n{self.traceback}")
        return error


class _WithoutInit:
    """Pickles an error whose `__init__` takes something other than its `args`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_error, (type(self._error), self._error.args), vars(self._error)


def _new_error(kind: type[Exception], args: tuple[object, ...]) -> Exception:
    return kind.__new__(kind, *args)


class _Pickler(CloudPickler):
    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, Module):
            return super().reducer_override(value)  # type: ignore[no-untyped-call]
        # A reload replaces the source, and so makes it a new module to the actors.
        return _same_module, ((_name(value), _name(value._source)), pickle.dumps(value))


def _name(thing: object) -> str:
    return _names.get(thing) or _names.setdefault(thing, uuid.uuid4().hex)


def _same_module(key: tuple[str, str], pickled: bytes) -> Module:
    module = _arrived.get(key)
    if module is None:
        module = _arrived[key] = pickle.loads(pickled)
    return _keep_loaded(module)


@functools.lru_cache(_KEPT_MODULES)
def _keep_loaded(module: Module) -> Module:
    return module
