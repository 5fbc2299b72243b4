"""Loading, globals, unloading and reloading, on each device."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from aiogpu._devices.library import Library
from aiogpu._devices.unloader import unload_when_dropped
from aiogpu._errors import ArgumentError, CompileError
from aiogpu._program.module import Module

DEADLINE = 60
FILL = "template <int N> __global__ void fill(int* out) { static_assert(N > 0); *out = N; }\n"
COUNT = "__device__ int calls;\n__global__ void count(int* out) { *out = ++calls; }\n"


def constant(number):
    return f"__global__ void get(int* out) {{ *out = {number}; }}\n"


def test_a_hundred_threads_cause_one_load(rig):
    kernel = Module(constant(1))["get"]
    with ThreadPoolExecutor(100) as pool:
        functions = set(pool.map(rig.library.function, [kernel] * 100))
    assert (len(functions), rig.loads, rig.answer(kernel)) == (1, [("get",)], 1)


def test_an_error_has_the_users_own_file_and_line(rig, tmp_path):
    path = tmp_path / 'my "é" file.cu'
    path.write_text("\n\n__global__ void get(int* out) { *out = nowhere; }\n")
    with pytest.raises(CompileError) as caught:
        rig.library.load(Module.from_file(path))
    assert any(f"file.cu{line}" in caught.value.log for line in ("(3)", ":3:"))
    assert "nowhere" in caught.value.log


def test_a_failed_load_can_be_tried_again(rig):
    def fail():
        raise CompileError("no memory")

    kernel = Module(constant(1))["get"]
    rig.before_load = fail
    with pytest.raises(CompileError, match="no memory"):
        rig.library.function(kernel)
    rig.before_load = lambda: None
    assert rig.answer(kernel) == 1


def test_instances_load_early_or_late(rig):
    module = Module(FILL + constant(1))
    early = module["fill<2>"]
    assert rig.library.load(module) == [module["get"], early]
    assert [rig.answer(early), rig.answer(module["fill<3>"])] == [2, 3]
    assert rig.loads == [("get", "fill<2>"), ("fill<3>",)]


def test_bad_names_spoil_no_others(rig):
    module = Module(FILL + "#ifdef NEVER\n__global__ void absent() {}\n#endif\n" + constant(1))
    good, bad_body, bad_argument = module["fill<2>"], module["fill<0>"], module["fill<nothing>"]
    assert [rig.answer(module["get"]), rig.answer(good)] == [1, 2]
    for kernel, cause in ((bad_body, "static.assert"), (bad_argument, "nothing")):
        with pytest.raises(CompileError, match=cause):
            rig.library.function(kernel)
    assert list(module) == ["get", "fill<2>"]
    rig.library.prepare_reload(module, None).swap()
    assert [kernel.name for kernel in rig.library.load(module)] == [*module] == ["get", "fill<2>"]


def test_a_name_that_a_macro_makes_is_resolved_by_the_compiler(rig):
    module = Module("#define MAKE(n) __global__ void get_##n(int* out) { *out = n; }\nMAKE(4)\n")
    made, mistyped = module["get_4"], module["get_5"]
    assert rig.answer(made) == 4
    with pytest.raises(KeyError, match="Did you mean 'get_4'"):
        rig.library.function(mistyped)


def test_equal_sources_have_their_own_globals(rig):
    first, second = Module(COUNT)["count"], Module(COUNT)["count"]
    assert [rig.answer(first), rig.answer(first), rig.answer(second)] == [1, 2, 1]


def test_a_symbol_is_the_memory_that_kernels_use(rig):
    module = Module(
        "namespace ns { __constant__ int table[3]; }\n"
        "__global__ void where(const int** out) { *out = ns::table; }\n"
        "__device__ int calls;\n"
        "__global__ void find(int** out) { *out = &calls; }\n"
    )
    address = np.zeros(1, np.uint64)
    rig.run(rig.library.function(module["find"]), address)
    assert rig.library.symbol(module, "calls")[:2] == (address[0], 4)
    assert rig.library.symbol(module, "ns::table")[1] == 12
    with pytest.raises(ArgumentError, match="Did you mean 'ns::table'"):
        rig.library.symbol(module, "table")


def test_a_late_instance_never_splits_the_globals(rig):
    module = Module(COUNT + "template <int N> __global__ void add(int* out) { *out = calls += N; }")
    rig.library.load(module)
    assert [rig.answer(module["add<10>"]), rig.answer(module["count"])] == [10, 11]
    with pytest.raises(CompileError, match="would reset its globals"):
        rig.library.function(module["add<20>"])
    assert rig.answer(module["count"]) == 12
    rig.library.prepare_reload(module, None).swap()
    assert rig.answer(module["add<20>"]) == 20


@pytest.mark.parametrize("everything", [False, True])
def test_unloading_spares_work_in_flight(rig, everything):
    module = Module(COUNT)
    kernel = module["count"]
    old, plans = rig.library.function(kernel), kernel._plans
    assert rig.answer(kernel) == 1
    rig.library.unload(None if everything else module)
    assert kernel._plans is not plans
    assert rig.answer(kernel) == 1
    out = np.zeros(1, np.int32)
    rig.run(old, out)
    assert out[0] == 2


def test_a_collected_module_releases_its_code(rig):
    module = Module(constant(1))
    function = rig.library.function(module["get"])
    owner = weakref.ref(function.owner)
    del module
    gc.collect()
    assert owner() is not None
    del function
    gc.collect()
    assert owner() is None


def test_the_unload_runs_on_another_thread():
    owner, done, threads = threading.Event(), threading.Event(), []
    unload_when_dropped(owner, lambda: (threads.append(threading.current_thread()), done.set()))
    del owner
    assert done.wait(DEADLINE)
    assert threads != [threading.current_thread()]


def test_old_code_serves_until_a_reload_is_ready(rig):
    module = Module(constant(1))
    kernel, other_device = module["get"], Library(rig)
    old_elsewhere = other_device.function(kernel)
    assert rig.answer(kernel) == 1
    compiling, proceed, plans = threading.Event(), threading.Event(), kernel._plans
    rig.before_load = lambda: (compiling.set(), proceed.wait(DEADLINE))
    with ThreadPoolExecutor(1) as pool:
        reloading = pool.submit(lambda: rig.library.prepare_reload(module, constant(2)).swap())
        assert compiling.wait(DEADLINE)
        assert (rig.answer(kernel), kernel._plans is plans) == (1, True)
        proceed.set()
        reloading.result()
    assert (rig.answer(kernel), kernel._plans is plans) == (2, False)
    assert other_device.function(kernel) is not old_elsewhere


@pytest.mark.parametrize(
    "edit", [constant("oops") + FILL, "", constant(2) + FILL.replace("N > 0", "N > 5")]
)
@pytest.mark.slow
def test_a_broken_edit_leaves_the_old_code(rig, edit):
    module = Module(constant(1) + FILL)
    kernels = module["get"], module["fill<2>"]
    assert [*map(rig.answer, kernels)] == [1, 2]
    with pytest.raises(CompileError):
        rig.library.prepare_reload(module, edit).swap()
    assert [*map(rig.answer, kernels)] == [1, 2]


@pytest.mark.parametrize("include", ['#include "n.h"', '#define H "n.h"\n#include H'])
def test_a_reload_and_the_cache_notice_a_changed_header(rig, tmp_path, empty_cache, include):
    header, path = tmp_path / "n.h", tmp_path / "k.cu"
    header.write_text("#define N 1\n")
    path.write_text(f"{include}\n{constant('N')}")
    module = Module.from_file(path)
    assert rig.answer(module["get"]) == 1
    header.write_text("#define N 2\n")
    rig.library.prepare_reload(module, None).swap()
    assert rig.answer(module["get"]) == 2


def test_options_reach_the_compiler_and_the_cache_key(rig):
    # A macro that is also a word in our own headers. NVRTC's built-in header cannot take this one.
    clash = ["-Dtype=int"] if rig.key == "cpu" else []
    modules = [Module(constant("N"), options=["-D", f"N={n}", *clash]) for n in (1, 2)]
    assert [rig.answer(module["get"]) for module in modules] == [1, 2]


def test_every_kind_of_value_arrives(rig):
    module = Module("""
        #include <cuda_fp16.h>
        struct Pair { char tag; double weight; };
        enum class Mode : short { slow = -3 };
        __global__ void echo(double* out, bool b, signed char c, unsigned long long u, __half h,
                             float3 v, Pair p, Mode m) {
          const double all[] = {double(b), double(c), double(u), __half2float(h), v.z, p.weight,
                                double(short(m))};
          for (double value : all) *out++ = value;
        }""")
    pair = np.array((1, 2.5), np.dtype([("tag", "i1"), ("weight", "f8")], align=True))[()]
    out = np.zeros(7)
    rig.run(rig.library.function(module["echo"]), out, True, -128, 2**63, 1.5, (1, 2, 3), pair, -3)
    assert out.tolist() == [1, -128, 2**63, 1.5, 3, 2.5, -3]
