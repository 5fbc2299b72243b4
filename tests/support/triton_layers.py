"""A transformer's kernels, written and decorated as Triton's users do."""

import triton
import triton.language as tl


@triton.jit
def softmax(
    out, x, out_stride, x_stride, rows, columns, BLOCK: tl.constexpr, num_stages: tl.constexpr
):
    """Each program takes several rows."""
    at = tl.arange(0, BLOCK)
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=num_stages):
        values = tl.load(x + row * x_stride + at, at < columns, other=-float("inf"))
        weights = tl.exp(values - tl.max(values, 0))
        tl.store(out + row * out_stride + at, weights / tl.sum(weights, 0), at < columns)


@triton.heuristics({
    "BLOCK": lambda args: triton.next_power_of_2(args["columns"]),
    "HAS_BIAS": lambda args: args["bias"] is not None,
    "num_warps": lambda args: 8 if args["x"].shape[1] > 512 else 2,
})  # fmt: skip
@triton.jit
def layer_norm(
    x, out, gain, bias, stride, columns, eps, BLOCK: tl.constexpr, HAS_BIAS: tl.constexpr
):
    at, row = tl.arange(0, BLOCK), tl.program_id(0)
    inside = at < columns
    values = tl.load(x + row * stride + at, inside, other=0).to(tl.float32)
    centred = tl.where(inside, values - tl.sum(values, 0) / columns, 0)
    result = centred * tl.rsqrt(tl.sum(centred * centred, 0) / columns + eps)
    result *= tl.load(gain + at, inside)
    if HAS_BIAS:
        result += tl.load(bias + at, inside)
    tl.store(out + row * columns + at, result, inside)


@triton.autotune(
    [
        triton.Config({"ROWS": 128, "COLUMNS": 128, "DEPTH": 64}, num_warps=8),
        triton.Config({"ROWS": 32, "COLUMNS": 64, "DEPTH": 32}, num_warps=2, num_stages=5),
    ],
    key=["m", "n", "k"],
)
@triton.heuristics({"WHOLE": lambda args: args["k"] % args["DEPTH"] == 0})
@triton.jit
def add_product(
    a, b, c, m, n, k, a_row, a_column, b_row, b_column, c_row, c_column, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, WHOLE: tl.constexpr,
):  # fmt: skip
    """c += activation(a @ b), so a trial on the real `c` would show."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inner = tl.arange(0, DEPTH)
    a += rows % m * a_row + inner[None, :] * a_column
    b += inner[:, None] * b_row + columns % n * b_column
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, k, DEPTH):
        if WHOLE:
            left, right = tl.load(a), tl.load(b)
        else:
            left = tl.load(a, inner[None, :] < k - start, other=0)
            right = tl.load(b, inner[:, None] < k - start, other=0)
        total = tl.dot(left, right, total)
        a += DEPTH * a_column
        b += DEPTH * b_row
    if ACTIVATION == "relu":
        total = tl.maximum(total, 0)
    c += rows * c_row + columns * c_column
    inside = (rows < m) & (columns < n)
    tl.store(c, tl.load(c, inside) + total, inside)


def _no_taller_than_the_sequence(configs, named, **keywords):
    return [each for each in configs if each.kwargs["TILE"] <= keywords["length"]]


@triton.autotune(
    [triton.Config({"TILE": tile}, num_stages=2) for tile in (32, 64, 256)],
    key=["length", "WIDTH"],
    prune_configs_by={"early_config_prune": _no_taller_than_the_sequence},
)
@triton.jit
def attention(q, k, v, out, scale, length, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """Causal, with a running softmax. Each array is (heads, length, WIDTH)."""
    head, first = tl.program_id(1) * length * WIDTH, tl.program_id(0) * TILE
    tile = head + tl.arange(0, TILE)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    query, keys, values = tl.load(q + tile + first * WIDTH), k + tile, v + tile
    peak, total = tl.full((TILE,), -float("inf"), tl.float32), tl.zeros((TILE,), tl.float32)
    mixed, at = tl.zeros((TILE, WIDTH), tl.float32), tl.arange(0, TILE)
    for start in range(0, first + TILE, TILE):
        scores = tl.dot(query, tl.load(keys).T) * scale
        scores = tl.where(first + at[:, None] >= start + at[None, :], scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        mixed = tl.dot(weights.to(query.dtype), tl.load(values), mixed * decay[:, None])
        peak, total = higher, total * decay + tl.sum(weights, 1)
        keys, values = keys + TILE * WIDTH, values + TILE * WIDTH
    tl.store(out + tile + first * WIDTH, (mixed / total[:, None]).to(query.dtype))
