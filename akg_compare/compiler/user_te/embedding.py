"""Puts a kernel into a user's function, for TVM's usual build and runtime.

TVM's pipeline would rewrite our lowered loops, and not safely. So they go in as the LLVM IR or the
CUDA C that was generated from them, which TVM inlines into a loop over its own threads.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence

import tvm
from tvm import ir, s_tir, tirx
from tvm.runtime import Module

from akg_compare import dtypes
from akg_compare.compiler import pipeline
from akg_compare.compiler.codegen.nvrtc import PREAMBLE, kernel_in
from akg_compare.compiler.user_te.kernels import Fusion
from akg_compare.ir.plan.commands import ZEROED
from akg_compare.ir.plan.launching import Launch
from akg_compare.ir.plan.steps import MAX_ELEMENTS
from akg_compare.ir.shapes.dims import Shape, SizeExpr
from akg_compare.runtime.targets import Target
from akg_compare.schedules.choices import Choices
from akg_compare.te.broadcasting import unravel
from akg_compare.te.kernel import stored
from akg_compare.te.tir.buffers import Buffer, pointer_type
from akg_compare.te.tir.expressions import ZERO, Expr, ceil_div, int64, product, smaller
from akg_compare.te.tir.statements import Statement, repeat, sequence, when

# On a block that is scheduled already.
EMBEDDED = "akg.embedded"

_SYMBOL = "akg_inlined_kernel"
THREADS = 256
# The target is the user's to choose, and our alias and debug records would clash with theirs.
_TARGET = re.compile(r'"target-(cpu|features)"="[^"]*"')
_RECORDS = re.compile(r",? !(tbaa|dbg) !\d+|(?m:^ *#dbg_.*)")


def embedded(fused: Fusion, target: Target) -> Statement:
    """Return an opaque block that runs the kernel of these blocks."""
    *reads, write = (tirx.BufferRegion(n, [*map(ir.Range, n.shape)]) for n in fused.buffers)
    check = None if fused.root.check is None else tirx.Evaluate(fused.root.check)
    workspaces: list[Buffer] = []
    body, name = sequence(check, *_launches(fused, target, workspaces)), write.source.name
    block = s_tir.SBlock(
        [], reads, [write], f"{name}_kernel", body, None, workspaces, annotations={EMBEDDED: 1}
    )
    return s_tir.SBlockRealize([], True, block)


def _launches(fused: Fusion, target: Target, workspaces: list[Buffer]) -> Iterator[Statement]:
    is_cuda, root = target.kind == "cuda", fused.root
    has_elements = tirx.all(tirx.const(True, "bool"), *(int64(size) > 0 for size in fused.shape))
    for condition, stages, arguments in fused.variants():
        options = pipeline.Options(_portable(target), Choices({}, target), _SYMBOL, is_inlined=True)
        module, launch = pipeline.generate(stages, options)
        cleared = None
        if launch.workspace:
            workspaces.append(tirx.decl_buffer([int64(launch.workspace)], "uint8", "workspace"))
            cleared = _filled(workspaces[-1], (ZEROED,), 0, is_cuda)
            arguments = [*arguments, _pointer(workspaces[-1])]
        run = (_on_blocks if is_cuda else _on_threads)(module, launch, fused, arguments)
        run = sequence(cleared, run)
        shape = tuple(size.astype("int64") for size in fused.buffers[-1].shape)
        size, fill = product(shape), None
        if root.combiner:
            # TVM's simplifier overflows on a bound as large as the limit of elements.
            is_small = launch.fills[0] == MAX_ELEMENTS or size <= launch.fills[0]
            is_needed = tirx.all(size > 0, tirx.any(is_small, tirx.Not(has_elements)))
            fill = _when(is_needed, _filled(fused.buffers[-1], shape, root.identity, is_cuda))
        yield _when(condition, sequence(fill, _when(has_elements, run)))


def _portable(target: Target) -> Target:
    """Leave optimising to the user's build, which an intrinsic for a better CPU would abort."""
    if target.kind == "cuda":
        return target
    options = {"kind": "llvm", "mtriple": f"{target.machine}-linux-gnu", "opt-level": 0}
    return target._replace(options=json.dumps(options))


