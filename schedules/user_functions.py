"""`schedule`: the kernels that arrays get, inside a user's own function or Relax module."""

from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from akg_compare.errors import DTypeError, TargetError
from akg_compare.runtime import processors
from akg_compare.runtime.choosing import target_of
from akg_compare.runtime.targets import Target
from akg_compare.schedules import fallback
from akg_compare.schedules.blocks import Block, block_of, recognised
from akg_compare.schedules.buffers import Buffer
from akg_compare.schedules.embedding import embedded
from akg_compare.schedules.expressions import all_of
from akg_compare.schedules.statements import sequence
from akg_compare.schedules.user_kernels import Sweep
from akg_compare.te.reductions import STOPS_EARLY
from akg_compare.te.user_tensors import RAISE


def schedule(prim_func: Any, target: Any = "cpu") -> Any:
    """Return a scheduled `IRModule` of a function from `te.create_prim_func`, or of a module.

    In a module, such as one from Relax, every TIR function that is not yet scheduled is replaced.
    Elementwise stages and reductions of integers and bools get the schedules that arrays do. Any
    other loop is shared among threads.

    >>> import tvm
    >>> from akg_compare.schedules import schedule
    >>> a = tvm.te.placeholder((1000,), "float32")
    >>> module = schedule(tvm.te.create_prim_func([a, ac.less(a, 0.5)]), "cpu")
    >>> compiled = tvm.tirx.build(module, "llvm")
    """
    if not isinstance(prim_func, tirx.PrimFunc | tvm.IRModule):
        raise DTypeError(
            f"prim_func is a {type(prim_func).__name__}; pass the result of te.create_prim_func, "
            "or an IRModule"
        )
    is_module, machine = isinstance(prim_func, tvm.IRModule), processors.fitted(target_of(target))
    module = prim_func.clone() if is_module else tvm.IRModule({"main": prim_func})
    for name, func in list(module.functions.items()):
        is_open = isinstance(func, tirx.PrimFunc) and not (func.attrs or {}).get(
            "tirx.is_scheduled"
        )
        if is_open and isinstance(func.body, s_tir.SBlockRealize):
            module[name] = _scheduled(func, machine).with_attr("tirx.is_scheduled", True)
    return module


def _scheduled(func: Any, target: Target) -> Any:
    if target.kind == "cuda" and RAISE in func.script():
        raise TargetError(
            "TE on CUDA has no way to report an integer division by zero, or sizes that clash "
            "under a reduction; call the function on tensors or through ac.compile, which do"
        )
    root = func.body.block
    nests = tirx.stmt_list(root.body)
    roots, inlined, others = _sorted(nests, set(root.alloc_buffers))
    statements = []
    for number, nest in enumerate(nests):
        if number in roots:
            statements.append(embedded(Sweep(roots[number], inlined), target))
        elif number in others:
            statements.append(nest)
    body = sequence(*statements)
    used = {r.source for each in all_of(body, s_tir.SBlock) for r in (*each.reads, *each.writes)}
    own = [each for each in root.alloc_buffers if each in used]
    root = s_tir.SBlock([], [], [], root.name_hint, body, None, own, root.match_buffers)
    func = func.with_body(s_tir.SBlockRealize([], True, root))
    return fallback.schedule(func, target.kind == "cuda") if others else func


def _sorted(
    nests: Sequence[Any], temporaries: set[Buffer]
) -> tuple[dict[int, Block], dict[Buffer, Block], set[int]]:
    """Return the blocks that get a kernel, those inlined into one, and the places of the rest."""
    raw = [block_of(nest) for nest in nests]
    if any(each is None for each in raw) or not _each_buffer_is_written_once(raw):
        return {}, {}, set(range(len(nests)))
    writers = {region.source: block for block in raw for region in block.writes}
    roots: dict[int, Block] = {}
    inlined: dict[Buffer, Block] = {}
    others: set[int] = set()
    readers: dict[Buffer, list[int]] = {}
    for number in reversed(range(len(nests))):
        block, written = recognised(nests[number], writers), {r.source for r in raw[number].writes}
        later = [reader for buffer in written for reader in readers.get(buffer, ())]
        if written and written <= temporaries and not later:
            continue
        is_elementwise = block and not block.combiner and written <= temporaries
        if not block or (is_elementwise and others.issuperset(later)):
            others.add(number)
        elif is_elementwise and others.isdisjoint(later):
            inlined[block.write.buffer] = block
        elif written <= temporaries and len(later) == 1 and _only_casts(block, roots.get(later[0])):
            roots[number] = block._replace(
                write=block.write._replace(buffer=roots.pop(later[0]).write.buffer)
            )
        else:
            roots[number] = block
        reads = block.reads.values() if block else [(each.source,) for each in raw[number].reads]
        for buffer, *_ in reads:
            readers.setdefault(buffer, []).append(number)
    return roots, inlined, others


def _each_buffer_is_written_once(blocks: Sequence[Any]) -> bool:
    """Say whether no block overwrites what an earlier one used, so that it may be read late."""
    used: set[Buffer] = set()
    for block in blocks:
        written = {region.source for region in block.writes}
        used.update(region.source for region in block.reads if block.init is None)
        if written & used:
            return False
        used |= written | {region.source for region in block.reads}
    return True


def _only_casts(reduction: Block, reader: Block | None) -> bool:
    """Say whether a block just calls bool the totals of `any` or `all`, which are 0 or 1."""
    if not (reader and STOPS_EARLY in (reduction.attributes or ()) and not reader.combiner):
        return False
    is_cast = isinstance(reader.value, tirx.Cast) and isinstance(reader.value.value, ir.Var)
    sides = ([each.indices, each.buffer.shape] for each in (reader.write, *reader.reads.values()))
    return is_cast and str(reader.value.ty.dtype) == "bool" and tvm_ffi.structural_equal(*sides)
