"""The expected answers, from NumPy and exact Python arithmetic, under the names that `ac` uses.

A test writes its steps once as `steps(ops, *operands)`; `ops` is then this module or `ac`.
"""

import builtins
import functools
import math
import sys

import ml_dtypes
import numpy as np

import akg_compare as ac
from tests.strict import fuse

INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
FLOATS = ("float16", "bfloat16", "float32", "float64")
COMPLEX = ("complex64", "complex128")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
NUMBERS = ("bool", *INTEGERS, *FLOATS, *COMPLEX)
DTYPES = (*NUMBERS, *FLOAT8)
COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")

# Odd, so that an array of all pairs ends in a partial vector.
SPECIAL_COUNT = 53

_NOT_IN_NUMPY = ("bfloat16", *FLOAT8)
_quiet = np.errstate(all="ignore")


@functools.cache
@_quiet
def special(dtype):
    """Returns the values at which a dtype, or a conversion to another, has an edge."""
    if dtype == "bool":
        values = np.array([False, True])
    elif dtype in INTEGERS:
        limits = np.iinfo(dtype)
        wanted = [limits.min, limits.min + 1, limits.max - 1, limits.max, 0, 1, 2, 3, 7, 17, 100]
        wanted += [-1, -2, -7, -100, -128, -129, -2049, -(2**15), -(2**31), -(2**53) - 1]
        wanted += [2**bits + step for bits in (7, 8, 11, 15, 24, 31, 53, 63) for step in (-1, 0, 1)]
        wanted += [65504, 65520, 2**16, 2**32 - 1, 2**32]
        values = np.array([each for each in wanted if limits.min <= each <= limits.max], dtype)
    elif dtype in COMPLEX:
        limits = np.finfo(dtype)
        parts = (0.0, 1.0, -2.5, math.inf, math.nan, float(limits.max))
        wanted = [complex(real, imag) for real in parts for imag in parts]
        wanted += [complex(-0.0, 0.0), complex(0.0, -0.0), complex(-math.inf, 1), 0.1 + 0.7j]
        wanted += [complex(1, -math.inf), 3 + 4j, 1 / 3 - 0.07j, 0.1, 2**24, 2**53, 2**63, -1, 255]
        wanted += [complex(limits.smallest_subnormal, limits.smallest_normal), 1e-30j]
        values = np.array(wanted, dtype)
    else:
        limits = ml_dtypes.finfo(dtype)
        edges = [limits.max, limits.smallest_normal, limits.smallest_subnormal]
        signed = [0.0, 1.0, 0.1, 0.5, 2.5, 7.0, 128.0, 2.0**31, 2.0**63, math.inf, math.nan]
        wanted = [sign * float(each) for each in signed + edges for sign in (1, -1)]
        wanted += [1 + float(limits.eps), 1 - float(limits.epsneg), 2, 3, 1 / 3, 0.07, 16, 127]
        wanted += [255, 256, 2048, 2049, 65504, 65520, 2**24, 2**24 + 1, 2**32, 2**53, 2**64, 1e-20]
        values = astype(np.array(wanted, "float64"), dtype)
    assert len(values) <= SPECIAL_COUNT
    values = np.resize(values, SPECIAL_COUNT)
    values.flags.writeable = False
    return values


def lefts(dtype):
    """Returns values that, beside `rights` of any dtype, make every pair of special values."""
    return np.repeat(special(dtype), SPECIAL_COUNT)


def rights(dtype):
    return np.tile(special(dtype), SPECIAL_COUNT)


def sample(rng, dtype, shape):
    """Returns special values mixed with ordinary ones, whose sums and products must round."""
    ordinary = rng.normal(size=shape) * 20
    if dtype in COMPLEX:
        ordinary = ordinary + 1j * rng.normal(size=shape)
    elif not is_inexact(dtype):
        ordinary = rng.integers(0, 2 if dtype == "bool" else 100, shape)
    ordinary = astype(np.asarray(ordinary), dtype)
    return np.where(rng.random(shape) < 0.5, ordinary, rng.choice(special(dtype), shape))


def is_inexact(dtype):
    return np.dtype(dtype).name in (*FLOATS, *FLOAT8, *COMPLEX)


def is_python(value):
    return type(value) in (bool, int, float, complex)


def common_type(*operands):
    """Returns the name of the dtype in which operands meet."""
    names = {each.dtype.name for each in operands if not is_python(each)}
    scalars = [each for each in operands if is_python(each)]
    narrow = names & set(_NOT_IN_NUMPY)
    if not narrow:
        return np.result_type(*names, *scalars).name
    held = {"bool", "int8", "uint8"} if narrow == {"bfloat16"} else {"bool"}
    if len(narrow) == 1 and names - narrow <= held and complex not in map(type, scalars):
        return narrow.pop()
    return np.result_type("float32", *(names - narrow), *scalars).name


