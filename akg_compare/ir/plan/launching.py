"""Turns a plan and its kernels into commands: allocate, fill, launch and check."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from akg_compare import dtypes
from akg_compare.ir.plan import commands, digits, ranking, scanning
from akg_compare.ir.plan.commands import Code, Number, Numbers, Status, at_most, compute, negation
from akg_compare.ir.plan.expressions import NO_ARRAY
from akg_compare.ir.plan.passes import Pass
from akg_compare.ir.plan.steps import MAX_ELEMENTS, Plan, Step
from akg_compare.ir.reductions import REDUCTIONS, Form
from akg_compare.ir.shapes.dims import symbols_in

Numbered = Mapping[int, Number]

# A reduction that may stop early tries this much of its work before it wakes any thread.
_FIRST_TRY_BYTES, _FIRST_TRY_FROM_PARTS = 1 << 17, 32
# A float sum has partial totals of two words each. They are fixed, so that it is reproducible.
PART_BYTES, _PART_ELEMENTS, _MOST_PARTS, _MOST_CELLS = 16, 1 << 15, 1024, 1 << 16
# Each task clears and merges its own bins, so it should have this many elements for each.
_ELEMENTS_A_BIN = 32
# With no elements, these results are empty or stay as they were.
_NEVER_FILLED = (Form.SELECTION, Form.ORDERED, Form.ATOMIC, Form.SCAN, Form.RUNNING_COUNT)


class Launch(NamedTuple):
    """How a schedule wants its kernel launched."""

    # The bytes of traffic that are worth a task on the CPU, or the elements of a CUDA block.
    grain: Number
    most_tasks: Number
    # The threads of a CUDA block, and the bytes of stack that a CPU kernel takes.
    threads: Number = 0
    stack: Number = 0
    # For each output: up to this many elements, it must start as its reduction's identity.
    fills: Numbers = ()
    # The bytes of `commands.workspace` that a CUDA kernel takes, at the end of its frame.
    workspace: int = 0
    # Up to this many bins are counted in that workspace, and their array needs no fill.
    own_bins: int = 0
    # For a GPU's radix select, its `digits.Shares`.
    shares: Sequence[int] = ()


class Launchable(NamedTuple):
    """What to launch, and how."""

    address: Number
    launch: Launch


class Buffers(NamedTuple):
    """Where a call's arrays are, or come from."""

    # The address of each array that the caller holds.
    given: Numbered
    # For a result whose length the data decides, in an export: who allocates it.
    makers: Numbered = MappingProxyType({})
    most_bytes: int = 2**63 - 1


def commands_for(
    plan: Plan, kernels: Sequence[Launchable], memory: Buffers, scalars: Numbered, is_cuda: bool
) -> Iterator[commands.Listed]:
    """Yield a call's commands.

    All that can fail comes before the first write, but for what only the data can show.
    """
    addresses, numbers = {NO_ARRAY: 0, **memory.given}, {n: at for at, n in enumerate(plan.arrays)}
    found = plan.split.lengths.keys()
    late = {array for array, (shape, _) in plan.split.arrays.items() if found & symbols_in(shape)}
    fallbacks: list[Number] = []
    unread: list[int] = []

    def allocated(arrays: Iterable[int]) -> Iterator[Number]:
        for array in (each for each in arrays if each not in addresses):
            view = plan.arrays[array]
            if array in late:
                fits = at_most(view.nbytes, memory.most_bytes)
                yield commands.require(fits, Status.OUT_OF_MEMORY)
            addresses[array] = commands.allocate(numbers[array], view, memory.makers.get(array))
            if array in memory.makers:
                # With no room the call goes on in memory of its own, to find the other lengths too.
                fallbacks.append(commands.scratch(view.nbytes * negation(addresses[array])))
                addresses[array] += fallbacks[-1]
            yield addresses[array]

    def read_back() -> Iterator[commands.Listed]:
        """Read all the flags and lengths that are waiting, so that a GPU is waited for once."""
        for array in unread:
            if array in plan.split.faults:
                has_failed = commands.read(addresses[array], "bool")
                yield commands.require(negation(has_failed), Status[plan.split.faults[array].name])
            if array in plan.lengths:
                size, checks = plan.lengths[array]
                yield from (commands.Found(size, commands.read(addresses[array], "int64")), *checks)
        unread.clear()

    yield from plan.checks
    heirs = dict(_heirs(plan))
    yield from allocated(n for n in plan.arrays if n not in late and n not in heirs)
    addresses |= {heir: addresses[array] for heir, array in heirs.items()}
    for work in plan.split.passes:
        if not work.lengths:
            yield from _checks(work)
    for work in plan.split.passes:
        if work.lengths or late.intersection(work.inputs + work.outputs):
            yield from read_back()
        yield from (*_checks(work), *allocated(work.outputs))
        yield from (commands.recycle(addresses[n]) for n in work.outputs if n in heirs)
        if work.elements == 0 or work.skipped:
            # Later passes may read what this one has no need to write.
            yield from (commands.fill(addresses[array], 0, "bool", 0) for array in work.outputs)
        for array, row in work.reductions:
            # No kernel runs on nothing, and every total is then the identity.
            view = plan.arrays[array]
            when = negation(work.elements) * (row.form not in _NEVER_FILLED)
            identity = row.identity(view.dtype)
            yield commands.fill(addresses[array], view.size, view.dtype, identity, when)
        for step, kernel in zip(plan.steps, kernels, strict=True):
            if step.work.turn == work.turn:
                starts = zip(work.inputs + work.outputs, step.offsets, strict=True)
                pointers = [addresses[array] + offset for array, offset in starts]
                sizes = [plan.arrays[each].size for each in work.outputs]
                taken = [scalars[each] for each in work.scalars]
                yield from run(step, kernel, pointers, sizes, taken, is_cuda)
        # A flag may say that a length is wrong, so it comes first.
        unread += sorted(work.outputs, key=lambda array: array in plan.lengths)
    yield from read_back()
    yield commands.require(negation(sum(fallbacks)), Status.NO_ROOM)


