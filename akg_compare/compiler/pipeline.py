"""The passes from a kernel's signature to its code. The result of each can be printed."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tvm
from tvm import s_tir, te, tirx

from akg_compare.compiler.codegen import nvrtc
from akg_compare.compiler.lowering.cpu import kernel as cpu_kernel
from akg_compare.compiler.lowering.cpu import passes as cpu_passes
from akg_compare.compiler.lowering.cpu.hoisting import hoisted
from akg_compare.compiler.lowering.cuda import kernel as cuda_kernel
from akg_compare.compiler.lowering.nest import Nest
from akg_compare.errors import OptionError
from akg_compare.ir.plan.launching import Launch
from akg_compare.ir.plan.steps import Signature
from akg_compare.runtime.targets import Target
from akg_compare.schedules import cpu, cuda
from akg_compare.schedules.choices import Choices, ScheduleRule
from akg_compare.te import elements
from akg_compare.te.inlined.definition import Definition
from akg_compare.te.inlined.inlining import inline_stages
from akg_compare.te.kernel import Stages, define


class Options(NamedTuple):
    """What every pass is told. An inlined kernel takes arguments instead of a frame."""

    target: Target
    choices: Choices
    name: str = "kernel"
    is_inlined: bool = False


class Scheduled(NamedTuple):
    sch: s_tir.Schedule
    definition: Definition
    launch: Launch


class Lowered(NamedTuple):
    func: tirx.PrimFunc
    definition: Definition
    launch: Launch


class Generated(NamedTuple):
    """TVM's module of LLVM IR or CUDA C, and how to launch its kernel."""

    module: tvm.runtime.Module
    launch: Launch


class NamedPass(NamedTuple):
    """`apply` takes the previous pass's result and the options. `text` prints its own result."""

    name: str
    apply: Callable[[Any, Options], object]
    text: Callable[[Any], str] = lambda result: result.func.script()


def _define(kernel: Signature | Stages, options: Options) -> Stages:
    """Write the TE, in the target's own instructions where those give the same values."""
    if isinstance(kernel, Stages):
        return kernel
    with elements.for_target(options.target.kind):
        return define(hoisted(kernel) if options.target.kind == "cpu" else kernel)


def _te_text(stages: Stages) -> str:
    given = (each.tensor for each in stages.inputs + stages.tables)
    tensors = [each for each in given if isinstance(each.op, te.PlaceholderOp)]
    tensors += (each.tensor for each in stages.outputs)
    return te.create_prim_func([*tensors, *stages.parameters]).script()


def _schedule(rule: ScheduleRule) -> NamedPass:
    def apply(definition: Definition, options: Options) -> Scheduled:
        sch = s_tir.Schedule(definition.func)
        return Scheduled(sch, definition, rule(sch, definition, options.choices))

    def text(kernel: Scheduled) -> str:
        return "\n".join([*kernel.sch.trace.as_python(), "", kernel.sch.mod["main"].script()])

    return NamedPass("schedule", apply, text)


def _loops(lower: Callable[[Nest, bool], tirx.PrimFunc]) -> NamedPass:
    def apply(kernel: Scheduled, options: Options) -> Lowered:
        func = lower(nest := Nest(kernel.sch, kernel.definition), options.is_inlined)
        launch = kernel.launch._replace(stack=nest.local_bytes, workspace=nest.workspace_bytes)
        return Lowered(func, kernel.definition, launch)

    return NamedPass("loops", apply)


def _rewrite(name: str, transform: Callable[[tirx.PrimFunc], tirx.PrimFunc]) -> NamedPass:
    return NamedPass(name, lambda kernel, _: kernel._replace(func=transform(kernel.func)))


def _shuffle(kernel: Lowered, options: Options) -> Lowered:
    return kernel._replace(func=cpu_passes.shuffle_loads(kernel.func, options.target.vector_bytes))