@functools.cache
@_quiet
def ladder(dtype):
    """Returns a narrow float's magnitudes in order of their bits, up to the first to overflow."""
    bits = np.arange(2 ** (8 * np.dtype(dtype).itemsize - 1), dtype=f"u{np.dtype(dtype).itemsize}")
    values = bits.view(dtype).astype("float64")
    values = values[np.isfinite(values)]
    return np.append(values, 2 * values[-1] - values[-2])


def _round_once(values, dtype):
    """Rounds float64 to the nearest, ties to even. ml_dtypes may round to float32 on the way."""
    rungs, size = ladder(dtype), np.abs(values)
    above = np.clip(np.searchsorted(rungs, size), 1, len(rungs) - 1)
    middle = (rungs[above - 1] + rungs[above]) / 2
    goes_up = (size > middle) | ((size == middle) & (above % 2 == 0))
    nearest = np.where(np.isnan(values), np.nan, rungs[above - 1 + goes_up])
    return np.asarray(np.copysign(nearest, values)).astype("float32").astype(dtype)


@_quiet
def astype(value, dtype):
    value, name = np.asarray(value), np.dtype(dtype).name
    if value.dtype.name == name:
        return value.astype(name)
    if value.dtype.name in _NOT_IN_NUMPY:
        value = value.astype("float32")
    if value.dtype.kind == "c" and name not in (*COMPLEX, "bool"):
        value = value.real
    if name in _NOT_IN_NUMPY:
        return _round_once(value.astype("float64"), name)
    return value.astype(name)


@_quiet
def _as(value, dtype):
    """Converts an operand. A Python int that does not fit raises OverflowError."""
    if not is_python(value):
        return astype(value, dtype)
    return astype(float(value), dtype) if dtype in _NOT_IN_NUMPY else np.asarray(value, dtype)


@_quiet
def _apply(function, *operands):
    """Runs a NumPy function, by way of float32 where NumPy lacks the dtype."""
    dtype = common_type(*operands)
    if dtype not in _NOT_IN_NUMPY:
        return np.asarray(function(*(e if is_python(e) else _wide(e) for e in operands)))
    result = np.asarray(function(*(_as(each, dtype).astype("float32") for each in operands)))
    return result if result.dtype == bool else result.astype(dtype)


def _wide(array):
    return array.astype("float32") if array.dtype.name in _NOT_IN_NUMPY else array


def _are_whole(*operands):
    return not builtins.any(
        type(each) in (float, complex) if is_python(each) else is_inexact(each.dtype)
        for each in operands
    )


def _exact(value):
    """Returns an array of Python ints, of rank 1 or more so that it stays an array."""
    return np.array(value, object, ndmin=1) + 0


def _compare(function, a, b):
    if _are_whole(a, b) and (type(a) is int or type(b) is int):
        return function(_exact(a), _exact(b)).reshape(np.broadcast_shapes(np.shape(a), np.shape(b)))
    return _apply(function, a, b)


less = functools.partial(_compare, np.less)
less_equal = functools.partial(_compare, np.less_equal)
greater = functools.partial(_compare, np.greater)
greater_equal = functools.partial(_compare, np.greater_equal)
isnan = functools.partial(_apply, np.isnan)
isinf = functools.partial(_apply, np.isinf)
isfinite = functools.partial(_apply, np.isfinite)
add = functools.partial(_apply, np.add)
subtract = functools.partial(_apply, np.subtract)
multiply = functools.partial(_apply, np.multiply)
negative = functools.partial(_apply, np.negative)
abs = functools.partial(_apply, np.abs)


@_quiet
def equal(a, b, tolerance=0.0, equal_nan=False):
    same = _compare(np.equal, a, b)
    if tolerance and _are_whole(a, b):
        same = same | (np.abs(_exact(a) - _exact(b)) < tolerance).reshape(same.shape)
    elif tolerance:
        x, y = (astype(_as(each, common_type(a, b)), "complex128") for each in (a, b))
        real, imag = (
            (one == other) | (np.abs(one - other) < tolerance)
            for one, other in ((x.real, y.real), (x.imag, y.imag))
        )
        same = real & imag
    return same | (isnan(a) & isnan(b)) if equal_nan else same


def not_equal(a, b, tolerance=0.0, equal_nan=False):
    return ~equal(a, b, tolerance, equal_nan)


@_quiet
def isclose(a, b, rtol=1e-5, atol=1e-8, equal_nan=False):
    a, b = (e if is_python(e) or e.dtype.name not in FLOAT8 else _wide(e) for e in (a, b))
    if builtins.all(is_python(each) or each.dtype.name != "bfloat16" for each in (a, b)):
        return np.asarray(np.isclose(a, b, rtol, atol, equal_nan))
    if is_python(b):
        bound = atol + rtol * builtins.abs(b)
    else:
        b = b if is_inexact(b.dtype) else b.astype("float64")
        bound = add(atol, multiply(rtol, abs(b)))
    return less_equal(abs(subtract(a, b)), bound) & isfinite(b) | equal(a, b, 0.0, equal_nan)


