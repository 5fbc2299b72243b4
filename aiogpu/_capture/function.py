"""A user's function, as one from a list of the device's arrays to another. Calls may block."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiogpu._capture.elements import Element, Host
from aiogpu._capture.generator import Draws
from aiogpu._capture.guard.guard import Guard
from aiogpu._capture.guard.state import Arrays
from aiogpu._capture.memory.footprint import Footprint
from aiogpu._capture.memory.regions import Region
from aiogpu._capture.results import Form
from aiogpu._capture.signature import Signature
from aiogpu._capture.tree import Path, flatten
from aiogpu._devices.device import Device
from aiogpu._errors import CaptureError
from aiogpu._libraries import TORCH, describe_result
from aiogpu._libraries.interception import Invocation, intercepting
from aiogpu._work.arrays import Array
from aiogpu._work.values import Mismatch


@dataclass(slots=True)
class Outputs:
    form: Form
    arrays: list[Array]
    """Packed, and on the device."""


@dataclass(slots=True)
class Observation:
    """Copies, on the device, of what a call returned and of the state that it left."""

    form: Form
    results: list[Any]
    state: list[Any]


class Function:
    def __init__(
        self, device: Device, fn: Callable[..., Any], signature: Signature, footprint: Footprint
    ) -> None:
        self.device, self.fn, self.footprint = device, fn, footprint
        self.signature = self.declared_signature = signature
        self.label, self.arrays = signature.label, device.arrays
        self.elements = [each.element for each in signature.leaves]
        self.batch_elements = signature.batch_elements
        gets_tensors = any(each.library is TORCH for each in self.elements)
        self.guard = Guard(
            fn, Arrays(device.target.array_type, device.arrays.tensor_device, gets_tensors)
        )
        self.cast_to: set[str] = set()
        self.draws = Draws(device.target.ordinal)
        self.most_copied = 0
        """The bytes of the largest observation."""
        self.known_changes: int | None = None
        """How many the user had made when the recording in the background began."""
        self.in_turn = self.guard.calls.held

    @property
    def observed_regions(self) -> list[Region]:
        """Those of an observation's state."""
        slots = self.signature.slots
        return self.footprint.state + (slots.of_checks if slots else [])

    def new_invocation(self) -> Invocation:
        return Invocation(self.label, self.arrays.tensor_device, cast_to=self.cast_to)

    def call(
        self, given: Sequence[Any], constants: Sequence[Any], invocation: Invocation | None = None
    ) -> Outputs:
        """The only caller of `fn`. Each of `given` has been through `Element.wrap`."""
        args, kwargs = self.signature.arguments(given, constants)
        leaves: list[tuple[Path, Any]] = []
        with intercepting(invocation or self.new_invocation()):
            result = self.guard.call(self.fn, *args, **kwargs)
        tree = flatten(result, leaves)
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
        self, arguments: list[Host], constants: Sequence[Any], *, goes_on: bool = False
    ) -> Outputs:
        """With `goes_on`, its slots are as the call before has left them."""
        if (slots := self.signature.slots) is not None:
            arguments = slots.for_a_check(arguments, goes_on=goes_on)
        given = list(map(Element.wrap, self.batch_elements, map(self.arrays.upload, arguments)))
        return self.warm_up(given, constants)

    def warm_up(
        self, given: Sequence[Any], constants: Sequence[Any], invocation: Invocation | None = None
    ) -> Outputs:
        """A call for no request."""
        with self.in_turn(), self.draws.during_call():
            # What the function writes now would not be put back.
            if self.known_changes not in (None, self.guard.look() - self.guard.refills):
                raise CaptureError(f"{self.label}: {self.guard.cause} changed meanwhile.")
            return self.call(given, constants, invocation)

    def observe(self, arguments: list[Host], constants: Sequence[Any]) -> Observation:
        return self.observe_call(lambda: self.call_on_host(arguments, constants))

    def observe_call(self, call: Callable[[], Outputs]) -> Observation:
        """The state is put back as it was."""
        with self.in_turn(), self.restoring_state() as state:
            outputs = call()
            state += (each.view(self.device) for each in self.observed_regions[len(state) :])
            results = [each.copy() for each in self.views(outputs)]
            self.most_copied = max(self.most_copied, sum(a.nbytes for a in (*results, *state)))
            return Observation(outputs.form, results, [each.copy() for each in state])

    @contextlib.contextmanager
    def restoring_state(self) -> Iterator[list[Any]]:
        """And the scratch memory. It gives views of the state."""
        count, regions = len(self.footprint.state), self.footprint.state + self.footprint.scratch
        state = [each.view(self.device) for each in regions]
        saved = [each.copy() for each in state]
        try:
            yield state[:count]
        finally:
            for array, before in zip(state, saved, strict=True):
                array[...] = before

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
