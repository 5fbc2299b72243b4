"""What only a GPU can load."""

import gc
import subprocess
import sys
import threading

import numpy as np
import pytest

from aiogpu._devices.cuda import discovery, driver, loader
from aiogpu._errors import AiogpuError, ArgumentError, CompileError
from aiogpu._program.compiling import nvrtc
from aiogpu._program.module import Module
from aiogpu._providers.registry import as_kernel, as_module

pytestmark = pytest.mark.gpu

SOURCE = """
__device__ int calls;
extern "C" __global__ void add(int* out, int n) { *out = calls += n; }
template <class T> __global__ void twice(int* out, T x) { *out = 2 * x; }
"""
SCALE = "float a, const float* x, float* y, int n"


def arch_of(rig):
    return "sm_{}{}".format(*rig.properties.compute_capability)


def compiled(kind, arch):
    images = nvrtc.compile_images(Module(SOURCE)._source, ["add", "twice<float>"], arch)
    return next(image.data for image in images if image.kind == kind)


@pytest.mark.parametrize("kind", ["ptx", "cubin"])
def test_compiled_code_has_the_types_of_its_symbols_or_of_a_declaration(cuda_rig, kind):
    data = compiled(kind, arch_of(cuda_rig))
    bare, stated = Module(data), Module(data, signatures={"add": "int* out, int n"})
    assert str(cuda_rig.library.function(bare["add"]).signature) == "add(<8 bytes>, <4 bytes>)"
    assert cuda_rig.answer(stated["add"], 4) == 4
    assert cuda_rig.answer(bare["twice<float>"], 2.5) == 5
    assert cuda_rig.library.symbol(bare, "calls")[1] == 4


def test_a_fatbin_is_listed_and_checked_at_load(cuda_rig, fixtures):
    path = fixtures / "scale.fatbin"
    module, y = Module.from_file(path, signatures={"scale": SCALE}), np.zeros(1, "f4")
    assert {kernel.name for kernel in cuda_rig.library.load(module)} == {"scale", "fill<int, 7>"}
    cuda_rig.run(cuda_rig.library.function(module["scale"]), 2, np.ones(1, "f4"), y, 1)
    assert (y[0], cuda_rig.answer(module["fill<int,7>"])) == (2.5, 7)
    with pytest.raises(KeyError, match="Did you mean 'scale'"):
        cuda_rig.library.function(module["scael"])
    with pytest.raises(KeyError, match="Did you mean 'scale'"):
        cuda_rig.library.load(Module.from_file(path, signatures={"scael": SCALE}))
    with pytest.raises(ArgumentError, match="takes 4"):
        cuda_rig.library.load(Module.from_file(path, signatures={"scale": "int n"}))


@pytest.mark.parametrize(
    ("old", "new", "advice"),
    [
        ("ret;", "frobnicate;", "(?s)Correct the PTX.*frobnicate"),
        (".version ", ".version 1", "newer"),
    ],
)
def test_bad_ptx_says_why_and_harms_nothing(cuda_rig, old, new, advice):
    ptx = compiled("ptx", "sm_75").decode()
    with pytest.raises(CompileError, match=advice):
        cuda_rig.library.load(Module(ptx.replace(old, new)))
    assert cuda_rig.answer(Module(SOURCE)["add"], 1) == 1


def test_a_cubin_for_another_chip_says_so(cuda_rig):
    other = "sm_80" if cuda_rig.properties.compute_capability[0] != 8 else "sm_90"
    with pytest.raises(CompileError, match=f"built for {other}.*GPU is {arch_of(cuda_rig)}"):
        cuda_rig.library.load(Module(compiled("cubin", other)))


@pytest.mark.parametrize("exact", [True, False])
def test_a_saved_module_loads_without_compiling(cuda_rig, tmp_path, monkeypatch, exact):
    module = Module(SOURCE)
    module["twice<float>"]
    module.save(tmp_path / "m.aiogpu", arch=arch_of(cuda_rig) if exact else None)
    monkeypatch.delattr(nvrtc, "compile_images")
    assert cuda_rig.answer(Module.load(tmp_path / "m.aiogpu")["twice<float>"], 4) == 8


def test_a_chip_that_nvrtc_does_not_know_gets_ptx(cuda_rig, monkeypatch):
    monkeypatch.setattr(nvrtc, "supported_archs", lambda: (75,))
    assert cuda_rig.answer(Module(SOURCE)["add"], 2) == 2


def test_raw_kernels_share_globals_with_cupy(cuda_rig, cupy):
    raw = cupy.RawModule(code=SOURCE + "// shared", name_expressions=["twice<float>"])
    add, out = raw.get_function("add"), cupy.zeros(1, "i4")
    add((1,), (1,), (out, np.int32(10)))
    function = cuda_rig.library.function(as_kernel(add))
    assert (function.handle, str(function.signature)) == (add.kernel.ptr, "add(int* out, int n)")
    assert [cuda_rig.answer(add, 1), cuda_rig.answer(as_module(raw)["add"], 1)] == [11, 12]
    assert cuda_rig.answer(raw.get_function("twice<float>"), 3) == 6
    assert cuda_rig.answer(as_module(raw)["twice<float>"], 4) == 8
    assert cuda_rig.library.symbol(as_module(raw), "calls")[:2] == (raw.get_global("calls").ptr, 4)


