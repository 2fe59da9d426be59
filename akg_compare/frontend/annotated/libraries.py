"""The steps that each library's columns take. Any other is refused.

A step is here only if `tests/interop/test_imitations.py` finds that it gives what the library does.
"less" is Python's operator, "np.less" is NumPy's function and ".sum" is a method.
"""

import enum
import functools
from typing import Any, NamedTuple

from akg_compare.frontend.annotated.imitations import (
    in_arrow,
    in_masked,
    in_pandas,
    in_polars,
    shared,
)
from akg_compare.frontend.annotated.imitations.in_arrow import nan_as_null
from akg_compare.frontend.annotated.imitations.shared import How, Rule, only
from akg_compare.frontend.annotated.value import decline
from akg_compare.frontend.table import words
from akg_compare.interop.columns.libraries import Label


class Way(enum.Enum):
    """The steps that need no rule of their own."""

    # NumPy's row of the table, on what `np.asarray` makes of each column.
    CONVERTS = enum.auto()
    # NumPy's row, as the library's own step is. Its units and its errors are the library's.
    AS_NUMPY = enum.auto()
    # Elements move, with their nulls or their unit.
    MOVES = enum.auto()
    # The rows that a mask keeps.
    SELECTS = enum.auto()
    # The column's own numbers, with no labels or unit.
    UNWRAPS = enum.auto()


Steps = dict[str, Rule | Way]


class Library(NamedTuple):
    """Columns of one `family` may meet. `plain` is how to write `x` as a plain array."""

    family: str
    plain: str
    steps: Steps


def _rows(rule: Rule | Way, names: str, prefixes: str = "") -> Steps:
    """`prefixes` may have "o" for the operator, "n" for NumPy's function and "m" for the method."""
    starts = [{"o": "", "n": "np.", "m": "."}[each] for each in prefixes] or [""]
    return {start + name: rule for name in names.split() for start in starts}


_COMPARISONS = "less less_equal greater greater_equal equal not_equal"
_SUMS = "add subtract multiply"
_DIVISIONS = "divide floor_divide remainder"
_SIGNS = "negative abs"
_LOGIC = "bitwise_and bitwise_or bitwise_xor invert"
_TESTS = "isnan isinf isfinite signbit logical_and logical_or logical_xor logical_not"
_UFUNCS = f"{_TESTS} sqrt square floor ceil trunc rint sign maximum minimum fmax fmin copysign"
_TOTALS = "sum mean max min"
_VIEWS = "reshape ravel transpose swapaxes squeeze"

# NumPy's functions that start with `np.asarray`, whatever they are given.
_CONVERTING = _rows(
    Way.CONVERTS,
    """asarray array ascontiguousarray where count_nonzero isin bincount digitize histogram
    histogram2d packbits""",
    "n",
)
# These keep a subclass of NumPy's array, and convert any other column.
_OF_OTHER_KINDS = _CONVERTING | _rows(
    Way.CONVERTS,
    """asanyarray flatnonzero concatenate stack column_stack hstack vstack diff roll allclose
    array_equal linalg.norm zeros_like ones_like""",
    "n",
)
_OF_PLAIN_VALUES = _OF_OTHER_KINDS | _rows(Way.CONVERTS, "isclose nan_to_num average select", "n")


def _with_ddof(ddof: int, rule: Rule) -> Rule:
    return functools.partial(rule, ddof=ddof)


def _pandas_between(compare: Rule) -> Rule:
    def rule(how: How, x: Any, left: Any, right: Any, inclusive: Any = "both") -> Any:
        return shared.between(compare)(how, x, left, right, inclusive)

    return rule


def _polars_between(
    how: How, x: Any, lower_bound: Any, upper_bound: Any, closed: Any = "both"
) -> Any:
    return shared.between(in_polars.polars_compare)(how, x, lower_bound, upper_bound, closed)


def _whole(rule: Rule) -> Rule:
    """Return a reduction that takes no axis, since the library would go by name."""

    @functools.wraps(rule)
    def whole(how: How, x: Any, *rest: Any, **named: Any) -> Any:
        return decline("with an axis") if rest or "axis" in named else rule(how, x, **named)

    return whole


def _along_axis(rule: Rule) -> Rule:
    """A frame's reductions go down its columns, unless told otherwise."""

    @functools.wraps(rule)
    def along(how: How, x: Any, axis: Any = 0, **named: Any) -> Any:
        return rule(how, x, axis, **named) if axis in (0, 1) else decline("for this axis")

    return along


