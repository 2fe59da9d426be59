"""Columns with nulls, against pyarrow's kernels."""

import decimal
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import akg_compare as ac
from tests import processes
from tests.interop.columns import FORMS, MANY, drawn, listed, masked
from tests.oracle import assert_same
from tests.strict import fuse


def kept(x, mask):
    return pc.filter(x, mask)


def positions(mask):
    return pc.indices_nonzero(mask)


# Each takes integers, floats and two masks.
PAIRS = {
    "less": (lambda i, f, p, q: ac.less(i, f), lambda i, f, p, q: pc.less(i, f)),
    "not_equal": (lambda i, f, p, q: ac.not_equal(i, 1), lambda i, f, p, q: pc.not_equal(i, 1)),
    "and": (lambda i, f, p, q: ac.logical_and(p, q), lambda i, f, p, q: pc.and_kleene(p, q)),
    "or": (lambda i, f, p, q: ac.logical_or(p, q), lambda i, f, p, q: pc.or_kleene(p, q)),
    "xor": (lambda i, f, p, q: ac.logical_xor(p, q), lambda i, f, p, q: pc.xor(p, q)),
    "not": (lambda i, f, p, q: ac.logical_not(p), lambda i, f, p, q: pc.invert(p)),
    "add": (lambda i, f, p, q: ac.add(i, i), lambda i, f, p, q: pc.add(i, i)),
    "where": (lambda i, f, p, q: ac.where(p, i, 9), lambda i, f, p, q: pc.if_else(p, i, 9)),
    "isnan": (lambda i, f, p, q: ac.isnan(f), lambda i, f, p, q: pc.is_null(f, nan_is_null=True)),
    "count": (lambda i, f, p, q: ac.count(p), lambda i, f, p, q: pc.sum(p)),
    "all": (lambda i, f, p, q: ac.all(p), lambda i, f, p, q: pc.all(p)),
    "sum": (lambda i, f, p, q: ac.sum(f, where=p), lambda i, f, p, q: pc.sum(kept(f, p))),
    "mean": (lambda i, f, p, q: ac.mean(i), lambda i, f, p, q: pc.mean(i)),
    "min": (lambda i, f, p, q: ac.min(f), lambda i, f, p, q: pc.min(f)),
    "argmax": (lambda i, f, p, q: ac.argmax(i), lambda i, f, p, q: pc.index(i, pc.max(i))),
    "first": (lambda i, f, p, q: ac.first(p), lambda i, f, p, q: pc.index(p, True)),
    "filter": (lambda i, f, p, q: ac.filter(i, p), lambda i, f, p, q: kept(i, p)),
    "filter bools": (lambda i, f, p, q: ac.filter(q, p), lambda i, f, p, q: kept(q, p)),
    "flatnonzero": (lambda i, f, p, q: ac.flatnonzero(p), lambda i, f, p, q: positions(p)),
    "isin": (
        lambda i, f, p, q: ac.isin(i, [1, -3]),
        lambda i, f, p, q: pc.or_kleene(pc.equal(i, 1), pc.equal(i, -3)),
    ),
}


def operands(form, rows=203, seed=0):
    rng = np.random.default_rng(seed)
    arrays = [drawn(rng, dtype, rows) for dtype in ("int64", "float64", "bool", "bool")]
    return arrays, [FORMS[form](each, rng) for each in arrays]


@pytest.mark.parametrize("name", PAIRS)
def test_operators(name):
    ours, theirs = PAIRS[name]
    for form, rows in [*((form, 203) for form in FORMS), ("chunks", MANY)]:
        arrays, given = operands(form, rows)
        assert listed(ours(*given)) == listed(theirs(*arrays))


def job(i, f, p, q):
    keep = (i > -2) & (p | (f < 1))
    keep &= ~q
    centred = (f > f.mean()) & (i != 0)
    share = (i * f)[keep].sum() / len(i)
    return keep, i[keep], share, centred.sum(), ac.flatnonzero(keep), f[keep].max(), ac.argmax(keep)


def job_in_arrow(i, f, p, q):
    keep = pc.and_kleene(pc.greater(i, -2), pc.or_kleene(p, pc.less(f, 1)))
    keep = pc.and_kleene(keep, pc.invert(q))
    centred = pc.and_kleene(pc.greater(f, pc.mean(f)), pc.not_equal(i, 0))
    share = pc.sum(kept(pc.multiply(i, f), keep)).as_py() / len(i)
    rest = positions(keep), pc.max(kept(f, keep)), pc.index(keep, True)
    return keep, kept(i, keep), share, pc.sum(centred), *rest


@pytest.mark.parametrize("form", [each for each in FORMS if each != "masked"])
def test_a_fused_job(form):
    fused = fuse(job)
    for seed, rows in enumerate([203, 67, MANY]):
        arrays, given = operands(form, rows, seed)
        assert listed(fused(*given)) == listed(job_in_arrow(*arrays))


def test_every_bit_offset_and_length():
    whole = drawn(np.random.default_rng(1), "bool", 300)
    for start in range(17):
        for length in (0, 1, 7, 8, 63, 64, 65, 97, 257):
            part = whole[start : start + length]
            assert listed(ac.logical_not(part)) == listed(pc.invert(part))


