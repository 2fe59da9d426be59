"""Shares among threads the blocks of a user's function that no rule recognises."""

import contextlib
import math
from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.s_tir.schedule import LoopRV, SBlockRV, Schedule

from akg_compare.compiler.user_te.embedding import EMBEDDED, THREADS, for_each
from akg_compare.ir.reductions import Form
from akg_compare.te.checks import may_raise
from akg_compare.te.externs import INDEPENDENT, SCATTERS
from akg_compare.te.tir.buffers import Buffer, address
from akg_compare.te.tir.expressions import Expr, all_of, smaller, substitute
from akg_compare.te.tir.statements import Statement, sequence, when

# Inlining copies a stage into each reader, so a stage larger than this is stored instead.
_INLINED_NODES = 2000
# TVM's simplifier takes about 16 times as long for each of the first, and twice for the second.
_NESTED_CONDITIONS, _NESTED_CASTS = 3, 10
_RUN = 4096
_THREADS_FROM_ELEMENTS = 1 << 16


def schedule(prim_func: tirx.PrimFunc, is_cuda: bool) -> tirx.PrimFunc:
    """Inline stages where that is cheap, and give the rest threads. Reductions stay serial."""
    sch = Schedule(prim_func)
    for block in _open_blocks(sch, is_cuda):
        if _is_cheap_to_inline(sch, block):
            # A result, or a reduction, has to stay.
            with contextlib.suppress(s_tir.ScheduleError):
                sch.compute_inline(block)
    for block in _open_blocks(sch, is_cuda):
        kinds = [axis.iter_type for axis in sch.get(block).iter_vars]
        loops = zip(sch.get_loops(block), kinds, strict=False)
        spatial = [loop for loop, kind in loops if kind == 0]
        if is_cuda:
            _bind(sch, block, spatial)
        elif spatial:
            _cut(sch, spatial)
    func = sch.mod["main"]
    steps = [(tirx.For, _shorten), (s_tir.SBlock, lambda block: _shared_out(block, is_cuda))]
    root = tvm_ffi.structural_map(func.body, steps).block
    return with_root(prim_func, root.body, root.alloc_buffers)


def with_root(func: tirx.PrimFunc, body: Statement, temporaries: Sequence[Buffer]) -> tirx.PrimFunc:
    """Return the function with other contents in its root block."""
    old = func.body.block
    root = s_tir.SBlock([], [], [], old.name_hint, body, None, temporaries, old.match_buffers)
    return func.with_body(s_tir.SBlockRealize([], True, root))


def _open_blocks(sch: Schedule, is_cuda: bool) -> list[SBlockRV]:
    """Return the blocks that may be inlined and given threads."""

    def is_open(block: s_tir.SBlock) -> bool:
        is_done = EMBEDDED in block.annotations or _has_own_threads(block, is_cuda)
        return not (is_done or may_raise(block))

    return [each for each in sch.get_child_blocks(sch.get_sblock("root")) if is_open(sch.get(each))]


def _has_own_threads(block: s_tir.SBlock, is_cuda: bool) -> bool:
    """Say whether a block is an extern stage whose loops can be shared as they are."""
    counts_bins = block.annotations.get(SCATTERS) == Form.BINS.name
    return INDEPENDENT in block.annotations or (is_cuda and counts_bins)


def _shared_out(block: s_tir.SBlock, is_cuda: bool) -> s_tir.SBlock:
    """Give threads to the loops of an extern stage, which no primitive reaches inside its block."""
    if not _has_own_threads(block, is_cuda):
        return block
    body = block.body
    if is_cuda:
        body = sequence(*map(_on_grid, tirx.stmt_list(body)))
    elif isinstance(body, tirx.For):
        body = tirx.For(body.loop_var, body.min, body.extent, tirx.ForKind.PARALLEL, body.body)
    return s_tir.SBlock(
        [], block.reads, block.writes, block.name_hint, body, annotations={EMBEDDED: 1}
    )


