"""Keeps PyTorch's indices in range, since its kernels answer a bad one by breaking the device.

A plain call raises before the operator runs. A graph clamps the index and moves its fault counter.
"""

import functools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aiogpu._errors import ArgumentError
from aiogpu._libraries.frames import location
from aiogpu._libraries.interception import torch_transfers
from aiogpu._libraries.interception.invocation import Invocation
from aiogpu._third_party.torch_internals import Operator


@dataclass(frozen=True, slots=True)
class _Checks:
    """Each method gives what the operator may safely take instead."""

    invocation: Invocation
    name: str

    def index(self, index: Any, size: int, *, wraps: bool = False) -> Any:
        problem = f"got the index {{}}, which is out of range for a size of {size}"
        return self.within(index, -size if wraps else 0, size - 1, problem)

    def holds(self, condition: Any, problem: str) -> Any:
        """The condition itself, which a graph may find false."""
        self.within(condition.to(sys.modules["torch"].int32), 1, 1, problem)
        return condition

    def within(self, values: Any, low: int, high: int, problem: str) -> Any:
        torch = sys.modules["torch"]
        if values.dtype not in (torch.int64, torch.int32, torch.uint8) or not values.numel():
            return values  # PyTorch itself refuses other types
        is_wrapper = type(values).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if is_wrapper or values.is_meta or values.is_nested:
            return values  # which have no plain memory
        self.invocation.may_fault = True
        if values.is_inference():  # so there is no telling whether it has changed
            return self._checked(values, low, high, problem)
        # Each layer of a model uses the same indices. Keeping them keeps their address unique.
        key = (
            values.data_ptr(),
            values._version,
            values.dtype,
            values.shape,
            values.stride(),
            low,
            high,
        )
        if key not in (known := self.invocation.checked):
            known[key] = values, self._checked(values, low, high, problem)
        return known[key][1]

    def _checked(self, values: Any, low: int, high: int, problem: str) -> Any:
        torch, graph, distinct = sys.modules["torch"], self.invocation.graph, values
        for axis, stride in enumerate(values.stride()):
            if stride == 0:
                distinct = distinct.narrow(axis, 0, 1)
        if graph is not None and values.device.type == self.invocation.device_type and low <= high:
            return graph.clamp(distinct.contiguous(), low, high, self.invocation.rows).expand(
                values.shape
            )
        if values.is_cuda and graph is None and torch.cuda.is_current_stream_capturing():
            return values  # the function makes a graph of its own
        least, greatest = torch.stack(torch.aminmax(distinct)).tolist()
        if least < low or greatest > high:
            problem = problem.replace("{}", str(least if least < low else greatest))
            raise ArgumentError(f"{self.invocation.label}: {self.name} {problem}.{location()}")
        return values

    def read(self, value: Any) -> int:
        return int(torch_transfers.read(self.invocation, value))


# Each of these takes the checks and an operator's first arguments, and gives safe ones.


def _rows(check: _Checks, table: Any, index: Any) -> tuple[Any, ...]:
    return table, check.index(index, len(table))


def _bags(check: _Checks, table: Any, index: Any, offsets: Any) -> tuple[Any, ...]:
    offsets = check.index(offsets, index.numel() + 1)
    ordered = offsets.cummax(0).values
    check.holds(ordered == offsets, "got offsets that decrease")
    return table, check.index(index, len(table)), ordered


def _along_axis(
    check: _Checks, tensor: Any, axis: int, index: Any, *, wraps: bool = False
) -> tuple[Any, ...]:
    return tensor, axis, check.index(index, tensor.size(axis) if tensor.ndim else 1, wraps=wraps)


def _flat(check: _Checks, tensor: Any, index: Any) -> tuple[Any, ...]:
    return tensor, check.index(index, tensor.numel(), wraps=True)


def _advanced(check: _Checks, tensor: Any, indices: list[Any]) -> tuple[Any, ...]:
    torch, safe, axis = sys.modules["torch"], [], 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        is_index = index is not None and not is_mask and axis < tensor.ndim
        safe.append(check.index(index, tensor.size(axis), wraps=True) if is_index else index)
        axis += index.ndim if is_mask else 1
    return tensor, safe


