"""Nulls: three-valued logic for masks, and reductions that skip them."""

import operator
from collections.abc import Callable

import numpy as np

from akg_compare import dtypes
from akg_compare.frontend.annotated.value import (
    AnnotatedArray,
    TracedStep,
    all_valid,
    carrying,
    is_untyped_and_empty,
    leaves,
    mapped,
    meaning_of,
    valid_of,
    values_of,
)
from akg_compare.frontend.spellings.common import cast, dtype_of, failing, spread
from akg_compare.frontend.values import Operand, Traced, array, operate
from akg_compare.ir.ops import Fault

_MAY_FAIL = {"divide", "floor_divide", "remainder", "fmod", "power", "astype"}
# Where a mask is surely true, and where it is surely false.
Truths = tuple[Traced, Traced]
KLEENE: dict[str, Callable[..., Truths]] = {
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda a, b: (a[0] & b[0], a[1] | b[1])),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda a, b: (a[0] | b[0], a[1] & b[1])),
    **dict.fromkeys(("logical_not", "invert"), lambda a: a[::-1]),
}


def known(value: Operand) -> Traced:
    """Return an operand as if it had no nulls."""
    return carrying(values_of(value), None, meaning_of(value))


def dropped(value: Operand) -> Traced:
    """Return the elements that are not null."""
    return value if valid_of(value) is None else known(value)[validity(value)]


def any_nullable(*operands: object) -> bool:
    return any(valid_of(each) is not None for each in leaves(operands))


def truths(value: Operand) -> Truths:
    if isinstance(value, AnnotatedArray) and value._truths:
        return value._truths
    own, valid = cast(known(value), bool), valid_of(value)
    return (own, ~own) if valid is None else (own & valid, ~own & valid)


def as_mask(value: Traced) -> Traced:
    """A null selects nothing. Other operands stay as they are."""
    is_mask = valid_of(value) is not None and dtype_of(value._values) == "bool"
    return truths(value)[0] if is_mask else value


def filled(value: Traced, filler: Operand = None) -> Traced:
    """Return an operand with something in place of its nulls, by default 0."""
    if valid_of(value) is None:
        return value
    if filler is not None:
        return np.where(value._valid, known(value), filler)
    if value._truths:
        return value._truths[0]
    zero = np.zeros((), dtypes.to_numpy(dtype_of(value._values)))[()]
    return carrying(operate("where", value._valid, value._values, zero), None, value._meaning)


def validity(value: Operand) -> Traced:
    """Return a mask of an operand's own shape."""
    valid = valid_of(value)
    return spread(np.True_ if valid is None else valid, array(values_of(value)))


def _with(result: Operand, valid: Operand) -> AnnotatedArray:
    return AnnotatedArray(values_of(result), valid, meaning_of(result))


def elementwise(step: TracedStep) -> Traced:
    result = _with(step.each(known).run(), all_valid(*leaves(step.given)))
    # Whatever lies under a null must not raise.
    may_fail = step.op in _MAY_FAIL or any(map(meaning_of, leaves(step.given)))
    return _with(filled(result), result._valid) if may_fail else result


def logic(step: TracedStep) -> Traced:
    is_bitwise = not step.op.startswith("logical")
    if is_bitwise and any(dtype_of(known(each)) != "bool" for each in step.given):
        return elementwise(step)
    true, false = KLEENE[step.op](*map(truths, step.given))
    if (dtype := step.options.get("dtype")) is not None:
        return AnnotatedArray(cast(true, dtype), true | false)
    result = AnnotatedArray(true, true | false)
    result._truths = true, false
    return result


def is_nan(step: TracedStep) -> Traced:
    x = step.given[0]
    if not dtypes.is_inexact(dtype_of(x._values)) and step.op == "isnan":
        return elementwise(step)
    found = step.each(known).run()
    return cast(cast(found, bool) | ~x._valid, dtype_of(found))


