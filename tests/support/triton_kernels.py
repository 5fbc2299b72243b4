"""Triton kernels, which must be defined in a file. Importing this needs no PyTorch and no GPU."""

import triton
import triton.language as tl


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr = 128):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


@triton.jit
def gather(x, step, out, n, bias=None):
    i = tl.arange(0, 64)
    value = tl.load(x + i * step, i < n)
    if bias is not None:
        value += tl.load(bias)
    tl.store(out + i, value, i < n)


@triton.jit
def put(out, value):
    tl.store(out, value)


@triton.jit
def put_constant(out, VALUE: tl.constexpr):
    tl.store(out, VALUE)


@triton.jit(do_not_specialize=["loose"], do_not_specialize_on_alignment=["unaligned"])
def annotated(out, x: tl.const, loose, unaligned, wide: tl.int64, half: tl.float16, flag):
    tl.store(out, tl.load(x) + loose + unaligned + wide + half + flag)


@triton.jit
def add_pair(pair, out):
    tl.store(out, tl.load(pair[0]) + pair[1][0] * pair[1][1])


@triton.jit
def applied(x, FUNCTION: tl.constexpr):
    tl.store(x, FUNCTION(tl.load(x)))


def adder(amount):
    amount = tl.constexpr(amount)

    @triton.jit
    def plus(value):
        return value + amount

    return plus


@triton.jit
def matmul(a, b, c, n, TILE: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inner = tl.arange(0, TILE)
    left, right = a + rows[:, None] * n + inner[None, :], b + inner[:, None] * n + columns[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for _ in range(0, n, TILE):
        total += tl.dot(tl.load(left), tl.load(right))
        left += TILE
        right += TILE * n
    tl.store(c + rows[:, None] * n + columns[None, :], total)


@triton.jit(noinline=True)
def _store_one(pointer):
    tl.store(pointer, 1)


@triton.jit
def writes_every_way(
    read, looped_read, atomic, swapped, first, second, carried, later, cast, called, block, spun, n
):
    total = tl.load(read)
    tl.atomic_add(atomic, 1)
    tl.atomic_cas(swapped, 0, 1)
    if n > 5:
        total += tl.load(read + 1)
        chosen = first + total
    else:
        chosen = second
    tl.store(chosen, 1)
    for _ in range(n):
        total += tl.load(looped_read)
        looped_read += 1
        tl.store(carried, total)
        carried = later + total
    tl.store(cast.to(tl.int64).to(tl.pointer_type(tl.int32)), 1)
    _store_one(called)
    tl.store(block + tl.arange(0, 16), 0)
    while tl.load(spun) > 0:
        spun += 1
    tl.store(spun, 1)


@triton.jit
def copy_by_block_pointers(x, out, n):
    source = tl.make_block_ptr(x, (n,), (1,), (0,), (16,), (0,))
    target = tl.make_block_ptr(out, (n,), (1,), (0,), (16,), (0,))
    for _ in range(0, n, 16):
        tl.store(target, tl.load(source))
        source, target = tl.advance(source, (16,)), tl.advance(target, (16,))


@triton.jit
def add_through_table(table, BLOCK: tl.constexpr):
    tl.atomic_add(tl.load(table).to(tl.pointer_type(tl.int32)), 1)


@triton.jit
def accumulate(x, index, out, n, BLOCK: tl.constexpr, REPEAT: tl.constexpr = 1):
    """Each run changes `out`, and a wrong `index` faults the device."""
    tl.static_assert(BLOCK != 16)
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + tl.load(index + i, i < n, other=0), i < n)
    for _ in range(REPEAT):
        value = tl.maximum(value, tl.load(x, volatile=True))
    tl.store(out + i, tl.load(out + i, i < n) + value, i < n)


@triton.jit
def meet(arrived, out):
    """Ends only if all programs are resident at once, or after a while."""
    tl.atomic_add(arrived, 1)
    tries = 0
    while (tl.atomic_add(arrived, 0) < tl.num_programs(0)) & (tries < 1000000):
        tries += 1
    tl.store(out + tl.program_id(0), tl.atomic_add(arrived, 0))


@triton.jit
def with_descriptor(x):
    tile = tl.make_tensor_descriptor(x, [64, 64], [64, 1], [16, 16])
    tile.store([0, 0], tile.load([16, 0]))


@triton.jit
def broken(x):
    tl.store(x, tl.arange(0, 3))


SCALE = tl.constexpr(2)


@triton.jit
def scaled(x):
    tl.store(x, tl.load(x) * SCALE)


def fresh(function):
    """A kernel of the same code that nothing has launched."""
    return triton.jit(function.fn)


def blocks_for(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)
