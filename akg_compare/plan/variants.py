"""The kernels of a compiled library. A pass has one for dense operands and one for any strides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from akg_compare.ir.program import Program
from akg_compare.plan import layout, passes
from akg_compare.plan import steps as planning
from akg_compare.plan.layout import Loops
from akg_compare.plan.passes import Pass, Passes
from akg_compare.plan.steps import Signature, View
from akg_compare.runtime import records
from akg_compare.runtime.targets import Target
from akg_compare.shapes.dims import Dim, same_size
from akg_compare.shapes.rules import surviving_axes
from akg_compare.shapes.spec import Spec

# A run-time size is laid out as if it were this long.
_STAND_IN = layout.SHORT_AXIS_FROM


class Variants(NamedTuple):
    """A pass's two layouts, the dense one's tuned choices, and its bytes of work an element."""

    work: Pass
    dense: Loops
    general: Loops
    choices: dict[str, int]
    traffic: int

    def signature(self, loops: Loops) -> Signature:
        return Signature(self.work.expression, loops.layout)


class Design(NamedTuple):
    """A program's passes for some specs, each with its kernels, and every array by number."""

    split: Passes
    arrays: list[passes.Array]
    variants: list[Variants]


def design(program: Program, inputs: Sequence[Spec | str], target: Target) -> Design:
    """Return the kernels that serve every call that fits these inputs."""
    given = [
        passes.Array(i.shape, i.dtype) if isinstance(i, Spec) else passes.Array((), i)
        for i in inputs
    ]
    split = passes.split(program, [each.shape for each in given])
    arrays = [*given, *split.arrays]
    return Design(split, arrays, [_variants(work, arrays, target) for work in split.passes])


def _variants(work: Pass, arrays: Sequence[passes.Array], target: Target) -> Variants:
    is_fixed = not any(isinstance(size, Dim) for size in work.shape)
    shape = [_STAND_IN if isinstance(size, Dim) or not size else size for size in work.shape]
    views = {}
    for array in work.inputs:
        own, dtype = arrays[array]
        pairs = zip(own, shape[len(shape) - len(own) :], strict=True)
        views[array] = View.dense(
            dtype, [1 if same_size(size, 1) else full for size, full in pairs]
        )
    for array, axes in zip(work.outputs, work.reduced, strict=True):
        own, dtype = arrays[array]
        kept = surviving_axes(len(shape), axes, keepdims=len(own) == len(shape))
        views[array] = View.dense(dtype, [1 if axis in axes else shape[axis] for axis in kept])
    laid_out = work._replace(shape=tuple(shape))
    seen = planning.seen_by(laid_out, views)
    dense = layout.choose(
        shape, range(len(shape)), seen, planning.reduced_axes(work), planning.packs_bits(work)
    )
    elements = math.prod(shape)
    choices = records.choices_for(
        Signature(work.expression, dense.layout), target, elements if is_fixed else None
    )
    traffic = -(-planning.traffic(laid_out, views) // elements)
    return Variants(work, dense, layout.general(len(shape), seen), choices, traffic)
