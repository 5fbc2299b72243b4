"""Values and errors on their way between processes.

Plain pickling would copy each array twice more, lose errors that have their own `__init__`, and
deliver a new copy of a module with every call, to be loaded again each time.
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

from aiogpu._errors import AiogpuError
from aiogpu._libraries import library_of
from aiogpu._program.module import Module
from aiogpu._tags import current_name

Bytes = np.ndarray[Any, np.dtype[np.uint8]]

# A smaller array costs less to copy into the pickle than to carry beside it.
_LEAST_BUFFER_BYTES = 32 << 10
_KEPT_MODULES = 256

_identities: weakref.WeakKeyDictionary[Module, str] = weakref.WeakKeyDictionary()
_arrived: weakref.WeakValueDictionary[str, Module] = weakref.WeakValueDictionary()
_arrived_source: weakref.WeakKeyDictionary[Module, object] = weakref.WeakKeyDictionary()


class Pickled(NamedTuple):
    data: bytes | memoryview
    buffers: list[Bytes]
    """The contents of large arrays. These are views, until `snapshot`."""
    tag: str | None = None
    """Whose turn it takes when large messages wait."""

    def snapshot(self) -> "Pickled":
        return Pickled(self.data, [each.copy() for each in self.buffers], self.tag)


def unpack(pickled: Pickled) -> Any:
    # Ray delivers views of its store, which are read-only.
    buffers = [each if each.flags.writeable else each.copy() for each in pickled.buffers]
    return pickle.loads(pickled.data, buffers=buffers)


class Failure(NamedTuple):
    """An error that a worker raised."""

    pickled: Pickled | None
    summary: str
    traceback: str
    began: bool = True
    """False if none of `fn` ran."""

    def error(self, worker: str) -> Exception:
        error: Exception = AiogpuError(
            f"{worker.capitalize()} raised an error that cannot be raised here: {self.summary}"
        )
        if self.pickled is not None:
            with contextlib.suppress(Exception):
                error = unpack(self.pickled)
        error.add_note(f"Raised in {worker}:\n{self.traceback}")
        return error


class Packer:
    """Pickles with `base`, which is cloudpickle's `Pickler` or Ray's copy of it."""

    def __init__(self, base: type[pickle.Pickler], *, device_arrays: bool) -> None:
        class Pickler(base):  # type: ignore[valid-type,misc]
            def reducer_override(self, value: Any) -> Any:
                if isinstance(value, Module):
                    return _reduce_module(value)
                library = library_of(value)
                if not device_arrays and library.is_on_device(value):
                    raise TypeError(f"it holds a device array ({type(value).__name__})")
                return library.reduce(value) or super().reducer_override(value)

        self._pickler = Pickler

    def pack(self, value: object) -> Pickled:
        file, buffers = io.BytesIO(), []

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes < _LEAST_BUFFER_BYTES:
                return True
            buffers.append(np.frombuffer(raw, np.uint8))
            return False

        self._pickler(file, 5, stays_in_pickle).dump(value)
        return Pickled(file.getvalue(), buffers, current_name())

    def failure(self, error: BaseException) -> Failure:
        summary = "".join(traceback.format_exception_only(error)).strip()
        text = "".join(traceback.format_exception(error)).rstrip()
        # An exit or an interrupt is the worker's own, and must not end the caller.
        if isinstance(error, Exception):
            for form in (error, _WithoutInit(error)):
                with contextlib.suppress(Exception):
                    if unpack(pickled := self.pack(form)).args == error.args:
                        return Failure(pickled.snapshot(), summary, text)
            with contextlib.suppress(Exception):  # arguments need not compare equal to their copies
                return Failure(self.pack(error).snapshot(), summary, text)
        return Failure(None, summary, text)


class _WithoutInit:
    """Pickles an error whose `__init__` takes something other than its `args`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_error, (type(self._error), self._error.args), vars(self._error)


def _new_error(kind: type[Exception], args: tuple[object, ...]) -> Exception:
    return kind.__new__(kind, *args)


def _reduce_module(module: Module) -> tuple[Any, ...]:
    identity = _identities.get(module) or _identities.setdefault(module, uuid.uuid4().hex)
    return _same_module, (identity, module.__getstate__())


def _same_module(identity: str, state: dict[str, Any]) -> Module:
    """The one that arrived before, unless the sender has reloaded it since."""
    module = _arrived.get(identity)
    if module is None or _arrived_source[module] != state["source"]:
        module = _arrived[identity] = Module.__new__(Module)
        module.__setstate__(state)
        _arrived_source[module] = state["source"]
    return _keep_loaded(module)


@functools.lru_cache(_KEPT_MODULES)
def _keep_loaded(module: Module) -> Module:
    return module
