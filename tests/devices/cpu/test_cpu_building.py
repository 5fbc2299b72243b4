"""Compiling, caching and loading on the CPU device."""

import ctypes
import gc
import shlex
import threading
from pathlib import Path

import numpy as np
import pytest
from support.cpu_harness import KERNELS, Fault, load, load_file, run

from aiogpu._devices.cpu import build
from aiogpu._devices.cpu.loader import CpuLoader
from aiogpu._devices.cpu.toolchain import find_compiler
from aiogpu._devices.unloader import unload_when_dropped
from aiogpu._errors import CompileError
from aiogpu._program.compiling import nvrtc, probe
from aiogpu._program.source import Image, Source

STORE = "__global__ void store(int* out) { *out = VALUE; }"
GLOBALS = """
__constant__ int steps[3] = {1, 2, 3};
namespace totals { __device__ long long sum; }
template <class T> __device__ T next() { static T calls; return ++calls; }
__global__ void store(int* out) { *out = totals::sum += steps[2] * next<int>(); }
"""


def stored(program):
    out = np.zeros(1, "i4")
    run(program.functions["store"], out)
    return out[0]


def test_a_users_names_and_macros_are_their_own():
    out = np.zeros(1, "f4")
    run(load_file("own_names.cu")["read"], out)
    assert out[0] == 16.5


def test_optional_headers_survive_a_users_macros():
    macros = "".join(f"#define {name} ?\n" for name in ["T", "a", "value", "mask", "width", "lane"])
    headers = ["cuda_bf16.h", "cuComplex.h", "cupy/complex.cuh", "cooperative_groups/reduce.h"]
    text = macros + "".join(f"#include <{header}>\n" for header in headers) + STORE
    assert stored(load(text, "store", options=("-DVALUE=__shfl_sync(1, __half(3), 0)",))) == 3


def test_built_in_parts_of_the_standard_library():
    text = "__global__ void store(int* out) { for (int i : {1, 2}) *out += std::move(i); }"
    assert stored(load(text, "store")) == 3


@pytest.mark.parametrize("call", ["pow(1.0f, 2.0)", "min(1.0f, 2)", "atomicAdd((long*)out, 1)"])
def test_calls_that_nvrtc_refuses_are_refused(call):
    with pytest.raises(CompileError, match=call.partition("(")[0]):
        load(STORE, "store", options=(f"-DVALUE={call}",))


def test_a_users_function_wins_over_a_built_in():
    own = "__device__ int min(int a, int b) { return 42; }\n"
    assert stored(load(own + STORE, "store", options=("-DVALUE=min(1, 2)",))) == 42


def test_globals_are_found_by_name_and_private_to_a_program():
    first, second = load(GLOBALS, "store"), load(GLOBALS, "store")
    address, size = first.symbol("steps")
    steps = (ctypes.c_int * 3).from_address(address)
    assert (size, list(steps)) == (12, [1, 2, 3])
    steps[2] = 10
    assert [stored(first), stored(first), stored(second)] == [10, 30, 3]
    address, size = first.symbol("totals::sum")
    assert (size, ctypes.c_longlong.from_address(address).value) == (8, 30)
    assert [first.symbol(name) for name in ("sum", "store", "stdout", "a\0b")] == [None] * 4


@pytest.mark.slow
def test_code_stays_loaded_only_while_a_function_is_held():
    def mapping():
        gc.collect()
        unloaded = threading.Event()
        unload_when_dropped(set(), unloaded.set)  # unloads happen in order
        assert unloaded.wait(30)
        for line in Path("/proc/self/maps").read_text().splitlines():
            start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
            if start <= handle < end:
                return line
        return ""

    function = load(GLOBALS, "store").functions["store"]
    handle = function.handle
    assert "module.so" in mapping()
    del function
    assert "module.so" not in mapping()


def test_options():
    options = (
        "-DT=3", "--define-macro=TWICE(x)=2 * x", "-D GONE", "-UGONE", "-DON", "-DNDEBUG",
        "--std=c++14", "--use_fast_math", "-arch=sm_90", "-DTEXT=\"/* $(x) `y`\"",
    )  # fmt: skip
    text = """
    #ifndef GONE
    __global__ void store(int* out) {
        extern __shared__ int unused[];
        assert(false);
        *out = __cplusplus + TWICE(T) + ON + sizeof TEXT;
    }
    #endif"""
    assert stored(load(text, "store", options=options)) == 201402 + 6 + 1 + 12


@pytest.mark.parametrize("option", ["-o/x", "@file", "-DA=1\n#error", "-DA=\\", "-DA=/*", "-std=c"])
def test_bad_option(option):
    with pytest.raises(CompileError, match="unknown or malformed"):
        load(STORE, "store", options=(option,))


