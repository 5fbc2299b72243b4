import functools

import pytest


@pytest.fixture(params=["graphs", "eager"])
def capture(request, gpu):
    """`gpu.capture`, for what must hold with graphs and without."""
    return functools.partial(gpu.capture, eager=request.param == "eager")
