"""The rules of the operators that reduce: `where=`, NumPy's dtypes, and a selected operand."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from akg_compare import dtypes
from akg_compare.errors import DTypeError, ShapeError
from akg_compare.ir import arithmetic, comparing, selections
from akg_compare.ir.conversions import convert, widen
from akg_compare.ir.nodes import (
    Node,
    checked,
    expand,
    fitting,
    in_order,
    join,
    literal,
    parts,
    position,
    select,
    spread,
    together,
)
from akg_compare.ir.ops import Fault, Op, Reduce
from akg_compare.ir.reductions import (
    REDUCTIONS,
    Form,
    compensated_sum,
    highest,
    lowest,
    reduce,
    reduction,
)
from akg_compare.ir.shapes.rules import normalise_axes


class Over(NamedTuple):
    """The elements that make each total: those along `axes`, and if given only `where` it holds."""

    axes: tuple[int, ...]
    keepdims: bool
    where: Node | None = None

    def padded(self, node: Node, identity: float) -> Node:
        """Return `node` with this in place of each element that is left out, and of its faults."""
        if self.where is None:
            return node
        return Node(Op.WHERE, (self.where, node, literal(identity, node.dtype)), node.dtype)

    def reduce(self, name: str, node: Node) -> Node:
        identity = REDUCTIONS[name].identity(node.dtype)
        return reduce(name, self.padded(node, identity), self.axes, self.keepdims)

    def unless_empty(self, total: Node, like: Node) -> Node:
        """Return totals that raise if `where` left one of them no elements."""
        if self.where is None:
            return total
        has_some = self.reduce("any", spread(literal(1, "bool"), like))
        return checked(total, ~has_some, Fault.EMPTY)


_AROUND_GAPS = (Op.TUPLE, Op.WHERE, Op.CAST, Op.ADD, Op.MULTIPLY)
Rule = Callable[..., Node]
AxisOption = int | Sequence[int] | None


def aggregate(
    rule: Rule,
    node: Node,
    axis: AxisOption = None,
    keepdims: bool = False,
    where: Node | None = None,
    **rest: Node,
) -> Node:
    """Apply `rule(node, over)`. A selection only leaves rows out, and is never copied."""
    axes = normalise_axes(axis, node.rank)
    given = {"x": widen(node) if node.is_weak else node}
    given |= {} if where is None else {"where": selections.checked_mask(where, "where")}
    found = selections.on_all_rows(given) if selections.as_selection(node) else None
    # One kept axis of size 1 stands for all of the mask's, so it is put back afterwards.
    if found and keepdims and 0 in axes and found[1].mask.rank > 1:
        if axes == tuple(range(len(axes))):
            ones = expand(Node(Op.RANGE, (), "int64", 1, rank=1), node.rank)
            totals = aggregate(rule, node, axes, False, where, **rest)
            return join(*[spread(part, ones) for part in parts(totals)])
        found = None
    node, where = map((found[0] if found else given).get, ("x", "where"))  # type: ignore[assignment]
    if where is not None:
        node = fitting(node, where, "where")
    if not found:
        return rule(node, Over(axes, keepdims, where), **rest)
    rows, mask = found[1], found[1].mask
    trailing = tuple(axis + mask.rank - 1 for axis in axes if axis)
    if 0 not in axes:
        return selections.filter(rule(node, Over(trailing, keepdims, where), **rest), mask)
    where = rows.spread_mask if where is None else rows.narrowed(where)
    return rule(node, Over((*range(mask.rank), *trailing), keepdims, where), **rest)


def plain(name: str, node: Node, axis: AxisOption = None, keepdims: bool = False) -> Node:
    """Return a row of the table that needs no rule of its own."""
    row = REDUCTIONS[name]
    if row.form is not Form.TOTALS:
        return reduce(name, node)

    def rule(each: Node, over: Over) -> Node:
        return over.reduce(name, convert(each, "bool") if row.takes_mask else each)

    return aggregate(rule, node, axis, keepdims)


def total(node: Node, over: Over) -> Node:
    """Return `sum`."""
    if not dtypes.is_inexact(node.dtype):
        return over.reduce("sum", node)
    dtype = dtypes.part_of(node.dtype)
    wide = "float32" if dtype == "float32" else "float64"
    return join(*[convert(_real_sum(part, over, wide), dtype) for part in parts(node)])


def mean(node: Node, over: Over) -> Node:
    """Return `mean`, rounded once from float64."""
    count = _count(node, over)
    if dtypes.is_inexact(node.dtype):
        dtype, sums = dtypes.part_of(node.dtype), [_real_sum(part, over) for part in parts(node)]
    elif dtypes.itemsize(node.dtype) <= 2:
        # A mask is counted in narrow lanes.
        name = "count" if node.dtype == "bool" else "sum"
        dtype, sums = "float64", [over.reduce(name, node).cast("float64")]
    else:
        dtype, sums = "float64", [_real_sum(node.cast("float64"), over)]
    if len(sums) > 1:
        # NumPy's complex division makes a part NaN if the other is not finite.
        sums = [sums[0] + sums[1] * 0, sums[1] - sums[0] * 0]
    return join(*[convert(each / count, dtype) for each in sums])


def _count(node: Node, over: Over) -> Node:
    """Return how many elements make each total, as a float64."""
    return over.reduce("count", spread(literal(1, "bool"), node)).cast("float64")


def variance(is_root: bool, is_strict: bool, node: Node, over: Over, lost: Node) -> Node:
    """Return `var` or `std`, in float64 and two passes. `lost` is the degrees of freedom given up.

    With none left NumPy divides by zero, or if `is_strict` gives NaN.
    """
    dtype = dtypes.part_of(node.dtype) if dtypes.is_inexact(node.dtype) else "float64"
    summed, free = _deviations(node, over), _count(node, over) - lost
    result = select(free > 0, summed / free, math.nan) if is_strict else summed / free.maximum(0)
    return convert(result.apply(Op.SQRT) if is_root else result, dtype)


def _deviations(node: Node, over: Over) -> Node:
    """Return the sum of squared distances from the mean."""
    # A total of everything broadcasts as it is, and is then the very one that `mean` takes.
    wide = over._replace(keepdims=over.keepdims or len(over.axes) < node.rank)
    squares = []
    for part in parts(node if dtypes.is_inexact(node.dtype) else node.cast("float64")):
        centre = _real_sum(part, wide) / _count(node, wide)
        gap = widen(part).cast("float64") - centre
        squares.append(gap * gap)
    added = functools.reduce(Node.__add__, squares)
    if not dtypes.is_inexact(node.dtype) or dtypes.part_of(node.dtype) == "float64":
        return _real_sum(added, over)
    return reduction("_sum_in_float64", over.padded(added, 0), "float64", *over[:2])


def as_deviations(total: Node) -> tuple[Node, Over] | None:
    """Return what a node is the `_deviations` of, if it is that step of a variance."""
    if not (isinstance(how := total.detail, Reduce) and how.name.startswith("_sum")):
        return None
    node, where = total, None
    while node.operands and (node is total or node.op in _AROUND_GAPS):
        where = node.operands[0] if node.op is Op.WHERE else where
        node = node.operands[node.op is Op.WHERE]
    if node.op is not Op.SUBTRACT or node.operands[1].op is not Op.DIVIDE:
        return None
    over, centre = Over(how.axes, how.keepdims, where), node.operands[1]
    # The count of the mean has the operand, as it was given, for its shape.
    given = [each.operands[1] for each in in_order(centre.operands[1:]) if each.op is Op.SPREAD]
    is_found = given and selections.are_same(_deviations(given[-1], over), total)
    return (given[-1], over) if is_found else None


def _real_sum(node: Node, over: Over, dtype: str = "float64") -> Node:
    values = over.padded(widen(node), 0).cast("float64")
    if node.dtype != "float64":
        return reduction("_sum_in_float64", values, dtype, over.axes, over.keepdims)
    return compensated_sum(values, dtype, over.axes, over.keepdims)


def extreme(op: Op, node: Node, over: Over, initial: Node | None = None) -> Node:
    """Return `max` or `min`. Complex numbers go by their real part, then their imaginary part."""
    if initial is not None and initial.rank:
        raise ShapeError("initial is an array; give one number, and apply ac.maximum for more")
    needs_elements = initial is None and over.where is None
    name = _EXTREMES[op][needs_elements]
    if node.dtype in dtypes.COMPLEX:
        is_chosen = over._replace(where=_is_extreme(op, node, over))
        best = join(*(is_chosen.reduce(name, part) for part in parts(node)))
    else:
        best = over.reduce(name, widen(node))
    if initial is None:
        return convert(over.unless_empty(best, node), node.dtype)
    return convert(arithmetic.combine(op, best, widen(fitted(initial, node.dtype))), node.dtype)


def fitted(initial: Node, dtype: str) -> Node:
    """Return a scalar as a dtype. As in NumPy, it may lose a fraction, but must not wrap."""
    if "complex" in initial.dtype and dtype not in dtypes.COMPLEX:
        raise DTypeError(f"initial is complex, but x is {dtype}; give a real number")
    made = convert(initial, dtype)
    if dtype not in dtypes.INTEGERS or initial.dtype in (dtype, "weak_int", "weak_bool"):
        return made
    whole = widen(initial).apply(Op.TRUNC) if dtypes.is_inexact(initial.dtype) else initial
    return checked(made, comparing.not_equal(made, whole), Fault.SCALAR_OVERFLOW)


_EXTREMES = {Op.MAXIMUM: ("_highest", "max"), Op.MINIMUM: ("_lowest", "min")}


def place(op: Op, node: Node, over: Over) -> Node:
    """Return `argmax` or `argmin`."""
    if node.dtype == "bool":
        find = functools.partial(_first_or_zero, node if op is Op.MAXIMUM else ~node)
    elif node.dtype in dtypes.COMPLEX:
        find = functools.partial(_best, _is_extreme(op, node, over).cast("int32"))
    else:
        find = functools.partial(_best, _key(op, widen(node)))
    return over.unless_empty(_among_kept(find, node, over), node)


def first(node: Node, over: Over) -> Node:
    """Return the lowest index at which `node` is not zero, or -1."""
    find = functools.partial(_first, convert(node, "bool"))
    found = _among_kept(find, node, over)
    return found if over.where is None else select(find(over) < 0, -1, found)


def _best(key: Node, over: Over) -> Node:
    words = together(over.padded(key, lowest(key.dtype)), position(key, over.axes))
    return reduction("argmax", words, "int64", over.axes, over.keepdims)


def _first_or_zero(mask: Node, over: Over) -> Node:
    """Nothing beats a True, so a mask need not be read past its first."""
    return _first(mask, over, "_first_of_some").maximum(0)


def _first(mask: Node, over: Over, name: str = "first") -> Node:
    index = position(mask, over.axes)
    words = together(select(over.padded(mask, 0), index, -1), index)
    return reduction(name, words, "int64", over.axes, over.keepdims)


def _among_kept(find: Callable[[Over], Node], like: Node, over: Over) -> Node:
    """Return an index as a selection counts it: by the elements before it that were kept."""
    if over.where is None:
        return find(over)
    found, index = find(over._replace(keepdims=True)), position(like, over.axes)
    return reduce("count", over.where & (index < found), over.axes, over.keepdims)


def _key(op: Op, node: Node) -> Node:
    """Return a signed integer that is highest for the best element, and the same for equal ones."""
    signed = "int64" if dtypes.itemsize(node.dtype) == 8 else "int32"
    if node.dtype in dtypes.FLOATS:
        bits = (node if op is Op.MAXIMUM else -node).bitcast(signed)
        ordered = select(bits < 0, literal(lowest(signed), signed) - bits, bits)
        return select(node.apply(Op.ISNAN), highest(signed), ordered)
    key = node.bitcast(signed) ^ lowest(signed) if node.dtype == f"u{signed}" else node.cast(signed)
    return key if op is Op.MAXIMUM else ~key


def _is_extreme(op: Op, node: Node, over: Over) -> Node:
    """Return where each total's complex number is: the first with a NaN, or else the first best."""
    wide, name = over._replace(keepdims=True), _EXTREMES[op][False]
    real, imag = parts(node)
    is_best = real.equals(wide.reduce(name, real))
    is_best &= imag.equals(wide._replace(where=over.padded(is_best, 0)).reduce(name, imag))
    key = select(comparing.isnan(node), 2, is_best.cast("int32"))
    # Unlike `argmax`, this takes an axis with no elements.
    index = _first(key.equals(wide.reduce("_highest", key)), wide)
    return position(node, over.axes).equals(index)


def one_axis(rule: Rule, node: Node, axis: AxisOption = None, keepdims: bool = False) -> Node:
    """Apply a rule that gives an index: along one axis, or into the flattened operand."""
    if isinstance(axis, tuple | list):
        raise DTypeError(f"axis is {axis}, but an index runs along one axis; give that, or None")
    return aggregate(rule, node, axis, keepdims)
