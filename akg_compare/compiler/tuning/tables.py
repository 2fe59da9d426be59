"""What a candidate's earlier passes would have left it: its tables, and its result's length."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from akg_compare.frontend.dispatch.runner import Runner
from akg_compare.frontend.signatures import Call
from akg_compare.ir.ops import Op
from akg_compare.ir.plan.passes import Pass
from akg_compare.ir.plan.steps import SIZED, Plan, Step
from akg_compare.ir.program import Program
from akg_compare.ir.reductions import BLOCK, REDUCTIONS, TILE, Form
from akg_compare.ir.shapes.dims import Shape, symbols_in
from akg_compare.ir.shapes.spec import Spec

Array = np.ndarray[Any, Any]


class Tables(NamedTuple):
    """A kernel's tables by their slots, and the rows or the bins of its result."""

    arrays: dict[int, Array]
    length: int


def of_call(call: Call, plan: Plan, work: Pass, values: Callable[[str, int], Array]) -> Tables:
    """Run the call as far as a pass. `values` gives the elements of an input that is a spec."""
    slots = {n: work.inputs[n] for n, read in enumerate(work.reads) if read.op is Op.TABLE}
    found = symbols_in(plan.split.arrays[work.outputs[0]].shape)
    wanted = [*slots.values(), *(plan.split.lengths[name] for name in found)]
    sized = (plan.arrays[n].size for n, row in work.reductions if row.form in SIZED)
    length = next((each for each in sized if isinstance(each, int)), 1)
    if not wanted:
        return Tables({}, length)
    known = dict(enumerate(call.inputs))
    for position, spec in enumerate(call.inputs):
        if isinstance(given := call.arrays.get(position), np.ndarray):
            known[position] = given
        elif isinstance(spec, Spec):
            shape: Shape = spec.shape
            known[position] = values(spec.dtype, math.prod(shape)).reshape(shape)
    if made := [array for array in dict.fromkeys(wanted) if array not in known]:
        every = (pair for each in plan.split.passes for pair in each.reductions)
        marks = {array for array, row in every if row.form is Form.MARKS}.intersection(made)
        terms = {array: plan.split.terms[array] for array in made}
        terms |= {array: _mask_of(call.program, terms[array]) for array in marks}
        part = call.program._replace(results=tuple(terms.values()))
        known |= zip(made, Runner(part, True).on_host(None, [*known.values()]), strict=True)
        known |= {array: _marks(np.ravel(known[array])) for array in marks}
    arrays = {slot: np.ascontiguousarray(known[array]) for slot, array in slots.items()}
    return Tables(arrays, int(np.ravel(known[wanted[-1]])[0]) if found else length)


def _mask_of(program: Program, position: int) -> int:
    """Return the mask under a selection's bits, or under a running count."""
    while program.terms[position].dtype != "bool":
        position = program.terms[position].operands[0]
    return position


def _marks(mask: Array) -> Array:
    tiles = np.pad(mask, (0, -mask.size % TILE)).reshape(-1, TILE)
    counts, bits = tiles.sum(1, np.int64), np.packbits(tiles, bitorder="little").view(np.int64)
    return np.concatenate([[counts.sum()], counts.cumsum() - counts, bits])


def resized(real: Tables, step: Step, extents: Sequence[int]) -> Tables:
    """Return the tables for other extents. A selection gets a mask with dense and sparse parts."""
    (terms, (sink, *_)), rng = step.work.expression, np.random.default_rng(0)
    form = REDUCTIONS[sink.reduction].form if sink.reduction else None
    if form not in (Form.SELECTION, Form.RUNNING_COUNT):
        return real
    words = terms[sink.term].operands[form is Form.SELECTION :]
    row, bits, *ranks = (terms[each].place for each in words)
    moves = zip(extents, step.loops.layout.accesses[row].strides, strict=True)
    rows = math.prod(extent for extent, stride in moves if stride != 0)
    mask = rng.random(rows) < np.linspace(1, 0, rows) ** 3
    if not ranks:
        return Tables(real.arrays | {bits: _marks(mask)}, int(mask.sum()))
    totals = np.add.reduceat(mask, np.arange(0, rows, BLOCK), dtype=np.int64).cumsum()
    packed = np.pad(np.packbits(mask, bitorder="little"), (0, REDUCTIONS["_bits"].padding))
    own = {bits: packed, ranks[0]: np.concatenate([totals[-1:], totals])}
    return Tables(real.arrays | own, int(totals[-1]))
