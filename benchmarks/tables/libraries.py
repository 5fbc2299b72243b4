"""Tables of library code: functions, Triton kernels, whole models and tokens."""

from benchmarks.tables.formatting import show, table, versus


def models(figures):
    latency, rate = "p50_us", "requests_per_s"
    batched, graphs = ("batched", "`batched`"), ("by_hand", "hand-made graph batches")
    padded, packed = ("aiogpu", "aiogpu, padded"), ("packed_by_hand", "hand-made packed graphs")
    rows = [
        ("MiniLM, 256 clients", "crowd.aiogpu", rate, *batched),
        ("the same", "crowd.aiogpu", rate, *graphs),
        ("256 clients, `copies=1`", "crowd.one_copy", rate, *graphs),
        ("256 clients, `eager=True`", "eager.aiogpu", rate, *batched),
        ("64 clients", "few.aiogpu", rate, *graphs),
        ("8 clients", "few.handful.aiogpu", rate, *graphs),
        ("one client", "alone.aiogpu", latency, "by_hand", "a hand-made graph"),
        ("8 to 256 tokens, padded", "lengths.aiogpu", rate, *batched),
        ("8 to 256 tokens, packed", "lengths.packed", rate, *padded),
        ("the same", "lengths.packed", rate, *packed),
        ("mostly short texts, packed", "lengths.log.packed", rate, *padded),
        ("the same", "lengths.log.packed", rate, *packed),
        ("no batching, `copies=8`", "copies.aiogpu", rate, "by_hand", "eight hand-made copies"),
        ("ResNet-50, 256 clients", "resnet.aiogpu", rate, "bare", "bare replays"),
        ("20 CuPy operations, one client", "chain.aiogpu", latency, "cupy", "plain CuPy"),
    ]
    rows = [(title, f"models.{ours}", *rest) for title, ours, *rest in rows]
    compiled = "one client, `torch.compile`", "compiled.alone.compiled", latency
    alone = [title for title, *_ in rows].index("one client")
    rows.insert(alone + 1, (*compiled, "plain", "aiogpu, not compiled"))
    speeds, cpu = [], ["CPU: aiogpu, peer", "---"]
    for title, ours, measure, peer, name in rows:
        both = ours, f"{ours.rpartition('.')[0]}.{peer}"
        speeds.append((title, *(f"{each}.{measure}" for each in both), name))
        cpu.append(", ".join(show(figures, f"{each}.cpu_percent") for each in both))
    lines = versus(figures, speeds).splitlines()
    return "\n".join(f"{line} {cell} |" for line, cell in zip(lines, cpu, strict=True))


def tokens(figures):
    ways = {"aiogpu": "aiogpu", "by_hand": "hand-made", "transformers": "transformers"}
    rows = {
        "64 clients: rate, CPU": ("steady.many", "tokens_per_s", "cpu_percent"),
        "one client: rate, CPU": ("steady.one", "tokens_per_s", "cpu_percent"),
        "256 clients: rate": ("crowd.arriving", "tokens_per_s"),
        "256 clients: first token": ("crowd.arriving", "first_token_ms"),
        "256 clients: p99 between tokens": ("crowd.arriving", "between_p99_ms"),
    }

    def cell(prefix, measures):
        return ", ".join(show(figures, f"tokens.{prefix}.{each}") for each in measures)

    body = [
        [f"{model.upper()}, {title}", *(cell(f"{model}.{scene}.{way}", measures) for way in ways)]
        for model in ("135m", "1b")
        for title, (scene, *measures) in rows.items()
    ]
    return table(["work", *ways.values()], body)


def captures(figures):
    sizes = {"cycle": "18 picture sizes in turn", "once": "sizes that never recur"}
    rows = [
        (f"ResNet-18, {title}", key.format("aiogpu"), key.format("run"), "`run`")
        for scene, title in sizes.items()
        for key in [f"captures.{scene}.{{}}.call_ms"]
    ]
    start = show(figures, "captures.bert.first_answer_s")
    end = show(figures, "captures.bert.all_graphs_s")
    note = f"BERT-base gives its first answer after {start}, and has all 54 graphs after {end}."
    return f"{versus(figures, rows)}\n\n{note}"


def run(figures):
    rows = {
        "minilm.{}.requests_per_s": "MiniLM, 64 tasks",
        "idle_loop.{}.median_us": "one `cupy.add`, idle loop",
        "busy_loop.{}.median_us": "the same, busy loop",
    }
    ways = {
        "run": "`run`",
        "executor": "one-thread executor",
        "run_inline": "`run_inline`",
        "to_thread": "`to_thread`",
    }

    def cell(row, way):
        return show(figures, key) if (key := f"run.{row.format(way)}") in figures else ""

    body = [[title, *(cell(row, way) for way in ways)] for row, title in rows.items()]
    return table(["work", *ways.values()], body)


def triton_kernels(figures):
    kernels = {"add": "a vector sum", "tuned_matmul": "an autotuned matrix product"}
    rows = [
        (f"{title}, {crowd}", key.format("aiogpu"), key.format("poll_0"), "Triton and polling")
        for crowd, figure in (("256 tasks", "tasks.{}.per_s"), ("one task", "alone.{}.mean_us"))
        for name, title in kernels.items()
        for key in [f"triton_kernels.{name}.{figure}"]
    ]
    stall = max((f"triton_kernels.{name}.first.stall_ms" for name in kernels), key=figures.get)
    note = f"While they compiled and were tuned, the longest loop stall was {show(figures, stall)}."
    return f"{versus(figures, rows)}\n\n{note}"
