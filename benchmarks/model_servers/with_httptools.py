"""A captured function behind uvloop and the httptools parser, with no framework between."""

import asyncio
import sys

import httptools
import orjson
import uvloop

import aiogpu
from benchmarks.model_servers.protocol import capture_model, to_arrays, to_json

_RESPONSE = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"


class Connection(asyncio.Protocol):
    def __init__(self, embed):
        self._embed, self._body, self._call = embed, b"", None
        self.data_received = httptools.HttpRequestParser(self).feed_data

    def connection_made(self, transport):
        self._transport = transport

    def connection_lost(self, error):
        if self._call is not None:
            self._call.cancel()

    def on_body(self, body):
        self._body += body

    def on_message_complete(self):
        body, self._body = self._body, b""
        self._call = self._embed(*to_arrays(orjson.loads(body)))
        self._call.add_done_callback(self._respond)

    def _respond(self, call):
        if not call.cancelled():
            reply = to_json(call.result()[0])
            self._transport.write(_RESPONSE % (len(reply), reply))


async def serve(port):
    async with aiogpu.Runtime() as gpu:
        embed, loop = await capture_model(gpu), asyncio.get_running_loop()
        server = await loop.create_server(lambda: Connection(embed), "127.0.0.1", port, backlog=512)
        await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
