"""What a DLPack capsule says of its array. NumPy makes the capsules, so no GPU is needed."""

import ctypes

import numpy as np
import pytest

from aiogpu._libraries import describe, dlpack, exported
from aiogpu._work.values import Mismatch

pytestmark = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="needs versioned capsules"
)

DEFAULT_STREAM = (0, False, None)


class Producer:
    def __init__(self, array, *, major=1, **options):
        self.array, self.major, self.options = array, major, options

    def __dlpack_device__(self):
        return dlpack.CUDA, 0

    def __dlpack__(self, *, stream, max_version):
        self.stream = stream
        capsule = self.array.__dlpack__(**{"max_version": max_version} | self.options)
        if self.major != 1:
            address = dlpack._capsule_pointer(capsule, b"dltensor_versioned")
            ctypes.c_uint32.from_address(address).value = self.major
        return capsule


def test_a_copy_is_read_only():
    x = np.zeros(4, "f4")
    shared = dlpack.describe_dlpack(Producer(x), DEFAULT_STREAM)
    assert (shared.address, shared.read_only) == (x.ctypes.data, False)
    copied = dlpack.describe_dlpack(Producer(x, copy=True), DEFAULT_STREAM)
    assert copied.read_only
    assert "as a copy" in copied.read_only_text


def test_another_major_version_is_refused():
    with pytest.raises(Mismatch, match="DLPack 2, but aiogpu reads DLPack 1"):
        dlpack.describe_dlpack(Producer(np.zeros(4), major=2), DEFAULT_STREAM)


@pytest.mark.parametrize(("handle", "asked"), [(0, 1), (2, 2), (4096, 4096)])
def test_work_waits_for_the_stream_that_the_producer_was_given(handle, asked):
    producer, entry = Producer(np.zeros(4)), (handle, False, None)
    assert dlpack.describe_dlpack(producer, entry).external == (entry,)
    assert producer.stream == asked


@pytest.mark.parametrize("read_only", [False, True])
def test_an_old_capsule_takes_its_flag_from_the_array_interface(monkeypatch, read_only):
    monkeypatch.setattr(exported, "current_streams", lambda ordinal: tuple)
    x = np.zeros(4)
    producer = Producer(x, max_version=None)
    producer.__cuda_array_interface__ = x.__array_interface__ | {"data": (x.ctypes.data, read_only)}
    assert describe(producer, 0).read_only == read_only
