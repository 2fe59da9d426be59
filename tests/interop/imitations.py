"""Seeded cases for the steps of other libraries' columns, and their check against each library."""

import datetime as dt
import functools
import itertools
import math
import re
import warnings
from typing import NamedTuple

import astropy.units as u
import numpy as np
import pandas as pd
import pint
import polars as pl
import pyarrow as pa
import xarray as xr

import akg_compare as ac
from tests.strict import fuse

UNITS = pint.UnitRegistry()
ROWS = 12


def _nullable(values, is_null):
    kind = {"b": pd.arrays.BooleanArray, "f": pd.arrays.FloatingArray}
    return kind.get(values.dtype.kind, pd.arrays.IntegerArray)(values, is_null)


def _arrow(values, is_null):
    return pa.array(values, mask=is_null)


def _frame(values, _):
    return pd.DataFrame({"p": values, "q": values[::-1]})


# Each makes a column of values and a mask of nulls.
LIBRARIES = {
    "pandas": lambda values, _: pd.Series(values, np.arange(len(values))[::-1]),
    "index": lambda values, _: pd.Index(values),
    "frame": _frame,
    "nullable": lambda *given: pd.Series(_nullable(*given)),
    "nullable array": _nullable,
    "pandas-arrow": lambda *given: pd.Series(pd.arrays.ArrowExtensionArray(_arrow(*given))),
    "polars": lambda *given: pl.from_arrow(_arrow(*given)),
    "xarray": lambda values, _: xr.DataArray(values, dims="x"),
    "masked": np.ma.MaskedArray,
    "no mask": lambda values, _: np.ma.MaskedArray(values),
    "masked grid": lambda *given: np.ma.MaskedArray(*(n.reshape(-1, 2) for n in given)),
    "arrow": _arrow,
    "chunks": lambda *given: pa.chunked_array([_arrow(*given)]),
    "pint": lambda values, _: UNITS.Quantity(values, "m"),
    "astropy": lambda values, _: u.Quantity(values, "m"),
    "numpy": lambda values, _: values,
    "zoned": lambda values, _: _zoned(pd.Series(values)),
}
WITH_NULLS = {"nullable", "nullable array", "pandas-arrow", "polars", "arrow", "chunks"}
WITH_NULLS |= {"masked", "masked grid"}
NUMBERS = ["float64", "int64", "bool", "float32", "uint64", "int8", "int32", "uint8"]
TIMES = ["M8[ns]", "M8[us]", "M8[ms]", "m8[us]", "m8[ns]", "M8[D]"]


def _zoned(column):
    return column.dt.tz_localize("Asia/Tokyo") if column.dtype.kind == "M" else column


def _each(text, **names):
    """Returns each form in the text, with each word of each name in its place."""
    choices = itertools.product(*(each.split() for each in names.values()))
    filled = [dict(zip(names, each, strict=True)) for each in choices]
    forms = [form.strip() for form in text.replace("\n", ";").split(";") if form.strip()]
    return [*dict.fromkeys(form.format(**each) for form in forms for each in filled)]


# a and b are columns, p and q are masks of their library, x is a NumPy array and X a captured one.
# i and f are Python numbers and g a NumPy scalar, all of them arguments.
_OPERATORS = "< <= > >= == != + - * / // % & | ^"
_UFUNCS = """less greater_equal equal not_equal add subtract multiply divide floor_divide remainder
    bitwise_and logical_and logical_or logical_xor maximum minimum fmax fmin copysign"""
