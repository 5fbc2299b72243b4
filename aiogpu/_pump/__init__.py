"""The native part: the queue, the streams and the threads that drive them without the GIL."""

from aiogpu._pump._native import (
    MAX_RESERVED_LANES,
    MAX_SKIPS,
    STAGING_BYTES,
    Cause,
    Device,
    Direction,
    Frontend,
    Mode,
    ParameterKind,
    Plan,
    Streams,
    Ticket,
    Verdict,
    Work,
    bind_as_is,
)

__all__ = [
    "MAX_RESERVED_LANES",
    "MAX_SKIPS",
    "STAGING_BYTES",
    "Cause",
    "Device",
    "Direction",
    "Frontend",
    "Mode",
    "ParameterKind",
    "Plan",
    "Streams",
    "Ticket",
    "Verdict",
    "Work",
    "bind_as_is",
]
