"""Tables of how quickly work is awaited."""

from benchmarks.tables.formatting import grid, number, show, table

WAYS = {
    "aiogpu": "**aiogpu**",
    "blocking": "`synchronize()`, which blocks the loop",
    "poll_0": "polling with `sleep(0)`",
    "poll_1ms": "polling with `sleep(0.001)`",
    "thread_spinning": "`to_thread`, spinning event",
    "thread_blocking": "`to_thread`, blocking event",
    "callback": "stream callback",
}

_AWAITING = {
    "round_trip.{}.median_us": "round trip",
    "tasks.{}.per_s": "256 tasks",
    "gather.{}.per_s": "gather",
    "long_kernel.{}.late_us": "20 ms: late",
    "long_kernel.{}.cpu_percent": "20 ms: CPU",
    "busy_loop.{}.late_us": "busy loop: late",
}


def asyncio_loop(figures):
    return grid(figures, "way", WAYS, _AWAITING, "awaiting.asyncio.{column}")


def ceiling(figures):
    def row(title, key):
        ours, polling, most = (key.format(way) for way in ("aiogpu", "poll_0", "ceiling"))
        share = f"{number(100 * figures[ours] / figures[most])}%"
        return [title, *(show(figures, each) for each in (ours, polling, most)), share]

    body = [
        row(f"{_AWAITING[key]}, {loop}", f"awaiting.{loop}.{key}")
        for key in ("tasks.{}.per_s", "gather.{}.per_s")
        for loop in ("asyncio", "uvloop")
    ]
    return table(["work", "aiogpu", "polling", "ceiling", "aiogpu's share of it"], body)


def scarce_cpu(figures):
    rows = {
        "lateness.arrivals.{}.cpu_percent": "10,000 small requests a second, at random times: CPU",
        "lateness.arrivals.{}.median_us": "the same: round trip",
        "one_core.round_trip.{}.median_us": "held to one core: round trip",
        "one_core.tasks.{}.per_s": "the same: 256 tasks",
    }
    body = [
        [title, *(show(figures, key.format(way)) for way in ("aiogpu", "poll_0"))]
        for key, title in rows.items()
    ]
    return table(["work", "aiogpu", "polling"], body)


def lateness(figures):
    rows = {
        "100_100": "100 µs",
        "500_500": "500 µs",
        "2000_2000": "2 ms",
        "20000_20000": "20 ms",
        "50_20000": "50 µs to 20 ms, at random",
    }
    columns = {
        "auto.median_us": "aiogpu",
        "auto.p99_us": "its p99",
        "auto.cpu_percent": "its CPU",
        "spin.median_us": '`wait="spin"`',
        "poll_0.median_us": "polling",
    }
    return grid(figures, "length", rows, columns, "lateness.kernel.{row}.{column}")
