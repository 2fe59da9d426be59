"""Columns of pandas, Polars and xarray. They are traced as arrays where that means the same."""

import functools
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import TraceError
from akg_compare.trace.spellings.common import dtype_of, rank_of
from akg_compare.trace.table import SPELLINGS, spelled
from akg_compare.trace.values import MissingAttributeError, Traced, array, traced_in

_columns = functools.partial(spelled, "Columns")
# These leave out NaN, so they agree with NumPy on integers and bools only.
_SKIPPING = [
    "sum",
    "mean",
    "max",
    "min",
    "amax",
    "amin",
    "argmax",
    "argmin",
    "prod",
    "cumsum",
    "cumprod",
    "any",
    "all",
]
_NEVER = ("std", "var")
_ALIKE = [
    "abs",
    "astype",
    "between",
    "clip",
    "copy",
    "dtype",
    "fillna",
    "isin",
    "isna",
    "isnull",
    "ndim",
    "notna",
    "notnull",
    "round",
    "shape",
    "size",
    "T",
    "to_numpy",
    "values",
]
_UNLABELLING = (".values", ".to_numpy", "._apply")


def _check(label: str, name: str, arguments: Any, keywords: Any) -> None:
    """Refuse a step on a labelled operand that its library would do otherwise than NumPy."""
    x, own = arguments[0], name.rpartition(".")[2]
    if name == "._attribute":
        if (own := arguments[1]) not in (*_ALIKE, *_SKIPPING, *_NEVER):
            raise MissingAttributeError(
                f".{own} of {label} is not traced; use NumPy's functions on x.to_numpy()"
            )
    elif own in _NEVER or (own in _SKIPPING and dtypes.is_inexact(dtype_of(x))):
        skipping = f"np.nan{own.replace('am', 'm') if own[:2] == 'am' else own}"
        raise TraceError(
            f"{own} in {label} treats NaN or degrees of freedom otherwise than in NumPy; say which "
            f"you mean, as in {f'{skipping}(x) or ' * (skipping in SPELLINGS)}x.to_numpy().{own}()"
        )
    elif own in _SKIPPING and label != "xarray" and rank_of(x) > 1:
        if len(arguments) < 2 and "axis" not in keywords:
            raise TraceError(f"{own} of a frame goes by column; give axis=, or use x.to_numpy()")
    elif label == "pandas" and own in ("_item", "_set_item"):
        key = arguments[1]
        if isinstance(key, str | slice | tuple) or dtype_of(key) != "bool" or rank_of(key) > 1:
            raise TraceError("pandas goes by label; write x.to_numpy()[i] for positions")


@spelled("", "._labelled")
def _labelled(name: str, arguments: Any, keywords: Any) -> Any:
    """Apply a row of the table. Methods, operators and ufuncs pass their operand's label on."""
    label = next((each._label for each in traced_in(arguments, 1) if each._label), "")
    own = arguments[1] if name == "._attribute" else name.rpartition(".")[2]
    if label and getattr(arguments[0], "_label", ""):
        _check(label, name, arguments, keywords)
    result = SPELLINGS[name].rule(*arguments, **keywords)
    if not (label and type(result) is Traced and result.ndim):
        return result
    is_function = name.startswith("np.") and not isinstance(getattr(np, own, None), np.ufunc)
    label = (
        "" if f".{own}" in _UNLABELLING or (is_function and own not in ("clip", "round")) else label
    )
    if any(result is each for each in arguments) and result._label != label:
        result = Traced(result._storage, result._path)
    result._label = label
    return result


_columns(".values", True)(array)
_columns(".to_numpy")(lambda x, dtype=None, copy=False: x.astype(dtype or x.dtype, copy=copy))
_columns(".isna .isnull")(lambda x: np.isnan(x))
_columns(".notna .notnull")(lambda x: ~np.isnan(x))
_columns(".fillna")(lambda x, value: np.where(np.isnan(x), value, x))
_columns(".between")(lambda x, left, right: (x >= left) & (x <= right))


@_columns(".isin")
def _isin(x: Traced, values: Any) -> Any:
    """In these libraries, NaN is found among NaN."""
    values = array(list(values) if isinstance(values, set | frozenset) else values)
    found = np.isin(x, values)
    are_floats = all(dtypes.is_inexact(dtype_of(each)) for each in (x, values))
    return found | (np.isnan(x) & np.isnan(values).any()) if are_floats else found
