"""Routes some of PyTorch's operators through our handlers.

They are kernels of a dispatch key that only the calling thread turns on. A `TorchFunctionMode`
would slow every operation and turn the fused paths off, and a `TorchDispatchMode` would also turn
`torch.compile` off.
"""

import contextlib
import functools
import sys
import threading
from contextlib import AbstractContextManager
from typing import Any

from aiogpu._libraries.interception import torch_fft, torch_indices, torch_transfers
from aiogpu._libraries.interception.invocation import Invocation, current
from aiogpu._libraries.library import imported
from aiogpu._third_party.torch_internals import Operator, OperatorHooks, is_supported

# Those whose weights autocast narrows.
_AUTOCAST = """
    _convolution _thnn_fused_gru_cell _thnn_fused_lstm_cell addbmm addmm addmv addr baddbmm bmm
    chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d
    convolution einsum gru_cell linalg_multi_dot linalg_vecdot linear lstm_cell matmul mm mv prelu
    rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
"""
_installing = threading.Lock()  # an operator can be registered only once


def intercepting(invocation: Invocation) -> AbstractContextManager[object]:
    if (torch := imported("torch")) is None or not is_supported(torch):
        return contextlib.nullcontext()
    with _installing:
        return _hooks().enabled()


@functools.cache
def _hooks() -> OperatorHooks:
    hooks = OperatorHooks(lambda: current.invocation)
    handlers = torch_indices.HANDLERS | torch_transfers.HANDLERS | torch_fft.HANDLERS
    for name, handler in (handlers | {"copy_.default": _copy}).items():
        hooks.register(name, handler)
    return hooks


def _copy(invocation: Invocation, operator: Operator, *args: Any) -> Any:
    invocation.cast_to.add(str(args[0].dtype).removeprefix("torch."))
    if sys.modules["torch"].is_autocast_enabled(invocation.device_type):
        with _installing:
            _avoid_autocast_cache()
    return torch_transfers.copy(invocation, operator, *args)


@functools.cache
def _avoid_autocast_cache() -> None:
    """All threads share the cache, and a cast that is only recorded has not happened.

    Turning it off around the function is not enough: a decorator turns it on again. These hooks
    cost time, so they wait for the first cast under autocast, which comes in a warm-up.
    """

    def uncached(_: Invocation, operator: Operator, *args: Any, **kwargs: Any) -> Any:
        sys.modules["torch"].set_autocast_cache_enabled(False)  # until the autocast block ends
        return operator(*args, **kwargs)

    for name in _AUTOCAST.split():
        _hooks().register(name, uncached)