def _one_hot(check: _Checks, index: Any, classes: int = -1) -> tuple[Any, ...]:
    if classes == -1 and index.numel():
        classes = max(check.read(index.max()), 0) + 1
    return check.index(index, classes), classes


def _bins(check: _Checks, index: Any) -> tuple[Any, ...]:
    return _one_hot(check, index)[:1]


def _classes(check: _Checks, scores: Any, target: Any) -> tuple[Any, ...]:
    return scores, check.index(target, scores.size(min(1, scores.ndim - 1)))


def _classes_or_ignored(
    check: _Checks, scores: Any, target: Any, weight: Any, reduction: int, ignored: int
) -> tuple[Any, ...]:
    is_ignored = target.long() == ignored
    _, safe = _classes(check, scores, target.masked_fill(is_ignored, 0))
    return scores, target.where(is_ignored, safe), weight, reduction, ignored


def _unpooled(check: _Checks, tensor: Any, index: Any, size: list[int]) -> tuple[Any, ...]:
    return tensor, check.index(index, math.prod(size)), size


def _masked_scatter(check: _Checks, tensor: Any, mask: Any, source: Any) -> tuple[Any, ...]:
    count = mask.expand(sys.modules["torch"].broadcast_shapes(tensor.shape, mask.shape)).sum()
    problem = f"got a mask that selects more than its source's {source.numel()} elements"
    return tensor, mask & check.holds(count <= source.numel(), problem), source


def _assertion(check: _Checks, condition: Any) -> tuple[Any, ...]:
    return (check.holds(condition != 0, "got a false condition") | True,)


def _repeat(
    invocation: Invocation, operator: Operator, repeats: Any, *, output_size: int | None = None
) -> Any:
    """Its kernel asserts that the repeats add up to the size."""
    if not repeats.numel():
        return operator(repeats, output_size=output_size)
    check, total = _Checks(invocation, operator.name), repeats.sum()
    size = max(check.read(total), 0) if output_size is None else output_size
    problem = f"got repeats that are negative, or do not add up to {size}"
    are_right = check.holds((repeats.min() >= 0) & (total == size), problem)
    harmless = repeats.new_zeros(repeats.shape)
    harmless[:1].fill_(size)
    return operator(repeats.where(are_right, harmless), output_size=size)


def _handler(make_safe: Callable[..., tuple[Any, ...]], count: int) -> Callable[..., Any]:
    def handle(invocation: Invocation, operator: Operator, *args: Any, **kwargs: Any) -> Any:
        if invocation.is_inside_checked_operator:  # as embedding calls index_select
            return operator(*args, **kwargs)
        safe = make_safe(_Checks(invocation, operator.name), *args[:count])
        invocation.is_inside_checked_operator = True
        try:
            return operator(*safe, *args[count:], **kwargs)
        finally:
            invocation.is_inside_checked_operator = False

    return handle


_ALONG_AXIS = """
    gather index_select index_add index_add_ index_copy index_copy_ index_reduce index_reduce_
    scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_
"""
HANDLERS = {"repeat_interleave.Tensor": _repeat} | {
    name: _handler(make_safe, count)
    for make_safe, count, names in (
        (_rows, 2, "embedding embedding_renorm_"),
        (_bags, 3, "_embedding_bag _embedding_bag_forward_only"),
        (_along_axis, 3, _ALONG_AXIS),
        (functools.partial(_along_axis, wraps=True), 3, "index_fill index_fill_"),
        (_flat, 2, "take put put_"),
        (_advanced, 2, "index index_put index_put_ _index_put_impl_"),
        (_one_hot, 2, "one_hot"),
        (_bins, 1, "bincount"),
        (_classes, 2, "multi_margin_loss"),
        (_classes_or_ignored, 5, "nll_loss_forward nll_loss2d_forward"),
        (_unpooled, 3, "max_unpool2d max_unpool3d"),
        (_masked_scatter, 3, "masked_scatter masked_scatter_"),
        (_assertion, 1, "_assert_async"),
    )
    for name in names.split()
}
