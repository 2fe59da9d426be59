"""Draws schedule choices with MetaSchedule's search, and builds each draw into a library."""

import itertools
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
from tvm.s_tir.meta_schedule import search_strategy, space_generator

from akg_compare.codegen import building, linking
from akg_compare.export.library import launcher
from akg_compare.plan import commands, launching
from akg_compare.plan.commands import Command
from akg_compare.plan.steps import Signature, Step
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
        chances = [each / sum(odds) for each in odds]
        place = self._sch.sample_categorical(list(range(len(offered))), chances)
        return offered[int(self._sch.get(place))]


def defaults(signature: Signature, target: Target) -> dict[str, int]:
    """Return every choice of the default schedule."""
    building.scheduled(signature, target, choices := Choices({}))
    return choices.taken


def draws(signature: Signature, target: Target, seed: int) -> Iterator[dict[str, int]]:
    """Yield different choices, in an order that depends on `seed` alone, until they run out."""

    def sample(sch: Any) -> Any:
        building.scheduled(signature, target, choices := _Sampled(sch))
        sch.annotate(sch.get_sblock("root"), _CHOICES, json.dumps(choices.taken))
        return sch

    space = space_generator.ScheduleFn(sample, sch_rules=[], postprocs=[], mutator_probs={})
    strategy = search_strategy.ReplayFunc()
    log = meta_schedule.logging.get_logging_func(logging.getLogger(__name__))
    # The Python constructor spends half a minute importing tensor intrinsics, which we do not use.
    make = tvm.get_global_func("s_tir.meta_schedule.TuneContext")
    state = seed % (2**31 - 2) + 1
    context = make(carrier({}), tvm.target.Target("llvm"), space, strategy, "kernel", 1, state, log)
    tvm.get_global_func("s_tir.meta_schedule.TuneContextInitialize")(context)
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


def build(step: Step, target: Target, module: Any, *_: Any) -> bytes:
    """Return the library of the candidate that `module` carries, in a builder's worker.

    It has a real call's commands, with every number left for a problem to give.
    """
    _, code, launch = building.generate(step.signature, target, _carried(module))
    work, is_cuda = step.work, target.kind == "cuda"
    counted = work.inputs + work.outputs, work.outputs, work.scalars, step.arguments, range(3)
    *groups, (elements, traffic, address) = ([Command() for _ in each] for each in counted)
    step = Step(work._replace(shape=(elements,)), step.loops, groups[3], traffic)
    kernel = launching.Kernel(address, launch)
    listed = launching.run(step, kernel, groups[0], groups[1], groups[2], is_cuda)
    frame = [*itertools.chain(*groups), elements, traffic]
    encoded = commands.encode([*frame, address], listed)
    entry = launcher({"kernel": code}, target, len(frame), encoded)
    trial = Path(__file__).with_name("trial.c").read_text()
    flags = [f"-DON_GPU={int(is_cuda)}", *(f"-I{n}" for n in tvm_ffi.libinfo.include_paths())]
    sources = {"candidate.h": entry, "trial.c": trial}
    return linking.link(target.machine, [] if is_cuda else [code], sources, flags)


def export(library: bytes) -> str:
    """Write a library where a runner can load it. The worker's temporary folder goes with it."""
    descriptor, path = tempfile.mkstemp(".so")
    with os.fdopen(descriptor, "wb") as file:
        file.write(library)
    return path


def _carried(module: Any) -> dict[str, int]:
    return json.loads(str(module["main"].body.block.annotations[_CHOICES]))
