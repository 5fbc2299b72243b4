"""A struct's fields come from the compiler, and dtypes are checked against them."""

import ctypes
import pickle

import ml_dtypes
import numpy as np
import pytest
from support.holding import slow_compiler
from support.kernels import ONE_THREAD, cold_module

import aiogpu
from aiogpu import ArgumentError
from aiogpu._program.compiling import nvrtc

pytestmark = pytest.mark.anyio

F4, F8, I4 = ("float", 4), ("float", 8), ("int", 4)
# name: its members, and the runs of numbers (offset, kind, size, length) that the probe finds
STRUCTS = {
    "Point": ("{ float x, y; }", [(0, *F4, 2)]),
    "Segment": ("{ Point ends[2]; float2 normal; }", [(0, *F4, 6)]),
    "Padded": ("{ alignas(16) float x; float y, z; }", [(0, *F4, 3)]),
    "Cell": ("{ int row, column; }", [(0, *I4, 2)]),
    "Colour": ("{ unsigned char r, g, b, a; }", [(0, "uint", 1, 4)]),
    "Gradient": ("{ Colour from, to; }", [(0, "uint", 1, 8)]),
    "Stereo": ("{ short left, right; }", [(0, "int", 2, 2)]),
    "Samples": ("{ Stereo first, second; }", [(0, "int", 2, 4)]),
    "Halves": ("{ __half a, b; }", [(0, "float", 2, 2)]),
    "Entry": ("{ int id; float weight; }", [(0, *I4, 1), (4, *F4, 1)]),
    "Particle": ("{ char c; double mass; int id; }", [(0, "int", 1, 1), (8, *F8, 1), (16, *I4, 1)]),
    "Span": ("{ const float* data; int length; }", [(0, "void", 8, 1), (8, *I4, 1)]),
    "Nested": ("{ Entry entry; double sum; }", [(0, "struct", 8, 1), (8, *F8, 1)]),
    "Tagged": ("{ int tag; union { int i; float f; }; }", [(0, *I4, 1), (4, "struct", 4, 1)]),
    "Shifted": ("{ double d; int a; alignas(8) float b; int c; }", None),
    "Bits": ("{ int a : 4, b : 4; float f; }", []),
    "Private": ("{ private: float x, y; }", []),
    "Built": ("{ float x, y; __device__ Built(float = 0) {} }", []),
    "Derived": (": Point { int id; }", None),
    "Constant": ("{ const float x; const int n; }", [(0, *F4, 1), (4, *I4, 1)]),
    "Greedy": ("{ float v; template <class T> __device__ constexpr Greedy(T t) : v(t.x) {} }", []),
    "HasGreedy": ("{ Greedy a, b; }", None),
    "Lazy": ("{ template <class T> struct Bad { typename T::x x; }; Bad<int>* p; }", None),
    "Empty": ("{}", []),
    "Large": ("{ float x[2000]; int n; }", []),
    "Table": ("{ float x[300]; int n; }", [(0, *F4, 300), (1200, *I4, 1)]),
}  # fmt: skip
DEFINITIONS = "#include <cuda_fp16.h>\n" + "".join(
    f"struct {name} {members};\n" for name, (members, _) in STRUCTS.items()
)
EVERY = f"{DEFINITIONS}__global__ void every({', '.join(f'{name}*' for name in STRUCTS)}) {{}}"

ECHO = """
template <class T> __global__ void read(const T* x, unsigned char* out) {
    for (int i = 0; i < sizeof(T); ++i) out[i] = reinterpret_cast<const unsigned char*>(x)[i];
}
template <class T> __global__ void take(T x, unsigned char* out) {
    for (int i = 0; i < sizeof(T); ++i) out[i] = reinterpret_cast<unsigned char*>(&x)[i];
}"""
# Where CUDA's own 8-bit floats are missing, these stand in for them.
NUMBER_CLASSES = """
#include <cupy/carray.cuh>
#include <cupy/float16.cuh>
#if __has_include(<cuda_fp8.h>)
#include <cuda_fp8.h>
#else
struct __nv_fp8_e4m3 { unsigned char bits; };
struct __nv_fp8_e5m2 { unsigned char bits; };
struct __nv_fp8x2_e4m3 { unsigned short bits; };
#endif
"""
MODULE = aiogpu.Module(DEFINITIONS + NUMBER_CLASSES + ECHO)
USED = "Point Segment Padded Cell Colour Halves Entry Particle Span Nested Tagged Shifted Private"
USED += " float16 __nv_fp8_e4m3 __nv_fp8_e5m2 __nv_fp8x2_e4m3"
KERNELS = {
    (way, name): MODULE[f"{way}<{name}>"] for way in ("read", "take") for name in USED.split()
}
E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


@pytest.fixture
def anyio_backend():
    return "asyncio"