def _truth(value):
    return np.asarray(bool(value)) if is_python(value) else astype(value, "bool")


def logical_and(a, b):
    return _truth(a) & _truth(b)


def logical_or(a, b):
    return _truth(a) | _truth(b)


def logical_xor(a, b):
    return _truth(a) ^ _truth(b)


def logical_not(a):
    return ~_truth(a)


def divide(a, b, rounding_mode=None):
    if rounding_mode is None:
        return _apply(np.true_divide, a, b)
    floor = _apply(np.floor_divide, a, b)
    if is_inexact(floor.dtype):
        return floor if rounding_mode == "floor" else _apply(np.trunc, divide(a, b))
    a, b = _as(a, floor.dtype.name), _as(b, floor.dtype.name)
    if floor.size and not b.all():
        raise ZeroDivisionError
    if rounding_mode == "floor":
        return floor
    return np.asarray(floor + ((np.fmod(a, b) != 0) & ((a < 0) != (b < 0))))


def _extreme(function, zero_is_negative, a, b):
    def with_signed_zeros(x, y):
        result = np.asarray(function(x, y))
        if result.dtype.kind != "f":
            return result
        x, y = _as(x, result.dtype.name), _as(y, result.dtype.name)
        zero = np.where(zero_is_negative(np.signbit(x), np.signbit(y)), -0.0, 0.0)
        return np.where((x == 0) & (y == 0), zero.astype(result.dtype), result)

    return _apply(with_signed_zeros, a, b)


maximum = functools.partial(_extreme, np.maximum, np.logical_and)
minimum = functools.partial(_extreme, np.minimum, np.logical_or)


def clip(a, low, high):
    dtype = common_type(a, low, high)
    if dtype in INTEGERS:
        return np.asarray(np.clip(a, low, high))
    return minimum(maximum(_as(a, dtype), _as(low, dtype)), _as(high, dtype))


def where(mask, a, b):
    dtype = common_type(a, b)
    return np.where(_truth(mask), _as(a, dtype), _as(b, dtype))


def any(mask, axis=None, keepdims=False):
    return np.any(_truth(mask), axis, keepdims=keepdims)


def all(mask, axis=None, keepdims=False):
    return np.all(_truth(mask), axis, keepdims=keepdims)


def count(mask, axis=None, keepdims=False):
    return np.sum(_truth(mask), axis, "int64", keepdims=keepdims)


def packbits(mask):
    return np.packbits(_truth(mask).ravel(), bitorder="little")


@_quiet
def differing(actual, expected):
    """Returns where two arrays of one dtype differ in their bits. Any NaN equals any NaN."""
    if expected.dtype.kind == "c":
        return differing(actual.real, expected.real) | differing(actual.imag, expected.imag)
    bits = f"u{expected.itemsize}"
    wrong = actual.view(bits) != expected.view(bits)
    return wrong & ~(isnan(actual) & isnan(expected)) if is_inexact(expected.dtype) else wrong


def complaint(actual, expected, operands=()):
    """Says how a result is wrong, with the operands' values there, or returns None."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"got {actual.dtype}{actual.shape}, expected {expected.dtype}{expected.shape}"
    wrong = np.flatnonzero(differing(actual, expected))
    if not len(wrong):
        return None
    index = tuple(map(int, np.unravel_index(wrong[0], expected.shape)))
    inputs = [
        each if is_python(each) else f"{each.dtype} {each[index].item()}"
        for each in operands
        if is_python(each) or each.shape == expected.shape
    ]
    return (
        f"{len(wrong)} of {expected.size} wrong; at {index} got {actual[index].item()}, "
        f"expected {expected[index].item()}, from {inputs}"
    )


def assert_same(actual, expected, note=""):
    __tracebackhide__ = True
    found = complaint(actual, expected)
    assert found is None, f"{note} {found}"


@functools.cache
def _fused(steps):
    return fuse(lambda *operands: tuple(steps(ac, *operands).values()))


def assert_agrees(run, steps, *operands, note="", reference=None):
    """Checks the dict of results that `steps` builds, run as one fused function by `run`."""
    __tracebackhide__ = True
    expected = steps(reference or sys.modules[__name__], *operands)
    assert expected, "the steps give no result to check"
    actual = run(_fused(steps), *operands)
    wrong = [
        f"{label}: {found}"
        for (label, wanted), got in zip(expected.items(), actual, strict=True)
        if (found := complaint(got, wanted, operands))
    ]
    assert not wrong, "\n".join([f"{note} {len(wrong)} results are wrong", *wrong[:12]])
