"""Follows a fault, such as a zero divisor, from where it happens to the results that it reaches."""

import functools
import operator
from collections.abc import Collection, Sequence
from typing import NamedTuple

from akg_compare.errors import (
    BinError,
    BoundsError,
    DivisionByZeroError,
    DomainError,
    ScalarOverflowError,
    ShapeError,
    TraceError,
)
from akg_compare.ir.nodes import Node, expand, in_order, literal, select, spread
from akg_compare.ir.ops import Fault, Op, Reduce
from akg_compare.ir.reductions import reduce, row_of
from akg_compare.ir.selections import as_selection

MAX_BINS = 1 << 30
# The error of each fault. Its text has a place for the call's operands.
FAILURES: dict[Fault, tuple[type[Exception], str]] = {
    Fault.DIVISION_BY_ZERO: (
        DivisionByZeroError,
        "an integer divisor is zero in the call on {}; guard it in a fused function, as in "
        "ac.where(b != 0, a // b, 0), or divide as floats",
    ),
    Fault.EMPTY: (
        ShapeError,
        "no element is left for a total in the call on {}, so it has no highest, lowest or "
        "quantile, or it is a column's null (as is a deviation of one) and is used further; check "
        "for that with ac.any, or for max and min give an initial=",
    ),
    Fault.SCALAR_OVERFLOW: (
        ScalarOverflowError,
        "a number, such as an initial=, a size, a time or int() of data, does not fit the integer "
        "dtype that it must take in the call on {}; keep it in that dtype's range, or "
        "convert the array to a wider one",
    ),
    Fault.NEGATIVE_BIN: (
        BinError,
        "bincount met a negative value or minlength in the call on {}; leave such elements out "
        "with where=, or add an offset",
    ),
    Fault.TOO_MANY_BINS: (
        BinError,
        "bincount would need more than its limit of 2**30 bins in the call on {}; leave large "
        "values out with where=, or number them with ac.searchsorted",
    ),
    Fault.BAD_INDEX: (
        BoundsError,
        "an index is out of bounds in the call on {}; clip an array of them with np.clip, or "
        "check that a selection is not empty",
    ),
    Fault.NEGATIVE_POWER: (
        DomainError,
        "an integer has a negative power in the call on {}; write 1 / x**n",
    ),
    Fault.BAD_RANGE: (
        DomainError,
        "a histogram's range is not finite, or its edges do not rise, in the call on {}; leave "
        "out NaN and infinity with np.isfinite, or give a range= or sorted bins",
    ),
    Fault.BAD_QUANTILE: (
        DomainError,
        "q is NaN or out of range in the call on {}; give a quantile from 0 to 1, or a percentile "
        "from 0 to 100",
    ),
    Fault.NAN_QUANTILE: (
        TraceError,
        "the first quantile or percentile is NaN in the call on {}, for which NumPy may give "
        "another dtype or shape; write ac.quantile, with where=x == x to skip NaN",
    ),
}
# These take just the shape of all but that many of their operands.
_VALUES_TAKEN = {Op.MASKED: 1, Op.SPREAD: 1, Op.POSITION: 0, Op.RANGE: 0}


class Spoiled(NamedTuple):
    """The mask of each node that a fault reaches, and flags for those that nothing can hide."""

    masks: dict[Node, Node]
    flags: list[Node]


def spoiled(results: Sequence[Node], fault: Fault) -> Spoiled:
    """Return which elements of the nodes under these one kind of fault makes invalid."""
    masks, flags = found = Spoiled({}, [])
    for node in in_order(results):
        sources = [each for each in node.operands[: _VALUES_TAKEN.get(node.op)] if each in masks]
        own = [node.operands[1]] if node.op is Op.CHECKED and node.detail is fault else []
        if node.rank and fault in (Fault.EMPTY, Fault.BAD_QUANTILE, Fault.NAN_QUANTILE):
            # The maximum of an empty selection raises, even if no element uses it.
            flags += (_one_flag(masks[each], each) for each in sources if not each.rank)
            sources = [each for each in sources if each.rank]
        if not (sources or own):
            continue
        if node.op in (Op.TABLE, Op.PATCHED, Op.JOINED) or (
            (row := row_of(node)) and row.form.is_scatter
        ):
            # A bad element can change where all the others go, so no mask can follow it.
            kept = [each.spread_mask for each in [as_selection(node)] if each]
            failures = (functools.reduce(operator.and_, kept, masks[each]) for each in sources)
            flags += map(_one_flag, failures, sources)
        else:
            masks[node] = functools.reduce(operator.or_, [*_passed_on(node, sources, masks), *own])
    return found


def flags(results: Sequence[Node], fault: Fault) -> list[Node]:
    """Return the flags, each one bool, that say whether a call has met a fault."""
    masks, sure = spoiled(results, fault)
    return [*sure, *(_one_flag(masks[each], each) for each in results if each in masks)]


def unchecked(root: Node, dropped: Collection[Fault]) -> Node:
    """Return a node that has the same values, and raises at none of these faults."""
    made: dict[Node, Node] = {}
    for node in in_order([root]):
        operands = tuple(made[each] for each in node.operands)
        if node.op is Op.CHECKED and node.detail in dropped:
            made[node] = operands[0]
        else:
            made[node] = node if operands == node.operands else node.with_operands(operands)
    return made[root]


def _passed_on(node: Node, sources: list[Node], masks: dict[Node, Node]) -> list[Node]:
    if node.op is Op.WHERE:
        condition, chosen, other = (masks.get(each, literal(0, "bool")) for each in node.operands)
        return [condition, select(node.operands[0], chosen, other)]
    if node.op is Op.IF_SAME_SHAPE:
        return [Node(node.op, (masks[sources[0]], *node.operands[1:]), "bool", rank=0)]
    if node.op is Op.EXPAND:
        return [expand(spread(masks[sources[0]], sources[0]), node.rank)]
    if node.op is Op.VIEW:
        whole = spread(masks[sources[0]], sources[0])
        return [Node(node.op, (whole,), "bool", node.detail, node.rank)]
    if isinstance(node.detail, Reduce):
        return [reduce("any", spread(masks[sources[0]], sources[0]), *node.detail[1:])]
    return [masks[each] for each in sources]


def _one_flag(mask: Node, result: Node) -> Node:
    # Sweeping the same shape as the result lets the flag share its pass.
    is_total = result.op is mask.op is Op.REDUCE
    return reduce("any", mask.operands[0] if is_total else spread(mask, result))
