"""`median` and `quantile` against NumPy, bit for bit."""

import itertools
import warnings

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.ir.quantiles import METHODS
from akg_compare.runtime import worker
from tests.strict import fuse

exhaustive = pytest.mark.exhaustive
# Before this, NumPy rounded a Python float to the dtype of the elements.
HAS_WEAK_Q = np.lib.NumpyVersion(np.__version__) >= "2.4.1"
DTYPES = [
    "bool",
    "int8",
    "uint8",
    "int16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "float32",
    "float64",
]


def drawn(dtype, shape, seed):
    """Odd seeds mix in extremes, and each third one NaN. Some have many ties."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind == "f":
        limits, values = np.finfo(dtype), rng.normal(size=shape) * 30
        special = [limits.max, -limits.max, np.inf, -np.inf, limits.smallest_subnormal, 0.0, -0.0]
    else:
        limits, values = np.iinfo(dtype), rng.integers(0, 100, shape)
        special = [limits.min, limits.max, limits.max - 1, limits.max // 2]
    values = (values // 40 if seed % 5 == 4 else values).astype(dtype)
    is_special = rng.random(shape) < seed % 2 * 0.7
    values = np.where(is_special, rng.choice(np.array(special, dtype), shape), values)
    if dtype.kind == "f" and seed % 3 == 2:
        values[rng.random(shape) < 0.15] = -np.nan
    return values


def quietly(function, *operands, **options):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return function(*operands, **options)


def same(actual, expected, note=""):
    np.testing.assert_array_equal(actual, expected, str(note), strict=True)


def check(backend, x, q=None, **options):
    name, given = ("median", [x]) if q is None else ("quantile", [x, q])
    if type(q) is float and x.dtype.kind == "f" and not HAS_WEAK_Q:
        given[1] = x.dtype.type(q)
    actual = backend.run(getattr(ac, name), *given, **options)
    expected = quietly(getattr(np, name), *given, **options)
    if not expected.ndim and np.isnan(expected) and isinstance(q, np.floating):
        # NumPy does not widen a lone NaN.
        expected = expected.astype(
            np.result_type(x, q) if "method" not in options else actual.dtype
        )
    same(actual, expected, (x, q, options))


def test_medians(backend):
    for seed, length in itertools.product(range(6), (20, 33)):
        check(backend, drawn("float32", (5, length), seed), axis=1)


def test_several_quantiles(backend):
    for seed in range(6):
        check(backend, drawn("float32", 41, seed), (0.98, 0, 0.02, 0.5, 1))


@exhaustive
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype(backend, dtype):
    for seed, length in itertools.product(range(12), (20, 33)):
        x = drawn(dtype, (30, length), seed)
        check(backend, x, axis=1)
        for q in (0.0, 0.1, 0.5, 0.73, 1.0) if dtype != "bool" else ():
            check(backend, x, q, axis=1)


@exhaustive
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
def test_each_method_and_kind_of_q(backend, dtype, method):
    shares = np.array([0, 0.125, 0.3, 0.5, 0.999, 1])
    for seed, length in itertools.product(range(6), (21, 2500)):
        x = drawn(dtype, (9, length), seed)
        for q in (0.375, 1, shares, shares.astype("float16"), np.float32(0.7)):
            # In float16 the last index rounds up, and NumPy raises.
            is_past = getattr(q, "dtype", "") == "float16" and length > 2048
            check(backend, x[:, : length - 2 * is_past - is_past], q, axis=1, method=method)


@exhaustive
@pytest.mark.parametrize("method", METHODS)
def test_an_axis_that_float16_cannot_count(method):
    x = np.random.default_rng(0).permutation(np.arange(200_001) // 1000).astype("float16")
    for q in (1.0, np.float16([0, 0.125, 0.5, 0.75, 1])):
        expected = np.quantile(x.astype("float64"), np.float64(q), method=method)
        same(ac.quantile(x, q, method=method), expected.astype("float16"))


@exhaustive
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), (2, 1), (0, 1, 2), ()])
@pytest.mark.parametrize("keepdims", [False, True])
def test_axes(backend, axis, keepdims):
    x = drawn("float64", (4, 5, 6), 0)
    check(backend, x, axis=axis, keepdims=keepdims)
    check(backend, x, (0.2, 0.9), axis=axis, keepdims=keepdims)


@exhaustive
def test_layouts_and_odd_shapes(backend):
    x = drawn("float32", (12, 22), 0)
    for each in (x.T, x[::-1, ::2], np.broadcast_to(x[0], x.shape), x[:1], x[:, :1], x[:0]):
        check(backend, each, axis=1)
    check(backend, x[0, 0, ...])
    check(backend, x[0, 0, ...], (0.5, 1.0))
    check(backend, x, np.array([0.5]), axis=0)
    assert backend.run(ac.quantile, x, np.zeros(0), axis=0).shape == (0, 22)


@exhaustive
def test_bfloat16_is_rounded_as_float16_is(backend):
    from ml_dtypes import bfloat16

    x = drawn("float32", (7, 20), 2).astype(bfloat16)
    expected = quietly(np.median, x.astype("float32"), axis=1).astype(bfloat16)
    actual = backend.run(ac.median, x, axis=1)
    assert actual.dtype == bfloat16
    same(actual.astype("float32"), expected.astype("float32"))


def by_row(function, x, kept, *q, **options):
    rows = (row[keep] for row, keep in zip(x, kept, strict=True))
    return [quietly(function, n, *q, **options) if n.size else np.nan for n in rows]


@exhaustive
@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_where(backend, dtype):
    for seed in range(6):
        x, kept = drawn(dtype, (9, 20), seed), drawn("bool", (9, 20), seed + 100)
        kept[3] = False
        same(backend.run(ac.median, x, axis=1, where=kept), by_row(np.median, x, kept))
        expected = by_row(np.quantile, x, kept, 0.9)
        same(backend.run(ac.quantile, x, 0.9, axis=1, where=kept), expected)
    same(backend.run(ac.median, x, where=kept[0]), quietly(np.median, x[:, kept[0]]))
    same(backend.run(ac.median, x, axis=(), where=kept), np.where(kept, x, np.nan))


@exhaustive
def test_where_hides_a_fault_and_integers_have_no_nan():
    a, b = np.arange(6), np.array([0, 1, 1, 0, 2, 1])
    assert fuse(lambda a, b: ac.median(a // b, where=b != 0))(a, b) == 2
    with pytest.raises(ZeroDivisionError):
        fuse(lambda a, b: ac.median(a // b))(a, b)
    assert ac.quantile(a, 0.5, where=a > 2, method="lower") == 4
    with pytest.raises(ac.ShapeError, match="no element is left"):
        ac.quantile(a, 0.5, where=a > 9, method="lower")


@exhaustive
@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("keepdims", [False, True])
def test_a_selection(backend, axis, keepdims):
    def both(module, x, mask):
        rows, over = x[mask], {"axis": axis, "keepdims": keepdims}
        return module.median(rows, **over), module.quantile(rows, (0.1, 0.6), **over)

    x, mask = drawn("float64", (4, 5, 6), 0), drawn("bool", (4, 5), 1)
    results = backend.run(fuse(lambda x, mask: both(ac, x, mask)), x, mask)
    for actual, expected in zip(results, both(np, x, mask), strict=True):
        same(actual, expected)


def test_a_selection_is_not_copied():
    program = ac.fuse(lambda x: ac.median(abs(x[x > 0] - 1)))
    assert "selected" not in str(program.explain(np.ones(100)))
    assert "selected" in str(ac.fuse(lambda x: abs(x[x > 0] - 1)).explain(np.ones(100)))


@exhaustive
def test_an_empty_selection_raises_as_an_empty_array_does():
    with pytest.raises(ac.ShapeError, match="no element is left"):
        fuse(lambda x: x > ac.median(x[x > 5]))(np.ones(4))


@exhaustive
def test_a_new_q_compiles_nothing(backend, monkeypatch):
    x = drawn("float64", 500, 0)
    check(backend, x, 0.5), check(backend, x, (0.1, 0.2))
    monkeypatch.setattr(worker, "call", None)
    check(backend, x, 0.123), check(backend, x, (0.9, 0.3))


@pytest.mark.parametrize("q", [-0.1, 1.5, np.nan, 2, 10**400, (0.5, 1.01, 0, 0, 0)], ids=type)
def test_q_outside_its_range(q):
    with pytest.raises(ac.DomainError, match="q is NaN or out of range"):
        ac.quantile(drawn("float32", 41, 0), q)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: ac.median(np.ones((3, 0)), 1), ac.ShapeError, r"x has shape \(3, 0\).*quantile"),
        (lambda: ac.quantile([], 0.5), ac.ShapeError, "no element"),
        (lambda: ac.median([1j]), ac.DTypeError, "x is complex"),
        (lambda: ac.quantile([1], 1j), ac.DTypeError, "q is complex"),
        (lambda: ac.quantile([1], [[0.5]]), ac.ShapeError, "q has 2 axes"),
        (lambda: ac.quantile([True], 0.5), ac.DTypeError, "x is bool.*'lower'"),
        (lambda: ac.quantile([1], 0.5, method="hazen"), ac.OptionError, "method is 'hazen'"),
        (lambda: ac.quantile([1], 0.5, axis=0.0), ac.DTypeError, "axis must be an integer"),
        (lambda: ac.median([1], 1), ac.ShapeError, "axis"),
        (lambda: ac.median([1], where=[1]), ac.DTypeError, "where is int64"),
    ],
)
def test_bad_input(call, error, text):
    with pytest.raises(error, match=text):
        call()


def test_infer():
    x = ac.Spec(("n", "m"), "float32")
    assert ac.infer(ac.median, x, axis=0) == ac.Spec(("m",), "float32")
    assert ac.infer(ac.quantile, x, 0.5, axis=1).input_axes(0) == (0, None)
    found = ac.infer(ac.quantile, x, ac.Spec(("k",), "float64"), axis=1, keepdims=True)
    assert found == ac.Spec(("k", "n", 1), "float64")


@exhaustive
@pytest.mark.parametrize("q", [0.5, ac.Spec(("k",), "float64")], ids=["number", "array"])
def test_compiled_and_exported(tmp_path, q):
    kernel = ac.compile(ac.quantile, ac.Spec(("n", "m"), "float64"), q, axis=1)
    kernel.export(tmp_path / "quantile")
    kind = float if type(q) is float else lambda n: np.array([0.2, n, 1])
    for each in (kernel, ac.load(tmp_path / "quantile")):
        for shape in ((3, 30), (1, 1), (40, 7)):
            x = drawn("float64", shape, 2)
            same(each(x, kind(0.4)), quietly(np.quantile, x, kind(0.4), axis=1))
        for bad in (1.1, np.nan):
            with pytest.raises(ac.DomainError, match="q is NaN or out of range"):
                each(x, kind(bad))
        with pytest.raises(ac.ShapeError, match="no element"):
            each(x[:, :0], kind(0.4))


@exhaustive
def test_te_tensors():
    from tvm import te

    x = te.placeholder((te.var("n"), te.var("m")), "float64", "x")
    q = te.placeholder((2,), "float64", "q")
    results = [ac.median(x, axis=1), ac.quantile(x, q, axis=1)]
    kernel, given = ac.compile(te.create_prim_func([x, q, *results])), drawn("float64", (6, 25), 2)
    expected = quietly(np.median, given, 1), quietly(np.quantile, given, (0.1, 0.8), 1)
    for actual, right in zip(kernel(given, np.array([0.1, 0.8])), expected, strict=True):
        same(actual, right)


@exhaustive
def test_nulls_are_skipped():
    import pyarrow as pa

    assert ac.median(pa.array([4, None, 1, 2, None, 9])) == 3
    x = np.ma.masked_array([[1.0, 99, 3], [5, 6, 7]], [[0, 1, 0], [1, 1, 1]])
    same(ac.quantile(x, 0.25, axis=1), [1.5, np.nan])
    assert ac.median(x, where=x.data > 1) == 3


@exhaustive
def test_times():
    spans = np.random.default_rng(0).integers(-999, 999, (20, 8)).astype("m8[s]")
    spans[2, 3] = np.timedelta64("NaT")
    dates, shares = np.datetime64("2024-01-01", "ns") + spans, (0, 0.3, 0.77)
    same(ac.median(spans, 1), np.median(spans, 1))
    for x, method in itertools.product((spans, dates), ("linear", "higher")):
        same(ac.quantile(x, shares, 1, method=method), np.quantile(x, shares, 1, method=method))
    # NumPy cannot add dates. These two would overflow.
    late = np.array(["2200-01-01", "2200-01-03"], "M8[ns]")
    same(ac.median(late), np.datetime64("2200-01-02", "ns"))
    assert np.isnat(ac.median(late, where=[False, False]))


@exhaustive
def test_from_the_shell(tmp_path, capsys):
    from akg_compare.cli import main

    np.save(path := tmp_path / "x.npy", np.array([[1, 2, 6], [4, 8, 9]]))
    assert main(["run", "median", str(path), "--axis", "1"]) == 0
    assert main(["run", "quantile", str(path), "0.3,1", "--method", "higher"]) == 0
    assert capsys.readouterr().out == "[2. 8.]\n[4 9]\n"
    assert main(["run", "quantile", str(path), "50"]) == 2
