"""The reduction table. A row is all that any target, TE, `infer` and Dask know of a reduction."""

import enum
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from akg_compare import dtypes
from akg_compare.errors import DTypeError
from akg_compare.ir.conversions import NARROW_FLOATS, convert, widen
from akg_compare.ir.nodes import Node
from akg_compare.ir.ops import Op, Reduce
from akg_compare.shapes.dims import Shape
from akg_compare.shapes.rules import surviving_axes


class Form(enum.Enum):
    """What a reduction gives."""

    # One total for each element of the axes that are kept.
    TOTALS = enum.auto()
    # One byte for each eight elements, in C order.
    BITS = enum.auto()
    # The total, its first flat index, and a lock. All are 0 if no element beats the identity.
    PLACE = enum.auto()


class Reduction(NamedTuple):
    """One reduction. Threads and vector lanes apply `combine` in any order and grouping."""

    # Two totals as one, from the primitives of `Node`. A bool total is the uint8 0 or 1 here.
    combine: Callable[[Node, Node], Node]
    # The total of no elements, given the total's dtype.
    identity: Callable[[str], float]
    # The result's dtype, given the operand's; or it raises DTypeError for one that is not taken.
    # A narrow float is totalled in float32.
    dtype: Callable[[str], str]
    # Whether the operand counts only as zero or not. Otherwise it may have any real dtype.
    takes_mask: bool = False
    # Whether a total that has left the identity is final, so that the rest need not be read.
    stops_early: bool = False
    form: Form = Form.TOTALS

    def shape(self, operand: Shape, axes: tuple[int, ...], keepdims: bool) -> Shape:
        """Return the shape of the result."""
        if self.form is not Form.TOTALS:
            return ((math.prod(operand) + 7) // 8,) if self.form is Form.BITS else (3,)
        kept = surviving_axes(len(operand), axes, keepdims)
        return tuple(1 if axis in axes else operand[axis] for axis in kept)


# Each name is also a row of the operator table, but for those that start with an underscore.
REDUCTIONS: dict[str, Reduction] = {
    "any": Reduction(Node.maximum, lambda _: 0, lambda _: "bool", True, stops_early=True),
    "all": Reduction(Node.minimum, lambda _: 1, lambda _: "bool", True, stops_early=True),
    "count": Reduction(operator.add, lambda _: 0, lambda _: "int64", True),
    "packbits": Reduction(operator.add, lambda _: 0, lambda _: "uint8", True, form=Form.BITS),
    # Of the unsigned keys by which `diff` orders its errors.
    "_max": Reduction(Node.maximum, lambda _: 0, lambda _: "uint64"),
    "_argmax": Reduction(Node.maximum, lambda _: 0, lambda _: "uint64", form=Form.PLACE),
}


def reduce(
    name: str, node: Node, axes: tuple[int, ...] | None = None, keepdims: bool = False
) -> Node:
    """Return a row's reduction over these axes, or over all."""
    row = REDUCTIONS[name]
    node = convert(node, "bool" if row.takes_mask else dtypes.promote(node.dtype))
    if node.dtype in dtypes.COMPLEX:
        raise DTypeError(f"{name} does not take a complex operand; pass its .real or its .imag")
    dtype = row.dtype(node.dtype)
    if node.rank and axes == ():
        # Each element is its own total. Later steps take no axes for all of a scalar's.
        return convert(node, dtype)
    axes = tuple(range(node.rank)) if axes is None else axes
    total = "float32" if dtype in NARROW_FLOATS else dtype
    rank = len(row.shape((1,) * node.rank, axes, keepdims))
    reduced = Node(Op.REDUCE, (widen(node),), total, Reduce(name, axes, keepdims), rank)
    return convert(reduced, dtype)
