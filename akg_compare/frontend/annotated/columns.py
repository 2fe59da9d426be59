"""A step on another library's column gives what that library gives, or is refused."""

import functools
import inspect
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from akg_compare.errors import DTypeError, LabelError, TraceError, UnitError
from akg_compare.frontend.annotated import alignment, conversions, models, units, writes
from akg_compare.frontend.annotated.conversions import MASKED, as_key, as_numpy, bare, labelled
from akg_compare.frontend.annotated.frames import Table, columns_of
from akg_compare.frontend.annotated.imitations.shared import How, Rule, as_nullable
from akg_compare.frontend.annotated.libraries import LIBRARIES, Way
from akg_compare.frontend.annotated.steps import as_annotated
from akg_compare.frontend.annotated.value import (
    COMPARING,
    JOINING,
    SIZES,
    AnnotatedArray,
    NotImitatedError,
    NullableScalar,
    TracedStep,
    carrying,
    is_opaque,
    is_view,
    leaves,
    mapped,
    meaning_of,
    traced_label,
    valid_of,
    values_of,
)
from akg_compare.frontend.spellings.common import dtype_of, rank_of
from akg_compare.frontend.spellings.probing import OPERATORS
from akg_compare.frontend.table import SPELLINGS, spelled, words
from akg_compare.frontend.tracing import trace
from akg_compare.frontend.values import (
    MissingAttributeError,
    Traced,
    call,
    is_python,
    library_of,
    plain,
    run,
)
from akg_compare.interop.columns import frames
from akg_compare.interop.columns.column import Time, Unit
from akg_compare.interop.columns.libraries import QUANTITIES, Label, label_of

_TIME_SCALARS = (Label.DATETIME, Label.TIMESTAMP)
_ARROW = (Label.ARROW, Label.ARROW_CHUNKS, Label.ARROW_EQUALITY)
# For an array on the left, these libraries' operators and NumPy's ufuncs give different things.
_REFLECTING = (*MASKED, Label.ARROW_BACKED)
_PROPERTIES = words("values data mask T magnitude m value")
# These are the same for every column of a type, and so are its model's.
_OF_THE_TYPE = words("dtype type units unit")
# The operands of these do not meet element by element.
_NOT_MEETING = words("isin is_in searchsorted digitize")
_SPELLED_AS = {"np.absolute": "np.abs", "np.amax": "np.max", "np.amin": "np.min"}
_SPELLED_AS |= {"._positive": "positive", "np.permute_dims": "np.transpose"}
_SPELLED_AS |= {"np.around": "np.round", "._item": "_item", "._as_python": "_as_python"}
# The names that the rules have for pandas' and Polars' keywords.
_KEYWORDS = {"left": "lower", "right": "upper", "inclusive": "closed"}
_KEYWORDS |= {"lower_bound": "lower", "upper_bound": "upper"}


@spelled("", "._labelled")
def _labelled(name: str, arguments: Sequence[Any], keywords: Mapping[str, object]) -> Any:
    """Apply a row of the table to operands of which some have a `Label`."""
    if name == "._attribute":
        return _attribute(*arguments)
    if name == "._method":
        name, *arguments = arguments
    step = TracedStep.of(name, [*map(as_annotated, arguments)], as_annotated(dict(keywords), 4))
    if name == ".isin" and "pandas" in arguments[0]._label and _holds_na(arguments[-1]):
        step = step.on(step.given[0], arguments[-1])
    if name == "._column":
        return step.given[0]
    if step.op in SIZES:
        return step.each(bare).run()
    if name == "._apply":
        return _by_operator(step)
    if name in ("._augmented", "._set_item"):
        label = next(filter(None, map(traced_label, leaves(step.given))))
        try:
            return (writes.augmented if name == "._augmented" else writes.set_item)(*step.given)
        except NotImitatedError as cause:
            refuse("a write", label, f" {cause}")
    step = _settled(step)
    found = {each._label for each in leaves(step.given) if isinstance(each, Traced)} - {""}
    if not found:
        return _in_library(step) if name in SPELLINGS else _attribute(step.given[0], name[1:])
    if Label.OURS in found:
        return _as_ours(step)
    key = step.op if name == "._operator" else _SPELLED_AS.get(name, name)
    label = next(each for each in LIBRARIES if each in found)
    try:
        if key == "_item" and not traced_label(step.given[0]):
            return step.on(step.given[0], mapped(as_key, step.given[1])).run()
        return _imitated(key, label, step)
    except NotImitatedError as cause:
        refuse(key, label, f" {cause}")


