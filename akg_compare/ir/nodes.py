"""Expression nodes: what an operator call or a trace builds before anything is compiled.

The operators on `Node` are primitives. They promote nothing: both sides have one real dtype, and
a Python number becomes a literal of that dtype. The operators' rules are built out of them.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence

from akg_compare import dtypes
from akg_compare.ir.ops import COMPARISONS, Detail, Fault, Op
from akg_compare.ir.shapes.dims import Size
from akg_compare.ir.shapes.views import Viewing

Nodes = tuple["Node", ...]


def _binary(op: Op) -> Callable[[Node, Node | float], Node]:
    return lambda self, other: self.apply(op, other)


class Node:
    """One step of an expression. `detail` is whatever else its operator needs, and is hashable."""

    __slots__ = ("detail", "dtype", "op", "operands", "rank")

    def __init__(
        self, op: Op, operands: Nodes, dtype: str, detail: Detail = None, rank: int | None = None
    ) -> None:
        self.op, self.operands, self.dtype, self.detail = op, operands, dtype, detail
        self.rank: int = max((each.rank for each in operands), default=0) if rank is None else rank

    @property
    def is_weak(self) -> bool:
        """Whether this is a Python scalar, which is worked out on the host before the kernel."""
        return self.dtype in dtypes.WEAK_DEFAULT

    def apply(self, op: Op, *others: Node | float) -> Node:
        """Return the primitive `op` of this node and others of its dtype."""
        rest = (each if isinstance(each, Node) else literal(each, self.dtype) for each in others)
        gives_mask = op in COMPARISONS or op is Op.ISNAN
        return Node(op, (self, *rest), "bool" if gives_mask else self.dtype)

    def key(self, numbers: Mapping[Node, int]) -> tuple[object, ...]:
        """Return what nodes that are written alike share, given a number for each operand."""
        # Equal constants stay apart, or changing one of them would change the kernel. The repr
        # tells 0.0 from -0.0.
        op = Op.SELECT if self.op is Op.WHERE else self.op
        operands = tuple(numbers[each] for each in self.operands)
        return (self,) if op is Op.CONSTANT else (op, operands, self.dtype, repr(self.detail))

    def with_operands(self, operands: Nodes) -> Node:
        """Return the same step on other operands."""
        return Node(self.op, operands, self.dtype, self.detail, self.rank)

    def cast(self, dtype: str) -> Node:
        """Return the machine's conversion. `conversions.convert` makes it safe for every pair."""
        return self if dtype == self.dtype else Node(Op.CAST, (self,), dtype)

    def bitcast(self, dtype: str) -> Node:
        """Return the same bits as another dtype of the same width."""
        return Node(Op.BITCAST, (self,), dtype)

    equals = _binary(Op.EQUAL)
    differs = _binary(Op.NOT_EQUAL)
    maximum = _binary(Op.MAXIMUM)
    minimum = _binary(Op.MINIMUM)
    __lt__ = _binary(Op.LESS)
    __le__ = _binary(Op.LESS_EQUAL)
    __gt__ = _binary(Op.GREATER)
    __ge__ = _binary(Op.GREATER_EQUAL)
    __add__ = _binary(Op.ADD)
    __sub__ = _binary(Op.SUBTRACT)
    __mul__ = _binary(Op.MULTIPLY)
    __truediv__ = _binary(Op.DIVIDE)
    __and__ = _binary(Op.AND)
    __or__ = _binary(Op.OR)
    __xor__ = _binary(Op.XOR)

    def __invert__(self) -> Node:
        return self.apply(Op.NOT)

    def __neg__(self) -> Node:
        return self.apply(Op.NEGATIVE)

    def __abs__(self) -> Node:
        return self.apply(Op.ABS)


def constant(value: complex) -> Node:
    """Return a user's Python scalar. It reaches the kernel at run time, so it never recompiles."""
    return Node(Op.CONSTANT, (), dtypes.WEAK_TYPES[type(value)], value)


