"""How long a short request to the example embedding server takes beside bulk ones.

Half of the bulk clients send 2,048 texts of 1,000 characters, and half send one text of 8 MB. A
client that is refused waits as it is told to. MiniLM has random weights, so this runs offline.
"""

import collections
import contextlib
import http.client
import multiprocessing
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import orjson

from benchmarks import harness

BULK_CLIENTS = {"alone": 0, "usual": 4, "tenfold": 40}
SECONDS, SECONDS_TO_START, PAUSE = 5, 240, 0.01
SENTENCE = "The quick brown fox jumps over the lazy dog and runs far away. "


def post(connection, body):
    connection.request("POST", "/v1/embeddings", body)
    response = connection.getresponse()
    return response.status, response.read()


def connect(port):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=150))


def bulk_load(port, model, clients):
    """Counts the statuses. Runs in a process of its own, whose end drops what is in progress."""
    inputs = [SENTENCE * 16] * 2048, SENTENCE * 125_000
    bodies = [orjson.dumps({"model": model, "input": each}) for each in inputs]
    statuses = []

    def client(body):
        with connect(port) as connection:
            while True:
                statuses.append(status := post(connection, body)[0])
                if status == 503:
                    time.sleep(1)

    threads = [
        threading.Thread(target=client, args=[bodies[index % 2]], daemon=True)
        for index in range(clients)
    ]
    for each in threads:
        each.start()
    time.sleep(SECONDS)
    assert all(each.is_alive() for each in threads)
    return collections.Counter(statuses)


def scene(port, model, clients):
    body = orjson.dumps({"model": model, "input": SENTENCE * 2})

    def ask():
        status, reply = post(connection, body)
        assert status == 200, reply
        return orjson.loads(reply)["data"][0]["embedding"]

    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        bulk = pool.submit(bulk_load, port, model, clients)
        latencies, vectors = [], []
        with connect(port) as connection:
            while not bulk.done():
                start = harness.clock()
                vectors.append(ask())
                latencies.append(harness.clock() - start)
                time.sleep(PAUSE)
    statuses = bulk.result()
    assert statuses.keys() <= {200, 503}, statuses
    return vectors, {
        "p50_ms": harness.percentile(latencies, 0.5) * 1e3,
        "p99_ms": harness.percentile(latencies, 0.99) * 1e3,
        "max_ms": max(latencies) * 1e3,
        "served_per_s": statuses[200] / SECONDS,
        "refused_per_s": statuses[503] / SECONDS,
    }


@contextlib.contextmanager
def serving(model):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [sys.executable, "-m", "examples.models.embeddings", "--model", model]
    with subprocess.Popen([*command, "--port", str(port)]) as server:
        try:
            deadline = harness.clock() + SECONDS_TO_START
            while True:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                if server.poll() is not None or harness.clock() > deadline:
                    raise RuntimeError("The server did not start.")
                time.sleep(0.1)
            yield port, server.pid
        finally:
            server.kill()


def save_model(folder):
    from tests.support.saved_models import save_minilm

    save_minilm(folder)


def measure() -> dict[str, float]:
    figures, wanted = {}, None
    with tempfile.TemporaryDirectory() as model:
        with ProcessPoolExecutor(1) as pool:  # so that this process has no threads when it forks
            pool.submit(save_model, model).result()
        with serving(model) as (port, pid):
            for name, clients in BULK_CLIENTS.items():
                vectors, found = scene(port, model, clients)
                wanted = wanted or vectors[0]
                assert np.allclose(vectors, wanted, atol=1e-3)
                peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
                found["peak_mib"] = int(peak[1]) / 1024
                figures |= {f"{name}.{key}": value for key, value in found.items()}
    return figures


if __name__ == "__main__":
    harness.main(measure)
