"""What the guard notices of a function's Python state, with no runtime and no PyTorch."""

import collections
import dataclasses
import functools
import gc
import logging
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest

from aiogpu._capture.guard.guard import Guard
from aiogpu._capture.guard.state import Arrays
from aiogpu._libraries.cpu_array import CpuArray

GAIN = 1.0
REQUESTS = 0
store = types.ModuleType("store")


def array(size=4):
    return CpuArray(np.ones(size, "f4"))


def learned(function, *args):
    guard = Guard(function, Arrays(CpuArray, "cpu"))
    guard.learn(lambda: guard.call(function, *args or [array()]))
    return guard


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0


class Base:
    shift = 0.0

    def helper(self, x):
        return x + self.shift


class Model(Base):
    def __init__(self):
        self.weights, self.flag, self.mode, self.gain_a = array(), True, "a", 1.0
        self.layers, self.hooks, self.options = (
            [array(), array()],
            {},
            {"scale": 1.0, "size": (1, 2)},
        )
        self.host, self.scalar, self.slotted = np.ones(3), np.float32(1), Slotted()
        self.active, self.recent = {"a"}, collections.deque([1.0])
        self.inner = types.SimpleNamespace(value=1.0, gain_a=1.0)
        self.requests = self.count = 0

    @property
    def doubled(self):
        return 2 * self.inner.value

    def __call__(self, x):
        for layer in self.layers:
            x = x * layer
        for hook in self.hooks.values():
            x = hook(x)
        x = x * self.options["scale"] * self.options["size"][0] * self.options.get("more", 1)
        x = x * float(self.host[0]) * self.scalar * self.slotted.scale * self.doubled * GAIN
        x = x * getattr(self, "later", 1) * getattr(self.inner, f"gain_{self.mode}")
        x = x * len(self.active) * self.recent[0] * store.scale * "aa".count("a")
        return self.helper(x * self.weights) if self.flag else x


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(store, "scale", 1.0, raising=False)
    monkeypatch.setattr(Base, "shift", 0.0)
    monkeypatch.setattr(Base, "helper", Base.helper)
    monkeypatch.setitem(globals(), "GAIN", 1.0)
    return Model()


@pytest.mark.parametrize(
    ("change", "path"),
    [
        ("m.flag = False", "Model.flag"),
        ("m.weights = array()", "Model.weights"),
        ("del m.flag", "Model.flag"),
        ("m.shift = 1.0", "Model.shift"),
        ("m.later = 2", "Model.later"),
        ("m.helper = abs", "Model.helper"),
        ("Base.shift = 1.0", "Base.shift"),
        ("Base.shift = -0.0", "Base.shift"),
        ("Base.helper = abs", "Base.helper"),
        ("m.layers[1] = array()", "Model.layers[1]"),
        ("m.layers.append(array())", "Model.layers[2]"),
        ("m.hooks[7] = abs", "Model.hooks[7]"),
        ("m.options['scale'] = 2.0", "Model.options['scale']"),
        ("m.options['scale'] = 1", "Model.options['scale']"),
        ("m.options['more'] = 2", "Model.options['more']"),
        ("m.options = dict(m.options)", "Model.options"),
        ("m.host[0] = 2", "Model.host"),
        ("m.scalar = np.float32(2)", "Model.scalar"),
        ("m.slotted.scale = 2.0", "Model.slotted.scale"),
        ("m.inner.value = 2.0", "Model.inner.value"),
        ("m.inner.gain_a = 2.0", "Model.inner.gain_a"),
        ("m.active.add('b')", "Model.active['b']"),
        ("m.recent[0] = 2.0", "Model.recent[0]"),
        ("store.scale = 2.0", "store.scale"),
        ("global GAIN; GAIN = 2.0", f"{__name__}.GAIN"),
    ],
)
def test_a_change_is_noticed_once_and_named(model, change, path):
    guard = learned(model)
    assert guard.look() == 0
    exec(change, globals(), {"m": model})
    assert (guard.look(), guard.look(), guard.cause) == (1, 1, path)


@pytest.mark.parametrize(
    "change",
    [
        "m.requests += 1",
        "m.count += 1",
        "m.note = 'new'",
        "global REQUESTS; REQUESTS += 1",
        "store.other = 1",
        "m.flag = True",
        "m.options['scale'] = float('1')",
        "m.options['size'] = tuple([1, 2])",
        "m.scalar = np.float32(1)",
        "m.host[0] = 1",
        "m.flag = False; m.flag = True",
    ],
)
def test_other_changes_and_equal_values_do_not_count(model, change):
    guard = learned(model)
    exec(change, globals(), {"m": model})
    assert guard.look() == 0, guard.cause


