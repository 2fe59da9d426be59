"""Writes a plan in the form that the native dispatcher (`native/dispatch.c`) carries out."""

from __future__ import annotations

import array
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from akg_compare import dtypes
from akg_compare.errors import TraceError
from akg_compare.ir.program import Program
from akg_compare.plan.steps import Plan, Step, packs_bits, reduced_axes
from akg_compare.runtime.kernels import Kernel

MAX_ARRAYS = 1024
MAX_FRAME = 8192
# Enough for a thread that starts late to leave most of its share to the others.
MAX_TASKS = 512
# Below this many elements a kernel ends sooner than another thread could take the GIL.
_RELEASE_GIL_FROM = 2048
_GLANCE_BYTES = 1 << 17
_SAME_AS_OPERANDS = _NO_FILL = -1


class Word(enum.IntEnum):
    """Where a word of a kernel's frame comes from."""

    FIXED = 0
    POINTER = 1
    ELEMENTS = 2
    REAL = 3
    INTEGER = 4
    INSIDE = 5
    TRUTH = 6
    COMPUTED = 7


Recipe = tuple[int, int, int, int]


class Launch(NamedTuple):
    """A function to call with a frame, in a number of tasks.

    If `glance` is not 0, the first of that many parts is tried alone, in case it sets the flag
    that the frame's word `flag` points to.
    """

    address: int
    tasks: int
    frame: list[Recipe]
    glance: int = 0
    flag: int = 0


class NativePlan(NamedTuple):
    """`code` and `dtypes` are read from C. `keep` holds the libraries that `code` points into."""

    code: bytes
    dtypes: tuple[Any, ...]
    scalars: tuple[int, ...]
    is_flat: bool
    keep: Any


def tasks_for(traffic: int, notes: dict[str, Any]) -> int:
    """Return how many parts to cut a pass into, by its schedule's grain."""
    return max(1, min(MAX_TASKS, traffic // notes["grain"]))


def fixed(word: int) -> Recipe:
    return (Word.FIXED, 0, word, 0)


def pointer(array_number: int) -> Recipe:
    return (Word.POINTER, array_number, 0, 0)


def scalar(program: Program, position: int) -> Recipe:
    """Return how C finds a scalar's word. It handles the usual cases and leaves Python the rest."""
    encoding = program.terms[position].detail
    source = program.terms[program.terms[position].operands[0]]
    if source.op == "constant":
        return fixed(encoding.word(source.detail, "a constant"))
    if source.op != "argument" or encoding.kind == "imag":
        return (Word.COMPUTED, 0, 0, 0)
    if encoding.kind in ("real", "truth"):
        return (Word[encoding.kind.upper()], source.detail, 0, 0)
    low, high = dtypes.integer_range(encoding.dtype)
    kind = Word.INSIDE if encoding.kind == "side" else Word.INTEGER
    return (kind, source.detail, low, min(high, 2**63 - 1))


def translate(
    program: Program, plan: Plan, kernels: Sequence[Kernel], is_tuple: bool, is_flat: bool
) -> NativePlan:
    """Return a plan for C. For `is_flat` operands, try to make one that serves other sizes too."""
    is_flat = is_flat and len(plan.steps) == 1 and _fits_any_size(plan)
    launches = []
    for step, kernel in zip(plan.steps, kernels, strict=True):
        frame = [pointer(each) for each in step.work.inputs + step.work.outputs]
        frame += [scalar(program, each) for each in step.work.scalars]
        frame += [(Word.ELEMENTS, 0, 0, 0)] if is_flat else map(fixed, step.words)
        tasks = tasks_for(step.traffic, kernel.notes)
        launches.append(
            Launch(
                kernel.code.address("kernel"), tasks, frame, _glance(step), len(step.work.inputs)
            )
        )
    scalars = [each for step in plan.steps for each in step.work.scalars]
    follows = [is_flat and fill is None for fill in plan.fills]
    elements = sum(step.elements for step in plan.steps)
    return assemble(
        program, plan, launches, scalars, is_tuple, elements, kernels, follows
    )._replace(is_flat=is_flat)


def assemble(
    program: Program,
    plan: Plan,
    launches: Sequence[Launch],
    scalars: Sequence[int],
    is_tuple: bool,
    elements: int,
    keep: Any,
    follows_operands: Sequence[bool],
) -> NativePlan:
    """Lay out a plan's arrays and faults, with these launches, as words."""
    if len(plan.arrays) > MAX_ARRAYS or any(len(each.frame) > MAX_FRAME for each in launches):
        raise TraceError(
            f"the call needs more than {MAX_ARRAYS} results or {MAX_FRAME} sizes and strides; "
            "split the function, or merge some axes"
        )
    code = [len(program.names), len(plan.arrays), len(program.results), is_tuple]
    code += [len(plan.faults), len(launches), elements >= _RELEASE_GIL_FROM]
    for view, fill, follows in zip(plan.arrays, plan.fills, follows_operands, strict=True):
        code += [
            _SAME_AS_OPERANDS if follows else len(view.shape),
            _NO_FILL if fill is None else fill,
        ]
        code += [] if follows else [*view.shape, *view.byte_strides]
    for launch in launches:
        code += [launch.address, launch.tasks, launch.glance, launch.flag, len(launch.frame)]
        code += [word for recipe in launch.frame for word in recipe]
    code += plan.faults
    return NativePlan(
        array.array("q", code).tobytes(),
        tuple(dtypes.to_numpy(view.dtype) for view in plan.arrays),
        tuple(each for each in scalars if scalar(program, each)[0] != Word.FIXED),
        False,
        keep,
    )


def _glance(step: Step) -> int:
    is_one_flag = [sink.op for sink in step.work.expression.sinks] in (["any"], ["all"])
    is_worth_it = is_one_flag and not reduced_axes(step.work) and step.traffic >= 32 * _GLANCE_BYTES
    return step.traffic // _GLANCE_BYTES if is_worth_it else 0


def _fits_any_size(plan: Plan) -> bool:
    (step,) = plan.steps
    return (
        len(step.words) == 1
        and len(step.work.outputs) == len(plan.arrays)
        and step.elements > 1
        and not reduced_axes(step.work)
        and not packs_bits(step.work)
    )
