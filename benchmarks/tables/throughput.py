"""Tables of batches, copies and the cost of submitting."""

from benchmarks.tables.formatting import show, table, versus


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
    rows = {
        "NumPy arrays": (None, "captured_packed"),
        "the same, as keywords": (None, "captured_keywords"),
        "the same, strided": (None, "captured_strided"),
        "CuPy arrays": ("cupy", "captured_cupy"),
        "PyTorch tensors": ("torch", "captured_torch"),
    }
    body = [
        [title, *(show(figures, f"arguments.{kind}.submit_us") if kind else "" for kind in kinds)]
        for title, kinds in rows.items()
    ]
    return table(["two arguments", "a launch", "a captured call"], body)
