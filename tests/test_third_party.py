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
