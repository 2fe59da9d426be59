"""Under `fuse`, columns keep their library's answers, writes, labels, units and zones."""

import copy
import datetime as dt
import math

import astropy.units as u
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import akg_compare as ac
from tests.interop.imitations import UNITS, described
from tests.strict import fuse

S, NAN = pd.Series, math.nan
MASKED = np.ma.array([1.0, 2, 4, 0], mask=[0, 1, 0, 0])
DATES = S(pd.to_datetime(["2030-01-15", "2030-03-15"]))
GRID = xr.DataArray(np.arange(4.0).reshape(2, 2), {"y": [0, 1], "x": [5, 6]})
ORDERS = pd.DataFrame({"a": [1.0, 3, NAN], "b": [2, 4, 6]}, index=[7, 8, 9])
CAPTURED = S([1.0, NAN])


@pytest.mark.parametrize(
    ("function", "given"),
    [
        (lambda s: ((s > 100).sum(), s.max(), s.filter(s < 0).min()), pl.Series([1.0, NAN, 200])),
        (lambda s: (s >= "20300201", s.max()), DATES),
        (lambda s: (s.clip(NAN, 5), s.clip(5, 1)), S([0.0, 3, 9])),
        (lambda s: s.isin([2**63 + 1, 7]), S([2**63, 7], dtype="uint64")),
        (
            lambda s: (s.isin([1, pd.NA]), s.to_numpy(), s[s > 5].mean()),
            S([1, None], dtype="Int64"),
        ),
        (lambda s: ~(s / s > 0), S([0, 1], dtype="Float64")),
        (lambda m: ((1 / m).mean(), np.isnan(m).any(), np.asarray(m), m[m > 1]), MASKED),
        (lambda m: 1 / m, np.ma.array([2, 0])),
        (lambda x: ac.less(x, 3) | True, pa.array([1, None])),
        (lambda s: (np.all(np.isfinite(s.to_numpy())), np.asarray(s)), pl.Series([1.0, None])),
        (lambda x: (x + CAPTURED).sum(), np.ones(2)),
        (lambda s: (s + dt.timedelta(1), s.min()), DATES.dt.tz_localize("Asia/Tokyo")),
        (lambda q: (q * q, q.max(), q > 0), np.arange(3.0) * UNITS.m),
        (lambda q: (q > 0.1 * UNITS.m, q / (3 * UNITS.s)), np.float32([0.1, 1]) * UNITS.m),
        (lambda m: m.filled(0) if np.ma.isMaskedArray(m) else m, MASKED),
        (lambda q: (q / (2 * u.s), q.to("cm").sum()), np.arange(3.0) * u.m),
        (lambda t: (t[["a", "b"]] > 2).sum(axis=1) + t["b"], ORDERS),
        (lambda t: (t[t.a > 1]["b"] + t.b[t.a > 1], hasattr(t, "a") + t.b), ORDERS),
        (lambda s: s * isinstance(s > 0, S) + hasattr(s, "filled") + hasattr(s, "index"), S([1])),
    ],
)
def test_the_answer_is_the_librarys(function, given):
    assert repr(described(fuse(function)(given))) == repr(described(function(given)))


def test_a_total_of_nothing_is_the_librarys_null_and_raises_once_it_is_used():
    mean = fuse(lambda s: s.mean())
    assert mean(pl.Series([None], dtype=pl.Float64)) is None
    assert type(mean(pl.Series([1.0]))) is float
    assert mean(S([None], dtype="Int8")) is pd.NA
    assert mean(np.ma.masked_all(2)) is np.ma.masked
    for used in (lambda s: s.mean() + 1, lambda s: 0.0 if (own := s.mean()) is None else own):
        with pytest.raises(ac.ShapeError):
            fuse(used)(pl.Series([None], dtype=pl.Float64))


