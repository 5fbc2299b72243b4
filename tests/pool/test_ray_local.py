"""The Ray that a pool starts by itself. It runs in a process of its own, as a user's would."""

import json
import os
import subprocess
import sys

import pytest
from support.polling import until

from pool.calls import alive

pytestmark = pytest.mark.slow
pytest.importorskip("ray")

PROGRAM = """
import asyncio, json, os, signal, warnings
import numpy as np, ray, aiogpu, aiogpu.ray
import psutil  # Ray brings it

import sys
sys.modules["cupy"] = None  # as if it were not installed

def probe(*args):
    raise SystemExit("Ray looked for this machine's outward address.")

ray._private.services.node_ip_address_from_perspective = probe

module = aiogpu.Module("__global__ void twice(int* x) { *x *= 2; }")

async def twice(gpu, x):
    await gpu.launch(module["twice"], (x,), size=1, block=1)
    return x

async def main():
    environment, terminated = dict(os.environ), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        async with aiogpu.ray.Pool() as pool:
            children = psutil.Process().children(recursive=True)
            report = {"commands": {}, "addresses": []}
            for each in (psutil.Process(), *children):
                try:
                    report["commands"][each.pid] = " ".join(each.cmdline()[:3])
                    for link in each.net_connections():
                        report["addresses"] += [end.ip for end in (link.laddr, link.raddr) if end]
                except psutil.NoSuchProcess:
                    pass
            signal.raise_signal(signal.SIGTERM)
            await terminated.wait()
            report["seconds until an abort"] = signal.alarm(0)
            async with aiogpu.ray.Pool(device="cpu") as second:
                x = await second.call(twice, np.full(1, 5, "i4"))
            x = await pool.call(twice, x)
            sys.modules["cupy"] = np  # as if it were
            for device in ("cuda", "auto"):
                try:
                    await aiogpu.ray.Pool(device=device).__aenter__()
                except aiogpu.AiogpuError as error:
                    report[device] = str(error)
    report["result"] = int(x[0])
    report["warnings"] = [str(each.message) for each in caught]
    report["connected"] = ray.is_initialized()
    report["leaked settings"] = sorted(set(os.environ) - set(environment))
    print("report", json.dumps(report), flush=True)
    input()

asyncio.run(main())
"""


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_local_ray_keeps_to_loopback_and_ends_with_the_last_pool(ray_environment, tmp_path):
    # Should Ray's API server start after all, this file keeps it from asking metadata servers.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {**os.environ, "HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    for name in ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED"):
        environment.pop(name, None)  # the pool must see to these by itself
    environment.setdefault("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as program:
        try:
            line = next(line for line in program.stdout if line.startswith("report "))
            report = json.loads(line.removeprefix("report "))
            del report["commands"][str(program.pid)]
            await until(lambda: not any(map(alive, report["commands"])))
            program.communicate("\n", timeout=30)
        finally:
            program.kill()

    assert (program.returncode, report["result"], report["connected"]) == (0, 20, False)
    commands = "\n".join(report["commands"].values())
    assert "raylet" in commands
    assert "dashboard.py" not in commands
    assert {address.removeprefix("::ffff:") for address in report["addresses"]} == {"127.0.0.1"}
    assert "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER" not in report["leaked settings"]
    assert sum("Ray counts no GPU" in each for each in report["warnings"]) == 1
    assert report["seconds until an abort"] == 0
    assert "no GPU in the cluster" in report["cuda"]
    assert "AIOGPU_DEVICE=cpu" in report["auto"]
