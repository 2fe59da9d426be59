"""The counts behind the page's heat maps and histograms, against NumPy."""

import math

import ml_dtypes
import numpy as np
import pytest

import akg_compare as ac
from akg_compare.verify.formats.blocks import Blocks
from akg_compare.verify.tensors.pictures import (
    LEVELS,
    NO_NUMBER,
    Palette,
    picture_of,
    sharp_picture_of,
)


def slow(case):
    """Each of these compiles kernels of its own."""
    return pytest.param(case, marks=pytest.mark.exhaustive)


def noisy(shape, dtype="float64"):
    """Pairs that are equal, close, wrong by any amount, and not finite."""
    random = np.random.default_rng(0)
    expected = random.standard_normal(shape).astype(dtype)
    noise = 10 ** random.uniform(-8, 0, shape) * (random.random(shape) < 0.3)
    actual = np.array(expected + noise, dtype)
    for value in (np.nan, np.inf) if actual.size > 2 else ():
        actual.flat[random.integers(actual.size)] = value
    return actual, np.asarray(expected)


def errors(report, actual, expected):
    """Return each pair's error, with NaN if it fails for having none, and whether it fails."""
    wide = np.complex128 if np.iscomplexobj(actual) else np.float64
    one, other = actual.astype(wide), expected.astype(wide)
    with np.errstate(all="ignore"):
        error = np.where(np.isfinite(one) & np.isfinite(other), abs(one - other), np.nan)
        if actual.dtype.kind in "iub":
            error = abs(actual.astype(object) - expected.astype(object)).astype(float)
        else:
            error[(one == other) | (report.equal_nan & np.isnan(one) & np.isnan(other))] = 0
        return error, (error != 0) & ~(error <= report.atol + report.rtol * abs(other))


def check(picture, report, error, fails):
    marked = fails & (picture.palette.marks_tolerance | np.isnan(error))
    edges = picture.palette.bounds(report)[1:-1]
    grades = np.searchsorted(edges, error, side="right") + 1 + LEVELS * marked
    grades = np.select([np.isnan(error), error == 0], [NO_NUMBER, 0], grades)
    for down, across, *found in picture.maps:
        axes, shape = (*down.axes, *across.axes), error.shape
        tall, wide = (math.prod(shape[axis] for axis in side.axes) for side in (down, across))
        for values, combine, got in zip(
            (grades, marked * 1), (np.maximum, np.add), found, strict=True
        ):
            cells = np.moveaxis(values, axes, range(len(axes))).reshape(tall, wide, -1)
            cells = combine.reduceat(combine.reduce(cells, 2), range(0, tall, 2**down.shift), 0)
            cells = combine.reduceat(cells, range(0, wide, 2**across.shift), 1)
            assert cells.shape == (down.cells, across.cells)
            np.testing.assert_array_equal(got, cells.ravel())
    exponents = np.where(np.isinf(error), 2047, np.maximum(np.frexp(error)[1] + 1022, 0))
    for got, kind in zip(picture.sizes, (~fails, fails), strict=True):
        wanted = np.bincount(exponents[kind & (error > 0)], minlength=2048)
        np.testing.assert_array_equal(got, wanted)
    assert picture.no_number == np.isnan(error).sum()
    assert picture.agrees_with(report)


def checked(actual, expected, blocks=None, **options):
    report = ac.diff(actual, expected, **options)
    picture = picture_of(report, blocks or [((0,) * actual.ndim, actual, expected)], Palette())
    check(picture, report, *errors(report, actual, expected))
    return picture


@pytest.mark.parametrize(
    "shape",
    [slow(()), (9,), (5003,), (65, 129), (64, 128), (1, 300), (700, 33), (3, 37, 11, 13)],
    ids=str,
)
def test_any_shape(shape):
    checked(*noisy(shape))


@pytest.mark.parametrize("order", ["C", slow(None)])
def test_blocks_lie_at_their_offsets(order):
    actual, expected = noisy((150, 301))
    cuts = list(Blocks(actual.shape, order, 4000))[::-1]
    checked(actual, expected, [([n.start for n in at], actual[at], expected[at]) for at in cuts])


