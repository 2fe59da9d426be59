"""Nulls: three-valued logic for masks, and reductions that skip them."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.frontend.annotated.value import (
    JOINING,
    MOVING,
    AnnotatedArray,
    Step,
    carrying,
    is_untyped_and_empty,
    leaves,
    mapped,
    meaning_of,
    valid_of,
    values_of,
)
from akg_compare.frontend.spellings.common import cast, dtype_of, failing, spread
from akg_compare.frontend.table import words
from akg_compare.frontend.values import Number, array, lift, operate
from akg_compare.ir.operators import OPERATORS, SYNTAX_ONLY
from akg_compare.ir.ops import Fault

ELEMENTWISE = {name for name, row in (OPERATORS | SYNTAX_ONLY).items() if row.is_elementwise}
ELEMENTWISE |= {"round", "positive", "real", "imag", "conj", "nan_to_num", "isposinf", "isneginf"}
ELEMENTWISE |= {"fix", "deg2rad", "rad2deg", "radians", "degrees", "isnat", "view"}
_MAY_FAIL = {"divide", "floor_divide", "remainder", "fmod", "power", "astype"}
_SKIPPING = words("""sum mean max min std var prod nansum nanmean nanmax nanmin nanstd nanvar""")
_OF_A_MASK = words("any count first flatnonzero nonzero argwhere packbits")


def known(value: Any) -> Any:
    """Return an operand as if it had no nulls."""
    return (
        carrying(value._values, None, value._meaning)
        if isinstance(value, AnnotatedArray)
        else value
    )


def truths(value: Any) -> tuple[Any, Any]:
    """Return where an operand is surely true, and where it is surely false."""
    if isinstance(value, AnnotatedArray) and value._truths:
        return value._truths
    own, valid = cast(known(value), bool), valid_of(value)
    return (own, ~own) if valid is None else (own & valid, ~own & valid)


def as_mask(value: Any) -> Any:
    """A null selects nothing. Other operands stay as they are."""
    is_mask = valid_of(value) is not None and dtype_of(value._values) == "bool"
    return truths(value)[0] if is_mask else value


def filled(value: Any, filler: Any = None) -> Any:
    """Return an operand with something in place of its nulls, by default 0."""
    if valid_of(value) is None:
        return value
    if filler is not None:
        return np.where(value._valid, known(value), filler)
    if value._truths:
        return value._truths[0]
    zero = np.zeros((), dtypes.to_numpy(dtype_of(value._values)))[()]
    return carrying(operate("where", value._valid, value._values, zero), None, value._meaning)


def validity(value: Any) -> Any:
    """Return a mask of an operand's own shape."""
    valid = valid_of(value)
    return spread(np.True_ if valid is None else valid, array(values_of(value)))


def _with(result: Any, valid: Any) -> AnnotatedArray:
    return AnnotatedArray(values_of(result), valid, meaning_of(result))


def _elementwise(step: Step) -> Any:
    masks = [valid for each in leaves(step.given) if (valid := valid_of(each)) is not None]
    result = _with(step.each(known).run(), functools.reduce(operator.and_, masks))
    # Whatever lies under a null must not raise.
    may_fail = step.op in _MAY_FAIL or any(map(meaning_of, leaves(step.given)))
    return _with(filled(result), result._valid) if may_fail else result


def _both(one: Any, other: Any) -> tuple[Any, Any]:
    return one[0] & other[0], one[1] | other[1]


def _either(one: Any, other: Any) -> tuple[Any, Any]:
    return one[0] | other[0], one[1] & other[1]


def _logic(combine: Callable[..., tuple[Any, Any]], step: Step) -> Any:
    is_bitwise = not step.op.startswith("logical")
    if is_bitwise and any(dtype_of(known(each)) != "bool" for each in step.given):
        return _elementwise(step)
    true, false = combine(*map(truths, step.given))
    if (dtype := step.options.get("dtype")) is not None:
        return AnnotatedArray(cast(true, dtype), true | false)
    result = AnnotatedArray(true, true | false)
    result._truths = true, false
    return result


def _is_nan(step: Step) -> Any:
    x = step.given[0]
    if not dtypes.is_inexact(dtype_of(x._values)) and step.op == "isnan":
        return _elementwise(step)
    found = step.each(known).run()
    return cast(cast(found, bool) | ~x._valid, dtype_of(found))


def _where(step: Step) -> Any:
    if len(step.given) == 1:
        return step.on(truths(step.given[0])[0]).run()
    mask, one, other = step.given
    true, false = truths(mask)
    sides = ((true, valid_of(one)), (false, valid_of(other)))
    valid = operator.or_(*(taken if own is None else taken & own for taken, own in sides))
    result = _with(step.on(true, known(one), known(other)).run(), valid)
    return _with(filled(result), valid)