def _heirs(plan: Plan) -> Iterator[tuple[int, int]]:
    """Yield each round of a sort that can take a spent one's memory, and whose that was first."""
    passes, arrays = plan.split.passes, plan.split.arrays
    last = {array: work.turn for work in passes for array in work.inputs}
    free_after: dict[int, int] = {}
    for work in passes:
        for array in (n for n, row in work.reductions if row.form is Form.RUNS):
            spent = (n for n, turn in free_after.items() if turn < work.turn)
            owner = next((n for n in spent if str(arrays[n]) == str(arrays[array])), array)
            free_after[owner] = last.get(array, work.turn)
            yield from [(array, owner)] if owner != array else []


def _checks(work: Pass) -> Iterator[Number]:
    yield commands.require(at_most(work.elements, MAX_ELEMENTS), Status.OUT_OF_MEMORY)
    for sink, axes in zip(work.expression.sinks, work.reduced, strict=True):
        if sink.reduction and REDUCTIONS[sink.reduction].needs_elements:
            yield commands.require(math.prod(work.shape[axis] for axis in axes), Status.EMPTY)


def run(
    step: Step,
    kernel: Launchable,
    pointers: Numbers,
    sizes: Numbers,
    scalars: Numbers,
    is_cuda: bool,
) -> Iterator[Number]:
    """Yield the commands of one step. `sizes` holds the elements of each output."""
    grain, most_tasks, threads, stack, fills, workspace, own_bins, chosen = kernel.launch
    sinks = step.work.expression.sinks
    outputs, frame = pointers[-len(sinks) :], [*pointers, *scalars, *step.arguments]
    runs = step.condition * compute(Code.LESS, 0, step.elements)
    if step.work.skipped:
        # By the call's own extents: a family's step keeps the elements of the one that was planned.
        counts = step.arguments[: step.loops.layout.rank]
        runs *= compute(Code.LESS, step.work.skipped, math.prod(counts))
    pairs = zip(pointers, step.footprints, strict=False)
    extents = [own._replace(address=address, when=runs) for address, own in pairs]
    rows = [REDUCTIONS[sink.reduction] if sink.reduction else None for sink in sinks]
    for sink, row, address, size, limit in zip(sinks, rows, outputs, sizes, fills, strict=True):
        if row and limit:
            when = at_most(size, limit) * runs
            if row.form is Form.BINS and own_bins:
                when *= compute(Code.LESS, own_bins, size)
            yield commands.fill(address, size, sink.dtype, row.identity(sink.dtype), when)
        if row and row.padding:
            end = address + size * dtypes.itemsize(sink.dtype)
            yield commands.fill(end - row.padding, row.padding, "uint8", 0, runs)
    folded = [size for row, size in zip(rows, sizes, strict=True) if row and row.fold]
    if folded and is_cuda:
        # A GPU keeps partial totals in the kernel's own workspace.
        frame += 0, 0
    elif folded:
        parts = _parts(step, folded[0]) * runs
        shares = compute(Code.LESS, 1, parts)
        nbytes = shares * (parts * folded[0] * len(folded) * PART_BYTES + 8)
        yield commands.fill(partials := commands.scratch(nbytes), shares, "int64", 0)
        extents.append(commands.Extent(commands.Use.WRITE, partials, nbytes))
        frame += partials, parts
    if rows[0] and rows[0].form is Form.SCAN and not is_cuda:
        words = scanning.posted_words(step) * runs * at_most(2 * grain, step.traffic)
        yield commands.fill(posts := commands.scratch(8 * words), words, "int64", 0)
        extents.append(commands.Extent(commands.Use.WRITE, posts, 8 * words))
        frame += posts, words
    elif rows[0] and rows[0].form is Form.SCAN:
        cut = scanning.cut(step, grain)
        totals = commands.scratch(nbytes := cut.scratch_bytes * runs)
        extents.append(commands.Extent(commands.Use.WRITE, totals, nbytes))
        for is_last, when in enumerate((compute(Code.LESS, 1, cut.parts), 1)):
            tasks = compute(Code.MINIMUM, cut.units, most_tasks) * runs * when
            own = [*frame, totals, is_last, *cut]
            yield commands.launch(kernel.address, stack, tasks, threads, own, extents)
        return
    if chosen:
        bins, sweeps = digits.launches(step, digits.Shares(*chosen), runs)
        yield commands.fill(bins.address, bins.nbytes // 4, "int32", 0, bins.when)
        for units, numbers in sweeps:
            tasks, own = compute(Code.MINIMUM, units, most_tasks), [*frame, *numbers]
            yield commands.launch(kernel.address, stack, tasks, threads, own, [*extents, bins])
        return
    if rows[0] and rows[0].form is Form.RANKED and not is_cuda:
        for before, tasks, search in ranking.launches(step, grain, runs, extents):
            own = [*frame, *search]
            yield from (before, commands.launch(kernel.address, stack, tasks, 0, own, extents))
        return
    if is_cuda:
        frame += [commands.workspace(workspace, runs)] if workspace else []
        tasks = (step.elements + grain - 1) // grain
    else:
        tasks = compute(Code.MAXIMUM, step.traffic // grain, 1)
        parts, (first, *others) = step.traffic // _FIRST_TRY_BYTES, rows
        tries = at_most(_FIRST_TRY_FROM_PARTS, parts) * runs
        for row, size in zip(rows, sizes, strict=True):
            if row and row.form is Form.BINS:
                worth = step.elements // (size * _ELEMENTS_A_BIN + 1)
                tasks = compute(Code.MINIMUM, tasks, worth + 1)
        is_final = (
            first and first.stops_early and (step.loops.layout.rank == 1 or not first.is_bounded)
        )
        if tries and is_final and not others and sizes[0] == 1:
            before, after = (
                commands.read(outputs[0], sinks[0].dtype, commands.Use.PEEK) for _ in range(2)
            )
            first_part = kernel.address, stack, parts * tries, 0, frame, extents
            yield from (before, commands.launch(*first_part, Code.LAUNCH_FIRST), after)
            runs *= compute(Code.EQUAL, before, after)
    tasks = compute(Code.MINIMUM, tasks, most_tasks) * runs
    yield commands.launch(kernel.address, stack, tasks, threads, frame, extents)


def _parts(step: Step, results: Number) -> Number:
    """Return how many parts each total is gathered in. This fixes the order of a float sum."""
    elements = math.prod(step.arguments[: step.loops.layout.rank])
    # The parts take at most a bit for each element, and one thread merges them.
    cells = compute(Code.MINIMUM, elements // (8 * PART_BYTES), _MOST_CELLS)
    room = cells // compute(Code.MAXIMUM, results, 1)
    worth = compute(Code.MINIMUM, elements // _PART_ELEMENTS, _MOST_PARTS)
    return compute(Code.MAXIMUM, compute(Code.MINIMUM, room, worth), 1)
