"""Arguments, as a kernel receives them."""

import ctypes
import enum
import functools
import struct
import weakref

import ml_dtypes
import numpy as np
import pytest
from support.arrays import ints, listed
from support.holding import keep_queued
from support.kernels import MODULE, ONE_THREAD, address_of, affine, count, gather, lasting, saxpy

import aiogpu
from aiogpu import Arg, ArgumentError, Pointer

pytestmark = pytest.mark.anyio

INTEGERS = {
    "signed char": "i1",
    "unsigned char": "u1",
    "short": "i2",
    "unsigned short": "u2",
    "int": "i4",
    "unsigned": "u4",
    "long long": "i8",
    "size_t": "u8",
}
OTHERS = ["bool", "float", "double", "__half", "__nv_bfloat16", "complex<float>", "complex<double>"]
OTHERS += ["Colour", "float3", "int4", "uchar2", "Particle"]

TYPES = aiogpu.Module("""
#include <cuda_fp16.h>
#include <cuda_bf16.h>
#include <cupy/complex.cuh>

enum class Colour : short { red = 1, blue = -7 };
struct Particle { char kind; double mass; int id; };
struct Span { int* data; int length; };

// The char before the value makes its alignment matter.
template <class T> __global__ void echo(char, T value, unsigned char* out) {
    for (int i = 0; i < sizeof(T); ++i) out[i] = reinterpret_cast<unsigned char*>(&value)[i];
}

#define REAL double
typedef const REAL* __restrict__ Input;
namespace physics {
using Count = unsigned short;
__global__ void total(Input x, Count n, REAL* __restrict__ sum) { while (n) *sum += x[--n]; }
}

__global__ void negate(Span span) { for (int i = 0; i < span.length; ++i) span.data[i] *= -1; }
__global__ void first_lane(const float4* x, float* out) { *out = x->x; }
""")
ECHO = {name: TYPES[f"echo<{name}>"] for name in [*INTEGERS, *OTHERS]}
PARTICLE = np.dtype([("kind", "i1"), ("mass", "f8"), ("id", "i4")], align=True)


class Colour(enum.Enum):
    BLUE = -7


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def received(gpu, type_name, value, size=32):
    out = np.zeros(32, "u1")
    await gpu.launch(ECHO[type_name], (0, value, out), **ONE_THREAD)
    return out[:size].tobytes()


@pytest.mark.slow
async def test_every_integer_width_takes_its_whole_range_and_no_more(gpu):
    for name, dtype in INTEGERS.items():
        limits = np.iinfo(dtype)
        for value in (limits.min, limits.max, np.int8(5), True):
            expected = np.array(value, dtype).tobytes()
            assert await received(gpu, name, value, len(expected)) == expected
        for value in (limits.min - 1, limits.max + 1):
            with pytest.raises(ArgumentError, match=rf"\({limits.min} to {limits.max}\)"):
                await received(gpu, name, value)


async def test_values_are_converted_to_the_parameters_type(gpu):
    for name, value, expected in [
        ("bool", True, b"\1"),
        ("bool", np.False_, b"\0"),
        ("float", 2.0, np.float32(2)),
        ("float", 2, np.float32(2)),
        ("float", np.float64(0.1), np.float32(0.1)),
        ("float", -np.inf, np.float32(-np.inf)),
        ("float", np.array(3.0), np.float32(3)),
        ("double", np.float32(0.5), np.float64(0.5)),
        ("__half", 0.1, np.float16(0.1)),
        ("__nv_bfloat16", 0.1, ml_dtypes.bfloat16(0.1)),
        ("complex<float>", 1 - 2j, np.complex64(1 - 2j)),
        ("complex<double>", 3, np.complex128(3)),
        ("Colour", Colour.BLUE, np.int16(-7)),
        ("float3", (1, 2.5, 3), np.array([1, 2.5, 3], "f4")),
        ("int4", ints(4), ints(4)),
        ("uchar2", [1, 255], b"\1\xff"),
    ]:
        expected = expected if isinstance(expected, bytes) else np.asarray(expected).tobytes()
        assert await received(gpu, name, value, len(expected)) == expected, (name, value)