def test_a_load_makes_no_driver_call_that_fails(cuda_rig, cupy, monkeypatch):
    """compute-sanitizer would report it ahead of the user's own bug."""
    failed = []
    monkeypatch.setattr(driver.DriverError, "__init__", lambda _, status: failed.append(status))
    kernels = Module(SOURCE)["add"], as_kernel(cupy.RawKernel(SOURCE, "add"))
    for kernel in kernels:
        assert str(cuda_rig.library.function(kernel).signature) == "add(int* out, int n)"
    assert failed == []


def test_raw_code_from_a_file_has_sizes_alone(cuda_rig, cupy, tmp_path):
    (tmp_path / "k.ptx").write_bytes(compiled("ptx", "sm_75"))
    raw = cupy.RawModule(path=str(tmp_path / "k.ptx"))
    add = cuda_rig.library.function(as_kernel(raw.get_function("add")))
    twice = cuda_rig.library.function(as_module(raw)["twice<float>"])
    assert str(add.signature) == "add(<8 bytes>, <4 bytes>)"
    assert (add.uses_state, twice.uses_state) == (True, False)
    assert {k.name for k in cuda_rig.library.load(as_module(raw))} == {"add", "twice<float>"}


def test_a_broken_raw_kernel_is_a_compile_error(cuda_rig, cupy):
    raw = cupy.RawKernel('extern "C" __global__ void k() { nowhere; }', "k")
    with pytest.raises(CompileError, match="nowhere"):
        cuda_rig.library.function(as_kernel(raw))


def test_limits_come_from_the_driver_and_shared_memory_is_opted_in(cuda_rig):
    module = Module("""
        __global__ void __launch_bounds__(96) k(int* out, int last) {
          __shared__ volatile int fixed[256];
          extern __shared__ int dynamic[];
          fixed[last % 256] = dynamic[last] = 9;
          __syncthreads();
          *out = fixed[last % 256] + dynamic[last];
        }""")
    function, out = cuda_rig.library.function(module["k"]), np.zeros(1, "i4")
    room = cuda_rig.properties.max_shared_per_block - 1024
    assert (function.static_shared, function.max_dynamic_shared) == (1024, room)
    assert (function.max_threads, function.best_block) == (96, 64)
    assert function.registers > 0
    assert 0 < function.occupancy <= 1
    cuda_rig.run(function, out, room // 4 - 1, shared=room)
    assert out[0] == 18


def test_local_memory_is_reserved_at_load(cuda_rig):
    """Otherwise the first launch reserves it, and waits for running kernels to do so."""
    stack = driver.api().CUlimit.CU_LIMIT_STACK_SIZE
    text = """__global__ void k(int* x) {
        volatile int a[1000];
        for (int i = 0; i < 1000; ++i) a[i] = i;
        *x = a[*x + 9];
    }"""
    with driver.current(driver.primary_context(0)):
        driver.call("cuCtxSetLimit", stack, 1024)
        function = cuda_rig.library.function(kernel := Module(text)["k"])
        assert driver.call("cuCtxGetLimit", stack) >= function.local_bytes >= 4000
    assert cuda_rig.answer(kernel) == 9


def test_dropped_code_is_unloaded_in_the_background(cuda_rig, monkeypatch):
    real, done, threads = loader._unload, threading.Event(), []

    def unload(context, handle):
        real(context, handle)
        threads.append(threading.current_thread().name)
        done.set()

    monkeypatch.setattr(loader, "_unload", unload)
    cuda_rig.library.load(Module(SOURCE))
    gc.collect()
    assert done.wait(30)
    assert threads == ["aiogpu-unloader"]


def test_after_a_fault_loads_fail_and_unloads_are_silent():
    code = """
import cupy, gc
from aiogpu._devices.cuda.loader import CudaLoader
from aiogpu._devices.library import Library
from aiogpu._errors import DeviceFault
from aiogpu._program.module import Module
library = Library(CudaLoader(0))
dropped, kept = Module("__global__ void a() {}"), Module("__global__ void b() {}")
library.load(dropped), library.load(kept)
function = library.function(Module("__global__ void f() { *(volatile int*)8 = 1; }")["f"])
cupy.cuda.driver.launchKernel(function.handle, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0)
try:
    cupy.cuda.runtime.deviceSynchronize()
except cupy.cuda.runtime.CUDARuntimeError:
    del dropped
    gc.collect()
try:
    library.load(Module("__global__ void c() {}"))
except DeviceFault:
    print("fault")"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "fault\n", "")


def test_discovery(monkeypatch):
    assert discovery.gpu_present()
    with pytest.raises(AiogpuError, match="no device cuda:99"):
        discovery.require_cuda(99)
    monkeypatch.setattr(discovery, "_started_in", -1)
    with pytest.raises(AiogpuError, match="forked"):
        discovery.require_cuda(0)
