"""A fused expression gives the bits of its steps run one by one in NumPy.

AKG_COMPARE_TEST_TREES sets the number of random trees on arrays; TE tensors, which are slower to
build, get an eighth as many. AKG_COMPARE_TEST_SEED sets the first seed.
"""

import os

import numpy as np
import pytest

from tests import expressions, oracle
from tests.oracle import assert_agrees
from tests.strict import fuse

TREES_IN_A_KERNEL = 16
TREES = int(os.environ.get("AKG_COMPARE_TEST_TREES", 96))
FIRST_SEED = int(os.environ.get("AKG_COMPARE_TEST_SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + -(-TREES // TREES_IN_A_KERNEL))
BUILDS = ["unscheduled", "inlined", "vectorised"]


def on_te(build):
    pytest.importorskip("tvm")
    from tests import te_builds

    return te_builds.runner(getattr(te_builds, build))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_trees_on_arrays(backend, seed):
    operands, steps = expressions.batch(seed, TREES_IN_A_KERNEL)
    assert_agrees(backend.run, steps, *operands)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2 or 1])
def test_random_trees_on_te_tensors(seed):
    build = BUILDS[seed % len(BUILDS)]
    # TVM's simplifier takes exponential time over nested casts and comparisons.
    depth = 4 if build == "unscheduled" else 2
    operands, steps = expressions.batch(10**6 + seed, TREES_IN_A_KERNEL // 4, depth)
    assert_agrees(on_te(build), steps, *operands)


def false_identities(ops, x, y):
    """Expressions that algebra would shorten, but that rounding, NaN or wrapping does not."""
    add, subtract, multiply, less = ops.add, ops.subtract, ops.multiply, ops.less
    results = {
        "x + 1 > x": ops.greater(add(x, 1), x),
        "x + y < x": less(add(x, y), x),
        "x - y < 0": less(subtract(x, y), 0),
        "x + y - y": subtract(add(x, y), y),
        "x + 1 + 2": add(add(x, 1), 2),
        "x * 3 * 7": multiply(multiply(x, 3), 7),
        "x * 3 < y * 3": less(multiply(x, 3), multiply(y, 3)),
        "x * y + x": add(multiply(x, y), x),
        "x - x * y": subtract(x, multiply(x, y)),
        "x - x": subtract(x, x),
        "x * 0": multiply(x, 0),
        "x + 0": add(x, 0),
        "0 - x": subtract(0, x),
        "x / x": ops.divide(x, x),
        "x / 3": ops.divide(x, 3),
        "x * 2 // 2": ops.divide(multiply(x, 2), 2, "floor"),
        "abs(x) >= 0": ops.greater_equal(ops.abs(x), 0),
        "-x < 0": less(ops.negative(x), 0),
        "x <= x": ops.less_equal(x, x),
        "x != x": ops.not_equal(x, x),
        "~(x < y)": ~less(x, y),
        "~(x == y)": ~ops.equal(x, y),
        "(x < y) | (y <= x)": less(x, y) | ops.less_equal(y, x),
        "(x < y) | (x > y)": less(x, y) | ops.greater(x, y),
        "max(x + 1, y + 1)": ops.maximum(add(x, 1), add(y, 1)),
        "max(x, y) >= x": ops.greater_equal(ops.maximum(x, y), x),
        "where(x == y, x, y)": ops.where(ops.equal(x, y), x, y),
        "where(x == 0, x, 1)": ops.where(ops.equal(x, 0), x, 1),
        "where(x < y, 1, x >= y)": ops.where(less(x, y), True, ops.greater_equal(x, y)),
        "through float16": ops.astype(ops.astype(x, "float16"), "float64"),
        "through float32": ops.astype(ops.astype(x, "float32"), "float64"),
        "sum widened": ops.astype(add(x, y), "float64"),
    }
    if not oracle.is_inexact(x.dtype):
        results["through int8"] = ops.astype(ops.astype(x, "int8"), x.dtype)
        results["sum as int64"] = ops.astype(add(x, 100), "int64")
    return results


def pairs(dtype):
    rng = np.random.default_rng(0)
    return [
        np.concatenate([side(dtype), oracle.sample(rng, dtype, 200)])
        for side in (oracle.lefts, oracle.rights)
    ]


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64", "float16", "bfloat16", "float32"])
def test_false_identities_on_arrays(backend, dtype):
    assert_agrees(backend.run, false_identities, *pairs(dtype))


@pytest.mark.parametrize(
    ("dtype", "build"),
    [
        ("uint8", "inlined"),
        ("int32", "inlined"),
        ("int64", "vectorised"),
        ("bfloat16", "unscheduled"),
        ("float32", "inlined"),
        ("float64", "vectorised"),
    ],
)
def test_false_identities_on_te_tensors(dtype, build):
    assert_agrees(on_te(build), false_identities, *pairs(dtype))


def test_a_complex_product_of_real_numbers_is_rounded_before_it_is_used(backend):
    def steps(x, y, z):
        return z - x.astype("complex128") * y

    # The product needs 54 bits, and the difference is what rounding it loses.
    x = np.full(67, 2.0**27 + 1)
    assert not backend.run(fuse(steps), x, x, x * x).any()
