"""The steps from a kernel's TE to its code: inline, schedule, lower, emit. Each can be printed."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tvm
from tvm import s_tir, te, tirx

from akg_compare.compiler.lowering.cpu.kernel import lower as lower_cpu
from akg_compare.compiler.lowering.cuda.kernel import lower as lower_cuda
from akg_compare.compiler.lowering.nest import Nest
from akg_compare.errors import TraceError
from akg_compare.ir.plan.launching import Launch
from akg_compare.ir.plan.steps import Signature
from akg_compare.runtime.targets import Target
from akg_compare.schedules import cpu, cuda
from akg_compare.schedules.choices import Choices
from akg_compare.te import elements
from akg_compare.te.inlined.definition import Definition
from akg_compare.te.inlined.inlining import inline_stages
from akg_compare.te.kernel import Stages, define

# A CUDA kernel's parameters may take 4 KiB.
_MOST_CUDA_PARAMETERS = 512


class Backend(NamedTuple):
    """What a kind of target brings."""

    schedule: Callable[[Any, Definition, Choices], Launch]
    lower: Callable[[Nest, bool], Any]


BACKENDS = {"cpu": Backend(cpu.schedule, lower_cpu), "cuda": Backend(cuda.schedule, lower_cuda)}


class Scheduled(NamedTuple):
    """A kernel's loops as its target's schedule leaves them."""

    sch: Any
    definition: Definition
    launch: Launch

    def text(self) -> str:
        """Return the schedule's steps, and the loops that they leave."""
        steps = "\n".join(self.sch.trace.as_python())
        return f"{steps}\n\n{self.sch.mod['main'].script()}"


class Generated(NamedTuple):
    """A kernel as lowered TIR and as TVM's module of LLVM or CUDA C, and how to launch it."""

    tir: Any
    module: Any
    launch: Launch


def defined(signature: Signature, target: Target) -> Stages:
    """Return a kernel's TE, in the target's own instructions where those give the same values."""
    with elements.for_target(target.kind):
        return define(signature)


def text_of(stages: Stages) -> str:
    """Return the TE stages as TVM prints them: a block for each, before any schedule."""
    given = (each.tensor for each in stages.inputs + stages.tables)
    tensors = [each for each in given if isinstance(each.op, te.PlaceholderOp)]
    tensors += (each.tensor for each in stages.outputs)
    return te.create_prim_func([*tensors, *stages.parameters]).script()


def scheduled(stages: Stages, target: Target, choices: Choices) -> Scheduled:
    definition = inline_stages(stages, target.vector_bytes)
    sch = s_tir.Schedule(definition.func)
    return Scheduled(sch, definition, BACKENDS[target.kind].schedule(sch, definition, choices))


def generated(kernel: Scheduled, target: Target, name: str, is_inlined: bool = False) -> Generated:
    """Return a kernel's code, short of linking it. Inlined code takes no frame, but arguments."""
    nest = Nest.of(kernel.sch, kernel.definition)
    lowered = BACKENDS[target.kind].lower(nest, is_inlined)
    if target.kind == "cuda" and len(lowered.params) > _MOST_CUDA_PARAMETERS:
        raise TraceError(
            f"a CUDA kernel takes {_MOST_CUDA_PARAMETERS} pointers, scalars, sizes and strides, "
            f"and this one needs {len(lowered.params)}; split the function"
        )
    # The loop passes of LLVM's higher levels take time and memory quadratic in the stages.
    level = {"opt-level": 1} if nest.definition.is_long and target.kind == "cpu" else {}
    tvm_target = tvm.target.Target(level | json.loads(target.options))
    lowered = lowered.with_attr({"global_symbol": name, "target": tvm_target})
    # Only this one pass: the usual pipeline has nothing left to do but simplify.
    module = tirx.transform.LowerIntrin()(tvm.IRModule({name: lowered}))
    with _source_only():
        code = tvm.get_global_func(f"target.build.{tvm_target.kind.name}")(module, tvm_target)
    launch = kernel.launch._replace(stack=nest.local_bytes, workspace=nest.workspace_bytes)
    return Generated(lowered, code, launch)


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
