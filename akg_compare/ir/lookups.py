"""The rules of lookups, `bincount`, scans and scatters. Their tables are run-time values."""

from akg_compare import dtypes
from akg_compare.errors import DTypeError, OptionError, ShapeError
from akg_compare.ir import aggregates, arithmetic, comparing, selections
from akg_compare.ir.aggregates import Over
from akg_compare.ir.conversions import convert, widen
from akg_compare.ir.faults import MAX_BINS
from akg_compare.ir.nodes import (
    Node,
    checked,
    expand,
    join,
    literal,
    parts,
    position,
    size,
    table,
    together,
)
from akg_compare.ir.ops import Fault, Op
from akg_compare.ir.reductions import REDUCTIONS, reduce, reduction
from akg_compare.ir.shapes.dims import Size
from akg_compare.ir.shapes.rules import normalise_axis
from akg_compare.ir.shapes.views import Reshaped

# A GPU counts into this many bins before it knows how many are needed, and compares with up to
# this many values before it builds a set.
GUESSED_BINS, LISTED_VALUES = 1 << 12, 32
# What a ufunc is on bools, which are taken as 0 and 1.
ON_BOOL = {"add": "bitwise_or", "multiply": "bitwise_and", "not_equal": "bitwise_xor"}
ON_BOOL |= {f"logical_{name}": f"bitwise_{name}" for name in ("and", "or", "xor")}


def isin(x: Node, values: Node, invert: bool = False) -> Node:
    """Return where `x` equals one of the values."""
    values = widen(values) if values.is_weak else values
    return selections.elementwise(lambda given: _is_member(given["x"], values, invert), {"x": x})


def _is_member(x: Node, values: Node, invert: bool) -> Node:
    x = widen(x) if x.is_weak else x
    if x.dtype not in dtypes.COMPLEX:
        found = _is_in_set(x, values)
    elif values.dtype not in dtypes.COMPLEX:
        real, imag = parts(x)
        found = _is_in_set(real, values) & imag.equals(0)
    else:
        # No word holds two float64, so each pair is compared.
        rank = x.rank + values.rank
        found = reduce("any", comparing.equal(expand(x, rank), values), tuple(range(x.rank, rank)))
    return ~found if invert else found


def _is_in_set(x: Node, values: Node) -> Node:
    x = widen(arithmetic.as_number(x))
    if dtypes.itemsize(x.dtype) == 8 and dtypes.is_inexact(values.dtype):
        # `equal` rounds these integers, so several of them may match one value.
        x = x.cast("float64")
    # Values take the dtype of `x`. One that this changes equals no element.
    narrowed = convert(values, x.dtype)
    over = Over(tuple(range(values.rank)), False, comparing.equal(narrowed, values))
    keys = _key(narrowed)
    assert over.where is not None
    bounds = (over.reduce(name, keys) for name in ("_lowest", "_highest"))
    members = together(keys, over.where, position(keys, over.axes), *bounds)
    words = table(reduction("_set", members, f"u{keys.dtype}"))
    return Node(Op.LOOKUP, (words, _key(x)), "bool", "is_member")


def _key(node: Node) -> Node:
    """Return a signed integer that is the same for numbers that are equal."""
    signed = "int64" if dtypes.itemsize(node.dtype) == 8 else "int32"
    if dtypes.itemsize(node.dtype) < 4:
        return node.cast(signed)
    return (node + 0.0 if node.dtype in dtypes.FLOATS else node).bitcast(signed)


def searchsorted(edges: Node, x: Node, side: str = "left") -> Node:
    """Return how many edges come before each element."""
    if side not in ("left", "right"):
        raise OptionError(f"side is {side!r}; use 'left' or 'right'")
    if edges.rank != 1:
        raise ShapeError(f"edges has {edges.rank} axes; give a sorted list or an array of one axis")
    dtype = dtypes.promote(edges.dtype, dtypes.promote(x.dtype))
    if dtype in dtypes.COMPLEX:
        name = "edges" if edges.dtype in dtypes.COMPLEX else "x"
        raise DTypeError(f"{name} is complex, which has no ranges; pass its .real, or its ac.abs")

    def search(each: Node) -> Node:
        keys = widen(arithmetic.as_number(convert(widen(each), dtype)))
        return Node(Op.LOOKUP, (table(edges), keys), "int64", f"search_{side}")

    return selections.elementwise(lambda given: search(given["x"]), {"x": x})


