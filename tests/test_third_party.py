"""When another library drops a private name that we use, the error says so."""

import sys
import types

import pytest

import aiogpu
from aiogpu._third_party import cupy_internals, torch_internals


def test_a_pytorch_that_hides_its_private_names(monkeypatch):
    torch = types.SimpleNamespace(__version__="9.0", _C=types.SimpleNamespace())
    with pytest.raises(aiogpu.AiogpuError, match=r"RawStream, which PyTorch 9\.0 lacks"):
        torch_internals.raw_stream_getter(torch)
    monkeypatch.setitem(sys.modules, "torch", torch)
    with pytest.raises(aiogpu.AiogpuError, match=r"ToPool, which PyTorch 9\.0 lacks"):
        torch_internals.PrivatePool(0)


def test_a_cupy_that_has_moved_its_headers(tmp_path):
    with pytest.raises(aiogpu.AiogpuError, match="This CuPy has no headers"):
        cupy_internals.header_directories(tmp_path)
