"""From a kernel's signature to machine code: define, inline, schedule, lower, generate."""

import json
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import tvm
from tvm import s_tir, tirx

from akg_compare.codegen import linking, nvrtc
from akg_compare.errors import TraceError
from akg_compare.plan.launching import Launch
from akg_compare.plan.steps import Signature
from akg_compare.runtime.cache import Binary
from akg_compare.runtime.targets import Target
from akg_compare.schedules import cpu, cuda
from akg_compare.schedules.choices import Choices
from akg_compare.schedules.definition import Definition
from akg_compare.schedules.inlining import inline_stages
from akg_compare.schedules.lowering.cpu.kernel import lower as lower_cpu
from akg_compare.schedules.lowering.cuda.kernel import lower as lower_cuda
from akg_compare.schedules.lowering.nest import Nest
from akg_compare.te.kernel import define

# A CUDA kernel's parameters may take 4 KiB.
_MOST_CUDA_PARAMETERS = 512


class Backend(NamedTuple):
    """What a kind of target brings."""

    schedule: Callable[[Any, Definition, Choices], Launch]
    lower: Callable[[Nest], Any]


BACKENDS = {"cpu": Backend(cpu.schedule, lower_cpu), "cuda": Backend(cuda.schedule, lower_cuda)}


class Generated(NamedTuple):
    """A kernel as lowered TIR and as TVM's module of LLVM or CUDA C, and how to launch it."""

    tir: Any
    module: Any
    launch: Launch


def scheduled(signature: Signature, target: Target, choices: Choices) -> tuple[Nest, Launch]:
    """Return a kernel's loops as its target's schedule leaves them."""
    definition = inline_stages(define(signature), target.vector_bytes)
    sch = s_tir.Schedule(definition.func)
    launch = BACKENDS[target.kind].schedule(sch, definition, choices)
    return Nest.of(sch, definition), launch


def generate(
    signature: Signature, target: Target, choices: dict[str, int], name: str = "kernel"
) -> Generated:
    """Return a kernel's code, short of linking it."""
    nest, launch = scheduled(signature, target, Choices(choices))
    lowered = BACKENDS[target.kind].lower(nest)
    if target.kind == "cuda" and len(lowered.params) > _MOST_CUDA_PARAMETERS:
        raise TraceError(
            f"a CUDA kernel takes {_MOST_CUDA_PARAMETERS} pointers, scalars, sizes and strides, "
            f"and this one needs {len(lowered.params)}; split the function"
        )
    # The loop passes of LLVM's higher levels take time and memory quadratic in the stages.
    level = {"opt-level": 1} if nest.definition.is_long and target.kind == "cpu" else {}
    tvm_target = tvm.target.Target(json.loads(target.options) | level)
    lowered = lowered.with_attr({"global_symbol": name, "target": tvm_target})
    # Only this one pass: the usual pipeline has nothing left to do but simplify.
    module = tirx.transform.LowerIntrin()(tvm.IRModule({name: lowered}))
    # Or TVM would compile CUDA C itself, where it finds a driver.
    os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"
    code = tvm.get_global_func(f"target.build.{tvm_target.kind.name}")(module, tvm_target)
    return Generated(lowered, code, launch._replace(stack=nest.local_bytes))


def build(signature: Signature, target: Target, choices: Iterable[tuple[str, int]]) -> Binary:
    """Return a kernel that is ready to load, and how to launch it."""
    _, module, launch = generate(signature, target, dict(choices))
    if target.kind == "cuda":
        return nvrtc.compile_source(nvrtc.source_of(module), target.name).cubin, launch
    return linking.link(target.machine, [module], {}, []), launch
