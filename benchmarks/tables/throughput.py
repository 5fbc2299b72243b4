"""Tables of batches, copies and other bulk work."""

from benchmarks.tables.formatting import grid, ratio, show, table, versus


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


def batcher(figures):
    rows = {"aiogpu": "`Batcher`", "batched": "the `batched` package", "unbatched": "a launch each"}
    columns = {
        "256_clients.{}.items_per_s": "256 clients",
        "64_clients.{}.items_per_s": "64 clients",
        "1_client.{}.latency_us": "latency of a lone client",
    }
    return grid(figures, "way", rows, columns, "batcher.batcher.{column}")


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