def _in_library(step: TracedStep) -> Traced:
    return step.run(SPELLINGS["._in_library"].rule)


def _holds_na(values: object) -> bool:
    return isinstance(values, list | tuple) and any(n is sys.modules["pandas"].NA for n in values)


def returned(value: AnnotatedArray) -> Any:
    if value._label == Label.ARROW_EQUALITY:
        refuse("the result", value._label)
    return bare(value)


def refuse(key: str, label: str, cause: str = "") -> NoReturn:
    if label == Label.ARROW_EQUALITY:
        raise TraceError(
            "== and != give one bool for a whole Arrow column; write ac.equal(a, b) or "
            "ac.not_equal(a, b) for one in each row"
        )
    shown = {"_item": "indexing"}.get(key, key.strip("_").replace("._", ""))
    raise TraceError(
        f"{shown} of {label} is not traced{cause.rstrip()}; use NumPy's functions on "
        f"{LIBRARIES[label].plain}, or do this step before or after the call"
    )


def _attribute(x: Traced, name: str) -> Any:
    if isinstance(x, NullableScalar):
        return run("._attribute", (x._settled(), name), {})
    label, key = x._label, f".{name}"
    if name in ("shape", "ndim") or not label:
        return run("._attribute", (bare(x), name), {})
    is_known = label not in (Label.OTHER, Label.OURS) and not is_opaque(x)
    if is_known and not isinstance(x, Table):
        if hasattr(model := models.model_of(x), name):
            if name in SIZES:
                return run("._attribute", (bare(x), name), {})
            if name in _OF_THE_TYPE or (key, label) == (".mask", Label.NO_MASK):
                return getattr(model, name)
        elif label in _ARROW:
            label = Label.OURS
        else:
            raise MissingAttributeError(f"{label} has no attribute {name!r}; see its own manual")
    if label == Label.OURS:
        x = labelled(bare(x), label, is_view=True) if isinstance(x, AnnotatedArray) else x
        if key not in SPELLINGS:
            return run("._attribute", (bare(x), name), {})
    elif key not in LIBRARIES[label].steps:
        refuse(key, label)
    if SPELLINGS[key].is_property if label == Label.OURS else name in _PROPERTIES:
        return _labelled(key, [x], {})
    return lambda *arguments, **keywords: call(x._trace, "._method", (key, x, *arguments), keywords)


spelled("", "._method")(lambda name, *arguments, **keywords: run(name, arguments, keywords))


def _settled(step: TracedStep) -> TracedStep:
    """A nullable scalar becomes plain, unless it meets a column where a null changes no dtype."""

    def settle(value: Traced) -> Traced:
        if type(value) is not NullableScalar:
            return value
        other = next((each for each in step.given if type(each) is AnnotatedArray), None)
        if step.name != "._operator" or other is None or other._label != value._label:
            return value._settled()
        dtype = dtype_of(value._values)
        if value._label == Label.NULLABLE:
            is_kept = step.op in COMPARING or dtype == dtype_of(other._values)
        else:
            is_kept = value._label == Label.MASKED and dtype == "float64"
        return value if is_kept else value._settled()

    return step.each(settle)


