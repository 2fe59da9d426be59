"""The rules of `filter` and the index functions, and of the steps that follow a selection.

A selection takes three passes: the mask to bits, the bits to running counts, and the copy. A step
on selected rows is done on all rows instead, so that a reduction of them never makes the copy.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from akg_compare import dtypes
from akg_compare.errors import DTypeError, ShapeError
from akg_compare.ir.conversions import convert, widen
from akg_compare.ir.nodes import (
    Node,
    Nodes,
    expand,
    fitting,
    in_order,
    literal,
    position,
    select,
    table,
    together,
    view,
)
from akg_compare.ir.ops import Op
from akg_compare.ir.reductions import BLOCK, Form, reduce, reduction, row_of
from akg_compare.ir.shapes.views import WHOLE, Indexed, Permuted, Reshaped, Viewing


class Selection(NamedTuple):
    """All the rows of `values`, and the mask over its leading axes that keeps some."""

    values: Node
    mask: Node

    @property
    def spread_mask(self) -> Node:
        """The mask, lined up with the values."""
        return expand(self.mask, self.values.rank)

    def narrowed(self, mask: Node) -> Node:
        """Return where both masks hold. Unlike `&`, this hides the faults of rows left out."""
        return Node(Op.WHERE, (self.spread_mask, mask, literal(0, "bool")), "bool")


def as_selection(node: Node | None) -> Selection | None:
    """Return what a node selects from, if it is a selection."""
    if not (node and (row := row_of(node)) and row.form is Form.SELECTION):
        return None
    masked = node.operands[0].operands[0]
    return Selection(masked, masked.operands[1])


def checked_mask(mask: Node, name: str) -> Node:
    """Return a mask that must be bool, since NumPy would take integers for indices."""
    if dtypes.promote(mask.dtype) != "bool":
        dtype = dtypes.promote(mask.dtype)
        raise DTypeError(f"{name} is {dtype}, not bool; compare it, as in {name} != 0")
    return convert(mask, "bool")


def filter(values: Node, mask: Node) -> Node:
    """Return the rows of `values` where `mask`, which covers its leading axes, holds."""
    mask, values = checked_mask(mask, "mask"), widen(values) if values.is_weak else values
    rows, kept = as_selection(values), as_selection(mask)
    if rows and kept and mask.rank <= values.rank and are_same(rows.mask, kept.mask):
        values, mask = rows.values, kept.narrowed(kept.values)
    bits = table(reduce("_bits", mask), "uint64")
    blocks = Node(Op.RANGE, (mask,), "int64", BLOCK, rank=1)
    ranks = reduction("_ranks", Node(Op.LOOKUP, (bits, blocks), "int64", "count_bits"), "int64")
    leading = tuple(range(mask.rank))
    row = expand(position(mask, leading), values.rank)
    operand = together(fitting(values, mask, "mask"), row, bits, table(ranks))
    return reduction("_filter", operand, values.dtype, leading, length=ranks)


def flatnonzero(mask: Node) -> Node:
    """Return the flat indices of the elements that are not zero."""
    mask = convert(mask, "bool")
    return filter(position(mask, range(mask.rank)), mask)


def nonzero(mask: Node) -> Nodes:
    """Return, for each axis, the indices of the elements that are not zero."""
    if not mask.rank:
        raise ShapeError("mask is a scalar, which has no indices; give it an axis, or use ac.any")
    mask = convert(mask, "bool")
    return tuple(filter(position(mask, [axis]), mask) for axis in range(mask.rank))


def argwhere(mask: Node) -> Node:
    """Return a row of indices for each element that is not zero."""
    mask = convert(mask, "bool")
    rows = column = Node(Op.RANGE, (), "int64", mask.rank, rank=1)
    for axis in range(mask.rank):
        rows = select(column.equals(axis), expand(position(mask, [axis]), mask.rank + 1), rows)
    return filter(rows, mask)


def on_all_rows(operands: Mapping[str, Node]) -> tuple[dict[str, Node], Selection] | None:
    """Return operands that broadcast together, with each selection replaced by all of its rows.

    That needs one mask, and no other operand that reaches the selected axis.
    """
    found = {name: each for name, node in operands.items() if (each := as_selection(node))}
    first = next(iter(found.values()), None)
    if first is None or not first.mask.rank:
        return None
    trailing = first.values.rank - first.mask.rank
    for name, node in operands.items():
        if name not in found:
            fits = node.rank <= trailing
        else:
            fits = node.rank == trailing + 1 and are_same(found[name].mask, first.mask)
        if not fits:
            return None
    return {**operands, **{name: each.values for name, each in found.items()}}, first


def elementwise(rule: Callable[[Mapping[str, Node]], Node], operands: Mapping[str, Node]) -> Node:
    """Apply an elementwise rule, before any selection among its operands if that can be."""
    if (found := on_all_rows(operands)) is None:
        return rule(operands)
    return filter(rule(found[0]), found[1].mask)


def viewed(node: Node, viewing: Viewing) -> Node:
    """Return a view. One that keeps a selection's rows whole comes before the selection."""
    if isinstance(viewing, Reshaped) and node.rank == 1 and str(viewing.sizes) == "(-1,)":
        return node
    if (found := as_selection(node)) and isinstance(viewing, Indexed) and viewing.items[0] is WHOLE:
        inner = Indexed((*[WHOLE] * found.mask.rank, *viewing.items[1:]))
        return filter(view(found.values, inner), found.mask)
    if isinstance(viewing, Permuted) and node.op is Op.VIEW and isinstance(node.detail, Permuted):
        order = tuple(node.detail.axes[axis] for axis in viewing.axes)
        is_undone = order == tuple(range(node.rank))
        return node.operands[0] if is_undone else view(node.operands[0], Permuted(order))
    if isinstance(viewing, Indexed) and node.op is Op.VIEW and isinstance(node.detail, Permuted):
        # As in `x, y = points[mask].T`.
        (source,), (first, *rest) = node.operands, viewing.items
        if as_selection(source) and node.rank == 2 and isinstance(first, int) and rest == [WHOLE]:
            return viewed(source, Indexed((WHOLE, first)))
    return view(node, viewing)


def joined(pieces: Sequence[Node], axis: int) -> Node:
    """Return arrays end to end. Columns under one mask are joined before they are selected."""
    if len(pieces) == 1:
        return pieces[0]
    named = {str(at): each for at, each in enumerate(pieces)}
    if axis and (found := on_all_rows(named)):
        mask = found[1].mask
        return filter(joined([*found[0].values()], axis + mask.rank - 1), mask)
    return Node(Op.JOINED, tuple(pieces), pieces[0].dtype, axis)


def are_same(one: Node, other: Node) -> bool:
    """Say whether two nodes are written alike."""
    numbers: dict[Node, int] = {}
    known: dict[object, int] = {}
    for node in in_order([one, other] if one is not other else ()):
        key = repr(node.detail) if node.op is Op.CONSTANT else node.key(numbers)
        numbers[node] = known.setdefault(key, len(known))
    return one is other or numbers[one] == numbers[other]