OF_TWO = [
    *_each("a {o} b; a {o} x; x {o} a; a {o} g; g {o} a; a {o} b.max()", o=_OPERATORS),
    *_each("np.{f}(a, b); np.{f}(x, a)", f=_UFUNCS),
    *_each("""a.isin(b); a.isin(x); a.is_in(b); a.is_in(x); np.isin(a, b); np.where(p, a, b)
        a.between(b, 5); a.is_between(b, 5); a.between(g, 5); a.is_between(g, 5); a.clip(g, 9)
        a.fillna(g); a.fill_null(g); a.filled(g); np.concatenate([a, b]); np.isclose(a, b)
        np.allclose(a, b); np.array_equal(a, b); np.select([p, q], [a, b]); np.stack([a, b])
        a[p] + b[p]; a[p] + b[q]; np.asarray(a + b); np.asarray(a / b); np.asarray(a == b)
        np.asarray(a % b); np.asarray(a // b); (a / b).mean(); (a * b)[p].sum(); x[a > b]
        updated(a * 1, b, 'add'); updated(a * 1, b, 'truediv'); updated(a * 1, x, 'mul')
        updated(x * 1, a, 'sub'); assigned(a * 1, p, g); a.astype(b.dtype)"""),
]  # fmt: skip
OF_ONE = [
    *_each("a {o} {k}; {k} {o} a", o=_OPERATORS, k="i f 3 0 -1 0.1 True"),
    *_each("a {o} {k}", o="< == + * /", k="300 2**63 nan np.float32(2.5) None pd.NA X LIST"),
    *_each("X {o} a; np.float64(2) {o} a; np.int64(2) {o} a", o="< == + / // &"),
    *_each("np.{f}(a, {k}); np.{f}({k}, a)", f=_UFUNCS, k="i f"),
    *_each("np.{f}(a)", f="""isnan isinf isfinite signbit logical_not sqrt square floor ceil trunc
        rint sign abs negative invert round asarray array asanyarray count_nonzero flatnonzero diff
        nan_to_num average nansum nanmean nanmax nanmin nanstd nanvar linalg.norm ravel flip
        transpose squeeze size zeros_like ones_like"""),
    *_each("a.{f}(); np.{f}(a); a[p].{f}(); a[p & ~p].{f}(); a.{f}(axis=0); a.{f}(1)",
           f="sum mean max min std var any all argmax argmin cumsum prod"),
    *_each("np.{f}(a); a.{f}(); a[p].{f}(); a[p & ~p].{f}(); a > a.{f}()", f="median"),
    *_each("np.nanmedian(a); np.quantile(a, 0.3); np.nanpercentile(a, [10, 75])"),
    *_each("a.count(); a[p].count(); a.count(axis=0)"),
    *_each("a.{f}()", f="""abs copy clone round isna isnull notna notnull is_null is_not_null
        to_numpy ravel flatten"""),
    *_each("a.{f}", f="values data mask T magnitude value shape size"),
    *_each("a.{f}({k})", f="fillna fill_null filled", k="0 i f 0.1 True nan a.max()"),
    *_each("a.{f}({k})", f="isin is_in", k="""[1,2] [] [0.1,2.0] [nan] [1,pd.NA] [None,1] {1,2}
        [2**63+1,2] [2**53+1] [-1,2**63] [True] (i,3) LIST [2.0**63]"""),
    *_each("a.clip({k})", k="1,5 5,1 nan,5 i,7 None,i 0.5,f 0.1,2 -1,300 a.min(),2 1"),
    *_each("a.{f}({k})", f="between is_between", k="1,5 5,1 i,f 0.1,nan 1,5,'left' -1,300"),
    *_each("a.astype({k})", k="float int bool 'float32' 'uint8' 'Int64' 'Float64'"),
    *_each("""-a; abs(a); ~a; +a; a ** 2; a ** 3; a ** 0.5; 2 ** a; a ** i; a.round(1); len(a)
        a[p]; a.filter(p); a[x > 1]; x[p]; a[1:]; a[0]; a[::-1][1:] > 1; a.reshape(-1, 2); a[a > 1]
        a[a == 2]; a[~(a != 2)]; a[abs(a * 2) > 3]; a[a ** 2 > 3]; a[np.sqrt(a) > 1]; a[1 / a > 0.3]
        a.std(ddof=0); a.var(ddof=2); a.sum(skipna=False); a.sum(min_count=1); a.sum(keepdims=True)
        a.to_numpy(float); a.to_numpy(na_value=0); (a + 1).to_numpy(); a[p].to_numpy()
        a - a.mean(); a > a.mean(); a / a.max(); a - a.sum(); x - a.max(); a.max() - a.min()
        a.sum() / len(a); float(a.mean()); a.max() > 2; a.sum() * i; (a > 1).sum(); (a > 1).mean()
        (1 / a).mean(); np.isnan(a).any(); np.isfinite(a).all(); ~(a / a > 0); (a / a).sum()
        p & q; p | q; p ^ q; ~p; (p | q).all(); (p & q).any(); p & True; p | (x > 1); p == q
        (a > 1) & (a < 5) | p; np.where(a > 1, 1, 0); np.count_nonzero(a > 1); np.clip(a, 1, 5)
        np.digitize(a, [1, 3]); np.isin(a, [1, 2]); np.roll(a, 1); np.histogram(a, 3, (0, 6))[0]
        np.bincount(p); np.packbits(p); np.take(a, [0, 0]); np.repeat(a, 2)
        updated(a > 1, p, 'and'); updated(a > 1, x > 1, 'or'); updated(x > 1, p, 'and')
        updated(a * 1, 1, 'add'); updated(a * 1, f, 'mul'); updated(a * 1, 2, 'truediv')
        assigned(a * 1, p, 0); assigned(a * 1, a > 1, i); assigned(a * 1, x == x, f)
        assigned(a * 1, x > 1, np.ma.masked); assigned(x * 1, p, 0); assigned(a * 1, slice(2), 1)
        a.to('cm'); a > 2 * METRE; a > 2 * METRE * METRE; a / a + 1; (a * a).sum() ** 0.5
        isinstance(a, np.ndarray); isinstance(a > 1, pd.Series); hasattr(a, 'mask')
        hasattr(a, 'to_numpy'); isinstance(a.sum(), float); str(a.dtype)"""),
]  # fmt: skip
# t is a time and d a duration, as arguments.
OF_TIMES = [
    *_each("a {o} {k}; {k} {o} a", o="< >= == != + - /",
           k="b x t d DAY STAMP NOON np.datetime64(7,'s')"),
    *_each("a {o} {k}", o=">= ==", k="'19700102' '1970' '1970-01-01T00:00:01' '1/2/1970' pd.NaT 1"),
    *_each("a.{f}(); a[p].{f}()", f="max min count isna notna is_null isnull to_numpy mean sum"),
    *_each("""a.isin(b); a.isin([t]); a.is_in(b); a.between(t, STAMP); a.is_between(t, STAMP); a[p]
        a.values; np.asarray(a); a - a.min(); a > a.min(); a.max() - a.min(); abs(a - b); -a; a * 2
        a - b > d; a > t - d; np.isnat(a); np.where(p, a, b); np.where(p, a, t); np.isin(a, [t])
        np.maximum(a, b); updated(a.copy(), d, 'add'); updated(a.copy(), b - b, 'sub'); t + d; t > t
        assigned(a.copy(), p, t); a.fillna(t); np.diff(a)"""),
]  # fmt: skip