@pytest.mark.parametrize(
    ("refused", "advised", "given"),
    [
        ("x.cumsum()", "np.cumsum(x.to_numpy())", S([1.0, 2])),
        ("x.cumsum()", "np.cumsum(x.fillna(0).to_numpy())", S([1, None], dtype="Int64")),
        ("x.cum_sum()", "np.cumsum(x.fill_null(0).to_numpy())", pl.Series([1, None])),
        ("x.cumsum()", "np.cumsum(x.filled(0))", MASKED),
        ("x.sum('x')", "np.sum(x.to_numpy(), 1)", GRID),
        ("x // 2", "x.magnitude // 2", np.arange(3.0) * UNITS.m),
        ("np.roll(x, 1)", "np.roll(x.value, 1)", np.arange(3.0) * u.m),
        ("np.cumsum(x)", "np.cumsum(np.asarray(x.fill_null(0)))", pa.array([1, None])),
        ("x != 1", "ac.not_equal(x, 1)", pa.array([1, None])),
        ("x * 2", "x.to_numpy() * 2", ORDERS),
        ("x[x['a'] > 1]", "x.filter(x['a'] > 1)['b']", pl.DataFrame({"a": [1, 2], "b": [3, 4]})),
    ],
)
def test_a_refusal_says_what_to_write(refused, advised, given):
    with pytest.raises(ac.TraceError) as error:
        fuse(eval(f"lambda x: {refused}"))(given)
    ways = ("fillna(0)", "fill_null(0)", "filled(0)", "to_numpy()", "magnitude", ".value")
    way = next(n for n in (*ways, "not_equal(", ".filter(") if n in advised)
    assert way.replace("(0)", "(v)") in str(error.value)
    assert ("suits this step" in str(error.value)) == ("(0)" in way)
    function = eval(f"lambda x: {advised}")
    assert repr(described(fuse(function)(given))) == repr(described(function(given)))


@pytest.mark.parametrize(
    ("function", "given"),
    [
        (lambda a, b: a + b, (S([1, 2]), S([1, 2], [1, 2]))),
        (lambda a, b: a + b, (S([1, 2]), S([1]))),
        (lambda a, b: a[a > 1] + a[b > 1], (S([1, 2]), S([2, 1]))),
        (lambda a, b: a + b, (GRID, GRID.isel(x=[0]))),
        (lambda a, b: a + b, (GRID.x, GRID)),
        (lambda t, s: t.__setitem__("c", s), (ORDERS.copy(), S([1, 2, 3]))),
        (lambda t: t - t.mean(axis=1), (pd.DataFrame(np.eye(2), ["x", "y"], ["p", "q"]),)),
    ],
)
def test_what_a_library_would_align_is_refused(function, given):
    with pytest.raises(ac.LabelError):
        fuse(function)(*given)


@pytest.mark.parametrize("metres", [UNITS.m, u.m])
def test_a_quantity_meets_no_plain_number_but_zero(metres):
    above = fuse(lambda q, limit: q > limit)
    assert above(np.arange(2.0) * metres, 0).tolist() == [False, True]
    for limit in (1, np.ones(2)):
        with pytest.raises(ac.UnitError, match="plain number"):
            above(np.arange(2.0) * metres, limit)


def add_one(x):
    x += 1
    return x


def shift(x):
    x[1:] += np.timedelta64(24, "h")
    x[x < x[1]] = np.datetime64("2000-01-01")


def cap(x):
    x[x > 2] = 2


@pytest.mark.parametrize(
    ("function", "given"),
    [
        (add_one, np.array(["2030-01-01", "NaT"], "M8[D]")),
        (shift, np.array(["2030-01-01", "2030-01-05", "NaT"], "M8[D]")),
        (add_one, MASKED),
        (add_one, np.ma.array([1, 2])),
        (cap, MASKED),
        (add_one, pl.Series([1, None])),
    ],
)
def test_a_write_reaches_the_argument_as_in_its_library(function, given):
    ours, theirs = (given.clone() if hasattr(given, "clone") else given.copy() for _ in "ab")
    assert described(fuse(function)(ours)) == described(function(theirs))
    assert described(ours) == described(theirs)
    np.testing.assert_array_equal(np.asarray(ours), np.asarray(theirs))