_PANDAS_OPERATORS = (
    _rows(in_pandas.pandas_compare, _COMPARISONS, "on")
    | _rows(shared.arithmetic, f"{_SUMS} {_DIVISIONS} {_SIGNS}", "on")
    | _rows(in_pandas.pandas_floor_divide, "floor_divide", "on")
    | _rows(shared.numpy_power, "power")
    | _rows(shared.logic, _LOGIC, "on")
    | _rows(only("bif", shared.as_numpy_does), _UFUNCS, "n")
    | _rows(shared.as_numpy_does, "isnan isnat", "n")
)
_PANDAS_METHODS = (
    _rows(shared.arithmetic, ".abs")
    | _rows(shared.copy, ".copy positive")
    | _rows(only("if", shared.rounded), "round", "nm")
    | _rows(only("if", in_pandas.pandas_clip), "clip", "nm")
    | _rows(in_pandas.pandas_astype, ".astype")
    | _rows(Way.UNWRAPS, ".to_numpy")
)
_MISSING = "isna isnull notna notnull"
_SERIES = (
    _OF_PLAIN_VALUES
    | _PANDAS_OPERATORS
    | _PANDAS_METHODS
    | _rows(Way.CONVERTS, "nansum nanmean nanmax nanmin nanstd nanvar", "n")
    | _rows(shared.is_missing, _MISSING, "m")
    | _rows(only("bif", shared.fill_missing), ".fillna")
    | _rows(_pandas_between(in_pandas.pandas_compare), ".between")
    | _rows(in_pandas.pandas_isin, ".isin")
    | _rows(_whole(in_pandas.skipping_nan), _TOTALS, "nm")
    | _rows(in_pandas.skipping_nan, ".count")
    | _rows(_with_ddof(1, _whole(in_pandas.skipping_nan)), "std var", "m")
    | _rows(_with_ddof(0, _whole(in_pandas.skipping_nan)), "std var", "n")
    | _rows(only("bif", in_pandas.place_skipping_nan), "argmax argmin", "nm")
    | _rows(only("bi", in_pandas.on_whole_column), "any all cumsum prod", "nm")
    | _rows(Way.SELECTS, "_item")
    | _rows(Way.UNWRAPS, ".values")
)
_INDEX = (
    _OF_OTHER_KINDS
    | _rows(in_pandas.pandas_compare, _COMPARISONS)
    | _rows(shared.arithmetic, f"{_SUMS} divide")
    | {key: _SERIES[key] for key in (".isin", ".max", ".min", "_item", ".values", ".to_numpy")}
)
_FRAME = (
    _CONVERTING
    | _PANDAS_OPERATORS
    | {key: _SERIES[key] for key in words(".abs .copy .isna .isnull .notna .notnull .values")}
    | _rows(Way.UNWRAPS, ".to_numpy")
    | _rows(_along_axis(in_pandas.skipping_nan), f"{_TOTALS} count", "m")
    | _rows(_with_ddof(1, _along_axis(in_pandas.skipping_nan)), "std var", "m")
    | _rows(only("b", _along_axis(in_pandas.on_whole_column)), "any all", "m")
)
_WITH_NULLS = (
    _OF_OTHER_KINDS
    | _rows(only("b", shared.logic), _LOGIC)
    | _rows(shared.is_null, _MISSING, "m")
    | _rows(only("bif", in_arrow.nullable_fillna), ".fillna")
    | _rows(only("b", in_arrow.skipping_nulls), "any all", "m")
    | _rows(Way.SELECTS, "_item")
    | _rows(Way.UNWRAPS, ".to_numpy")
    | _rows(shared.copy, ".copy")
    | _rows(in_pandas.pandas_astype, ".astype")
)
_NULLABLE_ARRAY = (
    _WITH_NULLS
    | _rows(in_pandas.pandas_compare, _COMPARISONS, "on")
    | _rows(nan_as_null(shared.arithmetic), f"{_SUMS} {_DIVISIONS}", "on")
    | _rows(nan_as_null(in_pandas.pandas_floor_divide), "floor_divide", "on")
    | _rows(shared.arithmetic, _SIGNS, "on")
    | _rows(shared.logic, _LOGIC)
    | _rows(nan_as_null(shared.power), "power")
    | _rows(shared.as_numpy_does, _TESTS, "n")
    | _rows(nan_as_null(shared.as_numpy_does), "sqrt floor ceil maximum minimum", "n")
    | _rows(in_arrow.nullable_isin, ".isin")
    | _rows(nan_as_null(in_arrow.skipping_nulls), f"{_TOTALS} std var", "m")
)
_NULLABLE = (
    _NULLABLE_ARRAY
    | _PANDAS_METHODS
    | _rows(in_arrow.skipping_nulls, ".count")
    | _rows(nan_as_null(in_arrow.skipping_nulls), _TOTALS, "n")
    | _rows(nan_as_null(only("f", shared.rounded)), "round", "nm")
    | _rows(only("if", in_arrow.nullable_clip), "clip", "nm")
    | _rows(_pandas_between(in_pandas.pandas_compare), ".between")
)
_ARROW_BACKED = (
    _WITH_NULLS
    | _rows(in_arrow.arrow_compare, _COMPARISONS)
    | _rows(nan_as_null(in_arrow.arrow_arithmetic), _SUMS)
    | _rows(in_arrow.arrow_arithmetic, f"{_SIGNS} .abs")
    | _rows(nan_as_null(in_arrow.arrow_backed_divide), "divide")
    | _rows(_pandas_between(in_arrow.arrow_compare), ".between")
    | _rows(only("i", in_pandas.pandas_isin), ".isin")
    | _rows(in_arrow.arrow_totals, f"{_TOTALS} count std var", "m")
)
_POLARS = (
    _OF_OTHER_KINDS
    | _rows(in_polars.polars_compare, _COMPARISONS)
    | _rows(in_polars.polars_arithmetic, f"{_SUMS} {_DIVISIONS} {_SIGNS} .abs")
    | _rows(shared.power, "power")
    | _rows(shared.logic, _LOGIC)
    | _rows(only("f", shared.as_numpy_does), f"{_SUMS} divide sqrt abs maximum minimum", "n")
    | _rows(only("f", shared.as_numpy_does), "square floor ceil trunc rint sign", "n")
    | _rows(Way.CONVERTS, "nansum nanmean nanstd nanvar", "n")
    | _rows(shared.is_null, "is_null is_not_null", "m")
    | _rows(only("bif", in_polars.polars_fill_null), ".fill_null")
    | _rows(_polars_between, ".is_between")
    | _rows(in_polars.polars_isin, ".is_in")
    | _rows(only("if", in_polars.polars_clip), ".clip")
    | _rows(in_polars.polars_totals, f"{_TOTALS} count std var", "m")
    | _rows(only("b", in_arrow.skipping_nulls), "any all", "m")
    | _rows(shared.copy, ".clone")
    | _rows(Way.SELECTS, "_item .filter")
    | _rows(Way.UNWRAPS, ".to_numpy")
)
_XARRAY = (
    _OF_PLAIN_VALUES
    | _rows(shared.as_numpy_does, f"{_COMPARISONS} {_SUMS} {_DIVISIONS} {_SIGNS} {_LOGIC}", "on")
    | _rows(only("bif", shared.as_numpy_does), _UFUNCS, "n")
    | _rows(shared.as_numpy_does, "isnan isnat", "n")
    | _rows(shared.numpy_power, "power")
    | _rows(shared.copy, ".copy positive")
    | _rows(only("bif", shared.on_data(".astype")), ".astype")
    | _rows(only("if", shared.on_data(".clip")), "clip", "nm")
    | _rows(only("f", shared.rounded), "round", "nm")
    | _rows(shared.is_missing, "isnull notnull", "m")
    | _rows(only("f", shared.fill_missing), ".fillna")
    | _rows(only("bif", in_pandas.xarray_isin), ".isin")
    | _rows(_whole(in_pandas.xarray_totals), _TOTALS, "nm")
    | _rows(_whole(in_pandas.skipping_nan), ".count")
    | _rows(_with_ddof(0, _whole(in_pandas.skipping_nan)), "std var", "nm")
    | _rows(only("bi", _whole(in_pandas.on_whole_column)), "any all", "nm")
    | _rows(Way.SELECTS, "_item")
    | _rows(Way.UNWRAPS, ".values .data .to_numpy")
    | _rows(Way.CONVERTS, "_as_python .item")
)
_MASKED = (
    _CONVERTING
    | _rows(Way.CONVERTS, "np.select")
    | _rows(in_masked.masked_compare, _COMPARISONS)
    | _rows(in_masked.masked_arithmetic, _SUMS)
    | _rows(in_masked.masked_divide, "divide floor_divide")
    | _rows(in_masked.masked_power, "power")
    | _rows(in_masked.masked_ufunc, f"remainder {_SIGNS} {_LOGIC}", "on")
    | _rows(in_masked.masked_ufunc, f"{_COMPARISONS} {_SUMS} divide floor_divide {_UFUNCS}", "n")
    | _rows(only("bif", in_masked.masked_totals), f"{_TOTALS} any all", "nm")
    | _rows(in_masked.masked_totals, ".count")
    | _rows(only("bif", in_masked.masked_spread), "std var", "nm")
    | _rows(only("if", in_masked.masked_place), "argmax argmin", "nm")
    | _rows(in_masked.masked_positions, "np.flatnonzero")
    | _rows(in_masked.masked_filled, ".filled")
    | _rows(in_masked.masked_mask, ".mask")
    | _rows(shared.on_data(".astype"), ".astype")
    | _rows(shared.on_data(".clip"), "clip", "nm")
    | _rows(shared.rounded, "round", "nm")
    | _rows(Way.MOVES, f"{_VIEWS} take repeat", "nm")
    | _rows(Way.MOVES, "_item .T .flatten .copy np.flip np.moveaxis np.expand_dims np.diff")
    | _rows(Way.UNWRAPS, ".data")
)
_NO_MASK = _MASKED | _rows(Way.AS_NUMPY, f"{_TOTALS} var any all", "nm")
_NO_MASK |= _rows(only("bif", in_masked.unmasked_std), "std", "nm")
_QUANTITY = (
    _rows(Way.AS_NUMPY, f"{_COMPARISONS} {_SUMS} divide power {_SIGNS}", "on")
    | _rows(Way.AS_NUMPY, f"{_TOTALS} std var argmax argmin clip cumsum", "nm")
    | _rows(Way.AS_NUMPY, "sqrt square isnan isinf isfinite maximum minimum where average", "n")
    | _rows(Way.AS_NUMPY, "nansum nanmean nanmax nanmin nanstd diff", "n")
    | _rows(Way.AS_NUMPY, ".to")
    | _rows(Way.MOVES, _VIEWS, "nm")
    | _rows(Way.MOVES, "_item .T .copy np.concatenate np.stack")
    | _rows(Way.UNWRAPS, ".magnitude .m .value")
)
_ARROW = (
    _OF_OTHER_KINDS
    | _rows(Way.CONVERTS, f"{_COMPARISONS} {_SUMS} divide abs {_UFUNCS}", "n")
    | _rows(in_arrow.arrow_arithmetic, f"{_SUMS} {_SIGNS}")
    | _rows(in_arrow.arrow_divide, "divide")
    | _rows(only("bif", in_arrow.arrow_sum), ".sum")
    | _rows(shared.is_null, ".is_null")
    | _rows(only("bif", shared.fill_nulls), ".fill_null")
    | _rows(Way.SELECTS, ".filter")
    | _rows(Way.MOVES, "_item")
    | _rows(Way.UNWRAPS, ".to_numpy")
)
_TIME_SCALARS = _rows(shared.of_time_scalars, f"{_COMPARISONS} add subtract", "on")
_TABLE = _CONVERTING | _rows(Way.UNWRAPS, ".to_numpy .values")

