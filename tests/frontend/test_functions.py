"""Each row of the table of NumPy's spellings, with its keywords."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from akg_compare.frontend import table, values
from tests.frontend import test_arithmetic
from tests.frontend.unchanged import assert_unchanged, like

RNG = np.random.default_rng(0)
X = (RNG.integers(-8, 9, (4, 6)) / 2).astype("float32")
GAPS = np.where(RNG.random((4, 6)) < 0.3, np.nan, X)
GAPS[:, 2] = np.nan
K = RNG.integers(0, 4, (4, 6)).astype("int16")


def masks(x, gaps, k):
    m, top = x > 0, x / (x - x)
    yield np.less(x, k), np.less_equal(x, 1, dtype=bool), np.greater(x, k), np.greater_equal(x, k)
    yield np.equal(x, k), np.not_equal(x, k), np.isnan(gaps), np.isinf(top), np.isfinite(top)
    yield np.logical_and(x, k), np.logical_or(m, k), np.logical_xor(m, k), np.logical_not(x)
    yield np.isposinf(top), np.isneginf(top), np.iscomplex(x), np.isreal(x), np.isin(k, [1, 3])
    yield np.isclose(x, k, atol=1), np.allclose(gaps, gaps, equal_nan=True), np.array_equal(x, k)


def arithmetic(x, gaps, k):
    yield np.add(k, k, dtype="float32"), np.subtract(x, 1), np.multiply(x, k), np.negative(x)
    yield np.divide(x, k, out=np.zeros_like(x), where=k != 0), np.floor_divide(x, 2), np.absolute(x)
    yield np.bitwise_and(k, 1), np.bitwise_or(k, 4), np.bitwise_xor(k, k), np.invert(k), np.fix(x)
    yield np.left_shift(k, 2), np.right_shift(k, 1), np.remainder(x, 2), np.power(k, 3)
    yield np.divmod(x, 2), np.positive(k), np.radians(x), np.degrees(x), np.conjugate(k)
    yield np.around(k * 25, -1), x.round(), np.real(x), np.imag(x), x.conjugate()
    yield np.subtract.outer(x[0], k[1]), np.outer(x[0], x[1]), np.cross(x[:, :3], x[:, 3:])


def choices(x, gaps, k):
    yield np.where(k, x, 0), np.select([x > 2, x > 0], [k, 0.5], -1), np.clip(k, min=1, max=x.size)
    yield np.choose(k, [x, -x, 0, gaps]), k.choose([1, 2, 3, 4]), np.tril(x), np.triu(x, 1)
    a, b, c, d = x.copy(), np.copy(x), np.array(x), np.empty_like(k)
    np.copyto(a, 0, where=k > 1), np.putmask(b, k > 1, 7), np.place(b, x < 0, 1)
    np.fill_diagonal(c, 9), d.fill(2)
    yield a, b, c, d


def conversions(x, gaps, k):
    yield np.astype(x, "int8"), x.view("uint32"), np.asarray(k, "float32"), np.asanyarray(k)
    yield np.ascontiguousarray(x.T), np.float32(k), x.max().item(), np.array([x[0, 0], 2], ndmin=2)
    yield np.shape(x), np.ndim(x), np.size(x, 1), x.itemsize, x.nbytes, str(np.result_type(k, 1.0))
    yield np.iscomplexobj(x), np.isrealobj(x), np.isscalar(x[0, 0]), str(x.dtype), x.device


def extremes(x, gaps, k):
    m = x > 0
    yield np.max(gaps, 0), np.amin(x, 1, keepdims=True), x.max(initial=0, where=~m), np.amax(k)
    yield np.min(k), x.min(0), np.argmax(gaps, 1), x.argmin(), np.argmin(k, 0), k.argmax(0)
    yield np.nanmax(gaps, 0), np.nanmin(gaps), np.nanargmax(gaps, 1), np.nanargmin(gaps), np.ptp(x)
    yield np.any(m, 0), m.all(1, where=k > 1), np.all(k), k.any(), np.count_nonzero(k, axis=0)
    yield np.prod(k + 1, 0), x[:, :3].prod(1), np.bitwise_or.reduce(k), np.bitwise_and.reduce(m, 1)
    yield np.logical_and.reduce([m, k > 0, x < 3]), np.logical_xor.reduce(m), np.maximum.reduce(x)


def sums(x, gaps, k):
    yield np.sum(x, 0, "float64"), k.sum(initial=5), np.add.reduce(k, axis=None), np.mean(k, 1)
    yield x.mean(where=k > 1), np.std(x, 0, ddof=1), k.std(), np.var(x, keepdims=True), x.var(1)
    yield np.nansum(gaps, 0), np.nanmean(gaps, 0), np.nanstd(gaps, 0), np.nanvar(gaps, ddof=1)
    yield np.average(x, 1, k[0] + 1), np.linalg.norm(x), np.linalg.norm(k, 1, axis=0), x.trace()
    yield np.linalg.vector_norm(x, axis=1, ord=np.inf), np.trace(k), x[x > 0].std()


def running(x, gaps, k):
    yield np.cumsum(x / 3), (x > 0).cumsum(1), np.cumprod(k + 1, 0), x.cumprod(1)
    yield np.nancumsum(gaps, 0), np.nancumprod(gaps, 0), np.fmax.accumulate(gaps + 9, axis=1)
    yield np.logical_or.accumulate(x > 3, 1), np.cumsum(x[x > 0].astype("float16"))
    a, b, c = x.copy(), x.copy(), k.copy()
    np.add.at(a, k[0], x[1] / 3), np.put(b, [0, 7], -1), b.put(k[0], x[0])
    np.put_along_axis(c, k[:, :2], 9, 1)
    a[k[:, 0], k[:, 1]] = x[:, 0]
    c[c > 1] = np.arange(c.size)[3:4]
    yield a, b, c


def bins(x, gaps, k):
    yield np.nonzero(k), k.nonzero(), np.where(x > 1), np.flatnonzero(k), np.argwhere(x > 1)
    yield np.unravel_index(x.argmax(), x.shape), np.ravel_multi_index((k, k), (4, 5))
    yield np.searchsorted([0, 1], x, "right"), np.arange(3).searchsorted(x)
    yield np.digitize(gaps, [-1, 0, 2]), np.digitize(x, np.arange(k.shape[0])[::-1], True)
    yield np.bincount(k[0], minlength=7), np.bincount(k.ravel(), x.ravel() / 3)
    yield np.histogram(x), np.histogram(gaps, 4, (-2, 2)), np.histogram(k, [0, 1, 3], density=True)
    yield np.histogram_bin_edges(k, 3), np.histogram2d(x[0], x[1], (2, 3), [(-4, 4), (-4, 4)])
    yield np.packbits(k), np.packbits(k, 0, "little"), np.unpackbits(k.astype("uint8"), 1, 11)


def views(x, gaps, k):
    yield np.transpose(x), x.transpose(1, 0), x.mT, np.swapaxes(x, 0, 1), x.swapaxes(0, 1), x.T
    yield np.moveaxis(x[None], 0, -1), np.reshape(x, (3, -1), order="F"), np.ravel(x), x.flatten()
    yield np.squeeze(x[:1]), x[:, :1].squeeze(1), np.expand_dims(x, (0, 2)), x.flat[3], x.ravel("F")
    yield np.atleast_1d(x[0, 0]), np.atleast_2d(x[0]), np.atleast_3d(x), np.flip(x), np.rot90(x)
    yield np.flipud(x), np.fliplr(x), np.broadcast_to(x[0], (2, 6)), np.broadcast_arrays(x[:1], k)
    yield sliding_window_view(x, (2, 3)), np.split(x, 2, 1), np.array_split(x, 3), np.unstack(k)


def indexing(x, gaps, k):
    cube = np.stack([x, -x, k])
    yield (
        x[k],
        x[:, k[0]],
        x[k[0], k[1]],
        x[[2, -1]],
        x[:, x[0] > 0],
        x[x[:, 0] > 0, :2],
        x[k[0, 0]],
    )
    yield cube[k[0] % 3, :, k[1]], cube[0, :, [1, 2]], cube[:, k > 1], x[np.ix_(k[0], [1, 3])]
    yield (
        np.take(x, k * 9, mode="wrap"),
        x.take([5, 9], 1, mode="clip"),
        np.take_along_axis(x, k, 0),
    )
    yield np.compress(k[0], x, 1), x.compress(k[:, 0], 0), np.extract(k, x), np.diag(x, 1)
    yield np.diagonal(x, -1), cube.diagonal(), x[x > 0][1:-1], np.diff(np.flatnonzero(k))


def joining(x, gaps, k):
    yield np.concatenate([x, k], None), np.stack([x, k], 1), np.hstack([x, k]), np.vstack([x, k[0]])
    yield np.dstack([x, k]), np.column_stack([x[k > 1], k[k > 1]]), np.append(k, 1), np.r_[0, k[0]]
    yield np.c_[x, k[:, 0]], np.insert(k, 2, 7, 1), np.delete(x, [0, 2], 1), np.tile(k, (2, 1, 2))
    yield np.repeat(k, 2), k.repeat(3, 0), np.concatenate(([-1], np.flatnonzero(k), [k.size]))


def neighbours(x, gaps, k):
    yield (
        np.diff(x, 2),
        np.diff(x > 0, axis=0, prepend=False),
        np.ediff1d(k, 9),
        np.gradient(k, 0.3),
    )
    yield np.roll(k, 1), np.roll(k, (-1, 8), (0, 1)), np.pad(k, ((1, 0), (0, 2)), constant_values=7)
    yield [np.pad(k, 2, mode) for mode in ("edge", "reflect", "symmetric", "wrap")]


def creation(x, gaps, k):
    h, w = x.shape
    yield (
        np.zeros((h, 2)),
        np.ones(w, int),
        np.full(x.shape, x[0]),
        np.empty((h, 0)),
        np.eye(h, w, 1),
    )
    yield np.zeros_like(k), np.ones_like(x, bool), np.full_like(k, 2.5), np.zeros(len(x[x > 0]))
    yield np.arange(w, 0, -2), np.arange(0.1, w, 0.7), np.linspace(0, x[0, 0], w), np.tri(h)
    yield np.indices(x.shape), np.meshgrid(x[0], k[:, 0]), np.ogrid[:h, 1:w], np.mgrid[0:1:3j, :w]


def ranks(x, gaps, k):
    yield np.median(x), np.quantile(x, 0.25, 0), np.percentile(k, 40, 1), np.sort(x)[:, 1]
    yield np.nanmedian(gaps, 0), np.nanquantile(gaps, 0.5, 0), np.nanpercentile(gaps, 30, 0)
    yield np.partition(k, 2)[:, 2]


GROUPS = [masks, arithmetic, choices, conversions, extremes, sums, running, bins, views]
GROUPS += [indexing, joining, neighbours, creation, ranks]


def listed(group):
    return lambda *given: list(group(*given))


@pytest.mark.parametrize("group", GROUPS)
def test_as_numpy(group, backend):
    # On a GPU, running totals and weights are float sums too.
    adds = group is sums or (backend.name == "cuda" and group in (running, bins))
    assert_unchanged(listed(group), X, GAPS, K, backend=backend, sums=adds)


def test_every_spelling_of_numpys_is_tested(monkeypatch):
    used = set()

    class Noting(dict):
        def __getitem__(self, name):
            used.add(name)
            return super().__getitem__(name)

        def get(self, name):
            used.add(name)
            return super().get(name)

    noting = Noting(table.SPELLINGS)
    monkeypatch.setattr(values, "SPELLINGS", noting)
    monkeypatch.setattr("akg_compare.frontend.annotated.steps.SPELLINGS", noting)
    monkeypatch.setattr("akg_compare.frontend.spellings.attributes.SPELLINGS", noting)
    for group in GROUPS:
        assert_unchanged(listed(group), like(X), GAPS, K, sums=group is sums)
    assert_unchanged(test_arithmetic.on_floats, *test_arithmetic.pairs("float32"))
    assert_unchanged(test_arithmetic.on_integers, *test_arithmetic.pairs("int8"))
    rows = table.SPELLINGS.items()
    names = {name for name, row in rows if row.group not in ("", "torch", "JAX", "Columns")}
    # The first two are one function, the overlay answers the third, and test_times has the last.
    assert names - used <= {"np.transpose", "np.permute_dims", "np.isscalar", "np.isnat"}
