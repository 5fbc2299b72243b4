import os

import pytest

from aiogpu._engine.cores import usable_cores

V1 = "4:cpuset:/other\n3:cpu,cpuacct:{}\n0::/\n"


def v1_limit(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "1000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        (None, {}, 64),
        ("0::/\n", {"cpu.max": "max 1000\n"}, 64),
        ("0::/\n", {"cpu.max": "1500 1000\n"}, 2),
        ("0::/\n", {"cpu.max": "100000 1000\n"}, 64),
        ("0::/a/b:c\n", {"a/b:c/cpu.max": "1000 1000\n", "a/cpu.max": "max 1000\n"}, 1),
        ("0::/a/b\n", {"a/b/cpu.max": "8000 1000\n", "a/cpu.max": "3000 1000\n"}, 3),
        ("0::/a\n", {"b/cpu.max": "1000 1000\n"}, 64),
        (V1.format("/"), v1_limit("cpu", -1), 64),
        (V1.format("/a"), v1_limit("cpu/a", 2000) | v1_limit("cpu/other", 1000), 2),
        (V1.format("/docker/a"), v1_limit("cpu", 500), 1),
    ],
)
def test_the_least_limit_counts(membership, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores
