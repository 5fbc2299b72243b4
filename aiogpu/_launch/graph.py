"""Launches and copies that are checked once and replayed many times."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from aiogpu._engine.admission import NOTHING, After, Priority
from aiogpu._engine.engine import Engine
from aiogpu._errors import AiogpuError, ArgumentError
from aiogpu._launch.launcher import detached, normalized
from aiogpu._launch.loading import PlanRequest
from aiogpu._loops.asyncio_loop import LaunchFuture
from aiogpu._program.module import BoundKernel, Kernel
from aiogpu._program.plans import PlanCache
from aiogpu._pump import IssueMode, Work
from aiogpu._work.arrays import Array
from aiogpu._work.binding import Uses, bind_launches, take_snapshots
from aiogpu._work.transfers import add_copy, require_array


@dataclass(frozen=True, slots=True, eq=False)
class Copy:
    """A step of a graph that copies one device array into another."""

    source: Any
    out: Any


class Graph:
    """Recorded steps. Get one with `await gpu.record(...)`.

    It keeps its arrays and its code. After a reload of that code, `replay` raises.
    """

    def __init__(
        self,
        engine: Engine,
        steps: Work,
        uses: Uses,
        inputs: list[Array],
        outputs: list[Array],
        code: list[tuple[Kernel, PlanCache]],
    ) -> None:
        self._engine, self._steps, self._inputs, self._outputs = engine, steps, inputs, outputs
        self._keep, self._external, self._code = uses.keep, uses.external, code
        self._is_bare = not (inputs or outputs or uses.external)

    def replay(
        self,
        *inputs: Any,
        out: Sequence[Any] | None = None,
        priority: Priority = "normal",
        after: After = NOTHING,
    ) -> LaunchFuture[tuple[Any, ...]]:
        """Copy `inputs` into the recorded inputs, run the steps, and resolve to the outputs.

        The outputs are copied into new NumPy arrays, or into `out`. Inputs and `out` may be on
        the host or the device. A replay is one operation, so those of several tasks never mix.
        """
        engine = self._engine
        for kernel, recorded_code in self._code:
            if kernel._plans is not recorded_code:
                _refuse_stale(kernel, recorded_code)
        if self._is_bare and not inputs and out is None and after is NOTHING:
            queued = engine.fast_replay(self._steps, self._keep, (), priority)
            if queued is not None:
                return cast("LaunchFuture[tuple[Any, ...]]", queued)
        admission = engine.admit("replay", priority, after, None)
        is_fresh = out is None
        if out is None:
            out = [np.empty(each.shape, each.dtype) for each in self._outputs]
        if not isinstance(out, tuple | list):
            raise ArgumentError("replay: out must be a list with an array for each output.")
        if len(inputs) != len(self._inputs) or len(out) != len(self._outputs):
            raise ArgumentError(
                f"replay: the graph has {len(self._inputs)} inputs and {len(self._outputs)} "
                f"outputs, but got {len(inputs)} and {len(out)}. Pass one array for each."
            )
        work, uses = Work("replay"), Uses(engine.device, [self._keep], self._external)
        work.issue_mode, work.code = IssueMode.WHOLE, id(self._steps)
        for index, (value, recorded) in enumerate(zip(inputs, self._inputs, strict=True)):
            where = f"replay: input {index}"
            given = require_array(engine.device, value, where, on_device=None)
            _refuse_overlap(where, given, index, "input", self._inputs)
            add_copy(work, where, given, recorded)
            uses.add(given, None)
        work.extend(self._steps)
        for index, (value, recorded) in enumerate(zip(out, self._outputs, strict=True)):
            where = f"replay: output {index}"
            given = require_array(engine.device, value, where, on_device=None, writes=True)
            _refuse_overlap(where, given, index, "output", self._outputs)
            add_copy(work, where, recorded, given, fresh=is_fresh)
            uses.add(given, None)
        return engine.submit(admission, work, uses.keep, uses.external, result=tuple(out))


def _refuse_stale(kernel: Kernel, recorded: PlanCache) -> None:
    """A second load of the same source differs from the first only in having other globals."""
    source = recorded.source
    if source is not kernel.module._source or source.text is None or source.outline.variables:
        raise AiogpuError(
            f"replay: the module of {kernel.name} was reloaded or unloaded after this graph was "
            "recorded. Record the graph again."
        )


def _refuse_overlap(where: str, array: Array, index: int, kind: str, recorded: list[Array]) -> None:
    """The copies of a replay are in no set order, so none may write what another uses."""
    if array.on_device:
        for at, other in enumerate(recorded):
            end = min(array.address + array.nbytes, other.address + other.nbytes)
            if at != index and max(array.address, other.address) < end:
                raise ArgumentError(f"{where} overlaps {kind} {at} of the graph. Pass a copy.")


async def record(
    engine: Engine, steps: Iterable[BoundKernel | Copy], inputs: Any, outputs: Any
) -> Graph:
    engine.check_usable("record")
    device = engine.device
    if isinstance(steps, BoundKernel) or not isinstance(steps, Iterable):
        raise ArgumentError("record: pass a list of kernel.bind(...) and aiogpu.Copy(...).")
    named = {
        f"record: step {index}: ": (
            step
            if isinstance(step, Copy)
            else detached(normalized(f"record: step {index}: ", step, device))
        )
        for index, step in enumerate(steps)
    }
    launches = [step for step in named.values() if isinstance(step, BoundKernel)]
    work, uses = Work("replay"), Uses(device, snapshots=take_snapshots(launches))

    def device_array(where: str, value: Any, *, writes: bool) -> Array:
        array = require_array(device, value, where, on_device=True, writes=writes)
        uses.add(array, None)
        return array

    def device_arrays(name: str, values: Any, *, writes: bool) -> list[Array]:
        if not isinstance(values, tuple | list):
            raise ArgumentError(f"record: {name}s must be a list of device arrays.")
        return [
            device_array(f"record: {name} {index}", value, writes=writes)
            for index, value in enumerate(values)
        ]

    recorded_inputs = device_arrays("input", inputs, writes=True)
    for index, array in enumerate(recorded_inputs):
        _refuse_overlap(f"record: input {index}", array, index, "input", recorded_inputs[:index])
    recorded_outputs = device_arrays("output", outputs, writes=False)
    code = {each.kernel.module: (each.kernel, each.kernel._plans) for each in launches}
    plans = await PlanRequest(each.kernel for each in launches).wait(engine)
    for prefix, step in named.items():
        if isinstance(step, Copy):
            source = device_array(f"{prefix}source", step.source, writes=False)
            add_copy(work, prefix[:-2], source, device_array(f"{prefix}out", step.out, writes=True))
        else:
            launch = (prefix, step, plans[step.kernel])
            bind_launches(work, uses, device.target, [launch], host_arrays=False)
            uses.keep.append(step.kernel)
    work.drop_repeated_accesses()
    work.issue_mode, work.code = IssueMode.WHOLE, id(work)
    return Graph(engine, work, uses, recorded_inputs, recorded_outputs, [*code.values()])
