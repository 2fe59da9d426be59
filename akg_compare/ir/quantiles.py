"""The rules of `median` and `quantile`: NumPy's arithmetic round the elements at some ranks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from akg_compare import dtypes
from akg_compare.errors import DTypeError, OptionError, ShapeError
from akg_compare.ir import aggregates, arithmetic, selections
from akg_compare.ir.aggregates import AxisOption, Over
from akg_compare.ir.conversions import convert, widen
from akg_compare.ir.nodes import (
    Node,
    blank,
    checked,
    expand,
    literal,
    position,
    select,
    spread,
    view,
)
from akg_compare.ir.ops import Encoding, Fault, Op
from akg_compare.ir.ranks import keys_of, ranked, values_of
from akg_compare.ir.reductions import highest, reduce
from akg_compare.ir.scalars import encoded
from akg_compare.ir.shapes.rules import normalise_axes
from akg_compare.ir.shapes.views import WHOLE, Indexed, Reshaped, Slice

ROUNDINGS = {"lower": Op.FLOOR, "higher": Op.CEIL, "nearest": Op.RINT}
METHODS = ("linear", *ROUNDINGS, "midpoint")


class Lines(NamedTuple):
    """The elements that make each result. A line's totals keep their axes until `dropped`."""

    values: Node
    over: Over
    keepdims: bool
    # The mask that was given, before NaN was left out too.
    where: Node | None
    # Whether a NaN may be among the elements, and makes the result NaN.
    spreads_nan: bool
    # Whether the values are the ticks of times, whose NaN is the lowest integer.
    are_times: bool

    @property
    def last(self) -> Node:
        """The highest rank of each line, which is -1 if `where` leaves it no element."""
        name = "_length" if self.over.where is None else "count"
        return self.over.reduce(name, spread(literal(1, "bool"), self.values)) - 1

    def dropped(self, node: Node, listed: int | Slice = WHOLE) -> Node:
        """Drop the axes that are reduced, and index the one in front that lists ranks, if any."""
        rank, gone = self.values.rank, () if self.keepdims else self.over.axes
        own = (0 if axis in gone else WHOLE for axis in range(rank))
        return view(node, Indexed((*[listed] * (node.rank - rank), *own)))

    def at(self, rank_of: Callable[[Node, Node], Node], q: Node, count: int) -> list[Node]:
        """Return one or two elements for each `q`, at `rank_of(q, 0)` and at `rank_of(q, 1)`.

        They are NaN for a line that has a NaN, or no element.
        """
        # A NaN sorts last, so the last rank ends the list.
        if is_listed := bool(q.rank):
            q = view(spread(expand(q, 2), blank((count,))), Reshaped((-1,))) if count > 1 else q
            end = convert(spread(literal(math.inf, "float64"), blank((1,))), q.dtype)
            q = selections.joined([q, end], 0)
        else:
            q = spread(q, blank((count + self.spreads_nan,)))
        slot = position(q := expand(q, self.values.rank + 1), [0])
        is_end = widen(q) > 1 if is_listed else slot >= count
        ranks = select(is_end, self.last, rank_of(q, slot & 1).minimum(self.last))
        keys = keys_of(self.values - 1 if self.are_times else self.values)
        found = ranked(self.over.padded(keys, highest(keys.dtype)), ranks, self.over.axes)
        parts = (Slice(n, None if n else -1, count) if is_listed else n for n in range(count))
        picked = [self.dropped(found, each) for each in parts]
        if self.spreads_nan:
            top = self.dropped(found, -1)
            picked = [select(top.equals(highest(keys.dtype)), top, each) for each in picked]
        values = [values_of(each, self.values.dtype) for each in picked]
        return [each + 1 if self.are_times else each for each in values]

    def finished(self, result: Node) -> Node:
        """Integers have no NaN to stand for a line that `where` leaves empty."""
        if self.over.where is None or self.are_times or self.values.dtype in dtypes.FLOATS:
            return result
        is_empty = self.dropped(self.last < 0)
        if result.dtype not in dtypes.FLOATS:
            return checked(result, is_empty, Fault.EMPTY)
        return convert(select(is_empty, math.nan, widen(result)), result.dtype)


