"""`Captured`: checks each call, and hands it to the graphs for its shapes."""

import collections
import functools
import time
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from aiogpu._capture.check import Checker, Results
from aiogpu._capture.family import Family, capture_family
from aiogpu._capture.function import Element, Function, Host, Position, fill_template
from aiogpu._capture.plain_calls import PlainCalls
from aiogpu._capture.settings import CallShape, Settings
from aiogpu._capture.stats import CapturedStats, Counters
from aiogpu._devices.device import Shape
from aiogpu._engine.admission import NOTHING, Admission, After, Priority
from aiogpu._engine.allocation import produce_several
from aiogpu._engine.engine import Engine, State
from aiogpu._errors import ArgumentError, RuntimeClosed
from aiogpu._loops.asyncio_loop import LaunchFuture
from aiogpu._pump import (
    CALL_STREAM,
    CapturedFunction,
    Direction,
    Mode,
    Sharing,
    Work,
    register_captured,
    set_rows,
)
from aiogpu._run import check_function, submit_call
from aiogpu._stats import merged, read_durations
from aiogpu._work.arrays import Array
from aiogpu._work.binding import Uses
from aiogpu._work.transfers import require_array

_MOST_FAMILIES = 16
_MOST_FAST_PATHS = 4096


class Captured:
    """A function that is replayed as CUDA graphs. Get one with `await gpu.capture(...)`."""

    def __init__(
        self,
        engine: Engine,
        function: Function,
        settings: Settings,
        uses: Uses,
        shapes: list[Shape],
    ) -> None:
        self._engine, self._function, self._settings = engine, function, settings
        self._uses, self._ranks = uses, list(map(len, shapes))
        self._is_ragged = settings.is_ragged(shapes)
        self._native = CapturedFunction(function.label, settings.copies)
        self._families: dict[tuple[Shape, ...], Family] = {}
        self._fast_paths = engine.new_fast_paths()
        self._closed = False
        self._release_call: LaunchFuture[None] | None = None
        self._plain_calls = PlainCalls(engine, function, settings)

    def __call__(
        self, *arrays: Any, priority: Priority = "normal", after: After = NOTHING
    ) -> LaunchFuture[Any]:
        """Queue a call, and resolve to what the function returns.

        The results are new NumPy arrays if every argument is on the host, and else new device
        arrays. A host array is read when its batch begins, so leave it alone until then.
        """
        if after is NOTHING:
            future: LaunchFuture[Any] | None = self._fast_paths.call(self, arrays, priority)
            if future is not None:
                return future
        return self._submit(arrays, priority, after)

    def stats(self, *, reset: bool = False) -> CapturedStats:
        """Counters since the capture, or since the last call with `reset`. Any thread may ask."""
        plain, families = self._plain_calls.counters, tuple(self._families.values())
        if reset:
            self._plain_calls.counters = Counters()
        sizes, used, computed, waits, queued = self._engine.batch_counters(self._native, reset)
        sizes = collections.Counter(sizes) + collections.Counter(plain.sizes)
        used, computed = used + plain.used, computed + plain.computed
        return CapturedStats(
            name=self._function.label,
            queued=queued + len(self._plain_calls.waiting),
            batch_sizes=MappingProxyType(dict(sorted(sizes.items()))),
            padding=1 - used / computed if computed else 0.0,
            wait=merged(read_durations(waits), plain.wait),
            graphs=sum(each.graph_count for each in families),
            device_bytes=sum(each.device_bytes for each in families),
            pinned_bytes=sum(each.pinned_bytes for each in families),
        )

    async def aclose(self) -> None:
        """Refuse new calls, wait for the rest, and give the memory back to the driver.

        Like `trim`, that makes launches wait for running kernels. A cancel leaves it to finish.
        """
        engine = self._engine
        engine.check_thread("aclose")
        self._closed, self._fast_paths = True, engine.new_fast_paths()
        if engine.state is not State.OPEN:
            return
        if self._release_call is None:
            work = Work("release()")
            work.order_on(self, Mode.OVERWRITE)
            admission = Admission(0, [], (), None)
            self._release_call = submit_call(
                engine, admission, work, Uses(engine.device), self._release, "capture"
            )
        await self._release_call.settled()
        self._release_call.result()

    def __repr__(self) -> str:
        return f"<aiogpu.Captured {self._function.label}>"

    def _submit(
        self, values: tuple[Any, ...], priority: Priority, after: After
    ) -> LaunchFuture[Any]:
        engine, label = self._engine, self._function.label
        admission = engine.admit(label, priority, after, None)
        if self._closed:
            raise RuntimeClosed(f"{label}: it is closed. Capture the function again.")
        arguments = self._checked(values)
        shape = self._settings.shape_of(label, [each.shape for each in arguments])
        uses = self._uses_with(arguments)
        family = self._families.get(shape.family)
        if family is None or self._settings.eager:
            work = self._new_work(uses)
            return self._plain_calls.submit(admission, work, uses, arguments, shape, self._prepare)

        uses.keep.append(family)
        results, shapes = family.results, family.results.shapes_for(shape.rows, shape.length)

        def work_for(outputs: Sequence[Any]) -> Work:
            work = self._new_work(uses, family, shape)
            for direction, each in (
                *((Direction.TO_DEVICE, each) for each in arguments),
                *((Direction.TO_HOST, engine.device.describe(each)) for each in outputs),
            ):
                _add_array(work, direction, each, shape)
            return work

        if any(each.on_device for each in arguments):

            def build(outputs: list[Any]) -> tuple[Work, object]:
                given = list(map(self._function.as_given, outputs, results.elements))
                return work_for(outputs), fill_template(results.template, given)

            wanted = [(each, e.dtype) for each, e in zip(shapes, results.elements, strict=True)]
            placeholder = self._new_work(uses)
            return produce_several(engine, admission, placeholder, uses, wanted, build)

        outputs = [
            element.on_host(label, np.empty(each, element.dtype))
            for each, element in zip(shapes, results.elements, strict=True)
        ]
        if shape.rows and not self._uses.external and all(map(_is_plain, values)):
            self._remember(values, outputs, family, shape)
        result = fill_template(results.template, outputs)
        keep = [uses.keep, outputs]
        return engine.submit(admission, work_for(outputs), keep, uses.external, result=result)

    def _checked(self, values: Sequence[Any]) -> list[Array]:
        label, elements = self._function.label, self._function.elements
        if len(values) != len(elements):
            raise ArgumentError(
                f"{label} takes {len(elements)} arrays, as many as its examples, but got "
                f"{len(values)}."
            )
        arguments = describe_arguments(self._engine, label, values)
        for index, (array, wanted, rank) in enumerate(
            zip(arguments, elements, self._ranks, strict=True)
        ):
            found = Element.of(array, None).name
            if found != wanted.name or len(array.shape) != rank:
                raise ArgumentError(
                    f"{label}: argument {index + 1} is {found} with {len(array.shape)} axes, but "
                    f"its example was {wanted.name} with {rank}. Convert it, or reshape it."
                )
        shapes = [each.shape for each in arguments]
        if self._settings.is_ragged(shapes) and not self._is_ragged:
            raise ArgumentError(
                f"{label}: the shapes {shapes} differ on axis 1, but the examples' did not, so "
                "nothing has checked that padding is harmless. Capture with such examples."
            )
        return arguments

    def _uses_with(self, arguments: Sequence[Array]) -> Uses:
        declared = self._uses
        uses = Uses(declared.space, [self], declared.external, list(declared.accesses))
        for each in arguments:
            uses.add(each, Mode.READ)
        return uses

    def _new_work(
        self, uses: Uses, family: Family | None = None, shape: CallShape | None = None
    ) -> Work:
        work = Work(self._function.label)
        work.order_on(self, Mode.READ)  # so that closing comes after it
        for access in uses.accesses:
            work.access(*access)
        if family is not None and shape is not None and shape.rows:
            set_rows(work, family.sets[shape.padded_length], shape.rows, shape.length)
        return work

    def _remember(
        self, arrays: tuple[Host, ...], outputs: list[Host], family: Family, shape: CallShape
    ) -> None:
        if len(self._fast_paths) >= _MOST_FAST_PATHS:
            self._fast_paths = self._engine.new_fast_paths()
        work, template = self._new_work(self._uses, family, shape), family.results.template
        fill = None if type(template) is Position else functools.partial(fill_template, template)
        self._fast_paths.add(arrays, tuple(outputs), work, family, fill)

    # The rest runs on a thread, with the shared stream current.

    def _prepare(self, shape: CallShape, examples: Callable[[], list[Host]]) -> Results | None:
        function, settings = self._function, self._settings
        if settings.eager and not (settings.max_batch or settings.lengths):
            return None  # nothing is joined or cut, so results may have any shape
        if (family := self._families.get(shape.family)) is None:
            if not (shape.rows and shape.length):
                raise ArgumentError(
                    f"{function.label}: the first call of a shape must not be empty."
                )
            if settings.eager:
                family = Family(Checker(function, settings, examples()).results)
            else:
                family = capture_family(function, settings, examples(), self._native)
            families = dict(self._families)
            if len(families) >= _MOST_FAMILIES:
                del families[min(families, key=lambda key: families[key].last_used)]
                self._fast_paths = self._engine.new_fast_paths()
            self._families = {**families, shape.family: family}
        family.last_prepared = time.monotonic_ns()
        return family.results

    def _release(self) -> None:
        families, self._families = self._families, {}
        for family in families.values():
            family.release()
        if not self._settings.eager:
            self._function.arrays.empty_caches()
            self._engine.device.memory.trim()