def where(step: TracedStep) -> Traced:
    if len(step.given) == 1:
        return step.on(truths(step.given[0])[0]).run()
    mask, one, other = step.given
    true, false = truths(mask)
    sides = ((true, valid_of(one)), (false, valid_of(other)))
    valid = operator.or_(*(taken if own is None else taken & own for taken, own in sides))
    result = _with(step.on(true, known(one), known(other)).run(), valid)
    return _with(filled(result), valid)


def select(step: TracedStep) -> Traced:
    masks, choices, *rest = step.given
    masks = [truths(each)[0] for each in masks]
    result = step.on(masks).each(known).run()
    if not any_nullable(choices, *rest):
        return result
    return _with(result, np.select(masks, [*map(validity, choices)], validity((*rest, 0)[0])))


def moved(step: TracedStep) -> Traced:
    first, *rest = step.given
    rest = [mapped(as_mask, each) for each in rest]
    if any_nullable(*rest):
        step.on(None, *rest).refuse()
    result = step.on(mapped(known, first), *rest).run()
    if all(valid_of(each) is None for each in leaves(first)):
        return result
    return _with(result, cast(step.on(mapped(validity, first), *rest).run(), bool))


def skipping(step: TracedStep) -> Traced:
    x, taken = step.given[0], step.operands.get("where", True)
    if valid_of(x) is not None:
        taken = x._valid if taken is True else x._valid & as_mask(taken)
    if any(valid_of(n) is not None for key, n in [*step.operands.items()][1:] if key != "where"):
        step.on(None, where=None).refuse()
    return step.on(known(x), where=as_mask(taken)).run()


def running(step: TracedStep) -> Traced:
    """A null adds nothing, and stays a null. NumPy's own function has no such rule."""
    if step.name != "._apply":
        step.refuse()
    x = step.given[0]
    result = step.on(filled(x)).run()
    return _with(result, validity(x).reshape(np.shape(result)))


def ranked(step: TracedStep) -> Traced:
    """NumPy's functions of these names have no `where`."""
    return skipping(step) if step.name == "._apply" else step.refuse()


def bincount(step: TracedStep) -> Traced:
    if step.name == "._apply":
        return skipping(step)
    x = step.given[0]
    if valid_of(x) is None or step.option("weights", at=1) is not None:
        step.refuse()
    least = step.option("minlength", 0, at=2)
    return TracedStep("._apply", "bincount", {"x": x, "minlength": least}, {}).run()


def of_mask(step: TracedStep) -> Traced:
    true, false = truths(step.given[0])
    return step.each(as_mask).on(~false if step.op == "all" else true).run()


def arg_extreme(step: TracedStep) -> Traced:
    x, axis = step.given[0], step.option("axis", at=1)
    skips_nan = step.op.startswith("nan")
    best = getattr(np, step.op.replace("arg", ""))(x, axis=axis, keepdims=True)
    is_best = known(x) == best if skips_nan else (known(x) == best) | np.isnan(known(x))
    over = {"axis": axis, "keepdims": step.option("keepdims", False)}
    first = operate("first", is_best & x._valid, **over)
    return failing(first, first < 0, Fault.EMPTY)


def lookup(step: TracedStep) -> Traced:
    """A null among a set's values matches nothing."""
    order = -1 if step.op == "searchsorted" else 1
    x, table = step.given[:2][::order]
    if valid_of(table) is not None:
        if step.op != "isin":
            table._refuse(step.op)
        # An empty column of no type may stand beside times, if its length stays known.
        is_bare = meaning_of(x) and is_untyped_and_empty(table)
        table = known(table) if is_bare else dropped(table)
    result = step.on(*(known(x), table)[::order]).run()
    return result if valid_of(x) is None else _with(result, x._valid)


def all_match(step: TracedStep) -> Traced:
    one, other = step.given[:2]
    valid = [validity(each) for each in (one, other)]
    if step.op == "array_equal":
        found = step.on(filled(one), filled(other)).run() & operate("array_equal", *valid)
    else:
        name = step.name.replace("allclose", "isclose")
        close = step._replace(name=name, op="isclose").each(known).run()
        found = np.where(valid[0] & valid[1], close, valid[0] == valid[1]).all()
    return step.as_truth(found)