def _on_grid(body: Statement) -> Statement:
    """Give a thread to each pass of a nest of loops. A bin's count goes up atomically."""
    counters, extents = list[Expr](), list[Expr]()
    while isinstance(body, tirx.For):
        counters, extents, body = [*counters, body.loop_var], [*extents, body.extent], body.body
    if isinstance(body, tirx.IfThenElse):
        count = address(body.then_case.buffer, *body.then_case.indices)
        # Under nvcc, TVM's `uint64_t` is an `unsigned long`, which has no atomics.
        count = tirx.call_extern("uint64", "reinterpret_cast<unsigned long long*>", count)
        one = tirx.call_extern("uint64", "static_cast<unsigned long long>", 1)
        added = tirx.call_extern("uint64", "atomicAdd", count, one)
        body = when(body.condition, tirx.Evaluate(added))
    return for_each(
        extents, lambda at: substitute(body, dict(zip(counters, at, strict=True))), True
    )


def _is_cheap_to_inline(sch: Schedule, block: SBlockRV) -> bool:
    body, readers = sch.get(block).body, [sch.get(each) for each in sch.get_consumers(block)]
    # A reducer of several words, such as `argmax`, has its value in conditions of its own.
    has_words = any(n.init is not None and isinstance(n.body, tirx.SeqStmt) for n in readers)
    loads = [load.source for each in readers for load in all_of(each.body, ir.TensorLoad)]
    copies = sum(each.same_as(region.source) for each in loads for region in sch.get(block).writes)
    return (
        not (has_words and all_of(body, tirx.Select))
        and len(all_of(body, ir.Expr)) * copies <= _INLINED_NODES
        and _nesting(body, tirx.Select, "condition") < _NESTED_CONDITIONS
        and _nesting(body, tirx.Cast, "value") < _NESTED_CASTS
    )


def _nesting(body: Statement, kind: type, field: str) -> int:
    """Return how deep nodes of a kind lie inside that field of each other."""
    depths: dict[Expr, int] = {}
    for node in all_of(body, kind):
        inner = (depths[each] for each in all_of(getattr(node, field), kind))
        depths[node] = 1 + max(inner, default=0)
    return max(depths.values(), default=0)


def _bind(sch: Schedule, block: SBlockRV, spatial: list[LoopRV]) -> None:
    if not spatial:
        loops = sch.get_loops(block)
        spatial = [sch.add_unit_loop(loops[0] if loops else block)]
    blocks, threads = sch.split(sch.fuse(*spatial), [None, THREADS])
    sch.bind(blocks, "blockIdx.x")
    sch.bind(threads, "threadIdx.x")


def _cut(sch: Schedule, spatial: list[LoopRV]) -> None:
    extents = [sch.get(loop).extent for loop in spatial]
    is_fixed = all(isinstance(extent, tirx.IntImm) for extent in extents)
    if is_fixed and math.prod(map(int, extents)) < _THREADS_FROM_ELEMENTS:
        return
    *outer, last = spatial
    if not isinstance(extents[-1], tirx.IntImm) or int(extents[-1]) > _RUN or not outer:
        outer.append(sch.split(last, [None, _RUN])[0])
    sch.parallel(sch.fuse(*outer))


def _shorten(loop: tirx.For) -> tirx.For:
    """Turn the guard of a ragged run into its loop's end, so that LLVM sees a plain loop."""
    realize = loop.body
    is_guarded = isinstance(getattr(realize, "predicate", None), tirx.LT)
    if not (loop.kind == tirx.ForKind.SERIAL and is_guarded):
        return loop
    terms = tvm.sym.detect_linear_equation(realize.predicate.a, [loop.loop_var])
    if len(terms) != 2 or not (isinstance(terms[0], tirx.IntImm) and int(terms[0]) == 1):
        return loop
    end = smaller(loop.extent, realize.predicate.b - terms[1]).astype(loop.extent.ty.dtype)
    unguarded = s_tir.SBlockRealize(realize.iter_values, True, realize.block)
    return tirx.For(loop.loop_var, loop.min, end, loop.kind, unguarded)
