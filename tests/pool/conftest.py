"""`make_pool` runs a test on every kind of pool.

Ray's is on a cluster of two nodes on loopback, whose GPUs are only counts: the actors use the CPU.
"""

import contextlib
import secrets
import shutil
import tempfile
from pathlib import Path

import anyio.from_thread
import pytest
from support.polling import until

import aiogpu
from pool.calls import Gate, is_idle

TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu), "ray"])
def make_pool(request):
    """Local pools get no spares, so that they behave as Ray's does."""
    if request.param != "ray":
        return lambda workers, **more: aiogpu.Pool(request.param, workers=workers, spares=0, **more)
    address = request.getfixturevalue("cluster").address
    from aiogpu.ray import Pool

    return lambda workers, **more: Pool(address, device="cpu", workers=workers, **more)


@pytest.fixture(scope="module")
def shared_pool(unopened_pool):
    with (
        anyio.from_thread.start_blocking_portal() as portal,
        portal.wrap_async_context_manager(unopened_pool) as pool,
    ):
        yield pool


@pytest.fixture
async def pool(shared_pool):
    """The module's `unopened_pool`, once it has recovered from the test before."""
    await until(lambda: is_idle(shared_pool))
    return shared_pool


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path)
    yield gate
    gate.open()


@pytest.fixture(scope="package")
def ray_environment():
    # Not under pytest's directory, whose name is too long for Ray's sockets.
    directory = tempfile.mkdtemp(prefix="ray", dir="/tmp")
    settings = {
        "RAY_TMPDIR": directory,
        "RAY_AUTH_TOKEN": secrets.token_hex(16),  # or Ray writes one into the home directory
        "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(100 << 20),
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",  # or Serve kills a proxy that starts slowly
        "PYTHONPATH": f"{TESTS}:{TESTS.parent}",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        for name, value in settings.items():
            patch.setenv(name, value)
        yield
    shutil.rmtree(directory, ignore_errors=True)


@pytest.fixture(scope="package")
def head(ray_environment):
    pytest.importorskip("ray")
    from ray._private import auto_init_hook
    from ray.cluster_utils import Cluster

    from aiogpu._third_party.ray_internals import loopback_only

    with contextlib.ExitStack() as stack:
        stack.enter_context(loopback_only())
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(auto_init_hook, "enable_auto_connect", False)
        cluster = Cluster(shutdown_at_exit=False)
        stack.callback(cluster.shutdown)
        add_node(cluster, gpus=1)
        yield cluster


@pytest.fixture(scope="module")
def cluster(head):
    import ray

    if not head.worker_nodes:  # a test may have removed it
        add_node(head, gpus=2)
    yield head
    ray.shutdown()


def add_node(cluster, gpus):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AIOGPU_DEVICE", "cpu")
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        cluster.add_node(
            node_ip_address="127.0.0.1",
            num_cpus=1,
            num_gpus=gpus,
            resources={"TPU": 0},
            object_store_memory=100 << 20,
            include_dashboard=False,
            no_monitor=True,
        )
