"""The README's table."""

from benchmarks.tables.formatting import versus


def headlines(figures):
    round_trip = "awaiting.asyncio.round_trip.{}.median_us"
    tasks = "awaiting.asyncio.tasks.{}.per_s"

    def paired(title, key, peer, name, ours="aiogpu"):
        return title, key.format(ours), key.format(peer), name

    return versus(
        figures,
        [
            paired("MiniLM, 256 clients", "models.crowd.{}.requests_per_s", "batched", "`batched`"),
            paired(
                "the same", "models.crowd.{}.requests_per_s", "by_hand", "hand-made CUDA graphs"
            ),
            paired(
                "MiniLM over HTTP",
                "model_servers.crowd.{}.requests_per_s",
                "mosec",
                "mosec",
                ours="granian",
            ),
            paired("a tiny kernel", round_trip, "thread_blocking", "`to_thread`"),
            paired("the same", round_trip, "blocking", "blocking the loop"),
            paired("256 tasks awaiting kernels", tasks, "poll_0", "polling"),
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
