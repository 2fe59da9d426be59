"""Expression nodes: what an operator call or a trace builds before anything is compiled.

The operators on `Node` are primitives. They promote nothing: both sides have one real dtype, and
a Python number becomes a literal of that dtype. `rules` builds NumPy's behaviour out of them.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from akg_compare import dtypes

COMPARISON_SYMBOLS = {
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
}
COMPARISONS = tuple(COMPARISON_SYMBOLS)
REDUCTIONS = ("any", "all", "count", "max", "argmax", "packbits")


class Node:
    """One step of an expression. `detail` is whatever else its operator needs, and is hashable."""

    __slots__ = ("detail", "dtype", "op", "operands", "rank")

    def __init__(
        self,
        op: str,
        operands: tuple[Node, ...],
        dtype: str,
        detail: Any = None,
        rank: int | None = None,
    ) -> None:
        self.op = op
        self.operands = operands
        self.dtype = dtype
        self.detail = detail
        self.rank: int = max((each.rank for each in operands), default=0) if rank is None else rank

    @property
    def is_weak(self) -> bool:
        """Whether this is a Python scalar, which is worked out on the host before the kernel."""
        return self.dtype in dtypes.WEAK_DEFAULT

    def apply(self, op: str, *others: Node | float) -> Node:
        """Return the primitive `op` of this node and others of its dtype."""
        rest = (each if isinstance(each, Node) else literal(each, self.dtype) for each in others)
        gives_mask = op in COMPARISONS or op == "isnan"
        return Node(op, (self, *rest), "bool" if gives_mask else self.dtype)

    def cast(self, dtype: str) -> Node:
        """Return the machine's conversion. `conversions.convert` makes it safe for every pair."""
        return self if dtype == self.dtype else Node("cast", (self,), dtype)

    def bitcast(self, dtype: str) -> Node:
        """Return the same bits as another dtype of the same width."""
        return Node("bitcast", (self,), dtype)

    def equals(self, other: Node | float) -> Node:
        return self.apply("equal", other)

    def differs(self, other: Node | float) -> Node:
        return self.apply("not_equal", other)

    def __lt__(self, other: Node | float) -> Node:
        return self.apply("less", other)

    def __le__(self, other: Node | float) -> Node:
        return self.apply("less_equal", other)

    def __gt__(self, other: Node | float) -> Node:
        return self.apply("greater", other)

    def __ge__(self, other: Node | float) -> Node:
        return self.apply("greater_equal", other)

    def __add__(self, other: Node | float) -> Node:
        return self.apply("add", other)

    def __sub__(self, other: Node | float) -> Node:
        return self.apply("subtract", other)

    def __mul__(self, other: Node | float) -> Node:
        return self.apply("multiply", other)

    def __truediv__(self, other: Node | float) -> Node:
        return self.apply("divide", other)

    def __and__(self, other: Node | int) -> Node:
        return self.apply("and", other)

    def __or__(self, other: Node | int) -> Node:
        return self.apply("or", other)

    def __xor__(self, other: Node | int) -> Node:
        return self.apply("xor", other)

    def __invert__(self) -> Node:
        return self.apply("not")

    def __neg__(self) -> Node:
        return self.apply("negative")

    def __abs__(self) -> Node:
        return self.apply("abs")


def argument(position: int, dtype: str, rank: int) -> Node:
    """Return the node that stands for a call's operand."""
    return Node("argument", (), dtype, position, rank)


def constant(value: complex) -> Node:
    """Return a user's Python scalar. It reaches the kernel at run time, so it never recompiles."""
    return Node("constant", (), dtypes.WEAK_TYPES[type(value)], value)


def literal(value: float, dtype: str) -> Node:
    """Return a number that is part of a rule, and so of the code."""
    return Node("literal", (), dtype, float(value) if dtype in dtypes.FLOATS else int(value))


def select(mask: Node, chosen: Node | float, other: Node | float) -> Node:
    """Return `chosen` where `mask` holds and `other` elsewhere. One of the two is a node."""
    dtype = next(each.dtype for each in (chosen, other) if isinstance(each, Node))
    branches = (
        each if isinstance(each, Node) else literal(each, dtype) for each in (chosen, other)
    )
    return Node("select", (mask, *branches), dtype)


def spread(node: Node, like: Node) -> Node:
    """Return `node`, broadcast against the shape of `like`."""
    return Node("spread", (node, like), node.dtype)


def join(real: Node, imag: Node) -> Node:
    """Return the complex number with these parts."""
    return Node("complex", (real, imag), "complex64" if real.dtype == "float32" else "complex128")


def parts(node: Node) -> tuple[Node, ...]:
    """Return the real and imaginary parts of a complex node; a real node is its only part."""
    if node.dtype not in dtypes.COMPLEX:
        return (node,)
    if node.op == "complex":
        return node.operands
    return tuple(Node("part", (node,), dtypes.part_of(node.dtype), index) for index in (0, 1))


def reduction(op: str, node: Node, axes: tuple[int, ...], keepdims: bool = False) -> Node:
    """Return one of `REDUCTIONS` over these axes.

    `argmax` gives three words: the largest value, `2**63 - 1` less its first flat index, and a
    lock. All are 0 if no value is above 0.
    """
    dtype = {"count": "int64", "packbits": "uint8", "max": "uint64", "argmax": "uint64"}
    if node.rank and not axes:
        # Each element is its own total. Later steps take no axes for all of a scalar's.
        return node.cast(dtype.get(op, "bool"))
    rank = 1 if op in ("packbits", "argmax") else node.rank - (0 if keepdims else len(axes))
    return Node(op, (node,), dtype.get(op, "bool"), (axes, keepdims), rank)


def reduce_whole(op: str, node: Node) -> Node:
    """Return a reduction over every axis."""
    return reduction(op, node, tuple(range(node.rank)))


def in_order(roots: Iterable[Node]) -> list[Node]:
    """Return the nodes under `roots`, each once and after its operands. Depth is no limit."""
    ordered: dict[Node, None] = {}
    pending = list(roots)[::-1]
    while pending:
        waiting = [each for each in pending[-1].operands if each not in ordered]
        if waiting:
            pending.extend(reversed(waiting))
        else:
            ordered[pending.pop()] = None
    return list(ordered)