def unmask(x):
    x[1] = 5


def through_values(x):
    x.values[0] = 5


def into(x):
    return np.cumsum(np.ones(2), out=x)


@pytest.mark.parametrize(
    ("function", "given"),
    [
        *((add_one, each) for each in (S([1]), S([1, None], dtype="Int8"), GRID, ORDERS)),
        *((cap, each) for each in (S([3]), pl.Series([3]), GRID.x)),
        (unmask, MASKED),
        (through_values, GRID),
        (lambda t: t.__delitem__("a"), ORDERS),
        (lambda t: setattr(t, "a", t["b"]), ORDERS),
        (into, S([1.0, 2])),
        (lambda x: np.take(np.ones(2), [0, 1], out=x), np.ma.array([1.0, 2])),
        (lambda x: np.concatenate([np.ones(2)] * 2, out=x), MASKED),
        (lambda x: x.__iadd__(np.timedelta64(1, "D")), np.array([dt.datetime(2030, 1, 1)])),
        (lambda x: x.__imul__(2), np.ones(2) * u.m),
        (lambda t: t.__setitem__("b", t["a"]), pl.DataFrame({"a": [1]})),
        (lambda t: t.__setitem__("b", t["a"]), pd.DataFrame({"a": pd.array([1, None])})),
    ],
)
def test_any_other_write_is_refused(function, given):
    with pytest.raises((ac.TraceError, ac.ShapeError)):
        fuse(function)(given)


def test_an_in_place_step_on_a_mask_that_the_function_made():
    def narrowed(plain, nullable):
        keep = same = plain > 0
        keep &= nullable > 1
        return same

    given = S([1, 1, 0]), S([2, None, None], dtype="Int8")
    assert described(fuse(narrowed)(*given)) == described(narrowed(*given))
    with pytest.raises(ac.TraceError, match="in place"):
        fuse(narrowed)(given[0].to_numpy(), given[1])


def test_a_column_that_is_assigned_reaches_the_callers_frame():
    def function(t):
        before, own = t[t["b"] > 2], t["b"]
        own += 1
        t["b"] *= 2
        t["c"] = t["a"].diff()
        t["d"] = t["b"] > 4
        before["e"] = before["b"] * 2
        return before["e"], own

    ours, theirs = ORDERS.copy(), ORDERS.copy()
    assert described(fuse(function)(ours)) == described(function(theirs))
    pd.testing.assert_frame_equal(ours, theirs)


def test_numpy_finds_no_date_equal_to_text_or_to_a_datetime_of_another_unit():
    days = np.array(["2024-01-05"], "M8[D]")
    for other in ("2024-01-05", dt.datetime(2024, 1, 5)):
        with pytest.raises(ac.Error, match=r"np\.datetime64"):
            fuse(lambda x, y: x == y)(days, other)
    assert fuse(lambda x, y: x == y)(days, dt.date(2024, 1, 5)).all()


def test_the_place_of_an_extreme_among_no_rows_raises():
    for place in (ac.argmin, ac.argmax):
        with pytest.raises(ac.ShapeError):
            fuse(lambda x, b, place=place: place(ac.filter(x, b)))(
                pa.array([1, None]), np.zeros(2, bool)
            )


def test_a_dictionary_with_nulls_and_bool8():
    indices = pa.array([0, 1, None, 2, 0], pa.int8())
    column = pa.DictionaryArray.from_arrays(indices, pa.array([9.0, 1.5, None, 4.0])[1:])
    assert ac.sum(column) == ac.sum(pa.chunked_array([column[:2], column[2:]])) == 7
    flags = pa.ExtensionArray.from_storage(pa.bool8(), pa.array([2, 0, None], pa.int8()))
    assert ac.equal(flags, True).tolist() == [True, False, None]


