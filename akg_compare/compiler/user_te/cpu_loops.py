"""The CPU's schedule for a block that we do not recognise. TVM's own rules were slower."""

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.s_tir.schedule import LoopRV, SBlockRV, Schedule

from akg_compare.compiler.user_te import loops
from akg_compare.compiler.user_te.blocks import block_of
from akg_compare.te.tir.expressions import all_of, substitute
from akg_compare.te.tir.statements import when

_RUN = 4096
_THREADS_FROM_ELEMENTS = 1 << 16
# Fixed, so that a sum has the same bits on any number of threads.
_PARTS, _LANES = 64, 32
# A shorter row is added sooner than its lanes are.
_LONG_ROW = 128
# Of a matrix product's result, which then stays in registers.
_TILE = 4, 64
# As in a window of pooling, which LLVM unrolls.
_FEW_TERMS = 9


def schedule(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Schedule one nest. A sum of rows whose length is symbolic gets two, for short and long."""
    block = block_of(func.body.block.body)
    is_sum = loops.combiner(block) is tirx.Add and loops.is_box(func.body)
    if not (is_sum and loops.reduces_rows(block) and loops.terms(block) > 1):
        return _scheduled(func, False)
    length = loops.axes(block, tirx.IterVar.CommReduce)[-1].dom.extent
    if isinstance(length, tirx.IntImm):
        return _scheduled(func, int(length) >= _LONG_ROW)
    long, short = (_scheduled(func, in_lanes).body.block for in_lanes in (True, False))
    counters = [each.loop_var for each in all_of(short.body, tirx.For)]
    counters += [n.var for each in all_of(short.body, s_tir.SBlock) for n in each.iter_vars]
    renewed = substitute(short.body, {var: tirx.Var(var.name, var.ty) for var in counters})
    body = when(length >= _LONG_ROW, long.body, renewed)
    return loops.with_root(func, body, [*long.alloc_buffers, *short.alloc_buffers])


def _scheduled(func: tirx.PrimFunc, in_lanes: bool) -> tirx.PrimFunc:
    sch = Schedule(func)
    _schedule(sch, loops.children(sch)[0], in_lanes)
    return tvm_ffi.structural_map(sch.mod["main"], (tirx.For, _shortened))


def _schedule(sch: Schedule, block: SBlockRV, in_lanes: bool) -> None:
    stage, (spatial, reduced) = sch.get(block), loops.loops_of(sch, block)
    outputs, terms = loops.outputs(stage), loops.terms(stage)
    is_large = outputs * max(terms, 1) >= _THREADS_FROM_ELEMENTS
    is_box, by_rows = loops.is_box(sch.mod["main"].body), loops.reduces_rows(stage)
    # Only a sum is taken in parts: with a NaN, the answer of TVM's `max` depends on the order.
    is_sum = is_box and loops.combiner(stage) is tirx.Add
    if not reduced or stage.init is None:
        if spatial and is_large:
            sch.parallel(sch.fuse(*_runs(sch, spatial, _RUN)[:-1]))
        return
    sch.reorder(*spatial, *reduced)
    if is_sum and terms >= _THREADS_FROM_ELEMENTS and outputs < (_PARTS if by_rows else _RUN):
        longest = max(reduced, key=lambda loop: loops.size([sch.get(loop).extent]))
        part = sch.split(longest, [_PARTS, None])[0]
        block = sch.rfactor(part, 0)
        spatial, reduced = loops.loops_of(sch, block)
        sch.reorder(*(spatial := [spatial[-1], *spatial[:-1]]), *reduced)
    if is_box and not by_rows and terms > _FEW_TERMS:
        is_product = loops.is_matrix_product(stage)
        *outer, run = _runs(sch, spatial, _TILE[1] if is_product else _RUN // 4)
        tile = [run]
        if is_product:
            outer[-2], rows = sch.split(outer[-2], [None, _TILE[0]])
            tile = [rows, run]
        sch.reorder(*outer, *reduced, *tile)
    elif in_lanes:
        total, lane = block, sch.split(reduced[-1], [None, _LANES])[1]
        block = sch.rfactor(lane, -1)
        (*outer, _), reduced = loops.loops_of(sch, block)
        if outer:
            sch.reverse_compute_at(total, outer[-1])
        sch.set_scope(block, 0, "local")
    else:
        outer = _runs(sch, spatial, _RUN // max(1, min(terms, _RUN)))[:-1] if spatial else []
    if outer and is_large:
        sch.parallel(sch.fuse(*outer))
    # This also gives an empty reduction its first value.
    sch.decompose_reduction(block, reduced[0])


def _runs(sch: Schedule, spatial: list[LoopRV], longest: float) -> list[LoopRV]:
    """Return the loops, with the last cut into runs."""
    *outer, last = spatial
    length = min(longest, loops.size([sch.get(last).extent]))
    return [*outer, *sch.split(last, [None, int(length)])]


def _shortened(loop: tirx.For) -> tirx.For:
    """Turn the guards of a ragged run into its loop's end, so that LLVM sees a plain loop."""
    realize = loop.body
    if loop.kind != tirx.ForKind.SERIAL or not isinstance(realize, s_tir.SBlockRealize):
        return loop
    end, guards, kept = loop.extent, [realize.predicate], tirx.const(True, "bool")
    for guard in guards:
        is_bound = isinstance(guard, tirx.LT)
        line = tvm.sym.detect_linear_equation(guard.a, [loop.loop_var]) if is_bound else ()
        if isinstance(guard, tirx.And):
            guards += [guard.a, guard.b]
        elif line and loops.size([line[0]]) == 1:
            end = tirx.min(end, (guard.b - line[1]).astype(end.ty.dtype))
        else:
            kept = tirx.all(kept, guard)
    if end.same_as(loop.extent):
        return loop
    unguarded = s_tir.SBlockRealize(realize.iter_values, kept, realize.block)
    return tirx.For(loop.loop_var, loop.min, end, loop.kind, unguarded)