def of_lines(
    rule: Callable[..., Node],
    node: Node,
    *q: Node,
    axis: AxisOption = None,
    keepdims: bool = False,
    where: Node | None = None,
    skips_nan: bool = False,
    are_times: bool = False,
    if_empty: Fault | None = Fault.EMPTY,
    **options: object,
) -> Node:
    """Apply `rule(lines, *q)`. `if_empty` is the fault of a selection that has no rows."""
    if "complex" in node.dtype:
        raise DTypeError("x is complex, which has no quantiles; pass its .real, or its ac.abs")
    if any("complex" in each.dtype for each in q):
        raise DTypeError("q is complex; give a share from 0 to 1")
    if any(each.rank > 1 for each in q):
        raise ShapeError(f"q has {q[0].rank} axes; give a number, or a list of them")

    def apply(values: Node, over: Over) -> Node:
        keeps = bool(over.keepdims and over.axes)
        if not over.axes:
            # Each element is a line.
            kept = over.where and expand(spread(over.where, values), values.rank + 1)
            values, over = expand(values, values.rank + 1), Over((values.rank,), False, kept)
        given, has_nan = over.where, are_times or values.dtype in dtypes.FLOATS
        if skips_nan and has_nan:
            kept = ~widen(values).apply(Op.ISNAN)
            over = over._replace(where=kept if given is None else given & kept)
        over = over._replace(keepdims=True)
        lines = Lines(values, over, keeps, given, has_nan and not skips_nan, are_times)
        return lines.finished(rule(lines, *q, **options))

    found, axes = selections.as_selection(node), normalise_axes(axis, node.rank)
    if found and any(each.rank for each in q) and (keepdims or 0 not in axes):
        # `aggregate` could not put the selection's axis back behind that of `q`.
        node = spread(node, node)
    result = aggregates.aggregate(apply, node, axis, keepdims, where)
    if not (found and if_empty and (0 in axes or if_empty is not Fault.EMPTY)):
        return result
    return checked(result, ~reduce("any", found.mask), if_empty)


def middles(lines: Lines, count: int) -> list[Node]:
    """Return the lower middle element, and then the upper, which may be the same one."""
    return lines.at(lambda _, n: (lines.last + n).apply(Op.SHIFT_RIGHT, 1), blank(()), count)


def _median(lines: Lines, doubles_below: int = 0) -> Node:
    """NumPy's `nanmedian` adds even a lone middle to itself, in its own dtype, on a short axis."""
    (low, high), dtype = middles(lines, 2), lines.values.dtype
    if lines.are_times:
        # Half the sum, towards zero. The sum itself may wrap round.
        floor = (low & high) + (low ^ high).apply(Op.SHIFT_RIGHT, 1)
        return floor + select(floor < 0, (low ^ high) & 1, 0)
    if dtype not in dtypes.FLOATS:
        return (low.cast("float64") + high.cast("float64")) / 2
    is_lone = lines.dropped((lines.last & 1).equals(0))
    mean = select(is_lone, widen(low), (widen(low) + widen(high)) / 2)
    if doubles_below:
        doubled = widen(arithmetic.combine(Op.ADD, low, high)) / 2
        last = lines._replace(over=lines.over._replace(where=lines.where)).last
        mean = select(lines.dropped(last + 1 < doubles_below), doubled, mean)
    return convert(mean, dtype)


def shares(q: Node) -> tuple[Node, Node]:
    """Return `q` as floats, and a rank of 0 that raises unless all of them are from 0 to 1."""
    zero = literal(0, "int64")
    if q.is_weak:
        return encoded(q, Encoding("share", "float64")), zero
    q = q if q.dtype in dtypes.FLOATS else q.cast("float64")
    is_bad = ~((widen(q) >= 0) & (widen(q) <= 1))
    return q, checked(zero, reduce("any", is_bad) if q.rank else is_bad, Fault.BAD_QUANTILE)