register_captured(Captured)


async def capture(
    engine: Engine,
    fn: Callable[..., Any],
    examples: Sequence[Any],
    settings: Settings,
    reads: Sequence[Any],
    writes: Sequence[Any],
) -> Captured:
    admission = engine.admit("capture", "normal", (), None)
    label = f"capture({check_function('capture', fn)})"
    arguments = describe_arguments(engine, f"{label}: an example for", examples)
    shape = settings.shape_of(label, [each.shape for each in arguments])
    declared = Uses(engine.device)
    declare(declared, f"{label}: reads", reads, Mode.READ)
    state = declare(declared, f"{label}: writes", writes, Mode.UPDATE)
    # Declared arrays are older than any running call, so no call can have freed their memory.
    declared.external = tuple(each for each in declared.external if each[0] != CALL_STREAM)
    if state and settings.copies > 1:
        raise ArgumentError(f"{label}: calls that write state cannot overlap. Leave out copies.")
    elements = list(map(Element.of, arguments, examples))
    function = Function(engine.device, label, fn, elements, state)
    captured = Captured(engine, function, settings, declared, [each.shape for each in arguments])

    work, uses = Work("capture()"), captured._uses_with(arguments)
    fetch = functools.partial(function.download_arguments, arguments)

    def prepare() -> None:
        if captured._prepare(shape, fetch) is None:
            function.call_on_host(fetch())  # which warms it up, and shows its errors

    await submit_call(
        engine, admission, work, uses, prepare, "run" if settings.eager else "capture"
    )
    return captured


