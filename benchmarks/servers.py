"""Starts servers on loopback, and loads them in turns from other processes."""

import collections
import contextlib
import http.client
import multiprocessing
import socket
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import psutil

from benchmarks import harness, load

GENERATORS, ROUNDS = 6, 3
SECONDS_TO_CONNECT, SECONDS_TO_START = 0.1, 120
BURSTS, SECONDS_BETWEEN_BURSTS = 6, 2


class Scene(NamedTuple):
    exchanges: list
    """Bodies and their answers, which are dealt out to the connections."""
    connections: int
    seconds: float


def generators():
    """Call it before this process has a thread or has started CUDA, since it forks."""
    pool = ProcessPoolExecutor(GENERATORS, multiprocessing.get_context("fork"))
    pool.submit(int).result()
    return pool


def connect(port, timeout=60):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=timeout))


def post(connection, path, body):
    connection.request("POST", path, body)
    response = connection.getresponse()
    return response.status, response.read()


class Server(contextlib.AbstractContextManager):
    """A module that takes its port as its last argument."""

    def __init__(self, path, module, *arguments):
        with socket.create_server(("127.0.0.1", 0)) as unused:
            self.path, self.port = path, unused.getsockname()[1]
        command = [sys.executable, "-m", module, *arguments, str(self.port)]
        self._main = psutil.Popen(command)
        self._deadline = load.clock() + SECONDS_TO_START

    def comes_up(self, body):
        """Whether it answers in time. It is then suspended, or else ended."""
        while self._main.poll() is None:
            with contextlib.suppress(OSError), connect(self.port, timeout=10) as connection:
                if post(connection, self.path, body)[0] == 200:
                    with self.running():
                        return True
            if load.clock() > self._deadline:
                break
            time.sleep(0.1)
        self.__exit__()
        return False

    def _processes(self):
        return [self._main, *self._main.children(recursive=True)]

    @contextlib.contextmanager
    def running(self):
        """LitServe polls while it is idle, so each server is suspended outside its turn."""
        for each in (processes := self._processes()):
            each.resume()
        yield processes
        for each in processes:
            each.suspend()

    def __exit__(self, *_):
        for each in self._processes() if self._main.poll() is None else ():
            each.kill()
        self._main.wait()


def run_once(pool, server, exchanges, connections, seconds):
    scripts = [exchanges[index::connections] for index in range(connections)]
    with server.running() as processes:
        start = load.clock() + SECONDS_TO_CONNECT + load.WARM_UP
        end = start + seconds
        running = [
            pool.submit(load.generate, server.port, server.path, share, start, end)
            for index in range(GENERATORS)
            if (share := scripts[index::GENERATORS])
        ]
        cpu = []
        for moment in (start, end):
            time.sleep(max(moment - load.clock(), 0))
            cpu.append(sum(sum(each.cpu_times()[:2]) for each in processes))
        loads = [each.result() for each in running]
    if not (latencies := [latency for each in loads for latency in each.latencies]):
        return run_once(pool, server, exchanges, connections, 2 * seconds)
    return {
        "requests_per_s": len(latencies) / seconds,
        "p50_us": harness.percentile(latencies, 0.5) * 1e6,
        "p99_us": harness.percentile(latencies, 0.99) * 1e6,
        "cpu_percent": (cpu[1] - cpu[0]) / seconds * 100,
        # That of the busiest load process, which shows that the server is the limit.
        "generator_cpu_percent": max(each.cpu_seconds for each in loads) / seconds * 100,
    }


def accustom(pool, server, scene):
    """A capture records further copies once it has been crowded, which is not to be measured."""
    for _ in range(BURSTS):
        run_once(pool, server, scene.exchanges, scene.connections, 0.1)
        with server.running():
            time.sleep(SECONDS_BETWEEN_BURSTS)


def compare(pool, servers, scene):
    """Medians by "server.measure". The first round only warms the servers up."""
    samples = collections.defaultdict(list)
    for _ in range(1 + ROUNDS):
        for name, server in servers.items():
            for key, value in run_once(pool, server, *scene).items():
                samples[f"{name}.{key}"].append(value)
    return {key: statistics.median(values[1:]) for key, values in samples.items()}
