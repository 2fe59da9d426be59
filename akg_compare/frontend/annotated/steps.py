"""Applies a row of the table to operands that carry more than numbers, one layer at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError, TraceError
from akg_compare.frontend.annotated import alignment, nulls, operations, ticks, times, units
from akg_compare.frontend.annotated.conversions import is_row_mask, labelled
from akg_compare.frontend.annotated.frames import Table, columns_of, row_numbers
from akg_compare.frontend.annotated.times import is_time
from akg_compare.frontend.annotated.value import (
    ELEMENTWISE,
    JOINING,
    MOVING,
    SIZES,
    AnnotatedArray,
    TracedStep,
    become,
    carrying,
    is_view,
    leaves,
    meaning_of,
    valid_of,
    values_of,
)
from akg_compare.frontend.spellings.common import dtype_of, rank_of
from akg_compare.frontend.stand_ins import Items
from akg_compare.frontend.table import SPELLINGS, Rule, spelled
from akg_compare.frontend.tracing import Writability, trace
from akg_compare.frontend.values import (
    DTypeLike,
    MissingAttributeError,
    Operand,
    Traced,
    array,
    plain,
)
from akg_compare.interop.columns import frames, reading
from akg_compare.interop.columns.column import Column, Opaque, Time, Unit
from akg_compare.interop.columns.libraries import Label, label_of
from akg_compare.ir.shapes.rules import normalise_axis

# These only pass their operands on to other rows, as does each method under `_composed`.
_PASSING = {"._attribute", "._again", "._ufunc_method", "._from_torch", "._rows", "._column"}
_NOT_WRITTEN = (
    "a value with nulls is not written if it is an argument, or has or is a view; write "
    "x = x + y for x += y, or start with x = x.copy()"
)
_CHANGES_KIND = "an in-place step gives what its target cannot hold; write it out, as in x = x - y"
_SIMPLE = {type(None), str, slice, type, *dtypes.WEAK_TYPES}


def as_annotated(value: Any, depth: int = 3) -> Any:
    """Return an operand with each column that the function captured as an `AnnotatedArray`."""
    if isinstance(value, Items) and any(isinstance(each, AnnotatedArray) for each in value._items):
        return value._items
    if type(value) in _SIMPLE or isinstance(value, Traced):
        return value
    if depth and type(value) is dict:
        return {key: as_annotated(each, depth - 1) for key, each in value.items()}
    found, label = reading.read(value, "a captured array"), label_of(value)
    if isinstance(found, Column):
        made = AnnotatedArray.of(found.form, found.joined().arrays(), value)
        return as_column(made, label, value)
    if label:
        is_whole = frames.is_frame(value) and label != Label.FRAME
        return as_column(array(found), Label.OTHER if is_whole else label, value)
    if depth and type(value) in (list, tuple) and not set(map(type, value)) <= _SIMPLE:
        return type(value)(as_annotated(each, depth - 1) for each in value)
    return value


def as_column(value: Traced, label: str, source: object) -> Traced:
    """Return an argument, by name, or a captured column with its library's label."""
    if not label:
        return value
    label = Label.OTHER if value._library == "foreign" else label
    return labelled(value, label, alignment.axes(source, label, rank_of(values_of(value))), True)


def _stacked(value: Any) -> Traced:
    is_list = type(value) in (list, tuple) and any(isinstance(n, AnnotatedArray) for n in value)
    return np.stack(value) if is_list else value


def as_set(values: object) -> Traced:
    """Return what `isin` looks in, as one array."""
    values = _stacked(as_annotated([*values]) if isinstance(values, set | frozenset) else values)
    return values if isinstance(values, Traced) else array(values)


@spelled("", "._annotated")
def _apply(name: str, arguments: Sequence[Any], keywords: Mapping[str, object]) -> Any:
    arguments = [*map(as_annotated, arguments)]
    keywords = {key: as_annotated(each) for key, each in keywords.items()}
    is_of_times = name == "._attribute" and trace().depth == 1 and is_time(arguments[0])
    if is_of_times and valid_of(arguments[0]) is None and not hasattr(np.ndarray, arguments[1]):
        raise MissingAttributeError(f"NumPy's times have no attribute {arguments[1]!r}")
    if name in _PASSING:
        if SPELLINGS[name].group and name != ".filter":
            arguments[0] = _numbers(arguments[0], name[1:])
        return SPELLINGS[name].rule(*arguments, **keywords)
    step = TracedStep.of(name, arguments, keywords)
    if step.op not in (*JOINING, "select", "_item", "_set_item"):
        step = step.on(*map(_stacked, step.given))
    if step.op in ("shape", "ndim") and isinstance(table := step.given[0], Table):
        return getattr(table, step.op)
    if step.op not in SIZES and any(isinstance(n, Table) and n._is_mixed for n in step.given):
        return _of_frames(step)
    makes_time = step.op in ("astype", "view") and any(
        times.as_dtype(n) is not None for n in (*step.given[1:2], step.options.get("to"))
    )
    found = [each for each in leaves(step.given) if isinstance(each, AnnotatedArray)]
    if not (found or makes_time):
        return SPELLINGS[name].rule(*arguments, **keywords)
    if step.op in SIZES:
        return step.each(values_of).run()
    if step.operands.get("out") is not None:
        raise TraceError("out= is not traced beside nulls, times or units; assign the result")
    result = _rule_of(step, found, makes_time)(step)
    if step.op in MOVING and isinstance(result, AnnotatedArray) and is_view(result, step.given[0]):
        step.given[0]._is_shared = result._is_shared = True
    return result


