"""The README's table."""

from benchmarks.tables.formatting import versus


def headlines(figures):
    round_trip = "awaiting.asyncio.round_trip.{}.median_us"
    tasks = "awaiting.asyncio.tasks.{}.per_s"
    tokens = "tokens.1b.steady.many.{}.tokens_per_s"

    def paired(title, key, peer, name):
        return title, key.format("aiogpu"), key.format(peer), name

    return versus(
        figures,
        [
            paired("MiniLM, 256 clients", "models.crowd.{}.requests_per_s", "batched", "`batched`"),
            paired(
                "the same", "models.crowd.{}.requests_per_s", "by_hand", "hand-made CUDA graphs"
            ),
            paired(
                "the embedding server, 256 connections",
                "embedding_server.crowd.{}.requests_per_s",
                "mosec",
                "sentence-transformers behind mosec",
            ),
            paired("tokens of a 1B Llama, 64 clients", tokens, "transformers", "transformers"),
            paired("the same", tokens, "by_hand", "hand-made CUDA graphs"),
            paired("a tiny kernel", round_trip, "thread_blocking", "`to_thread`"),
            paired("the same", round_trip, "blocking", "blocking the loop"),
            paired("256 tasks awaiting kernels", tasks, "poll_0", "polling"),
            paired("a 256 MiB upload", "transfers.upload.{}.gb_per_s", "cupy", "`cupy.asarray`"),
        ],
    )
