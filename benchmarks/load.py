"""A load generator: keep-alive connections on raw sockets, each with one request in flight."""

import asyncio
import gc
import itertools
import re
import time
from typing import NamedTuple

import uvloop

# The same clock in every process.
clock = time.monotonic
WARM_UP = 0.15
_SUCCESS = re.compile(rb"HTTP/1.1 200 .*?\r\ncontent-length: (\d+)\r\n", re.S)


class Load(NamedTuple):
    latencies: list[float]
    """Of the responses that ended between `start` and `end`."""
    cpu_seconds: float


class Connection(asyncio.Protocol):
    def __init__(self, exchanges, start, end):
        self.exchanges, self.start, self.end = itertools.cycle(exchanges), start, end
        self.latencies = []
        self.done = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        self.transport = transport

    def ask(self):
        request, self.expected = next(self.exchanges)
        self.received, self.asked_at = b"", clock()
        self.transport.write(request)

    def data_received(self, data):
        self.received += data
        if (head := self.received.find(b"\r\n\r\n")) < 0:
            return
        if not (length := _SUCCESS.match(self.received, 0, head + 2)):
            return self.finish(f"unexpected response: {self.received[:200]!r}")
        if len(body := self.received[head + 4 :]) < int(length[1]):
            return
        now = clock()
        if self.expected != body:
            return self.finish("wrong answer")
        if now > self.end:
            return self.finish()
        if now >= self.start:
            self.latencies.append(now - self.asked_at)
        self.ask()

    def connection_lost(self, error):
        self.finish(f"the server closed the connection: {error}")

    def finish(self, problem=None):
        self.transport.close()
        if not self.done.done():
            self.done.set_exception(RuntimeError(problem)) if problem else self.done.set_result(
                None
            )


def generate(port, path, scripts, start, end):
    """Load `path` until `end`. A script is one connection's (body, answer) pairs."""

    def request(body):
        head = f"POST {path} HTTP/1.1\r\nhost: benchmark\r\n"
        return f"{head}content-length: {len(body)}\r\n\r\n".encode() + body

    async def run():
        loop = asyncio.get_running_loop()
        connections = [
            Connection([(request(body), answer) for body, answer in script], start, end)
            for script in scripts
        ]
        async with asyncio.timeout(end - clock() + 30):
            await asyncio.gather(
                *(loop.create_connection(lambda c=c: c, "127.0.0.1", port) for c in connections)
            )
            # A busy loop accepts only one connection a turn, so all connect before any asks.
            await asyncio.sleep(start - WARM_UP - clock())
            for each in connections:
                each.ask()
            await asyncio.sleep(start - clock())
            before = time.process_time()
            await asyncio.gather(*(each.done for each in connections))
        latencies = [latency for each in connections for latency in each.latencies]
        return Load(latencies, time.process_time() - before)

    gc.freeze()
    return uvloop.run(run())
