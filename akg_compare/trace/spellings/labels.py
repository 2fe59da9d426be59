"""Columns of pandas, Polars and xarray. They are traced as arrays where that means the same."""

import functools
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import TraceError
from akg_compare.trace.spellings.common import dtype_of
from akg_compare.trace.table import SPELLINGS, spelled
from akg_compare.trace.values import Traced, array, traced_in

_columns = functools.partial(spelled, "Columns")
# These leave out NaN, or count degrees of freedom otherwise.
_SKIPPING = ("sum", "mean", "max", "min", "amax", "amin", "std", "var", "argmax", "argmin", "prod")
_UNLABELLING = (".values", ".to_numpy", "._apply")


@spelled("", "._labelled")
def _labelled(name: str, arguments: Any, keywords: Any) -> Any:
    """Apply a row of the table. Methods, operators and ufuncs pass their operand's label on."""
    label = next((each._label for each in traced_in(arguments, 1) if each._label), "")
    own = arguments[1] if name == "._attribute" else name.rpartition(".")[2]
    is_column = bool(label) and getattr(arguments[0], "_label", "")
    is_skipping = own in _SKIPPING and name != "._attribute"
    if (
        is_column
        and is_skipping
        and (own in ("std", "var") or dtypes.is_inexact(dtype_of(arguments[0])))
    ):
        raise TraceError(
            f"{own} in {label} treats NaN or degrees of freedom otherwise than in NumPy; say which "
            f"you mean, as in np.nan{own.removeprefix('a') if own[:2] == 'am' else own}(x) or "
            f"x.to_numpy().{own}()"
        )
    if is_column and label == "pandas" and own in ("_item", "_set_item"):
        key = arguments[1]
        if not isinstance(key, slice) and (isinstance(key, str) or dtype_of(key) != "bool"):
            raise TraceError("pandas indexes by label; write x.to_numpy()[i] for a position")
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
_columns(".isin")(lambda x, values: np.isin(x, list(values) if isinstance(values, set) else values))
