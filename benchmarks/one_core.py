"""Awaiting kernels in a process that is held to one core, as in a small container."""

import asyncio
import contextlib
import os

from benchmarks import awaiting, harness


def measure():
    harness.describe_machine()  # which keeps its first answer, from before the limit
    core = [max(os.sched_getaffinity(0))]
    for thread in os.listdir("/proc/self/task"):  # later threads inherit the limit
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), core)
    return asyncio.run(awaiting.compare(("poll_0", "aiogpu"), ("round_trip", "tasks")))


if __name__ == "__main__":
    harness.main(measure)
