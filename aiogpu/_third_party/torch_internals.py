"""What we use of PyTorch beyond its documented API. Importing this does not import PyTorch."""

from collections.abc import Callable
from typing import Any

from aiogpu._errors import AiogpuError


def raw_stream_getter(torch: Any) -> Callable[[int], int]:
    """Gives the handle of a GPU's current stream. `current_stream()` takes longer than a launch."""
    try:
        getter: Callable[[int], int] = torch._C._cuda_getCurrentRawStream
    except AttributeError as error:
        raise AiogpuError(
            f"aiogpu cannot find the current stream of PyTorch {torch.__version__}, so it cannot "
            "order work after PyTorch's. Install PyTorch 2."
        ) from error
    return getter
