"""The rules of the operators that give numbers: NumPy's result dtype, and NumPy's bits."""

import math

from akg_compare import dtypes
from akg_compare.errors import DTypeError, OptionError
from akg_compare.ir.conversions import convert, widen
from akg_compare.ir.nodes import Node, checked, join, literal, parts, select
from akg_compare.ir.ops import Encoding, Fault, Op
from akg_compare.ir.scalars import encoded

_ON_BOOL = {Op.ADD: Op.OR, Op.MAXIMUM: Op.OR, Op.MULTIPLY: Op.AND, Op.MINIMUM: Op.AND}


def promoted(*operands: Node) -> tuple[str, list[Node]]:
    """Return the operands' common dtype, and each of them rounded to it and ready to compute."""
    dtype = dtypes.promote(*(each.dtype for each in operands))
    return dtype, [widen(convert(each, dtype)) for each in operands]


def as_number(node: Node) -> Node:
    """Return a bool as 0 or 1, and anything else as it is."""
    return node.cast("uint8") if node.dtype == "bool" else node


def unwidened(node: Node) -> Node:
    """Return the narrower integers that these were made of, of which a vector holds more."""
    if node.op is Op.CAST and {node.dtype, node.operands[0].dtype} <= {*dtypes.INTEGERS}:
        (low, high), (least, most) = (dtypes.integer_range(n.dtype) for n in (*node.operands, node))
        if least <= low and high <= most:
            return unwidened(node.operands[0])
    return node


def combine(op: Op, left: Node, right: Node) -> Node:
    """Return `add`, `subtract`, `multiply`, `maximum` or `minimum`."""
    dtype, (left, right) = promoted(left, right)
    if dtype == "bool":
        if op is Op.SUBTRACT:
            raise DTypeError("subtract does not take two bool operands; use ac.logical_xor or ^")
        return left.apply(_ON_BOOL[op], right)
    if op in (Op.MAXIMUM, Op.MINIMUM) and unwidened(left).dtype == unwidened(right).dtype:
        left, right = unwidened(left), unwidened(right)
    if dtype not in dtypes.COMPLEX:
        return left.apply(op, right).cast(dtype)
    (a, b), (c, d) = parts(left), parts(right)
    if op is Op.MULTIPLY:
        # NumPy fuses exactly these two products.
        return join(a.apply(Op.FMA, c, -(b * d)), a.apply(Op.FMA, d, b * c))
    if op in (Op.ADD, Op.SUBTRACT):
        return join(a.apply(op, c), b.apply(op, d))
    wins = compare_complex(Op.GREATER_EQUAL if op is Op.MAXIMUM else Op.LESS_EQUAL, left, right)
    keep = wins | a.apply(Op.ISNAN) | b.apply(Op.ISNAN)
    return join(select(keep, a, c), select(keep, b, d))


def compare_complex(op: Op, left: Node, right: Node) -> Node:
    """Order by real part, then by imaginary part. A NaN anywhere is in no order."""
    (a, b), (c, d) = parts(left), parts(right)
    if op is Op.NOT_EQUAL:
        return a.differs(c) | b.differs(d)
    by_imag = a.equals(c) & b.apply(op, d)
    if op is Op.EQUAL:
        return by_imag
    by_real = a.apply(Op(op.removesuffix("_equal")), c)
    return (by_real & ~(b.apply(Op.ISNAN) | d.apply(Op.ISNAN))) | by_imag


def divide(left: Node, right: Node, rounding_mode: str | None = None) -> Node:
    """Return the quotient: true, or rounded towards zero or downwards."""
    if rounding_mode not in (None, "trunc", "floor"):
        raise OptionError(f"rounding_mode is {rounding_mode!r}; use None, 'trunc' or 'floor'")
    dtype = dtypes.promote(left.dtype, right.dtype)
    if not dtypes.is_inexact(dtype):
        dtype = "float64" if rounding_mode is None else "int8" if dtype == "bool" else dtype
    left, right = widen(convert(left, dtype)), widen(convert(right, dtype))
    if dtype in dtypes.INTEGERS:
        return _divide_integers(left, right, floor=rounding_mode == "floor")
    if dtype in dtypes.COMPLEX:
        if rounding_mode is not None:
            raise DTypeError("a complex quotient cannot be rounded; leave rounding_mode as None")
        return _divide_complex(left, right)
    if rounding_mode == "floor":
        return _floor_divide_floats(left, right).cast(dtype)
    quotient = (left / right).cast(dtype)
    return quotient if rounding_mode is None else widen(quotient).apply(Op.TRUNC).cast(dtype)


