"""From a kernel's signature to machine code: define, schedule, lower, generate."""

from __future__ import annotations

import contextlib
import json
import os
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import tvm
from tvm import s_tir, tirx

from akg_compare.codegen import linking, nvrtc
from akg_compare.dispatch.gpu import check_frame
from akg_compare.plan.steps import Signature
from akg_compare.runtime.cache import Binary
from akg_compare.runtime.targets import Target
from akg_compare.schedules import cpu, cuda
from akg_compare.schedules.choices import Choices
from akg_compare.schedules.definition import Definition
from akg_compare.schedules.inlining import inline_stages
from akg_compare.schedules.lowering.cpu.kernel import lower as lower_for_cpu
from akg_compare.schedules.lowering.cuda.kernel import lower as lower_for_cuda
from akg_compare.schedules.lowering.nest import Nest
from akg_compare.te.defining import define

BACKENDS = {"cpu": cpu, "cuda": cuda}
_LOWER = {"cpu": lower_for_cpu, "cuda": lower_for_cuda}

# TVM's code generators keep global state. A fork waits too, so that no child inherits it locked.
_one_at_a_time = threading.RLock()
os.register_at_fork(
    before=_one_at_a_time.acquire,
    after_in_parent=_one_at_a_time.release,
    after_in_child=_one_at_a_time.release,
)


class Generated(NamedTuple):
    """A kernel as lowered TIR and as TVM's module of LLVM or CUDA C, and its schedule's notes."""

    tir: Any
    module: Any
    notes: dict[str, Any]


def definition_of(signature: Signature, target: Target) -> Definition:
    """Return what the target's schedule starts from."""
    return inline_stages(define(signature))._replace(vector_bytes=target.vector_bytes)


def generate(
    signature: Signature, target: Target, choices: dict[str, int], name: str = "kernel"
) -> Generated:
    """Return a kernel's code, short of linking it."""
    backend = BACKENDS[target.kind]
    # A context of our own keeps the caller's passes and options out of a cached kernel.
    with _one_at_a_time, tvm.transform.PassContext():
        definition = definition_of(signature, target)
        sch = s_tir.Schedule(definition.func)
        notes = backend.schedule(sch, definition, Choices(choices))
        tvm_target = tvm.target.Target(json.loads(target.options))
        lowered = _LOWER[target.kind](Nest.of(sch, definition))
        if target.kind == "cuda":
            check_frame(len(lowered.params))
        lowered = lowered.with_attr({"global_symbol": name, "target": tvm_target})
        # Only this one pass: the usual pipeline has nothing left to do but simplify.
        module = tirx.transform.LowerIntrin()(tvm.IRModule({name: lowered}))
        with _source_only():
            code = tvm.get_global_func(f"target.build.{tvm_target.kind.name}")(module, tvm_target)
    return Generated(lowered, code, notes)


def build(signature: Signature, target: Target, choices: dict[str, int]) -> Binary:
    """Return a kernel that is ready to load."""
    with _one_at_a_time:
        _, module, notes = generate(signature, target, choices)
        if target.kind == "cuda":
            return Binary(nvrtc.compile_source(nvrtc.source_of(module), target.name).cubin, notes)
        return Binary(linking.link(target.machine, [module], {}, []), notes)


@contextlib.contextmanager
def _source_only() -> Iterator[None]:
    """Stop TVM from compiling CUDA C itself, as it does where it finds a driver."""
    setting = "TVM_COMPILE_FORCE_FALLBACK"
    before = os.environ.get(setting)
    os.environ[setting] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[setting]
        else:
            os.environ[setting] = before
