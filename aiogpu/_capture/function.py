"""A user's function, as one from a list of the device's arrays to another. Calls may block."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiogpu._capture.generator import Draws
from aiogpu._devices.device import Device
from aiogpu._errors import ArgumentError, CaptureError
from aiogpu._libraries import ArrayLibrary, describe_result, library_of
from aiogpu._work.arrays import Array
from aiogpu._work.containers import map_leaves
from aiogpu._work.values import Mismatch

Host = np.ndarray[Any, Any]


@dataclass(frozen=True, slots=True)
class Element:
    """What an argument or a result holds, and in which library the function has it."""

    dtype: np.dtype[Any]
    """Integers of the same size for a number format that NumPy lacks."""
    name: str
    library: ArrayLibrary

    @classmethod
    def of(cls, array: Array, value: object) -> "Element":
        dtype = array.native_dtype
        name = array.dtype_name or (dtype.name if dtype.fields is None else str(dtype))
        if dtype.kind == "V" and dtype.fields is None:
            dtype = np.dtype(f"i{dtype.itemsize}")
        return cls(dtype, name, library_of(value))

    def on_host(self, where: str, stored: Host) -> Host:
        if self.dtype.fields is not None or self.name == self.dtype.name:
            return stored
        try:
            return stored.view(np.dtype(self.name))  # which ml_dtypes may have added
        except TypeError:
            raise ArgumentError(
                f"{where}: a result is {self.name}, which NumPy lacks. Convert it inside the "
                "function, as with .float(), or pass device arrays."
            ) from None


@dataclass(frozen=True, slots=True)
class Position:
    """Stands for an array in a result's tuples, lists and dicts."""

    index: int


@dataclass(slots=True)
class Outputs:
    template: Any
    arrays: list[Array]
    """Packed, and on the device."""
    elements: list[Element]


def fill_template(template: Any, values: Sequence[Any]) -> Any:
    if type(template) is Position:
        return values[0]
    return map_leaves(template, lambda position: values[position.index])


class Function:
    def __init__(
        self,
        device: Device,
        label: str,
        fn: Callable[..., Any],
        elements: list[Element],
        state: list[Array],
    ) -> None:
        self.device, self.label, self.fn, self.elements = device, label, fn, elements
        self.arrays = device.arrays
        self._state = state
        self.draws = Draws(device.target.ordinal)

    def as_given(self, array: Any, element: Element) -> Any:
        """One of the device's arrays, as the function's own library has it."""
        return element.library.wrap(array, element.name)

    def view(self, array: Array, element: Element) -> Any:
        """A packed array of any library as one of the device's, or a host array as NumPy's."""
        if array.on_device:
            return self.arrays.at(array.address, array.shape, element.dtype, array.owner)
        host = np.asarray(array.owner)
        return host.astype(array.native_dtype, copy=False).view(element.dtype)

    def download(self, array: Array, element: Element) -> Host:
        view = self.view(array, element)
        return self.arrays.download(view) if array.on_device else view.copy()

    def download_arguments(self, arguments: Sequence[Array]) -> list[Host]:
        return list(map(self.download, arguments, self.elements))

    def call(self, given: Sequence[Any]) -> Outputs:
        """`given` are what `as_given` made."""
        outputs = Outputs(None, [], [])

        def position_of(value: Any) -> Position:
            array = self._describe(value)
            outputs.arrays.append(array)
            outputs.elements.append(Element.of(array, value))
            return Position(len(outputs.arrays) - 1)

        result = self.fn(*given)
        outputs.template = map_leaves(result, position_of, skip_scalars=False)
        return outputs

    def call_on_host(self, arguments: Sequence[Host]) -> tuple[Outputs, list[Host]]:
        """The results, and then the declared state, which is put back as it was."""
        pairs = zip(arguments, self.elements, strict=True)
        given = [self.as_given(self.arrays.upload(host), element) for host, element in pairs]
        return self.observe(lambda: self.call(given))

    def observe(self, call: Callable[[], Outputs]) -> tuple[Outputs, list[Host]]:
        with self.restoring_state() as state:
            with self.draws.during_call():
                outputs = call()
            values = list(map(self.download, outputs.arrays, outputs.elements))
            return outputs, [*values, *map(self.arrays.download, state)]

    @contextlib.contextmanager
    def restoring_generator(self) -> Iterator[None]:
        """If the block fails."""
        self.draws = Draws(self.device.target.ordinal)
        try:
            yield
        except BaseException:
            self.draws.take_back()
            raise

    @contextlib.contextmanager
    def restoring_state(self) -> Iterator[list[Any]]:
        state = list(map(self.view, self._state, self.state_elements))
        saved = [each.copy() for each in state]
        try:
            yield state
        finally:
            for array, before in zip(state, saved, strict=True):
                array[...] = before

    @property
    def state_elements(self) -> list[Element]:
        return [Element.of(each, None) for each in self._state]

    def _describe(self, value: Any) -> Array:
        try:
            array = describe_result(value, self.device.target.ordinal)
        except Mismatch as mismatch:
            raise CaptureError(f"{self.label}: a result {mismatch}") from None
        if array is None:
            raise CaptureError(
                f"{self.label}: it returned a {type(value).__name__} that is not on the device, "
                "and a replay could not change that. Return device arrays, alone or in tuples, "
                "lists and dicts. Results reach the host by themselves."
            )
        return array
