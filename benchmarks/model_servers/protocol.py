"""What every server speaks: a JSON list of token ids in, and the vector as a JSON list out."""

import numpy as np
import orjson

PATH = "/embed"


def to_arrays(ids):
    ids = np.array([ids], np.int64)
    return ids, np.ones(ids.shape, np.int64)


def to_json(vector):
    return orjson.dumps(vector, option=orjson.OPT_SERIALIZE_NUMPY)


class Expected:
    """Equals each body that holds the right vector."""

    def __init__(self, answer):
        self._answer = answer

    def __eq__(self, body):
        return self._answer.matches(np.array(orjson.loads(body)))


def warm_batch_function():
    """For the peers: a plain call for a list of requests, with its plans made for every size."""
    from benchmarks import harness
    from benchmarks.models import workloads

    embed, example = workloads.minilm(), to_arrays([1] * workloads.TOKENS)
    for rows in range(1, workloads.MAX_BATCH + 1):
        workloads.plain_call(embed, [example] * rows)
    harness.settle_collector()
    return lambda rows: list(workloads.plain_call(embed, rows))


async def capture_model(gpu):
    import torch

    from benchmarks import harness
    from benchmarks.models import workloads

    examples = map(torch.from_numpy, to_arrays(range(1, workloads.TOKENS + 1)))
    captured = await gpu.capture(workloads.minilm(), *examples, max_batch=workloads.MAX_BATCH)
    harness.settle_collector()
    return captured
