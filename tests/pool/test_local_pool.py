"""What is particular to `aiogpu.Pool`: spares, crash loops, and processes that leave nothing."""

import asyncio
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import anyio
import numpy as np
import psutil
import pytest
from support.polling import DEADLINE, block_until, until

import aiogpu
from aiogpu._pool import supervisor
from aiogpu._pool.local import pool as local_pool
from benchmarks import pool_soak
from pool.calls import alive, endless, held, is_idle, module, trap, tripled, visit, warm_up

on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])
pytestmark = [pytest.mark.anyio, pytest.mark.slow]


def has_a_spare(pool):
    return all(each.ready and each.spares for each in pool.workers())


def shared_bytes(pid):
    maps = psutil.Process(pid).memory_maps(grouped=False)
    return sum(each.size for each in maps if "aiogpu-pool" in each.path)


async def test_a_spare_that_has_run_setup_takes_over(device, gate, caplog):
    async def setup(gpu):
        gate.note("set up")
        if len(gate.pids("set up")) > 2:
            await gate.hold()  # so no answer can come from a new process
        return await warm_up(gpu)

    async with aiogpu.Pool(device, workers=1, setup=setup) as pool:
        (first,) = pool.workers()
        (spare,) = set(gate.pids("set up")) - {first.pid}
        assert (first.spares, first.restarts, first.trouble) == (1, 0, None)
        with pytest.raises(aiogpu.DeviceFault):
            await pool.call(trap, gate)
        assert pool.healthy
        assert await pool.call(visit) == (spare, spare, 1)
        (third,) = await gate.reached()
        assert not alive(first.pid)
        (second,) = pool.workers()
        assert (second.pid, second.spares, second.restarts) == (spare, 0, 1)
        assert second.trouble.startswith("DeviceFault")

        gate.open()
        await until(lambda: has_a_spare(pool))
        os.kill(spare, signal.SIGKILL)
        assert (await pool.call(visit, retries=1))[0] == third
    assert not any(map(alive, gate.pids("set up")))


IMPORTED = """
import os, pathlib
with pathlib.Path(__file__).with_name("gate").joinpath(__name__).open("a") as file:
    print(os.getpid(), file=file)
"""


@on_asyncio
async def test_the_next_process_has_done_the_imports_that_setup_begins_with(
    gate, tmp_path, monkeypatch, caplog
):
    async def setup(gpu):
        import early  # noqa: F401

        gate.note("set up")
        import late  # noqa: F401

    for name in ("early", "late"):
        (tmp_path / f"{name}.py").write_text(IMPORTED)
    monkeypatch.syspath_prepend(tmp_path)
    async with aiogpu.Pool("cpu", setup=setup) as pool:
        (standby,) = set(await gate.reached("early", 3)) - set(gate.pids("set up"))
        assert len(gate.pids("late")) == 2
        os.kill(pool.workers()[0].pid, signal.SIGKILL)
        assert (await gate.reached("late", 3))[-1] == standby

        dead = (await gate.reached("early", 4))[-1]
        os.kill(dead, signal.SIGKILL)
        await until(lambda: not psutil.pid_exists(dead))
        os.kill(pool.workers()[0].pid, signal.SIGKILL)
        await gate.reached("late", 4)
    assert not any(map(alive, gate.pids("early")))


@on_asyncio
async def test_a_spare_that_dies_is_replaced_and_harms_no_call(gate, caplog):
    async def setup(gpu):
        gate.note("set up")
        return await warm_up(gpu)

    async with aiogpu.Pool("cpu", setup=setup) as pool:
        call = asyncio.create_task(pool.call(held, gate))
        (worker,) = await gate.reached()
        (spare,) = set(gate.pids("set up")) - {worker}
        os.kill(spare, signal.SIGKILL)
        await gate.reached("set up", 3)
        await until(lambda: has_a_spare(pool))
        gate.open()
        assert (await call, pool.workers()[0].pid) == (3.0, worker)


