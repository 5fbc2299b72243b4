"""Requests per second, latency, CPU and /health latency for each version of each route.

Every response is checked. `generator_cpu_percent` is that of the busiest load process, and
"no_gpu" is the light route computed by NumPy: together they show that the server is the limit.
"""

import collections
import contextlib
import http.client
import multiprocessing
import socket
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import psutil

from benchmarks import harness
from benchmarks.service import load, workload

GENERATORS = 4
ROUNDS = 3
SECONDS_TO_CONNECT = 0.1
SECONDS = {"light": 1.0, "image": 1.2}
HEALTH_PAUSE = 0.002


@contextlib.contextmanager
def serving():
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        port, descriptor = listener.getsockname()[1], listener.fileno()
        command = [sys.executable, "-m", "benchmarks.service.server", str(descriptor)]
        server = subprocess.Popen(command, pass_fds=[descriptor])
    try:
        yield psutil.Process(server.pid), port
    finally:
        server.kill()
        server.wait()


def fetch(port, path, body=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as client:
        client.request("GET" if body is None else "POST", path, body)
        response = client.getresponse()
        if response.status != 200:
            raise RuntimeError(f"{path} answered {response.status}")
        return response.read()


def make_scripts(port):
    """Bodies vary between connections and between requests, so that a stale answer is wrong."""
    # The tests compare aiogpu's picture with NumPy's. Here every version must give those bytes.
    photos = [workload.photo(seed) for seed in range(3)]
    pictures = collections.deque((each, fetch(port, "/aiogpu/image", each)) for each in photos)
    scripts = {"light": [], "image": []}
    for index in range(workload.CONNECTIONS["light"]):
        scripts["light"].append([workload.vector(2 * index + turn) for turn in range(2)])
    for _ in range(workload.CONNECTIONS["image"]):
        pictures.rotate()
        scripts["image"].append(list(pictures))
    return scripts


def run_once(pool, server, port, path, scripts, seconds):
    health_script = [(b"", fetch(port, "/health"))]
    start = load.clock() + SECONDS_TO_CONNECT + load.WARM_UP
    end = start + seconds
    running = [
        pool.submit(load.generate, port, path, scripts[index::GENERATORS], start, end)
        for index in range(GENERATORS)
    ]
    probe = pool.submit(load.generate, port, "/health", [health_script], start, end, HEALTH_PAUSE)
    cpu_times = []
    for moment in (start, end):
        time.sleep(max(moment - load.clock(), 0))
        cpu_times.append(sum(server.cpu_times()[:2]))
    cpu = cpu_times[1] - cpu_times[0]
    loads, health = [each.result() for each in running], probe.result().latencies
    latencies = [latency for each in loads for latency in each.latencies]
    if not latencies or not health:  # too short for this device
        return run_once(pool, server, port, path, scripts, 2 * seconds)
    return {
        "requests_per_s": len(latencies) / seconds,
        "p50_ms": harness.percentile(latencies, 0.5) * 1e3,
        "p99_ms": harness.percentile(latencies, 0.99) * 1e3,
        "cpu_percent": cpu / seconds * 100,
        "cpu_per_request_us": cpu / len(latencies) * 1e6,
        "health_p50_ms": harness.percentile(health, 0.5) * 1e3,
        "health_p99_ms": harness.percentile(health, 0.99) * 1e3,
        "generator_cpu_percent": max(each.cpu_seconds for each in loads) / seconds * 100,
    }


def measure() -> dict[str, float]:
    samples = collections.defaultdict(list)
    # Forked at the first submit, before this process has a thread or has started CUDA.
    pool = ProcessPoolExecutor(GENERATORS + 1, multiprocessing.get_context("fork"))
    with serving() as (server, port), pool:
        paths = fetch(port, "/routes").decode().split()
        scripts = make_scripts(port)
        # A first round is not recorded: it grows the pools of streams, buffers and threads.
        for recorded in [False] + [True] * ROUNDS:
            for path in paths:
                _, version, route = path.split("/")
                seconds = SECONDS[route] if recorded else SECONDS[route] / 2
                figures = run_once(pool, server, port, path, scripts[route], seconds)
                for name, value in figures.items() if recorded else ():
                    samples[route, version, name].append(value)
    return {
        "service." + ".".join(key): statistics.median(samples[key])
        for key in sorted(samples, key=lambda key: (key[0], key[2]))
    }


if __name__ == "__main__":
    harness.main(measure)
