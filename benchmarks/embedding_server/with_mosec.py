"""sentence-transformers behind mosec, which joins the requests that wait into one `encode`."""

import base64
import os
import sys

import mosec
import orjson

from benchmarks import harness
from benchmarks.embedding_server import workload


class Embed(mosec.Worker):
    def __init__(self):
        super().__init__()
        self._encode = workload.load_encoder(os.environ["MODEL_FOLDER"])
        self._encode(workload.texts(64))
        harness.settle_collector()

    def deserialize(self, data):
        return orjson.loads(data)["input"]

    def forward(self, data):
        vectors = iter(self._encode([text for texts in data for text in texts]))
        return [[next(vectors) for _ in texts] for texts in data]

    def serialize(self, data):
        items = [{"embedding": base64.b64encode(each.tobytes()).decode()} for each in data]
        return orjson.dumps({"data": items})


if __name__ == "__main__":
    folder, port = sys.argv[1:]
    os.environ.update(MOSEC_ADDRESS="127.0.0.1", MOSEC_PORT=port, MOSEC_LOG_LEVEL="error")
    os.environ.update(MOSEC_TIMEOUT="30000", MODEL_FOLDER=folder)
    server = mosec.Server()
    server.append_worker(Embed, max_batch_size=128, max_wait_time=1, route=workload.PATH)
    server.run()
