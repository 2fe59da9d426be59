"""Every operator on every pair of dtypes, and on Python scalars, over special values."""

import functools
import itertools
import math

import numpy as np
import pytest

import akg_compare as ac
from tests import oracle
from tests.oracle import (
    COMPARISONS,
    COMPLEX,
    DTYPES,
    FLOAT8,
    INTEGERS,
    NUMBERS,
    assert_agrees,
    assert_same,
    lefts,
    rights,
    special,
)
from tests.strict import fuse

PYTHON_INTS = [0, 1, -1, 7, 127, 128, -129, 255, 300, 2049, 65520, 2**24 + 1, 2**31, -(2**31) - 1]
PYTHON_INTS += [2**53 + 1, 2**63 - 1, 2**63, -(2**63), -(2**63) - 1, 2**64 - 1, 2**64, -(2**70)]
PYTHON_FLOATS = [0.0, -0.0, 1.0, 0.1, 0.07, 2.5, -7.0, 1e-45, 5e-324, 1e-8, 65519.9, 65520.0, 1e39]
PYTHON_FLOATS += [2.0**63, 2.0**64, 2.00000001, 1 + 2**-11 + 2**-40, math.inf, -math.inf, math.nan]
PYTHON_COMPLEX = [0j, 1 + 0j, 1 + 1j, 0.1 + 0.7j, -2.5j, complex(1, math.nan), complex(math.inf, 1)]


def comparisons(ops, a, b):
    return {name: getattr(ops, name)(a, b) for name in COMPARISONS}


def arithmetic(ops, a, b, divisor=None):
    """Returns every binary result that exists. `divisor` is `b` with no integer zero."""
    dtype = oracle.common_type(
        *(e if oracle.is_python(e) else np.zeros(1, e.dtype) for e in (a, b))
    )
    names = ["add", "multiply", "divide", "maximum", "minimum"] + ["subtract"] * (dtype != "bool")
    results = {name: getattr(ops, name)(a, b) for name in names}
    if dtype not in COMPLEX and divisor is not None:
        divisor = b if oracle.is_inexact(dtype) else divisor
        results |= {mode: ops.divide(a, divisor, mode) for mode in ("trunc", "floor")}
    return results


def against_each(steps):
    def sweep(ops, a, *others):
        return {
            f"{name}({a.dtype}, {b.dtype})": result
            for b in others
            for name, result in steps(ops, a, b).items()
        }

    return sweep


def on_each(steps):
    def sweep(ops, *operands):
        return {f"{name}({a.dtype})": r for a in operands for name, r in steps(ops, a).items()}

    return sweep


@pytest.mark.parametrize("dtype", DTYPES)
def test_six_comparisons_against_every_dtype(backend, dtype):
    assert_agrees(backend.run, against_each(comparisons), lefts(dtype), *map(rights, DTYPES))


@pytest.mark.parametrize("dtype", NUMBERS)
def test_arithmetic_against_every_dtype(backend, dtype):
    # Operands are converted and then combined, so each common dtype needs all operators once.
    def steps(ops, a, b):
        if a.dtype != b.dtype:
            return {"add": ops.add(a, b), "divide": ops.divide(a, b), "where": ops.where(a, a, b)}
        safe = ops.where(ops.equal(b, 0), True, b)
        return arithmetic(ops, a, b, safe) | {"clip": ops.clip(a, b, ops.add(b, b))}

    assert_agrees(backend.run, against_each(steps), lefts(dtype), *map(rights, NUMBERS))


@pytest.mark.parametrize(
    ("left", "right"),
    [("int8", "uint8"), ("uint64", "int64"), ("float16", "bfloat16"), ("bool", "int32")],
)
def test_all_arithmetic_where_the_common_dtype_is_neither_operands(backend, left, right):
    def steps(ops, a, b):
        return arithmetic(ops, a, b, ops.where(ops.equal(b, 0), True, b))

    assert_agrees(backend.run, steps, lefts(left), rights(right))


def test_float_arithmetic_rounds_as_numpy_on_ordinary_values(backend):
    def steps(ops, *operands):
        results = {}
        for a, b in zip(operands[::2], operands[1::2], strict=True):
            found = arithmetic(ops, a, b, b) | {"abs": ops.abs(a)}
            results |= {f"{name}({a.dtype})": each for name, each in found.items()}
        return results

    rng = np.random.default_rng(0)
    operands = [oracle.sample(rng, t, 20_001) for t in oracle.FLOATS + COMPLEX for _ in range(2)]
    assert_agrees(backend.run, steps, *operands)


def test_unary_operators_on_every_dtype(backend):
    def steps(ops, a):
        names = ["isnan", "isinf", "isfinite", "logical_not"]
        names += ["abs"] * (a.dtype.name in NUMBERS) + ["negative"] * (a.dtype.name in NUMBERS[1:])
        return {name: getattr(ops, name)(a) for name in names}

    assert_agrees(backend.run, on_each(steps), *map(rights, DTYPES))


