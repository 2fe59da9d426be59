"""NumPy's functions at their corners: each gives what NumPy gives, or raises where that does."""

import warnings

import numpy as np
import pytest

import akg_compare as ac
from tests import oracle
from tests.frontend.unchanged import assert_unchanged
from tests.strict import fuse

NAN, INF = np.nan, np.inf
X = np.array([[1.5, -0.0, 3.0], [4.0, 2.5, -1.0]])
IF_NEEDED = np._CopyMode.IF_NEEDED


def written(make):
    """Returns a function that writes to what `make` gives, which shows whether that is a view."""

    def function(x):
        made = make(x)
        made[(0,) * made.ndim] = 99
        return made + 0

    return function


def bumped(make):
    """Returns a function whose `+=` shows whether `make` gives a scalar or an array of no axes."""

    def function(x):
        first = second = make(x)
        second += 1
        return first + 0

    return function


def assigned(target, key, value):
    target[key] = value


def cycled(x):
    np.put(x, [0, 1, 2], [7, 8])
    x.flat[[[3], [4]]] = [5, 6, 7]
    x.flat[x.ravel() > 6] = [0, 1]


AGREED = {
    "nanmax": lambda x: (np.nanmax(x, initial=NAN), np.nanmin(x * NAN, initial=2)),
    "scalar axes": lambda x: (np.cumsum(x[0, 0], 0), np.take(x[0, 0], [0], 0)),
    "dtype of a loop": lambda x: np.abs(x * 1j, dtype="float64"),
    "wider out": lambda x: np.cumsum(x.astype("float16") * 900, out=np.zeros_like(x).ravel()),
    "weights": lambda x: np.average(x[..., None], (1, 0), x.T**2),
    "weak number": lambda x: np.concatenate([x.astype("float32"), 0.1], None),
    "last axis": lambda x: np.c_[x[None], x[None]],
    "short condition": lambda x: np.compress([False, True], x, 1),
    "cycled": cycled,
    "out of no axes": lambda x: np.max(x, out=np.zeros(())),
    "infinite mean": lambda x: np.mean(np.where(x > 3, complex(1, INF), x)),
    "masks as an array": lambda x: np.select(x > 2, [x[0], 5]),
    "many axes": lambda x: x[None, None, None].transpose(0, 4, 3, 2, 1) + 1,
    "joined into out": lambda x: np.concatenate([x[0], x[1]], out=np.zeros_like(x).ravel()),
    "flat mask": lambda x: np.putmask(x, x.ravel() > 2, 0),
    "steps": lambda x: np.arange(2**24 + 1, 2**24 + x.size, dtype="float32"),
    "grid": lambda x: np.ogrid[0.1 : x.size : 0.7, 0:1:7j],
    "exact weights": lambda x: np.histogram(x, [0, 9], weights=(x > 0) * (2**53 + 1))[0],
    "no weights": lambda x: np.bincount(x[0, :0].astype(int), x[0, :0]),
    "if needed": written(lambda x: np.array(x, copy=IF_NEEDED)),
    "other order": written(lambda x: np.asarray(x, order="F")),
    "own order": written(lambda x: x.T.astype(float, "F", copy=False)),
    "new order": written(lambda x: x.T.astype(float, "C", "unsafe", False, False)),
    "sparse grid": written(lambda x: np.meshgrid(x[0], x[1], copy=False, sparse=True)[0]),
    "scalar type": written(lambda x: np.float64(x)),
    "view of a scalar": lambda x: (written(np.atleast_1d)(top := x.max()), top),
    "where": bumped(lambda x: np.where(True, x[0, 0], 0)),
    "astype": bumped(lambda x: x[0, 0, ...].astype("float32")),
    "real": bumped(lambda x: (x[0, 0] * 1j).real),
}


@pytest.mark.parametrize("name", AGREED)
def test_as_numpy(name):
    assert_unchanged(AGREED[name], X, sums=name == "weights")


@pytest.mark.parametrize(
    "bins", [[2.5, NAN], [3, 1, NAN], [1, 2.5, NAN], [NAN, 1, 0], [1, 1, 0], [INF, 1, 1]]
)
def test_digitize_finds_the_direction_as_numpy_does(bins):
    def both(x, bins):
        return np.digitize(x, bins), np.digitize(x, bins, right=True)

    assert_unchanged(both, np.array([NAN, 1, 3, -INF, 2.5, 0]), np.array(bins, float))


