"""`cumsum`, and the scans that the CPU's threads share."""

import numpy as np
import pytest

import akg_compare as ac
from tests import oracle, plans, te_builds, views
from tests.oracle import assert_same
from tests.strict import fuse

RNG = np.random.default_rng(0)
# One long line and a few; whole lines; columns in one chain, in a few and in many; no line at all.
LAYOUTS = [
    ((300_007,), 0),
    ((3, 70_001), 1),
    ((131, 1517), -1),
    ((70_001, 3), 0),
    ((3100, 601), 0),
    ((40, 9001), 0),
    ((2, 5001, 21), 1),
    ((9001, 13), 1),
    ((1001, 1), 1),
]


def rest(cases, quick):
    return [pytest.param(n, marks=() if n in quick else pytest.mark.exhaustive) for n in cases]


@pytest.mark.parametrize("dtype", rest(["int32", "float32", "uint8"], ["int32", "float32"]))
def test_every_kind_of_tile(dtype):
    for shape, axis in LAYOUTS:
        x = (RNG.random(shape) * 200 - 90).astype("int16" if dtype == "uint8" else dtype)
        x = x.astype(dtype)
        assert_same(ac.cumsum(x, axis), np.cumsum(x, axis), (shape, axis))


@pytest.mark.parametrize("dtype", rest(oracle.NUMBERS, ["float16", "complex64"]))
def test_numpys_dtypes_and_bits(dtype):
    for x in (oracle.sample(RNG, dtype, (5, 41)), (RNG.random((5, 41)) * 99).astype(dtype)):
        with np.errstate(all="ignore"):
            assert_same(ac.cumsum(x), np.cumsum(x))


@pytest.mark.parametrize("axis", rest([None, 0, 1], [0]))
def test_on_both_targets(backend, axis):
    x = RNG.integers(-(2**62), 2**62, (6001, 3))
    assert_same(backend.run(ac.cumsum, x, axis), np.cumsum(x, axis))


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64", "float16", "float32", "float64"])
@pytest.mark.parametrize(
    "ufunc", ["subtract", "multiply", "maximum", "minimum", "fmax", "bitwise_xor", "logical_or"]
)
def test_every_ufunc(ufunc, dtype):
    function = getattr(np, "fmin" if ufunc == "bitwise_xor" and "float" in dtype else ufunc)
    for shape, axis in LAYOUTS[1:5:3]:
        x = RNG.integers(-(2**40), 2**40, shape).astype(dtype if "int" in dtype else "int8") | 1
        if "float" in dtype:
            x = (1 + RNG.standard_normal(shape) / 50).astype(dtype)
            x[RNG.random(shape) < 1e-5] = np.nan
        with np.errstate(all="ignore"):
            expected = function.accumulate(x, axis)
        assert_same(fuse(lambda x, axis=axis: function.accumulate(x, axis))(x), expected)


@pytest.mark.parametrize("seed", rest(range(8), []))
def test_any_strides(seed):
    rng = np.random.default_rng(seed)
    x = views.scrambled(rng, rng.integers(-99, 99, (7, 2100, 19)))
    for axis in (None, 0, 1, 2):
        assert_same(ac.cumsum(x, axis), np.cumsum(x, axis))


def test_a_running_maximum_of_one_long_line():
    x = np.cumsum(RNG.standard_normal(500_003)).astype("float32")
    x[400_000] = np.nan
    assert_same(fuse(lambda x: np.maximum.accumulate(x))(x), np.maximum.accumulate(x))


def test_a_computed_input_is_not_stored_and_large_results_are_streamed():
    x, counted = RNG.standard_normal(2_200_003, "float32"), lambda x: ac.cumsum(x > 0)
    assert len(plans.steps_of(counted, x)) == 1
    for _ in range(5):
        assert_same(fuse(counted)(x), np.cumsum(x > 0))


def test_a_total_in_a_wider_float_is_not_stored():
    def as_torch_does(x):
        return np.cumsum(x, dtype="float64").astype("float32")

    x = RNG.standard_normal(70_001, "float32")
    assert len(plans.steps_of(as_torch_does, x)) == 1
    assert_same(fuse(as_torch_does)(x), as_torch_does(x))


def test_a_scan_may_be_written_over_its_input():
    x = RNG.integers(-9, 9, 300_007)
    expected = np.cumsum(x)
    fuse(lambda x: np.cumsum(x, out=x))(x)
    assert_same(x, expected)


def test_scalars_and_no_elements():
    for x, axis in [(3, None), (2.5, 0), (np.ones((0, 3), int), None), (np.ones((0, 3), int), 1)]:
        assert_same(ac.cumsum(x, axis), np.cumsum(x, axis))


def test_bad_axes():
    with pytest.raises(np.exceptions.AxisError):
        ac.cumsum(np.ones((2, 3)), 2)
    for axis in (True, 1.0, (0, 1)):
        with pytest.raises(ac.DTypeError, match="axis must be an integer"):
            ac.cumsum(np.ones((2, 3)), axis)


def test_a_null_adds_nothing_and_stays():
    x = np.ma.masked_array([[1, 2], [3, 4]], [[0, 1], [0, 0]])
    for axis in (None, 0):
        assert ac.cumsum(x, axis).tolist() == x.cumsum(axis).tolist()


@pytest.mark.exhaustive
def test_compiled_for_any_shape():
    spec = ac.Spec((ac.dim("rows"), ac.dim("columns")), "int32")
    kernel = ac.compile(lambda x: ac.cumsum(x, 0), spec)
    for shape in [(70_001, 3), (1, 5), (3100, 601), (0, 2)]:
        x = RNG.integers(-99, 99, shape, "int32")
        assert_same(kernel(x), np.cumsum(x, 0))
        assert_same(kernel(x[::-1]), np.cumsum(x[::-1], 0))


@pytest.mark.exhaustive
def test_exported(tmp_path):
    ac.compile(lambda x: ac.cumsum(x > 0), ac.Spec(("n",), "float32")).export(tmp_path / "scan")
    x = RNG.standard_normal(1_000_003, "float32")
    assert_same(ac.load(tmp_path / "scan")(x), np.cumsum(x > 0))


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_on_te_tensors(axis):
    x, run = RNG.integers(-9, 9, (4, 5), "int32"), te_builds.runner(te_builds.unscheduled)
    assert_same(run(lambda x: ac.cumsum(x, axis), x), np.cumsum(x, axis))


@pytest.mark.parametrize("axis", rest([None, 0, 1], [0]))
def test_on_dask(axis):
    da, x = pytest.importorskip("dask.array"), RNG.integers(-9, 9, (9, 11), "int32")
    assert_same(ac.cumsum(da.from_array(x, (4, 5)), axis).compute(), np.cumsum(x, axis))


@pytest.mark.exhaustive
def test_in_the_tracers():
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    x = RNG.integers(-9, 9, (4, 5)).astype("float32")
    traced = torch.compile(lambda x: ac.cumsum(x, 1), backend="aot_eager", fullgraph=True)
    assert_same(traced(torch.from_numpy(x)).numpy(), np.cumsum(x, 1))
    assert_same(torch.vmap(ac.cumsum)(torch.from_numpy(x)).numpy(), np.cumsum(x, 1))
    assert_same(np.asarray(jax.jit(lambda x: ac.cumsum(x, 0))(x)), np.cumsum(x, 0))
    assert_same(np.asarray(jax.vmap(ac.cumsum)(x)), np.cumsum(x, 1))
