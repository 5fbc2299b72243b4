"""Tables of web routes and pools of workers."""

from benchmarks.tables.formatting import grid, show, versus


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
