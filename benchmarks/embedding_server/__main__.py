"""Rates and latencies with tokenizing included, and a short request's latency under overload."""

import collections
import contextlib
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import harness, servers
from benchmarks.embedding_server import workload
from benchmarks.embedding_server.workload import PATH, Expected
from benchmarks.harness import clock, named
from benchmarks.models.answers import Requests

TEXTS, CROWD = 512, 256
BULK_CLIENTS, BULK_TEXTS = 8, 64
FLOODING_CLIENTS, FLOOD_TEXTS, FLOOD_SECONDS, PAUSE = 40, 2048, 4, 0.01


def flood(port, folder):
    """Half send many texts of 1,000 characters, and half one of 8 MB. It counts the statuses."""
    prose = " ".join(workload.sentences())
    long = (prose * (1 + 8_000_000 // len(prose)))[:8_000_000]
    inputs = [long[1000 * index : 1000 * (index + 1)] for index in range(FLOOD_TEXTS)], long
    bodies = [workload.request(folder, each) for each in inputs]
    statuses, end = [], clock() + FLOOD_SECONDS

    def client(index):
        while clock() < end:
            with servers.connect(port) as connection:
                statuses.append(status := servers.post(connection, PATH, bodies[index % 2])[0])
            if status == 503:
                time.sleep(1)  # as the response asks

    with ThreadPoolExecutor(FLOODING_CLIENTS) as threads:
        list(threads.map(client, range(FLOODING_CLIENTS)))
    return collections.Counter(statuses)


def beside_a_flood(pool, server, folder, body, expected):
    latencies = []
    with server.running() as (process, *_), servers.connect(server.port) as connection:
        before = peak = process.memory_info().rss
        flooding, end = pool.submit(flood, server.port, folder), clock() + FLOOD_SECONDS
        while clock() < end:
            start = clock()
            status, reply = servers.post(connection, PATH, body)
            latencies.append(clock() - start)
            assert status == 200, reply
            assert expected == reply
            peak = max(peak, process.memory_info().rss)
            time.sleep(PAUSE)
        statuses = flooding.result()
    assert statuses.keys() <= {200, 503}, statuses
    return {
        "p50_ms": harness.percentile(latencies, 0.5) * 1e3,
        "p99_ms": harness.percentile(latencies, 0.99) * 1e3,
        "max_ms": max(latencies) * 1e3,
        "served.count": statuses[200],
        "refused.count": statuses[503],
        "growth_mib": (peak - before) / 2**20,
    }


def without_a_server(encode, texts):
    times = []
    for _ in range(1 + servers.ROUNDS):
        start = clock()
        encode(texts)
        times.append(clock() - start)
    return len(texts) / statistics.median(times[1:])


def measure():
    with servers.generators() as pool, contextlib.ExitStack() as stack:
        workload.save_model(folder := stack.enter_context(tempfile.TemporaryDirectory()))
        commands = {
            "aiogpu": ("examples.models.embeddings", "--model", folder, "--port"),
            "mosec": ("benchmarks.embedding_server.with_mosec", folder),
        }
        started = {n: stack.enter_context(servers.Server(PATH, *c)) for n, c in commands.items()}
        texts, encode = workload.texts(TEXTS), workload.load_encoder(folder)
        answers = Requests(texts, encode(texts)).answers

        def exchanges(size):
            parts = [slice(start, start + size) for start in range(0, TEXTS, size)]
            return [(workload.request(folder, texts[at]), Expected(answers[at])) for at in parts]

        singles = exchanges(1)
        up = {name: each for name, each in started.items() if each.comes_up(singles[0][0])}
        servers.accustom(pool, up["aiogpu"], crowd := servers.Scene(singles, CROWD, 0.5))
        harness.wait_for_turn()
        yield named("crowd", servers.compare(pool, up, crowd))
        yield named("alone", servers.compare(pool, up, servers.Scene(singles[:64], 1, 0.25)))
        bulk = servers.compare(pool, up, servers.Scene(exchanges(BULK_TEXTS), BULK_CLIENTS, 0.8))
        rates = {name: bulk[f"{name}.requests_per_s"] * BULK_TEXTS for name in up}
        rates["encode"] = without_a_server(encode, texts)
        yield named("bulk", bulk | {f"{name}.texts_per_s": each for name, each in rates.items()})
        yield named("flood", beside_a_flood(pool, up["aiogpu"], folder, *singles[0]))
    assert up == started, f"{started.keys() - up} did not start"


if __name__ == "__main__":
    harness.main(measure, prepares=True)
