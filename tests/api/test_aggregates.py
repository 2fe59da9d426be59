"""`sum`, `mean`, `min`, `max`, `argmin`, `argmax` and `first`."""

import functools
import math
import re

import numpy as np
import pytest

import akg_compare as ac
from tests import job_oracle, oracle, plans, processes, views
from tests.job_oracle import assert_agrees
from tests.oracle import assert_same
from tests.strict import fuse

RNG = np.random.default_rng(0)
# Between them: every kind of tile, ragged ends, and totals in one part and in several.
LAYOUTS = [
    ((), None),
    ((70_001,), None),
    ((131, 517), 1),
    ((1031, 77), 0),
    ((3, 40_009), 1),
    ((25_001, 3), 0),
    ((25_001, 3), 1),
    ((9001, 13), 1),
    ((37, 41, 53), 1),
    ((5, 1, 7), 1),
]


def small_numbers(dtype, shape):
    """Returns values whose sums are exact in any order, with many ties."""
    values = RNG.integers(0 if "u" in dtype or dtype == "bool" else -9, 10, shape)
    return oracle.astype(values + 1j * values[::-1] if "complex" in dtype else values, dtype)


@functools.cache
def every_total(axis, keepdims=False):
    def steps(ops, x, mask):
        names = ("sum", "mean", "max", "min", "argmax", "argmin")
        found = {name: getattr(ops, name)(x, axis, keepdims) for name in names}
        return found | {
            "first": ops.first(mask, axis, keepdims),
            "sum where": ops.sum(x, axis, keepdims, where=mask),
            "mean where": ops.mean(x, axis, keepdims, where=mask),
            "max where": ops.max(x, axis, keepdims, where=mask, initial=1),
        }

    return steps


def orderings(ops, x):
    names = ("max", "min", "argmax", "argmin")
    return {name: getattr(ops, name)(x, 1) for name in names} | {"first": ops.first(x, 1)}


@pytest.mark.parametrize(("shape", "axis"), LAYOUTS)
def test_every_total_on_every_kind_of_tile(backend, shape, axis):
    x, mask = np.asarray(small_numbers("float32", shape)), np.asarray(RNG.random(shape) < 0.01)
    assert_agrees(backend.run, every_total(axis), x, mask)


@pytest.mark.parametrize("seed", range(5))
def test_any_strides(backend, seed):
    rng, shape = np.random.default_rng(seed), [(67, 45, 31), (301, 277)][seed % 2]
    x, mask = small_numbers(["float64", "int16"][seed % 2], shape), rng.random(shape) < 0.02
    operands = [
        views.scrambled(rng, each) if seed else np.asfortranarray(each) for each in (x, mask)
    ]
    assert_agrees(backend.run, every_total([None, 0, -1][seed % 3], seed == 4), *operands)


@pytest.mark.parametrize("dtype", oracle.DTYPES)
def test_special_values_of_every_dtype(backend, dtype):
    x = oracle.sample(RNG, dtype, (301, 131))
    if oracle.is_inexact(dtype):
        # Most rows have no NaN, which would win, and some have only zeros of both signs.
        x[40:] = np.where(oracle.isnan(x[40:]), x.dtype.type(0), x[40:])
        x[-9:] = RNG.choice(oracle.astype(np.array([0.0, -0.0]), dtype), (9, 131))
        x[-9:] = abs(x[-9:]) if "complex" in dtype else x[-9:]
    assert_agrees(backend.run, orderings, x)


@pytest.mark.parametrize(("dtype", "step"), [("float32", 3), ("float16", -11)])
def test_a_column_is_reduced_in_vectors(dtype, step):
    x = small_numbers(dtype, (5, 60_001))[:, ::step]
    x[0, 77], x[1], x[1, 4100] = np.nan, -0.0, 0.0
    assert_agrees(lambda f, x: f(x), orderings, x)
    assert re.search(r"fcmp \w+ <\d+ x float>", ac.compile(ac.max, x[2]).source("llvm"))


