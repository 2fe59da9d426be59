"""Gives dlight's rules the blocks that we do not recognise, each rule only where it is right.

Its `GEMV` and `Transpose` are left out, as they need a grid of two dimensions and aligned operands.
"""

from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.s_tir import transform
from tvm.s_tir.dlight import gpu
from tvm.s_tir.schedule import LoopRV, SBlockRV, Schedule

from akg_compare.compiler.user_te import loops
from akg_compare.compiler.user_te.embedding import THREADS, for_each
from akg_compare.compiler.user_te.loops import thread_of
from akg_compare.te.tir.expressions import all_of, substitute
from akg_compare.te.tir.statements import Statement

# An architecture with no tensor cores: their rules round otherwise, and take 30 s to import.
_TARGET = tvm.target.Target({"kind": "cuda", "arch": "sm_60", "max_num_threads": THREADS})
# A row that is shorter is left to one thread.
_SHARED_FROM_TERMS = 64
# A reduction with fewer outputs and more terms than these would leave most of a GPU idle.
_NARROW_ROWS, _NARROW_COLUMNS = (64, 1 << 16), (4096, 1 << 10)
_PARTIAL_TOTALS = 1 << 16
_MOST_BYTES = 48 << 10


def schedule(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Schedule one nest. Where threads cannot share the work of an output, each gets one."""
    if found := shared(func) or _applied(gpu.Fallback(), func):
        return found
    # dlight takes no loops that were split already.
    sch = Schedule(func)
    block = loops.children(sch)[0]
    _bind(sch, block, *loops.loops_of(sch, block))
    return sch.mod["main"]


def shared(func: tirx.PrimFunc) -> tirx.PrimFunc | None:
    """Return one kernel for reductions and any stage that ends them, if a rule is right for it."""
    sch = Schedule(func)
    blocks = [sch.get(each) for each in loops.children(sch)]
    first, last, reductions = blocks[0], blocks[-1], blocks[:-1] or blocks
    if not (loops.is_box(func.body) and all(map(loops.combiner, reductions))) or _wants_parts(
        first
    ):
        return None
    is_even = 0 < loops.outputs(last) <= loops.outputs(first) * loops.terms(first)
    if not (is_even and all(_reads_own_row(each, blocks) for each in blocks[1:])):
        return None
    # `Matmul` pads with zeros whatever the terms are, and only a product makes those add nothing.
    if loops.is_matrix_product(first):
        rules = [gpu.Matmul()] if loops.outputs(last) == loops.outputs(first) else []
    elif all(loops.reduces_rows(n) and loops.terms(n) >= _SHARED_FROM_TERMS for n in reductions):
        rules = [gpu.Reduction(), gpu.GeneralReduction()]
        if len(blocks) == 1 and loops.combiner(first) is not tirx.Add:
            return found if _can_launch(found := _block_for_each(sch)) else None
    else:
        return None
    tried = (_applied(rule, func) for rule in rules)
    return next((each for each in tried if each and _can_launch(each)), None)


def in_parts(func: tirx.PrimFunc) -> tirx.PrimFunc | None:
    """Take a long reduction in parts, a thread each. What merges those is still to be scheduled."""
    sch = Schedule(func)
    block, *others = loops.children(sch)
    if others or not (_wants_parts(stage := sch.get(block)) and loops.is_box(func.body)):
        return None
    by_rows, reduced = loops.reduces_rows(stage), loops.loops_of(sch, block)[1]
    parts = int(min(_PARTIAL_TOTALS // loops.outputs(stage), loops.terms(stage) / 16))
    part = sch.split(sch.fuse(*reduced), [None, parts if by_rows else min(parts, THREADS)])[1]
    partial = sch.rfactor(part, -1 if by_rows else 0)
    (*spatial, part), reduced = loops.loops_of(sch, partial)
    _bind(sch, partial, [*spatial, part] if by_rows else [part, *spatial], reduced)
    # `rfactor` lists the axis of parts first and loops over it last. dlight wants one order.
    sch.reorder_block_iter_var(block, [*range(1, len(sch.get(block).iter_vars)), 0])
    return sch.mod["main"]


def on_one_thread(nest: Statement) -> Statement:
    return for_each((), lambda _: nest, True)


def _bind(sch: Schedule, block: SBlockRV, spatial: list[LoopRV], reduced: list[LoopRV]) -> None:
    spatial = spatial or [sch.add_unit_loop([*reduced, block][0])]
    sch.reorder(*spatial, *reduced)
    blocks, threads = sch.split(sch.fuse(*spatial), [None, THREADS])
    sch.bind(blocks, "blockIdx.x")
    sch.bind(threads, "threadIdx.x")
    if reduced and sch.get(block).init is not None:
        sch.decompose_reduction(block, reduced[0])


def _block_for_each(sch: Schedule) -> tirx.PrimFunc:
    """Share a lone maximum or minimum among a block's threads: dlight has that only for a sum."""
    spatial, reduced = loops.loops_of(sch, loops.children(sch)[0])
    spatial = spatial or [sch.add_unit_loop(reduced[0])]
    sch.reorder(*spatial, *reduced)
    sch.bind(sch.split(sch.fuse(*reduced), [None, THREADS])[1], "threadIdx.x")
    sch.bind(sch.fuse(*spatial), "blockIdx.x")
    return sch.mod["main"]


def _wants_parts(block: s_tir.SBlock) -> bool:
    few, many = _NARROW_ROWS if loops.reduces_rows(block) else _NARROW_COLUMNS
    is_narrow = loops.outputs(block) < few and loops.terms(block) > many
    return is_narrow and loops.combiner(block) is not None


def _reads_own_row(reader: s_tir.SBlock, blocks: Sequence[s_tir.SBlock]) -> bool:
    """Say whether a block reads the others' totals only at its own leading indices."""
    own = loops.axes(reader, tirx.IterVar.DataPar)
    written = {region.source for each in blocks for region in each.writes}
    for load in all_of(reader.body, ir.TensorLoad):
        at = [
            n for n in zip(load.indices, load.source.shape, strict=True) if loops.size(n[1:]) != 1
        ]
        row = [(each.var, each.dom.extent) for each in own[: len(at)]]
        if load.source in written and not tvm_ffi.structural_equal(at, row):
            return False
    return True


def _applied(rule: gpu.base.GPUScheduleRule, func: tirx.PrimFunc) -> tirx.PrimFunc | None:
    try:
        sch = rule.apply(func, _TARGET, False)
    except Exception:
        # A rule declines by returning None, but also by any kind of error.
        return None
    return tvm_ffi.structural_map(sch.mod["main"], (tirx.For, _plain)) if sch else None


def _plain(loop: tirx.For) -> tirx.For:
    """Undo vectors, which spoil bools, and fold y into x: a grid has only 65,535 blocks in y."""
    inner = loop.body
    if loop.kind == tirx.ForKind.VECTORIZED:
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.UNROLLED, inner)
    if (thread_of(loop), thread_of(inner)) not in [
        (f"{n}Idx.y", f"{n}Idx.x") for n in ("block", "thread")
    ]:
        return loop
    both = tirx.Var("fused", inner.loop_var.ty)
    at = {loop.loop_var: both // inner.extent, inner.loop_var: both % inner.extent}
    extent, body = loop.extent * inner.extent, substitute(inner.body, at)
    return tirx.For(
        both, inner.min, extent, inner.kind, body, inner.thread_binding, inner.annotations
    )


def _can_launch(func: tirx.PrimFunc) -> bool:
    """Say whether this is one kernel, of one dimension, with arrays that a block has room for."""
    if not thread_of(func.body.block.body):
        return False
    if any(thread_of(each).endswith(("Idx.y", "Idx.z")) for each in all_of(func.body, tirx.For)):
        return False
    passes = [
        transform.LowerInitBlock(),
        transform.PlanAndUpdateBufferAllocationLocation(),
        transform.ConvertBlocksToOpaque(),
        transform.LiftThreadBinding(),
        transform.CompactBufferAllocation(),
    ]
    try:
        joined = transform.LowerCrossThreadReduction()(tvm.IRModule({"main": func}))
        lowered = tvm.transform.Sequential(passes)(joined)["main"]
    except (RuntimeError, ValueError):
        return False
    arrays = [n for block in all_of(lowered.body, s_tir.SBlock) for n in block.alloc_buffers]
    nbytes = sum(loops.size(each.shape) * each.dtype.itemsize for each in arrays)
    return nbytes <= _MOST_BYTES and not _has_race(joined["main"].body)


def _has_race(body: Statement) -> bool:
    """Say whether TVM missed a reduction across threads, as it does if an index has a cast."""
    threads = {each.loop_var for each in all_of(body, tirx.For) if thread_of(each)}
    return any(
        axis.iter_type == tirx.IterVar.CommReduce and threads & set(all_of(value, ir.Var))
        for each in all_of(body, s_tir.SBlockRealize)
        if each.block.init is not None
        for axis, value in zip(each.block.iter_vars, each.iter_values, strict=True)
    )
