"""Optimizer steps that update parameters and their moments in place."""

import math
from pathlib import Path
from typing import Any, Literal

import numpy as np

from aiogpu import Arg, ArgumentError, LaunchFuture, Module, Runtime, Stream
from aiogpu._checks import check_count
from aiogpu.ops._checks import Operand, check_output, number, operands

_MODULE = Module.from_file(Path(__file__).with_name("optimizers.cu"))
# Naming every instance now makes the first use compile them all together.
_KERNELS = {
    (name, np.dtype(dtype)): _MODULE[f"{name}<{element}>"]
    for name in ("adam_step", "lamb_norms", "lamb_apply")
    for dtype, element in (("float32", "float"), ("float64", "double"))
}
_THREADS = 256
_PACK_BYTES = 16
# Enough to fill a large GPU. Being fixed, it also fixes the order of LAMB's sums.
_MAX_LAMB_BLOCKS = 1024
# A batch gets its own device copy of a host array, and a copy that counts as read never comes
# back. That gives each step scratch memory without an allocation, which it would have to await.
_PARTIALS = np.zeros((_MAX_LAMB_BLOCKS, 2))


def adam_step(
    gpu: Runtime | Stream,
    param: Any,
    grad: Any,
    m: Any,
    v: Any,
    *,
    step: int,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decoupled: bool = False,
    priority: Literal["high", "normal", "low"] = "normal",
    after: Any = (),
) -> LaunchFuture[None]:
    """Update `param` and its moments `m` and `v`, which start as zeros. `step` counts from 1.

    Weight decay is added to the gradient, or with `decoupled` shrinks the parameter (AdamW).
    After a cancel, device arrays hold either the whole step or none of it.
    """
    name = "adam_step"
    layout = _check_arrays(name, gpu, param=param, grad=grad, m=m, v=v)
    moments = _moments(name, layout.dtype, step, betas, eps)
    lr = number(name, "lr", lr, layout.dtype, least=0)
    decay = number(name, "weight_decay", weight_decay, layout.dtype, least=0)
    decays = (0.0, 1 - lr * decay) if decoupled else (decay, 1.0)
    return gpu.launch(
        _KERNELS[name, layout.dtype],
        (param, grad, m, v, layout.size, *moments, lr, *decays),
        grid=_blocks(layout, spare_packs=1),
        block=_THREADS,
        priority=priority,
        after=after,
    )


def lamb_step(
    gpu: Runtime | Stream,
    param: Any,
    grad: Any,
    m: Any,
    v: Any,
    *,
    step: int,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-6,
    weight_decay: float = 0.0,
    priority: Literal["high", "normal", "low"] = "normal",
    after: Any = (),
) -> LaunchFuture[None]:
    """Update one layer's `param` and its moments `m` and `v`. `step` counts from 1.

    The update is Adam's direction plus `weight_decay * param`, scaled by the norm of `param` over
    its own norm, or by 1 if either is zero. The same inputs give the same bits on one device.
    After a cancel, device arrays hold either the whole step or none of it.
    """
    name = "lamb_step"
    layout = _check_arrays(name, gpu, param=param, grad=grad, m=m, v=v)
    moments = _moments(name, layout.dtype, step, betas, eps)
    lr = number(name, "lr", lr, layout.dtype, least=0)
    decay = number(name, "weight_decay", weight_decay, layout.dtype, least=0)
    blocks = min(_blocks(layout, spare_packs=0), _MAX_LAMB_BLOCKS)
    partials = Arg(_PARTIALS[:blocks], access="read")
    args = (param, grad, m, v, layout.size, *moments, decay, partials)
    launches = [
        _KERNELS["lamb_norms", layout.dtype].bind(args, grid=blocks, block=_THREADS),
        _KERNELS["lamb_apply", layout.dtype].bind((*args, lr), grid=blocks, block=_THREADS),
    ]
    return gpu.launch_batch(launches, priority=priority, after=after)


def _blocks(layout: Operand, *, spare_packs: int) -> int:
    packs = -(-layout.size * layout.dtype.itemsize // _PACK_BYTES) + spare_packs
    return -(-packs // _THREADS)


def _check_arrays(operation: str, gpu: object, **arrays: object) -> Operand:
    param, _, m, v = everything = operands(operation, gpu, **arrays)
    for each in everything:
        if each.shape != param.shape:
            raise ArgumentError(
                f"{operation}: {each.name} has shape {each.shape}, but param has {param.shape}. "
                "Give all four arrays one shape."
            )
        if each.strides is not None:
            raise ArgumentError(
                f"{operation}: {each.name} is a strided view. Pass a C-contiguous array."
            )
    for output in (param, m, v):
        check_output(operation, output, everything)
    return param


def _moments(
    operation: str, dtype: np.dtype[Any], step: object, betas: object, eps: object
) -> tuple[float, ...]:
    """The fields of the kernels' `Moments`."""
    step = check_count(f"{operation}: step", step)
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise ArgumentError(f"{operation}: betas is {betas!r}. Pass a pair, such as (0.9, 0.999).")
    beta1 = number(operation, "betas[0]", betas[0], dtype, least=0, below=1)
    beta2 = number(operation, "betas[1]", betas[1], dtype, least=0, below=1)
    # A GPU flushes anything smaller to zero, and a zero gradient would then give 0 / 0.
    least_eps = float(np.finfo(dtype).smallest_normal)
    return (
        beta1,
        1 - beta1,
        beta2,
        1 - beta2,
        1 / (1 - beta1 ** int(step)),
        1 / math.sqrt(1 - beta2 ** int(step)),
        number(operation, "eps", eps, dtype, least=least_eps),
    )