RAISING = [
    lambda x: np.nanvar(x, dtype="int64"),
    lambda x: np.var(x, ddof=1, correction=1),
    lambda x: np.max(x, where=x > 0),
    lambda x: np.sum(x, axis=[0]),
    lambda x: np.sum(x, out=x[0]),
    lambda x: np.any(x[0], where=x > 0),
    lambda x: np.average(x, 1, x[0, :1]),
    lambda x: np.average(x, weights=x[:1]),
    lambda x: np.searchsorted(x[0], 1, sorter=[1, 0]),
    lambda x: np.searchsorted(x[0], x, sorter=[1, 0, -1]),
    lambda x: np.digitize(1, x[1, [1, 0, 2]]),
    lambda x: np.bincount([0, 1], x[0, 0]),
    lambda x: np.histogram2d(x, x),
    lambda x: np.add(x, x, dtype="int32"),
    lambda x: np.add(x, 1, casting="no", dtype="float32"),
    lambda x: np.less(x, 1, dtype="float32"),
    lambda x: np.add(x[None], 1, out=x),
    lambda x: np.add(x, 1, out=x, where=x),
    lambda x: np.maximum.reduce([x, x[0]]),
    lambda x: np.isin(x, x, kind="table"),
    lambda x: x.clip(lower=1),
    lambda x: x.fill(x[0]),
    lambda x: np.putmask(x, x[:, 0] > 0, 1),
    lambda x: np.array(x, "float32", copy=False),
    lambda x: np.asarray(x.T, order="C", copy=False),
    lambda x: x.T.reshape(-1, copy=False),
    lambda x: np.zeros_like(x, device="gpu"),
    lambda x: np.arange(300, 300 + x.size, dtype="uint8"),
    lambda x: np.concatenate([x, x], dtype="int32"),
    lambda x: np.take(x, x, mode="clip"),
    lambda x: np.take_along_axis(x, x > 0, 0),
    lambda x: np.rot90(x[0], 0),
    lambda x: np.array_split(x, -1),
    lambda x: np.pad(x, 1, "edge", constant_values=1),
    lambda x: x[[True], [0]],
    lambda x: assigned(x, ..., 1j),
    lambda x: (assigned(y := x.astype("uint8"), [0, 1], 300), y)[1],
    lambda x: (assigned(y := x.astype("int8"), 0, x.max() * 99), y)[1],
]


@pytest.mark.parametrize("function", RAISING)
def test_it_raises_where_numpy_does(function):
    with warnings.catch_warnings(action="ignore"):
        with pytest.raises((TypeError, ValueError, IndexError, OverflowError)):
            function(X.copy())
        with pytest.raises((ac.Error, OverflowError)):
            fuse(function)(X.copy())


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: x.view(">f8"), ">f8"),
        (lambda x: np.isin(x, x, assume_unique=True), "assume_unique"),
        (lambda x: np.sum(x, 0, out=x[0].astype("int32")), "out is int32"),
        (written(lambda x: np.broadcast_arrays(x, x)[0]), "broadcast"),
        (lambda x: (x * 1j).prod(1), "layout"),
        (lambda x: x.astype("float16").prod(1), "layout"),
        (lambda x: (np.add.at(y := x.astype("float32"), [0], 0.1), y)[1], "each float64 step"),
    ],
)
def test_what_would_differ_is_refused_by_name(function, named):
    with pytest.raises(ac.TraceError, match=named):
        fuse(function)(X.copy())


def of_real_scalars(x):
    return x[0] ** 2, x[0] ** 0.5, x[0] ** -1, x[0, ...] ** 0.5


def of_complex_scalars(z):
    return z[0] * z[1], z[0] ** 2, abs(z[0]), z[0] < z[1], np.power(z, 2)[0], np.square(z[0])


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_scalars_have_their_own_bits(dtype):
    values = np.random.default_rng(0).standard_normal((4000, 4)).view(complex) * 3
    values[:3] = [[-0.0, 1], [-INF, 1], [complex(1, NAN), 2]]
    function = of_complex_scalars if "complex" in dtype else of_real_scalars
    rows, fused = (values if "complex" in dtype else values.real).astype(dtype), fuse(function)
    with np.errstate(all="ignore"):
        found, expected = (zip(*map(each, rows), strict=True) for each in (fused, function))
    for ours, theirs in zip(found, expected, strict=True):
        oracle.assert_same(np.array(ours), np.array(theirs))


def test_the_parts_of_a_python_number_stay_weak():
    assert_unchanged(lambda x, k: x * k.real + np.imag(k), X.astype("float32"), 0.1 + 2j)


def test_a_root_of_each_float16_as_a_power():
    assert_unchanged(lambda x: np.power(x, 0.5), np.arange(2**16, dtype="uint16").view("float16"))


def test_a_nan_extreme_of_an_empty_selection_raises():
    fused = fuse(lambda x, limit: np.nanmax(x[~(x < limit)]))
    assert fused(np.float16([1, NAN, 3]), 2) == 3
    assert np.isnan(fused(np.float16([1, NAN]), 2))
    with pytest.raises(ac.ShapeError):
        fused(np.float16([1, 1]), 2)
