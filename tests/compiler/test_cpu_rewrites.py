"""What the CPU's lowering restates for speed must give NumPy's values."""

import itertools
import operator

import numpy as np
import pytest

import akg_compare as ac
from tests.strict import fuse

RELATIONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


@pytest.mark.parametrize(
    "value",
    [
        lambda a, b: a,
        lambda a, b: a.astype(np.int16) - b.astype(np.int16),
        lambda a, b: np.abs(a.astype(np.int16) - b.astype(np.int16)),
        pytest.param(lambda a, b: a.astype(np.int8), marks=pytest.mark.exhaustive),
        pytest.param(lambda a, b: a.astype(np.int64) - b, marks=pytest.mark.exhaustive),
        pytest.param(lambda a, b: a.astype(np.uint16) - b, marks=pytest.mark.exhaustive),
    ],
)
def test_every_pair_of_bytes_against_a_python_int(value):
    def tests(a, b, bound):
        own = value(a, b)
        return tuple(relation(own, bound) for relation in RELATIONS)

    a, b = np.indices((256, 256), np.uint8).reshape(2, -1)
    edges = (0, 15, 128, 255, 256, 2**15, 2**16, 2**63, 2**70)
    fused = fuse(tests)
    for edge, sign, step in itertools.product(edges, (1, -1), (-1, 0, 1)):
        assert_same(fused(a, b, sign * edge + step), tests(a, b, sign * edge + step))


def test_chains_of_tests_against_python_ints():
    def chains(x, low, high, odd):
        between = (x > low) & (x <= high)
        return between & (x != odd) & (x < high), (x != low) | (x != high) | (x != odd), between

    x, fused = np.arange(256).astype(np.int8), fuse(chains)
    for bounds in itertools.product((-129, -128, 5, 127, 128), repeat=3):
        assert_same(fused(x, *bounds), chains(x, *bounds))


def test_other_steps_on_the_same_mask_and_scalar_are_no_part_of_a_chain():
    def joined(x, number):
        mask, flag = x > 0, number > 0
        both, either, one = mask & flag, mask | flag, mask ^ flag
        return both & one, one & both, both & either, either | one, both | either, both & both

    x, fused = np.arange(-40.0, 40), fuse(joined)
    for number in (-1.0, 1.0):
        assert_same(fused(x, number), joined(x, number))


@pytest.mark.parametrize(
    "dtype", ["float32", pytest.param("float64", marks=pytest.mark.exhaustive)]
)
def test_an_extreme_with_a_column_keeps_nan_and_the_sign_of_zero(dtype):
    values = np.array(
        [np.nan, -np.inf, -1, -0.0, 0.0, np.finfo(dtype).smallest_subnormal, 2, np.inf]
    )
    column, row = values.astype(dtype)[:, None], np.tile(values, 9).astype(dtype)

    def reciprocals(xp, a, b):
        return tuple(1 / f(*pair) for f in (xp.maximum, xp.minimum) for pair in ((a, b), (b, a)))

    class Ordered:
        """-0.0 is below 0.0."""

        def maximum(a, b):
            return np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))

        def minimum(a, b):
            return np.where(a == b, np.where(np.signbit(a), a, b), np.minimum(a, b))

    with np.errstate(all="ignore"):
        for own, oracle in ((ac, Ordered), (np, np)):
            found = fuse(lambda a, b, xp=own: reciprocals(xp, a, b))(column, row)
            assert_same(found, reciprocals(oracle, column, row))


def test_a_stored_extreme_keeps_the_bits_of_a_nan():
    signalling = np.array([0x7F800001, 0xFF800002], np.uint32).view(np.float32)
    numbers = np.ones(64, np.float32)
    for extreme in (ac.maximum, ac.minimum):
        found = extreme(signalling[:, None], numbers).view(np.uint32)
        assert (found == signalling.view(np.uint32)[:, None]).all()


@pytest.mark.parametrize(
    ("dtype", "width"),
    [
        ("uint8", 3),
        ("float32", 4),
        *(
            pytest.param(dtype, width, marks=pytest.mark.exhaustive)
            for dtype in ("uint8", "int16", "float32", "float64")
            for width in range(2, 9)
        ),
    ],
)
def test_channels_of_one_array_in_any_layout(dtype, width):
    def every(x):
        return sum(x[:, n] * (n + 1) for n in range(width))

    def ends(x):
        return x[:, -1] - x[:, 1 % (width - 1)]

    flat = np.random.default_rng(0).integers(0, 256, 4 * 1003 * width).astype(dtype)
    size = flat.itemsize
    for function in (every, ends):
        fused = fuse(function)
        # The last ones share the first's row stride, but not its distance between channels.
        for rows, gap in ((1003, 1), (1000, 1), (1003, 3), (1003, 4), (1003, 0)):
            x = np.lib.stride_tricks.as_strided(flat, (rows, width), (width * size, gap * size))
            assert_same([fused(x)], [function(x)])
