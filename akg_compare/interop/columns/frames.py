"""Data frames of pandas and Polars, and Arrow's tables."""

import functools
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from akg_compare.errors import ShapeError
from akg_compare.interop.adapter import Array
from akg_compare.interop.columns.column import Foreign

Row = TypeVar("Row")
_FRAMES = dict.fromkeys(
    (("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "_Tabular")), True
)


def row_for(kind: type, table: Mapping[tuple[str, str], Row]) -> Row | None:
    """Look a class up by its library and name. The nearest of its bases that is there decides."""
    keys = ((base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__)
    return next((table[key] for key in keys if key in table), None)


@functools.lru_cache(maxsize=1024)
def _library(kind: type) -> str:
    """A subclass, such as GeoPandas' frame, is of its base's library."""
    names = [base.__module__.partition(".")[0] for base in kind.__mro__]
    return next((n for n in names if n in ("pandas", "polars", "pyarrow", "xarray")), names[0])


def library_of(value: Foreign) -> str:
    kind: type = type(value)
    return _library(kind)


def is_frame(value: object) -> bool:
    return is_kind_of_frame(type(value))


is_kind_of_frame: Callable[[type], bool] = functools.lru_cache(maxsize=1024)(
    lambda kind: bool(row_for(kind, _FRAMES))
)


def names_of(value: Foreign) -> tuple[Hashable, ...] | None:
    """Return the names of a frame's columns, or None if it is no frame."""
    if not is_frame(value):
        return None
    return tuple(value.column_names if hasattr(type(value), "column_names") else value.columns)


def columns_of(frame: Foreign) -> list[Foreign]:
    """Names may repeat, so this goes by position."""
    if library_of(frame) == "pandas":
        return [column for _, column in frame.items()]
    return frame.get_columns() if library_of(frame) == "polars" else frame.columns


def unlabelled_columns(value: Foreign) -> list[Foreign] | None:
    if not is_frame(value):
        return None
    return [getattr(each, "array", each) for each in columns_of(value)]


def is_one_array(frame: Foreign) -> bool:
    """Say whether NumPy's conversion of a frame keeps every value."""
    if library_of(frame) == "pandas":
        kinds = set(frame.dtypes)
    else:
        columns = columns_of(frame)
        if any(n.null_count() if callable(n.null_count) else n.null_count for n in columns):
            return False
        kinds = {np.asarray(each[:0]).dtype for each in columns}
    if not all(isinstance(each, np.dtype) and each.kind in "biufc" for each in kinds):
        return False
    # Beside another dtype, 64-bit integers may be rounded, and bools become objects.
    return len(kinds) < 2 or not any(n.kind == "b" or n.name.endswith("int64") for n in kinds)


def by_column(operands: Sequence[Foreign], split: Callable[[Any], Any]) -> list[list[Foreign]]:
    """Return the operands that meet in each column. `split` gives a frame's columns, or None."""
    own = [split(each) or _along_last_axis(each) for each in operands]
    count = max(map(len, own))
    if others := {len(each) for each in own} - {1, count}:
        cause = f"an operand of {count} columns meets one of {others.pop()}"
        raise ShapeError(f"{cause}; give one value for each column of the frame, or one for all")
    return [list(each) for each in zip(*(n * (count // len(n)) for n in own), strict=True)]


def _along_last_axis(value: Foreign) -> list[Foreign]:
    value = np.asanyarray(value) if isinstance(value, list | tuple) else value
    value = value.data if library_of(value) == "xarray" else value
    value = getattr(value, "array", value) if library_of(value) == "pandas" else value
    if not (shape := np.shape(value)):
        return [value]
    return [value[..., n] if shape[1:] else value[n] for n in range(shape[-1])]


def rows_at(value: Foreign, indices: Array) -> Foreign:
    """Return some rows of a column or a frame, as its own kind."""
    indices = np.asarray(indices)
    if library_of(value) == "pyarrow":
        return value.take(sys.modules["pyarrow"].array(indices))
    return value.take(indices) if library_of(value) == "pandas" else value[indices]