def describe_arguments(engine: Engine, label: str, values: Sequence[Any]) -> list[Array]:
    return [
        require_array(engine.device, value, f"{label}: argument {index + 1}", on_device=None)
        for index, value in enumerate(values)
    ]


def declare(uses: Uses, where: str, values: Sequence[Any], mode: Mode) -> list[Array]:
    if not isinstance(values, list | tuple):
        raise ArgumentError(f"{where} must be a list of device arrays.")
    writes = mode is not Mode.READ
    arrays = [
        require_array(uses.space, value, f"{where}[{index}]", on_device=True, writes=writes)
        for index, value in enumerate(values)
    ]
    for array in arrays:
        uses.add(array, mode)
    return arrays


def _is_plain(value: object) -> bool:
    return type(value) is np.ndarray and value.flags.c_contiguous and value.dtype.isnative


def _add_array(work: Work, direction: Direction, array: Array | None, shape: CallShape) -> None:
    assert array is not None
    if not shape.rows:
        return
    if array.nbytes and not array.on_device:
        array._transfer(
            work,
            direction,
            0,
            True,
            Sharing.COPIED if direction is Direction.TO_DEVICE else Sharing.EXCLUSIVE,
        )
    else:
        address = array.address if array.on_device else 0
        work.transfer(
            direction, 0, array.nbytes, array.nbytes, [], 0, address, True, Sharing.EXCLUSIVE
        )
