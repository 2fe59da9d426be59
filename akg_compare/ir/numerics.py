"""The rules of the exact arithmetic that only NumPy's spellings reach: remainders, shifts, powers,
roots, rounding and signs."""

import functools

from akg_compare import dtypes
from akg_compare.errors import DTypeError
from akg_compare.ir import arithmetic, comparing
from akg_compare.ir.conversions import convert, widen
from akg_compare.ir.nodes import Node, checked, constant, join, literal, parts, select, spread
from akg_compare.ir.ops import Fault, Op


def _real(name: str, *operands: Node, is_inexact: bool = False) -> tuple[str, list[Node]]:
    """Return the dtype of NumPy's loop, which is never bool, and the operands ready for it."""
    types = [each.dtype for each in operands]
    dtype = dtypes.promote(*types)
    if dtype in dtypes.COMPLEX:
        raise DTypeError(f"{name} is traced for real numbers only; pass .real, .imag or abs(z)")
    if is_inexact and not dtypes.is_inexact(dtype):
        strong = [each for each in types if each not in dtypes.WEAK_DEFAULT]
        dtype = dtypes.promote(*(strong or [dtype]), "float16")
    dtype = "int8" if dtype == "bool" else dtype
    return dtype, [widen(convert(each, dtype)) for each in operands]


def remainder(left: Node, right: Node, has_sign_of_left: bool = False) -> Node:
    """Return `%`, which has the divisor's sign, or else `fmod`."""
    known = right.detail if right.op is Op.CONSTANT and right.dtype == "weak_int" else 0
    dtype, (left, right) = _real("%", left, right)
    if dtype in dtypes.FLOATS:
        rest = left.apply(Op.FMOD, right)
        if not has_sign_of_left:
            moved = select((rest < 0) ^ (right < 0), rest + right, rest)
            rest = select(rest.equals(0), literal(0, rest.dtype).apply(Op.COPYSIGN, right), moved)
        return rest.cast(dtype)
    assert isinstance(known, int)
    if known > 0 and known.bit_count() == 1 and not has_sign_of_left:
        return left & (right - 1)
    quotient = arithmetic.divide(left, right, "trunc" if has_sign_of_left else "floor")
    # A divisor that is written in the function needs no check.
    return left - (quotient.operands[0] if known else quotient) * right


def shift(op: Op, left: Node, right: Node) -> Node:
    """Return `<<` or `>>`. A count that is negative, or the width or more, shifts all bits out."""
    dtype, (left, right) = _real("a shift", left, right)
    if dtype in dtypes.FLOATS:
        cause = f"<< and >> take integers, but these operands meet in {dtype}"
        raise DTypeError(f"{cause}; convert them to one integer dtype")
    unsigned, last = f"u{dtype.removeprefix('u')}", 8 * dtypes.itemsize(dtype) - 1
    count = right.bitcast(unsigned)
    shifted = left.apply(op, count.minimum(last).bitcast(dtype))
    keeps_sign = op is Op.SHIFT_RIGHT and dtype in dtypes.SIGNED
    return shifted if keeps_sign else select(count > last, 0, shifted)


def square(node: Node) -> Node:
    node = node.cast("int8") if node.dtype == "bool" else node
    return arithmetic.combine(Op.MULTIPLY, node, node)


def plain_product(left: Node, right: Node) -> Node:
    """Return a complex product in which, unlike in an array's, no step is fused."""
    (a, b), (c, d) = map(parts, arithmetic.promoted(left, right)[1])
    return join(a * c - b * d, a * d + b * c)


def power(base: Node, exponent: Node) -> Node:
    """Return a whole power of integers, by squaring. It wraps, as NumPy's does."""
    known = exponent.detail if exponent.op is Op.CONSTANT else None
    dtype, (factor, count) = _real("**", base, exponent)
    result = literal(1, dtype)
    if isinstance(known, int) and known >= 0:
        chosen = [bit for bit in range(known.bit_length()) if known >> bit & 1]
        squares = [factor]
        while len(squares) < known.bit_length():
            squares.append(squares[-1] * squares[-1])
        taken = [squares[bit] for bit in chosen] or [spread(result, factor)]
        # The exponent's own node raises if it does not fit the dtype.
        return spread(functools.reduce(Node.__mul__, taken), count)
    if base.op is Op.CONSTANT and base.detail == 2:
        result = shift(Op.SHIFT_LEFT, result, count)
    else:
        for bit in range(8 * dtypes.itemsize(dtype) - (dtype in dtypes.SIGNED)):
            result = result * select((count & (1 << bit)).differs(0), factor, 1)
            factor = factor * factor
    return checked(result, count < 0, Fault.NEGATIVE_POWER) if dtype in dtypes.SIGNED else result


