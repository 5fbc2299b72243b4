"""Waits for a condition, with a deadline."""

import inspect
import time

import anyio

# Seconds. Only a test that fails waits this long, so it is generous to a loaded machine.
DEADLINE = 60


async def until(condition):
    """`condition` may be a plain or an async function."""
    with anyio.fail_after(DEADLINE):
        while not (await met if inspect.isawaitable(met := condition()) else met):
            await anyio.sleep(0.001)


def block_until(condition, seconds=DEADLINE):
    """For tests that have no loop. Returns the condition's value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value
