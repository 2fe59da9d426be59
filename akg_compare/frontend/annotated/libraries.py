"""The steps that each library's columns take. Any other is refused.

A step is here only if `tests/interop/test_imitations.py` finds that it gives what the library does.
"less" is Python's operator, "np.less" is NumPy's function and ".sum" is a method.
"""

import enum
import functools
from typing import NamedTuple

from akg_compare.frontend.annotated.imitations import elementwise, methods, reductions
from akg_compare.frontend.annotated.imitations.shared import Rule, nan_as_null, only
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


class Imitation(NamedTuple):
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
_ARITHMETIC = f"{_SUMS} {_DIVISIONS} {_SIGNS}"
_LOGIC = "bitwise_and bitwise_or bitwise_xor invert"
_TESTS = "isnan isinf isfinite signbit logical_and logical_or logical_xor logical_not"
_UFUNCS = f"{_TESTS} sqrt square floor ceil trunc rint sign maximum minimum fmax fmin copysign"
_REDUCTIONS = "sum mean max min"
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
    array_equal linalg.norm zeros_like ones_like median nanmedian quantile nanquantile percentile
    nanpercentile""",
    "n",
)
_OF_PLAIN_VALUES = _OF_OTHER_KINDS | _rows(Way.CONVERTS, "isclose nan_to_num average select", "n")

_PANDAS_OPERATORS = (
    _rows(elementwise.pandas_compare, _COMPARISONS, "on")
    | _rows(elementwise.arithmetic, _ARITHMETIC, "on")
    | _rows(elementwise.pandas_floor_divide, "floor_divide", "on")
    | _rows(elementwise.numpy_power, "power")
    | _rows(elementwise.logic, _LOGIC, "on")
    | _rows(only("bif", elementwise.as_numpy_does), _UFUNCS, "n")
    | _rows(elementwise.as_numpy_does, "isnan isnat", "n")
)
_PANDAS_METHODS = (
    _rows(elementwise.arithmetic, ".abs")
    | _rows(methods.copy, ".copy positive")
    | _rows(only("if", methods.on_data), "round", "nm")
    | _rows(only("if", methods.pandas_clip), "clip", "nm")
    | _rows(methods.pandas_astype, ".astype")
    | _rows(Way.UNWRAPS, ".to_numpy")
)
_MISSING = "isna isnull notna notnull"
_SERIES = (
    _OF_PLAIN_VALUES
    | _PANDAS_OPERATORS
    | _PANDAS_METHODS
    | _rows(Way.CONVERTS, "nansum nanmean nanmax nanmin nanstd nanvar", "n")
    | _rows(methods.is_missing, _MISSING, "m")
    | _rows(only("bif", methods.fill_missing), ".fillna")
    | _rows(elementwise.between(elementwise.pandas_compare), ".between")
    | _rows(methods.pandas_isin, ".isin")
    | _rows(reductions.of_series, f"{_REDUCTIONS} count std var", "m")
    | _rows(functools.partial(reductions.of_series, ddof=0), f"{_REDUCTIONS} std var", "n")
    | _rows(only("if", reductions.median_of_series), ".median")
    | _rows(only("bif", reductions.of_series), "argmax argmin", "nm")
    | _rows(only("bi", reductions.skipping_nan), "any all cumsum prod", "nm")
    | _rows(Way.SELECTS, "_item")
    | _rows(Way.UNWRAPS, ".values")
)
_INDEX = (
    _OF_OTHER_KINDS
    | _rows(elementwise.pandas_compare, _COMPARISONS)
    | _rows(elementwise.arithmetic, f"{_SUMS} divide")
    | {key: _SERIES[key] for key in (".isin", ".max", ".min", "_item", ".values", ".to_numpy")}
)
_FRAME = (
    _CONVERTING
    | _PANDAS_OPERATORS
    | {key: _SERIES[key] for key in words(".abs .copy .isna .isnull .notna .notnull")}
    | _rows(Way.UNWRAPS, ".to_numpy .values")
    | _rows(reductions.of_frame, f"{_REDUCTIONS} count std var", "m")
    | _rows(only("b", reductions.of_frame), "any all", "m")
)
_WITH_NULLS = (
    _OF_OTHER_KINDS
    | _rows(only("b", elementwise.logic), _LOGIC)
    | _rows(methods.is_null, _MISSING, "m")
    | _rows(only("bif", methods.nullable_fillna), ".fillna")
    | _rows(only("b", reductions.skipping_nulls), "any all", "m")
    | _rows(Way.SELECTS, "_item")
    | _rows(Way.UNWRAPS, ".to_numpy")
    | _rows(methods.copy, ".copy")
    | _rows(methods.pandas_astype, ".astype")
)
_NULLABLE_ARRAY = (
    _WITH_NULLS
    | _rows(elementwise.pandas_compare, _COMPARISONS, "on")
    | _rows(nan_as_null(elementwise.arithmetic), f"{_SUMS} {_DIVISIONS}", "on")
    | _rows(nan_as_null(elementwise.pandas_floor_divide), "floor_divide", "on")
    | _rows(elementwise.arithmetic, _SIGNS, "on")
    | _rows(elementwise.logic, _LOGIC)
    | _rows(nan_as_null(elementwise.power), "power")
    | _rows(elementwise.as_numpy_does, _TESTS, "n")
    | _rows(nan_as_null(elementwise.as_numpy_does), "sqrt floor ceil maximum minimum", "n")
    | _rows(methods.nullable_isin, ".isin")
    | _rows(nan_as_null(reductions.skipping_nulls), f"{_REDUCTIONS} std var", "m")
)
_NULLABLE = (
    _NULLABLE_ARRAY
    | _PANDAS_METHODS
    | _rows(reductions.skipping_nulls, ".count")
    | _rows(nan_as_null(reductions.skipping_nulls), _REDUCTIONS, "n")
    | _rows(nan_as_null(only("f", methods.on_data)), "round", "nm")
    | _rows(only("if", methods.nullable_clip), "clip", "nm")
    | _rows(elementwise.between(elementwise.pandas_compare), ".between")
)
_ARROW_BACKED = (
    _WITH_NULLS
    | _rows(elementwise.arrow_compare, _COMPARISONS)
    | _rows(nan_as_null(elementwise.arrow_arithmetic), _SUMS)
    | _rows(elementwise.arrow_arithmetic, f"{_SIGNS} .abs")
    | _rows(nan_as_null(elementwise.arrow_backed_divide), "divide")
    | _rows(elementwise.between(elementwise.arrow_compare), ".between")
    | _rows(only("i", methods.pandas_isin), ".isin")
    | _rows(reductions.of_arrow, f"{_REDUCTIONS} count std var", "m")
)
_POLARS = (
    _OF_OTHER_KINDS
    | _rows(elementwise.polars_compare, _COMPARISONS)
    | _rows(elementwise.polars_arithmetic, f"{_ARITHMETIC} .abs")
    | _rows(elementwise.power, "power")
    | _rows(elementwise.logic, _LOGIC)
    | _rows(only("f", elementwise.as_numpy_does), f"{_SUMS} divide sqrt abs maximum minimum", "n")
    | _rows(only("f", elementwise.as_numpy_does), "square floor ceil trunc rint sign", "n")
    | _rows(Way.CONVERTS, "nansum nanmean nanstd nanvar", "n")
    | _rows(methods.is_null, "is_null is_not_null", "m")
    | _rows(only("bif", methods.polars_fill_null), ".fill_null")
    | _rows(elementwise.between(elementwise.polars_compare), ".is_between")
    | _rows(methods.polars_isin, ".is_in")
    | _rows(only("if", methods.polars_clip), ".clip")
    | _rows(reductions.of_polars, f"{_REDUCTIONS} count std var", "m")
    | _rows(only("if", reductions.median_of_polars), ".median")
    | _rows(only("b", reductions.skipping_nulls), "any all", "m")
    | _rows(methods.copy, ".clone")
    | _rows(Way.SELECTS, "_item .filter")
    | _rows(Way.UNWRAPS, ".to_numpy")
)
_XARRAY = (
    _OF_PLAIN_VALUES
    | _PANDAS_OPERATORS
    | _rows(elementwise.as_numpy_does, f"{_COMPARISONS} {_ARITHMETIC} {_LOGIC}", "on")
    | _rows(methods.copy, ".copy positive")
    | _rows(only("bif", methods.on_data), ".astype")
    | _rows(only("if", methods.on_data), "clip", "nm")
    | _rows(only("f", methods.on_data), "round", "nm")
    | _rows(methods.is_missing, "isnull notnull", "m")
    | _rows(only("f", methods.fill_missing), ".fillna")
    | _rows(only("bif", methods.xarray_isin), ".isin")
    | _rows(reductions.of_xarray, f"{_REDUCTIONS} std var", "nm")
    | _rows(reductions.of_xarray, ".count")
    | _rows(only("bi", reductions.of_xarray), "any all", "nm")
    | _rows(Way.SELECTS, "_item")
    | _rows(Way.UNWRAPS, ".values .data .to_numpy")
    | _rows(Way.CONVERTS, "_as_python .item")
)
_MASKED = (
    _CONVERTING
    | _rows(Way.CONVERTS, "np.select")
    | _rows(elementwise.masked_binary, f"{_COMPARISONS} {_SUMS}")
    | _rows(elementwise.masked_divide, "divide floor_divide")
    | _rows(elementwise.masked_power, "power")
    | _rows(elementwise.masked_ufunc, f"remainder {_SIGNS} {_LOGIC}", "on")
    | _rows(elementwise.masked_ufunc, f"{_COMPARISONS} {_SUMS} divide floor_divide {_UFUNCS}", "n")
    | _rows(only("bif", reductions.of_masked), f"{_REDUCTIONS} std var any all", "nm")
    | _rows(reductions.of_masked, ".count")
    | _rows(only("if", reductions.masked_arg_extreme), "argmax argmin", "nm")
    | _rows(reductions.positions, "np.flatnonzero")
    | _rows(methods.masked_filled, ".filled")
    | _rows(methods.is_null, ".mask")
    | _rows(methods.on_data, ".astype")
    | _rows(methods.on_data, "clip round", "nm")
    | _rows(Way.MOVES, f"{_VIEWS} take repeat", "nm")
    | _rows(Way.MOVES, "_item .T .flatten .copy np.flip np.moveaxis np.expand_dims np.diff")
    | _rows(Way.UNWRAPS, ".data")
)
_NO_MASK = _MASKED | _rows(Way.AS_NUMPY, f"{_REDUCTIONS} var any all", "nm")
_NO_MASK |= _rows(only("bif", reductions.unmasked_std), "std", "nm")
_QUANTITY = (
    _rows(Way.AS_NUMPY, f"{_COMPARISONS} {_SUMS} divide power {_SIGNS}", "on")
    | _rows(Way.AS_NUMPY, f"{_REDUCTIONS} std var argmax argmin clip cumsum", "nm")
    | _rows(Way.AS_NUMPY, "sqrt square isnan isinf isfinite maximum minimum where average", "n")
    | _rows(Way.AS_NUMPY, "nansum nanmean nanmax nanmin nanstd diff", "n")
    | _rows(Way.AS_NUMPY, "median nanmedian quantile nanquantile percentile nanpercentile", "n")
    | _rows(Way.AS_NUMPY, ".to")
    | _rows(Way.MOVES, _VIEWS, "nm")
    | _rows(Way.MOVES, "_item .T .copy np.concatenate np.stack")
    | _rows(Way.UNWRAPS, ".magnitude .m .value")
)
_ARROW = (
    _OF_OTHER_KINDS
    | _rows(Way.CONVERTS, f"{_COMPARISONS} {_SUMS} divide abs {_UFUNCS}", "n")
    | _rows(elementwise.arrow_arithmetic, f"{_SUMS} {_SIGNS}")
    | _rows(elementwise.arrow_divide, "divide")
    | _rows(only("bif", reductions.arrow_sum), ".sum")
    | _rows(methods.is_null, ".is_null")
    | _rows(only("bif", methods.fill_nulls), ".fill_null")
    | _rows(Way.SELECTS, ".filter")
    | _rows(Way.MOVES, "_item")
    | _rows(Way.UNWRAPS, ".to_numpy")
)
_TIME_SCALARS = _rows(elementwise.of_time_scalars, f"{_COMPARISONS} add subtract", "on")
_TABLE = _CONVERTING | _rows(Way.UNWRAPS, ".to_numpy .values")

# No one value stands for a null in every step: 0 suits a sum, 1 a product, and none a mean.
_SUITING = "if some v in place of the nulls suits this step"
_TO_NUMPY, _FILLED = "x.to_numpy()", f"x.filled(v) {_SUITING}"
_FILLNA, _FILL_NULL = f"x.fillna(v).to_numpy() {_SUITING}", f"np.asarray(x.fill_null(v)) {_SUITING}"
# Where columns of one family meet, the first that is listed here decides.
LIBRARIES: dict[str, Imitation] = {
    Label.OTHER: Imitation("", "np.asarray(x), made before the call", _rows(Way.SELECTS, "_item")),
    Label.MIXED_FRAME: Imitation("pandas", "t['x'] or t.to_numpy()", _TABLE),
    Label.POLARS_FRAME: Imitation("Polars", "t['x'] or t.to_numpy()", _TABLE),
    Label.ARROW_TABLE: Imitation("pyarrow", "t['x'] or np.asarray(t)", _CONVERTING),
    Label.FRAME: Imitation("pandas", _TO_NUMPY, _FRAME),
    Label.ARROW_BACKED: Imitation("pandas", _FILLNA, _ARROW_BACKED),
    Label.NULLABLE: Imitation("pandas", _FILLNA, _NULLABLE),
    Label.NULLABLE_ARRAY: Imitation("pandas", _FILLNA, _NULLABLE_ARRAY),
    Label.SERIES: Imitation("pandas", _TO_NUMPY, _SERIES),
    Label.INDEX: Imitation("pandas", _TO_NUMPY, _INDEX),
    Label.POLARS: Imitation("Polars", f"x.fill_null(v).to_numpy() {_SUITING}", _POLARS),
    Label.XARRAY: Imitation("xarray", _TO_NUMPY, _XARRAY),
    Label.MASKED: Imitation("np.ma", _FILLED, _MASKED),
    Label.NO_MASK: Imitation("np.ma", _FILLED, _NO_MASK),
    Label.PINT: Imitation("pint", "x.magnitude", _QUANTITY),
    Label.PINT_NUMBER: Imitation("pint", "x.magnitude", _QUANTITY),
    Label.ASTROPY: Imitation("astropy", "x.value", _QUANTITY),
    Label.ARROW_EQUALITY: Imitation("pyarrow", "ac.equal(a, b) or ac.not_equal(a, b)", {}),
    Label.ARROW: Imitation("pyarrow", _FILL_NULL, _ARROW),
    Label.ARROW_CHUNKS: Imitation("pyarrow", _FILL_NULL, _ARROW),
    Label.TIMESTAMP: Imitation("pandas", "x.to_numpy(), made before the call", _TIME_SCALARS),
    Label.DATETIME: Imitation("Python", "np.datetime64(x), made before the call", _TIME_SCALARS),
}