def test_a_dataset_is_refused_by_name():
    data = GRID.to_dataset(name="t")
    for call in (lambda: ac.less(data, 1), lambda: fuse(lambda ds: ds["t"] > 1)(data)):
        with pytest.raises(ac.DTypeError, match=r"xarray Dataset.*dict\(ds\)"):
            call()
    assert fuse(lambda ds: (ds["t"] > 1).sum())(dict(data)) == 2


def assigning(value, then):
    def function(t):
        t["g"] = value(t)
        return then(t)

    return function


def marked(t):
    rows = t[t.b > 2]
    rows["g"] = 0
    return rows.g, rows.g + rows.b


def ranks(x):
    kept = x[x > 0]
    return np.arange(1, len(kept) + 1) / len(kept), np.arange(2, 2 + len(kept)) * kept


@pytest.mark.parametrize(
    ("function", "given"),
    [
        (lambda t: (t.b.sum() + (t.columns == "a"), t.b * t.columns.size), ORDERS),
        (lambda t: (t[t.columns[1:]].sum(axis=1), t[t.columns.tolist()[0]]), ORDERS),
        (lambda t: t.columns[0].is_null(), pa.table({"a": [1, None]})),
        (lambda t: (np.all([t.a > 1, t.b > 1], axis=0), np.any([t.a > 1, t.b > 9])), ORDERS),
        (lambda t: [f([t.a, t.b], axis=0) for f in (np.mean, np.max, np.sum, np.std)], ORDERS),
        (lambda m: np.sum([m, m], axis=0), MASKED),
        (lambda s: (s.round(), s.round(-1), np.round(s, 2)), S([15, 25, 2**53 + 1])),
        (assigning(lambda t: t.a * 2, lambda t: (t.g.diff(), t.g.rank() + t.b)), ORDERS),
        (assigning(lambda t: "z", lambda t: len(t) + t.b), ORDERS),
        (assigning(lambda t: t.a.diff(), lambda t: t[["a", "g"]].sum(axis=1)), ORDERS),
        (marked, ORDERS),
        (ranks, np.array([3.0, 0, 2])),
        (ranks, np.zeros(2)),
    ],
)
def test_everyday_steps_on_frames_lists_and_selections(function, given):
    mine, theirs = (copy.deepcopy(given) for _ in range(2))
    assert repr(described(fuse(function)(mine))) == repr(described(function(theirs)))
    assert repr(mine) == repr(theirs)


@pytest.mark.parametrize(
    ("function", "given", "cause"),
    [
        (lambda m: np.array(m, subok=True).mean(), MASKED, "subok"),
        (lambda m: np.array(m, copy=False, subok=True) + 1, MASKED, "subok"),
        (lambda m: m.astype(float, subok=False).sum(), MASKED, "subok"),
        (assigning(lambda t: "z", lambda t: ~(t.g == "z") * t.b), ORDERS, "not read back"),
        (
            assigning(lambda t: t.c.to_numpy(), lambda t: t.g.isin(["x"])),
            ORDERS.assign(c=["x", "y", "z"]),
            "not read back",
        ),
        (lambda t: t[["a", "b"]], ORDERS, "several dtypes"),
        (lambda t: t[t.b > 2][["a", "b"]], ORDERS, "several dtypes"),
        (lambda t: t[["a", "b"]], pl.DataFrame({"a": [0.5], "b": [2**53 + 1]}), "several dtypes"),
        (lambda x: np.linspace(0, 1, len(x[x > 0])), np.ones(2), "come from the data"),
        (lambda x: np.pad(x, len(x[x > 0])), np.ones(2), "come from the data"),
        (lambda s: (s - s.mean()) / s.std(), pl.Series([], dtype=pl.Float64), "column's null"),
    ],
)
def test_a_refusal_names_its_cause(function, given, cause):
    function(copy.deepcopy(given))
    with pytest.raises(ac.Error, match=cause):
        fuse(function)(copy.deepcopy(given))