def _divide_integers(left: Node, right: Node, floor: bool) -> Node:
    is_zero = right.equals(0)
    if left.dtype in dtypes.UNSIGNED:
        quotient = left / select(is_zero, 1, right)
    else:
        # The machine traps on zero, and on the lowest value over -1.
        is_minus_one = right.equals(-1)
        quotient = select(is_minus_one, -left, left / select(is_zero | is_minus_one, 1, right))
        if floor:
            rounded_up = (quotient * right).differs(left) & ((left ^ right) < 0)
            quotient = quotient - rounded_up.cast(left.dtype)
    return checked(quotient, is_zero, Fault.DIVISION_BY_ZERO)


def _floor_divide_floats(left: Node, right: Node) -> Node:
    """Floor the exact quotient, which `floor(left / right)` misses when the division rounds up."""
    rest = left.apply(Op.FMOD, right)
    whole = (left - rest) / right
    whole = select(rest.differs(0) & ((rest < 0) ^ (right < 0)), whole - 1, whole)
    below = whole.apply(Op.FLOOR)
    nearest = select(whole - below > 0.5, below + 1, below)
    quotient = left / right
    signed_zero = literal(0, left.dtype).apply(Op.COPYSIGN, quotient)
    return select(right.equals(0), quotient, select(whole.equals(0), signed_zero, nearest))


def _divide_complex(left: Node, right: Node) -> Node:
    """Smith's method, which scales by the divisor's larger part so as not to overflow."""
    (a, b), (c, d) = parts(left), parts(right)
    by_real = abs(c) >= abs(d)
    large, small = select(by_real, c, d), select(by_real, d, c)
    ratio = small / large
    scale = literal(1, a.dtype) / (large + small * ratio)
    real = select(by_real, a + b * ratio, a * ratio + b) * scale
    imag = select(by_real, b - a * ratio, b * ratio - a) * scale
    by_zero = c.equals(0) & d.equals(0)
    return join(select(by_zero, a / abs(c), real), select(by_zero, b / abs(d), imag))


def negative(node: Node) -> Node:
    """Return the negation. Integers wrap."""
    dtype, (value,) = promoted(node)
    if dtype == "bool":
        raise DTypeError("negative does not take a bool operand; use ac.logical_not or ~")
    return join(*(-part for part in parts(value))).cast(dtype)


def absolute(node: Node) -> Node:
    """Return the magnitude. The lowest signed integer stays as it is."""
    dtype, (value,) = promoted(node)
    if dtype in dtypes.SIGNED:
        return select(value < 0, -value, value)
    if dtype not in dtypes.COMPLEX:
        return abs(value).cast(dtype) if dtype in dtypes.FLOATS else value
    real, imag = map(abs, parts(value))
    large, small = real.maximum(imag), real.minimum(imag)
    ratio = select(large.equals(0), 0, small / large)
    length = ratio.apply(Op.FMA, ratio, 1).apply(Op.SQRT) * large
    return select(real.equals(math.inf) | imag.equals(math.inf), math.inf, length)


def clip(node: Node, low: Node | None = None, high: Node | None = None) -> Node:
    """Return `minimum(maximum(node, low), high)`. A bound of None is no bound."""
    node = widen(node) if node.is_weak else node
    dtype = dtypes.promote(*(each.dtype for each in (node, low, high) if each is not None))
    result = convert(node, dtype)
    for op, bound in ((Op.MAXIMUM, low), (Op.MINIMUM, high)):
        if bound is not None:
            if bound.dtype == "weak_int" and dtype in dtypes.INTEGERS:
                bound = encoded(bound, Encoding("lower" if op is Op.MAXIMUM else "upper", dtype))
            result = combine(op, result, convert(bound, dtype))
    return result


def where(mask: Node, chosen: Node, other: Node) -> Node:
    """Return `chosen` where `mask` is true and `other` elsewhere."""
    dtype = dtypes.promote(chosen.dtype, other.dtype)
    mask = convert(mask, "bool")
    branches = zip(parts(convert(chosen, dtype)), parts(convert(other, dtype)), strict=True)
    # Unlike `select`, a `where` node hides a zero divisor in the branch that is not taken.
    picked = [Node(Op.WHERE, (mask, *pair), pair[0].dtype) for pair in branches]
    return join(*picked)


def logical(op: Op, *operands: Node) -> Node:
    """Return `and`, `or`, `xor` or `not` of the operands' truth values."""
    first, *rest = (convert(each, "bool") for each in operands)
    return first.apply(op, *rest)


def bitwise(op: Op, *operands: Node) -> Node:
    """Return `and`, `or`, `xor` or `not` of the bits of bools and integers."""
    dtype, (first, *rest) = promoted(*operands)
    if dtypes.is_inexact(dtype):
        raise DTypeError(
            f"& | ^ and ~ take masks and integers, but these operands meet in {dtype}; they bind "
            "tighter than comparisons, so write (x > 0) & (x < 1), or use ac.logical_and"
        )
    return first.apply(op, *rest)