def _rounded(lines: Lines, dtype: str, overflows: bool, index: Node) -> Node:
    """Round an index to the dtype of `q`, unless that is float16 and cannot count so far."""
    near = widen(convert(index, dtype))
    if overflows or dtype != "float16":
        return near
    fits = near.maximum(widen(convert(lines.last, dtype))) < math.inf
    return select(fits, near, index.cast(near.dtype))


def virtual_index(lines: Lines, q: Node, overflows: bool = False) -> Node:
    """Return the rank of each `q` as a float, rounded to its dtype, along an axis in front."""
    rounded = functools.partial(_rounded, lines, q.dtype, overflows)
    return rounded(rounded(lines.last) * widen(expand(q, lines.last.rank + 1)))


def _as_rank(whole: Node, zero: Node) -> Node:
    """Return a whole float as an integer. One that is NaN or infinite is the last rank."""
    return select(abs(whole) < 2.0**62, whole, 2.0**62).cast("int64").maximum(zero)


def nearby(lines: Lines, q: Node, zero: Node, *roundings: Op) -> list[Node]:
    """Return the elements at the virtual index, rounded in one way or in each of two."""

    def rank_of(each: Node, is_second: Node) -> Node:
        first, *rest = map(virtual_index(lines, each).apply, roundings)
        return _as_rank(select(is_second > 0, rest[0], first) if rest else first, zero)

    return lines.at(rank_of, q, len(roundings))


def _quantile(
    lines: Lines, q: Node, method: str = "linear", is_weak: bool = False, overflows: bool = False
) -> Node:
    """Python's own number for `q` is weak, and leaves the dtype of floats as it is.

    With `overflows`, an index or a weight that is too large for float16 is infinite, as in NumPy.
    """
    if method not in METHODS:
        raise OptionError(f"method is {method!r}; use one of {', '.join(map(repr, METHODS))}")
    # Whole numbers, which are 0 or 1, need no interpolation.
    method = "lower" if method == "linear" and not dtypes.is_inexact(q.dtype) else method
    is_weak = (is_weak or q.is_weak) and "bool" not in q.dtype
    q, zero = shares(q)
    if op := ROUNDINGS.get(method):
        return nearby(lines, q, zero, op)[0]
    if lines.values.dtype == "bool":
        fix = "use method='lower', 'higher' or 'nearest', or convert it with ac.astype"
        raise DTypeError(f"x is bool, which has nothing between two values; {fix}")

    rounded = functools.partial(_rounded, lines, q.dtype, overflows)

    def index_of(each: Node) -> tuple[Node, Node, Node]:
        """Return the virtual index, its floor, and whether it is the last."""
        index = virtual_index(lines, each, overflows)
        if method == "midpoint":
            index = rounded(rounded(index.apply(Op.FLOOR) + index.apply(Op.CEIL)) * 0.5)
        return index, index.apply(Op.FLOOR), index >= rounded(lines.last)

    def rank_of(each: Node, is_upper: Node) -> Node:
        _, floor, is_last = index_of(each)
        whole = select(is_upper > 0, rounded(floor + 1), floor)
        return _as_rank(select(is_last, math.inf, whole), zero)

    (low, high), (index, floor, is_last) = lines.at(rank_of, q, 2), index_of(q)
    if method == "midpoint":
        weight = select((index - floor).equals(0), 0, literal(0.5, index.dtype))
    else:
        # NumPy counts the last element as -1. The gap is 0 there, so only an infinite weight shows.
        weight = rounded(select(is_last, index + 1 if overflows else 1, index - floor))
    weight, rest = (lines.dropped(n, WHOLE if q.rank else 0) for n in (weight, rounded(weight - 1)))
    # It goes from the nearer end, by a part of a gap that has the elements' own dtype.
    dtype, is_high = dtypes.promote(low.dtype, "weak_float" if is_weak else q.dtype), weight >= 0.5
    part = convert(select(is_high, rest, weight), dtype)
    step = arithmetic.combine(Op.MULTIPLY, arithmetic.combine(Op.SUBTRACT, high, low), part)
    step = convert(step, "int64") if lines.are_times else step
    return arithmetic.combine(Op.ADD, arithmetic.where(is_high, high, low), step)


median = functools.partial(of_lines, _median)
quantile = functools.partial(of_lines, _quantile)
