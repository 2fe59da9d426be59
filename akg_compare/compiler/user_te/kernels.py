"""Makes one kernel of a user's block and the elementwise blocks that feed it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, te, tirx

from akg_compare.compiler.user_te.blocks import BufferAccess, Linear, UserBlock
from akg_compare.ir.nodes import in_order
from akg_compare.ir.ops import Reduce
from akg_compare.ir.plan import layout
from akg_compare.ir.plan.layout import Layout, Strided
from akg_compare.ir.shapes.dims import SizeExpr
from akg_compare.te import reductions
from akg_compare.te.broadcasting import broadcast_to, size_of
from akg_compare.te.kernel import Stages, stored
from akg_compare.te.stages import of_expression
from akg_compare.te.tir.buffers import Buffer
from akg_compare.te.tir.expressions import Expr, all_of, int64, substitute


@dataclasses.dataclass(eq=False)
class _Value:
    """An element of a buffer. It is loaded, unless `block` computes it from `operands`."""

    access: BufferAccess
    block: UserBlock | None
    operands: list[_Value] = dataclasses.field(default_factory=list)


class Fusion:
    """One pass over the axes of `root`. The blocks in `inlined` are computed on the way."""

    def __init__(self, root: UserBlock, inlined: dict[Buffer, UserBlock]) -> None:
        self.root, self.shape = root, root.extents
        rank = len(self.shape)
        axes = [tuple(int(a == b) for b in range(rank + 1)) for a in range(rank)]
        self._values = values_of(root, axes, inlined)
        self._loads = [each for each in self._values if each.block is None]
        accesses = [*(each.access for each in self._loads), root.write]
        self.buffers = [each.buffer for each in accesses]
        addresses = [_address(each, rank) for each in accesses]
        self.starts = [each[-1] for each in addresses]
        self._operands = [Strided(each[:-1]) for each in addresses]
        if root.packs:
            self._operands[-1] = Strided(layout.dense_strides(self.shape, range(rank)))
        blocks = [each.block for each in self._values if each.block]
        self._scalars = [*dict.fromkeys(var for each in blocks for var in each.scalars)]

    def variants(self) -> Iterator[tuple[Expr, Stages, list[Expr]]]:
        """Yield the kernel for a likely size, and one for any other if that is needed.

        Each comes between its guard and the values of its parameters.
        """
        shape = [_likely(size) or 2 for size in self.shape]
        seen = [Strided(tuple(map(_likely, each.strides))) for each in self._operands]
        rank, packs = len(shape), self.root.packs
        order = range(rank) if packs else layout.memory_order(shape, seen)
        reduced = [n for n in range(rank) if self.root.combiner and not seen[-1].strides[n]]
        loops = layout.choose(shape, order, seen, reduced if len(reduced) < rank else (), packs)
        pairs = loops.requirements(self.shape, self._operands)
        prove = tvm.sym.Analyzer().can_prove_equal
        guards = [int64(a) == int64(b) for a, b in pairs if not prove(int64(a), int64(b))]
        variants = [(tirx.all(*guards) if guards else True, loops)]
        if guards:
            variants.append((tirx.Not(tirx.all(*guards)), layout.general(rank, self._operands)))
        for guard, own in variants:
            arguments = map(int64, own.arguments(self.shape, self._operands))
            yield guard, self._stages(own.layout), [*self._scalars, *arguments]

    @property
    def traffic(self) -> Expr:
        widest = max(buffer.dtype.bits for buffer in self.buffers[:-1] or self.buffers)
        return math.prod(self.shape, start=int64(max(widest // 8, 1) * len(self.buffers)))

    def _stages(self, chosen: Layout) -> Stages:
        own = {var: tirx.Var(var.name, var.ty) for var in self._scalars}
        kernel, root = Stages(chosen, [*own.values()], may_be_in_place=False), self.root
        tensors = {
            value: kernel.input(slot, str(value.access.buffer.dtype))
            for slot, value in enumerate(self._loads)
        }
        for value, block in ((each, each.block) for each in self._values if each.block):
            operands = [tensors[each] for each in value.operands]
            given = own | dict(zip(block.reads, operands, strict=True))
            is_copy = operands and isinstance(block.value, ir.Var)
            name = value.access.buffer.name
            tensors[value] = operands[0] if is_copy else of_expression(name, block.value, given)
        result, slot = broadcast_to(tensors[self._values[-1]], kernel.extents), len(self._loads)
        dtype = stored(str(root.write.buffer.dtype))
        if root.packs:
            result = reductions.bits("packbits", dtype, result)
        elif combiner := root.combiner:
            total = Reduce("total", kernel.still_axes(slot), True)
            start = tirx.const(root.identity, dtype)
            reducer = te.comm_reducer(lambda one, other: combiner(one, other), lambda _: start)
            result = reductions.along(total, dtype, result, reducer, root.attributes)
        else:
            (result,) = kernel.to_store(result, dtype)
        kernel.output(slot, [result])
        return kernel


def values_of(
    root: UserBlock, axes: Sequence[Linear], inlined: dict[Buffer, UserBlock]
) -> list[_Value]:
    """Return each element that the root's value needs, once and in order, and then that value."""
    known: dict[tuple[Buffer, int], _Value] = {}
    pending = [(top := _Value(root.write, root), root, axes)]
    while pending:
        value, block, at = pending.pop()
        for buffer, own in block.reads.values():
            index = tuple(_composed(each, at, len(axes)) for each in own)
            key = (buffer, tvm_ffi.structural_hash(index))
            if key not in known:
                known[key] = _Value(BufferAccess(buffer, index), writer := inlined.get(buffer))
                if writer:
                    pending.append((known[key], writer, _axes_at(writer, index, len(axes))))
            value.operands.append(known[key])
    # These have operands, as nodes do.
    order: Any = in_order
    return order([top])


def _composed(index: Linear, at: Sequence[Linear], rank: int) -> Linear:
    """Return a block's index in terms of the root's axes, given its own axes in those terms."""
    *weights, constant = index
    pairs = list(zip(weights, at, strict=True))
    terms = [sum(weight * axis[n] for weight, axis in pairs) for n in range(rank + 1)]
    return tuple(map(size_of, [*terms[:-1], terms[-1] + constant]))


def _axes_at(block: UserBlock, index: Sequence[Linear], rank: int) -> list[Linear]:
    """Return the values of a block's axes at which it writes this index."""
    written = zip(block.write.indices, index, strict=True)
    found = {own.index(1): given for own, given in written if 1 in own}
    return [found.get(axis, (0,) * (rank + 1)) for axis in range(len(block.extents))]


def _address(access: BufferAccess, rank: int) -> Linear:
    shape = [size_of(int64(size).astype("int64")) for size in access.buffer.shape]
    return _composed((*layout.dense_strides(shape, range(len(shape))), 0), access.indices, rank)


def _likely(size: SizeExpr) -> int:
    """Return what a size or a stride would be if each symbol were long."""
    symbols = all_of(int64(size), ir.Var)
    long = {var: tirx.const(layout.SHORT_AXIS_FROM, var.ty.dtype) for var in symbols}
    found = size_of(tvm.sym.Analyzer().simplify(substitute(int64(size), long)))
    return found if isinstance(found, int) else layout.SHORT_AXIS_FROM
