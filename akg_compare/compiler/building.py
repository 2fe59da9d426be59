"""From a kernel's signature to machine code: define, schedule, lower, generate."""

from __future__ import annotations

import json
import os
import threading
from typing import Any, NamedTuple

import tvm
from tvm import s_tir, tirx

from akg_compare.compiler import linking
from akg_compare.compiler.defining import define
from akg_compare.runtime.cache import Binary
from akg_compare.runtime.planning import Signature
from akg_compare.runtime.targets import Target
from akg_compare.schedules import _BY_KIND
from akg_compare.schedules.choices import Choices
from akg_compare.schedules.inlining import inline_stages
from akg_compare.schedules.nest import Nest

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


def generate(
    signature: Signature, target: Target, choices: dict[str, int], name: str = "kernel"
) -> Generated:
    """Return a kernel's code, short of linking it."""
    backend = _BY_KIND[target.kind]
    # A context of our own keeps the caller's passes and options out of a cached kernel.
    with _one_at_a_time, tvm.transform.PassContext():
        definition = inline_stages(define(signature))
        sch = s_tir.Schedule(definition.func)
        notes = backend.schedule(sch, definition, Choices(choices))
        tvm_target = tvm.target.Target(json.loads(target.options))
        lowered = backend.lower(Nest.of(sch, definition))
        lowered = lowered.with_attr(
            {"global_symbol": name, "target": tvm_target, "tirx.noalias": True}
        )
        # Only this one pass: the usual pipeline has nothing left to do but simplify.
        module = tirx.transform.LowerIntrin()(tvm.IRModule({name: lowered}))
        code = tvm.get_global_func(f"target.build.{tvm_target.kind.name}")(module, tvm_target)
    return Generated(lowered, code, notes)


def build(signature: Signature, target: Target, choices: dict[str, int]) -> Binary:
    """Return a kernel that is ready to load."""
    with _one_at_a_time:
        generated = generate(signature, target, choices)
        return Binary(linking.link(target.machine, [generated.module], {}, []), generated.notes)