@on_asyncio
async def test_every_call_settles_rightly_under_load_through_every_kind_of_loss(
    device, gate, caplog
):
    async def setup(gpu):
        if len(gate.pids("break")) > len(gate.pids("broken")):
            gate.note("broken")
            raise OSError("the weights are missing")
        return await warm_up(gpu)

    async def illegal_address(gpu, state):
        await gpu.launch(module["write_to"], (8,), grid=1, block=1)

    async def client(size, retries):
        while running:
            x = np.arange(size, dtype="f4") + len(outcomes)
            try:
                right = np.array_equal(await pool.call(tripled, x, retries=retries), 3 * x)
            except (aiogpu.WorkerLost, aiogpu.DeviceFault):
                right = "lost"
            outcomes.append((retries, right))
            await anyio.sleep(0.002)

    async def recovered(restarts):
        await until(lambda: has_a_spare(pool) and pool.workers()[0].restarts == restarts)
        served = len(outcomes)
        await until(lambda: len(outcomes) > served + 20)

    running, outcomes = True, []
    async with aiogpu.Pool(device, workers=1, setup=setup, grace=0.5) as pool:
        clients = [client(size, retries) for size in (1, 100, 300_000) for retries in (0, 2)]
        load = asyncio.gather(*clients)
        await recovered(0)
        with pytest.raises((aiogpu.DeviceFault, aiogpu.WorkerLost)):  # the CPU device segfaults
            await pool.call(illegal_address)
        await recovered(1)
        stuck = asyncio.create_task(pool.call(endless, gate))
        await gate.reached("spinning")
        stuck.cancel()
        await recovered(2)
        gate.note("break")
        os.kill(pool.workers()[0].pid, signal.SIGKILL)
        await recovered(3)
        running = False
        await load
    assert {(0, True), (2, True)} <= set(outcomes) <= {(0, True), (2, True), (0, "lost")}
    assert "fail to start. Next try in" in caplog.text
    assert "weights are missing" in caplog.text


@on_asyncio
async def test_streams_and_broadcasts_stay_right_under_kills_and_nothing_grows(device, caplog):
    figures = await pool_soak.soak("cuda:0" if device == "cuda" else device, kills=2)
    assert figures["call.lost.count"] + figures["stream.lost.count"] > 0


@on_asyncio
async def test_a_crash_loop_backs_off_and_says_why(caplog, monkeypatch):
    async def setup(gpu):
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, os._exit, 7)

    monkeypatch.setattr(supervisor, "_FIRST_PAUSE", 0.01)
    monkeypatch.setattr(supervisor, "_LONGEST_PAUSE", 0.03)
    async with aiogpu.Pool("cpu", setup=setup, spares=0) as pool:
        for restarts in range(1, 5):
            os.kill(pool.workers()[0].pid, signal.SIGUSR1)
            await until(lambda n=restarts: pool.workers()[0].restarts == n)
        assert "status 7" in pool.workers()[0].trouble
    pauses = re.findall(
        r"keep ending soon after they start. Next try in (\S+) s.*status 7", caplog.text
    )
    assert pauses == ["0.01", "0.02", "0.03"]


@on_asyncio
async def test_shared_memory_is_bounded_and_nothing_outlives_the_pool(caplog):
    async def doubled(gpu, x):
        return x + x

    x, me = np.arange(8 << 20, dtype="u4"), psutil.Process()
    before = me.num_fds(), me.children()
    async with aiogpu.Pool("cpu", spares=0) as pool:
        (worker,) = pool.workers()
        idle = shared_bytes(me.pid), shared_bytes(worker.pid)
        assert 0 < idle[0] == idle[1] < x.nbytes / 4
        assert not psutil.Process(worker.pid).net_connections("inet")
        for turns in range(0, 200, 7):  # cancels while the argument or the result is on its way
            calls = [asyncio.create_task(pool.call(doubled, x[: 1 << 20])) for _ in range(3)]
            for _ in range(turns):
                await asyncio.sleep(0)
            calls[0].cancel(), calls[2].cancel()
            np.testing.assert_array_equal(await calls[1], 2 * x[: 1 << 20])
        await until(lambda: is_idle(pool))
        assert np.array_equal(await pool.call(doubled, x), 2 * x)
        assert (shared_bytes(me.pid), shared_bytes(worker.pid)) == idle

        call = asyncio.create_task(pool.call(doubled, x, retries=1))
        await asyncio.sleep(0)
        os.kill(worker.pid, signal.SIGKILL)
        assert np.array_equal(await call, 2 * x)
        assert shared_bytes(me.pid) == idle[0]
    assert (shared_bytes(me.pid), me.num_fds(), me.children()) == (0, *before)


@on_asyncio
async def test_a_death_is_noticed_although_a_grandchild_holds_the_socket(gate, caplog):
    async def fork_and_die(gpu):
        if os.fork():
            os._exit(5)
        block_until(lambda: gate.pids("open"))
        os._exit(0)

    async with aiogpu.Pool("cpu", spares=0) as pool:
        with pytest.raises(aiogpu.WorkerLost, match="status 5"):
            await pool.call(fork_and_die)


