"""Restates steps that have a loop-invariant operand, so that more of their work leaves the loop.

The rules in `ir` do not know the layout, and their terms name stored tuning records.
"""

from akg_compare import dtypes
from akg_compare.ir.arithmetic import unwidened
from akg_compare.ir.nodes import Node, literal, select
from akg_compare.ir.ops import COMPARISONS, Op
from akg_compare.ir.plan.expressions import Expression, append_node
from akg_compare.ir.plan.steps import Signature
from akg_compare.ir.program import Term

_READS = (Op.INPUT, Op.POSITION)
# The first kind cannot tell a signalling NaN from a quiet one. The second passes either on.
_QUIETING = (*COMPARISONS, Op.ISNAN, Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.DIVIDE, Op.SQRT)
_CHOOSING = (Op.SELECT, Op.MAXIMUM, Op.MINIMUM)


def hoisted(signature: Signature) -> Signature:
    """Return a kernel that has the same frame and gives the same values."""
    (terms, sinks), layout = signature
    exact = {sink.term for sink in sinks}
    for position, (op, operands, _, _) in reversed([*enumerate(terms)]):
        if op not in _QUIETING and (position in exact or op not in _CHOOSING):
            exact.update(operands)
    nodes = list[Node]()
    # What is the same for every element, and what is the same along each row.
    scalars, by_row = set[Node](), set[Node]()
    for position, term in enumerate(terms):
        node = Node(term.op, tuple(nodes[each] for each in term.operands), term.dtype, term.detail)
        if term.op in _READS:
            is_still = layout.accesses[term.place].strides[-1] == 0 and not layout.short_axis
            by_row.update([node] if is_still else [])
        elif by_row.issuperset(node.operands):
            by_row.add(node)
            scalars.update([node] if scalars.issuperset(node.operands) else [])
        elif node.dtype == "bool" and node.op in (Op.AND, Op.OR):
            node = _integer_test(node, scalars) or _regrouped(node, scalars)
        elif node.dtype in ("float32", "float64") and position not in exact:
            node = _extreme(node, by_row)
        nodes.append(node)
    own, positions = list[Term](), dict[Node, int]()
    # The leaves keep their order, which is the frame's.
    for leaf in (each for each in nodes if not each.operands):
        append_node(own, leaf, positions)
    moved = tuple(n._replace(term=append_node(own, nodes[n.term], positions)) for n in sinks)
    return Signature(Expression(tuple(own), moved), layout)


def _extreme(node: Node, invariant: set[Node]) -> Node:
    """x86 has `a > b ? a : b`, which misses only a NaN in `a` and the sign of a zero there.

    An addend supplies both, and adding -0.0 changes nothing.
    """
    if node.op is Op.SELECT:
        test, fixed, best = node.operands
        is_guard = test.op is Op.ISNAN and test.operands == (fixed,) and fixed in invariant
        return best + select(test, fixed, -0.0) if is_guard else node
    if node.op not in (Op.MAXIMUM, Op.MINIMUM) or invariant.isdisjoint(node.operands):
        return node
    moving, fixed = sorted(node.operands, key=invariant.__contains__)
    is_nan, bits = fixed.apply(Op.ISNAN), f"uint{8 * dtypes.itemsize(node.dtype)}"
    if node.op is Op.MAXIMUM:
        zero = literal(0, node.dtype).apply(Op.COPYSIGN, fixed)
        return select(fixed > moving, fixed, moving) + select(is_nan, fixed, zero)
    # No addend turns 0.0 into -0.0.
    sign = select(fixed.equals(0), fixed, 0).bitcast(bits)
    best = select(fixed < moving, fixed, moving).bitcast(bits) | sign
    return best.bitcast(node.dtype) + select(is_nan, fixed, -0.0)


def _regrouped(node: Node, scalars: set[Node]) -> Node:
    """Join the scalar terms of a chain of `&` or of `|` into one, which comes last."""
    chains = [n for n in node.operands if n.op is node.op and n.operands[1] in scalars]
    if not chains or not scalars.isdisjoint(node.operands):
        return node
    one, other = (n.operands[0] if n in chains else n for n in node.operands)
    scalars.add(last := chains[0].operands[1].apply(node.op, chains[-1].operands[1]))
    return one.apply(node.op, other).apply(node.op, last)


def _integer_test(node: Node, scalars: set[Node]) -> Node | None:
    """A Python int may lie outside the dtype, so its test is `(inside & applies) | holds`.

    One scalar term can do for those two.
    """
    if node.op is not Op.OR or node.operands[0].op is not Op.AND:
        return None
    (inside, applies), holds = node.operands[0].operands, node.operands[1]
    if inside.op not in COMPARISONS or not scalars >= {applies, holds, inside.operands[1]}:
        return None
    value, bound = inside.operands
    if value.dtype not in dtypes.INTEGERS:
        return None
    if inside.op in (Op.EQUAL, Op.NOT_EQUAL):
        sides = [(n.op, {*n.operands}) for n in (applies, *holds.operands) if holds.op is Op.AND]
        if sides != [(op, {*applies.operands}) for op in (Op.EQUAL, inside.op, Op.NOT_EQUAL)]:
            return None
        return inside & applies if inside.op is Op.EQUAL else inside | holds
    is_rising = inside.op in (Op.GREATER, Op.GREATER_EQUAL)
    loosest, tightest = dtypes.integer_range(value.dtype)[:: 1 if is_rising else -1]
    if inside.op in (Op.GREATER, Op.LESS):
        applies &= bound.differs(tightest)
        bound = bound + 1 if is_rising else bound - 1
    inside, is_possible = _within(is_rising, value, select(holds, loosest, bound))
    scalars.add(last := (applies | holds) & is_possible)
    return inside & last


def _within(is_rising: bool, value: Node, bound: Node) -> tuple[Node, Node]:
    """Return `value >= bound` or `value <= bound`, as a test and a scalar that must hold too.

    A difference of widened integers is tested in their own width.
    """
    magnitude = _magnitude_of(value)
    pair = _narrow_difference(magnitude or value)
    if pair is None:
        return value >= bound if is_rising else value <= bound, literal(True, "bool")
    one, other = pair if is_rising else pair[::-1]
    most, larger = dtypes.integer_range(one.dtype)[1], one.maximum(other)
    bound = bound.maximum(-most - 1).minimum(most + 1)

    def narrow(number: Node) -> Node:
        return number.maximum(0).minimum(most).cast(one.dtype)

    if not magnitude:
        # Of the difference's positive and negative parts, one is zero.
        least = bound if is_rising else -bound
        return (larger - other >= narrow(least)) & (larger - one <= narrow(-least)), least <= most
    gap = larger - one.minimum(other)
    return (
        (gap >= narrow(bound), bound <= most) if is_rising else (gap <= narrow(bound), bound >= 0)
    )


def _magnitude_of(node: Node) -> Node | None:
    """Return what this is the `abs` of."""
    if node.op is not Op.SELECT:
        return None
    test, negated, value = node.operands
    if test.op is not Op.LESS or negated.op is not Op.NEGATIVE:
        return None
    tested, zero = test.operands
    is_zero = zero.op is Op.LITERAL and zero.detail == 0
    return value if is_zero and tested is negated.operands[0] is value else None


def _narrow_difference(node: Node) -> tuple[Node, Node] | None:
    """Return the unsigned integers that were widened so that their difference has a sign."""
    if node.op is not Op.SUBTRACT or node.dtype not in dtypes.SIGNED:
        return None
    one, other = map(unwidened, node.operands)
    return (one, other) if one.dtype == other.dtype and one.dtype in dtypes.UNSIGNED else None
