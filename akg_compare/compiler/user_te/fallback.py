"""Schedules the blocks of a user's function that our own rules do not recognise."""

import contextlib
from collections import Counter
from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.s_tir.schedule import SBlockRV, Schedule

from akg_compare.compiler.user_te import cpu_loops, cuda_loops, loops, own_totals
from akg_compare.compiler.user_te.blocks import block_of, is_pure, recognised
from akg_compare.compiler.user_te.embedding import EMBEDDED, for_each
from akg_compare.compiler.user_te.loops import with_root as with_root
from akg_compare.ir.reductions import Form
from akg_compare.te.checks import may_raise
from akg_compare.te.externs import INDEPENDENT, SCATTERS
from akg_compare.te.tir.buffers import Buffer, address
from akg_compare.te.tir.expressions import Expr, all_of, nesting, product, substitute
from akg_compare.te.tir.statements import Statement, sequence, when

# Inlining copies a stage into each reader, so a stage larger than this is stored instead.
_INLINED_NODES = 2000
# TVM's simplifier takes about 16 times as long for each of the first, and twice for the second.
_NESTED_CONDITIONS, _NESTED_CASTS = 3, 10
# The most stages in one of dlight's kernels. A layer norm that is written out has about ten.
_LARGEST_GROUP = 12


