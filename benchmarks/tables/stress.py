"""Tables of how the promises hold under load."""

from benchmarks.tables.formatting import grid, show, table


def stalls(figures):
    scenes = {
        "cold_load": "a cold compile and load",
        "trim": "`trim()`",
        "trim_dlpack": "`trim()`, while launching on a DLPack array",
        "large_copy": "256 MiB up and down",
        "backlog": "a backlog of 10,000",
    }
    columns = {"median_ms": "median of 3", "worst_ms": "worst"}
    idle = f"Wake-ups when idle: {show(figures, 'stalls.idle.wakes_per_s')}."
    return (
        grid(figures, "longest stall during", scenes, columns, "stalls.{row}.{column}")
        + f"\n\n{idle}"
    )


def shortage(figures):
    rows = {
        "trim": "`trim()`",
        "limit": "an allocation that needs the cache freed",
        "new_shapes": "batches of 100 new sizes",
    }
    columns = {"worst_ms": "slowest high-priority launch"}
    stall = show(figures, "stalls.out_of_memory.worst_ms")
    return (
        grid(figures, "beside a 300 ms kernel", rows, columns, "stalls.urgent.{row}.{column}")
        + f"\n\nLongest loop stall when the device is out of memory: {stall}."
    )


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


def backlog(figures):
    rows = {count: f"{count:,}" for count in (1000, 10_000, 100_000)}
    columns = {
        f"{kind}.{{}}.{step}_us": f"{step}, {title}"
        for kind, title in (("distinct", "distinct buffers"), ("shared", "one shared input"))
        for step in ("submit", "drain")
    }
    return grid(figures, "pending", rows, columns, "scaling.backlog.{column}")


def ordering(figures):
    rows = {
        "previous": "the previous element",
        "prefix": "a growing prefix",
        "window": "a sliding window",
        "nested": "nested ranges",
        "random": "random ranges",
    }
    measures = {"us": "time", "bytes": "bytes", "stall_ms": "longest stall"}
    columns = {
        f"{count}.{key}": f"{count:,}: {title}"
        for count in (10_000, 100_000)
        for key, title in measures.items()
    }
    cold, wide, cancel = (
        show(figures, f"ordering.backlog.{name}.stall_ms")
        for name in ("cold_launch", "wide_read", "cancel")
    )
    return grid(figures, "each step reads", rows, columns, "ordering.{row}.{column}") + (
        f"\n\nBeside 90,000 pending operations the loop stalls for {cold} at a cold launch, {wide} "
        f"at a read of all their outputs, and {cancel} at a cancel of what they all wait for."
    )


def fairness(figures):
    rows = {
        "no_tags": "one block each, without tags",
        "independent": "one block each",
        "chains": "one block each, in 64 chains",
        "filling": "filling the GPU",
        "filling_chains": "filling the GPU, in 64 chains",
    }
    columns = {"median_ms": "median wait", "worst_ms": "worst", "backlog_per_s": "the backlog runs"}
    tagged, untagged = (
        show(figures, f"fairness.submit.{key}.us") for key in ("tagged", "untagged")
    )
    return (
        grid(figures, "2,000 kernels of 5 ms", rows, columns, "fairness.{row}.{column}")
        + f"\n\nSubmitting a launch takes {tagged} with a tag, and {untagged} without."
    )


def soak(figures):
    columns = {
        "launches.count": "launches",
        "dropped.count": "dropped",
        "loads.count": "modules loaded beside",
        "elapsed.s": "time",
        "growth.host.mib": "host growth",
        "growth.pinned.mib": "pinned",
        "growth.device.mib": "device",
    }
    return table(list(columns.values()), [[show(figures, f"soak.{key}") for key in columns]])


def mixed_soak(figures):
    rows = {
        "launch": "a launch",
        "lease": "a leased stream",
        "run": "`run`",
        "batcher": "`Batcher`",
        "pipeline": "a pipeline",
        "captured": "a captured function",
    }
    columns = {
        f"{loop}.{{}}.{end}.count": f"{loop}: {end}"
        for loop in ("asyncio", "trio")
        for end in ("answered", "cancelled")
    }
    return grid(figures, "requests through", rows, columns, "soak.{column}")
