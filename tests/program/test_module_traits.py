"""What aiogpu reads from a kernel's source and from its compiled code."""

import struct

import pytest

from aiogpu import Module
from aiogpu._program.binary import declared
from aiogpu._program.binary.traits import read_traits
from aiogpu._program.compiling import nvrtc
from aiogpu._program.usage import with_usage

STATELESS = """
#include <cooperative_groups.h>
__constant__ float gain;
namespace ns { static __constant__ float bias[2]; }
extern "C" __global__ void plain(float* x, int i) {
    printf("%d", i);
    assert(i);
    *x = sinf(*x) * gain + ns::bias[i] + warpSize;
    __syncthreads();
}
extern "C" __global__ void barrier(int* x) { cooperative_groups::this_grid().sync(); *x = 1; }
extern "C" __global__ void ranks(int* x) { *x = cooperative_groups::this_grid().thread_rank(); }
extern "C" __global__ void traps(int* x) { if (*x == 0x2400) __trap(); }
"""
STATEFUL = """
__device__ const float table[3] = {1, 2, 3};
__device__ float scale, cells[8];
__device__ int hidden, *way_in = &hidden;
__device__ __noinline__ void bump(float* p) { *p += 1; }
__device__ __noinline__ float scaled(float x) { return x * scale; }
extern "C" __global__ void looks_up(float* x, int i) { *x = table[i]; }
extern "C" __global__ void sets(float* x) { scale = *x; }
extern "C" __global__ void reads(float* x) { *x = scaled(*x); }
extern "C" __global__ void passes(int i) { bump(&cells[i]); }
extern "C" __global__ void follows() { ++*way_in; }
extern "C" __global__ void counts(int* x) { static int n; *x = atomicAdd(&n, 1); }
"""
USE_STATE = {"sets", "reads", "passes", "follows", "counts"}


def compiled(text, arch="sm_80"):
    module = Module(text)
    return [each.data for each in nvrtc.compile_images(module._source, list(module), arch)]


def in_fatbin(cubin, packed_size=0):
    part = struct.pack("<HHIQI44x", 2, 0x101, 64, len(cubin), packed_size) + cubin
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(part)) + part


@pytest.mark.slow
def test_a_device_knows_which_kernels_use_mutable_globals(rig):
    kernels = rig.library.load(Module(STATELESS + STATEFUL))
    assert {each.name for each in kernels if rig.library.function(each).uses_state} == USE_STATE


@pytest.mark.slow
def test_compiled_code_shows_whether_it_has_mutable_globals(cupy, fixtures):
    ptx, cubin = compiled(STATELESS + STATEFUL)
    assert read_traits(ptx).stateful == USE_STATE
    assert read_traits(cubin).stateful is read_traits(in_fatbin(cubin)).stateful is None
    ptx, cubin = compiled(STATELESS)
    for code in (ptx, cubin, in_fatbin(cubin), (fixtures / "scale.fatbin").read_bytes()):
        assert read_traits(code).stateful in ((), set())
    assert read_traits(in_fatbin(cubin, packed_size=1)).stateful is None


@pytest.mark.slow
@pytest.mark.parametrize("arch", [75, 80, 90, 100, 120])
def test_a_grid_barrier_shows_in_every_kind_of_compiled_code(cupy, arch):
    if arch not in nvrtc.supported_archs():
        pytest.skip("needs a newer NVRTC")
    ptx, cubin = compiled(STATELESS, f"sm_{arch}")
    for code in (ptx, cubin, in_fatbin(cubin)):
        assert read_traits(code).cooperative == {"barrier"}


def test_only_a_kernel_that_cannot_take_long_is_loop_free(cupy):
    ptx, cubin = compiled("""
    __device__ __noinline__ int count(volatile int* x) { int n = 0; while (*x) ++n; return n; }
    extern "C" __global__ void branches(int* x, int n) { if (threadIdx.x < n) x[threadIdx.x] /= n; }
    extern "C" __global__ void unrolled(int* x) { for (int i = 0; i < 4; ++i) x[i] += i; }
    extern "C" __global__ void strides(int* x, int n) { for (int i = 0; i < n; i += 3) x[i] = i; }
    extern "C" __global__ void waits(volatile int* x) { while (*x) {} }
    extern "C" __global__ void calls(int* x) { *x = count(x); }
    extern "C" __global__ void sleeps(int n) { __nanosleep(n); }
    extern "C" __global__ void assembly() { asm volatile("{ again: bra again; }"); }
    """)
    assert read_traits(ptx).loop_free == {"branches", "unrolled"}
    assert not read_traits(cubin).loop_free


def test_ptx_carries_its_signatures_unless_an_edit_contradicts_them(cupy):
    ptx = Module("""
    struct Span { float* data; int n; };
    extern "C" __global__ void k(const double* x, Span span, short n) {}""").ptx()

    def signature(text):
        return Module(text)._source.images[0].entries["k"].signature

    assert str(signature(ptx)) == "k(const double* x, Span span, short n)"
    assert signature(ptx).parameters[1].fields[0].kind == "void"
    edited = ptx.replace(".u16 k_param_2", ".u32 k_param_2")
    assert str(signature(edited)) == "k(<8 bytes>, <16 bytes>, <4 bytes>)"


def usage(text, parameters):
    outline = Module(text)._source.outline
    return with_usage(declared.parse("k", parameters), outline).parameters[0]


@pytest.mark.parametrize(
    ("body", "only_stored"),
    [
        ("p[i] = 1; if (i) p[q[i] + 1] = 2;", True),
        ("p[i].x = 1; p[i].a.b = 2;", True),
        ("*p = 1; *(p + f(i)) = 2;", True),
        ("", False),
        ("p[i] += 1;", False),
        ("p[i] = p[i] + 1;", False),
        ("p[0] = 1; if (p[i] == 1) {}", False),
        ("if (*p == 1) {}", False),
        ("p[p[0]] = 1;", False),
        ("*p[i].next = 1;", False),
        ("p[i].next[0] = 1;", False),
        ("p[0] = 1; f(p);", False),
        ("p[0] = 1; auto q = p + 1;", False),
        ("p[0] = 1; ++p[i];", False),
        ("p[0] = FIRST;\n#define FIRST p[0]\n", False),
        ("p[0] = 1; } __global__ void k(float* p) { p[0] = 1;", False),
        ("p[0] = 1; } template <> __global__ void k<int>(float* p) { ++*p;", False),
    ],
)
def test_a_pointer_is_only_stored_through_if_every_use_is_an_assignment(body, only_stored):
    found = usage(f"__global__ void k(float* p) {{ {body} }}", "float* p")
    assert found.only_stored == only_stored


@pytest.mark.parametrize(
    ("definition", "names", "holds_pointers"),
    [
        ("struct S { float x, y[2 * 2]; int n = 2 * 3, bits : 2; };", "x y n bits", False),
        ("typedef struct { float x, *y; } S;", "x y", True),
        ("struct A { int* p; }; struct __align__(16) S { const A a; int n; };", "a n", True),
        ("class S { public: S(int* p) : n(*p) {} static int* all; private: int n; };", "n", False),
        ("template <class T> struct S { T x; __device__ T* get() { return &x; } };", "x", False),
        ("namespace a { struct S { int x; }; } namespace b { struct S { int y; }; }", "", False),
    ],
)
def test_a_structs_members_are_read_from_its_definition(definition, names, holds_pointers):
    found = usage(definition, "struct S* p")
    assert [name for name, _ in found.members] == names.split()
    assert found.holds_pointers == holds_pointers
