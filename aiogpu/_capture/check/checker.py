"""Tests whether batches, padding or replays would change a function's results.

Where it can, a test keeps the shapes and changes only what must not matter. The same kernels then
run, and the results must be the same. Comparing across shapes is left for what that cannot show.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np

from aiogpu._capture.axes import padded as padded_size
from aiogpu._capture.check.comparing import Comparer, Strictness, is_float
from aiogpu._capture.check.samples import Samples, resized
from aiogpu._capture.check.shapes import find_results
from aiogpu._capture.elements import Host
from aiogpu._capture.failures import explaining
from aiogpu._capture.function import Function, Observation, Outputs
from aiogpu._capture.results import Results
from aiogpu._capture.signature import ROWS, Sizes
from aiogpu._capture.table import CHECK_ROWS
from aiogpu._devices.device import Shape
from aiogpu._errors import AiogpuError, CaptureError

Trial = Callable[[], str]
"""Draws new values, and describes a difference if it finds one."""

# A comparison that is nearly a tie may round either way, so a fault must show more than once.
_REPEATS, _FAILURES_TO_CONFIRM = 4, 2
_SAMPLES_OF_MAGNITUDE = 8
# For results such as `x.mean(1) > 5`, which show a fault only near their threshold.
_SCALES = [2.0**power for power in range(-4, 9)]


class Checker:
    """Making one calls the function, to learn the shapes of its results."""

    def __init__(self, function: Function, samples: Samples, *, eager: bool) -> None:
        self._function, self._signature, self.samples = function, function.signature, samples
        self._comparer = Comparer(function)
        # An eager function may choose its kernels by the data.
        self._same_shapes = Strictness.ROUNDING if eager else Strictness.EXACT
        self.results = self._find_results(eager=eager)

    def _find_results(self, *, eager: bool) -> Results:
        return find_results(self._signature, self.samples.sizes, self._shaped, eager=eager)

    def check_function(self) -> None:
        """Whether it may be batched and padded, and repeats its results."""
        signature = self._signature
        self._check_repeats()
        if signature.joins:
            self._check_rows()
        if signature.ragged:
            self._check_ragged()
        for axis in signature.padded_axes:
            self._check_padding(axis)

    def check_shapes(self, found: Sequence[Shape], sizes: Sizes) -> None:
        wanted = self.results.batch_shapes(sizes)
        if self.results.extents is not None and list(found) != wanted:
            self._refuse(
                f"its results have the shapes {list(found)}, where {wanted} was expected. An axis "
                "of a result may follow one free axis, and not the data. Return it in another "
                "shape, or leave out max_batch, lengths and axes."
            )

    def check_replay(self, observe: Callable[[], tuple[Observation, Observation] | None]) -> None:
        """`observe` gives a replay and a plain call, or None if the graph met a bad value."""

        def trial() -> str:
            # Libraries take other paths while they are recorded.
            return self._difference(*pair, Strictness.GROSS) if (pair := observe()) else ""

        if difference := self._confirmed(trial):
            self._refuse(
                f"a replay disagrees with a plain call ({difference}), so some of its work was not "
                "captured. It ran on another stream or on the host, or was chosen by the data. "
                "Launch every kernel on the current stream (numba needs it passed), or pass "
                "eager=True."
            )

    def check_unchanged(self, before: Observation, after: Observation) -> None:
        """Two replays, with a plain call between them."""
        if difference := self._difference(before, after, Strictness.ROUNDING):
            self._refuse(
                f"it refills an array when the size changes, and the graphs of other sizes read "
                f"that array ({difference}). Keep an array for each size, or pass eager=True."
            )

    def _check_repeats(self) -> None:
        signature, examples = self._signature, self.samples.examples(self.samples.sizes)
        first, again = self._observe(examples), self._observe(examples)
        shares = signature.shares_rows
        if difference := self._comparer.difference(again, first, Strictness.ROUNDING):
            remedy = "pass eager=True and check=False" if shares else "pass eager=True"
            self._refuse(
                f"two calls with the same arguments disagree ({difference}), so it draws random "
                "numbers, changes state, or has work on another stream. Turn dropout off with "
                'model.eval(), make noise from a seed that each call passes (see "Random numbers" '
                f"in the manual), keep to the current stream, or {remedy}."
            )
        for index, each in enumerate(self._comparer.describe(first) if shares else ()):
            if 0 < first.results[index].size <= each.nans:
                self._refuse(
                    f"result {index} is all NaN for the examples, which would hide any fault. Pass "
                    "a real request as the example."
                )

    def _check_rows(self) -> None:
        samples, rows = self.samples, min(CHECK_ROWS, self._signature.max_rows)
        sizes = resized(samples.sizes, ROWS, rows)
        # At the sizes of a bucket, since libraries take long to plan each new shape.
        bucket = tuple(map(padded_size, self._signature.axes, samples.sizes))

        def trial(row: int) -> str:
            own = samples.fitted(samples.varied(samples.sizes), bucket)
            batches = [
                samples.fitted(each, resized(bucket, ROWS, rows)) for each in samples.others(sizes)
            ]
            for batch in batches:
                for array, mine in zip(batch, own, strict=True):
                    array[row] = mine[0]
            one, difference = self._compare_batches(batches, lambda each: self._row_of(each, row))
            if self._signature.slots and not difference:  # now the other slots hold other values
                pair = [self._row_of(self._observe(each, then=batches[0]), row) for each in batches]
                difference = self._difference(pair[0], pair[1], Strictness.ROUNDING)
            alone = self._row_of(self._observe(own), 0)
            return difference or self._difference(alone, one, Strictness.GROSS)

        for row in sorted({0, rows - 1}):
            if difference := self._confirmed(functools.partial(trial, row)):
                self._refuse(
                    f"a row's result depends on the other rows of its batch ({difference}). "
                    "Reduce along other axes than 0, call model.eval(), pass batch_first=True, or "
                    "leave out max_batch."
                )

    def _compare_batches(
        self, batches: Sequence[list[Host]], own: Callable[[Observation], Observation]
    ) -> tuple[Observation, str]:
        """Of two with the same shapes: the `own` part of the first, and how the other's differs."""
        one, other = (own(self._observe(each)) for each in batches)
        difference = self._difference(one, other, self._same_shapes)
        if difference and self._difference(own(self._observe(batches[0])), one, self._same_shapes):
            # It does not repeat itself exactly either.
            difference = self._difference(one, other, Strictness.ROUNDING)
        return one, difference

    def _row_of(self, observed: Observation, row: int) -> Observation:
        if self.results.extents is None:
            form, which = observed.form.items(row, row + 1)
            return Observation(form, observed.results[which], [])
        return Observation(observed.form, [each[row : row + 1] for each in observed.results], [])

    def _check_ragged(self) -> None:
        samples = self.samples

        def trial() -> str:
            short = samples.vary(samples.unpadded())
            padded = self._observe(samples.fitted(short, samples.sizes))
            return self._difference(
                _without_buffers(padded),
                _without_buffers(self._observe(short)),
                Strictness.ROUNDING,
            )

        if difference := self._confirmed(trial):
            self._refuse(
                f"its result changes when axis 1 of the shorter arguments is padded with zeros "
                f"({difference}). Pass a mask for each and apply it. For a value that is "
                "broadcast, name the axes to pad in axes=."
            )

    def _check_padding(self, axis: int) -> None:
        """With as much padding as there can be, which shows a small dependence best."""
        samples, longest = self.samples, self._signature.axes[axis].sizes[-1]
        sizes = resized(samples.sizes, axis, min(samples.sizes[axis], max(longest // 2, 1)))
        padded_sizes = resized(sizes, axis, longest)
        is_masked = self._ignores_padding(sizes, padded_sizes)

        def trial(scale: float | None) -> str:
            short = samples.varied(sizes)
            short = short if scale is None else samples.scaled(short, scale)
            try:
                wanted = self._observe(short)
            except CaptureError:
                if scale is None:
                    raise
                return ""  # it takes no such values
            strictness = Strictness.GROSS if is_masked else Strictness.ROUNDING
            padded = self._observe_cut(samples.fitted(short, padded_sizes), sizes, padded_sizes)
            if self._signature.slots is None:
                return self._difference(padded, wanted, strictness)
            # Padding may be written beyond a caller's length, but no later step may notice it.
            later = [
                self._observe(each, then=short)
                for each in (samples.fitted(short, padded_sizes), short)
            ]
            return self._difference(
                _without_buffers(padded), _without_buffers(wanted), strictness
            ) or self._difference(
                _without_buffers(later[0]), _without_buffers(later[1]), strictness
            )

        # A peak is right for positive values alone.
        scales = [
            None,
            -1.0,
            *([1.0] if all(map(is_float, self.results.form.elements)) else _SCALES),
        ]
        for scale in scales if any(map(is_float, self._function.elements)) else scales[:1]:
            if difference := self._confirmed(functools.partial(trial, scale)):
                self._refuse(
                    f"its result changes when {self._signature.describe_axis(axis)} is padded with "
                    f"zeros from {sizes[axis]} to {longest} ({difference}). Pass a mask and apply "
                    "it, also when pooling, or do not pad that axis."
                )

    def _ignores_padding(self, sizes: Sizes, padded_sizes: Sizes) -> bool:
        """Whether its results stay exactly the same when only the masks are padded with zeros."""
        short = self.samples.varied(sizes)
        zeros = self.samples.fitted(short, padded_sizes)
        filled = self.samples.fitted(short, padded_sizes, repeats_values=True)
        if all(map(np.array_equal, zeros, filled)):
            return False
        try:
            one, other = (self._observe_cut(each, sizes, padded_sizes) for each in (zeros, filled))
        except AiogpuError:  # as when it counts some tokens
            return False
        return not self._comparer.difference(
            _without_buffers(one), _without_buffers(other), Strictness.EXACT
        )

    def _observe_cut(self, padded: list[Host], sizes: Sizes, padded_sizes: Sizes) -> Observation:
        observed = self._observe(padded)
        self.check_shapes([each.shape for each in observed.results], padded_sizes)
        for index, cut in enumerate(self.results.cuts(sizes)):
            observed.results[index] = observed.results[index][cut].copy()
        return observed

    def _confirmed(self, trial: Trial) -> str:
        difference = self.samples.trying(trial)
        repeats = (self.samples.trying(trial) for _ in range(_REPEATS))
        return difference if difference and sum(map(bool, repeats)) >= _FAILURES_TO_CONFIRM else ""

    def _difference(self, found: Observation, wanted: Observation, strictness: Strictness) -> str:
        comparer, samples = self._comparer, self.samples
        difference = comparer.difference(found, wanted, strictness)
        if not difference or comparer.magnitudes or self.results.extents is None:
            return difference
        others = (
            self._observe(samples.varied(samples.sizes)) for _ in range(_SAMPLES_OF_MAGNITUDE)
        )
        table = [[each.magnitude for each in comparer.describe(other)] for other in others]
        comparer.magnitudes = np.max(table, axis=0).tolist()
        return comparer.difference(found, wanted, strictness)

    def _shaped(self, sizes: Sizes) -> Outputs:
        arguments = self.samples.examples(sizes)
        with explaining(self._signature, arguments), self._function.restoring_state():
            return self._function.call_on_host(arguments, self.samples.family.constants)

    def _observe(self, arguments: list[Host], then: list[Host] | None = None) -> Observation:
        """With `then`, it is of a second step in the same slots, if they have room for one."""
        function, constants = self._function, self.samples.family.constants
        with explaining(self._signature, arguments):
            observed = function.observe(arguments, constants)
        if then is None:
            return observed
        try:
            return function.observe_call(
                lambda: function.call_on_host(then, constants, goes_on=True)
            )
        except Exception:
            return Observation(dataclasses.replace(observed.form, elements=()), [], [])

    def _refuse(self, reason: str) -> NoReturn:
        raise CaptureError(f"{self._function.label}: {reason}")


def _without_buffers(observed: Observation) -> Observation:
    """Of the slots' state it keeps only single numbers, such as lengths."""
    state = [each if each.size == CHECK_ROWS else each[:0] for each in observed.state]
    return Observation(observed.form, observed.results, state)