def _tvm(transform: tvm.transform.Pass) -> Callable[[tirx.PrimFunc], tirx.PrimFunc]:
    return lambda func: transform(tvm.IRModule({"main": func}))["main"]


def _lower_intrinsics(kernel: Lowered, options: Options) -> Lowered:
    # The loop passes of LLVM's higher levels take time and memory quadratic in the stages.
    level = {"opt-level": 1} if kernel.definition.is_long and options.target.kind == "cpu" else {}
    target = tvm.target.Target(level | json.loads(options.target.options))
    func = kernel.func.with_attr({"global_symbol": options.name, "target": target})
    return kernel._replace(func=_tvm(tirx.transform.LowerIntrin())(func))


def _emit(kernel: Lowered, options: Options) -> Generated:
    return Generated(emitted(kernel.func), kernel.launch)


def emitted(func: tirx.PrimFunc) -> tvm.runtime.Module:
    """Return the LLVM IR or the CUDA C of a function that is lowered, named and has its target."""
    name, target = str(func.attrs["global_symbol"]), func.attrs["target"]
    build = tvm.get_global_func(f"target.build.{target.kind.name}")
    with _source_only():
        return build(tvm.IRModule({name: func}), target)


def _ptx(code: Generated, options: Options) -> str:
    return nvrtc.compile_source(nvrtc.source_of(code.module), options.target.name).ptx


_TE = NamedPass("te", _define, _te_text)
_INLINE = NamedPass("inline", lambda stages, opts: inline_stages(stages, opts.target.vector_bytes))

# The rest of TVM's usual pipeline has nothing left to do but simplify, which is not safe here.
PASSES = {
    "cpu": [
        _TE,
        _INLINE,
        _schedule(cpu.schedule),
        _loops(cpu_kernel.lower),
        _rewrite("stream", cpu_passes.stream_stores),
        _rewrite("vectorize", cpu_passes.vectorize),
        NamedPass("shuffle", _shuffle),
        _rewrite("builtins", cpu_passes.import_builtins),
        NamedPass("tir", _lower_intrinsics),
        NamedPass("llvm", _emit, lambda code: code.module.inspect_source("ll")),
        NamedPass("asm", lambda code, _: code.module.inspect_source("s"), str),
    ],
    "cuda": [
        _TE,
        _INLINE,
        _schedule(cuda.schedule),
        _loops(cuda_kernel.lower),
        # An element's statements come once for full batches and once for ragged ones.
        _rewrite("ssa", _tvm(tirx.transform.ConvertSSA())),
        NamedPass("tir", _lower_intrinsics),
        NamedPass("cuda", _emit, lambda code: nvrtc.source_of(code.module)),
        NamedPass("ptx", _ptx, str),
    ],
}


def run(kernel: Signature | Stages, options: Options, until: str) -> object:
    """Return the result of the named pass."""
    result: object = kernel
    for each in passes_up_to(options.target, until):
        result = each.apply(result, options)
    return result


def source(kernel: Signature, options: Options, after: str) -> str:
    """Return the kernel as text, after the named pass."""
    return passes_up_to(options.target, after)[-1].text(run(kernel, options, after))


def generate(kernel: Signature | Stages, options: Options) -> Generated:
    """Return a kernel's code, short of linking it."""
    code = run(kernel, options, "llvm" if options.target.kind == "cpu" else "cuda")
    assert isinstance(code, Generated)
    return code


def passes_up_to(target: Target, last: str) -> list[NamedPass]:
    names = [each.name for each in PASSES[target.kind]]
    if last not in names:
        raise OptionError(f"a {target.kind} kernel has no {last!r} source; use {', '.join(names)}")
    return PASSES[target.kind][: names.index(last) + 1]


@contextlib.contextmanager
def _source_only() -> Iterator[None]:
    """Keep TVM from compiling CUDA C itself, as it does where it finds a driver."""
    name = "TVM_COMPILE_FORCE_FALLBACK"
    users, os.environ[name] = os.environ.get(name), "1"
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({name: users} if users else {})