def updated(target, other, name):
    same = target
    target = getattr(__import__("operator"), f"i{name}")(target, other)
    return target, same


def assigned(target, key, value):
    target[key] = value
    return target


_NAMES = {"np": np, "pd": pd, "nan": math.nan, "updated": updated, "assigned": assigned}
_NAMES |= {"DAY": dt.date(1970, 1, 2), "STAMP": pd.Timestamp("1970-01-02 00:00:00.000000001")}
_NAMES |= {"NOON": dt.datetime(1970, 1, 1, 12, tzinfo=dt.UTC)}
_PARAMETERS = "a, b, p, q, x, i, f, g, t, d"


class Case(NamedTuple):
    """Two columns, each by its library and its dtype, and whether they have nulls."""

    library: str
    dtype: str
    other_library: str
    other_dtype: str
    has_nulls: bool

    def function(self, forms, end=""):
        names = _NAMES | {"METRE": u.m if self.library == "astropy" else UNITS.Quantity(1, "m")}
        names |= {"X": np.arange(ROWS) / 2, "LIST": [*range(ROWS)], "stop": _stop}
        names["__name__"] = __name__
        return eval(f"lambda {_PARAMETERS}: {end}({', '.join(forms)},)", names)

    def operands(self, seed):
        """The first seeds give ordinary values, then extremes, then only nulls, then no rows."""
        rng, rows = np.random.default_rng(seed), 0 if seed % 5 == 4 else ROWS

        def column(library, dtype):
            is_null = rng.random(rows) < (1 if seed % 5 == 3 else 0.25)
            is_null[:1] = True
            values = _drawn(rng, dtype, rows, seed % 5)
            if values.dtype.kind in "mM" and library in WITH_NULLS:
                values[np.isnat(values)] = 0
            library = "numpy" if dtype == "bool" and library in ("pint", "astropy") else library
            return LIBRARIES[library](values, is_null & self.has_nulls)

        columns = column(*self[:2]), column(*self[2:4])
        masks = column(self.library, "bool"), column(self.other_library, "bool")
        x = _drawn(rng, self.other_dtype, rows, seed % 5)
        x = np.stack([x, x], -1) if self.library == "frame" else x
        x = x.reshape(-1, 2) if self.library == "masked grid" else x
        numbers = [2, 3, 0, 1, 2][seed % 5], [2.5, 0.1, math.nan, 0.0, 1.0][seed % 5]
        scalar = _drawn(rng, self.other_dtype, 1, seed % 2)[0]
        times = dt.datetime(1970, 1, 1 + seed % 2, 0, 0, 0, seed), dt.timedelta(0, 1, seed)
        return *columns, *masks, x, *numbers, scalar, *times


