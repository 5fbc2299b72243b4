"""Random signatures and random calls. Each caller must get what the plain function gives it.

All values are small whole numbers, so every sum is exact in any order and on any device.
"""

import contextlib
import random
from dataclasses import dataclass

import anyio
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.capturing import row_sums
from support.tasks import in_tasks

import aiogpu

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

DTYPES = ["f4", "f4", "f8", "i1", "u1", "i2", "i4", "i8"]
CLIENTS, CALLS = 8, 10
FIXED_WIDTH = 9  # also one of the lengths, so that such an axis could be taken for a padded one


def row_totals(x):
    while x.ndim > 1:
        x = x.sum(1)
    return x


def widened(x):
    repeat = getattr(type(x), "repeat_interleave", None)  # PyTorch's name for it
    column = row_totals(x)[:, None]
    return repeat(column, FIXED_WIDTH, 1) if repeat else column.repeat(FIXED_WIDTH, 1)


# Ways to make a result from an argument `x` and all the arguments, with the least rank of `x`.
RESULTS = {
    "same": (1, lambda x, _: x),
    "affine": (1, lambda x, _: x * 2 + 1),
    "totals of all": (1, lambda _, every: sum(map(row_totals, every))),
    "fixed width": (1, lambda x, _: widened(x)),
    "sum": (2, lambda x, _: x.sum(1)),
    "first": (2, lambda x, _: x[:, 0]),
    "plus a total": (2, lambda x, every: row_totals(every[0])[(..., *[None] * (x.ndim - 1))] + x),
    "every other": (3, lambda x, _: x[..., ::2]),
}


@dataclass(frozen=True)
class Result:
    kind: str
    argument: int


@dataclass
class Signature:
    dtypes: list
    variants: list
    """Shapes for the arguments, the examples' first. A call has its own rows and length."""
    results: object
    options: dict
    totals: tuple = ()
    """If its rows are packed."""

    async def capture(self, gpu, examples):
        if not self.totals:
            return await gpu.capture(self.function, *examples, **self.options)
        axis = aiogpu.Axis(*self.totals, packed=True, longest=self.options["lengths"][-1])
        return await gpu.capture(
            self.packed_function, *examples, **self.options | {"lengths": axis}
        )

    def packed_function(self, *arguments, packing):
        """An argument of rank 1 is by row, and the others have lost their axis of rows."""
        by_row = [len(shape) == 1 for shape in self.variants[0]]
        sums = [
            x if is_one else row_sums(x, packing)
            for x, is_one in zip(arguments, by_row, strict=True)
        ]

        def compute(result):
            x, own = arguments[result.argument], sums[result.argument]
            if result.kind == "first":
                return x[packing.offsets[:-1].clip(0, len(x) - 1)]
            if result.kind == "plus a total":
                return row_totals(sums[0])[packing.row_ids][(..., *[None] * (x.ndim - 1))] + x
            is_by_position = result.kind in ("same", "affine", "every other")
            return (
                own
                if result.kind == "sum"
                else RESULTS[result.kind][1](x if is_by_position else own, sums)
            )

        return mapped(compute, self.results)

    def function(self, *arguments):
        def compute(result):
            return RESULTS[result.kind][1](arguments[result.argument], arguments)

        return mapped(compute, self.results)

    def draw_arguments(self, choose, variant, rows):
        lengths = self.options["lengths"]
        length = lengths and choose.choice([1, *lengths, choose.randint(1, lengths[-1])])
        values = np.random.default_rng(choose.getrandbits(32))
        arguments = []
        for dtype, shape in zip(self.dtypes, map(list, self.variants[variant]), strict=True):
            if self.options["max_batch"]:
                shape[0] = rows
            if lengths and len(shape) > 1:
                shape[1] = length
            arguments.append(values.integers(1, 60, shape).astype(dtype))
        return arguments