async def test_a_struct_is_a_structured_scalar_or_its_bytes(gpu):
    class Particle(ctypes.Structure):
        _fields_ = (("kind", ctypes.c_byte), ("mass", ctypes.c_double), ("id", ctypes.c_int))

    record = np.array([(3, 2.5, -4)], PARTICLE)
    for value in (record[0], record, record.tobytes(), Particle(3, 2.5, -4)):
        found = await received(gpu, "Particle", value, 24)
        assert np.frombuffer(found, PARTICLE).tolist() == [(3, 2.5, -4)]


async def test_a_value_that_would_change_is_refused(gpu):
    for name, value, reason in [
        ("int", 2.0, "the float 2.0, but the kernel takes int"),
        ("int", "2", "Pass a number"),
        ("int", None, "is None"),
        ("int", ints(2), "is an array"),
        ("int", await gpu.zeros((), "i4"), "is a device array"),
        ("bool", 2, "outside the range"),
        ("float", 1e39, "too large"),
        ("float", 1j, "real or its imaginary part"),
        ("__half", 70_000, "too large"),
        ("float3", (1, 2), "tuple of 3"),
        ("uchar2", (1, 256), "component, y"),
        ("Particle", bytes(23), "has 23 bytes, but Particle has 24"),
        ("Particle", np.zeros(1, "i1,f8,i4")[0], "align=True"),
        ("Particle", np.zeros(1, [("all", ">f8", 3)])[0], "byte order"),
    ]:
        with pytest.raises(ArgumentError, match=f"argument 2 'value' .*{reason}"):
            await received(gpu, name, value)


async def test_typedefs_macros_namespaces_and_restrict_make_no_difference(gpu):
    kernel, total = TYPES["physics::total"], np.zeros(1)
    await gpu.launch(kernel, {"sum": total, "n": 3, "x": np.broadcast_to(1.5, 3)}, **ONE_THREAD)
    assert total[0] == 4.5
    with pytest.raises(ArgumentError, match="the kernel reads float64"):
        gpu.launch(kernel, (np.ones(3, "f4"), 3, total), **ONE_THREAD)


async def test_arguments_go_by_position_or_by_name(gpu):
    x = ints(2)
    for args in [(x, 2, 1, 2), [x, 2, 1, 2], {"n": 2, "plus": 1, "times": 2, "x": x}]:
        await gpu.launch(affine, args, size=2)
    assert x.tolist() == [7, 15]


async def test_a_bad_call_raises_at_once_and_queues_nothing(gpu):
    await gpu.load(MODULE)
    x, y = np.ones(4, "f4"), await gpu.zeros(4)
    for args, reason in [
        ((2, x, y), "takes 4 arguments, but got 3. Add int n"),
        ((2, x, y, 4, 5), "but got 5"),
        ({"a": 2, "x": x, "y": y, "m": 4}, "no parameter 'm', and 'n' is missing"),
        (x, "args has type ndarray"),
        ((2, x.astype("f8"), y, 4), r"argument 2 'x' is a float64 array.*astype\(\"float32\"\)"),
        ((2, x, y.view("i4"), 4), "argument 3 'y' is an int32 array"),
        ((2, x, np.broadcast_to(x, 4), 4), "argument 3 'y' is read-only"),
        ((2, [1.0], y, 4), "has type list"),
        ((2, 4096, y, 4), "Wrap an address in aiogpu.Pointer"),
        ((2, y[::2], y, 2), "strided view"),
        ((2, np.float32, y, 4), "the kernel takes a pointer"),
    ]:
        with pytest.raises(ArgumentError, match=reason):
            gpu.launch(saxpy, args, size=2)
    for kernel in (MODULE, "saxpy", print, saxpy.bind()):
        with pytest.raises(ArgumentError, match="Expected a kernel"):
            gpu.launch(kernel, size=1)
    assert gpu.pending() == ()


