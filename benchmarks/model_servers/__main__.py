"""Requests per second, latency and CPU use of each server. Every response is checked.

`generator_cpu_percent` is that of the busiest load process, which shows that it is not the limit.
"""

import collections
import contextlib
import multiprocessing
import socket
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import orjson
import psutil

from benchmarks import harness
from benchmarks.model_servers.protocol import PATH, Expected
from benchmarks.service import load
from benchmarks.service.__main__ import fetch

SERVERS = ("granian", "uvicorn", "mosec", "litserve")
CONNECTIONS = {"alone": 1, "crowd": 256}
GENERATORS = 6
ROUNDS, SECONDS = 3, 0.5
SECONDS_TO_CONNECT, SECONDS_TO_START = 0.1, 120


class Server(contextlib.AbstractContextManager):
    def __init__(self, name):
        with socket.create_server(("127.0.0.1", 0)) as unused:
            self.port = unused.getsockname()[1]
        command = [sys.executable, "-m", f"benchmarks.model_servers.with_{name}", str(self.port)]
        self._main = psutil.Popen(command, stdout=subprocess.DEVNULL)

    def wait_until_it_answers(self, body):
        deadline = load.clock() + SECONDS_TO_START
        while True:
            try:
                return fetch(self.port, PATH, body)
            except (OSError, RuntimeError):
                if self._main.poll() is not None or load.clock() > deadline:
                    raise
                time.sleep(0.1)

    def processes(self):
        return [self._main, *self._main.children(recursive=True)]

    @contextlib.contextmanager
    def running(self):
        """LitServe polls while it is idle, so each server is suspended outside its turn."""
        for each in (processes := self.processes()):
            each.resume()
        yield processes
        for each in processes:
            each.suspend()

    def __exit__(self, *_):
        for each in self.processes() if self._main.poll() is None else ():
            each.kill()
        self._main.wait()


def make_exchanges():
    from benchmarks.models import workloads

    texts = workloads.texts(workloads.minilm())
    bodies = [orjson.dumps(ids[0].tolist()) for ids, _ in texts.arguments]
    return list(zip(bodies, map(Expected, texts.answers), strict=True))


def run_once(pool, server, exchanges, connections):
    scripts = [exchanges[index :: CONNECTIONS["crowd"]] for index in range(connections)]
    with server.running() as processes:
        start = load.clock() + SECONDS_TO_CONNECT + load.WARM_UP
        end = start + SECONDS
        running = [
            pool.submit(load.generate, server.port, PATH, scripts[index::GENERATORS], start, end)
            for index in range(min(GENERATORS, connections))
        ]
        cpu = []
        for moment in (start, end):
            time.sleep(max(moment - load.clock(), 0))
            cpu.append(sum(sum(each.cpu_times()[:2]) for each in processes))
        loads = [each.result() for each in running]
    latencies = [latency for each in loads for latency in each.latencies]
    return {
        "requests_per_s": len(latencies) / SECONDS,
        "p50_us": harness.percentile(latencies, 0.5) * 1e6,
        "p99_us": harness.percentile(latencies, 0.99) * 1e6,
        "cpu_percent": (cpu[1] - cpu[0]) / SECONDS * 100,
        "generator_cpu_percent": max(each.cpu_seconds for each in loads) / SECONDS * 100,
    }


def measure() -> dict[str, float]:
    samples = collections.defaultdict(list)
    with contextlib.ExitStack() as stack:
        pool = ProcessPoolExecutor(GENERATORS, multiprocessing.get_context("fork"))
        # The first submit forks them all, before this process has started CUDA.
        stack.enter_context(pool).submit(int).result()
        servers = {name: stack.enter_context(Server(name)) for name in SERVERS}
        exchanges = make_exchanges()
        for server in servers.values():
            with server.running():
                server.wait_until_it_answers(exchanges[0][0])
        for server in servers.values():
            run_once(pool, server, exchanges, CONNECTIONS["crowd"])
        for _ in range(ROUNDS):
            for scene, connections in CONNECTIONS.items():
                for name, server in servers.items():
                    for key, value in run_once(pool, server, exchanges, connections).items():
                        samples[f"{scene}.{name}.{key}"].append(value)
    return {key: statistics.median(values) for key, values in samples.items()}


if __name__ == "__main__":
    harness.main(measure)
