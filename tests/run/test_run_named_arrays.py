"""`run` is ordered by the device arrays that its function plainly names."""

import functools
import types

import numpy as np
import pytest
from support.holding import hold, stays_queued

pytestmark = pytest.mark.anyio
TABLE = None


def first_of_global():
    return TABLE[:1].copy()


class Holder:
    def __init__(self, table):
        self.table = table

    def first(self):
        return self.table[:1].copy()


def decorated(function):
    return lambda: function()


def ways_to_name(table):
    inner, items = types.SimpleNamespace(table=table), {"tables": [table]}
    return {
        "closure": lambda: table[:1].copy(),
        "global": first_of_global,
        "helper": lambda: first_of_global(),
        "default": lambda own=table: own[:1].copy(),
        "partial": functools.partial(lambda own: own[:1].copy(), table),
        "method": Holder(table).first,
        "attribute": lambda: inner.table[:1].copy(),
        "item": lambda: items["tables"][0][:1].copy(),
        "decorated": decorated(lambda: table[:1].copy()),
    }


@pytest.mark.parametrize("way", ways_to_name(np.zeros(1)))
async def test_it_runs_between_the_work_before_and_after(gpu, latch, monkeypatch, way):
    table = await gpu.zeros(1)
    monkeypatch.setitem(globals(), "TABLE", table)
    await hold(latch, writes=[table])
    gpu.fill(table, 1)
    reading = gpu.run(ways_to_name(table)[way])
    gpu.fill(table, 2)
    assert await stays_queued(gpu, reading)
    latch.release()
    assert (await gpu.download(await reading)).tolist() == [1]


async def test_an_array_that_it_does_not_name_holds_nothing_up(gpu, latch):
    inner = types.SimpleNamespace(held=await gpu.zeros(1), free=await gpu.zeros(1))
    await hold(latch, writes=[inner.held])
    assert await gpu.run(lambda: inner.free.shape) == (1,)


async def test_its_failure_spoils_no_array_that_it_only_names(gpu):
    table = await gpu.zeros(1)
    failing, reading = gpu.run(lambda: table.reshape(5)), gpu.download(table)
    assert (await reading).tolist() == [0]
    with pytest.raises(ValueError, match="reshape"):
        await failing
