"""Reads the state that lies outside Python's own objects, as values that compare with `==`."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from aiogpu._third_party import torch_state

# A larger host array can hardly be a source of scalars, and reading it all would hold up the loop.
_MOST_HOST_VALUES = 4096


class TensorReading(NamedTuple):
    address: int
    dtype: object
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_parameter: bool
    version: int


def read_tensor(tensor: Any) -> TensorReading:
    layout = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    is_parameter = isinstance(tensor, sys.modules["torch"].nn.Parameter)
    return TensorReading(*layout, is_parameter, torch_state.version_of(tensor))


def host_values(array: np.ndarray[Any, Any]) -> bytes:
    """All of them, or an even sample."""
    if array.size > _MOST_HOST_VALUES:
        array = array.flat[:: array.size // 256]
    return array.tobytes()


def switches() -> dict[str, Callable[[], object]]:
    """PyTorch's settings for the whole process that choose kernels or their precision."""
    torch = sys.modules["torch"]
    return {
        "torch.get_default_dtype()": torch.get_default_dtype,
        **{
            f"PyTorch's setting {name!r}": read
            for name, read in torch_state.switch_getters(torch).items()
        },
    }