def test_headers_are_rewritten_and_keep_their_names():
    header = "__device__ int get() {\n  extern __shared__ int s[];\n  assert(!s);\n  return 1;\n}"
    program = load(
        f"#include <get.cuh>\n#define VALUE get()\n{STORE}",
        "store",
        include_dirs=("/my $dir",),
        headers={"/my $dir/get.cuh": header},
    )
    with pytest.raises(Fault, match=r"at /my \$dir/get.cuh:3,"):
        stored(program)


def test_error_has_the_users_file_and_line():
    text = "__global__ void __launch_bounds__(\n32) k() {\nextern __shared__\nint s[];\n  oops;\n}"
    with pytest.raises(CompileError, match=r"Cannot compile mine\.cu") as caught:
        load(text, "k", name="mine.cu")
    assert "mine.cu:5:" in caught.value.log
    assert "oops" in caught.value.log


def test_a_missing_kernel_is_blamed():
    with pytest.raises(CompileError) as caught:
        load(GLOBALS, "store", "absent")
    assert probe.blamed(caught.value.log, ["store", "absent"]) == ["absent"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('\n__global__ void k() { asm volatile("exit;"); }', "(?s)run inline PTX.*<source>:2:"),
        ("__global__ void k() { k<<<1, 1>>>(); }", "Remove the launches"),
        ("#include <cub/cub.cuh>", "cannot run code that needs <cub/cub.cuh>"),
        ("#include <mma.h>", "cannot run code that needs <mma.h>"),
        ("__global__ void k(cudaTextureObject_t t) {}", "needs cudaTextureObject_t"),
        ("__device__ int absent(); __global__ void k() { absent(); }", "absent"),
        ("__global__ void k() { __shared__ volatile int s[12289]; s[0] = 1; }", "49156 bytes"),
    ],
)
def test_what_cannot_run_says_so(text, message):
    with pytest.raises(CompileError, match=message):
        load(text, "k")


def test_ptx_is_refused():
    with pytest.raises(CompileError, match=r"cannot run k\.ptx"):
        CpuLoader().load(Source("k.ptx", images=(Image("ptx", b".version 8.0"),)), ["k"])


@pytest.mark.parametrize(("compiler", "message"), [("no-such-c++", "found no"), ("false", "work")])
def test_unusable_compiler(monkeypatch, compiler, message):
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(CompileError, match=rf"{message}.*\$CXX"):
        load(GLOBALS)


@pytest.mark.slow
def test_cache_notices_every_input(monkeypatch, tmp_path):
    load(GLOBALS, "store")  # so that the executor's build is not counted
    log, wrapper = tmp_path / "log", tmp_path / "my c++"
    script = f'#!/bin/sh\necho "$@" >> {shlex.quote(str(log))}\n'
    script += f'exec {shlex.join(find_compiler().command)} "$@"\n'
    wrapper.write_text(script)
    wrapper.chmod(0o700)
    monkeypatch.setenv("CXX", str(wrapper))
    monkeypatch.setenv("AIOGPU_CACHE_DIR", str(tmp_path / "cache"))

    def value_and_builds(header, option):
        fields = {"include_dirs": ("/h",), "headers": {"/h/v.h": f"#define VALUE {header} + B"}}
        program = load(f'#include "v.h"\n{STORE}', "store", options=(f"-DB={option}",), **fields)
        return stored(program), log.read_text().count("-shared")

    assert value_and_builds(1, 10) == value_and_builds(1, 10) == (11, 1)
    assert value_and_builds(2, 10) == (12, 2)
    assert value_and_builds(2, 20) == (22, 3)
    wrapper.write_text(script + "# upgraded\n")
    assert value_and_builds(2, 20) == (22, 4)
    monkeypatch.setattr(build, "_own_digest", lambda: "another aiogpu")
    assert value_and_builds(2, 20) == (22, 5)


@pytest.mark.parametrize("path", sorted(KERNELS.glob("*.cu")), ids=lambda path: path.name)
@pytest.mark.slow
def test_nvrtc_accepts_the_same_kernels(path, cp):
    source = Source(path.name, path.read_text())
    names = [name for name, found in source.outline.kernels.items() if not found.template]
    entries = nvrtc.compile_images(source, names, "sm_90")[0].entries
    for name, function in CpuLoader().load(source, names).functions.items():
        assert layout(function.signature) == layout(entries[name].signature)


def layout(signature):
    return [(p.kind, p.element_size, p.element_alignment, p.lanes) for p in signature.parameters]