PARENT = """
import asyncio, ctypes, sys, aiogpu

sys.path.append(sys.argv[2])
from pool.calls import start_children

async def block(gpu, children):
    print(*children, flush=True)
    ctypes.PyDLL(None).sleep(100)  # with the GIL

async def main():
    async with aiogpu.Pool(sys.argv[1], setup=start_children) as pool:
        await pool.call(block)

asyncio.run(main())
"""


@on_asyncio
async def test_the_parent_starts_no_cuda_and_its_sigkill_ends_every_worker_and_their_children(
    device,
):
    command = [sys.executable, "-c", PARENT, device, Path(__file__).parents[1]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as parent:
        try:
            children = {int(pid) for pid in parent.stdout.readline().split()}
            assert len(children) == 2
            children |= {each.pid for each in psutil.Process(parent.pid).children(recursive=True)}
            assert "libcuda" not in Path(f"/proc/{parent.pid}/maps").read_text()
        finally:
            parent.kill()
    assert len(children) >= 6
    await until(lambda: not any(map(alive, children)))


def test_a_loop_that_ends_with_the_pool_open_leaves_no_worker():
    async def main():
        return (await aiogpu.Pool("cpu", spares=0).__aenter__()).workers()[0].pid

    assert not alive(asyncio.run(main()))


@on_asyncio
async def test_a_setup_that_never_ends_is_timed_out():
    with pytest.raises(aiogpu.WorkerLost, match=r"within 0\.2 s\. Raise start_timeout"):
        await aiogpu.Pool(
            "cpu", setup=lambda gpu: asyncio.sleep(DEADLINE), start_timeout=0.2
        ).__aenter__()
    assert not [each for each in psutil.Process().children() if "serve(" in str(each.cmdline())]


@on_asyncio
async def test_workers_are_spread_over_the_gpus_and_each_sees_its_own(monkeypatch):
    def start_on_the_cpu(placement, device, environment, *rest):
        started.append((placement.device, device, environment["CUDA_VISIBLE_DEVICES"]))
        return start(placement, "cpu", environment, *rest)

    start, started = local_pool.LocalProcess, []
    monkeypatch.setattr(local_pool, "LocalProcess", start_on_the_cpu)
    monkeypatch.setattr(local_pool, "_count_gpus", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-b,GPU-a")
    async with aiogpu.Pool("cuda", workers=3, spares=0) as pool:
        assert [each.device for each in pool.workers()] == ["cuda:0", "cuda:0", "cuda:1"]
    assert started == [*[("cuda:0", "cuda:0", "GPU-b")] * 2, ("cuda:1", "cuda:0", "GPU-a")]
    with pytest.raises(aiogpu.ArgumentError, match="no device cuda:2"):
        await aiogpu.Pool("cuda:2").__aenter__()


@on_asyncio
async def test_without_a_gpu_it_warns_or_says_what_is_missing(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setitem(sys.modules, "cupy", np)  # as if it were installed
    with pytest.raises(aiogpu.AiogpuError, match="AIOGPU_DEVICE=cpu"):
        await aiogpu.Pool(spares=0).__aenter__()
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.warns(RuntimeWarning, match="No NVIDIA GPU"):
        async with aiogpu.Pool(spares=0) as pool:
            assert [each.device for each in pool.workers()] == ["cpu"]
    with pytest.raises(aiogpu.AiogpuError, match='device="cpu"'):
        await aiogpu.Pool("cuda", spares=0).__aenter__()
    for settings in ({"device": "gpu"}, {"spares": -1}, {"workers": 10**6}):
        with pytest.raises(aiogpu.ArgumentError, match=f"{next(iter(settings))} is"):
            aiogpu.Pool(**settings)


@on_asyncio
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
async def test_a_device_array_cannot_reach_the_parent(device):
    async with aiogpu.Pool(device, spares=0) as pool:
        with pytest.raises(aiogpu.ArgumentError, match=r"device array.*Return host values"):
            await pool.call(lambda gpu: gpu.zeros(4))


@on_asyncio
async def test_host_tensors_travel():
    torch = pytest.importorskip("torch")

    async def echo(gpu, value):
        return value

    large = torch.rand(300, 300)
    sent = [large, large[3], large.T, large.bfloat16(), torch.ones(2, requires_grad=True)]
    async with aiogpu.Pool("cpu", spares=0) as pool:
        received = await pool.call(echo, sent)
    torch.testing.assert_close(received, sent, rtol=0, atol=0)
    assert received[-1].requires_grad
