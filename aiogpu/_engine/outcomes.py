"""Says why an operation did not finish."""

import collections
import copy

from aiogpu._devices.device import Device
from aiogpu._errors import ArgumentError, DependencyError, DeviceFault, LaunchError, RuntimeClosed
from aiogpu._pump import LARGEST_SNAPSHOT, SNAPSHOT_BUDGET, Cause, Ticket

_MOST_NAMES = 8


def fault_message(device: Device, status: int, running: list[str]) -> str:
    counts = collections.Counter(running)
    names = [name if count == 1 else f"{name} ({count}x)" for name, count in counts.items()]
    if len(names) > _MOST_NAMES:
        names[_MOST_NAMES:] = [f"{len(names) - _MOST_NAMES} more"]
    reason, suspects = device.native.describe(status), ", ".join(names) or "nothing"
    return f"{device.key} faulted: {reason}. Running then: {suspects}. {device.fault_remedy}"


def error_for(ticket: Ticket, device: Device, fault: str) -> BaseException:
    name, culprit = ticket.label, ticket.culprit
    match ticket.cause:
        case Cause.CLIENT if ticket.error is not None:
            return ticket.error
        case Cause.FAULT:
            return DeviceFault(f"{name}: {fault}")
        case Cause.REFUSED:
            what = "it" if culprit == name else culprit
            reason = device.native.describe(ticket.status)
            return LaunchError(
                f"{name}: the device refused {what}: {reason}. The runtime is unharmed. Check what "
                "it needs of the device, or free some memory."
            )
        case Cause.DEPENDENCY_FAILED:
            reason = f": {device.native.describe(ticket.status)}" if ticket.status else ""
            return DependencyError(
                f"{name} did not run, because it depends on {culprit}, which failed{reason}. "
                "Handle that error, then submit both again."
            )
        case Cause.DEPENDENCY_DROPPED:
            return DependencyError(
                f"{name} did not run, because it was to come after {culprit}, which was "
                "cancelled. Submit both again, or leave it out of after=."
            )
        case Cause.UNWRITTEN:
            return DependencyError(
                f"{name} did not run, because it may read a new array that nothing has written: "
                f"{culprit} was to write it, but failed or was cancelled. Submit that again, or "
                'fill the array. If this work only writes it, pass aiogpu.Arg(x, access="write").'
            )
        case Cause.HOST_ARRAY_CHANGED:
            return ArgumentError(
                f"{name}: a host array was changed before the work was done with it. An array is "
                "not safe to refill if the work writes it, if it is pinned or larger than "
                f"{LARGEST_SNAPSHOT >> 20} MiB, or if {SNAPSHOT_BUDGET >> 20} MiB of arrays are "
                "waiting already. One that is passed by value must not have a pending write. "
                "Await the future first, or pass x.copy()."
            )
        case Cause.BAD_VALUE:
            return ArgumentError(
                f"{name}: an index was out of range in this step. Check its ids, and that the "
                "slot's arrays have room for it. The slot takes no further steps."
            )
        case Cause.STEP_LOST:
            return DependencyError(
                f"{name} did not run, because an earlier step of its slot failed or was "
                "cancelled. Open a new slot."
            )
        case Cause.CLOSED:
            return RuntimeClosed(
                f"{name}: the runtime closed before this ended. Give closing a longer timeout."
            )
    return RuntimeClosed(
        f"{name} was dropped, because its runtime or stream was left on an error or a cancel, or "
        "its loop ended. Await it before that."
    )


def duplicate(error: BaseException) -> BaseException:
    """For one of several callers, so that their tracebacks do not pile up on one object."""
    try:
        twin = copy.copy(error)
    except Exception:  # its constructor does not take its `args`
        return error
    twin.__cause__ = error.__cause__
    return twin


def out_of_memory(operation: str, nbytes: int, error: MemoryError) -> LaunchError:
    return LaunchError(
        f"{operation}: cannot allocate {nbytes:,} bytes: {str(error).rstrip('.')}. Free some "
        "arrays, or raise memory_limit. The runtime is unharmed."
    )
