"""Tells which library's rules an operand's operators follow, and makes columns of each."""

import datetime
import enum
import functools
import sys
from collections.abc import Callable

import numpy as np

from akg_compare.interop.adapter import Array
from akg_compare.interop.columns import frames
from akg_compare.interop.columns.column import Foreign, Meaning, Time, Unit


class Label(enum.StrEnum):
    """A kind of column with rules of its own, by what messages call it."""

    SERIES = "a pandas Series"
    NULLABLE = "a nullable pandas Series"
    ARROW_BACKED = "an Arrow-backed pandas Series"
    INDEX = "a pandas Index"
    NULLABLE_ARRAY = "a nullable pandas array"
    FRAME = "a pandas frame"
    MIXED_FRAME = "a pandas frame of several or nullable dtypes"
    POLARS = "a Polars Series"
    POLARS_FRAME = "a Polars frame"
    XARRAY = "a DataArray"
    MASKED = "a masked array"
    NO_MASK = "a masked array with no mask"
    PINT = "a pint quantity"
    PINT_NUMBER = "a pint quantity of a Python number"
    ASTROPY = "an astropy quantity"
    ARROW = "an Arrow array"
    ARROW_CHUNKS = "an Arrow chunked array"
    ARROW_TABLE = "an Arrow table"
    # pyarrow's `==` gives one bool for whole columns.
    ARROW_EQUALITY = "== or != of Arrow columns"
    # It comes of a step that its library lacks, so the operators' rules hold from there on.
    OURS = "a column"
    DATETIME = "a Python date, time or duration"
    TIMESTAMP = "a pandas time or duration"
    OTHER = "this kind of column"


QUANTITIES = (Label.PINT, Label.PINT_NUMBER, Label.ASTROPY)


def label_of(value: Foreign) -> str:
    """Return "" for NumPy's arrays, tensors, numbers and whatever has no operators."""
    found = _row_of(value.__class__)
    return found if isinstance(found, str) else found(value)


def _of_series(value: Foreign) -> str:
    dtype = value.dtype
    if _is_numpys(dtype):
        return Label.SERIES
    if hasattr(dtype, "pyarrow_dtype"):
        return Label.ARROW_BACKED
    return Label.NULLABLE if hasattr(value.array, "_mask") else Label.OTHER


def _is_numpys(dtype: Foreign) -> bool:
    return not dtype.hasobject if isinstance(dtype, np.dtype) else hasattr(dtype, "tz")


def _of_frame(value: Foreign) -> str:
    first, *others = set(value.dtypes) or [None]
    is_one = not others and isinstance(first, np.dtype) and first.kind in "biufc"
    return Label.FRAME if is_one else Label.MIXED_FRAME


def _of_masked(value: Foreign) -> str:
    if value.hardmask or value.dtype.kind in "mM" or not value.ndim:
        return Label.OTHER
    return Label.NO_MASK if np.ma.getmask(value) is np.ma.nomask else Label.MASKED


def _of_pint(value: Foreign) -> str:
    if type(value.magnitude) in (int, float):
        return Label.PINT_NUMBER
    is_plain = type(value.magnitude) is np.ndarray or isinstance(value.magnitude, np.generic)
    return Label.PINT if is_plain else Label.OTHER


def _of_xarray(value: Foreign) -> str:
    has_unit = any(hasattr(value.variable.data, name) for name in ("magnitude", "unit"))
    is_plain = isinstance(value.dtype, np.dtype) and not (value.dtype.hasobject or has_unit)
    return Label.XARRAY if is_plain else Label.OTHER


_ROWS: dict[tuple[str, str], str | Callable[[Foreign], str]] = {
    ("pandas", "Series"): _of_series,
    ("pandas", "Index"): lambda n: Label.INDEX if _is_numpys(n.dtype) else Label.OTHER,
    ("pandas", "BaseMaskedArray"): Label.NULLABLE_ARRAY,
    ("pandas", "DataFrame"): _of_frame,
    **{("pandas", kind): Label.TIMESTAMP for kind in ("Timestamp", "Timedelta", "NaTType")},
    **{("pandas", kind): Label.OTHER for kind in ("ExtensionArray", "NAType")},
    ("polars", "Series"): Label.POLARS,
    ("polars", "DataFrame"): Label.POLARS_FRAME,
    ("xarray", "DataArray"): _of_xarray,
    ("xarray", "Variable"): Label.OTHER,
    ("numpy", "MaskedArray"): _of_masked,
    ("pint", "PlainQuantity"): _of_pint,
    ("astropy", "Quantity"): Label.ASTROPY,
    **{
        ("astropy", kind): Label.OTHER
        for kind in ("Masked", "BaseColumn", "FunctionQuantity", "SpecificTypeQuantity")
    },
    **{("pyarrow", kind): Label.ARROW for kind in ("Array", "Scalar")},
    ("pyarrow", "ChunkedArray"): Label.ARROW_CHUNKS,
    ("pyarrow", "_Tabular"): Label.ARROW_TABLE,
    **{("datetime", kind): Label.DATETIME for kind in ("date", "timedelta")},
}