def reciprocal(node: Node) -> Node:
    if dtypes.promote(node.dtype) not in dtypes.FLOATS:
        raise DTypeError(f"the reciprocal of {node.dtype} is not traced; write 1 / x")
    return arithmetic.divide(constant(1), node)


def of_floats(op: Op, *operands: Node) -> Node:
    """Return `sqrt`, `rint`, `copysign` or their kin, for which integers become floats."""
    dtype, (first, *rest) = _real(op, *operands, is_inexact=True)
    return first.apply(op, *rest).cast(dtype)


def rounded(op: Op, node: Node) -> Node:
    """Return `floor`, `ceil` or `trunc`, which leave integers as they are."""
    return of_floats(op, node) if dtypes.is_inexact(node.dtype) else widen(node)


def sign(node: Node) -> Node:
    if dtypes.promote(node.dtype) == "bool":
        raise DTypeError("sign does not take a bool operand; convert it with .astype(np.int8)")
    dtype, (value,) = _real("sign", node)
    result = select(value > 0, 1, literal(0, value.dtype))
    if dtype not in dtypes.UNSIGNED:
        result = select(value < 0, -1, result)
    if dtype in dtypes.FLOATS:
        result = select(value.apply(Op.ISNAN), value, result)
    return result.cast(dtype)


def signbit(node: Node) -> Node:
    _, (value,) = _real("signbit", node, is_inexact=True)
    return value.bitcast(f"int{8 * dtypes.itemsize(value.dtype)}") < 0


def heaviside(node: Node, at_zero: Node) -> Node:
    dtype, (value, at_zero) = _real("heaviside", node, at_zero, is_inexact=True)
    step = select(value.equals(0), at_zero, (value > 0).cast(value.dtype))
    return select(value.apply(Op.ISNAN), value, step).cast(dtype)


def extreme(op: Op, ties_go_right: bool, is_number: bool, left: Node, right: Node) -> Node:
    """Return `maximum` or `minimum` of floats, with a tie to one side. `right` may be no NaN."""
    dtype, (left, right) = _real(op, left, right)
    beats = Op.GREATER if op is Op.MAXIMUM else Op.LESS
    if ties_go_right and is_number:
        return select(right.apply(Op(f"{beats}_equal"), left), right, left).cast(dtype)
    left, right = (left, right) if ties_go_right else (right, left)
    # The inner choice is one instruction on x86.
    best = select(left.apply(beats, right), left, right)
    return select(left.apply(Op.ISNAN), left, best).cast(dtype)


def ignoring_nan(op: Op, left: Node, right: Node) -> Node:
    """Return `fmax` or `fmin`."""
    best = arithmetic.combine(op, left, right)
    if not dtypes.is_inexact(best.dtype):
        return best
    left, right = convert(left, best.dtype), convert(right, best.dtype)
    best = arithmetic.where(comparing.isnan(left), right, best)
    return arithmetic.where(comparing.isnan(right), left, best)


def part(index: int, node: Node) -> Node:
    """Return `.real` or `.imag`."""
    node = widen(node) if node.is_weak else node
    found = parts(node)
    if index < len(found):
        return spread(found[index], node) if len(found) > 1 else node
    return spread(convert(literal(0, "bool"), node.dtype), node)


def conjugate(node: Node) -> Node:
    node = widen(node) if node.is_weak else node
    if node.dtype not in dtypes.COMPLEX:
        return node.cast("int8") if node.dtype == "bool" else node
    real, imag = parts(node)
    return join(real, -imag)


def bitwise_count(node: Node) -> Node:
    """Return how many bits of the magnitude are set."""
    dtype, (value,) = _real("bitwise_count", node)
    if dtype in dtypes.FLOATS:
        raise DTypeError(f"bitwise_count takes integers, not {dtype}; use .view to read the bits")
    bits = arithmetic.absolute(value).bitcast(f"u{dtype.removeprefix('u')}")
    return bits.cast(dtypes.promote(bits.dtype, "uint32")).apply(Op.POPCOUNT).cast("uint8")
