"""Draws schedule choices with MetaSchedule's search, and builds each draw into a library."""

from __future__ import annotations

import json
import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi.libinfo
from tvm import s_tir, te
from tvm.s_tir import meta_schedule

from akg_compare.codegen import building
from akg_compare.export import header as c_interface
from akg_compare.export import library as libraries
from akg_compare.plan.steps import Signature
from akg_compare.runtime import cpu
from akg_compare.runtime.targets import Target
from akg_compare.schedules.choices import Choices

_CHOICES = "akg.choices"
# This many repeats in a row mean that the space has been covered.
_MOST_REPEATS = 50


class _Sampled(Choices):
    def __init__(self, sch: Any) -> None:
        super().__init__({})
        self._sch = sch

    def pick(self, name: str, default: int, offered: Sequence[int]) -> int:
        # Most good schedules are a few changes from the default.
        odds = [len(offered) / 2 if each == default else 1 for each in offered]
        place = self._sch.sample_categorical(
            list(range(len(offered))), [each / sum(odds) for each in odds]
        )
        return offered[int(self._sch.get(place))]


def defaults(signature: Signature, target: Target) -> dict[str, int]:
    """Return every choice of the default schedule."""
    definition, choices = building.definition_of(signature, target), Choices({})
    building.BACKENDS[target.kind].schedule(s_tir.Schedule(definition.func), definition, choices)
    return choices.taken


def draws(signature: Signature, target: Target, seed: int) -> Iterator[dict[str, int]]:
    """Yield different choices, in an order that depends on `seed` alone, until they run out."""
    definition = building.definition_of(signature, target)

    def sample(sch: Any) -> Any:
        choices = _Sampled(sch)
        building.BACKENDS[target.kind].schedule(
            s_tir.Schedule(definition.func), definition, choices
        )
        sch.annotate(sch.get_sblock("root"), _CHOICES, json.dumps(choices.taken))
        return sch

    space = meta_schedule.space_generator.ScheduleFn(
        sample, sch_rules=[], postprocs=[], mutator_probs={}
    )
    strategy = meta_schedule.search_strategy.ReplayFunc()
    log = meta_schedule.logging.get_logging_func(logging.getLogger(__name__))
    # The Python constructor spends half a minute importing tensor intrinsics, which we do not use.
    make, start = (
        tvm.get_global_func(f"s_tir.meta_schedule.TuneContext{part}") for part in ("", "Initialize")
    )
    context = make(
        carrier({}),
        tvm.target.Target("llvm"),
        space,
        strategy,
        "kernel",
        1,
        seed % (2**31 - 2) + 1,
        log,
    )
    start(context)
    context.pre_tuning(max_trials=2**30, num_trials_per_iter=1)
    seen, repeats = [], 0
    while repeats < _MOST_REPEATS:
        (candidate,) = context.generate_measure_candidates()
        choices = _carried(candidate.sch.mod)
        repeats = repeats + 1 if choices in seen else 0
        if not repeats:
            seen.append(choices)
            yield choices


def carrier(choices: dict[str, int]) -> Any:
    """Return a module that holds choices. MetaSchedule refuses ours, whose sizes are symbolic."""
    sch = s_tir.Schedule(te.create_prim_func([te.compute((1,), lambda index: index)]))
    if choices:
        sch.annotate(sch.get_sblock("root"), _CHOICES, json.dumps(choices))
    return sch.mod


def build(signature: Signature, target: Target, module: Any, *_: Any) -> bytes:
    """Return the library of the candidate that `module` carries, in a builder's worker."""
    _, code, notes = building.generate(signature, target, _carried(module))
    if target.kind == "cuda":
        settings = {
            "GRAIN": notes["block_elements"],
            "MOST_TASKS": notes["most_blocks"],
            "THREADS": notes["threads"],
        }
    else:
        settings = {"GRAIN": notes["grain"], "MOST_TASKS": cpu.MAX_TASKS}
    lines = [c_interface.STATUSES, *(f"#define {name} {value}" for name, value in settings.items())]
    sources = {
        "candidate.h": "\n".join([*lines, *libraries.declarations({"kernel": code}, target), ""]),
        "trial.c": Path(__file__).with_name("trial.c").read_text(),
    }
    includes = [f"-I{path}" for path in tvm_ffi.libinfo.include_paths()]
    # The pool's threads outlive the module, so its code must stay loaded.
    return libraries.link(target, [code], sources, [*includes, "-Wl,-z,nodelete"])


def export(folder: str, library: bytes) -> str:
    """Write a library where a runner can load it."""
    descriptor, path = tempfile.mkstemp(".so", dir=folder)
    with os.fdopen(descriptor, "wb") as file:
        file.write(library)
    return path


def _carried(module: Any) -> dict[str, int]:
    return json.loads(str(module["main"].body.block.annotations[_CHOICES]))
