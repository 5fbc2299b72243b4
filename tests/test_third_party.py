"""When another library drops a private name that we use, the error says so."""

import types

import pytest

import aiogpu
from aiogpu._third_party import cupy_internals, torch_internals


def test_a_pytorch_that_hides_its_current_stream():
    torch = types.SimpleNamespace(__version__="9.0", _C=types.SimpleNamespace())
    with pytest.raises(aiogpu.AiogpuError, match=r"current stream of PyTorch 9\.0"):
        torch_internals.raw_stream_getter(torch)


def test_a_cupy_that_has_moved_its_headers(tmp_path):
    with pytest.raises(aiogpu.AiogpuError, match="This CuPy has no headers"):
        cupy_internals.header_directories(tmp_path)


def test_a_ray_that_has_renamed_a_setting(monkeypatch):
    constants = pytest.importorskip("ray._private.ray_constants")
    from aiogpu._third_party import ray_internals

    monkeypatch.delattr(constants, "ENABLE_RAY_CLUSTER")
    with (
        pytest.raises(aiogpu.AiogpuError, match=r"has no .*ENABLE_RAY_CLUSTER"),
        ray_internals.loopback_only(),
    ):
        pytest.fail("Ray could have started")
