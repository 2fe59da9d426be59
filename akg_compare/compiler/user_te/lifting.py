"""Restates a user's block, and the elementwise blocks that feed it, as a program of our own.

It is then planned, scheduled and tuned as a fused function is. A block's value stays in TIR.
"""

from collections.abc import Callable

import tvm
from tvm import ir, tirx

from akg_compare import dtypes
from akg_compare.compiler.user_te.blocks import RANKS, BufferAccess, UserBlock
from akg_compare.compiler.user_te.kernels import values_of
from akg_compare.compiler.user_te.parts import Operand, Ours
from akg_compare.compiler.user_te.symbols import Symbols
from akg_compare.ir import nodes, ranks, selections
from akg_compare.ir.nodes import Node
from akg_compare.ir.operands import argument
from akg_compare.ir.ops import Fault, Op
from akg_compare.ir.program import finish
from akg_compare.ir.reductions import reduction
from akg_compare.ir.shapes.dims import Shape
from akg_compare.te import elements
from akg_compare.te.reductions import STOPS_EARLY
from akg_compare.te.tir.buffers import Buffer
from akg_compare.te.tir.expressions import Expr, substitute

# The row of the reduction table for each combiner: of masks, and of integers.
_ROWS = {tirx.Add: ("count", "sum"), tirx.Max: ("any", "_highest"), tirx.Min: ("all", "_lowest")}


def from_bits(bits: tirx.Var, dtype: str) -> Expr:
    """Return a scalar from the int64 by which it reaches a kernel."""
    return (tirx.reinterpret("float64", bits) if dtypes.is_inexact(dtype) else bits).astype(dtype)


class Lifting:
    """`array_of` numbers the buffers that are stored. The blocks in `inlined` are not."""

    def __init__(
        self, symbols: Symbols, array_of: Callable[[Buffer], int], inlined: dict[Buffer, UserBlock]
    ) -> None:
        self._symbols, self._array_of, self._inlined = symbols, array_of, inlined
        self._operands: dict[str, Operand] = {}

    def part(self, root: UserBlock, length: str | None = None) -> Ours:
        """Return the part that writes a block's buffer."""
        # A result is dense, so the axes that it keeps come first, in its order.
        kept = [own.index(1) for own in root.write.indices if 1 in own[:-1]]
        order = [*kept, *(axis for axis in range(len(root.extents)) if axis not in kept)]
        value = self._value(root, order)
        for name, mask in root.masks:
            if name is None:
                value = selections.filter(value, self._value(mask, [*range(len(mask.extents))]))
            elif name == RANKS:
                axes = [axis for axis, size in enumerate(mask.extents[1:]) if str(size) == "1"]
                value = ranks.ranked(value, self._value(mask, [*range(len(mask.extents))]), axes)
            else:
                value = nodes.checked(value, self._value(mask, order), Fault(name))
        if root.packs:
            value = reduction("packbits", value, "uint8")
        elif root.combiner:
            value = _total(root, value, tuple(range(len(kept), len(order))))
        operands = tuple(self._operands.values())
        program = finish([value], ["an operand"] * len(operands))
        return Ours(program, operands, self._array_of(root.write.buffer), length)

    def _value(self, root: UserBlock, order: list[int]) -> Node:
        extents = tuple(self._symbols.size(root.extents[axis]) for axis in order)
        axes = [tuple(int(axis == n) for n in (*order, None)) for axis in range(len(order))]
        made: dict[object, Node] = {}
        for value in values_of(root, axes, self._inlined):
            if value.block:
                node = self._computed(value.block, [made[each] for each in value.operands])
            else:
                node = self._loaded(value.access, extents)
            made[value] = node
        return nodes.spread(node, nodes.blank(extents))

    def _loaded(self, access: BufferAccess, extents: Shape) -> Node:
        indices = tuple(tuple(map(self._symbols.number, index)) for index in access.indices)
        dtype = elements.carrier(str(access.buffer.dtype))
        operand = Operand(self._array_of(access.buffer), dtype, extents, indices)
        self._operands.setdefault(repr(operand), operand)
        return argument([*self._operands].index(repr(operand)), (dtype, len(extents)))

    def _computed(self, block: UserBlock, operands: list[Node]) -> Node:
        if operands and isinstance(block.value, ir.Var):
            return operands[0]
        free = block.scalars
        taken = [*operands, *(nodes.size(self._symbols.of(var)) for var in free)]
        # Names are left out, so that they have no part in a tuning record's key.
        own = [tirx.Var("operand", node.dtype) for node in taken]
        scalars = map(from_bits, own[len(operands) :], (str(var.ty.dtype) for var in free))
        given = zip((*block.reads, *free), (*own[: len(operands)], *scalars), strict=True)
        text = tvm.ir.save_json([substitute(block.value, dict(given)), *own])
        return Node(Op.TIR, tuple(taken), str(block.value.ty.dtype), text)


def _total(root: UserBlock, value: Node, axes: tuple[int, ...]) -> Node:
    of_masks, of_integers = _ROWS[root.combiner]
    if STOPS_EARLY in root.attributes:
        return reduction(of_masks, value, "bool", axes)
    dtype = str(root.write.buffer.dtype)
    if (value.dtype, dtype, of_masks) == ("bool", "int64", "count"):
        return reduction(of_masks, value, dtype, axes)
    return reduction(of_integers, value.cast(dtype), dtype, axes)
