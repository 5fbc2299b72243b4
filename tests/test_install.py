"""`aiogpu info` and the errors lead from a broken install to one that works."""

import ctypes
import json
import sys
import tomllib
import types
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

from aiogpu.__main__ import main
from aiogpu._devices.cuda import discovery
from aiogpu._program.compiling import nvrtc, toolkit
from aiogpu._third_party import torch_internals, triton_internals

PYPROJECT = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())
EXTRAS = PYPROJECT["project"]["optional-dependencies"]


@pytest.fixture
def installed(monkeypatch):
    """The versions that aiogpu sees. "driver" is the driver's, as in 12080."""
    versions, load = {}, ctypes.CDLL

    def get_version(pointer):
        pointer._obj.value = versions["driver"]

    def load_or_pretend(name, *args, **kwargs):
        if name != "libcuda.so.1":
            return load(name, *args, **kwargs)
        if "driver" not in versions:
            raise OSError(name)
        return types.SimpleNamespace(cuDriverGetVersion=get_version)

    monkeypatch.setattr(ctypes, "CDLL", load_or_pretend)
    monkeypatch.setattr(toolkit, "installed_version", versions.get)
    monkeypatch.setattr(discovery, "gpu_present", lambda: False)
    monkeypatch.setitem(sys.modules, "cupy", None)
    return versions


@pytest.fixture
def problems(installed, capsys):
    def run_info():
        assert main(["info", "--json"]) == 0
        report = json.loads(capsys.readouterr().out)
        assert report["devices"][-1]["device"] == "cpu"
        return "\n".join(report["problems"])

    return run_info


@pytest.mark.parametrize(
    ("versions", "advice"),
    [
        ({}, 'run `pip install ".[cu13]"`'),
        ({"driver": 13000}, 'run `pip install ".[cu13]"`'),
        ({"driver": 12080}, 'run `pip install ".[cu12]"`'),
        ({"driver": 13000, "cuda-bindings": "12.9.4"}, 'run `pip install ".[cu12]"`'),
        ({"driver": 12080, "cuda-bindings": "13.0.3"}, 'run `pip install ".[cu12]"`'),
        ({"driver": 12080, "torch": "2.11.0"}, "PyTorch must be a build for CUDA 12"),
        (
            {"cuda-bindings": "13.0.3", "cupy-cuda12x": "14.3.0"},
            'run `pip uninstall cupy-cuda12x`, then `pip install ".[cu13]"`',
        ),
        (
            {"cupy-cuda12x": "14.3.0", "cupy-cuda13x": "14.3.0"},
            "`pip uninstall cupy-cuda12x cupy-cuda13x`",
        ),
    ],
)
def test_the_advice_suits_the_driver_and_the_packages(installed, problems, versions, advice):
    installed.update(versions)
    assert advice in problems()


@pytest.mark.parametrize(
    ("source", "explanation"),
    [
        ("raise TypeError('wrong signature')", "(TypeError: wrong signature). To get it, run"),
        ("raise ImportError('a page') from ImportError('libx')", "(ImportError: libx). To get"),
        ("raise OSError('libx')", "(OSError: libx). To get it"),
        ("raise PermissionError(13, 'denied', '/.cupy')", "Set CUPY_CACHE_DIR"),
        ("", "has no attribute '__version__'). To get it"),
        ("__version__ = '13.6.0'", "CuPy 13.6.0 is too old"),
    ],
)
def test_info_explains_a_broken_cupy(problems, monkeypatch, tmp_path, source, explanation):
    (tmp_path / "cupy.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    del sys.modules["cupy"]
    found = problems()
    sys.modules["cupy"] = None  # for monkeypatch to undo
    assert explanation in found


def test_info_checks_what_surrounds_a_working_cupy(installed, problems, monkeypatch):
    def load(name):
        if name in ("cufft", "curand"):
            raise RuntimeError(name)

    monkeypatch.setattr(discovery, "require_cupy", lambda: "14.2.0")
    monkeypatch.setattr(nvrtc, "version", lambda: (13, 0))
    monkeypatch.setattr(toolkit, "cuda_headers", lambda: "include")
    pathfinder = types.SimpleNamespace(load_nvidia_dynamic_lib=load)
    monkeypatch.setattr(toolkit, "_pathfinder", lambda: pathfinder)
    assert "cannot load cufft, curand. " in problems()
    assert ".[cu13,libs]" in problems()
    installed["cupy-cuda12x"] = "14.2.0"
    assert "different versions of CUDA: cupy-cuda12x and NVRTC 13.0" in problems()


@pytest.mark.parametrize(
    ("package", "version", "effect"),
    [
        ("torch", "2.9.1+cu128", "capture cannot make graphs"),
        ("torch", "2.14.0a0+git1", "it is untested"),
        ("triton", "3.5.1", "launch refuses"),
        ("triton", "3.10.0", "launch refuses"),
    ],
)
def test_info_reports_an_unsupported_version(installed, problems, package, version, effect):
    installed.update(torch="2.13.0+cpu", triton="3.6.0")
    assert "not supported" not in problems()
    installed[package] = version
    assert f"{package} {version} is not supported: {effect}" in problems()


@pytest.mark.parametrize(
    ("extra", "known"), [("torch", torch_internals), ("triton", triton_internals)]
)
def test_an_extra_allows_the_supported_versions(extra, known):
    (major, oldest), (_, newest) = known.OLDEST, known.NEWEST
    allowed = Requirement(*EXTRAS[extra]).specifier
    minors = [minor for minor in range(newest + 2) if f"{major}.{minor}" in allowed]
    assert minors == list(range(oldest, newest + 1))


def test_the_libs_extra_has_the_libraries_that_the_errors_name():
    assert Requirement(*EXTRAS["libs"]).extras == set(toolkit.LIBRARIES)


@pytest.mark.anyio
@pytest.mark.parametrize("method", ["run", "capture"])
@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (ImportError, "libcublas.so.13: cannot open shared object file: No such file or directory"),
        (RuntimeError, 'Failure finding "libcurand.so.10": No such file: libcurand.so.10'),
    ],
)
async def test_a_missing_library_names_the_extra(gpu, method, kind, message):
    def multiply(x):
        raise kind(message)

    with pytest.raises(kind, match=r'pip install "\.\[cu1[23],libs\]"'):
        await getattr(gpu, method)(multiply, np.ones((1, 4), "f4"))
