"""The inputs that candidates are tried on: the call's own for time, special ones for answers."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from akg_compare import dtypes
from akg_compare.compiler.tuning.trials import Problem
from akg_compare.frontend.dispatch.runner import Runner
from akg_compare.frontend.signatures import Call
from akg_compare.ir.ops import Op
from akg_compare.ir.plan.expressions import NO_ARRAY
from akg_compare.ir.plan.layout import Access, dense_strides
from akg_compare.ir.plan.passes import Pass
from akg_compare.ir.plan.steps import SIZED, Plan, Step
from akg_compare.ir.program import Program
from akg_compare.ir.reductions import BLOCK, REDUCTIONS, TILE, Form
from akg_compare.ir.shapes.dims import Shape, symbols_in
from akg_compare.ir.shapes.spec import Spec

_SECONDS_A_TIMING = 0.06
# A pass with this many times fewer elements than the largest keeps its default.
WORTH_TUNING = 1000
# An array of the call's size repeats this many elements: a prime, so they line up with no tile.
_SAMPLE = 65_521
# NumPy's large arrays start this far past a page, and alignment changes timings.
_PAGE, _MISALIGNMENT = 4096, 16
# The last two extents. Between them they end inside the first and a later tile of every schedule.
_RAGGED = ((3, 5), (37, 8209), (2053, 67))
_SPECIAL = (0.0, -0.0, 1.0, -1.0, 0.1, math.inf, -math.inf, math.nan, 1e-45, 5e-324, 65504.0, 1e300)


class Job(NamedTuple):
    """A step, its problem to time, and then those to check."""

    step: Step
    problems: list[Problem]


def jobs(call: Call, plan: Plan, has_out: bool) -> list[Job]:
    """Return a job for each step worth one. A timed problem allocates all but the call's `out`."""
    arrays = {n: each for n, each in call.arrays.items() if isinstance(each, np.ndarray)}
    allocated, found = set(plan.arrays) - set(plan.split.results[:has_out]), []
    steps = [step for step in plan.steps if isinstance(step.elements, int)]
    most = max((step.elements for step in steps), default=0)
    for step in (each for each in steps if each.elements * WORTH_TUNING >= most):
        fixed = [Form.RANKS, Form.SET, Form.ORDERED, Form.RUNS]
        fixed += [] if plan.split.on_gpu else [Form.SCAN, Form.RANKED]
        if any(row.form in fixed for _, row in step.work.reductions):
            continue
        scalars, layout = (
            call.program.scalar_values(call.inputs, step.work.scalars),
            step.loops.layout,
        )
        given: Any = iter(step.arguments)
        extents = [next(given) for _ in range(layout.rank)]
        strides = [[next(given) if s is None else s for s in own] for own, _ in layout.accesses]
        timed = _Timed(arrays, allocated & set(step.work.outputs))
        real = _tables(call, plan, step.work)
        made = [_problem(step, extents, scalars, real, strides, timed)]
        for rows, columns in _RAGGED:
            short = layout.short_axis
            last = [rows * columns // short, short] if short else [rows, columns]
            ragged = [*[1] * layout.rank, 2, *last][-layout.rank :]
            ragged = ragged if layout.rank > 1 else [rows * columns]
            made.append(_problem(step, ragged, scalars, _resized(real, step, ragged)))
        # Only the call's own size and strides reach some of the code, such as streamed stores.
        made.append(_problem(step, extents, scalars, real, strides))
        found.append(Job(step, made))
    return found


class Tables(NamedTuple):
    """A kernel's tables by their slots, and the rows or the bins of its result."""

    arrays: dict[int, np.ndarray]
    length: int


class _Timed(NamedTuple):
    """What the real call has: its arrays, and those that it allocates."""

    arrays: dict[int, np.ndarray]
    allocated: set[int]


def _problem(
    step: Step,
    extents: Sequence[int],
    scalars: Sequence[float],
    whole: Tables,
    own_strides: Sequence[list[int]] = (),
    timed: _Timed | None = None,
) -> Problem:
    work, elements, rng = step.work, math.prod(extents), np.random.default_rng(0)
    rows = dict(work.reductions)
    types = [read.dtype for read in work.reads] + [sink.dtype for sink in work.expression.sinks]
    table, free_strides, samples, results, sizes = [], [], [], [], []
    lengths = list(work.numbers)
    arena = sample_at = 0
    for slot, array in enumerate(work.inputs + work.outputs):
        dtype, access = types[slot], step.loops.layout.accesses[slot]
        width, unit = dtypes.width(dtype), dtypes.itemsize(part := dtypes.part_of(dtype))
        form = rows[array].form if array in rows else Form.TOTALS
        is_index = form in (Form.BITS, Form.PLACE)
        strides = own_strides[slot] if own_strides else _strides(access, extents, width, is_index)
        free_strides += [s for axis, s in enumerate(strides) if access.strides[axis] is None]
        reaches = [(n - 1) * stride for n, stride in zip(extents, strides, strict=True)]
        span = 1 if array == NO_ARRAY else sum(map(abs, reaches)) + width
        count = rows[array].shape((elements,), (), False)[0] if is_index else span
        count *= whole.length if form.is_scatter else 1
        if form in (Form.MARKS, Form.RUNNING_COUNT, Form.SCAN):
            (count,) = rows[array].shape((elements,), (), False)
        held, lead = min(count, _SAMPLE * width) if own_strides else count, _MISALIGNMENT
        if slot in whole.arrays:
            sample = whole.arrays[slot].view(np.uint8)
            lengths += (count := sample.size // unit), 1
        elif timed and array in timed.arrays and _holds(timed.arrays[array], held * unit):
            low = byte_bounds(timed.arrays[array])[0]
            sample, lead = np.frombuffer(ctypes.string_at(low, held * unit), np.uint8), low % _PAGE
        else:
            sample = (_ordinary(part, held) if timed else _special(part, held, rng)).view(np.uint8)
        first = -sum(reach for reach in reaches if reach < 0) * unit
        is_allocated = timed is not None and array in timed.allocated
        table += [arena + lead, count * unit, first, sample_at, sample.size, is_allocated]
        if array in work.outputs:
            largest = dtypes.bits_of(math.inf, part) if dtypes.is_inexact(dtype) else 256**unit - 1
            results.append((slice(sample_at, sample_at + sample.size), unit, largest))
            sizes.append(count)
            lengths += [count] * (form in SIZED)
        samples.append(sample)
        arena += (count * unit // _PAGE + 2) * _PAGE
        sample_at += sample.size
    kinds = ("float64" if type(n) is float else "uint64" if n > 0 else "int64" for n in scalars)
    bits = list(map(dtypes.bits_of, scalars, kinds))
    traffic = step.traffic * elements // step.elements
    # The last two are the GPU and its stream.
    numbers = [*bits, *extents, *free_strides, *lengths, elements, traffic, 0, 0]
    frame = [*[0] * len(types), *sizes, *numbers]
    header = [0, int(bool(timed) * _SECONDS_A_TIMING * 1e9), 0, arena, len(types), len(frame)]
    return Problem(np.array([*header, *table, *frame], np.int64), np.concatenate(samples), results)


def _holds(array: np.ndarray, size: int) -> bool:
    low, high = byte_bounds(array)
    return size <= high - low


def _strides(access: Access, extents: Sequence[int], width: int, is_index: bool) -> list[int]:
    """Keep the strides that are compiled in, and lay the other axes outside those."""
    if is_index:
        dense = dense_strides(extents, range(len(extents)))
        return [dense[axis] if s is None else s for axis, s in enumerate(access.strides)]
    strides = [fixed or 0 for fixed in access.strides]
    step = max(width, *(abs(stride) * n for stride, n in zip(strides, extents, strict=True)))
    for axis in reversed(range(len(extents))):
        if access.strides[axis] is None:
            strides[axis], step = step, step * extents[axis]
    return strides


def _ordinary(dtype: str, count: int) -> np.ndarray:
    """Return values that are the same in every operand, so that no test of equality stops early."""
    return np.resize(np.arange(1, 101).astype(dtypes.to_numpy(dtype)), count)


def _special(dtype: str, count: int, rng: np.random.Generator) -> np.ndarray:
    if dtype in dtypes.INTEGERS:
        low, high = dtypes.integer_range(dtype)
        return rng.choice(np.array([low, low + 1, 0, 1, 2, high - 1, high], dtype), count)
    with np.errstate(all="ignore"):
        return rng.choice(np.array(_SPECIAL).astype(dtypes.to_numpy(dtype)), count)


def _tables(call: Call, plan: Plan, work: Pass) -> Tables:
    """Run the call as far as a pass."""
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
            known[position] = _ordinary(spec.dtype, math.prod(shape)).reshape(shape)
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


def _marks(mask: np.ndarray) -> np.ndarray:
    tiles = np.pad(mask, (0, -mask.size % TILE)).reshape(-1, TILE)
    counts, bits = tiles.sum(1, np.int64), np.packbits(tiles, bitorder="little").view(np.int64)
    return np.concatenate([[counts.sum()], counts.cumsum() - counts, bits])


def _resized(real: Tables, step: Step, extents: Sequence[int]) -> Tables:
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
