"""The samples and the check for a function with a packed axis."""

import functools
from collections.abc import Sequence

import numpy as np

from aiogpu._capture.axes import padded
from aiogpu._capture.check.checker import Checker
from aiogpu._capture.check.comparing import Strictness
from aiogpu._capture.check.samples import Samples
from aiogpu._capture.elements import Element, Host
from aiogpu._capture.function import Observation
from aiogpu._capture.packing import PACKED, Packer
from aiogpu._capture.results import Extent, Results
from aiogpu._capture.signature import ROWS, Sizes
from aiogpu._errors import ArgumentError

_NEIGHBOURS = 3


class PackedSamples(Samples):
    """Gives what the function gets: its packed arguments, and then the arrays of a `Packing`."""

    @property
    def packer(self) -> Packer:
        assert self._signature.packer is not None
        return self._signature.packer

    def batch(self, lengths: Sequence[int], *, pads_with_zeros: bool = True) -> list[Host]:
        """Rows of these lengths, which go round and round the examples' values."""
        packer, arrays = self.packer, []
        _, row_ids, positions = packing = packer.arrays(lengths)
        for example, is_packed in zip(self._examples, packer.is_packed, strict=True):
            if is_packed:
                arrays.append(example[row_ids % len(example), positions % example.shape[PACKED]])
                if pads_with_zeros:
                    arrays[-1][sum(lengths) :] = 0
            else:
                arrays.append(example[np.arange(packer.rows) % len(example)])
        return arrays + packing

    def as_given(self) -> list[Host]:
        return self.batch([self.sizes[PACKED]])

    def elsewhere(self) -> list[Host]:
        return super().elsewhere() + self.as_given()[len(self._examples) :]

    def examples(self, sizes: Sizes) -> list[Host]:
        """As full as that total can be."""
        return self._holding(self._amounts(sizes)[-1])

    def varied(self, sizes: Sizes) -> list[Host]:
        amounts = self._amounts(sizes)
        return self.vary(self._holding(amounts[self._random.integers(len(amounts))]))

    def vary(self, arrays: Sequence[Host]) -> list[Host]:
        count = len(self._examples)
        return [*super().vary(arrays[:count]), *arrays[count:]]

    def _amounts(self, sizes: Sizes) -> range:
        """The numbers of positions that get this total."""
        packer = self.packer
        total = padded(packer.totals, sizes[PACKED])
        below = max((each for each in packer.totals.sizes if each < total), default=0)
        return range(below + 1, min(total, packer.max_rows * packer.longest) + 1)

    def _holding(self, amount: int) -> list[Host]:
        length = max(self.sizes[PACKED], -(-amount // self.packer.max_rows))
        return self.batch([min(length, amount - start) for start in range(0, amount, length)])

    def _pairs(self, arrays: Sequence[Host]) -> "zip[tuple[Host, Element]]":
        return super()._pairs(arrays[: len(self._examples)])


class PackedChecker(Checker):
    samples: PackedSamples

    def _find_results(self, *, eager: bool) -> Results:
        packer, sizes = self.samples.packer, self.samples.sizes
        first, total = self._shaped(sizes), padded(packer.totals, sizes[PACKED])
        extents, is_packed = [], []
        for index, each in enumerate(first.arrays):
            is_packed.append(packer.is_by_position(index, each.shape, total))
            outer = [Extent(0, ROWS), Extent(0, PACKED)][: 1 + is_packed[-1]]
            extents.append((*outer, *map(Extent, each.shape[1:])))
        return Results(first.form, (*extents,), (*is_packed,))

    def check_function(self) -> None:
        packer, length = self.samples.packer, self.samples.sizes[PACKED]
        try:
            self._observe(self.samples.batch([packer.longest]))
        except ArgumentError as error:
            self._refuse(
                f"it takes no row of {packer.longest} positions. Give its Axis the most that it "
                f"takes, as longest=. ({error})"
            )
        # Another total shows a result whose other axes follow it.
        for total in {packer.totals.sizes[0], packer.totals.sizes[-1]}:
            sizes = packer.rows, total
            self.check_shapes([each.shape for each in self._shaped(sizes).arrays], sizes)
        self._check_repeats()
        for own, place in ((length, 0), (length, _NEIGHBOURS), (packer.longest, 1)):
            if difference := self._confirmed(functools.partial(self._among_others, own, place)):
                self._refuse(
                    f"a packed row's result depends on its neighbours, on the padding or on where "
                    f"it starts ({difference}). Keep attention, pooling and convolutions within "
                    "packing.offsets, and take each token's place from packing.positions."
                )

    def _among_others(self, length: int, place: int) -> str:
        """A row must get the same beside other values, and nearly what it gets alone."""
        samples, packer = self.samples, self.samples.packer
        length = min(length, max(packer.totals.sizes[-1] // 2, 1))  # so that neighbours fit
        lengths, room = [], packer.totals.sizes[-1] - length
        for index in range(min(_NEIGHBOURS, packer.max_rows - 1)):
            lengths.append(min(samples.sizes[PACKED] + index + 1, packer.longest, room // 2))
            room -= lengths[-1]
        row, start = min(place, len(lengths)), sum(lengths[:place])
        lengths.insert(row, length)
        alone = samples.vary(samples.batch([length]))
        batches = [
            samples.batch(lengths),
            samples.vary(samples.batch(lengths, pads_with_zeros=False)),
        ]
        # Both by whether an array is packed.
        first, among = (
            (slice(1), slice(length)),
            (slice(row, row + 1), slice(start, start + length)),
        )
        for batch in batches:
            for array, own, is_packed in zip(batch, alone, packer.is_packed, strict=False):
                array[among[is_packed]] = own[first[is_packed]]

        def cut(parts: tuple[slice, slice], observed: Observation) -> Observation:
            pairs = zip(observed.results, self.results.is_packed, strict=True)
            return Observation(observed.form, [each[parts[packed]] for each, packed in pairs], [])

        one, difference = self._compare_batches(batches, functools.partial(cut, among))
        return difference or self._difference(
            cut(first, self._observe(alone)), one, Strictness.GROSS
        )
