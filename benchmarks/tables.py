"""The published tables. Each function takes every recorded figure, by "benchmark.key"."""

WAYS = {
    "aiogpu": "**aiogpu**",
    "blocking": "`synchronize()`, which blocks the loop",
    "poll_0": "polling with `sleep(0)`",
    "poll_1ms": "polling with `sleep(0.001)`",
    "thread_spinning": "`to_thread`, spinning event",
    "thread_blocking": "`to_thread`, blocking event",
    "callback": "stream callback",
}
# The shortest and the longest work of each case of lateness, in microseconds.
FIXED_LENGTHS = [(each, each) for each in (50, 100, 200, 500, 1000, 2000, 5000, 10_000, 20_000)]
RANDOM_LENGTHS = [(50, 500), (500, 2000), (1000, 10_000), (50, 20_000)]
_UNITS = {"us": " µs", "ms": " ms", "percent": "%", "gb_per_s": " GB/s", "mib": " MiB", "s": " s"}


def number(value):
    """With two significant digits, since repeats agree on no more."""
    rounded = float(f"{value:.2g}")
    if abs(rounded) >= 1e6:
        return f"{rounded / 1e6:.2g}M"
    if abs(rounded) >= 100_000:
        return f"{rounded / 1000:.0f}k"
    if abs(rounded) >= 10 or value == int(value):
        return f"{rounded:,.0f}"
    return f"{rounded:#.2g}"


def ratio(value):
    return f"{number(value)}×"  # noqa: RUF001


def show(figures, key):
    value, measure = figures[key], key.rpartition(".")[2]
    if measure == "count":
        return f"{value:,.0f}"
    if measure.endswith("_us") and value >= 1000:
        return f"{number(value / 1000)} ms"
    if measure.endswith("per_s") and not measure.endswith("gb_per_s"):
        return f"{number(value)}/s"
    unit = next((text for end, text in _UNITS.items() if f"_{measure}".endswith(f"_{end}")), "")
    return number(value) + unit


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def grid(figures, corner, rows, columns, pattern):
    """Each cell is the figure at `pattern`, filled in with its row's and its column's key."""
    body = [
        [title, *(show(figures, pattern.format(row=row, column=key)) for key in columns)]
        for row, title in rows.items()
    ]
    return table([corner, *columns.values()], body)


def versus(figures, rows):
    """Each row is a title, aiogpu's figure, the peer's, and the peer's name."""
    body = []
    for title, ours, theirs, peer in rows:
        quotient = figures[ours] / figures[theirs]
        speed = ratio(quotient if ours.endswith("per_s") else 1 / quotient)
        body.append([title, show(figures, ours), f"{show(figures, theirs)}, {peer}", speed])
    return table(["work", "aiogpu", "peer", "speed-up"], body)


def headlines(figures):
    def awaiting(title, workload, peer, measure, name):
        key = f"awaiting.asyncio.{workload}.{{}}.{measure}"
        return title, key.format("aiogpu"), key.format(peer), name

    def paired(title, key, peer, name, ours="aiogpu"):
        return title, key.format(ours), key.format(peer), name

    return versus(
        figures,
        [
            awaiting("a tiny kernel", "round_trip", "thread_blocking", "median_us", "`to_thread`"),
            awaiting("the same", "round_trip", "blocking", "median_us", "blocking the loop"),
            awaiting("256 tasks awaiting kernels", "tasks", "poll_0", "per_s", "polling"),
            paired(
                "batches of 256 kernels",
                "batches.batch.{}.kernels_per_s",
                "poll_0",
                "polling",
                ours="aiogpu_unordered",
            ),
            paired("a 256 MiB upload", "transfers.upload.{}.gb_per_s", "cupy", "`cupy.asarray`"),
            paired(
                "a light web route",
                "service.service.light.{}.requests_per_s",
                "to_thread",
                "`to_thread`",
            ),
        ],
    )


_AWAITING = {
    "round_trip.{}.median_us": "round trip",
    "round_trip.{}.p99_us": "p99",
    "tasks.{}.per_s": "256 tasks",
    "gather.{}.per_s": "gather",
    "chain.{}.median_us": "chain of 20",
    "long_kernel.{}.late_us": "20 ms: late",
    "long_kernel.{}.cpu_percent": "20 ms: CPU",
    "busy_loop.{}.late_us": "busy loop: late",
}


