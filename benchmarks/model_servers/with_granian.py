"""A captured function in one worker of Granian, through its own interface, RSGI."""

import sys

import granian
import orjson

import aiogpu
from benchmarks.model_servers.protocol import capture_model, to_arrays, to_json


class App:
    def __rsgi_init__(self, loop):
        gpu = loop.run_until_complete(aiogpu.current_runtime())
        self._embed = loop.run_until_complete(capture_model(gpu))

    async def __rsgi__(self, scope, protocol):
        vectors = await self._embed(*to_arrays(orjson.loads(await protocol())))
        protocol.response_bytes(200, [("content-type", "application/json")], to_json(vectors[0]))


app = App()

if __name__ == "__main__":
    granian.Granian(
        "benchmarks.model_servers.with_granian:app",
        address="127.0.0.1",
        port=int(sys.argv[1]),
        interface="rsgi",
        loop="uvloop",
        http="1",
        websockets=False,
        runtime_threads=2,
        log_level="error",
    ).serve()