@functools.lru_cache(maxsize=1024)
def _row_of(kind: type) -> str | Callable[[Foreign], str]:
    return frames.row_for(kind, _ROWS) or ""


def made(
    label: str, values: Array, is_null: Array | None = None, meaning: Meaning = None
) -> Foreign:
    """Return a library's own column of a NumPy array, or its scalar if that has no axes."""
    if isinstance(meaning, Unit):
        if frames.library_of(meaning.own) == "pint":
            magnitude = values.item() if label == Label.PINT_NUMBER else values[()]
            return meaning.own._REGISTRY.Quantity(magnitude, meaning.own)
        return sys.modules["astropy.units"].Quantity(values, meaning.own, values.dtype, None)
    if label == Label.XARRAY:
        return sys.modules["xarray"].DataArray(values)
    is_null = np.zeros(values.shape, bool) if is_null is None else is_null
    if label in (Label.MASKED, Label.NO_MASK):
        whole = np.ma.MaskedArray(values, is_null if label == Label.MASKED else np.ma.nomask)
        return whole if values.ndim else whole[()]
    zone = meaning.zone.own if isinstance(meaning, Time) and meaning.zone else None
    if not values.ndim:
        return _MAKERS[label](values.reshape(1), np.reshape(is_null, 1), zone)[0]
    return _MAKERS[label](values, is_null, zone)


def _index(values: Array, _: object, zone: object) -> Foreign:
    index = sys.modules["pandas"].Index(values)
    return index if zone is None else index.tz_localize("UTC").tz_convert(zone)


def _series(values: Array, _: object, zone: object) -> Foreign:
    return sys.modules["pandas"].Series(values if zone is None else _index(values, _, zone))


def _nullable(values: Array, is_null: Array, _: object) -> Foreign:
    kind = {"b": "BooleanArray", "f": "FloatingArray"}.get(values.dtype.kind, "IntegerArray")
    return getattr(sys.modules["pandas"].arrays, kind)(values, is_null)


def _arrow(values: Array, is_null: Array, zone: object) -> Foreign:
    arrow = sys.modules["pyarrow"]
    column = arrow.array(values, mask=is_null)
    return column if zone is None else column.cast(arrow.timestamp(column.type.unit, zone))


def _arrow_backed(*given: Foreign) -> Foreign:
    pandas = sys.modules["pandas"]
    return pandas.Series(pandas.arrays.ArrowExtensionArray(_arrow(*given)))


def _polars(values: Array, is_null: Array, zone: object) -> Foreign:
    column = sys.modules["polars"].Series(values)
    column = column.clone().scatter(np.flatnonzero(is_null), None) if is_null.any() else column
    return column if zone is None else column.dt.replace_time_zone("UTC").dt.convert_time_zone(zone)


def _python(values: Array, _: object, zone: object) -> Foreign:
    own = values.tolist()
    return own if zone is None else [n.replace(tzinfo=datetime.UTC).astimezone(zone) for n in own]


_MAKERS: dict[str, Callable[[Array, Array, Foreign], Foreign]] = {
    Label.SERIES: _series,
    Label.TIMESTAMP: _index,
    Label.INDEX: _index,
    Label.NULLABLE: lambda *given: sys.modules["pandas"].Series(_nullable(*given)),
    Label.NULLABLE_ARRAY: _nullable,
    Label.ARROW_BACKED: _arrow_backed,
    Label.FRAME: lambda values, *_: sys.modules["pandas"].DataFrame(values),
    Label.POLARS: _polars,
    Label.ARROW: _arrow,
    Label.ARROW_CHUNKS: lambda *given: sys.modules["pyarrow"].chunked_array([_arrow(*given)]),
    Label.DATETIME: _python,
}