def test_logical_operators_take_the_truth_of_every_dtype(backend):
    def steps(ops, a, b):
        return {n: getattr(ops, n)(a, b) for n in ("logical_and", "logical_or", "logical_xor")}

    assert_agrees(backend.run, against_each(steps), lefts("float32"), *map(rights, DTYPES))


@pytest.mark.parametrize("dtype", DTYPES)
def test_python_scalars_compare_on_either_side(backend, dtype):
    def steps(ops, x, *scalars):
        results = {}
        for kind, scalar in zip(("bool", "int", "float", "complex"), scalars, strict=True):
            names = COMPARISONS if kind == "int" else ("less", "greater_equal", "not_equal")
            for name in names:
                results[f"{name}(x, {kind})"] = getattr(ops, name)(x, scalar)
                results[f"{name}({kind}, x)"] = getattr(ops, name)(scalar, x)
        return results

    others = map(itertools.cycle, ([False, True], PYTHON_FLOATS, PYTHON_COMPLEX))
    for whole, truth, real, number in zip(PYTHON_INTS, *others, strict=False):
        assert_agrees(backend.run, steps, np.tile(special(dtype), 5), truth, whole, real, number)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "int64", "float16", "complex64"])
def test_a_lone_operator_reads_each_new_scalar(dtype):
    x = special(dtype)
    for scalar in [False, True, *PYTHON_INTS, *PYTHON_FLOATS, *PYTHON_COMPLEX]:
        assert_same(ac.less_equal(x, scalar), oracle.less_equal(x, scalar), scalar)


@pytest.mark.parametrize(
    "scalars", [(True, False), (3, 0, 127), (0.1, -0.0, 1e39, math.nan), (0.1 + 0.7j, 0j)], ids=str
)
def test_arithmetic_with_a_python_scalar_keeps_the_arrays_precision(backend, scalars):
    def steps(ops, scalar, *arrays):
        results = {}
        for x in arrays:
            results[f"{x.dtype} * scalar"] = ops.multiply(x, scalar)
            results[f"scalar / {x.dtype}"] = ops.divide(scalar, x)
            results[f"maximum(scalar, {x.dtype})"] = ops.maximum(scalar, x)
        return results

    for scalar in scalars:
        assert_agrees(backend.run, steps, scalar, *map(rights, NUMBERS))


def test_two_python_scalars_give_numpys_default_dtypes():
    for a, b in [(1, 2), (2**63 - 1, 1), (True, 2.5), (0.1, 0.2), (1j, 2), (True, False)]:
        assert_same(ac.add(a, b), oracle.add(a, b), (a, b))
        assert_same(ac.less(a, b), oracle.less(a, b), (a, b))
    assert ac.less(2**70, 2**70 + 1)


def in_range_of(values, dtype):
    """Replaces the floats that an integer dtype cannot hold, on which machines disagree."""
    if not oracle.is_inexact(values.dtype) or dtype not in INTEGERS:
        return values
    whole, limits = np.trunc(oracle.astype(values, "float64")), np.iinfo(dtype)
    fits = (whole >= limits.min) & (whole < float(limits.max + 1))
    return np.where(fits, values, np.zeros(1, values.dtype))


@pytest.mark.parametrize("targets", [NUMBERS[:5], NUMBERS[5:9], NUMBERS[9:]], ids="-".join)
def test_astype_from_every_dtype(backend, targets):
    pairs = list(itertools.product(DTYPES, targets))

    def steps(ops, *operands):
        return {p: ops.astype(x, p[1]) for p, x in zip(pairs, operands, strict=True)}

    assert_agrees(backend.run, steps, *(in_range_of(rights(old), new) for old, new in pairs))


def test_every_narrow_float_widens_exactly(backend):
    def steps(ops, x):
        results = {to: ops.astype(x, to) for to in (*oracle.FLOATS, "bool")}
        return results | {"isnan": ops.isnan(x), "isinf": ops.isinf(x), "sign": ops.less(x, 0)}

    bits = np.arange(2**16, dtype="uint16")
    operands = [bits.view(each) for each in ("float16", "bfloat16")]
    operands += [bits.astype("uint8").view(each) for each in FLOAT8]
    assert_agrees(backend.run, on_each(steps), *operands)


def around_ties(narrow, wide):
    """Returns each value of a narrow float, each tie between two, and the ties' neighbours."""
    rungs = oracle.ladder(narrow)
    ties = ((rungs[1:] + rungs[:-1]) / 2).astype(wide)
    sizes = [rungs[:-1].astype(wide), ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)]
    return np.concatenate([*sizes, *map(np.negative, sizes)])


def test_narrowing_rounds_once_to_the_nearest_even_at_every_tie(backend):
    def steps(ops, x):
        return {to: ops.astype(x, to) for to in ("float16", "bfloat16")}

    operands = [
        np.concatenate([around_ties("float16", wide), around_ties("bfloat16", wide)])
        for wide in ("float32", "float64")
    ]
    assert_agrees(backend.run, on_each(steps), *operands)


