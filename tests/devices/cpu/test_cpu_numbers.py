"""Number types and math on the CPU device, against NumPy."""

import math

import numpy as np
import pytest
from support.cpu_harness import load_file, run


@pytest.fixture
def numbers():
    return load_file("numbers.cu")


def test_parameters_by_value(numbers):
    out, vector = np.zeros(4), np.void(np.arange(4, dtype="f4").tobytes())
    run(numbers["by_value"], out, np.int8(7), vector, np.float16(0.5), np.complex128(1 + 2j))
    assert out.tolist() == [7, 3, 0.5, 2]
    parameters = numbers["by_value"].signature.parameters
    assert [(p.name, p.kind, p.size, p.alignment) for p in parameters[2:]] == [
        ("v", "float", 16, 16),
        ("h", "float", 2, 2),
        ("z", "complex", 16, 16),
    ]


def test_every_narrow_float_widens_exactly(numbers):
    bits, out = np.arange(1 << 16, dtype="u2"), np.zeros((1 << 16, 2), "f4")
    run(numbers["widen"], bits, bits, out, grid=len(bits))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(out[:, 0], bits.view("f2").astype("f4"))
        np.testing.assert_array_equal(out[:, 1], (bits.astype("u4") << 16).view("f4"))


@pytest.mark.slow
def test_rounding_to_narrow_floats(numbers):
    # Every tie of both formats, and its neighbours.
    bits = ((np.arange(1 << 20)[:, None] << 12) + np.array([-1, 0, 1])).astype("u4").ravel()
    bits = bits[bits & 0x7FFFFFFF <= 0x7F800000]
    x, half, brain = bits.view("f4"), np.zeros((len(bits), 4), "f2"), np.zeros(len(bits), "u2")
    run(numbers["narrow"], x, half, brain, grid=len(x))
    assert (brain == (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).all()
    with np.errstate(over="ignore", under="ignore"):
        nearest = x.astype("f2")
        down = np.where(nearest > x, np.nextafter(nearest, np.float16(-np.inf)), nearest)
        up = np.where(nearest < x, np.nextafter(nearest, np.float16(np.inf)), nearest)
    assert (half[:, 0].view("u2") == nearest.view("u2")).all()
    assert (half[:, 1:] == np.stack([down, up, np.where(x > 0, down, up)], axis=1)).all()


def test_half_arithmetic(numbers):
    x = np.random.default_rng(0).normal(size=(64, 2)).astype("f2")
    out, total = np.zeros((64, 5), "f2"), np.zeros(1, "u2")
    run(numbers["half_arithmetic"], x, out, total, block=64)
    a, b = x.T
    assert ([a + b, a * b, a / -b, np.maximum(a, b), a[np.arange(64) ^ 1]] == out.T).all()
    assert (total.astype("u4") << 16).view("f4")[0] == 128


def test_complex_arithmetic(numbers):
    z, out = np.array([1 + 2j, -3 + 0.5j]), np.zeros(4, "c16")
    run(numbers["complex_arithmetic"], z, out)
    a, b = z
    expected = [
        a * b + 2 * a - b.conjugate() / a,
        np.exp(a) + np.sqrt(b) + a**b,
        2 * complex(abs(a), np.angle(b)),
        a * a / b.conjugate(),
    ]
    np.testing.assert_allclose(out, expected, rtol=1e-13)


@pytest.mark.parametrize("x", [1e-12, 0.3, 0.75, 0.999999])
def test_real_functions(numbers, x):
    out, angle = np.zeros(11), math.pi * x
    run(numbers["real_functions"], out, np.float64(x))
    np.testing.assert_allclose(out[:2], [x**-0.5, 1 / x], rtol=1e-6)
    expected = [math.sin(angle), math.cos(angle), x, x, x**3, x, 0, math.pi, 4]
    np.testing.assert_allclose(out[2:], expected, rtol=1e-9)


def test_integer_functions(numbers):
    out = np.zeros(16, "i8")
    run(numbers["integer_functions"], out, 0)
    assert out.tolist() == [
        8, 32, 63, 4, 1 << 31, 0x77553311, 0x3F800000, 2, 2**31 - 1, 0, 3, -6, 1, 2, 3, 15,
    ]  # fmt: skip
