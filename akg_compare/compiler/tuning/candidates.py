"""Builds a candidate schedule into a library that `trial.c` can time."""

import itertools
from pathlib import Path

import tvm_ffi.libinfo

from akg_compare.compiler import building, pipeline
from akg_compare.compiler.codegen import linking
from akg_compare.compiler.export.library import launcher
from akg_compare.ir.plan import encoding, launching
from akg_compare.ir.plan.commands import Command
from akg_compare.ir.plan.steps import Signature, Step
from akg_compare.runtime.targets import Target
from akg_compare.schedules.choices import Choices


def default_choices(
    signature: Signature, target: Target
) -> tuple[dict[str, int], dict[str, list[int]]]:
    """Return the choices that the default schedule takes, and those that it offers."""
    pipeline.run(signature, pipeline.Options(target, choices := Choices({}, target)), "schedule")
    return choices.taken, choices.offered


def build(step: Step, target: Target, choices: dict[str, int]) -> bytes:
    """Return a library with a real call's commands, and every number left for a problem to give."""
    code, launch = building.generate(step.signature, target, choices)
    work, is_cuda = step.work, target.kind == "cuda"
    counted = work.inputs + work.outputs, work.outputs, work.scalars, step.arguments, range(3)
    *groups, (elements, traffic, address) = ([Command() for _ in each] for each in counted)
    step = Step(work._replace(shape=(elements,)), step.loops, groups[3], traffic)
    kernel = launching.Launchable(address, launch)
    # A result of one element, which a call may try to decide before it wakes any thread.
    is_whole = work.reduced == (tuple(range(len(work.shape))),)
    is_lone = is_whole and all(row.stops_early for _, row in work.reductions)
    listed = launching.run(
        step, kernel, groups[0], [1] if is_lone else groups[1], groups[2], is_cuda
    )
    frame = [*itertools.chain(*groups), elements, traffic]
    encoded = encoding.encode([*frame, address], listed)
    entry = launcher({"kernel": code}, target, len(frame), encoded)
    trial = Path(__file__).with_name("trial.c").read_text()
    flags = [f"-DON_GPU={int(is_cuda)}", *(f"-I{n}" for n in tvm_ffi.libinfo.include_paths())]
    sources = {"candidate.h": entry, "trial.c": trial}
    return linking.link(target.machine, [] if is_cuda else [code], sources, flags)