def sums(ops, x):
    return {"sum": ops.sum(x, 1), "all": ops.sum(x), "several": ops.sum(x, (0, 1), True)}


def sums_and_means(ops, x):
    return sums(ops, x) | {"mean": ops.mean(x, 1)}


@pytest.mark.parametrize("dtype", oracle.NUMBERS)
def test_sums_have_numpys_dtypes_and_integers_wrap(dtype):
    assert_agrees(lambda f, x: f(x), sums_and_means, small_numbers(dtype, (7, 5000)))
    if not oracle.is_inexact(dtype):
        assert_agrees(
            lambda f, x: f(x),
            sums_and_means if "64" not in dtype else sums,
            oracle.sample(RNG, dtype, (7, 5000)),
        )


def test_float_sums_are_no_less_accurate_than_numpys(backend):
    tenths, mixed = np.full(300_001, 0.1), RNG.normal(size=300_001) * 10.0 ** RNG.integers(-8, 8)
    for x in (tenths, mixed, np.tile([1e16, 1.0, -1e16], 50_000)):
        assert backend.run(ac.sum, x) == math.fsum(x)
    single = mixed.astype("float32")
    assert backend.run(ac.sum, single) == np.float32(math.fsum(single))


def test_a_nan_or_an_infinity_spreads_unless_it_is_left_out(backend):
    x = np.ones((5, 9001))
    x[0, 17], x[1, -1], x[2, :2], x[3, 5000:5002] = np.nan, np.inf, (np.inf, -np.inf), 1.7e308
    assert_same(backend.run(ac.sum, x, 1), [np.nan, np.inf, np.nan, np.inf, 9001])
    assert_same(backend.run(ac.sum, x, 1, where=x == 1), [9000.0, 9000, 8999, 8999, 9001])


@pytest.mark.parametrize(
    ("shape", "axis", "step"),
    [((1 << 20,), None, 1), ((9001, 130), 0, 1), ((3, 300_001), 1, 1), ((100_001,), None, 5)],
)
def test_a_sums_bits_rest_on_no_threads_cpu_level_or_choice(monkeypatch, shape, axis, step):
    # Most of these digits cancel, so any other order gives other bits.
    rng = np.random.default_rng(0)
    half = (rng.normal(size=shape) * 2.0 ** rng.integers(-40, 40, shape)).astype("float32")
    x = np.concatenate([half, -np.flip(half, axis or 0)], axis or 0)
    x = x.repeat(step, -1)[..., ::step]
    expected = ac.sum(x, axis)
    assert np.any(expected != 0)
    for count in (1, 3, 7):
        with processes.threads(count):
            assert_same(ac.sum(x, axis), expected)
    kernel = ac.compile(ac.sum, x, axis=axis)
    schedule = {
        name: values[-1 if name != "grain" else 0] for name, values in kernel.valid_choices.items()
    }
    assert_same(ac.compile(ac.sum, x, axis=axis, schedule=schedule)(x), expected)
    monkeypatch.setenv("AKG_COMPARE_PROCESSOR", "skylake")
    if kernel.target.startswith("x86"):
        assert_same(ac.compile(ac.sum, x, axis=axis, target="x86-64")(x), expected)


