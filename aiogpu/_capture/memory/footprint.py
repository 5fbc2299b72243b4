"""The memory that a function reaches by itself, and how work is ordered by it."""

from collections.abc import Sequence

from aiogpu._capture.guard.state import Reached
from aiogpu._capture.memory.regions import Region, regions_of
from aiogpu._capture.table import SlotRows
from aiogpu._devices.device import Device
from aiogpu._pump import BatchQueue, Frontend, Mode, ReadSet
from aiogpu._work.binding import Uses


class Footprint:
    """A recording's thread replaces the lists, and the loop then publishes them."""

    def __init__(
        self, device: Device, declared: Uses, writes: Sequence[Reached], slots: SlotRows | None
    ) -> None:
        self._device, self._declared = device, declared
        self.table, self._spare = (slots.whole, slots.spare) if slots else ([], [])
        """The arrays of its slots, of which each request names its own rows."""
        self.declared_state = self.state = regions_of(device, writes)
        """What one call leaves for the next."""
        self.scratch: list[Region] = []
        """What each call overwrites before it reads it."""
        self.read: list[Region] = []
        self.unknown: list[Region] = []
        """What it may reach, and has not been seen to leave alone."""
        self.hidden: list[Reached] = []
        """What its graphs use, although its code does not lead there."""
        self.read_set = ReadSet()
        self._published: list[Region] = []

    @property
    def regions(self) -> list[Region]:
        return [*self.state, *self.scratch, *self.read, *self.table]

    def include(self, arrays: Sequence[Reached]) -> None:
        """All that it reaches now. What is not known to be written is read."""
        written, found = (
            self.state + self.scratch + self.table,
            regions_of(self._device, [*arrays, *self.hidden]),
        )
        self.read = [each for each in found if not each.overlaps(written)]

    def forget(self) -> None:
        self.state = self.scratch = self.read = self.unknown = self._published = []
        self.declared_state, self.hidden = [], []

    def publish(self, frontend: Frontend, queues: Sequence[BatchQueue]) -> None:
        """Earlier writers of a new region are followed only by work that names the region."""
        if self._published != (regions := self.regions):
            self._published = regions
            self.read_set.assign(frontend, [each.range for each in self.read])
            for queue in queues:
                queue.set_scratch(frontend, [each.range for each in self.scratch + self._spare])

    def for_requests(self) -> Uses:
        """Those that share scratch memory may share a batch, and the batches take turns."""
        uses = self._uses((self.state, Mode.UPDATE), (self.scratch + self._spare, Mode.ATOMIC))
        uses.accesses += [
            (*each.range, Mode.READ) for each in self.unknown if not each.overlaps(self.table)
        ]
        return uses

    def for_warm_ups(self) -> Uses:
        """They put back what they write, and nothing may see it meanwhile."""
        weights = [each for each in self.unknown if each.is_parameter]
        others = [each for each in self.unknown if not each.is_parameter]
        return self._uses(
            (self.read + weights, Mode.READ),
            (self.state + self.scratch + self.table + others, Mode.ORDER),
        )

    def _uses(self, *groups: tuple[list[Region], Mode]) -> Uses:
        uses = self._declared.copy()
        uses.accesses.append((self.read_set.stand_in, 1, Mode.READ))
        uses.accesses += [(*each.range, mode) for regions, mode in groups for each in regions]
        uses.keep.append([regions for regions, _ in groups])
        return uses