def _rule_of(step: TracedStep, found: list[AnnotatedArray], makes_time: bool) -> operations.Rule:
    kinds = {type(each._meaning) for each in found}
    rules = operations.RULES.get(step.op, operations.Handlers())
    if step.op in _OWN:
        return _OWN[step.op]
    if Opaque in kinds:
        return _opaque
    if any(each._valid is not None for each in found):
        return rules.nulls
    if Time in kinds or makes_time:
        return rules.times
    return rules.units if Unit in kinds else lambda _: step.each(values_of).run()


def _opaque(step: TracedStep) -> Traced:
    x, mask = step.given[0], step.given[-1]
    if step.op in ("filter", "_item") and isinstance(meaning_of(x), Opaque) and x._source:
        is_array = isinstance(mask, Traced | np.ndarray | list) and not meaning_of(mask)
        if is_array and is_row_mask(mask := nulls.as_mask(mask)):
            valid = None if x._valid is None else x._valid[mask]
            kept = AnnotatedArray(x._values[mask], valid, x._meaning)
            source, rows = x._source
            column = x._values[(slice(None), *[0] * (x.ndim - 1))]
            rows = row_numbers(column) if rows is None else rows
            kept._source = source, rows[mask]
            return kept
    return step.each(lambda each: _numbers(each, step.op.strip("_"))).run()


def _numbers(value: Traced, step: str) -> Traced:
    if not isinstance(meaning := meaning_of(value), Opaque):
        return value
    return carrying(value._values, value._valid) if meaning.has_values else value._refuse(step)


def _of_frames(step: TracedStep) -> Traced:
    """A frame whose columns no one array could hold goes column by column."""
    if step.op == "filter":
        return step.given[0][step.given[1]]
    if step.op == "isin" and isinstance(step.given[0], Table):
        return np.stack([step.on(each).run() for each in columns_of(step.given[0])], -1)
    if step.op in ELEMENTWISE:
        rows = frames.by_column(step.given, columns_of)
        return np.stack([step.on(*each).run() for each in rows], -1)
    return step.each(lambda n: np.stack(columns_of(n), -1) if isinstance(n, Table) else n).run()


def _plain_array(step: TracedStep) -> Traced:
    """`.values` and `.to_numpy()` keep what the numbers mean, and drop only the labels."""
    x, dtype = step.given[0], step.option("dtype", at=1)
    if isinstance(x._meaning, Opaque):
        return _opaque(step)
    return AnnotatedArray(x._values, x._valid, x._meaning) if dtype is None else x.astype(dtype)


def _dtype(step: TracedStep) -> object:
    x, meaning = step.given[0], meaning_of(step.given[0])
    if isinstance(meaning, Opaque) and not meaning.has_values:
        return np.dtype(object)
    return meaning.dtype if is_time(x) else dtypes.to_numpy(dtype_of(x._values))


def _augmented(step: TracedStep) -> Traced:
    """Times are written in place. Nulls only reach a value that the function made."""
    name, target, other = step.given
    result = TracedStep("._operator", name, {0: target, 1: other}, {}).run()
    if not rank_of(values_of(target)) and not _is_array_of_no_axes(target):
        return result
    if not isinstance(target, AnnotatedArray):
        if valid_of(result) is not None or is_time(result):
            other._refuse("an in-place step on a plain array")
        return step.each(values_of).run()
    fits = is_time(target) == is_time(result) and result.ndim <= target.ndim
    if not (fits and np.can_cast(result.dtype, target.dtype, "same_kind")):
        raise DTypeError(_CHANGES_KIND)
    result = result if result.dtype == target.dtype else result.astype(target.dtype)
    if is_time(target) and target._valid is None and result._valid is None:
        target._values[...] = result._values
        return target
    if target._is_shared:
        raise TraceError(_NOT_WRITTEN)
    return become(target, result)


