"""Tables of how the promises hold under load."""

from benchmarks.tables.formatting import grid, listing, show


def stalls(figures):
    rows = {
        "cold_load": "a cold compile and load",
        "trim": "`trim()`",
        "out_of_memory": "an allocation that fails",
        "large_copy": "256 MiB up and down",
        "backlog": "a backlog of 10,000 launches",
    }
    rows = {f"stalls.{key}.worst_ms": title for key, title in rows.items()}
    idle = f"Wake-ups when idle: {show(figures, 'stalls.idle.wakes_per_s')}."
    return listing(figures, ["during", "longest stall"], rows) + f"\n\n{idle}"


def backlogs(figures):
    rows = {
        "captures.backlog.graphs": "100,000 captured calls",
        "captures.backlog.eager": "20,000 captured calls with `eager=True`",
        "ordering.previous": "100,000 launches in a chain",
        "ordering.random": "100,000 launches that read random ranges of one array",
        "ordering.backlog.cold_launch": "90,000 launches, and then a cold one",
        "ordering.backlog.wide_read": "the same, and a read of all their outputs",
        "ordering.backlog.cancel": "the same, and a cancel of what they wait for",
    }
    rows = {f"{key}.stall_ms": title for key, title in rows.items()}
    time, size = (show(figures, f"ordering.random.{key}") for key in ("us", "bytes"))
    note = f"With random ranges, a pending launch costs {time} and {size} bytes of host memory."
    return listing(figures, ["pending", "longest stall"], rows) + f"\n\n{note}"


def control(figures):
    rows = {
        "cancel": "from `cancel()` to `settled()`, with a token",
        "priority.high": "a tiny launch at high priority",
        "priority.normal": "the same at normal priority",
    }
    columns = {"median_us": "median", "max_us": "worst of 15"}
    cost = show(figures, "control.token.cost_percent")
    note = f"Checking the token every 1,000 multiply-adds changes a kernel's time by {cost}."
    return grid(figures, "on a full GPU", rows, columns, "control.{row}.{column}") + f"\n\n{note}"


def fairness(figures):
    rows = {
        "no_tags": "one block each, without tags",
        "independent": "one block each",
        "filling": "filling the GPU",
    }
    columns = {"median_ms": "median wait", "worst_ms": "worst", "backlog_per_s": "the backlog runs"}
    return grid(figures, "2,000 kernels of 5 ms", rows, columns, "fairness.{row}.{column}")
