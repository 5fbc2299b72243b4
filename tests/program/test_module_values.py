"""Converting values and checking arrays."""

import enum
import math
import struct

import numpy as np
import pytest

from aiogpu._program.binary import declared
from aiogpu._program.signature import Parameter
from aiogpu._work.arrays import Array
from aiogpu._work.elements import check_array, usual_format
from aiogpu._work.values import Mismatch, pack_value

PAIR = np.dtype([("a", "i4"), ("b", "f8")], align=True)
SPECIAL = {
    "Pair": Parameter("x", "Pair", "struct", 16, 8),
    "Pair*": Parameter("x", "Pair*", "struct", 16, 8, pointer_depth=1),
}


class Mode(enum.Enum):
    FAST = 2


class DeviceScalar:
    shape = ()

    def __index__(self):
        raise AssertionError("this would wait for the device")


def array_of(dtype, nbytes):
    dtype = np.dtype(dtype)
    return Array(None, 0, (nbytes // dtype.itemsize,), None, dtype, on_device=True)


def parameter(text):
    return SPECIAL.get(text) or declared.parse("k", f"{text} x").parameters[0]


@pytest.mark.parametrize("bits", [8, 16, 32, 64])
@pytest.mark.parametrize("kind", ["int", "uint"])
def test_integers_take_their_whole_range_and_no_more(kind, bits):
    target, limits = parameter(f"{kind}{bits}_t"), np.iinfo(f"{kind}{bits}")
    for value in (limits.min, limits.max):
        assert pack_value(target, value) == np.array(value, limits.dtype).tobytes()
    for value in (limits.min - 1, limits.max + 1, 10**5000):
        with pytest.raises(Mismatch, match=f"{limits.min} to {limits.max}"):
            pack_value(target, value)


@pytest.mark.parametrize(
    ("declaration", "value", "expected"),
    [
        ("bool", np.True_, b"\1"),
        ("char", b"A", b"A"),
        ("int", np.array(-2, ">i8"), struct.pack("i", -2)),
        ("short", Mode.FAST, b"\2\0"),
        ("float", 2, struct.pack("f", 2)),
        ("float", -math.inf, struct.pack("f", -math.inf)),
        ("double", np.float32(0.5), struct.pack("d", 0.5)),
        ("__half", 65504, b"\xff\x7b"),
        ("__nv_bfloat16", 1.0, b"\x80\x3f"),
        ("__nv_bfloat16", 1 + 2**-8, b"\x80\x3f"),
        ("__nv_bfloat16", 1 + 2**-8 + 2**-40, b"\x81\x3f"),
        ("__nv_bfloat16", -(2**-133), b"\x01\x80"),
        ("__nv_bfloat16", math.nan, b"\xc0\x7f"),
        ("complex<float>", 1 + 2j, struct.pack("2f", 1, 2)),
        ("complex<double>", 3, struct.pack("2d", 3, 0)),
        ("cuComplex", 1 + 2j, struct.pack("2f", 1, 2)),
        ("float3", [1, 2, 3.5], struct.pack("3f", 1, 2, 3.5)),
        ("uchar2", np.array([1, 2]), b"\1\2"),
        ("int1", (5,), struct.pack("i", 5)),
        ("Pair", np.zeros(1, PAIR), bytes(16)),
        ("Pair", struct.pack("id", 1, 2), struct.pack("id", 1, 2)),
    ],
)
def test_values_become_the_declared_type(declaration, value, expected):
    assert pack_value(parameter(declaration), value) == expected


@pytest.mark.parametrize(
    ("declaration", "value", "advice"),
    [
        ("int", 2.0, r"int\(\) or round"),
        ("int", np.float32(2), r"int\(\) or round"),
        ("int", "2", "Pass a number"),
        ("int", None, "is None"),
        ("int", np.timedelta64(2, "s"), "Pass a number"),
        ("int", np.arange(2), "is an array"),
        ("int", DeviceScalar(), "from the host"),
        ("int", b"1234", "Pass a number"),
        ("bool", 2, "0 to 1"),
        ("float", 1e39, "too large"),
        ("double", 10**400, "too large"),
        ("__half", 65520.0, "too large"),
        ("__nv_bfloat16", 3.4e38, "too large"),
        ("complex<float>", 1e39j, "too large"),
        ("float", 1j, "real or"),
        ("float4", (1, 2, 3), "tuple of 4"),
        ("int2", (1, 2.5), "component, y, that is the float 2.5"),
        ("Pair", (1, 2.0), "structured scalar or 16 bytes"),
        ("Pair", np.zeros((), "i4,f8"), "has 12 bytes.*align=True"),
        ("Pair", np.zeros((), ">i8,>f8"), "native byte order"),
    ],
)
def test_values_that_do_not_fit_are_refused(declaration, value, advice):
    with pytest.raises(Mismatch, match=advice):
        pack_value(parameter(declaration), value)


@pytest.mark.parametrize(
    ("declaration", "usual", "accepted", "refused"),
    [
        ("const float*", "f4", ["f4"], ["f8", "i4", "u1"]),
        ("int*", "i4", ["i4"], ["u4", "i8"]),
        ("long long*", "i8", ["l", "q"], ["m8[s]"]),
        ("bool*", "?", ["?"], ["u1"]),
        ("char*", "i1", ["i1", "u1", "S1"], ["?", "i2"]),
        ("signed char*", "i1", ["i1"], ["u1"]),
        ("__half*", "f2", ["f2"], ["u2"]),
        ("__nv_bfloat16*", "bfloat16", ["u2", "V2"], ["f2", "f4"]),
        ("complex<float>*", "c8", ["c8"], ["f8", "c16"]),
        ("float2*", "f4", ["f4", "c8", "f4,f4"], ["f8", "c16", "i4,i4"]),
        ("float**", "u8", ["u8", "i8"], ["f4", "f8"]),
        ("Pair*", None, [PAIR, "u1"], ["i4,f8", "f4"]),
        ("void*", None, ["u1", "f4", PAIR], ["O"]),
        ("struct Hidden*", None, ["u1", PAIR], ["O", "f4"]),
    ],
)
def test_which_arrays_a_pointer_takes(declaration, usual, accepted, refused):
    pointer = parameter(declaration)
    assert (usual_format(pointer) or [None])[0] == (
        usual if usual in (None, "bfloat16") else np.dtype(usual).name
    )
    for dtype in accepted:
        check_array(pointer, array_of(dtype, 48))
    for dtype in refused:
        with pytest.raises(Mismatch):
            check_array(pointer, array_of(dtype, 48))


def test_array_errors_give_the_remedy():
    with pytest.raises(Mismatch) as caught:
        check_array(parameter("const float*"), array_of("f8", 8))
    assert str(caught.value) == (
        'is a float64 array, but the kernel reads float32. Convert it with x.astype("float32").'
    )
    with pytest.raises(Mismatch, match="whole number of float4"):
        check_array(parameter("float4*"), array_of("f4", 24))


def test_bfloat16_agrees_with_ml_dtypes():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    values = np.random.default_rng(0).integers(0, 0x7F000000, 2000, "u4").view("f4")
    target = parameter("__nv_bfloat16")
    assert b"".join(pack_value(target, v) for v in values) == values.astype(bfloat16).tobytes()
    assert pack_value(target, bfloat16(1)) == b"\x80\x3f"
    check_array(parameter("__nv_bfloat16*"), array_of(bfloat16, 2))
