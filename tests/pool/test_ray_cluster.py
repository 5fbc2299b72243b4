"""What is particular to Ray: joining it, the GPUs and nodes of actors, and the Serve example."""

import asyncio
import contextlib
import http.client
import os
import re
import runpy
import socket
import sys
import threading
from pathlib import Path

import anyio
import numpy as np
import pytest
from support.polling import DEADLINE, until

import aiogpu
from pool.calls import Gate, held, tripled, visit, warm_up

ray = pytest.importorskip("ray")

from aiogpu.ray import Pool, _actor  # noqa: E402

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.slow,
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
]

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/ray_serve/brighten.py"


@pytest.fixture
def connection(cluster):
    """The program's own connection, which pools use and leave open."""
    if not ray.is_initialized():
        ray.init(cluster.address)


def listening_hosts():
    import psutil  # Ray brings it

    hosts = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            links = process.net_connections()
            hosts |= {link.laddr.ip for link in links if link.status == psutil.CONN_LISTEN}
    return {host.removeprefix("::ffff:") for host in hosts}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"address": "ray://127.0.0.1:10001"}, "Ray Client"),
        ({"address": "127.0.0.1"}, "HOST:PORT"),
        ({"address": 6379}, "HOST:PORT"),
        ({"device": "cuda:1"}, "Ray chooses"),
        ({"workers": 0}, "workers is 0"),
    ],
)
async def test_bad_settings_are_refused_before_ray_is_touched(settings, message):
    with pytest.raises(aiogpu.ArgumentError, match=message):
        Pool(**settings)


@pytest.mark.parametrize(("visible", "ordinal"), [("2", 0), ("3,2", 1), (None, 2)])
async def test_an_actor_finds_the_gpu_that_ray_gave_it(monkeypatch, visible, ordinal):
    monkeypatch.setattr(ray, "get_gpu_ids", lambda: [2 if visible is None else "2"])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert _actor.own_device("auto") == f"cuda:{ordinal}"


async def test_an_address_where_nothing_listens_is_a_clear_error():
    with pytest.raises(aiogpu.AiogpuError, match=r"cannot join Ray at 127\.0\.0\.1"):
        await Pool(f"127.0.0.1:{free_port()}").__aenter__()


@pytest.mark.parametrize(
    "name",
    [
        "ray_constants.ENABLE_RAY_CLUSTER",
        "ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER",
        "node.Node.start_api_server",
    ],
)
async def test_ray_does_not_start_if_a_private_name_has_gone(monkeypatch, name):
    started = []
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", lambda *args, **kwargs: started.append(args))
    monkeypatch.delattr(f"ray._private.{name}")
    with pytest.raises(aiogpu.AiogpuError, match=f"has no ray._private.{name}"):
        await Pool("local").__aenter__()
    assert not started


async def test_joining_never_uses_the_loop_and_each_node_gets_an_actor(cluster, monkeypatch):
    threads = {}

    def spy(owner, name):
        def call(*args, **kwargs):
            threads.setdefault(name, set()).add(threading.get_ident())
            return original(*args, **kwargs)

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, call)

    names = {"init", "nodes", "remote", "kill", "shutdown"}
    for name in names:
        spy(ray, name)
    spy(ray.actor.ActorHandle, "_actor_method_call")

    async with Pool(cluster.address, device="cpu", setup=warm_up) as pool:
        first, second = pool.workers()
        assert (first.node != second.node, first.device, second.device) == (True, "cpu", "cpu")
        assert (await pool.call(visit))[0] in (first.pid, second.pid)
    assert not ray.is_initialized()
    assert threads.keys() == {*names, "_actor_method_call"}
    assert threading.get_ident() not in set().union(*threads.values())


async def test_another_address_than_the_open_connection_is_refused(connection):
    with pytest.raises(aiogpu.ArgumentError, match="already connected"):
        await Pool("local").__aenter__()


