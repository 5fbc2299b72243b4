"""Has CuPy do PyTorch's Fourier transforms for a graph.

A graph reads its cuFFT plan's tables. PyTorch destroys a plan whenever its cache is full or
cleared, and gives no way to hold one. CuPy's plans are objects that the graph can keep.
"""

import sys
from collections.abc import Callable
from typing import Any

from aiogpu._errors import CaptureError
from aiogpu._libraries.interception.invocation import Invocation
from aiogpu._third_party.torch_internals import Operator

# By PyTorch's codes, which mean no scale, 1/sqrt(n) and 1/n in either direction.
_FORWARD_NORMS = ("backward", "ortho", "forward")
_INVERSE_NORMS = _FORWARD_NORMS[::-1]


def real_to_complex(fft: Any, x: Any, axes: list[int], scale: int, is_one_sided: bool) -> Any:
    return (fft.rfftn if is_one_sided else fft.fftn)(x, None, axes, _FORWARD_NORMS[scale])


def complex_to_complex(fft: Any, x: Any, axes: list[int], scale: int, is_forward: bool) -> Any:
    if is_forward:
        return fft.fftn(x, None, axes, _FORWARD_NORMS[scale])
    return fft.ifftn(x, None, axes, _INVERSE_NORMS[scale])


def complex_to_real(fft: Any, x: Any, axes: list[int], scale: int, last_size: int) -> Any:
    sizes = [*(x.shape[axis] for axis in axes[:-1]), last_size]
    return fft.irfftn(x, sizes, axes, _INVERSE_NORMS[scale])


def _handler(transform: Callable[..., Any]) -> Callable[..., Any]:
    def handle(invocation: Invocation, operator: Operator, x: Any, axes: Any, *rest: Any) -> Any:
        if invocation.warm_ups is None or not x.is_cuda or not axes or not x.numel():
            return operator(x, axes, *rest)
        torch, cupy = sys.modules["torch"], sys.modules["cupy"]
        wide = x.detach().to(torch.promote_types(x.dtype, torch.float32))  # CuPy has no complex32
        array = cupy.asarray(wide.resolve_conj().resolve_neg().contiguous())
        result = transform(cupy.fft, array, tuple(axes), *rest)
        tensor = torch.empty(result.shape, dtype=getattr(torch, result.dtype.name), device=x.device)
        cupy.asarray(tensor)[...] = result
        real = x.dtype.to_real()
        tensor = tensor.to(real.to_complex() if tensor.is_complex() else real)
        if x.requires_grad and torch.is_grad_enabled():
            tensor.requires_grad_().register_hook(lambda _: _refuse_gradient(invocation))
            return tensor.clone()
        return tensor

    return handle


def _refuse_gradient(invocation: Invocation) -> None:
    raise CaptureError(
        f"{invocation.label}: it takes a gradient through torch.fft, whose plans a graph cannot "
        "keep. Pass eager=True."
    )


HANDLERS = {
    "_fft_r2c.default": _handler(real_to_complex),
    "_fft_c2c.default": _handler(complex_to_complex),
    "_fft_c2r.default": _handler(complex_to_real),
}
