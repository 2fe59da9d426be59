"""The rules that NumPy leaves open, and the cases that are easy to get wrong."""

from math import inf, nan
from typing import Any, NamedTuple

import numpy as np
import pytest

import akg_compare as ac
from tests.oracle import assert_same, complaint
from tests.strict import fuse

# One element, less than a vector, and whole tiles followed by a tail of every vector width.
LENGTHS = (1, 3, 2 * 4096 + 511)


def maker(dtype):
    return lambda value: np.array([value], dtype)


b8, i8, i16, i32, i64 = map(maker, ("bool", "int8", "int16", "int32", "int64"))
u8, u32, u64 = map(maker, ("uint8", "uint32", "uint64"))
f16, bf16, f32, f64 = map(maker, ("float16", "bfloat16", "float32", "float64"))
e4m3, e5m2, c64, c128 = map(maker, ("float8_e4m3fn", "float8_e5m2", "complex64", "complex128"))
YES, NO = b8(True), b8(False)


def byte(value):
    return u8(value).view(bool)


class Row(NamedTuple):
    function: Any
    operands: tuple
    answer: np.ndarray


def row(function, *operands, gives, **options):
    if options:
        return Row(lambda *values: function(*values, **options), operands, gives)
    return Row(function, operands, gives)


def trunc(a, b):
    return ac.divide(a, b, rounding_mode="trunc")


def floor(a, b):
    return ac.divide(a, b, rounding_mode="floor")