def test_a_nan_with_only_low_bits_set_stays_nan_when_narrowed(backend):
    def steps(ops, x):
        return {to: ops.astype(x, to) for to in ("float16", "bfloat16")}

    singles = np.resize(np.uint32([0x7F800001, 0xFF800001, 0x7FFFFFFF, 0xFFFFFFFF]), 99)
    doubles = np.resize(np.uint64([0x7FF0000000000001, 2**64 - 1, 2**63 - 1]), 99)
    assert_agrees(backend.run, on_each(steps), singles.view("float32"), doubles.view("float64"))


@pytest.mark.parametrize("dtype", FLOAT8)
def test_a_python_float_rounds_to_float8_at_every_tie(backend, dtype):
    every = np.arange(256, dtype="uint8").view(dtype)
    scalars = around_ties(dtype, "float64")
    for scalar in scalars[np.abs(scalars) <= oracle.ladder(dtype)[-2]].tolist():
        assert_same(backend.run(ac.equal, every, scalar), oracle.equal(every, scalar), scalar)


OPTION_PAIRS = [(each, each) for each in DTYPES]
OPTION_PAIRS += [("int64", "uint64"), ("uint64", "int8"), ("int8", "uint8"), ("bool", "int16")]
OPTION_PAIRS += [("float16", "bfloat16"), ("int32", "float32"), ("float32", "uint8")]
OPTION_PAIRS += [("complex64", "float64"), ("float16", "complex64"), ("float8_e5m2", "float32")]


def check_option_pairs(backend, steps, settings):
    def sweep(ops, first, second, *operands):
        return {
            f"{name}({a.dtype}, {b.dtype})": result
            for a, b in zip(operands[::2], operands[1::2], strict=True)
            for name, result in steps(ops, a, b, first, second).items()
        }

    operands = [each for left, right in OPTION_PAIRS for each in (lefts(left), rights(right))]
    for setting in settings:
        assert_agrees(backend.run, sweep, *setting, *operands)


@pytest.mark.exhaustive
def test_tolerance_and_equal_nan(backend):
    def steps(ops, a, b, tolerance, other_tolerance):
        return {
            "tolerance": ops.equal(a, b, tolerance),
            "equal_nan": ops.equal(a, b, equal_nan=True),
            "both, negated": ops.not_equal(a, b, other_tolerance, equal_nan=True),
        }

    tolerances = [0.0, 1e-15, 1.0, 1.5, 255.0, 2.0**63, 2.0**64, math.inf]
    check_option_pairs(backend, steps, zip(tolerances, reversed(tolerances), strict=True))


def test_isclose(backend):
    def steps(ops, a, b, rtol, atol):
        return {"isclose": ops.isclose(a, b, rtol, atol, equal_nan=a.dtype != b.dtype)}

    check_option_pairs(
        backend, steps, [(1e-5, 1e-8), (0.0, 0.0), (0.0, 1.0), (1.0, 0.0), (0.5, 2.5)]
    )


def test_tolerances_against_python_scalars(backend):
    def steps(ops, whole, real, *arrays):
        results = {}
        for x in arrays:
            results[f"equal({x.dtype}, int)"] = ops.equal(x, whole, 2.0)
            results[f"equal(float, {x.dtype})"] = ops.equal(real, x, 0.5)
            results[f"isclose({x.dtype}, int)"] = ops.isclose(x, whole, 0.01, 1)
            results[f"isclose(float, {x.dtype})"] = ops.isclose(real, x, 0.01, 1)
        return results

    arrays = [rights(each) for each in ("bool", "uint8", "int64", "uint64", "float16", "complex64")]
    for whole, real in [(2, 0.1), (256, 2.5), (2049, math.inf), (2**53 + 1, math.nan)]:
        assert_agrees(backend.run, steps, whole, real, *arrays)


@pytest.mark.parametrize(("dtype", "scalar"), [("uint64", -1), ("int64", 2**63), ("uint64", 2**64)])
def test_a_tolerance_reaches_a_python_int_just_outside_the_dtype(dtype, scalar):
    x = special(dtype)
    assert_same(ac.equal(x, scalar, tolerance=2), oracle.equal(x, scalar, 2))


def test_an_integer_tolerance_is_not_rounded():
    assert ac.equal(np.int64([2**53]), np.int64([0]), tolerance=2**53 + 1).tolist() == [True]


def test_dtype_gives_ones_and_zeros(backend):
    function = fuse(lambda a, b: tuple(ac.less(a, b, dtype=each) for each in NUMBERS))
    a, b = lefts("float32"), rights("float32")
    for dtype, result in zip(NUMBERS, backend.run(function, a, b), strict=True):
        assert_same(result, oracle.astype(oracle.less(a, b), dtype), dtype)


@pytest.mark.parametrize("name", COMPARISONS)
def test_a_lone_comparison_takes_dtype(name):
    a, b = lefts("int8"), rights("int8")
    compare = functools.partial(getattr(ac, name), a, b)
    assert_same(compare(dtype="float16"), getattr(np, name)(a, b).astype("float16"))
