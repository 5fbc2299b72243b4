"""Which of the driver's errors break the device for good. This needs no GPU."""

import pytest

from aiogpu._pump import is_cuda_fault

STICKY = ["ILLEGAL_ADDRESS", "ASSERT", "LAUNCH_FAILED", "MPS_CLIENT_TERMINATED", "EXTERNAL_DEVICE"]
PASSING = [
    "INVALID_VALUE",
    "OUT_OF_MEMORY",
    "LAUNCH_OUT_OF_RESOURCES",
    "STREAM_CAPTURE_UNSUPPORTED",
    "STREAM_CAPTURE_INVALIDATED",
    "STREAM_CAPTURE_IMPLICIT",
    "CAPTURED_EVENT",
]


@pytest.mark.parametrize("name", STICKY + PASSING)
def test_only_a_sticky_error_is_a_fault(name, cp):
    status = getattr(pytest.importorskip("cuda.bindings.driver").CUresult, f"CUDA_ERROR_{name}")
    assert is_cuda_fault(int(status)) == (name in STICKY)