def test_a_zero_divisor_that_is_left_out_has_no_effect(backend):
    a, b = np.arange(1, 200), np.arange(199) % 3
    guarded = fuse(lambda a, b, least: ac.sum(a // b, where=b >= least))
    assert backend.run(guarded, a, b, 1) == (a[b > 0] // b[b > 0]).sum()
    with pytest.raises(ac.DivisionByZeroError):
        backend.run(guarded, a, b, 0)


@pytest.mark.parametrize("name", ["max", "min", "argmax", "argmin", "mean", "var", "nanmax", "ptp"])
def test_no_total_of_a_selection_meets_the_faults_that_it_left_out(backend, name):
    def totals(table, b, least):
        kept, total = b[b >= least], getattr(np, name)
        shares = 60 // kept
        return total(shares), total(table[kept - 1]), total(shares[shares > 15])

    table, b = np.float64([4, 8, 0, 4]), np.array([2, -9, 0, 4, 1, 0, 3])
    for found, expected in zip(
        backend.run(fuse(totals), table, b, 1), totals(table, b, 1), strict=True
    ):
        assert_same(found, expected)
    with pytest.raises(ac.DivisionByZeroError):
        backend.run(fuse(totals), table, b, 0)


def test_nothing_to_reduce(backend):
    empty, x = np.zeros((3, 0), "float32"), np.float32([[1, 2], [3, 4]])
    for function in (ac.max, ac.min, ac.argmax, ac.argmin):
        with pytest.raises(ValueError, match=r"x has shape \(3, 0\).*no element"):
            backend.run(function, empty, 1)
        assert backend.run(function, empty, 0).shape == (0,)
    with pytest.raises(ac.ShapeError, match=r"no element is left.*initial="):
        backend.run(ac.max, x, 1, where=x > 2)
    assert_same(backend.run(ac.max, x, 0, where=x > 2), np.float32([3, 4]))
    assert_same(backend.run(ac.min, empty, 1, initial=7), np.float32([7] * 3))
    assert_same(backend.run(ac.mean, empty, 1), np.float32([np.nan] * 3))
    assert_same(backend.run(ac.sum, empty), np.float32(0))
    assert backend.run(ac.first, empty) == -1
    assert backend.run(fuse(lambda x: ac.first(ac.filter(x, x > 0))), empty) == -1
    assert_same(backend.run(ac.max, empty.astype("int8"), initial=-2.7), np.int8(-2))
    guarded = fuse(lambda x: ac.where(ac.any(x > 2, 1), ac.max(x, 1, where=x > 2), -1))
    assert_same(backend.run(guarded, x), np.float32([-1, 4]))


def test_a_failed_call_leaves_out_as_it_was():
    x, out = np.ones((2, 5)), np.full(2, 7.0)
    with pytest.raises(ac.ShapeError):
        fuse(lambda x: ac.max(x, 1, where=x > 2))(x, out=out)
    assert out.tolist() == [7, 7]


@pytest.mark.parametrize("shape", [(6_000_011,), (2003, 3001)])
def test_first_gives_the_lowest_index_on_any_threads(shape):
    for order in "CF"[: len(shape)]:
        for start in (0, 999, 300_000, 3_000_006, math.prod(shape) - 1):
            mask = (np.arange(math.prod(shape)) >= start).reshape(shape).copy(order)
            with processes.threads(5):
                assert ac.first(mask) == start


def test_a_search_of_a_mask_stops_early():
    # All of it would take hours.
    code = """
        import numpy as np, akg_compare as ac
        rows = np.broadcast_to(np.arange(9) > 4, (2**44, 9))
        print(ac.first(rows), ac.argmax(rows), ac.argmin(rows))
        print(ac.first(np.broadcast_to(True, 2**47)))
        """
    assert processes.run_python(code).split() == ["5", "5", "0", "0"]


def thinning(shape):
    """Returns a mask whose rows go from full to empty."""
    shares = np.geomspace(1, 0.01 / shape[-1], math.prod(shape)).reshape(shape)
    return RNG.random(shape) < shares


@pytest.mark.parametrize(
    ("shape", "axis"), [((131, 517), 1), ((131, 517), 0), ((9, 9001), 1), ((2501, 3), None)]
)
def test_the_place_of_a_masks_extreme(backend, shape, axis):
    mask = thinning(shape)
    for each in (mask, mask[::-1, ::-1], mask & False):
        expected = np.asarray(each.argmax(axis))
        assert_same(np.asarray(backend.run(ac.argmax, each, axis)), expected)
        assert_same(np.asarray(backend.run(ac.argmin, ~each, axis)), expected)


def test_the_place_of_a_masks_extreme_among_few_elements(backend):
    with pytest.raises(ValueError, match=r"x has shape \(3, 0\).*no element"):
        backend.run(ac.argmax, np.zeros((3, 0), bool), 1)
    among, x = fuse(lambda x, low, high: np.argmax(x[x > low] > high)), np.arange(99)
    assert [backend.run(among, x, 9, high) for high in (0, 20, 99)] == [0, 11, 0]
    with pytest.raises(ac.ShapeError, match="no element"):
        backend.run(among, x, 99, 0)


@pytest.mark.parametrize(("lanes", "unroll"), [(8, 4), (64, 2)])
def test_each_row_stops_at_its_own_first(lanes, unroll):
    mask = thinning((301, 5003))
    kernel = ac.compile(ac.first, mask, axis=1, schedule={"lanes": lanes, "unroll": unroll})
    assert_same(kernel(mask), job_oracle.first(mask, 1))


def test_several_totals_share_a_pass_and_a_short_axis_stores_none():
    x, points = np.zeros(100_000, "float32"), np.zeros((100_000, 3), "float32")
    several = plans.step_of(lambda x: (ac.min(x), ac.max(x), ac.sum(x), ac.argmax(x)), x)
    assert len(several.work.outputs) == 4
    near = plans.step_of(lambda p: ac.count(ac.sum(p * p, axis=1) < 1), points)
    assert near.work.shape == (100_000,)
    assert len(plans.steps_of(lambda p: ac.filter(p, ac.all(p > 0, axis=1)), points)) == 3


@pytest.mark.parametrize(("dtype", "width"), [("uint8", 3), ("float64", 2), ("int16", 7)])
def test_short_axes_that_are_written_out(backend, dtype, width):
    def steps(ops, rows, low):
        above = ops.greater(rows, low)
        return {
            "all": ops.filter(rows, ops.all(above, 1)),
            "any": ops.sum(ops.max(rows, 1), where=ops.any(above, 1)),
            "count": ops.bincount(ops.count(above, 1)),
        }

    rows, low = small_numbers(dtype, (20_011, width)), small_numbers(dtype, width)
    for each in (rows, np.asfortranarray(rows)):
        assert_agrees(backend.run, steps, each, low // 3)


def test_no_axes_and_scalars():
    x = small_numbers("float64", (4, 5))
    for name in ("sum", "mean", "max"):
        assert_same(getattr(ac, name)(x, ()), getattr(np, name)(x, ()))
        assert_same(getattr(ac, name)(3), getattr(job_oracle, name)(np.array(3)))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: ac.sum(x, where=x), ac.DTypeError, "where is float64, not bool"),
        (lambda x: ac.sum(x, where=[True] * 2), ac.ShapeError, r"where has shape \(2,\)"),
        (lambda x: ac.max(x[0], where=x > 0), ac.ShapeError, "a shape that broadcasts"),
        (lambda x: ac.max(x, initial=[1, 2]), ac.ShapeError, "initial is an array"),
        (lambda x: ac.max(x.astype("int8"), initial=300), OverflowError, "initial is 300"),
        (lambda x: ac.min(x.astype("int32"), initial=np.inf), OverflowError, "an initial="),
        (lambda x: ac.max(x.astype("uint8"), initial=np.nan), OverflowError, "an initial="),
        (lambda x: ac.max(x.astype("int8"), initial=np.int64(300)), OverflowError, "does not fit"),
        (lambda x: ac.max(x, initial=1j), ac.DTypeError, "initial is complex"),
        (lambda x: ac.argmax(x, (0, 1)), ac.DTypeError, "one axis"),
        (lambda x: ac.mean(x, 2), ac.ShapeError, "axis 2 is out of range"),
        (lambda x: ac.first(x, 1.0), ac.DTypeError, "axis must be an integer"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call(np.ones((2, 3)))


def test_a_star_import_hides_no_more_built_ins():
    assert not {"filter", "sum", "min", "max"} & set(ac.__all__)
    assert {"filter", "sum", "min", "max"} <= set(dir(ac))


def test_a_place_on_dask_meets_no_fault_that_was_left_out():
    import dask.array as da

    place, b = fuse(lambda b: (60 // b[b != 0]).argmax()), np.array([2, 0, 4, 1])
    assert place(da.from_array(b, 2)).compute() == 2
