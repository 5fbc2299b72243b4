"""Which of a batch's host arrays are compared with each other."""

import itertools

import numpy as np
import pytest

from aiogpu._libraries.host import describe_numpy
from aiogpu._work.aliasing import suspects


def pairs(views):
    found = suspects([(describe_numpy(view), writes) for view, writes in views])
    return [tuple(sorted(pair)) for pair in found]


def random_view(rng, memory):
    shape = [(24, 20), (4, 6, 20), (8, 3, 20), (480,), (16, 30)][rng.integers(5)]
    cuts = []
    for length in shape:
        start, step = int(rng.integers(length)), int(rng.choice([1, 1, 2, 3, -1, -2]))
        cuts.append(slice(start, max(start + step * int(rng.integers(1, 7)), 0) or None, step))
    view = memory.reshape(shape)[tuple(cuts)]
    return view.T if rng.random() < 0.3 else view


def test_no_overlap_with_a_written_array_is_missed():
    memory, overlaps = np.zeros(480, "i4"), 0
    for seed in range(500):
        rng = np.random.default_rng(seed)
        views = [(random_view(rng, memory), rng.random() < 0.5) for _ in range(rng.integers(2, 8))]
        found = pairs(views)
        for (i, (a, a_writes)), (j, (b, b_writes)) in itertools.combinations(enumerate(views), 2):
            if (a_writes or b_writes) and np.shares_memory(a, b):
                overlaps += 1
                assert (i, j) in found, seed
    assert overlaps > 100


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda n: [np.zeros((4, 2))[:, 0] for _ in range(n)], id="separate tables"),
        pytest.param(lambda n: list(np.zeros((4, n)).T), id="columns"),
        pytest.param(lambda n: list(np.zeros((4, 6, n))[::2, 1::2].T), id="channels"),
        pytest.param(
            lambda n: [
                tile
                for band in np.split(np.zeros((40, n // 5)), 10)
                for tile in np.hsplit(band, 100)
            ],
            id="tiles",
        ),
    ],
)
def test_views_that_are_apart_are_not_compared(make):
    assert pairs([(view, True) for view in make(1000)]) == []


def test_readers_that_overlap_are_not_compared():
    table = np.zeros((1004, 2))
    windows = [(table[i : i + 4, 0], False) for i in range(1000)]
    assert pairs([*windows, (table[:, 1], True)]) == []


def test_one_odd_view_costs_one_comparison_with_each_other():
    table = np.zeros((4, 1004))
    views = [*table.T[4:], table.reshape(-1)[::1005]]
    assert len(pairs([(view, True) for view in views])) == 1000
    views = [*table.T[::2], table[0, 1::2]]
    assert len(pairs([(view, True) for view in views])) <= len(views)