async def test_each_gpu_gets_one_actor_and_a_successor_gets_the_same_gpu(connection, caplog):
    async def where(gpu):  # with no setup there is no state
        node = ray.get_runtime_context().get_node_id()
        return node, os.environ["CUDA_VISIBLE_DEVICES"]

    async def trap(gpu):
        await gpu.launch(aiogpu.Module("__global__ void f() { __trap(); }")["f"], size=1)

    gpus = {
        (node["NodeID"], str(index))
        for node in ray.nodes()
        for index in range(int(node["Resources"]["GPU"]))
    }
    async with Pool() as pool:
        assert len(pool.workers()) == len(gpus) == 3
        assert {await pool.call(where) for _ in gpus} == gpus
        with pytest.raises(aiogpu.WorkerLost, match="a GPU is free"):
            await Pool(workers=1, start_timeout=0.5).__aenter__()
        with pytest.raises(aiogpu.DeviceFault):
            await pool.call(trap)
        await until(lambda: all(actor.ready for actor in pool.workers()))
        assert {await pool.call(where) for _ in gpus} == gpus
    assert ray.is_initialized()
    await until(lambda: ray.available_resources().get("GPU") == 3)


async def test_the_manuals_program_joins_the_cluster_in_ray_address(cluster):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/pools.md").read_text(), re.S)
    (program,) = [block for block in blocks if "asyncio.run" in block]
    program = "import aiogpu.ray\n" + program.replace("aiogpu.Pool", "aiogpu.ray.Pool")
    environment = {**os.environ, "RAY_ADDRESS": cluster.address, "AIOGPU_DEVICE": "cpu"}
    done = await anyio.run_process([sys.executable, "-c", program], env=environment)
    assert b"[0. 0. 0. 0.] [0. 1. 2. 3.] [0. 2. 4. 6.]" in done.stdout
    assert f"cluster at address: {cluster.address}".encode() in done.stderr


async def test_the_serve_example_answers_and_outlives_a_fault(connection):
    serve = pytest.importorskip("ray.serve")
    example, port = runpy.run_path(str(EXAMPLE), run_name="brighten"), free_port()
    source = example["SOURCE"].replace("if (i < n)", "if (gain == 13) __trap();\nif (i < n)")

    def post(gain, body=bytes([0, 10, 200])):
        client = http.client.HTTPConnection("127.0.0.1", port, timeout=DEADLINE)
        with contextlib.closing(client):
            client.request("POST", f"/?gain={gain}", body)
            response = client.getresponse()
            return response.status, response.read()

    class OnLoopback(example["Brighten"].func_or_class):
        async def __init__(self, *args):
            # A replica opens a port on every interface, and Serve has no setting for that.
            from ray.serve._private import replica

            add_port = replica.add_port_to_grpc_server
            replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")
            await super().__init__(*args)

    serve.start(http_options={"host": "127.0.0.1", "port": port}, proxy_location="HeadOnly")
    try:
        app = example["Brighten"].options(func_or_class=OnLoopback).bind(source, DEADLINE)
        await anyio.to_thread.run_sync(serve.run, app)
        assert post(2) == (200, bytes([0, 20, 255]))
        assert listening_hosts() == {"127.0.0.1"}
        assert [post(gain)[0] for gain in ("x", "nan", -1)] == [400] * 3
        assert post(2, b"")[0] == 400
        assert post(2, bytes(example["MAX_BYTES"] + 1))[0] == 413
        assert post(13)[0] == 503
        await until(lambda: post(3) == (200, bytes([0, 30, 255])))
    finally:
        await anyio.to_thread.run_sync(serve.shutdown)


async def test_a_pool_outlives_a_node(cluster, connection, tmp_path, caplog):
    gate = Gate(tmp_path)
    async with Pool(device="cpu", setup=warm_up) as pool:
        calls = [asyncio.create_task(pool.call(held, gate, retries=1)) for _ in range(4)]
        await gate.reached(count=4)
        (node,) = cluster.worker_nodes
        await anyio.to_thread.run_sync(cluster.remove_node, node)
        await gate.reached(count=6)
        gate.open()
        assert await asyncio.gather(*calls) == [3.0] * 4
        await until(lambda: all(actor.ready for actor in pool.workers()))
        assert {actor.node for actor in pool.workers()} == {cluster.head_node.node_id}
        assert await pool.call(tripled, np.ones(1, "f4")) == 3
