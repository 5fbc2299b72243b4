"""Real compiles with NVRTC, which need CuPy but no GPU."""

import pytest

from aiogpu._errors import ArgumentError, CompileError
from aiogpu._program.binary import declared, images, traits
from aiogpu._program.compiling import nvrtc, toolkit
from aiogpu._program.compiling.arch import runs_on
from aiogpu._program.module import Module
from aiogpu._program.source import Image
from aiogpu._providers.registry import as_module

pytestmark = pytest.mark.usefixtures("cupy")

HEADERS = """
#include <cuda_fp16.h>
#include <cuda_bf16.h>
#include <cupy/complex.cuh>
#define N 4
#define REAL double
typedef const float* input;
struct Hidden;
struct Pair { int a; double b; };
enum class Mode : unsigned char { fast };
"""
# declaration: kind, element size, lanes, pointer depth, const
PARAMETERS = {
    "bool": ("bool", 1, 1, 0, False),
    "char": ("int", 1, 1, 0, False),
    "unsigned short": ("uint", 2, 1, 0, False),
    "const int": ("int", 4, 1, 0, False),
    "size_t": ("uint", 8, 1, 0, False),
    "REAL": ("float", 8, 1, 0, False),
    "__half": ("float", 2, 1, 0, False),
    "half2*": ("float", 4, 2, 1, False),
    "__nv_bfloat16": ("bfloat16", 2, 1, 0, False),
    "complex<float>": ("complex", 8, 1, 0, False),
    "const complex<double>*": ("complex", 16, 1, 1, True),
    "float4": ("float", 16, 4, 0, False),
    "uchar3*": ("uint", 3, 3, 1, False),
    "Mode": ("uint", 1, 1, 0, False),
    "Pair": ("struct", 16, 1, 0, False),
    "Hidden*": ("struct", 0, 1, 1, False),
    "const void*": ("void", 0, 1, 1, True),
    "input __restrict__": ("float", 4, 1, 1, True),
    "float* const": ("float", 4, 1, 1, False),
    "const float**": ("float", 4, 1, 2, False),
    "float* const*": ("float", 4, 1, 2, True),
    "volatile int*": ("int", 4, 1, 1, False),
    "aiogpu::cancel_token": ("token", 32, 1, 0, False),
}


def compile_one(text, name="k", arch="sm_80"):
    return nvrtc.compile_images(Module(text)._source, [name], arch)


def layout(p):
    return p.kind, p.element_size, p.lanes, p.pointer_depth, p.const


@pytest.mark.parametrize("repeats", [1, 5])  # five make a name too long for the demangler
def test_signatures_are_exact(repeats):
    listed = ", ".join(f"{kind} p{i}" for i, kind in enumerate([*PARAMETERS] * repeats))
    ptx, cubin = compile_one(f"{HEADERS}__global__ void __launch_bounds__(64) k({listed}) {{}}")
    parameters = ptx.entries["k"].signature.parameters
    assert [layout(p) for p in parameters] == [*PARAMETERS.values()] * repeats
    assert [p.name for p in parameters] == [f"p{i}" for i in range(len(parameters))]
    for image in (images.read_ptx(ptx.data.decode()), images.read_cubin("k", cubin.data)):
        (entry,) = image.entries.values()
        assert (image.arch, entry.symbol) == ("sm_80", ptx.entries["k"].symbol)
        assert [p.size for p in entry.signature.parameters] == [p.size for p in parameters]


def test_an_instance_shows_its_real_types():
    text = "namespace a::b { template <class T> __global__ void k(const T* x, T y, float4) {} }"
    ptx, _ = compile_one(text, "a::b::k<short>")
    assert str(ptx.entries["a::b::k<short>"].signature) == (
        "a::b::k<short>(const short* x, short y, float4)"
    )


def test_declared_types_agree_with_the_compiler():
    listed = (
        "bool a, unsigned b, long long int c, size_t d, const float* __restrict__ e, double4* f, "
        "__half g, __nv_bfloat16* h, complex<double> i, uchar3 j, int2 k, float* const* l, "
        "void* m, aiogpu::cancel_token n, unsigned char o[]"
    )
    real = compile_one(f"{HEADERS}__global__ void k({listed}) {{}}")[0].entries["k"].signature
    stated = declared.parse("k", listed)
    assert [(*layout(p), p.name, p.alignment) for p in stated.parameters] == [
        (*layout(p), p.name, p.alignment) for p in real.parameters
    ]


def test_a_cubin_with_large_parameters_is_read():
    _, cubin = compile_one("struct S { char c[20000]; }; __global__ void k(int a, S s) {}")
    signature = images.read_cubin("k", cubin.data).entries["k"].signature
    assert [p.size for p in signature.parameters] == [4, 20000]