def _when(condition: Expr, then: Statement) -> Statement:
    known = condition if isinstance(condition, bool) else tvm.sym.Analyzer().simplify(condition)
    return when(bool(known) if isinstance(known, tirx.IntImm) else known, then)


def _pointer(buffer: Buffer, start: SizeExpr = 0) -> Expr:
    """Return an element's address. TVM drops a temporary that only a view of it mentions."""
    dtype = stored(str(buffer.dtype))
    at = tirx.handle_add_byte_offset(buffer.data, int64(start) * dtypes.itemsize(dtype))
    return tirx.reinterpret(pointer_type(dtype), at)


def _call(fused: Fusion, function: str, arguments: Sequence[Expr]) -> Statement:
    pointers = map(_pointer, fused.buffers, fused.starts)
    return tirx.Evaluate(tirx.call_extern("int32", function, *pointers, *arguments))


def _named(code: str) -> tuple[str, str]:
    """Give a kernel a name that no other in the user's module has."""
    name = f"akg_{hashlib.sha256(code.encode()).hexdigest()[:16]}"
    return name, code.replace(_SYMBOL, name)


def _on_threads(
    module: Module, launch: Launch, fused: Fusion, arguments: Sequence[Expr]
) -> Statement:
    name, code = _named(_TARGET.sub("nounwind", _RECORDS.sub("", module.inspect_source("ll"))))
    shares = tirx.max(tirx.truncdiv(fused.traffic, int64(launch.grain)), int64(1))
    # TVM would narrow a 64-bit counter, and the call would then not match the function.
    tasks, task = smaller(shares, launch.most_tasks), tirx.Var("task", "int32")
    one = _call(fused, name, [*arguments, task.astype("int64"), tasks])
    is_alone = isinstance(tasks, tirx.IntImm) and int(tasks) == 1
    kind = tirx.ForKind.SERIAL if is_alone else tirx.ForKind.PARALLEL
    one = tirx.AttrStmt(0, "pragma_import_llvm", ir.StringImm(code), one)
    return tirx.For(task, 0, tasks.astype("int32"), kind, one)


def _on_blocks(
    module: Module, launch: Launch, fused: Fusion, arguments: Sequence[Expr]
) -> Statement:
    head = r'extern "C" __global__ void __launch_bounds__\(\d+\)'
    name, code = _named(re.sub(head, "__device__ __forceinline__ void", kernel_in(module)))
    code = f"namespace {name} {{\n{PREAMBLE}{code}}}\n"
    code = f"#ifndef HAS_{name}\n#define HAS_{name}\n{code}#endif\n"
    assert isinstance(launch.grain, int)
    blocks = smaller(ceil_div(product(fused.shape), launch.grain), launch.most_tasks)
    one = _call(fused, f"{name}::{name}", [*arguments, blocks])
    one = tirx.AttrStmt(0, "pragma_import_c", ir.StringImm(code), one)
    return _on_grid(blocks, launch.threads, lambda _: one)


def _on_grid(blocks: Expr, threads: SizeExpr, body: Callable[[Expr], Statement]) -> Statement:
    block, thread = (tirx.Var(name, "int64") for name in ("block", "thread"))
    nest = body(block * threads + thread)
    for var, extent, tag in (thread, int64(threads), "threadIdx.x"), (block, blocks, "blockIdx.x"):
        binding = tirx.IterVar(None, tirx.Var("iter", "int64"), tirx.IterVar.ThreadIndex, tag)
        nest = tirx.For(var, ZERO, extent, tirx.ForKind.THREAD_BINDING, nest, binding)
    return nest


def for_each(
    shape: Sequence[Expr], body: Callable[[list[Expr]], Statement], is_cuda: bool
) -> Statement:
    """Run a statement at each index of a shape. On a GPU each gets a thread."""
    size = product(shape)

    def one(index: Expr) -> Statement:
        return when(index < size, body(unravel(index, shape)))

    return (
        _on_grid(ceil_div(size, THREADS), THREADS, one) if is_cuda else repeat("element", size, one)
    )


def _filled(buffer: Buffer, shape: Shape, identity: int, is_cuda: bool) -> Statement:
    value = tirx.const(identity, buffer.dtype)
    return for_each(shape, lambda at: tirx.BufferStore(buffer, value, at), is_cuda)
