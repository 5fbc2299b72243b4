"""Tables of web servers and pools of workers."""

from benchmarks.tables.formatting import grid, listing, show, versus

_OVER_HTTP = {
    "alone.{}.p50_us": "one client",
    "crowd.{}.requests_per_s": "256 connections",
    "crowd.{}.p99_us": "their p99",
    "crowd.{}.cpu_percent": "CPU",
    "crowd.{}.generator_cpu_percent": "busiest load process",
}


def embedding_server(figures):
    rows = {"aiogpu": "**aiogpu's example**", "mosec": "sentence-transformers behind mosec"}
    columns = _OVER_HTTP | {"bulk.{}.texts_per_s": "texts in bulk"}
    rate = show(figures, "embedding_server.bulk.encode.texts_per_s")
    note = f"With no server, sentence-transformers encodes these texts at {rate}."
    return grid(figures, "server", rows, columns, "embedding_server.{column}") + f"\n\n{note}"


def flood(figures):
    rows = {
        "p50_ms": "a short request, median",
        "p99_ms": "a short request, p99",
        "served.count": "bulk requests served",
        "refused.count": "bulk requests refused",
        "growth_mib": "growth of the server's memory",
    }
    rows = {f"embedding_server.flood.{key}": title for key, title in rows.items()}
    return listing(figures, ["under overload", "measured"], rows)


def model_servers(figures):
    rows = {
        "granian": "**aiogpu** behind Granian",
        "uvicorn": "**aiogpu** behind uvicorn and `GpuMiddleware`",
        "mosec": "mosec",
        "litserve": "LitServe",
    }
    return grid(figures, "server", rows, _OVER_HTTP, "model_servers.{column}")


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
    stream = "pool.stream.item.median_us", "pool.stream.call.median_us", "`Pool.call`"
    return versus(figures, [*rows, ("an item of a stream", *stream)])


def takeovers(figures):
    rows = {
        "pool.takeover.fault.time_ms": "an illegal address",
        "pool.takeover.kill.time_ms": "SIGKILL",
        "pool.takeover.overrun.time_ms": "the end of `grace`",
        "pool_faults.stall.s": "two faults in a row, with MiniLM",
    }
    return listing(figures, ["from", "until the next answer"], rows)