def prepared(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Return a function with a root block, which TVM leaves out round a lone extern stage."""
    if isinstance(func.body, s_tir.SBlockRealize) and func.body.block.name_hint != "root":
        root = s_tir.SBlock([], [], [], "root", func.body)
        func = func.with_body(s_tir.SBlockRealize([], True, root))
    # A user may have copied a `Let`, and a `Schedule` wants each variable defined once.
    return tirx.transform.ConvertSSA()(tvm.IRModule({"main": func}))["main"]


def schedule(prim_func: tirx.PrimFunc, is_cuda: bool) -> tirx.PrimFunc:
    """Inline stages where that is cheap, and schedule each of the rest on its own."""
    root = _inlined(own_totals.in_steps(prim_func) if is_cuda else prim_func, is_cuda).body.block
    root = _with_local_words(root) if is_cuda else root
    nests, temporaries, done = list(tirx.stmt_list(root.body)), list(root.alloc_buffers), []
    while nests:
        nest = _unless_empty(nests.pop(0))
        block = block_of(nest)
        if loops.is_on_gpu(nest):
            done.append(nest)
        elif block is None:
            # Loops that were written by hand round several blocks keep their order.
            done.append(cuda_loops.on_one_thread(nest) if is_cuda else nest)
        elif not _is_open(block, is_cuda):
            done.append(nest)
        elif loops.outputs(block):
            one = _apart(prim_func, [nest], temporaries, [])
            parts = cuda_loops.in_parts(one) if is_cuda else None
            made = (parts or (cuda_loops if is_cuda else cpu_loops).schedule(one)).body.block
            done += tirx.stmt_list(made.body)
            temporaries += made.alloc_buffers
            if parts:
                # The merging of the parts is a reduction like any other.
                nests.insert(0, done.pop())
    shared = (s_tir.SBlock, lambda block: _shared_out(block, is_cuda))
    return with_root(prim_func, tvm_ffi.structural_map(sequence(*done), shared), temporaries)


def _unless_empty(nest: Statement) -> Statement:
    """Skip an extern stage with no results. TOPI's scans write a first element regardless."""
    if not isinstance(nest, s_tir.SBlockRealize) or (block := nest.block).iter_vars:
        return nest
    written = sorted(loops.writes(block), key=lambda each: each.name)
    if block.annotations or not (written and all(map(is_pure, all_of(block.body, ir.Call)))):
        return nest
    body = when(tirx.any(*(product(each.shape) > 0 for each in written)), block.body)
    fields = block.reads, block.writes, block.name_hint, body, None, block.alloc_buffers
    return s_tir.SBlockRealize([], nest.predicate, s_tir.SBlock([], *fields, block.match_buffers))


def fused(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Make one CUDA kernel of each group such as a softmax, before our rules take its stages."""
    nests, temporaries = list(tirx.stmt_list(func.body.block.body)), func.body.block.alloc_buffers
    for start, _ in enumerate(nests):
        for end in range(min(start + _LARGEST_GROUP, len(nests)), start + 1, -1):
            if kernel := _kernel_of(func, nests[start:end], [*nests[:start], *nests[end:]]):
                nests[start:end] = [kernel]
                break
    body = sequence(*nests)
    inner = {n for each in all_of(body, s_tir.SBlock) for n in each.alloc_buffers}
    return with_root(func, body, [each for each in temporaries if each not in inner])


def _kernel_of(func: tirx.PrimFunc, group: list[Statement], rest: list[Statement]) -> Statement:
    """Return an opaque block for nests of which only the last writes what others see, or None."""
    blocks, temporaries = [*map(block_of, group)], func.body.block.alloc_buffers
    if not all(each and each.iter_vars and _is_open(each, True) for each in blocks):
        return None
    reductions = [nest for nest in group if block_of(nest).init is not None]
    if not reductions or blocks[-1].init is not None or any(recognised(n, {}) for n in reductions):
        return None
    inner = {region.source for each in blocks[:-1] for region in each.writes}
    # An extern stage lists no regions, but a buffer is a variable wherever it is used.
    if not inner <= set(temporaries) - {var for each in rest for var in all_of(each, ir.Var)}:
        return None
    own, outer = ([n for n in temporaries if (n in inner) is each] for each in (True, False))
    if not (found := cuda_loops.shared(_inlined(_apart(func, group, outer, own), True))):
        return None
    read = dict.fromkeys(n.source for each in blocks for n in each.reads if n.source not in inner)
    reads, writes = (
        [tirx.BufferRegion(n, [*map(ir.Range, n.shape)]) for n in buffers]
        for buffers in (read, [each.source for each in blocks[-1].writes])
    )
    root, name = found.body.block, blocks[-1].name_hint
    block = s_tir.SBlock(
        [], reads, writes, name, root.body, None, root.alloc_buffers, annotations={EMBEDDED: 1}
    )
    return s_tir.SBlockRealize([], True, block)


def _apart(
    func: tirx.PrimFunc, nests: Sequence[Statement], outer: Sequence[Buffer], own: Sequence[Buffer]
) -> tirx.PrimFunc:
    """Return some nests as a function, since TVM's rules take only a whole one."""
    return tirx.PrimFunc([*func.params, *outer], with_root(func, sequence(*nests), own).body)


def _inlined(func: tirx.PrimFunc, is_cuda: bool) -> tirx.PrimFunc:
    sch = Schedule(tvm_ffi.structural_map(func, (s_tir.SBlock, own_totals.with_bare_sum)))
    for block in loops.children(sch):
        if _is_open(sch.get(block), is_cuda) and _is_cheap_to_inline(sch, block):
            # A result, or a reduction, has to stay.
            with contextlib.suppress(s_tir.ScheduleError):
                sch.compute_inline(block)
    return sch.mod["main"]


def _with_local_words(root: s_tir.SBlock) -> s_tir.SBlock:
    """Keep in registers a total that no other stage reads, such as the value of an `argmax`.

    TVM would allocate it inside the kernel, where there is no global memory to be had.
    """
    nests = tirx.stmt_list(root.body)
    users = Counter(var for nest in nests for var in set(all_of(nest, ir.Var)))
    blocks = (each for each in map(block_of, nests) if each and each.init is not None)
    words = {region.source for each in blocks if len(each.writes) > 1 for region in each.writes}
    own = (each for each in root.alloc_buffers if each in words and users[each] == 1)
    local = {n: tirx.decl_buffer(n.shape, n.dtype, n.name, scope="local") for n in own}
    return substitute(root, local) if local else root


def _is_open(block: s_tir.SBlock, is_cuda: bool) -> bool:
    """Say whether a block may be inlined and given threads."""
    is_done = EMBEDDED in block.annotations or _has_own_threads(block, is_cuda)
    return not (is_done or may_raise(block))


def _has_own_threads(block: s_tir.SBlock, is_cuda: bool) -> bool:
    """Say whether a block is an extern stage whose loops can be shared as they are."""
    counts_bins = block.annotations.get(SCATTERS) == Form.BINS.name
    is_by_line = block.annotations.get(SCATTERS) in (Form.RANKED.name, Form.RUNS.name)
    return INDEPENDENT in block.annotations or is_by_line or (is_cuda and counts_bins)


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
        and not any(EMBEDDED in each.annotations for each in readers)
        # That would work each element out many times, and hide the product from its rule.
        and not any(map(loops.is_matrix_product, readers))
        and len(all_of(body, ir.Expr)) * copies <= _INLINED_NODES
        and nesting(body, tirx.Select, "condition") < _NESTED_CONDITIONS
        and nesting(body, tirx.Cast, "value") < _NESTED_CASTS
    )