@pytest.mark.parametrize("rows", [203, MANY])
def test_views_and_broadcasting(rows):
    def function(x, _f, p, _q):
        grid = x[:60].reshape(-1, 4)[:, ::-1]
        return np.diff(x + 0), x[::-3] > 0, (x[:40, None] > np.arange(3)).sum(0), grid.T + 1, p[5:]

    arrays, given = operands("chunks", rows)
    expected = function(*map(masked, arrays))
    assert listed(fuse(function)(*given)) == tuple(each.tolist() for each in expected)


def test_chunks_are_not_copied():
    chunk = pa.array(np.arange(1 << 17), mask=np.arange(1 << 17) % 5 == 0)
    column, total = pa.chunked_array([chunk[3:]] * 16), fuse(lambda x: x[x > x.mean()].sum())
    expected = pc.sum(kept(column, pc.greater(column, pc.mean(column)))).as_py()
    assert total(column) == expected
    tracemalloc.start()
    total(column), ac.diff(column, column)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < column.nbytes / 16


def test_values_keep_their_dtype():
    left, right = (pd.array([2**60 + n, None], "Int64") for n in (1, 2))
    assert listed(ac.equal(left, right)) == [False, None]
    assert fuse(lambda x: ac.count(x != 1))(pd.Series([1, None, 3], dtype="Int64")) == 1
    assert ac.negative(pa.array([1, None], pa.int8())).dtype == np.int8


def test_a_column_with_no_nulls_gives_a_plain_array():
    for column in (pa.array([1, 3]), pl.Series([1, 3]), pd.array([1, 3]), np.ma.array([1, 3])):
        assert type(ac.less(column, 2)) is np.ndarray
    assert_same(ac.less(pl.Series([[1, 3]], dtype=pl.Array(pl.Int8, 2)), 2), np.bool([[1, 0]]))


def test_null_scalars_and_masks_of_several_axes():
    grid = np.ma.array([[1, 2], [3, 0]], mask=[[0, 1], [0, 1]])
    assert listed(ac.less(grid, [[2], [9]])) == [[True, None], [True, None]]
    assert listed(ac.sum(grid, axis=0)) == [4, 0]
    assert listed(ac.divide(6, grid, "floor")) == [[6, None], [2, None]]
    assert listed(ac.bincount(grid)) == [0, 1, 0, 1]
    assert listed(ac.searchsorted([2], grid)) == [[0, None], [1, None]]
    for null in (pd.NA, np.ma.masked, pa.scalar(None, pa.int8())):
        assert listed(ac.less([1, 2], null)) == [None, None]
        assert listed(ac.logical_or([True, False], null)) == [True, None]
        assert ac.less(1, null) is np.ma.masked


def test_a_mask_that_a_conversion_gives_is_kept():
    class Variable:
        def __array__(self, dtype=None, copy=None):
            return np.ma.array([1.0, -999.0], mask=[0, 1])

    assert listed(ac.less(Variable(), 2)) == [True, None]
    assert fuse(lambda x: x.sum())(Variable()) == 1


def test_the_libraries_own_methods_and_captured_columns():
    limits = pl.Series([0, None, 9])

    def function(x):
        y = x.clone()
        y[x > 2] = -1
        return x.is_null(), x.fill_null(7), x.is_between(0, 1), x > limits, y, x.is_in([3])

    nulls, filled, between, above, set_, member = listed(fuse(function)(pl.Series([1, None, 3])))
    assert (nulls, filled, between) == ([False, True, False], [1, 7, 3], [True, None, False])
    assert (above, set_, member) == ([True, None, False], [1, None, -1], [False, None, True])


