"""mosec, with its shortest wait for a batch."""

import os
import sys

import mosec
import orjson

from benchmarks.model_servers import protocol


class Embed(mosec.Worker):
    def __init__(self):
        super().__init__()
        self._embed = protocol.warm_batch_function()

    def deserialize(self, data):
        return protocol.to_arrays(orjson.loads(data))

    def forward(self, data):
        return self._embed(data)

    def serialize(self, data):
        return protocol.to_json(data)


if __name__ == "__main__":
    os.environ.update(MOSEC_ADDRESS="127.0.0.1", MOSEC_PORT=sys.argv[1], MOSEC_LOG_LEVEL="error")
    server = mosec.Server()
    server.append_worker(Embed, max_batch_size=64, max_wait_time=1, route=protocol.PATH)
    server.run()
