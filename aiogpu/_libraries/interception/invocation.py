"""One call of a captured function, as the operations inside it see it."""

import collections
import threading
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple, Protocol

import numpy as np

from aiogpu._libraries.frames import calling_frame, is_users_frame
from aiogpu._libraries.library import Unrecordable

Host = np.ndarray[Any, Any]
Site = tuple[str, CodeType, int]
Transfers = dict[Site, list[Host]]
"""What crossed between the host and the device in a plain call, in order for each place."""


class HostRead(Exception):
    """A graph cannot give the host this value."""


class SlotFaults(NamedTuple):
    """Where a bad index is noted if a batch cannot be tried again, since it has moved slots on."""

    slots: int
    """The address of each row's slot."""
    rows: int
    progress: int
    """Where each slot has a word that counts its steps, until a bad index sets its top byte."""

    def per_row(self, tensor: Any) -> int:
        """How many of its elements belong to each row, or 0 if they belong to all alike."""
        is_by_row = tensor.shape[:1] == (self.rows,) or (
            tensor.ndim == 1 and len(tensor) % self.rows == 0
        )
        return int(tensor.numel() // self.rows) if is_by_row else 0


class Graph(Protocol):
    """What is being recorded."""

    def clamp(self, tensor: Any, low: int, high: int, rows: SlotFaults | None = None) -> Any:
        """A copy of packed integers. Clamping one moves the fault counter, or flags its slot."""

    def count_steps(self, rows: SlotFaults) -> None:
        """At the end of a graph."""

    def constant(self, host: Host) -> Any:
        """A device array that has these values now, and for as long as the graph lasts."""


@dataclass(eq=False)
class Invocation:
    label: str
    device_type: str
    """As PyTorch names it."""
    graph: Graph | None = None
    """None in a plain call."""
    warm_ups: list[Transfers] | None = None
    """Those for one graph. A plain call is one of them, and fills the last in."""
    rows: SlotFaults | None = None
    may_assume: bool = True
    """Not if a wrong guess would have moved a slot on before it is noticed."""
    may_fault: bool = False
    """Whether it has checked an index or read a value, so that its graph could meet a bad one."""
    cast_to: set[str] = field(default_factory=set)
    """The names of the dtypes that PyTorch has copied into, as autocast does."""
    checked: dict[object, tuple[Any, Any]] = field(init=False, default_factory=dict)
    is_inside_checked_operator: bool = False
    _visits: collections.Counter[Site] = field(init=False, default_factory=collections.Counter)

    def note(self, kind: str, host: Host) -> None:
        assert self.warm_ups
        self.warm_ups[-1].setdefault(_site(kind), []).append(host.copy())

    def hoist(self, host: Host) -> Any:
        """Values that the function sends to the device, as a constant of the graph."""
        assert self.graph is not None
        visit, warm_ups = self._visit("upload")
        for noted in warm_ups:
            # Libraries take other paths while recording, so an upload may be new or out of turn.
            if visit < len(noted) and host.tobytes() not in map(np.ndarray.tobytes, noted):
                raise Unrecordable(
                    "it sends the device values that differ from one call to the next, and a "
                    "replay would repeat the last. Pass those values as an argument"
                )
        return self.graph.constant(host)

    def assume(self, kind: str) -> Host:
        """What a library read at this point of every warm-up. The caller has the graph verify it.

        The user's own reads are refused: they usually depend on the data, and can be rewritten.
        """
        visit, warm_ups = self._visit(kind)
        values = {noted[visit].tobytes() if visit < len(noted) else None for noted in warm_ups}
        is_constant = len(values) == 1 and None not in values
        if not is_constant or not self.may_assume or is_users_frame(calling_frame()):
            raise HostRead(kind)
        return warm_ups[0][visit]

    def _visit(self, kind: str) -> tuple[int, list[list[Host]]]:
        """How often this call has been here before, and what each warm-up noted here."""
        self._visits[site := _site(kind)] += 1
        return self._visits[site] - 1, [each.get(site, []) for each in self.warm_ups or ()]


class _Current(threading.local):
    invocation: Invocation | None = None


current = _Current()


def _site(kind: str) -> Site:
    frame = calling_frame()
    return kind, frame.f_code, frame.f_lasti