def test_out_must_be_able_to_hold_nulls():
    column, out = pa.array([1, None]), np.ma.array([False, True])
    assert ac.less(column, 2, out=out) is out
    assert listed(out) == [True, None]
    with pytest.raises(ac.DTypeError, match="masked array"):
        ac.less(column, 2, out=np.zeros(2, bool))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: fuse(lambda a: np.cumsum(a // 1))(x),
        lambda x: fuse(lambda i: np.arange(5)[i // 1])(x),
        lambda x: ac.searchsorted(x, [1]),
        lambda x: ac.compile(ac.negative, ac.Spec(("n",), "int64"))(x),
    ],
)
def test_what_has_no_rule_for_nulls_refuses_them(call):
    with pytest.raises(ac.DTypeError, match="nulls"):
        call(pa.array([1, None]))


@pytest.mark.parametrize("form", FORMS)
def test_in_diff_a_null_matches_only_a_null(form):
    rng = np.random.default_rng(0)
    one, other = (drawn(rng, "int64", MANY) for _ in "ab")
    report, gap = (
        ac.diff(*(FORMS[form](n, rng) for n in (one, other))),
        pc.abs(pc.subtract(one, other)),
    )
    lone = pc.sum(pc.xor(one.is_null(), other.is_null())).as_py()
    assert report.null_mismatches == lone
    assert report.mismatches == lone + pc.sum(pc.greater(gap, 0)).as_py()
    at = pc.index(gap, pc.max(gap)).as_py()
    assert (report.max_abs_index, report.max_abs_values) == (
        (at,),
        (one[at].as_py(), other[at].as_py()),
    )
    same = FORMS[form](one, rng)
    ac.assert_close(same, one)
    assert ac.array_equal(same, one)
    assert ac.allclose(same, one)
    assert not ac.array_equal(same, one.fill_null(0))
    assert not ac.allclose(same, one.fill_null(0))


TEXT = ["a", None, "c"]
OPAQUE = [
    ("string", pa.array(TEXT)),
    ("string", pa.chunked_array([TEXT[:1], TEXT[1:]])),
    ("string", pl.Series(TEXT)),
    ("string", pd.Series(TEXT)),
    ("string", np.array(["a", "b", "c"])),
    ("categorical", pa.array(TEXT).dictionary_encode()),
    ("categorical", pl.Series(TEXT, dtype=pl.Categorical)),
    ("categorical", pd.Series(TEXT, dtype="category")),
    ("decimal", pa.array([decimal.Decimal("1.5"), None, decimal.Decimal(2)])),
    ("decimal", pl.Series([decimal.Decimal("1.5"), None, decimal.Decimal(2)])),
]


@pytest.mark.parametrize(("kind", "column"), OPAQUE)
def test_text_passes_through_filter_and_is_refused_elsewhere(kind, column):
    x = pa.array([None, 0, 5])
    for rows in (ac.filter(column, ac.greater(x, 1)), fuse(lambda s, x: s[x > 1])(column, x)):
        assert type(rows) is type(column)
        assert list(rows) == list(column[2:])
    with pytest.raises(ac.DTypeError, match=f"input1 is a {kind} column"):
        ac.less(column, 1)
    with pytest.raises(ac.DTypeError, match=kind):
        ac.diff(column, column)
    with pytest.raises(ac.ShapeError):
        ac.filter(column, [True, False])


def test_categories_that_are_numbers_still_compare():
    column = pd.Series([3, 1, 3], dtype="category")
    assert listed(ac.equal(column, 3)) == [True, False, True]
    assert ac.filter(column, [True, False, False]).dtype == column.dtype


def test_no_library_is_needed_or_imported_unasked():
    code = """
import sys
sys.modules["nanoarrow"] = None
import numpy as np, akg_compare as ac
ac.less(np.ma.array([1, 2], mask=[0, 1]), 2), ac.diff([1], [1]), ac.assert_close({"a": 1}, {"a": 1})
assert not {"pandas", "pyarrow", "polars", "xarray", "pint", "astropy"} & {*sys.modules}
sys.modules["pyarrow"] = None
import pandas as pd, polars as pl
print(ac.less(pd.Series([1, None], dtype="Int8"), 2), ac.less(pl.Series([1]), 2))
try:
    ac.less(pl.Series([1, None]), 2)
except ac.DTypeError as error:
    print(error)
"""
    first, second = processes.run_python(code).splitlines()
    assert first == "[True --] [ True]"
    assert "pip install '.[tables]'" in second


def test_chunks_with_no_nulls_and_single_elements():
    values = np.random.default_rng(0).permutation(MANY)
    assert ac.argmax(pa.chunked_array([values[:15001], values[15001:]])) == values.argmax()
    first, second = fuse(lambda x: (x - x[0], x[1]))(pa.array([1, None, 4]))
    assert (listed(first), second is np.ma.masked) == ([0, None, 3], True)


def test_the_usual_tests_for_nulls_and_other_spellings():
    def function(x):
        x = x * 1
        found = np.ma.getmaskarray(x), pd.isna(x), np.bincount(x), np.average(x)
        return *found, np.add.reduce(x)

    found = listed(fuse(function)(pa.chunked_array([[1, None, 3]])))
    assert found == ([False, True, False], [False, True, False], [0, 1, 0, 1], 2, 4)
    assert listed(ac.less(pl.Series([None, None]), 1)) == [None, None]
    assert listed(ac.less([1, 3], 2, out=np.ma.array([False, True], mask=True))) == [True, False]
    assert listed(ac.isnan(pd.Series([1.0, None], dtype="category"))) == [False, True]
    with pytest.raises(ac.DTypeError, match="item of input1 is masked or has nulls"):
        ac.equal([pd.Series([2**60 + 1, None], dtype="Int64")], 2**60)


def test_in_place_steps_are_seen_or_refused():
    def aliased(x, wide):
        own = same = abs(x)
        own += wide
        return same

    def viewed(x):
        own = x * 1
        rest = own[1:]
        own += 1
        return rest

    x = np.ma.array(np.float32([1, 2]), mask=[0, 1])
    result = fuse(aliased)(x, np.ones(2))
    assert (listed(result), result.dtype) == ([2, None], np.float32)
    assert listed(fuse(viewed)(x[::-1])) == [2]
    with pytest.raises(ac.DTypeError, match="nulls"):
        fuse(lambda plain, x: plain.__iadd__(x * 1))(np.ones(2), pa.chunked_array([[1, None]]))
