"""Tells which regions have changed, and puts them back. Everything here blocks."""

import contextlib
from collections.abc import Callable, Iterable

from aiogpu._capture.memory.regions import Region
from aiogpu._devices.device import Device

# Weights are large, and hardly ever written.
_MOST_PARAMETER_BYTES = 64 << 20


def checksums(device: Device, regions: Iterable[Region]) -> dict[Region, int]:
    regions = list(regions)
    return dict(zip(regions, device.arrays.checksums([r.range for r in regions]), strict=True))


def written_by(
    device: Device, regions: Iterable[Region], call: Callable[[], object]
) -> set[Region]:
    """Those that each of two calls changes, which another thread's write would hardly do."""
    sums = checksums(device, regions)
    for _ in range(2):
        if sums:
            call()
            sums = dict(checksums(device, sums).items() - sums.items())
    return set(sums)


class Snapshot:
    """It has a checksum of each region, and copies of as many as there is room for."""

    def __init__(
        self, device: Device, regions: Iterable[Region], *, with_copies: bool = True
    ) -> None:
        self._device, self.sums, self.copies = device, checksums(device, regions), {}
        room = device.arrays.spare_bytes() if self.sums and with_copies else 0
        with contextlib.suppress(MemoryError):
            for region in sorted(self.sums, key=lambda each: (each.is_parameter, each.nbytes)):
                room = min(room, _MOST_PARAMETER_BYTES) if region.is_parameter else room
                if (room := room - region.nbytes) >= 0:
                    self.copies[region] = region.view(device).copy()

    def changed(self) -> set[Region]:
        return {each for each, _ in checksums(self._device, self.sums).items() - self.sums.items()}

    def restore(self, regions: Iterable[Region]) -> None:
        """Whatever it has of these."""
        regions = list(regions)
        for region, copy in self.copies.items():
            if region.overlaps(regions):
                region.view(self._device)[...] = copy
