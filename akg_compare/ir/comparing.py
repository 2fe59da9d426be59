"""The rules of the comparisons and of the other operators that give a mask."""

import functools
import math
import operator

from akg_compare import dtypes
from akg_compare.ir import arithmetic
from akg_compare.ir.conversions import convert, widen
from akg_compare.ir.integer_gap import IntegerGap
from akg_compare.ir.nodes import Node, constant, literal, parts, select
from akg_compare.ir.ops import Encoding, Op
from akg_compare.ir.reductions import reduce
from akg_compare.ir.scalars import encoded, python_node

_MIRRORED = {Op.LESS: Op.GREATER, Op.LESS_EQUAL: Op.GREATER_EQUAL}
_MIRRORED |= {mirror: op for op, mirror in _MIRRORED.items()}


def compare(op: Op, left: Node, right: Node) -> Node:
    """Return one of the six comparisons, for operands of any two types."""
    if left.dtype == right.dtype == "weak_int":
        return convert(python_node(op, left, right), "bool")
    if left.dtype == "weak_int" or (left.dtype == "uint64" and right.dtype in dtypes.SIGNED):
        op, left, right = _MIRRORED.get(op, op), right, left
    if right.dtype == "weak_int" and not (left.is_weak or dtypes.is_inexact(left.dtype)):
        return _compare_with_python_int(op, arithmetic.as_number(left), right)
    if left.dtype in dtypes.SIGNED and right.dtype == "uint64":
        # No dtype holds both, and float64 would round them.
        when_negative = op in (Op.LESS, Op.LESS_EQUAL, Op.NOT_EQUAL)
        return select(left < 0, when_negative, left.cast("uint64").apply(op, right))
    _, (left, right) = arithmetic.promoted(left, right)
    if left.dtype in dtypes.COMPLEX:
        return arithmetic.compare_complex(op, left, right)
    return arithmetic.as_number(left).apply(op, arithmetic.as_number(right))


def _compare_with_python_int(op: Op, tensor: Node, scalar: Node) -> Node:
    """Compare in the tensor's own width. An integer outside it gives one answer everywhere."""
    tensor = arithmetic.unwidened(tensor)
    side = encoded(scalar, Encoding("side", tensor.dtype))
    inside = tensor.apply(op, encoded(scalar, Encoding("clamp", tensor.dtype)))
    return (inside & side.equals(0)) | (literal(0, "int8").apply(op, side) & side.differs(0))


def equal(left: Node, right: Node, tolerance: Node | None = None, equal_nan: bool = False) -> Node:
    """Return where two operands are equal, or differ by strictly less than `tolerance`."""
    if tolerance is None:
        same = compare(Op.EQUAL, left, right)
    elif dtypes.is_inexact(left.dtype) or dtypes.is_inexact(right.dtype):
        bound = convert(tolerance, "float64")
        _, operands = arithmetic.promoted(left, right)
        near = (
            one.equals(other) | (abs(one.cast("float64") - other.cast("float64")) < bound)
            for one, other in zip(*map(parts, operands), strict=True)
        )
        same = functools.reduce(operator.and_, near)
    else:
        same = compare(Op.EQUAL, left, right) | _integers_within(left, right, tolerance)
    return same | (isnan(left) & isnan(right)) if equal_nan else same


def _integers_within(left: Node, right: Node, tolerance: Node) -> Node:
    """Return where the distance is below the tolerance, with no rounding."""
    left, right = (right, left) if left.is_weak else (left, right)
    left, beyond = arithmetic.as_number(widen(left)), constant(0)
    if right.dtype == "weak_int":
        # The part of the distance that lies outside the dtype is the same for every element.
        low, high = map(constant, dtypes.integer_range(left.dtype))
        nearest = python_node("min", python_node("max", right, low), high)
        beyond = python_node("abs", python_node("subtract", right, nearest))
        right = encoded(right, Encoding("clamp", left.dtype))
    gap = IntegerGap.between(left, right)
    if not tolerance.is_weak:
        return gap.is_below(convert(tolerance, "float64") - convert(beyond, "float64"))
    bound = python_node("subtract", python_node("ceil", tolerance), beyond)
    bounds = (python_node("subtract", bound, constant(2**64)), bound)
    return select(gap.carry, *(compare(Op.LESS, gap.low, each) for each in bounds))


def not_equal(
    left: Node, right: Node, tolerance: Node | None = None, equal_nan: bool = False
) -> Node:
    """Return the negation of `equal`."""
    if tolerance is None and not equal_nan:
        return compare(Op.NOT_EQUAL, left, right)
    return ~equal(left, right, tolerance, equal_nan)


def isnan(node: Node) -> Node:
    """Return where any part is NaN."""
    return functools.reduce(operator.or_, (part.apply(Op.ISNAN) for part in _float_parts(node)))


def isinf(node: Node) -> Node:
    """Return where any part is infinite."""
    return functools.reduce(operator.or_, (abs(p).equals(math.inf) for p in _float_parts(node)))


def isfinite(node: Node) -> Node:
    """Return where every part is finite."""
    return functools.reduce(operator.and_, (abs(part) < math.inf for part in _float_parts(node)))


def _float_parts(node: Node) -> tuple[Node, ...]:
    if dtypes.is_inexact(node.dtype):
        return parts(widen(node))
    # An integer is as finite as its truth value, which has its shape and costs nothing.
    return (convert(node, "bool").cast("float32"),)


def isclose(left: Node, right: Node, rtol: Node, atol: Node, equal_nan: bool = False) -> Node:
    """Return NumPy's `isclose`, by the same steps in the same dtypes."""
    left, right = (widen(each) if each.dtype in dtypes.FLOAT8 else each for each in (left, right))
    if not dtypes.is_inexact(right.dtype):
        right = python_node("float", right) if right.is_weak else convert(right, "float64")

    def step(op: Op, *operands: Node) -> Node:
        if all(each.is_weak for each in operands):
            return python_node(op, *operands)
        return arithmetic.combine(op, *operands)

    size = python_node("abs", right) if right.is_weak else arithmetic.absolute(right)
    bound = step(Op.ADD, atol, step(Op.MULTIPLY, rtol, size))
    gap = arithmetic.absolute(arithmetic.combine(Op.SUBTRACT, left, right))
    near = compare(Op.LESS_EQUAL, gap, bound) & isfinite(right)
    return near | equal(left, right, equal_nan=equal_nan)


def array_equal(left: Node, right: Node, equal_nan: bool = False) -> Node:
    """Return whether two operands have one shape and equal elements."""
    same = reduce("all", equal(left, right, equal_nan=equal_nan))
    return Node(Op.IF_SAME_SHAPE, (same, left, right), "bool", rank=0)