def records(fields):
    return np.ones(2, np.dtype(fields, align=True))


def check_fields(signature):
    for parameter, (name, (_, runs)) in zip(signature.parameters, STRUCTS.items(), strict=True):
        assert runs is None or list(parameter.fields) == runs, name


async def received(gpu, way, name, value):
    out, kernel = np.zeros(64, "u1"), KERNELS[way, name]
    await gpu.launch(kernel, (value, out), **ONE_THREAD)
    return out[: (await gpu.inspect(kernel)).signature.parameters[0].element_size].tobytes()


@pytest.mark.slow
async def test_the_compiler_tells_an_aggregates_fields_and_takes_any_other_struct(gpu):
    signature = (await gpu.inspect(aiogpu.Module(EVERY)["every"])).signature
    check_fields(signature)
    assert pickle.loads(pickle.dumps(signature)) == signature


@pytest.mark.parametrize("standard", ["c++11", "c++14", "c++17", "c++20"])
def test_nvrtc_tells_the_same_fields_and_a_saved_module_keeps_them(standard, tmp_path, cp):
    module = aiogpu.Module(EVERY, options=[f"-std={standard}"])
    ptx, _ = nvrtc.compile_images(module._source, ["every"], "sm_80")
    check_fields(ptx.entries["every"].signature)
    module.save(tmp_path / "every.aiogpu", arch="sm_80")
    for image in aiogpu.Module.from_file(tmp_path / "every.aiogpu")._source.images:
        check_fields(image.entries["every"].signature)


@pytest.mark.slow
async def test_an_array_that_agrees_with_the_fields_or_is_raw_storage_is_taken(gpu):
    shifted = {"names": [*"dabc"], "formats": ["f8", "i4", "f4", "i4"], "offsets": [0, 8, 16, 20]}
    for name, array in [
        ("Point", np.array([[1, 2], [3, 4]], "f4")),
        ("Point", np.array([1 + 2j], "c8")),
        ("Point", records([("xy", "f4", 2)])),
        ("Point", np.arange(2, dtype="u8")),
        ("Point", np.arange(8, dtype="u1")),
        ("Point", np.arange(2, dtype="i8").view("V8")),
        ("Segment", np.arange(12, dtype="f4")),
        ("Padded", np.ones((3, 4), "f4")),
        ("Cell", np.arange(4, dtype="i4")),
        ("Colour", np.arange(2, dtype="u4")),
        ("Halves", np.ones(4, "f2")),
        ("Entry", records("u4,f4")),
        ("Particle", records("u1,f8,i4")),
        ("Point", records([("x", "f4"), ("y", "f4")])),
        ("Point", records([("u", "f4"), ("v", "f4")])),
        ("Nested", records([("entry", "i4,f4"), ("sum", "f8")])),
        ("Tagged", records("i4,f4")),
        ("Shifted", records(shifted)),
        ("Private", records([("x", "f4"), ("y", "f4")])),
        ("Private", np.ones(8, "u1")),
        ("float16", np.ones(2, "f2")),
        ("float16", np.ones(2, "u2")),
        ("__nv_fp8_e4m3", np.ones(2, E4M3)),
        ("__nv_fp8_e4m3", np.ones(2, "u1")),
        ("__nv_fp8_e5m2", np.ones(2, E5M2)),
        ("__nv_fp8x2_e4m3", np.ones(4, E4M3)),
    ]:
        assert array.tobytes().startswith(await received(gpu, "read", name, array)), (name, array)
    points = await gpu.upload(np.array([[1, 2], [3, 4]], "f4"))
    assert await received(gpu, "read", "Point", points[1:]) == np.float32([3, 4]).tobytes()