def _drawn(rng, dtype, rows, flavour):
    dtype, values = np.dtype(dtype), rng.integers(1 if flavour == 0 else -3, 7, rows)
    if dtype.kind == "b":
        return values > 3
    if dtype.kind in "mM":
        ticks = values * np.int64(rng.choice([1, 1000, 86_400_000]) if dtype != "M8[D]" else 1)
        return np.where((values == 0) & (flavour > 1), -(2**63), ticks).view(dtype)
    if dtype.kind == "f":
        special = [0.1, 0.7, 0.0, math.nan, *[math.inf, -math.inf, -0.0, 2.0**63] * (flavour == 2)]
        special = [math.nan] if flavour == 3 else special[: 2 if flavour == 0 else None]
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        special = [low, high, high // 2 + 1, high // 1024 + 2] if flavour == 2 else [2]
        values = abs(values) if dtype.kind == "u" else values
    is_special = rng.random(rows) < (1 if flavour == 3 else 0.5)
    return np.where(is_special, rng.choice(np.array(special, dtype), rows), values.astype(dtype))


class _StopError(BaseException):
    pass


def _stop(*_):
    raise _StopError


def is_traced(case, form):
    """Says whether a step is taken, and compiles nothing. Only an `ac` error may refuse it."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            fuse(case.function([form], "stop"))(*case.operands(0))
    except _StopError:
        return True
    except ac.Error:
        return False


def described(value):
    """Returns a result's dtype, its unit or its zone, and its values with None for a null."""
    if isinstance(value, tuple):
        return "tuple", None, [*map(described, value)]
    if value is None or value is pd.NA or value is np.ma.masked:
        return "null", None, None
    if isinstance(value, pint.Quantity | u.Quantity):
        own = getattr(value, "magnitude", None)
        dtype, _, values = described(np.asarray(value if own is None else own))
        return dtype, str(getattr(value, "units", None) if own is not None else value.unit), values
    if value is pd.NaT or isinstance(value, dt.date | dt.timedelta):
        return "time", str(getattr(value, "tzinfo", None)), [str(value)]
    value = value.values[()] if isinstance(value, xr.DataArray) else value
    if type(value) is str or (isinstance(value, float | np.floating) and np.isnan(value)):
        return "scalar", None, str(value)
    value = value.to_arrow() if isinstance(value, pl.Series) else value
    value = value.array if isinstance(value, pd.Series | pd.Index) else value
    if isinstance(value, pa.Scalar):
        return described(
            value.as_py() if not value.is_valid else np.asarray(pa.repeat(value, 1))[0]
        )
    if isinstance(value, pd.arrays.ArrowExtensionArray) or getattr(
        getattr(value, "dtype", 0), "tz", 0
    ):
        value = pa.array(value)
    elif isinstance(value, pd.api.extensions.ExtensionArray) and hasattr(value, "_mask"):
        value = np.ma.MaskedArray(value._data, value._mask)
    zone = None
    if isinstance(value, pa.Array | pa.ChunkedArray):
        zone, is_null = getattr(value.type, "tz", None), np.asarray(value.is_null())
        zero = pa.scalar(0, pa.int32() if value.type == pa.date32() else pa.int64())
        value = np.ma.MaskedArray(np.asarray(value.fill_null(zero.cast(value.type))), is_null)
    own = np.ma.asanyarray(value if np.ma.isMaskedArray(value) else np.asarray(value))
    if own.dtype.kind in "mM":
        return str(own.dtype), zone, [own.shape, *own.view("i8").ravel().tolist()]
    return str(own.dtype), zone, [own.shape, *own.ravel().tolist()]


def _are_alike(ours, theirs, tolerance):
    if isinstance(ours, tuple | list) and type(ours) is type(theirs) and len(ours) == len(theirs):
        return all(_are_alike(*each, tolerance) for each in zip(ours, theirs, strict=True))
    if isinstance(ours, float) and isinstance(theirs, float):
        is_close = math.isclose(ours, theirs, rel_tol=tolerance, abs_tol=tolerance)
        return is_close or (math.isnan(ours) and math.isnan(theirs))
    return type(ours) is type(theirs) and ours == theirs


def _outcome(function, operands, caught):
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            return function(*operands)
    except caught as error:
        return error


_FLOAT_SUMS = ("sum", "mean", "std", "var", "average", "norm")


def faults(case, forms, seeds):
    """Yields what differs from the library. The forms share kernels, unless one of them raises."""
    # np.select of Polars' columns ends the process, with no decorator too.
    forms = [n for n in forms if "np.select" not in n or "polars" not in case]
    fused = functools.cache(lambda own: fuse(case.function(own)))

    def ours(own, seed):
        found = _outcome(fused(own), case.operands(seed), ac.Error)
        if not isinstance(found, Exception) or len(own) == 1:
            return found if isinstance(found, tuple) else (found,)
        return ours(own[: len(own) // 2], seed) + ours(own[len(own) // 2 :], seed)

    for seed in seeds if forms else ():
        for form, actual in zip(forms, ours(tuple(forms), seed), strict=True):
            expected = _outcome(case.function([form]), case.operands(seed), BaseException)
            if isinstance(actual, Exception):
                # A step that is traced must take ordinary values.
                is_fault = seed == 0 and not isinstance(expected, BaseException)
                is_fault &= type(actual) is ac.ShapeError and "p & ~p" not in form
            elif seed % 5 > 2 and re.search(r"([-+*/%<>=] |\()\w\.(sum|mean|max|min)\(\)", form):
                # A total of nothing raises once an element meets it, and here none may.
                is_fault = False
            elif seed % 5 == 4 and case.library == "frame" and form.startswith("x["):
                # NumPy takes an empty mask that is no array of its own for indices.
                is_fault = False
            elif isinstance(expected, BaseException):
                is_fault = not _is_extension(case, form, expected)
            else:
                actual, expected = described(actual), described(expected[0])
                is_sum = any(each in form for each in _FLOAT_SUMS)
                is_fault = not _are_alike(actual, expected, 1e-5 if is_sum else 0)
            if is_fault:
                yield case, seed, form, actual, expected


def _is_extension(case, form, error):
    """Says whether the manual gives a meaning to a step that the library does not have."""
    if "arrow" in case or "chunks" in case:
        return isinstance(error, TypeError | AttributeError | NotImplementedError | IndexError)
    if case.library == "polars":
        # Python hands a traced `x < a` over as `a > x`, which Polars takes.
        is_swapped = "No loop" in str(error) and re.fullmatch(r"[xg] [<>=!]+ a", form)
        return is_swapped or "boolean mask" in str(error) or isinstance(error, IndexError)
    if case.library == "xarray":
        return "NoneType" in str(error)
    return case.library == "numpy" and isinstance(error, TypeError)