def _by_way(figures, prefix, ways, columns):
    rows = [
        [WAYS[way], *(show(figures, prefix + key.format(way)) for key in columns)] for way in ways
    ]
    return table(["way", *columns.values()], rows)


def asyncio_loop(figures):
    return _by_way(figures, "awaiting.asyncio.", WAYS, _AWAITING)


def uvloop(figures):
    return _by_way(figures, "awaiting.uvloop.", ("aiogpu", "blocking", "poll_0"), _AWAITING)


def _lateness(figures, work):
    def title(shortest, longest):
        low, high = (
            f"{us / 1000:g} ms" if us >= 1000 else f"{us} µs" for us in (shortest, longest)
        )
        return low if shortest == longest else f"{low} to {high}, at random"

    rows = {"{}_{}".format(*case): title(*case) for case in FIXED_LENGTHS + RANDOM_LENGTHS}
    columns = {
        "auto.median_us": "median lateness",
        "auto.p99_us": "p99",
        "auto.cpu_percent": "CPU",
        "spin.median_us": 'median with `wait="spin"`',
        "poll_0.median_us": "polling's own delay",
    }
    return grid(figures, "length", rows, columns, f"lateness.{work}.{{row}}.{{column}}")


def kernel_lateness(figures):
    return _lateness(figures, "kernel")


def captured_lateness(figures):
    return _lateness(figures, "captured")


def waiting(figures):
    rows = {
        "one_second.auto.cpu_percent": "CPU during a kernel of 1 s",
        "arrivals.auto.cpu_percent": "CPU for 10,000 small requests a second, at random times",
        "arrivals.poll_0.cpu_percent": "the same, polling",
        "full_gpu.auto.median_us": "lateness beside a kernel that fills the GPU, median",
        "full_gpu.auto.max_us": "the same, worst of 1,440",
    }
    body = [[title, show(figures, f"lateness.{key}")] for key, title in rows.items()]
    return table(["case", "measured"], body)


def batches(figures):
    batch, polled = "batches.batch.{}.kernels_per_s", "batches.batch.poll_0.kernels_per_s"
    chain, graph = "awaiting.asyncio.chain.{}.median_us", "batches.graph.{}.median_us"
    return versus(
        figures,
        [
            ("256 kernels, `ordered=False`", batch.format("aiogpu_unordered"), polled, "polling"),
            ("the same, two in flight", batch.format("aiogpu_two_in_flight"), polled, "polling"),
            ("256 kernels in order", batch.format("aiogpu"), polled, "polling"),
            (
                "a chain of 20 as a batch",
                chain.format("aiogpu_batch"),
                chain.format("blocking"),
                "CuPy",
            ),
            ("a graph of 20", graph.format("aiogpu"), graph.format("blocking"), "CuPy"),
        ],
    )


def copies(figures):
    rows = (
        (
            "4 KiB up, a kernel and down, 256 tasks",
            "small.{}.per_s",
            "poll_0",
            "pinned and polling",
        ),
        ("256 MiB up", "upload.{}.gb_per_s", "cupy", "`cupy.asarray`"),
        ("256 MiB down", "download.{}.gb_per_s", "cupy", "`.get()`"),
        ("256 MiB up, pinned", "pinned_upload.{}.gb_per_s", "cupy", "a bare copy"),
        ("256 MiB down, pinned", "pinned_download.{}.gb_per_s", "cupy", "a bare copy"),
    )
    return versus(
        figures,
        [
            (title, f"transfers.{key.format('aiogpu')}", f"transfers.{key.format(peer)}", name)
            for title, key, peer, name in rows
        ],
    )