# No one value stands for a null in every step: 0 suits a sum, 1 a product, and none a mean.
_SUITING = "if some v in place of the nulls suits this step"
_TO_NUMPY, _FILLED = "x.to_numpy()", f"x.filled(v) {_SUITING}"
# Where columns of one family meet, the first that is listed here decides.
LIBRARIES: dict[str, Library] = {
    Label.OTHER: Library("", "np.asarray(x), made before the call", _rows(Way.SELECTS, "_item")),
    Label.MIXED_FRAME: Library("pandas", "t['x'] or t.to_numpy()", _TABLE),
    Label.POLARS_FRAME: Library("Polars", "t['x'] or t.to_numpy()", _TABLE),
    Label.ARROW_TABLE: Library("pyarrow", "t['x'] or np.asarray(t)", _CONVERTING),
    Label.FRAME: Library("pandas", _TO_NUMPY, _FRAME),
    Label.ARROW_BACKED: Library("pandas", f"x.fillna(v).to_numpy() {_SUITING}", _ARROW_BACKED),
    Label.NULLABLE: Library("pandas", f"x.fillna(v).to_numpy() {_SUITING}", _NULLABLE),
    Label.NULLABLE_ARRAY: Library("pandas", f"x.fillna(v).to_numpy() {_SUITING}", _NULLABLE_ARRAY),
    Label.SERIES: Library("pandas", _TO_NUMPY, _SERIES),
    Label.INDEX: Library("pandas", _TO_NUMPY, _INDEX),
    Label.POLARS: Library("Polars", f"x.fill_null(v).to_numpy() {_SUITING}", _POLARS),
    Label.XARRAY: Library("xarray", _TO_NUMPY, _XARRAY),
    Label.MASKED: Library("np.ma", _FILLED, _MASKED),
    Label.NO_MASK: Library("np.ma", _FILLED, _NO_MASK),
    Label.PINT: Library("pint", "x.magnitude", _QUANTITY),
    Label.PINT_NUMBER: Library("pint", "x.magnitude", _QUANTITY),
    Label.ASTROPY: Library("astropy", "x.value", _QUANTITY),
    Label.ARROW_EQUALITY: Library("pyarrow", "ac.equal(a, b) or ac.not_equal(a, b)", {}),
    Label.ARROW: Library("pyarrow", f"np.asarray(x.fill_null(v)) {_SUITING}", _ARROW),
    Label.ARROW_CHUNKS: Library("pyarrow", f"np.asarray(x.fill_null(v)) {_SUITING}", _ARROW),
    Label.TIMESTAMP: Library("pandas", "x.to_numpy(), made before the call", _TIME_SCALARS),
    Label.DATETIME: Library("Python", "np.datetime64(x), made before the call", _TIME_SCALARS),
}