def _by_operator(step: TracedStep) -> Traced:
    """An `ac` function gives what it gives outside: a plain array, or a masked one."""
    is_lookup = step.op in _NOT_MEETING
    alignment.meet([] if is_lookup else step.given, False, from_left=step.op == "filter")
    found = {*map(traced_label, leaves(step.given))}
    if Label.OURS in found:
        return _as_ours(step)
    if Label.ARROW_EQUALITY in found:
        refuse(f"ac.{step.op}", Label.ARROW_EQUALITY)
    result = _in_library(step.each(bare))
    if valid_of(result) is None or is_opaque(result):
        return result
    return conversions.as_masked(result)


def _as_ours(step: TracedStep) -> Traced:
    if step.name not in SPELLINGS:
        raise MissingAttributeError(f"{step.name} cannot be traced; use the ac functions")
    own, first = step.each(bare), step.given[0]
    result = own.run() if "._" in step.name else call(trace(), step.name, *own.split())
    if type(result) not in (AnnotatedArray, Traced) or is_python(result):
        return result
    return labelled(result, Label.OURS, is_view=is_view(result, first))


def _imitated(key: str, label: str, step: TracedStep) -> Traced:
    columns = [each for each in leaves(step.given) if traced_label(each)]
    if step.operands.get("out") is not None:
        raise NotImitatedError("with out=")
    if any(library_of(each).name in ("torch", "jax", "foreign") for each in step.given):
        raise NotImitatedError("beside a tensor or another library's array")
    # Only `astype` keeps a mask by default.
    keeps = key == ".astype"
    subok = bool(plain(step.option("subok", keeps, at=4 if keeps else None)))
    if subok != keeps and any(each._label in MASKED for each in columns):
        raise NotImitatedError(f"with subok={subok}")
    # A list has no reductions of its own, so NumPy makes an array of it.
    is_reducing = step.op in models.REDUCING or step.op == "prod"
    is_listed = is_reducing and type(step.operands.get(0)) in (list, tuple)
    row = "np.array" if is_listed else key
    if all(LIBRARIES[each._label].steps.get(row) is Way.CONVERTS for each in columns):
        takes_mask = step.op in ("where", "select", "count", "flatnonzero")
        for each in columns if step.op.startswith("as") else ():
            each._is_shared = True
        first = mapped(as_key if takes_mask else as_numpy, step.given[0])
        return step.on(first).each(as_numpy).run()
    first, last = step.given[0], step.given[-1]
    is_ufunc = key.startswith("np.") and step.op in OPERATORS and len(step.given) == 2
    if is_ufunc and isinstance(first, np.ndarray) and traced_label(last) in _REFLECTING:
        raise NotImitatedError("as a function with a plain constant first")
    is_picking = key in ("_item", ".filter")
    label = first._label if is_picking else label
    if label in _ARROW and (found := _in_arrow(key, step)) is not None:
        return found
    if any(isinstance(each, Table) for each in columns):
        return _of_tables(key, label, step)
    if not is_picking:
        _require_one_library(key, label, step, columns)
    is_numpys = step.name == "._operator" and not traced_label(first)
    is_numpys = is_numpys and isinstance(models.model_of(first), np.ndarray | np.generic)
    if is_numpys and (label == Label.POLARS or (label in MASKED and not rank_of(first))):
        # NumPy's operator comes first, and calls its ufunc.
        key = f"np.{key}"
    rule = LIBRARIES[label].steps.get(key)
    if rule is None or (rule is not Way.SELECTS and any(map(is_opaque, columns))):
        raise NotImitatedError
    is_polars_item = (key, label) == ("_item", Label.POLARS) and not is_opaque(first)
    if is_polars_item and _is_position(step.given[1]):
        rule = Way.MOVES
    if rule is Way.SELECTS:
        return _selected(first, *step.given[1:])
    if rule is Way.UNWRAPS:
        return conversions.unwrapped(key, step)
    if rule is Way.MOVES:
        return _moved(label, step)
    if rule is Way.CONVERTS:
        return step.each(as_numpy).run()
    return _computed(key, label, rule, step)


