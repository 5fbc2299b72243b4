"""Requests per second, latency and CPU use of each server. Every response is checked."""

import contextlib

import orjson

from benchmarks import harness, servers
from benchmarks.model_servers.protocol import PATH, Expected

WITH_AIOGPU, PEERS = ("granian", "uvicorn"), ("mosec", "litserve")


def make_exchanges():
    from benchmarks.models import workloads

    texts = workloads.texts(workloads.minilm())
    bodies = [orjson.dumps(ids[0].tolist()) for ids, _ in texts.arguments]
    return list(zip(bodies, map(Expected, texts.answers), strict=True))


def measure():
    with servers.generators() as pool, contextlib.ExitStack() as stack:
        started = {
            name: stack.enter_context(servers.Server(PATH, f"{__spec__.parent}.with_{name}"))
            for name in WITH_AIOGPU + PEERS
        }
        exchanges = make_exchanges()
        up = {name: each for name, each in started.items() if each.comes_up(exchanges[0][0])}
        crowd, alone = servers.Scene(exchanges, 256, 0.5), servers.Scene(exchanges[:64], 1, 0.2)
        for name in up.keys() & WITH_AIOGPU:
            servers.accustom(pool, up[name], crowd)
        harness.wait_for_turn()
        yield harness.named("crowd", servers.compare(pool, up, crowd))
        yield harness.named("alone", servers.compare(pool, up, alone))
    assert up == started, f"{started.keys() - up} did not start"


if __name__ == "__main__":
    harness.main(measure, prepares=True)
