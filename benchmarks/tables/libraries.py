"""Tables of library code: functions, Triton kernels and whole models."""

from benchmarks.tables.formatting import grid, show, table, versus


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
        ("MiniLM, 64 clients, `copies=4`", "few.aiogpu", rate, *graphs),
        ("MiniLM, 256 clients, `copies=4`", "crowd.aiogpu", rate, *graphs),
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
    return grid(figures, "server", rows, columns, "model_servers.{column}")