async def test_an_array_that_contradicts_the_fields_is_refused(gpu):
    for name, array, reason in [
        ("Point", np.ones((2, 2)), r'float64 at byte 0, where Point has float32.*astype\("float32'),
        ("Point", np.ones(4, "f2"), "has float16 at byte 0"),
        ("Point", np.ones(4, "i4"), "has an integer of 32 bits at byte 0"),
        ("Point", np.ones(3, "f4"), "not a whole number of Point"),
        ("Point", records("i4,i4"), "a structured dtype with the struct's fields"),
        ("Point", np.array([[1, 2]]), "has an integer of 64 bits at byte 0"),
        ("Point", records([("y", "f4"), ("x", "f4")]), "field 'y' in another place"),
        ("Point", records([("y", "f4"), ("z", "f4")]), "field 'y' in another place"),
        ("Private", records([("y", "f4"), ("x", "f4")]), "field 'y' in another place"),
        ("Private", np.ones(2, "f8"), "members of Private are not known"),
        ("Private", np.ones(2, "u8"), "members of Private are not known"),
        (
            "Nested",
            records([("entry", [("weight", "f4"), ("id", "i4")]), ("sum", "f8")]),
            "field 'entry.weight' in another place",
        ),
        ("Span", records("i8,i4"), "holds pointers"),
        ("Padded", np.ones((4, 3), "f4"), "padded to 16 bytes. Give the last axis 4 elements"),
        ("Cell", np.ones(2, "f4"), r'astype\("int32"\)'),
        ("Colour", np.ones(2, "f4"), "has float32 at byte 0"),
        ("Halves", np.ones(2, "f4"), "where Halves has float16"),
        ("Halves", np.ones(2, ml_dtypes.bfloat16), "has bfloat16 at byte 0"),
        ("Entry", records("f4,i4"), "float32 at byte 0, where Entry has an integer of 32 bits"),
        ("Entry", np.ones(2, "f4"), "of 8 bytes, not 4"),
        ("Entry", np.ones(2, "c8"), "float32 at byte 0"),
        ("Particle", records("i1,f8,f4"), "float32 at byte 16"),
        ("Span", records("i8,i8"), "integer of 64 bits at byte 8"),
        ("Nested", records("f8,i8"), "at byte 8"),
        ("float16", np.ones(2, "f4"), r'astype\("float16"\)'),
        ("float16", np.ones(2, ml_dtypes.bfloat16), "has bfloat16"),
        ("__nv_fp8_e4m3", np.ones(2, E5M2), "has float8_e5m2 .* has float8_e4m3fn"),
        ("__nv_fp8_e5m2", np.ones(2, E4M3), "has float8_e4m3fn .* has float8_e5m2"),
        ("__nv_fp8x2_e4m3", np.ones(2, "f2"), "has float16"),
    ]:
        with pytest.raises(ArgumentError, match=f"argument 1 'x' .*{reason}"):
            await received(gpu, "read", name, array)


async def test_a_struct_by_value_is_checked_in_the_same_way(gpu):
    class Entry(ctypes.Structure):
        _fields_ = (("id", ctypes.c_int), ("weight", ctypes.c_float))

    class Span(ctypes.Structure):
        _fields_ = (("data", ctypes.POINTER(ctypes.c_float)), ("length", ctypes.c_int))

    for name, value in [
        ("Point", np.float32([1, 2])),
        ("Point", records("f4,f4")[0]),
        ("Point", bytes(range(8))),
        ("Entry", Entry(1, 2)),
        ("Span", Span(None, 3)),
        ("float16", np.float16(0.1)),
        ("__nv_fp8_e5m2", E5M2(2)),
    ]:
        expected = value.tobytes() if hasattr(value, "tobytes") else bytes(value)
        assert await received(gpu, "take", name, value) == expected
    assert await received(gpu, "take", "float16", 0.1) == np.float16(0.1).tobytes()
    for name, value, reason in [
        ("Point", np.float64([1]), "float64 at byte 0"),
        ("Point", np.float64([1, 2]), "has 16 bytes"),
        ("Point", Entry(1, 2), "integer of 32 bits at byte 0, where Point has float32"),
        ("Entry", records("f4,i4")[0], "float32 at byte 0"),
        ("Point", records([("y", "f4"), ("x", "f4")])[0], "field 'y' in another place"),
        ("Span", records("i8,i4")[0], "holds pointers"),
        ("float16", 1e6, "too large"),
        ("__nv_fp8_e4m3", E5M2(2), "has float8_e5m2"),
    ]:
        with pytest.raises(ArgumentError, match=reason):
            await received(gpu, "take", name, value)


@pytest.mark.slow
async def test_a_tensors_8_bit_format_is_told_apart(gpu):
    torch = pytest.importorskip("torch")
    where = "cpu" if gpu.device == "cpu" else "cuda"
    e4m3, e5m2 = (
        torch.ones(2).to(each).to(where) for each in (torch.float8_e4m3fn, torch.float8_e5m2)
    )
    assert await received(gpu, "read", "__nv_fp8_e4m3", e4m3) == E4M3(1).tobytes()
    assert await received(gpu, "read", "__nv_fp8_e5m2", e5m2) == E5M2(1).tobytes()
    with pytest.raises(ArgumentError, match=r"x.to\(torch.float8_e4m3fn\)"):
        await received(gpu, "read", "__nv_fp8_e4m3", e5m2)


async def test_an_array_that_is_passed_by_value_is_read_at_the_call(gpu):
    take = cold_module(DEFINITIONS + ECHO)["take<Point>"]
    point, raw, outs = np.float32([1, 2]), bytearray(8), np.zeros((2, 8), "u1")
    with slow_compiler(gpu):
        first = gpu.launch(take, (point, outs[0]), **ONE_THREAD)
        second = gpu.launch(take, (raw, outs[1]), **ONE_THREAD)
        point[:], raw[:] = 9, b"12345678"
    await first
    await second
    assert outs.view("f4").tolist() == [[1, 2], [0, 0]]