def stalls(figures):
    scenes = {
        "cold_load": "a cold compile and load",
        "trim": "`trim()`",
        "large_copy": "256 MiB up and down",
        "backlog": "a backlog of 10,000",
    }
    columns = {"median_ms": "median of 3", "worst_ms": "worst"}
    idle = f"Wake-ups when idle: {show(figures, 'stalls.idle.wakes_per_s')}."
    return (
        grid(figures, "longest stall during", scenes, columns, "stalls.{row}.{column}")
        + f"\n\n{idle}"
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


def run(figures):
    rows = {
        "idle_loop.{}.median_us": "one `cupy.add`, idle loop",
        "busy_loop.{}.median_us": "the same, busy loop",
        "minilm.{}.requests_per_s": "MiniLM, 64 tasks",
    }
    ways = {
        "run": "`run`",
        "run_inline": "`run_inline`",
        "to_thread": "`to_thread`",
        "executor": "one-thread executor",
    }

    def cell(row, way):
        return show(figures, key) if (key := f"run.{row.format(way)}") in figures else ""

    body = [[title, *(cell(row, way) for way in ways)] for row, title in rows.items()]
    return table(["work", *ways.values()], body)


def arguments(figures):
    kinds = {
        "cupy": "CuPy arrays",
        "cupy_arg": "one of them in an `Arg`",
        "torch": "PyTorch tensors",
        "torch_arg": "one of them in an `Arg`",
    }
    costs = {kind: figures[f"arguments.{kind}.submit_us"] for kind in kinds}
    rows = [
        [title, show(figures, f"arguments.{kind}.submit_us"), ratio(costs[kind] / costs["cupy"])]
        for kind, title in kinds.items()
    ]
    return table(["a launch with two arrays", "submitting it", "beside CuPy arrays"], rows)


def backlog(figures):
    rows = {count: f"{count:,}" for count in (1000, 10_000, 100_000)}
    columns = {
        f"{kind}.{{}}.{step}_us": f"{step}, {title}"
        for kind, title in (("distinct", "distinct buffers"), ("shared", "one shared input"))
        for step in ("submit", "drain")
    }
    body = [
        [title, *(show(figures, f"scaling.backlog.{key.format(count)}") for key in columns)]
        for count, title in rows.items()
    ]
    return table(["pending", *columns.values()], body)


def few_cores(figures):
    keys = ("round_trip.{}.median_us", "tasks.{}.per_s", "busy_loop.{}.late_us")
    columns = {
        f"cores_{cores}.{key}": f"{cores} core{'s' * (cores > 1)}: {_AWAITING[key]}"
        for cores in (1, 2)
        for key in keys
    }
    return _by_way(figures, "scaling.", ("aiogpu", "poll_0", "thread_blocking"), columns)


def service(figures):
    versions = {
        "aiogpu": "**aiogpu**",
        "blocking": "blocking",
        "to_thread": "`to_thread`",
        "polling": "polling",
    }
    rows = {
        f"{route}.{version}": f"{route}, {title}"
        for route in ("light", "image")
        for version, title in versions.items()
    } | {"light.no_gpu": "light, NumPy and no GPU"}
    columns = {
        "requests_per_s": "requests",
        "p50_ms": "p50",
        "p99_ms": "p99",
        "cpu_percent": "CPU",
        "health_p50_ms": "`/health` p50",
        "health_p99_ms": "`/health` p99",
    }
    return grid(figures, "route and version", rows, columns, "service.service.{row}.{column}")


def batcher(figures):
    rows = {"aiogpu": "`Batcher`", "batched": "the `batched` package", "unbatched": "a launch each"}
    body = [
        [title]
        + [show(figures, f"batcher.batcher.{load}_clients.{row}.items_per_s") for load in (256, 64)]
        + [show(figures, f"batcher.batcher.1_client.{row}.latency_us")]
        for row, title in rows.items()
    ]
    return table(["way", "256 clients", "64 clients", "latency of a lone client"], body)


def pipeline(figures):
    rows = {
        "pinned_balanced": "pinned, stages alike",
        "pinned_compute_bound": "pinned, compute twice as long",
        "pageable_balanced": "pageable, stages alike",
    }
    columns = {
        "pipeline.items_per_s": "pipeline",
        "no_overlap.items_per_s": "one item at a time",
        "both_copies.items_per_s": "the two copies at once, and nothing else",
        "of_slowest_stage_percent": "of the slowest stage alone",
    }
    return grid(figures, "case", rows, columns, "pipeline.pipeline.{row}.{column}")


def adam(figures):
    rows = {"aiogpu": "`ops.adam_step`", "torch_fused": "PyTorch's fused Adam"}
    rows = {key: title for key, title in rows.items() if f"adam.adam.{key}.step_ms" in figures}
    columns = {"step_ms": "a step", "gb_per_s": "moves", "of_copy_percent": "of a device copy"}
    return grid(figures, "256M parameters", rows, columns, "adam.adam.{row}.{column}")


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


def pools(figures):
    calls = {
        "an empty call": "empty.{}.median_us",
        "1 MiB there and back": "1_mib.{}.median_us",
        "64 MiB there and back": "64_mib.{}.median_us",
        "the longest loop stall meanwhile": "64_mib.{}.stall_us",
    }
    peer = "`ProcessPoolExecutor`"
    rows = [
        (title, f"pool.{key.format('aiogpu')}", f"pool.{key.format('executor')}", peer)
        for title, key in calls.items()
    ]
    losses = {"fault": "an illegal address", "kill": "SIGKILL", "overrun": "the end of `grace`"}
    columns = {
        "time_ms": "until the next answer",
        "slowest_after_ms": "slowest call while a new spare starts",
    }
    takeovers = grid(figures, "from", losses, columns, "pool.takeover.{row}.{column}")
    renewal = f"A new spare is ready after {show(figures, 'pool.new_spare.median_s')}."
    return "\n\n".join([versus(figures, rows), takeovers, renewal])


def triton_kernels(figures):
    kernels = {
        "add": "a vector sum",
        "heuristic_add": "the same, with a heuristic",
        "tuned_add": "the same, autotuned",
        "tuned_matmul": "an autotuned matrix product with 15 parameters",
    }
    rows = [
        (f"{title}, {crowd}", key.format("aiogpu"), key.format("poll_0"), "Triton and polling")
        for crowd, figure in (("256 tasks", "tasks.{}.per_s"), ("one task", "alone.{}.mean_us"))
        for name, title in kernels.items()
        for key in [f"triton_kernels.{name}.{figure}"]
    ]
    stall = max((f"triton_kernels.{name}.first.stall_ms" for name in kernels), key=figures.get)
    note = f"While they compiled and were tuned, the longest loop stall was {show(figures, stall)}."
    return f"{versus(figures, rows)}\n\n{note}"


def models(figures):
    latency, rate = "p50_us", "requests_per_s"
    batched, graphs = ("batched", "`batched`"), ("by_hand", "hand-made graph batches")
    rows = [
        ("MiniLM, one client", "alone.aiogpu", latency, "by_hand", "a hand-made graph"),
        ("MiniLM, 256 clients, `copies=2`", "crowd.aiogpu", rate, *graphs),
        ("the same", "crowd.aiogpu", rate, *batched),
        ("the same with one copy", "crowd.one_copy", rate, *graphs),
        ("lengths from 8 to 256", "lengths.aiogpu", rate, *batched),
        ("no batching, `copies=8`", "copies.aiogpu", rate, "by_hand", "eight hand-made copies"),
        ("ResNet-50, 256 clients", "resnet.aiogpu", rate, "bare", "bare replays"),
        ("20 CuPy operations, one client", "chain.aiogpu", latency, "cupy", "plain CuPy"),
    ]
    speeds, cpu = [], ["CPU: aiogpu, peer", "---"]
    for title, ours, measure, peer, name in rows:
        both = f"models.{ours}", f"models.{ours.partition('.')[0]}.{peer}"
        speeds.append((title, *(f"{each}.{measure}" for each in both), name))
        cpu.append(", ".join(show(figures, f"{each}.cpu_percent") for each in both))
    lines = versus(figures, speeds).splitlines()
    return "\n".join(f"{line} {cell} |" for line, cell in zip(lines, cpu, strict=True))


def model_servers(figures):
    rows = {
        "granian": "**aiogpu** behind Granian",
        "uvicorn": "**aiogpu** behind uvicorn and `GpuMiddleware`",
        "mosec": "mosec",
        "litserve": "LitServe",
    }
    columns = {
        "alone.{}.p50_us": "one client",
        "crowd.{}.requests_per_s": "256 connections",
        "crowd.{}.p50_us": "p50",
        "crowd.{}.p99_us": "p99",
        "crowd.{}.cpu_percent": "CPU",
        "crowd.{}.generator_cpu_percent": "busiest load process",
    }
    body = [
        [title, *(show(figures, f"model_servers.{key.format(row)}") for key in columns)]
        for row, title in rows.items()
    ]
    return table(["server", *columns.values()], body)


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
    body = [
        [title, *(show(figures, f"soak.{key.format(row)}") for key in columns)]
        for row, title in rows.items()
    ]
    return table(["requests through", *columns.values()], body)