def _is_position(key: object) -> bool:
    return isinstance(key, slice) or (is_python(key) and dtype_of(key) == "int64")


def _require_one_library(key: str, label: str, step: TracedStep, columns: list[Traced]) -> None:
    for each in columns:
        is_alike = LIBRARIES[each._label].family == LIBRARIES[label].family
        if not is_alike and each._label not in _TIME_SCALARS:
            raise NotImitatedError(f"beside {each._label}")
    for each in step.given if label in (Label.POLARS, Label.ARROW_BACKED, Label.ARROW) else ():
        is_times = isinstance(meaning_of(each), Time) and rank_of(each._values)
        if is_times and each._label in ("", Label.SERIES, Label.INDEX):
            raise NotImitatedError("beside an array of times, whose NaT it would make null")
    ranks = [rank_of(values_of(n)) for n in columns if n._labels]
    if step.op not in _NOT_MEETING and ranks and ranks[0] < max(ranks) and label == Label.XARRAY:
        raise LabelError(
            f"{key} would put the dimensions of its first operand first, and it has fewer; swap "
            "the operands, or pass .to_numpy() of both to go by position"
        )


def _in_arrow(key: str, step: TracedStep) -> Traced | None:
    """pyarrow has few operators. Those that it lacks follow the rules of the `ac` functions."""
    if key.startswith("np."):
        return None
    if any(map(is_opaque, step.given)):
        return _as_ours(step)
    mask = step.given[-1] if key in ("_item", ".filter") else None
    is_bool = traced_label(mask) == Label.ARROW_EQUALITY
    is_array = isinstance(mask, Traced | np.ndarray) and rank_of(values_of(mask))
    if isinstance(mask, tuple) or (is_array and is_bool == (key == ".filter")):
        return _as_ours(step)
    if is_bool:
        refuse(key, Label.ARROW_EQUALITY)
    is_operator = step.name == "._operator"
    model = models.result_of(key, step) if is_operator else None
    if isinstance(model, TypeError | NotImplementedError) or key == "positive":
        return _as_ours(step)
    if is_operator and type(model) in (bool, int):
        return labelled(step.each(bare).run(), Label.ARROW_EQUALITY)
    return step.each(as_numpy).run() if isinstance(model, np.ndarray) else None


def _of_tables(key: str, label: str, step: TracedStep) -> Traced:
    """A frame of one dtype is one array. In another of pandas', each column is compared apart."""
    tables = [each for each in step.given if isinstance(each, Table)]
    if LIBRARIES[label].steps.get(key) is Way.UNWRAPS and len(step.given) == 1:
        return as_numpy(step.given[0])
    if all(each._label == Label.FRAME for each in tables):
        return _imitated(key, label, step.each(lambda n: n._whole() if isinstance(n, Table) else n))
    are_taken = all(
        each._label in (Label.FRAME, Label.MIXED_FRAME)
        if isinstance(each, Table)
        else isinstance(each, str) or not np.ndim(each)
        for each in step.given
    )
    if not are_taken or step.name != "._operator" or key not in COMPARING:
        raise NotImitatedError
    axes = alignment.meet(tables)
    rows = frames.by_column(step.given, columns_of)
    found = [_labelled(step.name, (step.op, *each), {}) for each in rows]
    if any(each._label != Label.SERIES for each in found):
        raise NotImitatedError
    return labelled(np.stack([*map(bare, found)], -1), Label.FRAME, axes)


def _selected(x: AnnotatedArray, mask: object = None, *rest: object) -> Traced:
    is_array = isinstance(mask, Traced | np.ndarray | list) and not rest
    key = as_key(mask, x._label) if is_array else None
    if not conversions.is_row_mask(key) or x.ndim != 1:
        raise NotImitatedError("but for a mask of one axis")
    alignment.meet([x, mask])
    return conversions.rows(x, key)


