"""datetime64 and timedelta64, against NumPy."""

import datetime as dt
import zoneinfo

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import akg_compare as ac
from tests.strict import fuse


def times(dtype, seed=0):
    ticks = np.random.default_rng(seed).integers(-200, 200, 67)
    ticks[seed::9] = -(2**63)
    ticks[5] = 0
    return ticks.view(dtype)


def assert_alike(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert (type(got), got.dtype, got.shape) == (type(wanted), wanted.dtype, wanted.shape)
        np.testing.assert_array_equal(got, wanted)


def of_dates(a, b):
    tests = a < b, a >= b, a == b, a != b, np.isnat(a), np.isin(a, b), np.searchsorted(b[1:2], a)
    chosen = np.where(a < b, a, b), np.maximum(a, b), np.fmin(a, b), np.concatenate([a, b])
    ends = a.max(), np.nanmax(a), np.nanmin(a), a[1:9].min(), a.argmax(), a[1:9].argmin()
    return *tests, *chosen, *ends, a - b, a + (a - b), np.diff(a), a[a < b], a.astype(b.dtype)


@pytest.mark.parametrize("units", ["s s", "D ns", "ms h", "Y M", "3h 2h"])
def test_dates(units):
    a, b = (times(f"M8[{unit}]", seed) for seed, unit in enumerate(units.split()))
    assert_alike(fuse(of_dates)(a, b), of_dates(a, b))


@pytest.mark.parametrize("units", ["M D", "W M", "us Y"])
def test_months_beside_days(units):
    def function(a, b):
        return a < b, a - b, a.astype(b.dtype)

    a, b = (times(f"M8[{unit}]", seed) for seed, unit in enumerate(units.split()))
    assert_alike(fuse(function)(a, b), function(a, b))


def of_durations(a, b):
    own, whole = a[1:9], b + np.timedelta64(1000, "s")
    numbers = a * 3, 2.5 * a, a / 4, a / -0.3, a // 7, a / whole, own // whole[2], a % whole
    return *numbers, a <= b, a > 5, -a, abs(a), a - b, a.sum(), own.sum(), own.mean(), a.clip(b, 9)


@pytest.mark.parametrize("units", ["s s", "m ms"])
def test_durations(units):
    a, b = (times(f"m8[{unit}]", seed) for seed, unit in enumerate(units.split()))
    with np.errstate(all="ignore"):
        assert_alike(fuse(of_durations)(a, b), of_durations(a, b))


def test_the_calendar():
    days, months = (
        np.arange(-800_000, 800_000).view("M8[D]"),
        np.arange(-30_000, 30_000).view("M8[M]"),
    )
    assert_alike(
        [ac.astype(days, "M8[M]"), ac.astype(months, "M8[D]")],
        [days.astype("M8[M]"), months.astype("M8[D]")],
    )


DAYS = np.array(["2024-01-05", "NaT", "2024-03-01"], "M8[D]")
FIRST = dt.datetime(2024, 2, 1)


@pytest.mark.parametrize(
    "limit", [FIRST, FIRST.date(), pd.Timestamp(FIRST), np.datetime64("2024-02"), pa.scalar(FIRST)]
)
def test_scalars_and_columns_of_each_library(limit):
    for column in (
        DAYS,
        pd.Series(DAYS),
        pd.Index(DAYS),
        DAYS.astype(">M8[s]"),
        da.from_array(DAYS),
    ):
        assert np.asarray(ac.less(column, limit)).tolist() == [True, False, False]
    for column in (pa.array(DAYS), pl.Series(DAYS), pa.array(DAYS.astype("M8[us]"))):
        assert ac.less(column, limit).tolist() == [True, None, False]
    assert fuse(lambda x: x < limit)(DAYS).tolist() == [True, False, False]
    assert ac.less([FIRST.date(), dt.date(2020, 1, 1)], limit).tolist() == [False, True]


def test_durations_nat_and_bounds_that_do_not_recompile(traces):
    @fuse
    def recent(day, now, window):
        return (now - day < window) & (day > "2024-01-01")

    for days, expected in [(30, [True, False, True]), (1, [False, False, True])]:
        assert recent(DAYS, FIRST, dt.timedelta(days)).tolist() == expected
    assert len(traces) == 1
    assert ac.less(DAYS - DAYS[0], pd.Timedelta(1)).tolist() == [True, False, False]
    assert ac.not_equal(DAYS - DAYS[0], pd.NaT).all()
    assert ac.equal(DAYS, DAYS, equal_nan=True).all()
    assert ac.equal(DAYS, DAYS + 1, tolerance=np.timedelta64(25, "h")).tolist() == [
        True,
        False,
        True,
    ]
    assert (ac.array_equal(DAYS, DAYS), ac.array_equal(DAYS, DAYS, equal_nan=True)) == (False, True)
    out = np.empty(3, "m8[D]")
    assert ac.subtract(DAYS, DAYS[0], out=out).tolist() == (DAYS - DAYS[0]).tolist()


def test_a_date_past_the_finer_units_range():
    far = np.array(["9999-01-01", "0001-01-01"], "M8[D]")
    assert ac.less_equal(far, pd.Timestamp.max).tolist() == [False, True]
    assert ac.greater(np.datetime64(5, "ns"), far).tolist() == [False, True]
    with pytest.raises(ac.ScalarOverflowError):
        ac.subtract(far, np.datetime64(5, "ns"))


def test_zones_compare_as_instants():
    noon = dt.datetime(2024, 1, 1, 12, tzinfo=dt.UTC)
    tokyo = noon.astimezone(zoneinfo.ZoneInfo("Asia/Tokyo"))
    for column in (pd.Series([tokyo]), pa.array([tokyo]), pl.Series([tokyo]), [tokyo], tokyo):
        assert np.all(ac.equal(column, noon))
        assert np.all(ac.equal(column, pd.Timestamp(noon).tz_convert("America/Lima")))
        with pytest.raises(ac.DTypeError, match="zone"):
            ac.less(column, FIRST)


@pytest.mark.parametrize(
    "call",
    [
        lambda: ac.less(DAYS, 5),
        lambda: ac.less(DAYS, 0.5),
        lambda: ac.less(DAYS, DAYS - DAYS),
        lambda: ac.add(DAYS, DAYS),
        lambda: ac.multiply(DAYS, 2),
        lambda: ac.sum(DAYS),
        lambda: ac.isclose(DAYS, DAYS),
        lambda: ac.less(np.timedelta64(1, "M"), np.timedelta64(30, "D")),
        lambda: ac.compile(ac.negative, ac.Spec(("n",), "int64"))(DAYS),
    ],
)
def test_what_times_do_not_mean_is_refused(call):
    with pytest.raises(ac.DTypeError, match=r"(datetime|timedelta)64"):
        call()


def test_diff():
    later = DAYS.astype("M8[s]") + np.array([60, 0, 0], "m8[s]")
    report = ac.diff(later, DAYS, rtol=0.1)
    assert (report.mismatches, report.nan_mismatches, report.max_abs) == (2, 1, 60)
    assert (report.actual_dtype, report.max_abs_index) == ("datetime64[s]", (0,))
    ac.assert_close(later, DAYS, atol=dt.timedelta(minutes=1), equal_nan=True)


def test_long_durations_and_strings_with_a_zone():
    assert ac.less(np.timedelta64(1, "D"), dt.timedelta.max)
    year = np.timedelta64(365, "D").astype("m8[ns]")
    assert ac.mean(np.full(600, year)) == year
    before = fuse(lambda x: x < "2024-01-05T02:00+05:00")
    assert before(
        pd.Series(pd.to_datetime(["2024-01-04T20:59Z", "2024-01-04T21:00Z"]))
    ).tolist() == [True, False]
    with pytest.raises(ac.DTypeError, match="zone"):
        before(DAYS)
    assert fuse(lambda s: s.isin([pd.NaT]))(pd.Series(DAYS)).tolist() == [False, True, False]


@pytest.mark.parametrize("nothing", [pl.Series([]), pa.array([])])
def test_no_date_is_in_an_empty_column_of_no_type(nothing):
    assert ac.isin(DAYS, nothing).tolist() == [False] * len(DAYS)


@pytest.mark.parametrize("dtype", ["M8[s]", "m8[D]"])
@pytest.mark.parametrize("nothing", [[], (), np.array([])])
def test_no_time_is_in_an_empty_set(dtype, nothing):
    x, none = times(dtype), np.array([], dtype)

    def function(x, values):
        return np.isin(x, values), np.isin(x, values, invert=True), np.searchsorted(values, x)

    fused = fuse(function)
    assert_alike(fused(x, nothing), function(x, none))
    assert_alike([ac.isin(da.from_array(x, 30), nothing).compute()], [np.isin(x, none)])
    with pytest.raises(ac.DTypeError, match="meets float64"):
        fused(x, np.array([1.5]))


def test_a_time_is_no_condition():
    with pytest.raises(ac.DTypeError, match="where does not take"):
        fuse(lambda x: np.where(x, x, x))(times("m8[s]"))