def test_the_probe_adds_one_variable_a_kernel_and_no_entry():
    ptx = Module("__global__ void k(const float* x, int2 y) {}", options=["-std=c++20"]).ptx()
    assert (ptx.count("\n.global"), ptx.count(".entry")) == (1, 1)


@pytest.mark.parametrize("option", ["-std=c++11", "--std=c++14", "-G", "-lineinfo"])
def test_the_probe_works_under_common_options(option):
    source = Module("__global__ void k(const float* x) {}", options=[option])._source
    ptx, _ = nvrtc.compile_images(source, ["k"], "sm_80")
    assert str(ptx.entries["k"].signature) == "k(const float* x)"


def test_a_file_finds_no_header_that_the_cache_would_miss(tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "k.cu").write_text('#include "stray.h"')
    (tmp_path / "stray.h").write_text("")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CompileError, match=r"stray\.h"):
        Module.from_file("code/k.cu").ptx("sm_80")


def test_library_headers_compile():
    text = """
        #include <cub/warp/warp_reduce.cuh>
        #include <cuda/std/complex>
        __global__ void k(cuda::std::complex<float>* z) {}"""
    (z,) = compile_one(text)[0].entries["k"].signature.parameters
    assert (z.kind, z.type_name) == ("complex", "cuda::std::complex<float>*")


def test_denormals_are_kept_unless_asked():
    text = "__global__ void k(float* x) { *x *= x[1]; }"
    assert ".ftz" not in Module(text).ptx()
    assert ".ftz" in Module(text, options=["--use_fast_math"]).ptx()


def test_a_second_compile_comes_from_the_cache(empty_cache, monkeypatch):
    first = compile_one("__global__ void k() {}")
    monkeypatch.delattr(toolkit.import_binding("nvrtc"), "nvrtcCompileProgram")
    assert compile_one("__global__ void k() {}") == first
    monkeypatch.setattr(toolkit, "fingerprint", lambda: ("another compiler",))
    with pytest.raises(AttributeError, match="nvrtcCompileProgram"):
        compile_one("__global__ void k() {}")


@pytest.mark.parametrize(
    ("text", "options", "arch", "error", "advice"),
    [
        ("", (), "sm_11", CompileError, "Choose one of"),
        ("", (), "hopper", ArgumentError, "such as 'sm_90'"),
        ("", ["--no-such-option"], None, CompileError, "no-such-option"),
        ("", ["-rdc=true"], None, CompileError, "needs linking"),
        ('#include "absent.h"', (), None, CompileError, "include_dirs"),
    ],
)
def test_a_refused_compile_names_its_remedy(text, options, arch, error, advice):
    with pytest.raises(error, match=advice):
        Module(text, options=options).ptx(arch)


def test_the_default_architecture_is_the_oldest_that_compiles():
    assert ".target sm_75" in Module("__global__ void k() {}").ptx()
    newer = "__global__ void k(unsigned* x) { *x = __reduce_add_sync(~0u, *x); }"
    assert ".target sm_80" in Module(newer).ptx()
    assert ".target sm_90a" in Module(newer, options=["-arch=sm_90a"]).ptx()


@pytest.mark.parametrize(
    ("kind", "arch", "chips"),
    [("ptx", "sm_86", [86, 89, 90, 100]), ("cubin", "sm_86", [86, 89]), ("ptx", "sm_90a", [90])],
)
def test_which_chips_an_image_runs_on(kind, arch, chips):
    assert [c for c in (80, 86, 89, 90, 100) if runs_on(Image(kind, b"", arch), c)] == chips


def test_the_cpu_device_compiles_raw_code_with_its_options(cupy, cpu_rig):
    code = 'extern "C" __global__ void get(int* out) { *out = N; }'
    assert cpu_rig.answer(cupy.RawKernel(code, "get", options=("-DN=6",))) == 6
    assert cpu_rig.answer(as_module(cupy.RawModule(code=code, options=("-DN=7",)))["get"]) == 7


def test_a_call_by_pointer_reaches_every_function_whose_address_is_taken(cupy):
    ptx = Module("""
    #include <cooperative_groups.h>
    __device__ void wait() { cooperative_groups::this_grid().sync(); }
    __device__ void say() { printf("hello"); }
    __device__ void (*steps[2])() = {wait, say};
    extern "C" __global__ void indirect(int step) { steps[step](); }
    extern "C" __global__ void plain(int* x) { *x = 1; }
    """).ptx(arch="sm_80")
    found = traits.read_traits(ptx.encode())
    assert (found.cooperative, found.printing) == ({"indirect"}, {"indirect"})
