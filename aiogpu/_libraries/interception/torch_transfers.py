"""PyTorch's copies between the host and the device, which a graph cannot repeat.

An upload becomes a constant of the graph. A library's read gets the value that it got in the
warm-up, and the graph moves its fault counter whenever the device holds another.

So a recording never uses PyTorch's pinned memory, whose allocator does not know of our graphs.
"""

import sys
from typing import Any

from aiogpu._libraries.interception.invocation import Host, Invocation
from aiogpu._libraries.torch import TORCH
from aiogpu._third_party.torch_internals import Operator


def copy(invocation: Invocation, operator: Operator, target: Any, source: Any, *rest: Any) -> Any:
    if invocation.warm_ups is not None and source.numel():
        if _is_on_device(invocation, source) and not _is_on_device(invocation, target):
            source = read(invocation, source)
        elif _is_on_device(invocation, target) and not _is_on_device(invocation, source):
            if invocation.graph is None:
                invocation.note("upload", _bytes_of(source))
            else:
                source = _like(source, invocation.hoist(_bytes_of(source)))
    return operator(target, source, *rest)


def read(invocation: Invocation, tensor: Any) -> Any:
    """A tensor's values, on the host."""
    if invocation.warm_ups is None or not _is_on_device(invocation, tensor):
        return tensor
    torch, graph = sys.modules["torch"], invocation.graph
    invocation.may_fault = True
    kind = f"read {tensor.dtype} {tuple(tensor.shape)}"
    if graph is None:
        invocation.note(kind, _bytes_of(host := tensor.cpu()))
        return host
    expected = invocation.assume(kind)
    graph.clamp((tensor != _like(tensor, graph.constant(expected))).view(torch.uint8), 0, 0)
    return torch.from_numpy(expected.copy()).view(tensor.dtype).view(tensor.shape)


def _item(invocation: Invocation, operator: Operator, value: Any) -> Any:
    host = read(invocation, value)
    return operator(value) if host is value else host.item()


def _nonzero(invocation: Invocation, operator: Operator, tensor: Any) -> Any:
    """A boolean mask comes here too. Only the count goes to the host."""
    if invocation.warm_ups is None or not _is_on_device(invocation, tensor):
        return operator(tensor)
    count = int(read(invocation, tensor.ne(0).sum()))
    if invocation.graph is None:
        return operator(tensor)
    return tensor.nonzero_static(size=count, fill_value=0)


def _is_on_device(invocation: Invocation, tensor: Any) -> bool:
    return bool(tensor.device.type == invocation.device_type)


def _bytes_of(tensor: Any) -> Host:
    flat = tensor.new_empty(tensor.numel())
    flat.view(tensor.shape).copy_(tensor.detach())
    host: Host = flat.view(sys.modules["torch"].uint8).numpy()
    return host


def _like(tensor: Any, device_bytes: Any) -> Any:
    return TORCH.wrap(device_bytes, "uint8").view(tensor.dtype).view(tensor.shape)


HANDLERS = {"_local_scalar_dense": _item, "nonzero.default": _nonzero}