async def test_a_first_launch_reports_through_its_future_and_keeps_what_it_was_given(gpu):
    await gpu.unload(MODULE)
    x = ints(2)
    args = [x, 2, 0, 2]
    bad, good = gpu.launch(affine, (np.ones(2), 2, 0, 2), size=2), gpu.launch(affine, args, size=2)
    args[1] = 100
    with pytest.raises(ArgumentError, match="float64 array"):
        await bad
    await good
    assert x.tolist() == [0, 2]


async def test_void_pointers_take_any_array_none_and_raw_addresses(gpu):
    x, seen = await gpu.zeros(8, "f8"), np.ones(1, "u8")

    async def address(value):
        await gpu.launch(address_of, (value, seen), **ONE_THREAD)
        return int(seen[0])

    assert await address(None) == 0
    assert await address(Pointer(4096)) == 4096
    assert await address(x[3:].view("u1")) == await address(x) + 24
    assert await address(b"host bytes") != 0


async def test_a_raw_pointer_is_ordered_and_keeps_its_owner(gpu, latch):
    x, seen = await gpu.upload(ints(4)), np.zeros(1, "u8")
    await gpu.launch(address_of, (x, seen), **ONE_THREAD)
    await keep_queued(latch, x)
    owner = x[:]
    future = gpu.launch(affine, (Pointer(int(seen[0]), 16, owner), 2, 0, 4), size=4)
    alive = weakref.ref(owner)
    del owner
    reader = gpu.download(x)
    assert (future.state, alive() is None) == ("queued", False)
    latch.release()
    assert (await reader).tolist() == [0, 2, 4, 6]


async def test_a_pointer_inside_a_struct_can_be_declared(gpu, latch):
    await gpu.load(TYPES)
    x, seen = await gpu.upload(ints(4)), np.zeros(1, "u8")
    await gpu.launch(address_of, (x, seen), **ONE_THREAD)
    span = struct.pack("Pi4x", int(seen[0]), 4)
    await keep_queued(latch, x)
    declared = gpu.launch(TYPES["negate"], (Arg(span, writes=[x]),), **ONE_THREAD)
    await gpu.launch(TYPES["negate"], (bytes(16),), **ONE_THREAD)
    assert declared.state == "queued"
    latch.release()
    assert await listed(gpu, x) == [0, -1, -2, -3]


async def test_a_buffer_can_opt_out_of_ordering(gpu, latch):
    await gpu.load(MODULE)
    total = await gpu.zeros(2, "i4")
    await keep_queued(latch, total)
    atomic = gpu.launch(count, (Arg(total, access="atomic"),), **ONE_THREAD)
    await gpu.launch(count, (Arg(total, access="none"),), **ONE_THREAD)
    assert atomic.state == "queued"
    latch.release()
    assert await listed(gpu, total) == [2, 0]


async def test_atomic_work_passes_other_atomic_work_but_readers_wait_for_all(gpu, latch):
    await gpu.load(MODULE)
    total = await gpu.zeros(1, "i4")
    holds, args = [latch.hold(), latch.hold()], (Arg(total, access="atomic"),)
    first = gpu.launch(count, args, **ONE_THREAD, after=holds)
    await gpu.launch(count, args, **ONE_THREAD)
    reader = gpu.download(total)
    assert (first.state, reader.state) == ("queued", "queued")
    latch.release()
    assert (await reader).tolist() == [2]


async def test_a_strided_device_view_needs_opting_in_and_is_ordered_to_its_end(gpu, latch):
    await gpu.load(MODULE)
    x, out = await gpu.upload(ints(8)), np.zeros(4, "i4")
    for view, step, expected in [(x[1::2], 2, [1, 3, 5, 7]), (x[::-2], -2, [7, 5, 3, 1])]:
        await gpu.launch(gather, (Arg(view, strided=True), step, out, 4), size=4)
        assert out.tolist() == expected
    await keep_queued(latch, x[:2])
    gpu.fill(x[:2], 9)
    future = gpu.launch(gather, (Arg(x[::-2], strided=True), -2, out, 4), size=4)
    latch.release()
    await future
    assert out.tolist() == [7, 5, 3, 9]


