"""Matrix multiplication: cuBLAS on a GPU, and NumPy on the CPU device."""

from typing import Any

import numpy as np

from aiogpu import Arg, ArgumentError, LaunchFuture, Runtime, Stream
from aiogpu._libraries import TORCH, library_of
from aiogpu.ops._checks import Operand, check_output, number, operands

_MAX_AXIS = 2**31 - 1  # cuBLAS takes each dimension as an int


def gemm(
    gpu: Runtime | Stream,
    a: Any,
    b: Any,
    out: Any = None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> LaunchFuture[Any]:
    """Set `out` to `alpha * a @ b + beta * out`, and resolve to it. All are device arrays.

    Without `out` the result is a new array, which is a tensor if `a` is one. With `beta=0` the
    old contents of `out` are ignored, NaNs too. A cancel does not stop a product that has begun.
    """
    everything = operands("gemm", gpu, a=a, b=b, **({} if out is None else {"out": out}))
    for each in everything:
        _check_matrix(each)
    left, right, *given = everything
    rows, inner = left.shape[::-1] if transpose_a else left.shape
    right_inner, columns = right.shape[::-1] if transpose_b else right.shape
    if inner != right_inner:
        raise ArgumentError(
            f"gemm: after any transposes a is {rows} by {inner} and b is {right_inner} by "
            f"{columns}. Give a as many columns as b has rows."
        )
    alpha = number("gemm", "alpha", alpha, left.dtype)
    beta = number("gemm", "beta", beta, left.dtype)
    if given:
        if given[0].shape != (rows, columns):
            raise ArgumentError(
                f"gemm: out has shape {given[0].shape}. Give it the product's, {(rows, columns)}."
            )
        check_output("gemm", given[0], everything)
    elif beta:
        raise ArgumentError(f"gemm: beta is {beta}, but there is no out to scale. Pass out.")
    multiply = _with_numpy if gpu.device == "cpu" else _with_cublas

    def gemm(a: Any, b: Any, out: Any) -> Any:
        if out is None:
            out = _new_like(a, (rows, columns), left.dtype, gpu.device)
        if rows and columns:
            multiply(a, b, out, alpha if inner else 0.0, beta, transpose_a, transpose_b)
        library_of(out).mark_written(out)
        return out

    return gpu.run(gemm, Arg(a, access="read"), Arg(b, access="read"), out)


def _check_matrix(matrix: Operand) -> None:
    if matrix.on_host:
        raise ArgumentError(f"gemm: {matrix.name} is a host array. Pass `await gpu.upload(x)`.")
    if len(matrix.shape) != 2:
        raise ArgumentError(f"gemm: {matrix.name} has shape {matrix.shape}. Give it two axes.")
    if max(matrix.shape) > _MAX_AXIS:
        raise ArgumentError(
            f"gemm: {matrix.name} has shape {matrix.shape}, but an axis can be at most "
            f"{_MAX_AXIS} long. Multiply it in slices."
        )


def _new_like(array: Any, shape: tuple[int, int], dtype: np.dtype[Any], device: str) -> Any:
    if device == "cpu":
        return np.empty_like(array, order="C", shape=shape)
    if library_of(array) is TORCH:
        return array.detach().new_empty(shape)
    import cupy

    return cupy.empty(shape, dtype)


def _with_numpy(
    a: Any, b: Any, out: Any, alpha: float, beta: float, transpose_a: bool, transpose_b: bool
) -> None:
    with np.errstate(all="ignore"):  # as on a GPU
        _scale(out, beta)
        if alpha:
            out += alpha * ((a.T if transpose_a else a) @ (b.T if transpose_b else b))


def _with_cublas(
    a: Any, b: Any, out: Any, alpha: float, beta: float, transpose_a: bool, transpose_b: bool
) -> None:
    import cupy
    from cupy.cublas import gemm

    a, b, target = (cupy.asarray(x.detach() if library_of(x) is TORCH else x) for x in (a, b, out))
    if not alpha:  # which covers an empty inner axis, whose leading dimension cuBLAS refuses
        _scale(target, beta)
        return
    modes = ("T" if transposed else "N" for transposed in (transpose_a, transpose_b))
    gemm(*modes, a, b, target, alpha, beta)


def _scale(out: Any, beta: float) -> None:
    if beta:
        out *= beta
    else:
        out.fill(0)
