"""In-place steps on other libraries' columns. Each writes as its library does, or is refused."""

from typing import NoReturn

import numpy as np

from akg_compare.errors import TraceError
from akg_compare.frontend.annotated import alignment, models, nulls
from akg_compare.frontend.annotated.conversions import MASKED, as_key, as_numpy, bare, labelled
from akg_compare.frontend.annotated.imitations import methods, shared
from akg_compare.frontend.annotated.value import (
    AnnotatedArray,
    NullableScalar,
    become,
    carrying,
    decline,
    mapped,
    meaning_of,
    traced_label,
    valid_of,
    values_of,
)
from akg_compare.frontend.spellings.common import can_cast, cast, dtype_of, rank_of
from akg_compare.frontend.table import SPELLINGS
from akg_compare.frontend.values import Traced, array, fresh, lift, run
from akg_compare.interop.columns.column import Opaque
from akg_compare.interop.columns.libraries import Label
from akg_compare.ir.nodes import fitting

# These have no in-place operators, so Python binds the name anew.
_IMMUTABLE = {Label.POLARS, Label.INDEX, Label.OURS, Label.DATETIME, Label.TIMESTAMP}
_IMMUTABLE |= {Label.ARROW, Label.ARROW_CHUNKS, Label.ARROW_EQUALITY, Label.NULLABLE_ARRAY}
# A step on one of these may change its dtype.
_OF_PANDAS = (Label.SERIES, Label.NULLABLE, Label.ARROW_BACKED, Label.FRAME)
_IDENTITIES = {"add": 0, "subtract": 0, "multiply": 1}


def augmented(name: str, target: Traced, other: Traced) -> Traced:
    label = traced_label(target)
    result = SPELLINGS["._labelled"].rule("._operator", (name, target, other), {})
    if label in _IMMUTABLE or _is_scalar(target):
        return result
    if not label:
        return _of_plain(name, target, other)
    if not isinstance(target, AnnotatedArray):
        _refuse(target)
    if label not in _OF_PANDAS:
        models.in_place_result_of(name, target, other)
    if label in MASKED and name in _IDENTITIES and valid_of(other) is None:
        step = np.where(nulls.validity(bare(target)), array(bare(other)), bool(_IDENTITIES[name]))
        run("._augmented", (name, target._values, step), {})
        return target
    if target._is_shared:
        _refuse(target)
    if label not in _OF_PANDAS:
        own = dtype_of(target._values)
        is_alike = name in _IDENTITIES or name.startswith("bitwise") or label not in MASKED
        is_alike &= label in MASKED or meaning_of(result) == target._meaning
        is_alike = is_alike and result.ndim == target.ndim
        if not (is_alike and can_cast(dtype_of(result._values), own)):
            decline("in place")
        values = cast(result._values, own)
        result = labelled(carrying(values, result._valid, result._meaning), result._label)
    target._label = result._label
    return become(target, result)


def _is_scalar(value: Traced) -> bool:
    return isinstance(value, NullableScalar) or not (value._label or rank_of(values_of(value)))


def _of_plain(name: str, target: Traced, other: Traced) -> Traced:
    """NumPy writes the other's numbers. The name may then be bound to a column that wraps them."""
    if other._label == Label.OURS or isinstance(other, NullableScalar):
        run_on = other._settled() if isinstance(other, NullableScalar) else other
        return run("._augmented", (name, target, bare(run_on)), {})
    if other._label not in (*MASKED, Label.SERIES, Label.XARRAY, Label.DATETIME, Label.TIMESTAMP):
        decline("in place, into a plain array")
    model = models.in_place_result_of(name, target, other)
    numbers = bare(other) if meaning_of(other) else as_numpy(other)
    result = run("._augmented", (name, target, numbers), {})
    if isinstance(model, np.ndarray):
        return result
    # pandas' column holds a copy, and xarray's the array itself.
    return labelled(result, other._label, other._labels, is_view=other._label == Label.XARRAY)


def set_item(x: Traced, key: object, value: Traced) -> None:
    label = traced_label(x)
    value = value._settled() if isinstance(value, NullableScalar) else value
    if not label or Label.OURS in (label, traced_label(value)):
        is_kept = traced_label(value) in (Label.OURS, Label.DATETIME, Label.TIMESTAMP)
        value = bare(value) if is_kept or label else as_numpy(value)
        return run("._set_item", (x, mapped(lambda n: as_key(n, label), key), value), {})
    if label in MASKED:
        return _in_masked(x, key, value)
    if label not in (Label.SERIES, Label.NULLABLE, Label.POLARS, Label.XARRAY):
        decline()
    if x._is_shared:
        _refuse(x)
    mask = as_key(key, label) if isinstance(key, Traced | np.ndarray) else None
    if mask is None or (dtype_of(mask), rank_of(mask), x.ndim) != ("bool", 1, 1) or x._meaning:
        decline("but for numbers and a mask of one axis")
    alignment.meet([x, key])
    values = fresh(fitting(lift(x._values), lift(mask), "mask"))
    value = shared.as_nullable(value) if label == Label.NULLABLE else value
    become(x, methods.replaced(carrying(values, x._valid), mask, bare(value)))
    return None


def _in_masked(x: AnnotatedArray, key: object, value: Traced) -> None:
    """A key that is itself masked leaves the mask as it is, and any other clears it."""
    is_null = getattr(value, "_source", None) and value._source[0] is np.ma.masked
    index, has_mask = mapped(as_key, key), traced_label(value) in MASKED
    if isinstance(meaning_of(value), Opaque) or (meaning_of(value) and not is_null):
        decline()
    keeps_mask = traced_label(key) in MASKED and not has_mask
    if is_null or valid_of(value) is not None or (x._valid is not None and not keeps_mask):
        if x._is_shared:
            _refuse(x)
        valid = nulls.validity(bare(x)).copy()
        valid[index] = False if is_null else True if valid_of(value) is None else value._valid
        x._valid, x._truths, x._label = valid, None, Label.MASKED
    if not is_null:
        x._values[index] = as_numpy(value)


def _refuse(target: Traced) -> NoReturn:
    raise TraceError(
        f"{target._label} is not written if it is an argument, or has or is a view; write "
        "x = x + y for x += y, or start with x = x.copy()"
    )
