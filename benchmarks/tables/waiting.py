"""Tables of how quickly work is awaited."""

from benchmarks.tables.formatting import grid, show, table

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
    return grid(figures, "way", {way: WAYS[way] for way in ways}, columns, prefix + "{column}")


def asyncio_loop(figures):
    return _by_way(figures, "awaiting.asyncio.", WAYS, _AWAITING)


def uvloop(figures):
    return _by_way(figures, "awaiting.uvloop.", ("aiogpu", "blocking", "poll_0"), _AWAITING)


def few_cores(figures):
    keys = ("round_trip.{}.median_us", "tasks.{}.per_s", "busy_loop.{}.late_us")
    columns = {
        f"cores_{cores}.{key}": f"{cores} core{'s' * (cores > 1)}: {_AWAITING[key]}"
        for cores in (1, 2)
        for key in keys
    }
    return _by_way(figures, "scaling.", ("aiogpu", "poll_0", "thread_blocking"), columns)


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