def draw_signature(choose):
    ranks = [choose.randint(1, 4) for _ in range(choose.randint(1, 3))]
    all_lengths = [None, None, (9,), (4, 9), (2, 9, 32)]
    options = {
        "max_batch": choose.choice([None, 1, 3, 6, 6, 17]),
        "lengths": choose.choice(all_lengths) if max(ranks) > 1 else None,
        "copies": choose.choice([None, 1, 2, 3]),
        "eager": choose.random() < 0.3,
    }
    variants = [
        [(rows, *(choose.randint(1, 4) for _ in range(rank - 1))) for rank in ranks]
        for rows in choose.sample(range(1, 6), 3)
    ]

    def draw_results(depth):
        container = choose.choice([None, tuple, list, dict]) if depth else None
        if container is None:
            argument = choose.randrange(len(ranks))
            kinds = [kind for kind, (least, _) in RESULTS.items() if least <= ranks[argument]]
            return Result(choose.choice(kinds), argument)
        parts = [draw_results(depth - 1) for _ in range(choose.randint(1, 3))]
        return dict(zip("zyx", parts, strict=False)) if container is dict else container(parts)

    signature = Signature(choose.choices(DTYPES, k=len(ranks)), variants, draw_results(2), options)
    if options["lengths"] and options["max_batch"] and choose.random() < 0.6:
        signature.totals = choose.choice([(32,), (5, 40), (1, 16, 33, 200)])
    return signature


def mapped(function, tree):
    if isinstance(tree, dict):
        return {key: mapped(function, each) for key, each in tree.items()}
    if isinstance(tree, tuple | list):
        return type(tree)(mapped(function, each) for each in tree)
    return function(tree)


def leaves(tree):
    found = []
    mapped(found.append, tree)
    return found


def strided(choose, x):
    return choose.choice([np.asfortranarray(x), x.repeat(2, -1)[..., ::2], x[::-1].copy()[::-1]])


async def check_random_calls(gpu, seed, torch=None):
    choose = random.Random(seed)
    signature = draw_signature(choose)
    print(signature)
    takes_tensors = torch is not None and choose.random() < 0.75
    in_its_library = torch.from_numpy if takes_tensors else np.asarray
    examples = signature.draw_arguments(choose, variant=0, rows=choose.randint(1, 3))
    captured = await signature.capture(gpu, list(map(in_its_library, examples)))
    host_forms = ["packed", "packed", "strided"]
    forms = [*host_forms, "device", *(["tensor", "host tensor"] if torch else [])]
    answered = []

    async def in_form(choose, form, x):
        if form == "device":
            return await gpu.upload(x)
        if "tensor" in form:
            return torch.tensor(x, device=gpu.device if form == "tensor" else "cpu")
        return strided(choose, x) if form == "strided" else x.copy()

    async def client(index):
        choose = random.Random(f"{seed} {index}")
        for _ in range(CALLS):
            variant = choose.choice([0, 0, 0, 0, 1, 2])
            arguments = signature.draw_arguments(choose, variant, choose.choice([1, 1, 2, 5, 19]))
            chosen = choose.choices(choose.choice([["packed"], forms]), k=len(arguments))
            given = [await in_form(choose, *each) for each in zip(chosen, arguments, strict=True)]
            options = choose.choice([{}, {}, {"priority": "high"}, {"priority": "low"}])
            with aiogpu.tag(f"tenant {index % 2}") if index % 3 else contextlib.nullcontext():
                future = captured(*given, **options)
            if choose.random() < 0.2:
                await anyio.sleep(choose.choice([0, 0.0002]))
                future.cancel()
            else:
                answered.append((arguments, chosen, await future))

    await in_tasks(client, CLIENTS)
    await captured.aclose()

    # Only now, so that a result which a later call or the close has changed is found too.
    assert len(answered) > CLIENTS * CALLS / 2
    for arguments, chosen, results in answered:
        wanted = signature.function(*map(in_its_library, arguments))
        assert repr(mapped(lambda _: ..., results)) == repr(mapped(lambda _: ..., wanted))
        for found, plain in zip(leaves(results), leaves(wanted), strict=True):
            if {*chosen} <= {*host_forms}:
                assert type(found) is np.ndarray
            elif torch is not None and isinstance(found, torch.Tensor):
                found = found.cpu().numpy()
            elif type(found) is not np.ndarray:
                found = await gpu.download(found)
            assert_array_equal(found, np.asarray(plain), strict=True, err_msg=str(chosen))
    assert sum(each.failures for each in gpu.stats().kernels.values()) == 0


@pytest.mark.parametrize("seed", range(36))
async def test_each_caller_gets_what_the_plain_function_gives(gpu, busy, seed):
    await check_random_calls(gpu, seed)


@pytest.mark.parametrize("seed", range(100, 118))
async def test_so_it_is_with_tensors(gpu, busy, torch, seed):
    await check_random_calls(gpu, seed, torch)