def take(whole: Node, index: Node) -> Node:
    """Return the elements of an array of one axis at these int64 indices."""
    found = [Node(Op.LOOKUP, (table(each), index), each.dtype, "take") for each in parts(whole)]
    return join(*found)


def bits(data: Node, offset: Node, like: Node) -> Node:
    """Return a bitmap in Arrow's order, from a bit on, as a mask of the shape of `like`."""
    return Node(Op.LOOKUP, (table(data), position(like, [0]), offset), "bool", "bit")


def running(name: str, x: Node, axis: int | None = None, widens: bool = False) -> Node:
    """Return a ufunc's running totals, with no axis those of the flattened array.

    If it `widens`, those of integers and bools have 64 bits.
    """
    x = convert(x, dtypes.promote(x.dtype))
    if not x.rank or (axis is None and x.rank > 1):
        x = selections.viewed(x, Reshaped((-1,)))
    axis = normalise_axis(0 if axis is None else axis, x.rank)
    if widens and not dtypes.is_inexact(x.dtype):
        x = convert(x, REDUCTIONS["sum"].dtype(x.dtype))
    return in_order(name, position(x, range(x.rank)), position(x, [axis]), x, None)


def in_order(name: str, target: Node, source: Node, value: Node, base: Node | None) -> Node:
    """Return `base` after each value, combined with the element at `source`, is put at `target`.

    Indices are flat, and a `source` of -1 stores the value itself. With no base it is a scan, and
    `source` is the index along its axis.
    """
    if value.dtype == "bool":
        given, start = convert(value, "uint8"), base and convert(base, "uint8")
        return in_order(ON_BOOL.get(name, name), target, source, given, start).differs(0)
    if value.dtype in dtypes.COMPLEX:
        pairs = zip(parts(value), parts(base) if base else (None, None), strict=True)
        return join(*(in_order(name, target, source, *pair) for pair in pairs))
    words = together(value, target, source)
    node = reduction(f"_{name}_in_order", words, value.dtype, length=base)
    node.rank = (base or words).rank
    return node


def bins_below(length: Size, index: Node, over: Over) -> Node:
    """Return how often each index comes, for a number of bins that the shapes decide."""
    return reduction("_bins", over.padded(index, -1), "int64", length=size(length))


def bincount(x: Node, minlength: Node, where: Node | None = None) -> Node:
    """Return how often each of 0, 1, 2 and so on comes among all the elements."""
    if dtypes.is_inexact(x.dtype):
        fix = "bin it with ac.searchsorted, or convert it with ac.astype"
        raise DTypeError(f"x is {dtypes.promote(x.dtype)}, but bins are whole numbers; {fix}")
    if dtypes.promote(minlength.dtype) not in dtypes.INTEGERS or minlength.rank:
        raise DTypeError("minlength is not one integer; give the fewest bins that the result has")
    return aggregates.aggregate(_bins, x, where=where, minlength=minlength)


def _bins(x: Node, over: Over, minlength: Node) -> Node:
    x = arithmetic.as_number(x)
    signed = "int32" if x.dtype == "int32" or dtypes.itemsize(x.dtype) < 4 else "int64"
    least, most = over.reduce("_lowest", x), over.reduce("_highest", x)

    def is_(op: Op, node: Node, bound: int) -> Node:
        return comparing.compare(op, node, literal(bound, "int64"))

    # The lowest of no elements is above their highest.
    needed = arithmetic.where(least <= most, most.cast("int64") + 1, literal(0, "int64"))
    length = needed.maximum(convert(minlength, "int64"))
    is_negative = is_(Op.LESS, least, 0) | is_(Op.LESS, minlength, 0)
    is_long = is_(Op.GREATER_EQUAL, most, MAX_BINS) | is_(Op.GREATER, minlength, MAX_BINS)
    length = checked(checked(length, is_negative, Fault.NEGATIVE_BIN), is_long, Fault.TOO_MANY_BINS)
    return reduction("_bins", over.padded(x.cast(signed), -1), "int64", length=length)
