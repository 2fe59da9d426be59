"""Puts a library's label on a traced value, and takes it off as that library's conversions do."""

import math
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError
from akg_compare.frontend.annotated import alignment, models, nulls, ticks
from akg_compare.frontend.annotated.value import (
    AnnotatedArray,
    NullableScalar,
    TracedStep,
    carrying,
    decline,
    meaning_of,
    traced_label,
    valid_of,
    values_of,
)
from akg_compare.frontend.spellings.common import cast, dtype_of, rank_of
from akg_compare.frontend.tracing import trace
from akg_compare.frontend.values import Number, Traced, fresh, lift, run
from akg_compare.interop.columns.column import Opaque, Time
from akg_compare.interop.columns.libraries import Label, label_of

MASKED = (Label.MASKED, Label.NO_MASK)
WITH_NA = (Label.NULLABLE, Label.NULLABLE_ARRAY, Label.ARROW_BACKED)
_NOT_WRITTEN = "an array that is taken from a column is never written; write to a .copy() of it"


def labelled(
    value: Traced, label: str, axes: alignment.Axes = None, is_view: bool = False
) -> Traced:
    """Return a value as a library's column. Unless it is a view, it has memory of its own."""
    own = values_of(value)
    made = AnnotatedArray(own if is_view else fresh(lift(own)), valid_of(value), meaning_of(value))
    made._label, made._labels, made._is_shared = label, axes, is_view
    if isinstance(value, AnnotatedArray):
        made._truths, made._source = value._truths, value._source
    return made


def bare(value: Traced) -> Traced:
    """Return a column as the `ac` functions take it."""
    if not (isinstance(value, AnnotatedArray) and value._label):
        return value
    if value._valid is None and value._meaning is None:
        return value._values
    made = labelled(value, "", is_view=True)
    made._is_shared = value._is_shared
    return made


def numbers(value: Traced) -> Traced:
    """Return an operand's values alone."""
    is_python = traced_label(value) == Label.PINT_NUMBER
    return Number(lift(value._values)) if is_python else values_of(value)


def as_masked(value: AnnotatedArray) -> Traced:
    """Return what an `ac` function gives for a result with nulls, which has 0 under its mask."""
    result = AnnotatedArray(values_of(nulls.filled(value)), value._valid, value._meaning)
    if not rank_of(result._values):
        return scalar(result, Label.MASKED)
    return labelled(result, Label.OTHER if isinstance(value._meaning, Time) else Label.MASKED)


def scalar(value: Traced, label: str, model: object = None) -> Traced:
    """Return a scalar that a column gave. If the model is a Python number, so is this."""
    own, is_python = values_of(value), type(model) in dtypes.WEAK_TYPES
    if is_python and dtype_of(own) != "uint64":
        own = cast(own, type(model))
    made = NullableScalar(fresh(lift(own)), valid_of(value), meaning_of(value))
    made._label, made._is_python, made._plain_label = label, is_python, label_of(model)
    # `is` cannot be traced, so a function that may test for a null with it gets none.
    is_tested = not trace().identities.isdisjoint(("None", "NA", "masked"))
    may_stay = made._valid is not None or (is_python and dtype_of(own) == "uint64")
    return made if may_stay and not is_tested else made._settled()


def rows(column: Traced, mask: Traced) -> Traced:
    """Return the rows of a column that a plain mask keeps."""
    label = column._label if isinstance(column, Traced) else label_of(column)
    kept = run("._item", (bare(column), mask), {})
    axes = alignment.kept(getattr(column, "_labels", None), lift(mask))
    return labelled(kept, label, axes) if label else kept


def locked(value: Traced) -> Traced:
    made = fresh(lift(values_of(value)))
    made._storage.lock = _NOT_WRITTEN
    return carrying(made, None, meaning_of(value))


def as_numpy(value: Traced) -> Traced:
    """Return what `np.asarray` makes of an operand."""
    if not traced_label(value):
        return value
    if not isinstance(value, AnnotatedArray):
        return value._as_numpy()
    if value._label in (Label.OTHER, Label.ARROW_EQUALITY) or isinstance(value._meaning, Opaque):
        decline()
    return _converted(
        value, models.result_of("np.asarray", TracedStep.of("np.asarray", [value], {}))
    )


def is_row_mask(key: object) -> bool:
    return key is not None and not meaning_of(key) and (dtype_of(key), rank_of(key)) == ("bool", 1)


def as_key(value: Traced, owner: str = "") -> Traced:
    """Return a mask or an index as its `owner` reads it. A null selects nothing."""
    label = traced_label(value)
    is_mask = isinstance(value, AnnotatedArray) and not value._meaning
    is_mask = is_mask and dtype_of(value._values) == "bool"
    if not is_mask or label in (*MASKED, Label.OTHER):
        return as_numpy(bare(value) if label == Label.OURS else value)
    if label == Label.ARROW_EQUALITY and owner not in (Label.ARROW_TABLE, Label.OURS):
        decline("as pyarrow gives one bool for it")
    if value._valid is not None and label in WITH_NA and "pandas" not in owner:
        decline("while it may hold NA")
    return nulls.as_mask(bare(value))


def unwrapped(key: str, step: TracedStep) -> Traced:
    """Return `.to_numpy()`, `.values`, `.magnitude` and their kin."""
    x = step.given[0]
    if step.operands.keys() - {0, 1, "dtype", "copy", "zero_copy_only"}:
        decline("with these arguments")
    if x._label == Label.PINT_NUMBER:
        return numbers(x)
    model = models.result_of(key, step)
    if isinstance(model, Exception):
        raise DTypeError(f"{key[1:]} of {x._label} fails ({model}); fill its nulls first")
    result = _converted(x, np.asarray(model))
    if step.option("copy") is True:
        return result.copy()
    x._is_shared = True
    return result


def _converted(x: AnnotatedArray, model: Any) -> Traced:
    """A null becomes NaN or NaT. Only a masked array's own data can be written."""
    if isinstance(model, Exception) or model.dtype.kind not in "biufcmM":
        decline("where that gives Python objects")
    own = x._values
    is_time = isinstance(x._meaning, Time)
    if is_time != (model.dtype.kind in "mM") or (is_time and model.dtype != x._meaning.dtype):
        decline("for this dtype")
    if x._label in MASKED:
        return own
    if not is_time and model.dtype != dtype_of(own):
        own = cast(own, model.dtype)
    if x._valid is not None:
        # Integers become floats only if there is a null, which only an argument is sure to have.
        is_sure = x._source is not None and x._source[1] is None
        if not (is_time or is_sure or dtypes.is_inexact(dtype_of(x._values))):
            decline("for integers that may have nulls")
        own = np.where(x._valid, own, ticks.NOT_A_TIME if is_time else math.nan)
    return locked(carrying(own, None, Time(model.dtype) if is_time else None))