async def test_a_vector_pointer_needs_whole_aligned_elements(gpu):
    x, out = await gpu.upload(np.arange(9, dtype="f4")), np.zeros(1, "f4")
    await gpu.launch(TYPES["first_lane"], (x[4:8], out), **ONE_THREAD)
    assert out[0] == 4
    for view, reason in [(x[1:5], "multiple of 16"), (x[:5], "whole number of float4")]:
        with pytest.raises(ArgumentError, match=reason):
            gpu.launch(TYPES["first_lane"], (view, out), **ONE_THREAD)


def test_wrappers_check_their_own_fields():
    for make in (
        lambda: Arg(0, access="readonly"),
        lambda: Arg(0, reads=ints(2)),
        lambda: Pointer(-1),
        lambda: Pointer(8, 1.5),
    ):
        with pytest.raises(ArgumentError):
            make()


@pytest.mark.parametrize("way", ["launch", "launch_batch", "record"])
async def test_values_are_taken_at_the_call_so_that_a_loop_can_reuse_them(gpu, way):
    class Entry(ctypes.Structure):
        _fields_ = (("place", ctypes.c_int), ("value", ctypes.c_int))

    kernel = lasting(
        aiogpu.Module("""
        struct Entry { int place, value; };
        __global__ void put(int* out, Entry a, Entry b, Entry c, int2 d, int n) {
            out[a.place] = a.value, out[b.place] = b.value, out[c.place] = c.value;
            out[d.x] = d.y, out[12 + n] = gridDim.x;
        }""")
    )["put"]
    for _ in ("before it is loaded", "and after"):
        out = await gpu.zeros(15, "i4")
        a, c, d, grid = Entry(), Entry(), [0, 0], [0]
        b = np.zeros(1, [("place", "i4"), ("value", "i4")])[0]
        args = {"out": out, "a": a, "b": b, "c": Arg(c), "d": d}
        describe = functools.partial(gpu.launch, kernel) if way == "launch" else kernel.bind
        launches = []
        for n in range(3):
            a.place, b["place"], c.place, d[0] = range(n, 12, 3)
            a.value = b["value"] = c.value = d[1] = grid[0] = n + 1
            args["n"] = n
            given = args if n else tuple(args.values())
            launches.append(describe(given, grid=grid, block=1))
        if way == "launch_batch":
            await gpu.launch_batch(launches)
        elif way == "record":
            await (await gpu.record(launches)).replay()
        assert await listed(gpu, out) == [1, 2, 3] * 5


def test_a_bound_struct_keeps_what_its_attributes_hold():
    class View(ctypes.Structure):
        _fields_ = (("data", ctypes.c_uint64),)

    view = View()
    view.owner = ints(4)
    owner, bound = weakref.ref(view.owner), count.bind((view,), size=1)
    del view
    assert bound.args[0].owner is owner()


async def test_following_an_errors_advice_gives_what_was_meant(gpu):
    module = lasting(
        aiogpu.Module("""
        __global__ void second_byte(const char* p, int* out) { *out = p[1]; }
        __global__ void set(unsigned* p) { *p = 7; }""")
    )
    words, out = np.array([0x0201, 0x0403], "u4"), np.zeros(1, "i4")
    with pytest.raises(ArgumentError, match=r'same bytes with p.view\("int8"\).$'):
        await gpu.launch(module["second_byte"], (words, out), **ONE_THREAD)
    await gpu.launch(module["second_byte"], (words.view("int8"), out), **ONE_THREAD)
    assert out[0] == 2
    for value, advice in [
        (out, r'p.view\("uint32"\)'),  # a converted copy would take the write
        (bytearray(4), r'same bytes with np.frombuffer\(p, "uint32"\)'),
        (0, "Pass None for a null pointer"),
        ((await gpu.zeros((2, 3), "u4")).T, "is in Fortran order.*strided=True"),
    ]:
        with pytest.raises(ArgumentError, match=advice):
            await gpu.launch(module["set"], (value,), **ONE_THREAD)
