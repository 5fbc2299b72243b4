"""Repeats a request whose answer may mix two states of its function. This runs on the loop."""

from typing import NamedTuple

import numpy as np

from aiogpu._capture.function import Function
from aiogpu._capture.routes import Route
from aiogpu._capture.signature import Request
from aiogpu._errors import AiogpuError
from aiogpu._work.arrays import Array

_MOST_REPEATS = 100


class Outdated(NamedTuple):
    """A request that was pending while its function's state changed, as its `Stamp` has it."""

    stamp: int
    is_whole: bool
    repeats: int
    priority: int
    rows: int
    extents: list[int]
    inputs: list[bytearray | int] | None


def request_to_repeat(
    function: Function, route: Route, keep: object, outdated: Outdated, *, is_restless: bool
) -> Request | None:
    """None if its answer stands. Raises if that may be mixed, and a repeat could be wrong too."""
    guard, signature = function.guard, function.signature
    # While a setting never settles, no call would end otherwise.
    is_passable = is_restless and route.recording is None and guard.replaced_at <= outdated.stamp
    written_at = max(guard.written_at, guard.refilled_at if route.recording else 0)
    if written_at <= outdated.stamp and (outdated.is_whole or is_passable):
        return None
    if guard.sentry.keeps_state:
        reason = "the function writes state"
    elif outdated.inputs is None:
        reason = "other work may have overwritten its arguments"
    elif outdated.repeats >= _MOST_REPEATS:
        reason = f"that has happened {_MOST_REPEATS} times in a row"
    else:
        rows, arrays = 0 if route.is_empty else outdated.rows, []
        layouts = zip(signature.row_shapes(outdated.extents), function.elements, strict=True)
        for data, (row_shape, element) in zip(outdated.inputs, layouts, strict=True):
            shape, on_device = signature.with_rows(rows, row_shape), isinstance(data, int)
            address = data if isinstance(data, int) else np.frombuffer(data, "u1").ctypes.data
            arrays.append(
                Array((data, keep), address, shape, None, element.dtype, on_device, immutable=True)
            )
        return signature.request_of(arrays, route.family.constants)
    raise AiogpuError(
        f"{function.label}: {guard.cause} changed while this call was pending, so its answer could "
        f"mix two states. It was not repeated, since {reason}. Make such changes through gpu.run, "
        "which waits its turn among the calls."
    )