def _select(step: Step) -> Any:
    masks, choices, *rest = step.given
    masks = [truths(each)[0] for each in masks]
    result = step.on(masks).each(known).run()
    if all(valid_of(each) is None for each in leaves([choices, *rest])):
        return result
    return _with(result, np.select(masks, [*map(validity, choices)], validity((*rest, 0)[0])))


def _moved(step: Step) -> Any:
    first, *rest = step.given
    rest = [mapped(as_mask, each) for each in rest]
    if any(valid_of(each) is not None for each in leaves(rest)):
        step.on(None, *rest).refuse()
    result = step.on(mapped(known, first), *rest).run()
    if all(valid_of(each) is None for each in leaves(first)):
        return result
    flags = step.on(mapped(validity, first), *rest)
    return _with(result, cast(flags.run(), bool))


def _skipping(step: Step) -> Any:
    x, where = step.given[0], step.operands.get("where", True)
    if valid_of(x) is not None:
        where = x._valid if where is True else x._valid & as_mask(where)
    if any(valid_of(n) is not None for key, n in [*step.operands.items()][1:] if key != "where"):
        step.on(None, where=None).refuse()
    return step.on(known(x), where=as_mask(where)).run()


def _bincount(step: Step) -> Any:
    if step.name == "._apply":
        return _skipping(step)
    x = step.given[0]
    if valid_of(x) is None or step.option("weights", step.operands.get(1)) is not None:
        step.refuse()
    least = step.option("minlength", step.operands.get(2, 0))
    return Step("._apply", "bincount", {"x": x, "minlength": least}, {}).run()


def _of_mask(step: Step) -> Any:
    true, false = truths(step.given[0])
    return step.each(as_mask).on(~false if step.op == "all" else true).run()


def _place(step: Step) -> Any:
    x, axis = step.given[0], step.option("axis", step.operands.get(1))
    skips_nan = step.op.startswith("nan")
    best = getattr(np, step.op.replace("arg", ""))(x, axis=axis, keepdims=True)
    is_best = known(x) == best if skips_nan else (known(x) == best) | np.isnan(known(x))
    over = {"axis": axis, "keepdims": step.option("keepdims", False)}
    first = operate("first", is_best & x._valid, **over)
    return failing(first, first < 0, Fault.EMPTY)


def _looked_up(at: int, step: Step) -> Any:
    """A null among a set's values matches nothing."""
    x, table = step.given[at], step.given[1 - at]
    if valid_of(table) is not None:
        if step.op != "isin":
            table._refuse(step.op)
        # An empty column of no type may stand beside times, if its length stays known.
        is_bare = meaning_of(x) and is_untyped_and_empty(table)
        table = known(table) if is_bare else known(table)[validity(table)]
    result = step.on(*(table, known(x))[:: 1 if at else -1]).run()
    return result if valid_of(x) is None else _with(result, x._valid)


def _all_match(step: Step) -> Any:
    one, other = step.given[:2]
    valid = [validity(each) for each in (one, other)]
    if step.op == "array_equal":
        found = step.on(filled(one), filled(other)).run() & operate("array_equal", *valid)
    else:
        name = step.name.replace("allclose", "isclose")
        close = step._replace(name=name, op="isclose").each(known).run()
        found = np.where(valid[0] & valid[1], close, valid[0] == valid[1]).all()
    return found if step.name == "._apply" else Number(lift(found))


RULES: dict[str, Callable[[Step], Any]] = {
    **dict.fromkeys((*ELEMENTWISE, "to", "magnitude", "value"), _elementwise),
    **dict.fromkeys(MOVING | JOINING, _moved),
    **dict.fromkeys(_SKIPPING, _skipping),
    **dict.fromkeys((*_OF_A_MASK, "all"), _of_mask),
    **dict.fromkeys(("argmax", "argmin", "nanargmax", "nanargmin"), _place),
    **dict.fromkeys(("isnan", "isnat"), _is_nan),
    **dict.fromkeys(("array_equal", "allclose"), _all_match),
    **dict.fromkeys(("isin", "digitize"), functools.partial(_looked_up, 0)),
    "searchsorted": functools.partial(_looked_up, 1),
    **dict.fromkeys(("logical_and", "bitwise_and"), functools.partial(_logic, _both)),
    **dict.fromkeys(("logical_or", "bitwise_or"), functools.partial(_logic, _either)),
    **dict.fromkeys(("logical_not", "invert"), functools.partial(_logic, lambda own: own[::-1])),
    "where": _where,
    "select": _select,
    "bincount": _bincount,
}
