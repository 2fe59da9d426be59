"""The arithmetic that only NumPy's spellings reach, on every pair of special values."""

import math

import numpy as np
import pytest

import akg_compare as ac
from tests.frontend.unchanged import assert_unchanged
from tests.strict import fuse

INTEGERS = ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"]
FLOATS = ["float16", "float32", "float64"]


def special(dtype):
    if dtype in FLOATS:
        info = np.finfo(dtype)
        sizes = [
            0,
            info.smallest_subnormal,
            0.3,
            0.5,
            1,
            1.5,
            2.5,
            7,
            1e3 + 0.5,
            info.max,
            math.inf,
        ]
        return np.array([*sizes, *(-float(size) for size in sizes), math.nan], dtype)
    info, width = np.iinfo(dtype), 8 * np.dtype(dtype).itemsize
    values = {0, 1, 2, 3, 7, -1, -3, width - 1, width, width + 1, info.min, info.min + 1, info.max}
    return np.array(sorted(each for each in values if each >= info.min), dtype)


def pairs(dtype):
    return [each.ravel() for each in np.meshgrid(special(dtype), special(dtype))]


def on_floats(a, b):
    # Of two zeros, NumPy's vector and scalar loops of fmax take different ones.
    ignoring = [function(a, b) + 0.0 for function in (np.fmax, np.fmin)]
    rounded = [function(a) for function in (np.floor, np.ceil, np.trunc, np.rint, np.round)]
    return (
        *(a % b, np.fmod(a, b), np.copysign(a, b), np.heaviside(a, b), *ignoring, *rounded),
        *(np.maximum(a, b), np.minimum(a, b), np.maximum(a, 0), np.minimum(0.0, a)),
        *(np.clip(a, 0, 1), np.clip(a, -0.0, None), np.clip(a, b, 2.0), a.clip(-1, -0.0)),
        *(a**2, a**0.5, a**-1, a**0, a**1, np.square(a), np.sqrt(a), np.reciprocal(a), +a),
        *(np.sign(a), np.signbit(a), np.fabs(a), np.deg2rad(a), np.rad2deg(a), a.real, a.imag),
        *(np.round(a, 1), np.round(a, -1), np.nan_to_num(a), np.nan_to_num(a, posinf=9, nan=-1)),
    )


def on_integers(a, b):
    divisor = np.where(b == 0, 5, b)
    return (
        *(a % divisor, np.fmod(a, divisor), a % 8, a % 7, *divmod(a, 3), a << b, a >> b, 1 << b),
        *(a**0, a**2, a**5, 2 ** (b & 63), np.square(a), np.sqrt(a), np.sign(a), np.signbit(a)),
        *(np.bitwise_count(a), np.floor(a), np.rint(a), np.fmax(a, b), np.copysign(a, b), a**0.5),
    )


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_special_values(backend, dtype):
    assert_unchanged(on_floats if dtype in FLOATS else on_integers, *pairs(dtype), backend=backend)


@pytest.mark.parametrize("dtype", ["int8", "uint32"])
def test_powers_of_integers_wrap(backend, dtype):
    assert_unchanged(lambda a, b: a ** np.maximum(b, 0), *pairs(dtype), backend=backend)


def test_bools_and_complex_numbers(backend):
    def function(m, z):
        return m**2, m << m, np.sqrt(m), m % 2, z.real, z.imag, z**2, z.conj(), np.round(z)

    z = np.complex64([1.5 - 2.5j, -0.0, math.inf + 1j])
    assert_unchanged(function, np.array([True, False, True]), z, backend=backend)


def test_python_scalars_keep_pythons_meaning():
    def function(x, radius, bit):
        return x < radius**2, (x.astype(int) & (1 << bit)) > 0, x * math.cos(radius), x * bit**2

    fused = fuse(function)
    for radius, bit in [(0.1, 0), (2.7, 2), (3, 1)]:
        assert_unchanged(function, np.float32([0, 0.01, 5, 7.29]), radius, bit, fused=fused)


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda a: 5 % a, ac.DivisionByZeroError),
        (lambda a: a % 0, ac.DivisionByZeroError),
        (lambda a: 2**a, ac.DomainError),
        (lambda a: a**-1, ac.DomainError),
        (lambda a: a**300, ac.ScalarOverflowError),
        (lambda a: a << 1.0, ac.DTypeError),
    ],
)
def test_errors(function, error):
    with pytest.raises(error):
        fuse(function)(np.int8([1, 0, -1]))