def _is_array_of_no_axes(value: Traced) -> bool:
    """A scalar argument is read as one too, but as one that cannot be written."""
    storage = value._values._storage if is_time(value) else None
    return bool(storage and storage.position is not None and storage.access is Writability.WRITABLE)


def _set_item(step: TracedStep) -> None:
    x, key, value = step.given
    key = tuple(map(nulls.as_mask, key)) if type(key) is tuple else nulls.as_mask(key)
    if not isinstance(x, AnnotatedArray):
        if valid_of(value) is not None or isinstance(meaning_of(value), Time | Opaque):
            value._refuse("an assignment to a plain array")
        return SPELLINGS["._set_item"].rule(x, key, values_of(value))
    has_nulls = x._valid is not None or valid_of(value) is not None
    if x._is_shared and (has_nulls or not is_time(x)):
        raise TraceError(_NOT_WRITTEN)
    own, valid = x._values.copy() if has_nulls else x._values, nulls.validity(x).copy()
    if is_time(x):
        times.aligned(nulls.known(x), given := times.as_time(nulls.known(value), x._meaning))
        own[key] = ticks.converted(given._values, given._meaning.dtype, x._meaning.dtype)
    else:
        units.require_alike("an assignment", filter(None, map(meaning_of, (x, value))))
        own[key] = values_of(value)
    if has_nulls:
        valid[key] = True if valid_of(value) is None else value._valid
        become(x, AnnotatedArray(own, valid, x._meaning))
    return None


def _diff(step: TracedStep) -> Traced:
    x, count, axis = step.given[0], step.option("n", 1, at=1), step.option("axis", -1, at=2)
    before = (slice(None),) * normalise_axis(plain(axis), x.ndim)
    if {"prepend", "append"} & step.operands.keys():
        step.refuse()
    for _ in range(plain(count)):
        later, earlier = x[(*before, slice(1, None))], x[(*before, slice(-1))]
        x = later != earlier if x.dtype == bool else later - earlier
    return x


def _average(step: TracedStep) -> Traced:
    if not step.operands.keys() & {2, "weights"}:
        return step._replace(name="np.mean", op="mean").run()
    return units.kept(step) if isinstance(meaning_of(step.given[0]), Unit) else step.refuse()


def _ptp(step: TracedStep) -> Traced:
    high, low = (step._replace(name=f"np.{op}", op=op).run() for op in ("max", "min"))
    return high - low


# These have one rule for all that an operand may carry.
_OWN: dict[str, Callable[[TracedStep], object]] = {
    "dtype": _dtype,
    **dict.fromkeys(("values", "to_numpy", "asarray", "asanyarray"), _plain_array),
    "_augmented": _augmented,
    "_set_item": _set_item,
    "diff": _diff,
    "ptp": _ptp,
    "average": _average,
}


def _composed(names: str, is_property: bool = False) -> Callable[[Rule], Rule]:
    """Enter a method that is written with other operations, and so needs no row of its own."""
    _PASSING.update(names.split())
    return spelled("Columns", names, is_property)


@_composed(".isna .isnull")
def _is_missing(x: Traced) -> Traced:
    found = np.isnan(nulls.known(x))
    return found if valid_of(x) is None else found | ~x._valid


_composed(".mask", True)(lambda x: ~nulls.validity(x))
_composed(".is_null")(lambda x: ~nulls.validity(x))
_composed(".is_not_null")(nulls.validity)
_composed(".fill_null .filled")(lambda x, value: nulls.filled(x, value))
_composed(".filter")(lambda x, predicate: x[predicate])
_composed(".between .is_between")(lambda x, left, right: (x >= left) & (x <= right))
_composed(".notna .notnull")(lambda x: ~_is_missing(x))
_composed(".fillna")(lambda x, value: np.where(_is_missing(x), value, nulls.known(x)))
spelled("Columns", ".magnitude .value .values", True)(array)
spelled("", "._column")(lambda x: x if isinstance(x, Traced) else array(x))
spelled("Tests", "np.isnat")(lambda x: np.isnan(x))


@_composed(".isin .is_in")
def _isin(x: Traced, values: Operand) -> Traced:
    """As in Arrow, NaN is found among NaN."""
    found = np.isin(x, members := as_set(as_annotated(values)))
    if all(np.dtype(each.dtype).kind in "fmM" for each in (x, members)):
        has_nan = np.isnan(nulls.filled(members)).any()
        found = found | (np.isnan(nulls.known(x)) & has_nan & nulls.validity(x))
    return found


@spelled("Columns", ".to_numpy")
def _to_numpy(x: Traced, dtype: DTypeLike = None, copy: bool = False) -> Traced:
    return x.astype(dtype or x.dtype, copy=copy) if rank_of(x) else x
