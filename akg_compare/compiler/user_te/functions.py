"""`schedule`: the kernels that arrays get, inside a user's own function or Relax module."""

from collections.abc import Callable, Sequence

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from akg_compare.compiler.user_te import fallback
from akg_compare.compiler.user_te.blocks import UserBlock, block_of, recognised
from akg_compare.compiler.user_te.embedding import embedded
from akg_compare.compiler.user_te.kernels import Fusion
from akg_compare.compiler.user_te.loops import addressed, writes
from akg_compare.errors import DTypeError, TargetError
from akg_compare.runtime import processors
from akg_compare.runtime.choosing import target_of
from akg_compare.runtime.targets import Target
from akg_compare.te.checks import may_raise
from akg_compare.te.reductions import STOPS_EARLY
from akg_compare.te.tir.buffers import Buffer
from akg_compare.te.tir.expressions import all_of
from akg_compare.te.tir.statements import Statement, sequence


def schedule(prim_func: tirx.PrimFunc | tvm.IRModule, target: object = "cpu") -> tvm.IRModule:
    """Return a scheduled `IRModule` of a function from `te.create_prim_func`, or of a module.

    In a module, such as one from Relax, every TIR function that is not yet scheduled is replaced.
    Elementwise stages and reductions of integers and bools get the schedules that arrays do. Any
    other loop gets a rule of dlight's on CUDA, and threads on the CPU.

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
        has_blocks = isinstance(func, tirx.PrimFunc) and isinstance(func.body, s_tir.SBlockRealize)
        if has_blocks and not (func.attrs or {}).get("tirx.is_scheduled"):
            module[name] = _scheduled(func, machine).with_attr("tirx.is_scheduled", True)
    return module


def _scheduled(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    if target.kind == "cuda" and may_raise(func.body):
        raise TargetError(
            "TE on CUDA has no way to report an integer division by zero, a bad bin, or sizes that "
            "do not fit a reduction or a selection; call the function on tensors or through "
            "ac.compile, which do"
        )
    func = fallback.prepared(func)
    func = fallback.fused(func) if target.kind == "cuda" else func
    root = func.body.block
    nests = tirx.stmt_list(root.body)
    roots, inlined, others = sorted_blocks(nests, set(root.alloc_buffers), recognised)
    kernels = {n: embedded(Fusion(roots[n], inlined), target) for n in sorted(roots)}
    body = sequence(*(nest if n in others else kernels.get(n) for n, nest in enumerate(nests)))
    used = buffers_of(body)
    func = fallback.with_root(func, body, [each for each in root.alloc_buffers if each in used])
    return fallback.schedule(func, target.kind == "cuda") if others else func


def buffers_of(body: Statement) -> set[Buffer]:
    return {n for each in all_of(body, s_tir.SBlock) for n in _reads(each) | writes(each)}


def sorted_blocks(
    nests: Sequence[Statement],
    temporaries: set[Buffer],
    recognise: Callable[[Statement, dict[Buffer, s_tir.SBlock]], UserBlock | None],
) -> tuple[dict[int, UserBlock], dict[Buffer, UserBlock], set[int]]:
    """Return the blocks that get a kernel, those inlined into one, and the places of the rest."""
    raw = [block_of(nest) for nest in nests]
    if any(each is None for each in raw) or not _each_buffer_is_written_once(raw):
        return {}, {}, set(range(len(nests)))
    writers = {buffer: block for block in raw for buffer in writes(block)}
    roots: dict[int, UserBlock] = {}
    inlined: dict[Buffer, UserBlock] = {}
    others: set[int] = set()
    readers: dict[Buffer, list[int]] = {}
    for number in reversed(range(len(nests))):
        block, written = recognise(nests[number], writers), writes(raw[number])
        later = [reader for buffer in written for reader in readers.get(buffer, ())]
        if written and written <= temporaries and not later and not may_raise(raw[number]):
            continue
        is_elementwise = block and not (block.combiner or block.masks) and written <= temporaries
        if not block or (is_elementwise and others.issuperset(later)):
            others.add(number)
        elif is_elementwise and others.isdisjoint(later):
            inlined[block.write.buffer] = block
        elif written <= temporaries and len(later) == 1 and _only_casts(block, roots.get(later[0])):
            write = block.write._replace(buffer=roots.pop(later[0]).write.buffer)
            roots[number] = block._replace(write=write)
        else:
            roots[number] = block
        read = block.buffers if block else _reads(raw[number])
        for buffer in read:
            readers.setdefault(buffer, []).append(number)
    return roots, inlined, others


def _each_buffer_is_written_once(blocks: Sequence[s_tir.SBlock]) -> bool:
    """Say whether no block overwrites what an earlier one used, so that it may be read late."""
    used: set[Buffer] = set()
    for block in blocks:
        written, read = writes(block), _reads(block)
        used |= read - written if block.init is not None or not block.iter_vars else read
        if written & used:
            return False
        used |= written
    return True


def _reads(block: s_tir.SBlock) -> set[Buffer]:
    """TVM lists no regions for the block of an extern stage, so its statements count too."""
    loaded = {each.source for each in (*block.reads, *all_of(block.body, ir.TensorLoad))}
    return loaded | addressed(block.body)


def _only_casts(reduction: UserBlock, reader: UserBlock | None) -> bool:
    """Say whether a block just calls bool the totals of `any` or `all`, which are 0 or 1."""
    if not (reader and STOPS_EARLY in reduction.attributes and not reader.combiner) or reader.masks:
        return False
    is_cast = isinstance(reader.value, tirx.Cast) and isinstance(reader.value.value, ir.Var)
    sides = ([each.indices, each.buffer.shape] for each in (reader.write, *reader.reads.values()))
    return is_cast and str(reader.value.ty.dtype) == "bool" and tvm_ffi.structural_equal(*sides)
