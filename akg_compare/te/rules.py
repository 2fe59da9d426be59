"""Applies a rule, written with the primitives of `Node`, to TIR expressions."""

from collections.abc import Callable

from akg_compare.ir.nodes import Node, Nodes, in_order
from akg_compare.ir.operands import argument
from akg_compare.ir.ops import Op
from akg_compare.te import elements
from akg_compare.te.broadcasting import Value
from akg_compare.te.tir.expressions import Expr


def applied(rule: Callable[..., Node | Nodes], *operands: tuple[Expr, str]) -> Value:
    """Return a rule's result, or its tuple of them, for these expressions and their dtypes."""
    values = {argument(0, (dtype, 0)): value for value, dtype in operands}
    result = rule(*values)
    for node in in_order(result if isinstance(result, tuple) else [result]):
        taken = [values[each] for each in node.operands]
        if node.op is Op.LITERAL and isinstance(node.detail, int | float):
            values[node] = elements.literal(node.detail, node.dtype)
        elif taken:
            values[node] = elements.evaluate(node.op, node.operands[0].dtype, node.dtype, *taken)
    return tuple(values[each] for each in result) if isinstance(result, tuple) else values[result]


def typed(*values: Expr) -> list[tuple[Expr, str]]:
    """Pair each expression with its own dtype."""
    return [(value, str(value.ty.dtype)) for value in values]
