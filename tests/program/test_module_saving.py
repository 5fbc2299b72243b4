"""Saved modules, the disk cache and the command line."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from aiogpu.__main__ import main
from aiogpu._devices.cuda.discovery import gpu_present
from aiogpu._errors import AiogpuError, ArgumentError, CompileError
from aiogpu._program.compiling import cache
from aiogpu._program.module import Module

SCALE = "scale(float a, const float* x, float* y, int n)"


@pytest.fixture
def no_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)


def check_scale(rig, module):
    function, y = rig.library.function(module["scale"]), np.zeros(2, "f4")
    rig.run(function, 2, np.array([1, 2], "f4"), y, 2, threads=2)
    assert (str(function.signature), y.tolist()) == (SCALE, [2.5, 4.5])


def test_a_version_1_file_still_runs(rig, fixtures):
    module = Module.load(fixtures / "scale-v1.aiogpu")
    assert list(module) == ["scale", "fill<int, 7>"]
    check_scale(rig, module)
    assert [rig.answer(module["fill<int, 7>"]), rig.answer(module["fill<int, 8>"])] == [7, 8]


@pytest.mark.parametrize("transport", ["save", "pickle"])
def test_a_module_travels_without_its_files(rig, fixtures, tmp_path, cupy, transport):
    build = shutil.copytree(fixtures, tmp_path / "build")
    module = Module.from_file(build / "scale.cu")
    if transport == "save":
        module.save(tmp_path / "m.aiogpu", arch=["sm_80", 90])
        assert str(tmp_path).encode() not in (tmp_path / "m.aiogpu").read_bytes()
        arrived = Module.from_file(tmp_path / "m.aiogpu")
        assert [image.arch for image in arrived._source.images] == ["sm_80"] * 2 + ["sm_90"] * 2
    else:
        arrived = pickle.loads(pickle.dumps(module))
    shutil.rmtree(build)
    check_scale(rig, arrived)


def test_without_nvrtc_the_source_is_saved_with_a_warning(cpu_rig, fixtures, tmp_path, no_cupy):
    module = Module.from_file(fixtures / "scale.cu")
    with pytest.warns(RuntimeWarning, match="source only"):
        module.save(tmp_path / "m.aiogpu")
    check_scale(cpu_rig, Module.load(tmp_path / "m.aiogpu"))
    with pytest.raises(AiogpuError, match="pip install"):
        module.save(tmp_path / "m.aiogpu", arch="sm_90")


def test_ptx_is_written_alone_and_saved_with_its_signatures(fixtures, tmp_path, no_cupy):
    Module.load(fixtures / "scale-v1.aiogpu").save(tmp_path / "m.ptx")
    signatures = {"scale": "float a, const float* x, float* y, int n"}
    Module.from_file(tmp_path / "m.ptx", signatures=signatures).save(tmp_path / "m.aiogpu")
    arrived = Module.load(tmp_path / "m.aiogpu")
    assert (arrived.ptx(), arrived._source.declared) == (
        (tmp_path / "m.ptx").read_text(),
        signatures,
    )


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:5], "truncated"),
        (lambda data: data[:99] + b"?" + data[100:], "damaged"),
        (lambda data: data[:8] + b"\2" + data[9:], "version 2.*Upgrade"),
        (lambda data: pickle.dumps(data), "not written by Module.save"),
        (lambda data: b"", "not written by Module.save"),
    ],
)
def test_a_bad_saved_file_is_a_clear_error(fixtures, tmp_path, change, advice):
    (tmp_path / "m").write_bytes(change((fixtures / "scale-v1.aiogpu").read_bytes()))
    with pytest.raises(CompileError, match=advice):
        Module.load(tmp_path / "m")


def test_a_failed_save_leaves_the_old_file(fixtures, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    module, path = Module.load(fixtures / "scale-v1.aiogpu"), tmp_path / "m.aiogpu"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(AiogpuError, match="No space left"):
        module.save(path)
    assert ([*tmp_path.iterdir()], path.read_text()) == ([path], "old")
    with pytest.raises(ArgumentError, match=r"not a \.cu file"):
        module.save(tmp_path / "m.cu")


def test_saving_to_a_pipe_writes_into_it(fixtures, tmp_path):
    module, pipe = Module.load(fixtures / "scale-v1.aiogpu"), tmp_path / "pipe.ptx"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        module.save(pipe)
        assert (pipe.is_fifo(), reader.read()) == (True, module.ptx())


def test_saving_follows_a_link_but_not_in_circles(fixtures, tmp_path):
    module, link = Module.load(fixtures / "scale-v1.aiogpu"), tmp_path / "link"
    link.symlink_to("target")
    module.save(link)
    assert list(Module.load(tmp_path / "target")) == list(module)
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(AiogpuError, match="symbolic links"):
        module.save(tmp_path / "loop")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(b""),
        lambda path: path.chmod(0o666),
    ],
)
def test_the_cache_is_private_and_replaces_a_bad_entry(empty_cache, spoil):
    assert [cache.cached(("k",), lambda text=text: text) for text in (b"1", b"2")] == [b"1", b"1"]
    (entry,) = empty_cache.iterdir()
    assert (empty_cache.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    spoil(entry)
    assert [cache.cached(("k",), lambda text=text: text) for text in (b"3", b"4")] == [b"3", b"3"]


def test_the_cache_is_bounded_and_removes_only_its_own(empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    empty_cache.mkdir()
    (empty_cache / "notes.txt").write_bytes(b"x" * 5000)
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda n: cache.cached((n,), lambda: bytes([n]) * 1000), [*range(9)] * 9)
    assert list(results) == [bytes([n]) * 1000 for n in range(9)] * 9
    cache.cached(("last",), lambda: bytes(1000))
    assert 1 <= len([*empty_cache.glob("*.aiogpu-cache")]) <= 3
    assert (empty_cache / "notes.txt").exists()


def test_an_unwritable_cache_only_costs_a_compile(rig, monkeypatch):
    monkeypatch.setenv("AIOGPU_CACHE_DIR", "/dev/null/cache")
    assert rig.answer(Module("__global__ void get(int* out) { *out = 3; }")["get"]) == 3


def test_the_cache_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.delenv("AIOGPU_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.cache_directory() == tmp_path / "aiogpu"


def test_compile_then_inspect(fixtures, tmp_path, capsys, cupy):
    output = str(tmp_path / "m.aiogpu")
    source = str(fixtures / "scale.cu")
    assert main(["compile", source, "-o", output, "--arch", "80,90", "-k", "fill<char,1>"]) == 0
    assert main(["inspect", output, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [k["signature"] for k in report["kernels"]] == [SCALE, "fill<char, 1>(char* out)"]
    assert {image["arch"] for image in report["images"]} == {"sm_80", "sm_90"}


def test_compile_fails_if_a_named_kernel_is_switched_off(tmp_path, capsys, cupy):
    (tmp_path / "k.cu").write_text("#ifdef EXTRA\n__global__ void extra() {}\n#endif")
    command = ["compile", str(tmp_path / "k.cu"), "-o", str(tmp_path / "k.ptx"), "-k", "extra"]
    assert (main(command), (tmp_path / "k.ptx").exists()) == (1, False)
    assert "no kernel 'extra'" in capsys.readouterr().err
    assert main([*command, "-DEXTRA"]) == 0


def test_inspect_needs_no_cupy(fixtures, capsys, no_cupy):
    assert main(["inspect", str(fixtures / "scale.cu")]) == 0
    assert f"kernel    {SCALE}\ntemplate  fill\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments", [["inspect", "absent.cu"], ["inspect", "k.cu"], ["compile", "k.cu", "-o", "k.cu"]]
)
@pytest.mark.slow
def test_errors_exit_without_a_traceback(tmp_path, arguments):
    (tmp_path / "k.cu").write_text("not code")
    arguments = [str(tmp_path / word) if word.endswith(".cu") else word for word in arguments]
    done = subprocess.run([sys.executable, "-m", "aiogpu", *arguments], capture_output=True)
    assert (done.returncode, done.stderr[:8]) == (1, b"aiogpu: ")
    assert b"Traceback" not in done.stderr
    assert (tmp_path / "k.cu").read_text() == "not code"


PCI_GPU = {"sys/bus/pci/devices/0/vendor": "0x10de\n", "sys/bus/pci/devices/0/class": "0x030200\n"}


@pytest.mark.parametrize(
    ("files", "visible", "present"),
    [
        ({}, None, False),
        ({"dev/nvidia3": ""}, None, True),
        ({"dev/nvidia3": ""}, "0", True),
        ({"dev/nvidia3": ""}, "", False),
        ({"dev/nvidia3": ""}, "-1", False),
        (PCI_GPU, None, True),
        (PCI_GPU | {".dockerenv": ""}, None, False),
        (
            {"dev/dxg": "", "usr/lib/wsl/drivers/nv.inf/libcuda.so.1.1": "", ".dockerenv": ""},
            None,
            True,
        ),
        ({"dev/dxg": "", "usr/lib/wsl/drivers/other.inf/other.so": ""}, None, False),
    ],
)
def test_gpu_presence(tmp_path, monkeypatch, files, visible, present):
    for name in ("CUDA_VISIBLE_DEVICES", "container", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(name, raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert gpu_present(tmp_path) is present
