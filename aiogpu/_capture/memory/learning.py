"""Calls a function to learn what it depends on and what it writes, and undoes those writes."""

import contextlib
from collections.abc import Iterator
from typing import NoReturn

import numpy as np

from aiogpu._capture.check.comparing import Comparer, Strictness
from aiogpu._capture.check.samples import Samples
from aiogpu._capture.elements import Host
from aiogpu._capture.function import Function
from aiogpu._capture.memory.regions import Region, regions_of
from aiogpu._capture.memory.snapshot import Snapshot, checksums, written_by
from aiogpu._errors import CaptureError
from aiogpu._libraries import TORCH

_MARKED_ELEMENTS = 64


class Learner:
    def __init__(self, function: Function, samples: Samples) -> None:
        self._function, self._samples = function, samples
        self._device, self._footprint = function.device, function.footprint
        self._is_first = not function.guard.has_learned

    def learn(self) -> None:
        with self._watching_slots():
            self._learn()

    @contextlib.contextmanager
    def _watching_slots(self) -> Iterator[None]:
        """Each of the block's calls has one row, in the first of the spare slots."""
        if (slots := self._function.signature.slots) is None:
            yield
            return
        slots.for_a_check(self._samples.as_given())
        others = slots.of_callers + slots.of_other_checks
        snapshot = Snapshot(self._device, others, with_copies=slots.has_callers)
        try:
            yield
        finally:
            snapshot.restore(changed := snapshot.changed())
        for region in changed:
            refuse_write(self._function, region)

    def _learn(self) -> None:
        footprint, guard = self._footprint, self._function.guard
        unknown = [each for each in footprint.unknown if not each.overlaps(footprint.table)]
        original = Snapshot(self._device, footprint.state + footprint.scratch + unknown)
        try:
            guard.learn(self._call_with_examples)
            written = self._find_written(original)
            original.restore(written)
            scratch = self._find_scratch(
                [r for r in written if not r.overlaps(footprint.declared_state)]
            )
        except BaseException:
            original.restore(self._own(original.changed()))
            raise
        original.restore([*written, *footprint.declared_state])
        state = [
            r for r in written if r not in scratch and not r.overlaps(footprint.declared_state)
        ]
        for region in state:
            if not region.overlaps(original.copies) and not region.overlaps(footprint.state):
                refuse_write(self._function, region)
        if not self._function.declared_signature.joins:  # other work may read what a call leaves
            state, scratch = state + scratch, []
        footprint.state, footprint.scratch = footprint.declared_state + state, scratch
        footprint.include(guard.arrays)
        guard.note_written([each for r in state + scratch for each in r.arrays])
        guard.sentry.keeps_state = bool(footprint.state or guard.carried or footprint.table)

    def _own(self, changed: set[Region]) -> set[Region]:
        """The changes that may be undone. One to new weights is a load, and so are its fellows."""
        written = self._footprint.state + self._footprint.scratch
        trains = self._is_first or any(each.is_parameter for each in written)
        is_loading = not trains and any(each.is_parameter for each in changed)
        return changed.intersection(written) if is_loading else changed

    def _find_written(self, original: Snapshot) -> list[Region]:
        footprint, guard = self._footprint, self._function.guard
        regions = [
            r for r in regions_of(self._device, guard.arrays) if not r.overlaps(footprint.table)
        ]
        known = [*footprint.state, *footprint.scratch]
        known += written_by(self._device, regions, self._call_with_others)
        known += (r for r in regions if any(0 <= at - r.address < r.nbytes for at in guard.written))
        # A flag that stays set changes only once. So does a table that is filled on first use.
        if (changed := original.changed()) != self._own(changed):
            guard.writes += 1  # so that it is learned again
            raise CaptureError(f"{self._function.label}: its weights were written meanwhile.")
        if once := [r for r in changed if not r.overlaps(known) and r.overlaps(regions)]:
            later = Snapshot(self._device, once)
            original.restore(once)
            with contextlib.suppress(Exception):
                self._call_with_examples()
            known += (again := original.changed().intersection(once))
            later.restore(set(once) - again)
        if self._is_first and not guard.has_own_kernels:  # which might wait for such a flag
            others = [r for r in original.copies if r.overlaps(regions) and not r.overlaps(known)]
            known += self._find_cleared(others)
        return [each for each in regions if each.overlaps(known)]

    def _find_cleared(self, regions: list[Region]) -> set[Region]:
        """Workspaces that each call uses and clears again. In a tensor, the version shows that."""
        arrays, marked = self._device.arrays, {}
        try:
            for region in (each for each in regions if each.element.library is not TORCH):
                size = region.element.dtype.itemsize
                shape = min(region.nbytes // size, _MARKED_ELEMENTS), size
                start = arrays.at(region.address, shape, np.dtype(np.uint8), None)
                if ((values := arrays.download(start)) == values[0]).all():
                    marked[region] = start, values.copy()
                    arrays.write(start, values ^ np.eye(1, size, dtype=np.uint8))  # the lowest bit
            snapshot = Snapshot(self._device, marked, with_copies=False)
            with contextlib.suppress(Exception):
                if marked:
                    self._call_with_examples()
            return snapshot.changed()
        finally:
            for start, values in marked.values():
                arrays.write(start, values)

    def _find_scratch(self, written: list[Region]) -> list[Region]:
        """Those in which a call leaves the same, whether or not another call came before it."""
        return self._samples.trying(lambda: self._test_history(written)) if written else []

    def _test_history(self, written: list[Region]) -> list[Region]:
        function, samples = self._function, self._samples
        start = Snapshot(self._device, written + self._footprint.declared_state)
        first, second = samples.as_given(), samples.elsewhere()
        self._call(first)
        later, sums = (
            function.observe(second, samples.family.constants),
            checksums(self._device, written),
        )
        start.restore(start.sums)
        alone = function.observe(second, samples.family.constants)
        if Comparer(function).difference(later, alone, Strictness.ROUNDING) or samples.are_fixed:
            unchanged = set(written) - start.changed()
            return [each for each in unchanged if sums[each] == start.sums[each]]
        return [each for each, _ in checksums(self._device, written).items() & sums.items()]

    def _call_with_examples(self) -> None:
        self._call(self._samples.as_given())

    def _call_with_others(self) -> None:
        self._samples.trying(lambda: self._call(self._samples.vary(self._samples.as_given())))

    def _call(self, arguments: list[Host]) -> None:
        self._function.call_on_host(arguments, self._samples.family.constants)


def refuse_write(function: Function, region: Region) -> NoReturn:
    if region.overlaps(function.footprint.table):
        raise CaptureError(
            f"{function.label}: it writes rows of {region.path} that are not those of its slots. "
            f"Write only {region.path}[slot]."
        )
    raise CaptureError(
        f"{function.label}: it writes {region.path}, which the warm-up could not put back. Make "
        "that array before the capture, and name it in writes=."
    )