def test_a_change_is_noticed_after_python_has_specialized_the_code_that_makes_it(model):
    def set_value(inner, value):
        inner.flag = value

    for _ in range(100):
        set_value(Model(), True)
    guard = learned(model)
    for count in range(1, 100):
        set_value(model, count + 1)
        assert guard.look() == count


def test_closures_defaults_partials_and_cached_loaders_are_followed():
    scale, first, second = 1.0, array(), array()
    load = functools.cache(lambda: {"table": array()})

    def function(bound, x, default=first):
        return x * scale * bound * default * load()["table"]

    guard = learned(functools.partial(function, second))
    assert {id(each.array) for each in guard.arrays} == {id(first), id(second), id(load()["table"])}
    scale = 2.0
    assert (guard.look(), guard.cause) == (1, "scale")
    load.cache_clear()
    assert guard.look() == 2


def test_the_arrays_are_listed_by_path(model):
    paths = {each.path: each.array for each in learned(model).arrays}
    assert paths.keys() == {"Model.weights", "Model.layers[0]", "Model.layers[1]"}
    assert paths["Model.weights"] is model.weights


class Busy:
    def __init__(self):
        self.calls, self.total, self.last, self.scale = 0, 0, 0.0, None
        self.timings, self.stats = [], {"calls": 0, "gain": 1.0}

    def __call__(self, x, meanwhile=lambda: None):
        self.last = time.perf_counter()
        if self.scale is None:
            self.scale = 1.0
        self.calls += 1
        self.total = self.total + 1
        self.stats["calls"] += 1
        if self.calls % 2:
            logging.getLogger(__name__).warning("call %d", self.calls)
        self.timings.append(time.perf_counter() - self.last)
        meanwhile()
        self.output = x * self.scale * self.stats["gain"]
        return self.output


def test_the_functions_own_counters_and_logs_do_not_count():
    guard = learned(busy := Busy())
    for _ in range(3):
        guard.call(busy, array())
        logging.getLogger(__name__).warning("a request")
    busy.calls = 0
    busy.timings.clear()
    assert guard.look() == 0, guard.cause


@pytest.mark.parametrize(
    ("change", "path"),
    [("b.scale = 2.0", "Busy.scale"), ("b.stats['gain'] = 2.0", "Busy.stats['gain']")],
)
def test_another_threads_change_during_a_call_counts(change, path):
    guard = learned(busy := Busy())
    other = threading.Thread(target=exec, args=(change, {"b": busy}))
    guard.call(busy, array(), lambda: (other.start(), other.join()))
    assert (guard.look(), guard.cause) == (1, path)


class Tables:
    def __init__(self):
        self.tables, self.length, self.table = {}, None, None

    def __call__(self, x):
        if len(x) not in self.tables:
            self.tables[len(x)] = array(len(x))
        if self.length != len(x):
            self.length, self.table = len(x), array(len(x))
        return x * self.tables[len(x)] * self.table


def test_tables_for_other_shapes_do_not_count_but_are_then_guarded():
    guard = learned(tables := Tables())
    guard.call(tables, array(8))
    guard.follow(lambda: guard.call(tables, array(8)))
    assert guard.look() == 0, guard.cause
    assert "Tables.tables[8]" in [each.path for each in guard.arrays]
    tables.tables[8] = array(8)
    assert (guard.look(), guard.cause) == (1, "Tables.tables[8]")


class Growing:
    def __init__(self):
        self.keys, self.parts, self.hidden = array(), [], array()

    def concatenates(self, x):
        self.keys = np.concatenate([self.keys, x])
        return self.keys.sum()

    def appends(self, x):
        self.parts.append(x + 1)
        return np.concatenate(self.parts).sum()

    def recurs(self, x):
        self.hidden = self.hidden + x
        return self.hidden


@pytest.mark.parametrize(
    ("method", "path"), [("concatenates", "keys"), ("appends", "parts"), ("recurs", "hidden")]
)
def test_a_function_that_replaces_its_arrays_is_found_out(method, path):
    assert learned(getattr(Growing(), method)).carried.startswith(f"self.{path}")


def test_an_object_that_keeps_the_guard_of_its_own_method_is_collected(model):
    owner = Model()
    owner.guard, alive = learned(owner.__call__), weakref.ref(owner)
    del owner
    gc.collect()
    assert alive() is None


def test_guards_of_one_object_are_independent(model):
    kept, dropped = learned(model), learned(model)
    del dropped
    gc.collect()
    model.flag = False
    assert kept.look() == 1


def test_the_threads_own_profiler_is_put_back(model):
    def profiler(*_):
        pass

    sys.setprofile(profiler)
    try:
        learned(model)
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)
