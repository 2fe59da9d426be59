"""Columns of pandas, Polars and xarray. A step means what their library means, or is refused."""

from typing import Any

import numpy as np

from akg_compare.errors import TraceError
from akg_compare.interop.columns.labels import axes_of
from akg_compare.trace.spellings.common import dtype_of, rank_of
from akg_compare.trace.table import SPELLINGS, spelled, words
from akg_compare.trace.tracing import trace
from akg_compare.trace.values import MissingAttributeError, Traced, array, run, traced_in

_EXTREMES = ("max", "min", "amax", "amin", "argmax", "argmin")
# The reductions in which each library leaves out NaN, and its degrees of freedom.
_SKIPPING = dict.fromkeys(("pandas", "xarray"), (*_EXTREMES, "sum", "mean", "std", "var"))
_SKIPPING["polars"] = _EXTREMES
_DDOF = {"pandas": 1, "polars": 1, "xarray": 0}
# These agree with NumPy where there is no NaN.
_OF_EXACT_VALUES = ("prod", "cumsum", "cumprod", "any", "all")
_REDUCING = (*_SKIPPING["pandas"], *_OF_EXACT_VALUES)
_ALIKE = words("abs astype clip copy dtype ndim round shape size")
_UNLABELLING = ("values", "to_numpy")
_NOT_MEETING = ("isin", "is_in", "searchsorted", "digitize", "concatenate", "append", "take")
_SELECTING = ("_item", "_set_item", "filter")


def _check(label: str, name: str, arguments: Any, keywords: Any) -> None:
    x, own = arguments[0], name.rpartition(".")[2]
    if name == "._attribute":
        row = SPELLINGS.get(f".{arguments[1]}")
        if arguments[1] not in (*_ALIKE, *_REDUCING) and not (row and row.group == "Columns"):
            raise MissingAttributeError(
                f".{arguments[1]} of {label} is not traced; use NumPy's functions on x.to_numpy()"
            )
    elif own in _OF_EXACT_VALUES and np.dtype(x.dtype).kind in "fc":
        raise TraceError(f"{own} in {label} may leave out NaN; write x.to_numpy().{own}()")
    elif own in _REDUCING and x.ndim > 1:
        if (len(arguments) > 1 or "axis" in keywords) == (label == "xarray"):
            raise TraceError(f"{own} in {label} goes by label; write x.to_numpy().{own}(axis)")
    elif label != "polars" and own in ("_item", "_set_item"):
        key = arguments[1]
        is_mask = not isinstance(key, str | slice | tuple | int) and np.ndim(key) == 1 == x.ndim
        if not (is_mask and (key.dtype if isinstance(key, Traced) else dtype_of(key)) == "bool"):
            raise TraceError(f"{label} goes by label; write x.to_numpy()[i] for positions")


def _in_numpy(label: str, name: str, x: Traced, keywords: Any) -> tuple[str, Any]:
    """Return the row, and its keywords, that give what a library's reduction gives."""
    own = name.rpartition(".")[2]
    if own in ("std", "var") and name.startswith("."):
        keywords = {"ddof": _DDOF[label], **keywords}
    if own in _SKIPPING[label] and np.dtype(x.dtype).kind in "fmM":
        is_time = np.dtype(x.dtype).kind != "f"
        if is_time and own not in _EXTREMES[:4]:
            raise TraceError(
                f"{own} in {label} leaves out NaT; write x[x.notna()].to_numpy().{own}()"
            )
        return f"np.nan{own[1:] if own.startswith('am') else own}", keywords
    return name, keywords


def meet(operands: Any, from_left: bool) -> Any:
    """Note the labelled operands that meet, for each call to check. Returns the widest."""
    flat = (n for each in operands for n in (each.values() if type(each) is dict else [each]))
    found = [n for n in flat if (n._labels is not None if isinstance(n, Traced) else axes_of(n))]
    sources = [each._labels if isinstance(each, Traced) else each for each in found]
    if len(set(map(id, sources))) > 1:
        key = tuple(each if isinstance(each, str) else id(each) for each in sources)
        trace().meetings[key, from_left] = tuple(sources), from_left
    ranks = [*map(np.ndim, found)]
    return (sources[ranks.index(max(ranks))], max(ranks)) if found else (None, 0)


@spelled("", "._labelled")
def _labelled(name: str, arguments: Any, keywords: Any) -> Any:
    """Apply a row of the table. Methods, operators and ufuncs pass their operand's label on."""
    label = next(each._label for each in traced_in([arguments, keywords], 3) if each._label)
    own = arguments[1] if name == "._attribute" else name.rpartition(".")[2]
    step = arguments[0] if name == "._apply" else own
    met = arguments[:1] if step in _NOT_MEETING else [*arguments, *keywords.values()]
    labels, rank = meet(met, step in _SELECTING)
    is_function = name.startswith("np.") and not isinstance(getattr(np, own, None), np.ufunc)
    is_plain = own in (*_UNLABELLING, "_apply") or (is_function and own not in ("clip", "round"))
    if getattr(arguments[0], "_label", ""):
        _check(label, name, arguments, keywords)
        name, keywords = _in_numpy(label, name, arguments[0], keywords)
    result = run(name, arguments, keywords)
    if not (isinstance(result, Traced) and result.ndim):
        return result
    if type(result) is Traced and any(result is each for each in arguments):
        result = Traced(result._storage, result._path)
    result._label = "" if is_plain else label
    result._labels = labels if result.ndim == rank and own not in _UNLABELLING else None
    return result


spelled("Columns", ".values", True)(array)


@spelled("Columns", ".to_numpy")
def _to_numpy(x: Traced, dtype: Any = None, copy: Any = False) -> Any:
    return x.astype(dtype or x.dtype, copy=copy) if rank_of(x) else x
