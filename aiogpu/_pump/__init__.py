"""The native part: the queue, the streams and the threads that drive them without the GIL."""

from aiogpu._pump._native import (
    MAX_EXPRESS_LANES,
    PATIENCE,
    SLOT_BYTES,
    Cause,
    Device,
    Direction,
    Frontend,
    Mode,
    Plan,
    SlotKind,
    Streams,
    Ticket,
    Verdict,
    Work,
    bind_as_is,
)

__all__ = [
    "MAX_EXPRESS_LANES",
    "PATIENCE",
    "SLOT_BYTES",
    "Cause",
    "Device",
    "Direction",
    "Frontend",
    "Mode",
    "Plan",
    "SlotKind",
    "Streams",
    "Ticket",
    "Verdict",
    "Work",
    "bind_as_is",
]
