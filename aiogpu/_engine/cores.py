"""How many threads can spin without taking time from each other."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    return min([len(os.sched_getaffinity(0)), *_cgroup_limits(root)])


def _cgroup_limits(root: Path) -> Iterator[int]:
    """Those of this process's group and the groups above it, in either version of cgroups."""
    try:
        memberships = (root / "proc/self/cgroup").read_text(errors="surrogateescape")
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in memberships.splitlines()):
        if not controllers:
            mount, names = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, names = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may have its own group mounted at the top, which the last parent covers.
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                text = " ".join((root / mount / folder / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield math.ceil(quota / period)
