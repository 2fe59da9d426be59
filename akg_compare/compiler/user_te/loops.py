"""What the rules for a block that we do not recognise need to know of its loops."""

import math
from collections.abc import Sequence

import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.s_tir.schedule import LoopRV, SBlockRV, Schedule

from akg_compare.te.tir.buffers import Buffer
from akg_compare.te.tir.expressions import Expr, all_of
from akg_compare.te.tir.statements import Statement

_REORDERED_DTYPES = ("float32", "float64", "int32", "int64")


def children(sch: Schedule) -> list[SBlockRV]:
    return list(sch.get_child_blocks(sch.get_sblock("root")))


def axes(block: s_tir.SBlock, kind: int) -> list[tirx.IterVar]:
    """Return the axes of a kind, such as `IterVar.DataPar`, that have more than one pass."""
    return [n for n in block.iter_vars if n.iter_type == kind and size([n.dom.extent]) != 1]


def size(extents: Sequence[Expr]) -> float:
    """Return the product. A symbolic size is taken to be large."""
    fixed = math.prod(int(each) for each in extents if isinstance(each, tirx.IntImm))
    return fixed if not fixed or all(isinstance(n, tirx.IntImm) for n in extents) else math.inf


def outputs(block: s_tir.SBlock) -> float:
    return size([each.dom.extent for each in axes(block, tirx.IterVar.DataPar)])


def terms(block: s_tir.SBlock) -> float:
    """Return how many values are reduced into each output."""
    return size([each.dom.extent for each in axes(block, tirx.IterVar.CommReduce)])


def loops_of(sch: Schedule, block: SBlockRV) -> tuple[list[LoopRV], list[LoopRV]]:
    """Return the spatial loops round a block, and those that it reduces over."""
    loops = sch.get_loops(block)
    if not loops:
        return [], []
    realizes = all_of(sch.get(loops[-1]), s_tir.SBlockRealize)
    realize = next(each for each in realizes if each.block.same_as(sch.get(block)))
    bound = zip(realize.block.iter_vars, realize.iter_values, strict=True)
    kinds = {var: axis.iter_type for axis, value in bound for var in all_of(value, ir.Var)}
    spatial, reduced = (
        [loop for loop in loops if kinds.get(sch.get(loop).loop_var, tirx.IterVar.DataPar) == kind]
        for kind in (tirx.IterVar.DataPar, tirx.IterVar.CommReduce)
    )
    return spatial, reduced


def is_box(nest: Statement) -> bool:
    """Say whether loops start at 0 and end whatever the others are at, so that they can be cut."""
    found = all_of(nest, tirx.For)
    used = {var for each in found for var in all_of(each.extent, ir.Var)}
    return all(size([each.min]) == 0 and each.loop_var not in used for each in found)


def combiner(block: s_tir.SBlock) -> type | None:
    """Return `Add`, `Max` or `Min` if a block is that reduction, and starts from its identity.

    Only those can be taken in parts: `rfactor` would count any other first value once for each.
    """
    store, start = block.body, getattr(block.init, "value", None)
    if not isinstance(store, tirx.BufferStore) or str(store.buffer.dtype) not in _REORDERED_DTYPES:
        return None
    kind, dtype = type(store.value), str(store.buffer.dtype)
    identities = {
        tirx.Add: tirx.const(0, dtype),
        tirx.Max: tirx.min_value(dtype),
        tirx.Min: tirx.max_value(dtype),
    }
    if start is None or kind not in identities:
        return None
    total = tirx.BufferLoad(store.buffer, store.indices)
    is_plain = tvm_ffi.structural_equal([start, store.value.a], [identities[kind], total])
    return kind if is_plain else None


def is_matrix_product(block: s_tir.SBlock) -> bool:
    """Say whether a block sums products of two reads, each of which serves several outputs."""
    if combiner(block) is not tirx.Add or not isinstance(term := block.body.value.b, tirx.Mul):
        return False
    spatial = {each.var for each in axes(block, tirx.IterVar.DataPar)}
    factors = [each.value if isinstance(each, tirx.Cast) else each for each in (term.a, term.b)]
    return all(
        isinstance(each, ir.TensorLoad) and spatial - set(all_of(each, ir.Var)) for each in factors
    )


def reduces_rows(block: s_tir.SBlock) -> bool:
    """Say whether neighbouring outputs read far apart, as they do in a sum of each row."""
    spatial = axes(block, tirx.IterVar.DataPar)
    for load in all_of(block.body, ir.TensorLoad) if spatial else ():
        indices = [
            n for n, m in zip(load.indices, load.source.shape, strict=True) if size([m]) != 1
        ]
        if any(spatial[-1].var in set(all_of(index, ir.Var)) for index in indices[:-1]):
            return True
    return not spatial


def writes(block: s_tir.SBlock) -> set[Buffer]:
    """TVM lists no regions for the block of an extern stage, so its statements count too."""
    stored = {each.buffer for each in all_of(block.body, tirx.BufferStore)}
    own = {each.buffer for each in all_of(block.body, tirx.AllocBuffer)}
    return {region.source for region in block.writes} | (stored - own)


def addressed(body: Statement) -> set[Buffer]:
    """Return the buffers whose address is passed on, to be read or written."""
    pointers = (n for n in all_of(body, ir.Call) if isinstance(n.ty, ir.PointerType))
    return {
        n for each in pointers for n in all_of(each, ir.Var) if isinstance(n.ty, tirx.BufferType)
    }


def is_on_gpu(nest: Statement) -> bool:
    """Say whether any of it is bound to a GPU's blocks or threads."""
    is_launched = any(each.attr_key == "thread_extent" for each in all_of(nest, tirx.AttrStmt))
    return is_launched or any("Idx." in thread_of(each) for each in all_of(nest, tirx.For))


def thread_of(loop: Statement) -> str:
    binding = getattr(loop, "thread_binding", None)
    return "" if binding is None else str(binding.thread_tag)


def with_root(func: tirx.PrimFunc, body: Statement, temporaries: Sequence[Buffer]) -> tirx.PrimFunc:
    """Return the function with other contents in its root block."""
    old = func.body.block
    root = s_tir.SBlock([], [], [], old.name_hint, body, None, temporaries, old.match_buffers)
    return func.with_body(s_tir.SBlockRealize([], True, root))
