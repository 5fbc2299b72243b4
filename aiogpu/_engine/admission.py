"""What an admitted operation carries besides its work: a priority, and what it must wait for."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from aiogpu._pump import Mode, Ticket, Work
from aiogpu._work.arrays import External

Priority = Literal["high", "normal", "low"]
After = Iterable[Any] | Any
"""Futures, and CuPy or PyTorch streams and events, that must end well first."""
NOTHING = ()


class OwnStream:
    """Marks aiogpu's streams, which would otherwise pass for another library's."""


class Lease(Protocol):
    """A leased stream, whose operations run on it in order."""

    ticket: Ticket
    handle: int

    def track(self, ticket: Ticket) -> None: ...


@dataclass(slots=True)
class Admission:
    priority: int
    needs: list[Ticket]
    external: External
    lease: Lease | None

    def mark(self, work: Work) -> None:
        """Order `work` after the earlier work of its lease, if it has one."""
        if self.lease is not None:
            work.order_on(self.lease, Mode.OVERWRITE)