EXTREMES = {
    "float8": (
        np.array([1, 448, np.nan, 0], ml_dtypes.float8_e4m3fn),
        np.array([1, 0, 2, 1e-3], ml_dtypes.bfloat16),
    ),
    "65 bits": (np.int64([-(2**63), 2**62 + 1, 5, -1]), np.uint64([2**64 - 1, 2**62, 5, 1])),
    "complex": (
        np.array([1.7e308, 1e-320, 3 + 4j, np.nan, 1j]),
        np.array([-1.7e308, 0, 0, np.nan, np.inf]),
    ),
}


@pytest.mark.parametrize("name", ["65 bits", slow("float8"), slow("complex")])
def test_the_ends_of_the_dtypes(name):
    checked(*EXTREMES[name], equal_nan=name == "complex")


def test_one_failure_outranks_larger_errors_that_pass():
    expected = np.full((300, 500), 1000.0)
    actual = expected + 0.5
    actual[299, 77], expected[299, 77] = 0.101, 0.001
    (whole,) = checked(actual, expected, rtol=1e-3).maps
    assert np.argwhere(whole.grades.reshape(38, 125) > LEVELS).tolist() == [[37, 19]]


def test_a_channel_that_folding_hides_shows_on_its_own_axis():
    expected = np.zeros((65, 9, 30, 30))
    actual = expected.copy()
    actual[:, 5] = 1
    whole, *alone = checked(actual, expected).maps
    assert whole.failures.all()
    assert [np.flatnonzero(n.failures).tolist() for n in alone if not n.failures.all()] == [[5]]


@pytest.mark.parametrize("marks_tolerance", [True, False])
def test_the_levels_fit_the_error_of_rounding_to_a_grid(marks_tolerance):
    expected = np.random.default_rng(0).standard_normal((1024, 512))
    actual = np.round(expected * 30) / 30
    actual[3, 4] = np.nan
    report = ac.diff(actual, expected)
    picture = sharp_picture_of(report, lambda: [((0, 0), actual, expected)], marks_tolerance)
    check(picture, report, *errors(report, actual, expected))
    counts = np.bincount(picture.maps[0].grades)
    assert counts.max() < counts.sum() / 2
    assert np.count_nonzero(counts) > 8


def test_on_cuda(cuda):
    actual, expected = noisy((70, 131), "float32")
    checked(actual, expected, [((0, 0), *cuda.put(actual, expected))])


def test_on_dask():
    da = pytest.importorskip("dask.array")
    actual, expected = noisy((150, 301))
    lower = da.from_array(actual[50:], (40, 101)), da.from_array(expected[50:], (70, 301))
    checked(actual, expected, [((0, 0), actual[:50], expected[:50]), ((50, 0), *lower)])


def test_a_column_in_chunks_with_nulls():
    pa = pytest.importorskip("pyarrow")
    actual, expected = noisy((10_000,), "float32")
    lacks = [np.arange(10_000) % step == 0 for step in (700, 1100)]
    one, other = map(pa.array, (actual, expected), [None] * 2, lacks)
    one = pa.chunked_array([one[:4500], one[4500:]])
    report = ac.diff(one, other)
    error, fails = errors(report, actual, expected)
    error[lacks[0] & lacks[1]], fails[lacks[0] & lacks[1]] = 0, False
    error[lacks[0] ^ lacks[1]], fails[lacks[0] ^ lacks[1]] = np.nan, True
    check(picture_of(report, [((0,), one, other)], Palette()), report, error, fails)


def test_tensors_that_have_changed_are_found_out():
    actual, expected = noisy((65, 129))
    report = ac.diff(actual, expected)
    actual[report.max_abs_index] += 1
    assert not picture_of(report, [((0, 0), actual, expected)], Palette()).agrees_with(report)
    with pytest.raises(ac.ShapeError, match="is not within"):
        picture_of(report, [((1, 0), actual, expected)], Palette())