def literal(value: float, dtype: str) -> Node:
    """Return a number that is part of a rule, and so of the code."""
    return Node(Op.LITERAL, (), dtype, float(value) if dtype in dtypes.FLOATS else int(value))


def select(mask: Node, chosen: Node | float, other: Node | float) -> Node:
    """Return `chosen` where `mask` holds and `other` elsewhere. One of the two is a node."""
    pair = chosen, other
    dtype = next(each.dtype for each in pair if isinstance(each, Node))
    branches = (each if isinstance(each, Node) else literal(each, dtype) for each in pair)
    return Node(Op.SELECT, (mask, *branches), dtype)


def spread(node: Node, like: Node) -> Node:
    """Return `node`, broadcast against the shape of `like`."""
    return Node(Op.SPREAD, (node, like), node.dtype)


def expand(node: Node, rank: int) -> Node:
    """Return `node` with axes of size 1 at its end, so that it lines up from the left."""
    return (
        Node(Op.EXPAND, (node,), node.dtype, rank - node.rank, rank) if rank > node.rank else node
    )


def size(value: Size) -> Node:
    """Return a size. It reaches the kernel at run time, so it never recompiles."""
    return Node(Op.SIZE, (), "int64", value)


def blank(shape: Sequence[Size], dtype: str = "bool") -> Node:
    """Return an array of this shape whose values do not matter."""
    return Node(Op.BLANK, (), dtype, tuple(shape), len(shape))


def view(node: Node, viewing: Viewing) -> Node:
    return Node(Op.VIEW, (node,), node.dtype, viewing, viewing.rank(node.rank))


def fitting(node: Node, other: Node, role: str) -> Node:
    """Return `node`, if `other` has the shape that its "mask", "where" or "value" must have."""
    return Node(Op.MASKED, (node, other), node.dtype, role, node.rank)


def position(like: Node, axes: Iterable[int]) -> Node:
    """Return each element's index among these axes, in C order."""
    return Node(Op.POSITION, (like,), "int64", tuple(axes))


def together(*nodes: Node) -> Node:
    """Return several values as the one operand of a reduction."""
    return Node(Op.TUPLE, nodes, nodes[0].dtype)


def table(node: Node, dtype: str | None = None) -> Node:
    """Return an array of one axis as a whole, perhaps with its bytes read as another dtype."""
    return Node(Op.TABLE, (node,), dtype or node.dtype, rank=0)


def checked(value: Node, has_failed: Node, fault: Fault) -> Node:
    """Return `value`, which makes the call raise if it is used where `has_failed` holds."""
    return Node(Op.CHECKED, (value, has_failed), value.dtype, fault)


def join(real: Node, imag: Node | None = None) -> Node:
    """Return the number with these parts: the inverse of `parts`."""
    if imag is None:
        return real
    return Node(Op.COMPLEX, (real, imag), "complex64" if real.dtype == "float32" else "complex128")


def parts(node: Node) -> Nodes:
    """Return the real and imaginary parts of a complex node; a real node is its only part."""
    if node.dtype not in dtypes.COMPLEX:
        return (node,)
    if node.op is Op.COMPLEX:
        return node.operands
    return tuple(Node(Op.PART, (node,), dtypes.part_of(node.dtype), index) for index in (0, 1))


def post_order(
    root: Node, needs: Callable[[Node], Nodes], done: Container[Node]
) -> Iterator[tuple[Node, Nodes]]:
    """Yield each node that is not `done` with what it needs, after those. Depth is no limit.

    The caller adds each to `done`. A node's needs may change as its operands are done.
    """
    pending = [root]
    while pending:
        needed = () if (node := pending[-1]) in done else needs(node)
        if waiting := [each for each in needed if each not in done]:
            pending += waiting
        elif pending.pop() not in done:
            yield node, needed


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
