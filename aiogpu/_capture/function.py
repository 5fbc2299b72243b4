"""A user's function, as one from a list of the device's arrays to another. Calls may block."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from aiogpu._capture.elements import Element, Host
from aiogpu._capture.generator import Draws
from aiogpu._capture.results import Form
from aiogpu._capture.signature import Signature
from aiogpu._capture.tree import Path, flatten
from aiogpu._devices.device import Device
from aiogpu._errors import CaptureError
from aiogpu._libraries import describe_result
from aiogpu._work.arrays import Array
from aiogpu._work.binding import Uses
from aiogpu._work.values import Mismatch


@dataclass(slots=True)
class Outputs:
    form: Form
    arrays: list[Array]
    """Packed, and on the device."""


@dataclass(eq=False)
class Function:
    device: Device
    fn: Callable[..., Any]
    signature: Signature
    uses: Uses
    """The memory that it reaches by itself, by which its calls are ordered."""
    state: list[Array]
    """The part of that which it writes."""
    lock: threading.RLock = field(default_factory=threading.RLock)
    """It need not be safe for threads, and a recording runs beside its plain calls."""

    def __post_init__(self) -> None:
        self.label, self.arrays = self.signature.label, self.device.arrays
        self.elements = [each.element for each in self.signature.leaves]

    def call(self, given: Sequence[Any], constants: Sequence[Any]) -> Outputs:
        """The only caller of `fn`. Each of `given` has been through `Element.wrap`."""
        args, kwargs = self.signature.arguments(given, constants)
        leaves: list[tuple[Path, Any]] = []
        tree = flatten(self.fn(*args, **kwargs), leaves)
        values = [value for _, value in leaves if value is not None]
        arrays = list(map(self._describe, values))
        is_array = tuple(value is not None for _, value in leaves)
        return Outputs(Form(tree, is_array, tuple(map(Element.of, arrays, values))), arrays)

    def view(self, array: Array, element: Element) -> Any:
        """A packed device array of any library, as one of the device's own."""
        return self.arrays.at(array.address, array.shape, element.dtype, array.owner)

    def views(self, outputs: Outputs) -> list[Any]:
        return list(map(self.view, outputs.arrays, outputs.form.elements))

    def download(self, array: Array, element: Element) -> Host:
        """A packed copy of any array."""
        begin, nbytes = array.extent
        if array.on_device:
            memory = self.arrays.download(self.arrays.at(begin, (nbytes,), np.dtype("u1"), None))
            return np.ndarray(
                array.shape, element.dtype, memory, array.address - begin, array.strides
            ).copy()
        host = np.asarray(array.owner).astype(array.native_dtype, copy=False).view(element.dtype)
        return np.broadcast_to(host, array.shape).copy()

    def call_on_host(
        self, arguments: Sequence[Host], constants: Sequence[Any]
    ) -> tuple[Outputs, list[Host]]:
        """The results, and then the state, which is put back as it was."""
        given = list(map(Element.wrap, self.elements, map(self.arrays.upload, arguments)))
        return self.observe(lambda: self.call(given, constants))

    def observe(self, call: Callable[[], Outputs]) -> tuple[Outputs, list[Host]]:
        with self.lock, self.restoring_state() as state:
            with self._draws.during_call():
                outputs = call()
            return outputs, list(map(self.arrays.download, [*self.views(outputs), *state]))

    @contextlib.contextmanager
    def restoring_generator(self) -> Iterator[None]:
        """If the block fails. `observe` may be used only inside it."""
        self._draws = Draws(self.device.target.ordinal)
        try:
            yield
        except Exception:
            self._draws.take_back()
            raise

    @contextlib.contextmanager
    def restoring_state(self) -> Iterator[list[Any]]:
        state = list(map(self.view, self.state, self.state_elements))
        saved = [each.copy() for each in state]
        try:
            yield state
        finally:
            for array, before in zip(state, saved, strict=True):
                array[...] = before

    @property
    def state_elements(self) -> list[Element]:
        return [Element.of(each, None) for each in self.state]

    def _describe(self, value: Any) -> Array:
        try:
            array = describe_result(value, self.device.target.ordinal)
        except Mismatch as mismatch:
            raise CaptureError(f"{self.label}: a result {mismatch}") from None
        if array is None:
            raise CaptureError(
                f"{self.label}: it returned a {type(value).__name__}, which is no array on the "
                "device. Return device arrays, alone or in tuples, lists, dicts and dataclasses. "
                "Results reach the host by themselves. A model of transformers leaves its cache "
                "out with use_cache=False."
            )
        return array
