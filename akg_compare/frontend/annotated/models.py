"""Runs a step in its own library on models: columns of a few rows, with the operands' types.

That gives the kind and the dtype of its result, and its errors, for the version that is installed.
"""

from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError, TraceError
from akg_compare.frontend.annotated.value import (
    ELEMENTWISE,
    NullableScalar,
    TracedStep,
    meaning_of,
    valid_of,
    values_of,
)
from akg_compare.frontend.spellings.common import dtype_of, rank_of
from akg_compare.frontend.spellings.probing import function_of, in_place, tried
from akg_compare.frontend.table import words
from akg_compare.frontend.values import Traced, is_python, plain
from akg_compare.interop.columns import libraries, reading
from akg_compare.interop.columns.column import Column, Meaning, Opaque, Time
from akg_compare.interop.columns.libraries import Label, label_of

REDUCING = words("""sum mean max min std var any all count argmax argmin cumsum average nansum
    nanmean nanmax nanmin nanstd""")
# Enough for a variance, beside a null.
_ROWS = 4
_NO_MODEL = (Label.OTHER, Label.OURS)


def model_of(value: Any, is_operand: bool = True) -> Any:
    """Numbers are 1, times are the epoch, and the last row is null if any may be."""
    if isinstance(value, np.ndarray) and value.ndim:
        return np.ones((_ROWS,) * value.ndim, value.dtype)
    if type(value) in (list, tuple):
        return type(value)(map(model_of, value))
    if not isinstance(value, Traced):
        return value
    if (items := getattr(value, "_items", None)) is not None:
        return model_of(items)
    label, meaning, own = value._label, meaning_of(value), values_of(value)
    if label == Label.ARROW_EQUALITY:
        return False
    if isinstance(value, NullableScalar) and not is_operand:
        raise TraceError("the type of a total that may be null is not traced; test it afterwards")
    if label in _NO_MODEL or isinstance(meaning, Opaque):
        raise TraceError(f"the type of {Label.OTHER} is not traced; test it before the call")
    shape = (_ROWS,) * rank_of(own)
    if isinstance(meaning, Time):
        values = np.zeros(shape, meaning.dtype if meaning.dtype != "M8" else "M8[ns]")
    else:
        values = np.ones(shape, dtypes.to_numpy(dtype_of(own)))
    if not label:
        return values.tolist() if hasattr(value, "_kind") or is_python(own) else values[()]
    is_null = np.zeros(shape, bool)
    is_null.flat[-1] = valid_of(value) is not None and bool(shape)
    return libraries.made(label, values, is_null, meaning)


def result_of(key: str, step: TracedStep) -> object:
    """Return what a step gives on models of its operands, or the error that it raises.

    A list that stands for rows gets as many as a model has, and an axis stays as it is.
    """
    is_elementwise = step.name == "._operator" or step.op in ELEMENTWISE

    def model(place: int | str, value: object) -> object:
        if place == "axis" or (place == 1 and step.op in (*REDUCING, "median", "nanmedian")):
            return plain(value)
        found = model_of(value)
        is_rows = is_elementwise and type(found) in (list, tuple)
        return model_of(np.asarray(found)).tolist() if is_rows else found

    models = {place: model(place, each) for place, each in step.operands.items()}
    return tried(function_of(key), *step._replace(operands=models).split())


def in_place_result_of(name: str, *operands: object) -> object:
    """Return what an augmented assignment gives on models, and raise if it raises."""
    model = tried(in_place(name), map(model_of, operands), {})
    if isinstance(model, Exception):
        raise DTypeError(f"this in-place step fails ({model}); write it out, as in x = x + y")
    return model


def compares_times(step: TracedStep, model: object) -> bool:
    """Models of times are one instant. A library may still find a date unequal to a `datetime`."""
    meanings = [*map(meaning_of, step.given)]
    is_special = any(isinstance(n, str) for n in step.given) or Time(np.dtype("M8")) in meanings
    if is_special or not any(isinstance(each, Time) for each in meanings):
        return True
    return bool(np.asarray(model).flat[0]) == (step.op == "equal")


def is_plain_step(key: str, step: TracedStep, model: object) -> bool:
    """Say whether a step on quantities gave the numbers that it gives on bare ones."""
    numbers = result_of(key, step.each(values_of))
    own = getattr(model, "magnitude", model)
    return bool(np.array_equal(np.asarray(own), numbers, equal_nan=True))


def form_of(model: object) -> tuple[str, Meaning]:
    """Return the dtype of a model's numbers, or "" if it has none; and what those mean."""
    if label_of(model) == Label.OTHER and not np.ndim(model):
        return "", None
    found = reading.read(model, "the result")
    meaning = found.meaning if isinstance(found, Column) else None
    if isinstance(meaning, Time):
        return "int64", meaning
    own = np.asarray(found.chunks[0].values if isinstance(found, Column) else found).dtype
    return own.name if own.kind in "biufc" and not isinstance(meaning, Opaque) else "", meaning