GROUPS = {
    "nan and infinity": [
        row(ac.not_equal, f32(nan), f32(1), gives=YES),
        row(fuse(lambda x: x != x), f32(nan), gives=YES),
        row(fuse(lambda x: x == x), f32(nan), gives=NO),
        row(fuse(lambda x, y: ~(x < y)), f32(nan), f32(1), gives=YES),
        row(fuse(lambda x, y: (x < y) | (x >= y)), f32(nan), f32(1), gives=NO),
        row(fuse(lambda x: x - x), f32(inf), gives=f32(nan)),
        row(fuse(lambda x: x * 0), f32(inf), gives=f32(nan)),
        row(ac.maximum, f32(nan), f32(1), gives=f32(nan)),
        row(ac.maximum, f32(1), f32(nan), gives=f32(nan)),
        row(ac.minimum, f32(nan), f32(1), gives=f32(nan)),
        row(ac.minimum, f32(1), f32(nan), gives=f32(nan)),
        row(ac.isnan, bf16(nan), gives=YES),
    ],
    "zeros and rounding": [
        row(ac.equal, f32(1e-20), f32(0), gives=NO),
        row(ac.greater, f32(1e-45), 0, gives=YES),
        row(ac.equal, f32(-0.0), 0.0, gives=YES),
        row(ac.maximum, f32(-0.0), f32(0.0), gives=f32(0.0)),
        row(ac.maximum, f32(0.0), f32(-0.0), gives=f32(0.0)),
        row(ac.minimum, f32(-0.0), f32(0.0), gives=f32(-0.0)),
        row(ac.minimum, f32(0.0), f32(-0.0), gives=f32(-0.0)),
        row(fuse(lambda x, y: x * x - y), f32(1 + 2**-12), f32(1 + 2**-11), gives=f32(0)),
        row(fuse(lambda x: x + 1 + 1), f16(2048), gives=f16(2048)),
        row(fuse(lambda x: x + 1 + 1), bf16(256), gives=bf16(256)),
    ],
    "mixed integers": [
        row(fuse(lambda x: x + 1 > x), i32(2**31 - 1), gives=NO),
        row(fuse(lambda x: x + 1 > x), u8(255), gives=NO),
        row(ac.less, i32(-1), u32(1), gives=YES),
        row(ac.less, i64(-1), u64(2**63), gives=YES),
        row(ac.equal, i64(2**63 - 1), u64(2**63), gives=NO),
        row(ac.equal, i32(2049), f16(2048), gives=NO),
    ],
    "scalars and narrow floats": [
        row(ac.less, u8(7), -1, gives=NO),
        row(ac.equal, i8(44), 300, gives=NO),
        row(ac.less, i64(1), 2**70, gives=YES),
        row(ac.greater_equal, f32(2), np.array(2.00000001), gives=NO),
        row(ac.greater_equal, f32(2), np.float64(2.00000001), gives=NO),
        row(ac.greater_equal, f32(2), 2.00000001, gives=YES),
        row(ac.less_equal, f32(0.07), 0.07, gives=YES),
        row(ac.equal, f16(0.1), 0.1, gives=YES),
        row(ac.less, i32(2), 2.5, gives=YES),
        row(ac.equal, bf16(0.1), 0.1, gives=YES),
        row(ac.equal, e4m3(0.1), 0.1, gives=YES),
        row(ac.equal, e5m2(0.1), 0.1, gives=YES),
        row(ac.add, bf16(2**20), f16(1), gives=f32(2**20 + 1)),
    ],
    "division": [
        row(trunc, i32(-7), i32(2), gives=i32(-3)),
        row(floor, i32(-7), i32(2), gives=i32(-4)),
        row(trunc, i32(-(2**31)), i32(-1), gives=i32(-(2**31))),
        row(floor, i64(-(2**63)), -1, gives=i64(-(2**63))),
        row(floor, f64(1), f64(0.1), gives=f64(9)),
        row(floor, f32(-5), f32(inf), gives=f32(-1)),
        row(ac.divide, i32(1), i32(0), gives=f64(inf)),
        row(fuse(lambda a, b: ac.where(b != 0, a // b, 9)), i32(1), i32(0), gives=i32(9)),
        row(fuse(lambda a, b: ac.where(b == 0, 9, a // b + 1)), i32(1), i32(0), gives=i32(9)),
    ],
    "bool": [
        row(ac.multiply, YES, NO, gives=NO),
        row(ac.add, YES, YES, gives=YES),
        row(ac.less, NO, YES, gives=YES),
        row(ac.equal, byte(2), byte(255), gives=YES),
        row(ac.less, byte(2), byte(255), gives=NO),
        row(ac.multiply, byte(2), byte(1), gives=YES),
        row(ac.logical_xor, byte(2), byte(1), gives=NO),
        row(fuse(lambda x: ~x), byte(2), gives=NO),
        row(ac.add, byte(255), u8(1), gives=u8(2)),
        row(ac.where, byte(2), 1.0, 0.0, gives=f64(1)),
    ],
    "closeness": [
        row(ac.isclose, f64(inf), f64(inf), gives=YES),
        row(ac.isclose, f64(inf), f64(1e308), rtol=1, gives=NO),
        row(ac.isclose, f64(1e308), f64(inf), rtol=1, gives=NO),
        row(ac.isclose, u8(4), u8(6), rtol=0, atol=3, gives=YES),
        row(ac.isclose, f64(101), f64(100), rtol=0.01, atol=0, gives=YES),
        row(ac.isclose, i64(2**53 + 1), i64(2**53), rtol=0, atol=0, gives=YES),
        row(ac.equal, f64(1), f64(1.5), tolerance=0.5, gives=NO),
        row(ac.equal, f64(1), f64(1.25), tolerance=0.5, gives=YES),
        row(ac.equal, f64(1e-20), f64(0), tolerance=1e-15, gives=YES),
        row(ac.equal, f64(inf), f64(inf), tolerance=0.5, gives=YES),
        row(ac.equal, f64(inf), f64(1e308), tolerance=inf, gives=NO),
        row(ac.not_equal, f64(nan), f64(nan), tolerance=0.5, gives=YES),
        row(ac.equal, f32(nan), f32(nan), equal_nan=True, gives=YES),
        row(ac.not_equal, f32(nan), f32(nan), equal_nan=True, gives=NO),
    ],
    "complex": [
        row(ac.less, c64(1 + 9j), c64(2), gives=YES),
        row(ac.less, c64(1 + 1j), c64(1 + 2j), gives=YES),
        row(ac.less, c64(complex(1, nan)), c64(2), gives=NO),
        row(ac.less, c64(1), c64(complex(2, nan)), gives=NO),
        row(ac.greater_equal, c64(complex(2, nan)), c64(1), gives=NO),
        row(ac.equal, c128(0), c128(0.9 + 0.9j), tolerance=1.0, gives=YES),
        row(ac.equal, c128(0), c128(1j), tolerance=1.0, gives=NO),
        row(ac.equal, c64(complex(nan, 1)), c64(complex(2, nan)), equal_nan=True, gives=YES),
    ],
}


def stretched(operand, length, step=1):
    if np.ndim(operand) == 0:
        return operand
    return np.repeat(operand, length * step)[::step]


@pytest.mark.parametrize(
    "case",
    [pytest.param(r, id=f"{g} {n}") for g, rows in GROUPS.items() for n, r in enumerate(rows)],
)
def test_each_case_as_its_own_kernel(case):
    for length in LENGTHS:
        result = case.function(*(stretched(each, length) for each in case.operands))
        assert_same(result, stretched(case.answer, length), f"length {length}:")


@pytest.mark.parametrize("group", GROUPS)
def test_each_group_of_cases_fused(backend, group):
    rows = GROUPS[group]

    @fuse
    def together(*operands):
        rest = iter(operands)
        return tuple(case.function(*(next(rest) for _ in case.operands)) for case in rows)

    # A stride that is not compiled in keeps the CPU's loop scalar.
    layouts = [(length, 1) for length in LENGTHS] + [(67, 3)] * (backend.name == "cpu")
    for length, step in layouts:
        operands = [stretched(each, length, step) for case in rows for each in case.operands]
        results = backend.run(together, *operands)
        found = [
            complaint(result, stretched(case.answer, length))
            for case, result in zip(rows, results, strict=True)
        ]
        assert found == [None] * len(rows), (length, step)


def places(length):
    return sorted({0, length // 2, length - 1})


@pytest.mark.parametrize("length", LENGTHS)
def test_a_buffer_with_a_nan_is_not_equal_to_itself(backend, length):
    for place in places(length):
        x = np.zeros(length, "float32")
        x[place] = nan
        assert_same(backend.run(ac.equal, x, x), np.arange(length) != place)
        assert not backend.run(ac.array_equal, x, x)
        assert backend.run(ac.array_equal, x, x, equal_nan=True)
        assert not ac.allclose(x, x)
        assert ac.allclose(x, x, equal_nan=True)


def test_array_equal_does_not_broadcast():
    ones = np.ones((2, 3), "float32")
    assert ac.array_equal(ones, ones.copy()) is True
    for other in (ones[0], ones[:1], ones.reshape(3, 2), ones[:0], 1.0):
        assert ac.array_equal(ones, other) is False
    assert ac.array_equal(ones[:0], ones[:0]) is True


@pytest.mark.parametrize(
    ("function", "array", "scalar"),
    [(ac.maximum, u8(9), -200), (ac.add, i16(3), 40000), (floor, u8(9), 256)],
)
def test_a_python_int_that_does_not_fit_overflows(backend, function, array, scalar):
    assert backend.run(function, array, 1).dtype == array.dtype
    with pytest.raises(OverflowError, match=str(scalar)):
        backend.run(function, array, scalar)
    with pytest.raises(OverflowError, match=str(scalar)):
        function(scalar, array)


def test_where_refuses_a_python_int_that_does_not_fit():
    with pytest.raises(OverflowError, match="300"):
        ac.where(YES, u8(1), 300)


def test_clip_takes_bounds_beyond_the_dtype_and_no_bounds():
    x = np.uint8([0, 7, 255])
    for low, high in [(-5, 300), (5, 2**70), (9, 3), (None, 6), (8, None), (None, None)]:
        assert_same(ac.clip(x, low, high), np.clip(x, low, high), (low, high))


@pytest.mark.parametrize("length", LENGTHS)
def test_one_zero_divisor_anywhere_raises(backend, length):
    ones = np.ones(length, "int32")
    for place in places(length):
        divisor = ones.copy()
        divisor[place] = 0
        with pytest.raises(ac.DivisionByZeroError):
            backend.run(trunc, ones, divisor)
        assert_same(backend.run(trunc, divisor, ones), divisor)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (u8(1), 0),
        (1, i64(0)),
        (1, 0),
        (YES, NO),
        (np.int32(1), np.int32(0)),
        (np.ones((3, 4), "int8"), np.int8([[1], [0], [1]])),
        (np.ones(900_000, "int32"), np.arange(900_000, dtype="int32") - 899_000),
    ],
)
def test_a_zero_divisor_raises_for_any_kind_of_operand(a, b):
    with pytest.raises(ac.DivisionByZeroError):
        floor(a, b)


def test_a_zero_divisor_that_meets_no_element_does_not_raise():
    assert floor(np.ones((0, 3), "int32"), np.int32([1, 0, 1])).shape == (0, 3)


def test_the_chosen_branch_of_where_raises(backend):
    choose = fuse(lambda mask, a, b: ac.where(mask, a // b, -1))
    a, b = np.int32([6, 6]), np.int32([3, 0])
    assert_same(backend.run(choose, np.array([True, False]), a, b), np.int32([2, -1]))
    with pytest.raises(ac.DivisionByZeroError):
        backend.run(choose, np.array([False, True]), a, b)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: ac.where(a // b > 0, 1, 2),
        lambda a, b: ac.where(b != 0, a // b, 0) + a // b,
        lambda a, b: (a // b) * 0,
        lambda a, b: ac.any(a // b > 0),
        lambda a, b: ac.isnan(a // b),
    ],
    ids=["as the mask", "also used outside", "times zero", "after an early answer", "isnan"],
)
def test_a_zero_divisor_outside_a_branch_always_raises(function):
    b = np.ones(200_000, "int32")
    b[-1] = 0
    with pytest.raises(ac.DivisionByZeroError):
        fuse(function)(np.ones_like(b), b)


def test_reductions_take_any_byte_but_zero_for_true(backend):
    function = fuse(lambda x: (ac.any(x), ac.all(x), ac.count(x), ac.packbits(x)))
    for length in LENGTHS:
        mask = np.resize(np.uint8([2, 255, 128, 1]), length)
        found, every, count, bits = backend.run(function, mask.view(bool))
        assert (found, every, count) == (True, True, length)
        assert_same(bits, np.packbits(mask, bitorder="little"))


def test_reductions_of_an_empty_mask(backend):
    empty = np.zeros(0, bool)
    assert_same(backend.run(ac.any, empty), np.False_)
    assert_same(backend.run(ac.all, empty), np.True_)
    assert_same(backend.run(ac.count, empty), np.int64(0))
    assert_same(backend.run(ac.packbits, empty), np.zeros(0, "uint8"))


@pytest.mark.parametrize("axis", [(), -1, (0, -1)])
def test_count_takes_axes_as_numpy_does(axis):
    mask = np.arange(24).reshape(2, 3, 4) % 5 == 0
    assert_same(ac.count(mask, axis=axis), np.count_nonzero(mask, axis=axis))


def test_shapes_at_the_edges(backend):
    def less(left, right):
        return backend.run(ac.less, np.zeros(left, "float32"), np.ones(right, "float32"))

    assert_same(less((0, 3), (3,)), np.ones((0, 3), bool))
    assert_same(less((), ()), np.True_)
    assert_same(less((5,), (5,)), np.ones(5, bool))
    assert_same(less((5,), (1,)), np.ones(5, bool))
    with pytest.raises(ac.ShapeError):
        less((0,), (2,))