def _moved(label: str, step: TracedStep) -> Traced:
    first, *rest = step.given
    if step.op in JOINING:
        units.require_quantities(step.op, [*leaves(first)])
    result = step.on(mapped(bare, first), *(mapped(as_key, n) for n in rest)).run()
    if label in (*MASKED, Label.POLARS) and not rank_of(values_of(result)):
        return conversions.scalar(result, label, models.model_of(first)[0])
    if step.op == "diff":
        label = Label.MASKED if valid_of(result) is not None else Label.NO_MASK
    if is_shared := is_view(result, first):
        first._is_shared = True
    return labelled(result, label, is_view=is_shared)


def _computed(key: str, label: str, rule: Rule | Way, step: TracedStep) -> Traced:
    is_quantity = label in QUANTITIES
    axes = alignment.meet(step.given[:1] if step.op in _NOT_MEETING else step.given)
    if is_quantity:
        step = units.as_the_library_reads(step)
    is_named = any(isinstance(each, str | list | tuple) for each in step.given)
    if label == Label.XARRAY and step.op in models.REDUCING and is_named:
        raise NotImitatedError("along a named dimension")
    model = models.result_of(key, step)
    if isinstance(model, Exception):
        if label in _TIME_SCALARS and isinstance(model, TypeError):
            return step.each(bare).run()
        cause = f"{LIBRARIES[label].family} refuses {key.strip('.')} here ({model})"
        raise (UnitError if is_quantity else DTypeError)(f"{cause}; convert the operands first")
    if step.op in ("equal", "not_equal") and not models.compares_times(step, model):
        raise NotImitatedError("for these times, which it never finds equal")
    if label in conversions.WITH_NA and step.op in (*COMPARING, "between"):
        step = step.each(functools.partial(_beside_na, label))
    dtype, meaning = models.form_of(model)
    if not dtype:
        raise NotImitatedError("for these dtypes")
    if isinstance(rule, Way):
        if is_quantity and key != ".to" and not models.is_plain_step(key, step, model):
            raise NotImitatedError("where it converts units")
        result = step.each(bare if key == ".to" else conversions.numbers).run()
    else:
        result = _applied(rule, How(step.op, dtype, meaning, model), step.each(bare))
    own, is_scalar = meaning_of(result), not rank_of(values_of(result))
    if isinstance(meaning, Time) and isinstance(own, Time):
        is_same = own.dtype == meaning.dtype or (is_scalar and label == Label.POLARS)
        meaning = meaning._replace(dtype=own.dtype)
    else:
        is_same = dtype_of(values_of(result)) == dtype or type(model) in (bool, int, float)
        is_same = is_same and not (isinstance(meaning, Time) or isinstance(own, Time))
    if not is_same:
        raise NotImitatedError("for these dtypes")
    result = carrying(values_of(result), valid_of(result), meaning) if meaning or own else result
    kind = label_of(model)
    if is_scalar and kind != Label.XARRAY and kind not in _ARROW and not isinstance(meaning, Unit):
        return conversions.scalar(result, label, model)
    if label == Label.FRAME and result.ndim == 1:
        axes = axes and (axes[1 - step.option("axis", 0, at=1)],)
    if not kind:
        return conversions.locked(result) if key == ".mask" else result
    return labelled(result, kind, None if is_scalar else axes)


def _beside_na(label: str, value: Traced) -> Traced:
    """pandas first converts what is not yet of its column's kind, which makes NA of NaN."""
    if isinstance(value, str) or traced_label(value) in conversions.WITH_NA:
        return value
    is_converted = label == Label.ARROW_BACKED or rank_of(values_of(value))
    return as_nullable(bare(value)) if is_converted else value


def _applied(rule: Rule, how: How, step: TracedStep) -> Traced:
    placed, given = step.split()
    named = {_KEYWORDS.get(key, key): each for key, each in given.items()}
    try:
        inspect.signature(rule).bind(how, *placed, **named)
    except TypeError:
        shown = ", ".join(f"{key}=" for key in given) or "these arguments"
        raise NotImitatedError(f"with {shown}") from None
    return rule(how, *placed, **named)
