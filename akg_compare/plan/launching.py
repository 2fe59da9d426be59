"""Turns a plan and its kernels into commands: allocate, fill, launch and check."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from akg_compare.ir.reductions import REDUCTIONS
from akg_compare.plan import commands
from akg_compare.plan.commands import Code, Number, Numbers, Status, at_most, compute, negation
from akg_compare.plan.steps import MAX_ELEMENTS, Plan, Step

Numbered = Mapping[int, Number]

# A reduction that may stop early tries this much of its work before it wakes any thread.
_FIRST_TRY_BYTES, _FIRST_TRY_FROM_PARTS = 1 << 17, 32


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


class Kernel(NamedTuple):
    """What to launch, and how."""

    address: Number
    launch: Launch


def commands_for(
    plan: Plan, kernels: Sequence[Kernel], given: Numbered, scalars: Numbered, is_cuda: bool
) -> Iterator[Number]:
    """Yield a call's commands. `given` has the addresses of the arrays that the caller holds.

    All that can fail comes before the first write, but for a zero divisor.
    """
    addresses = dict(given)
    for number, (array, view) in enumerate(plan.arrays.items()):
        if array not in given:
            addresses[array] = commands.allocate(number, view)
            yield addresses[array]
    for step in plan.steps:
        yield commands.require(at_most(step.elements, MAX_ELEMENTS), Status.OUT_OF_MEMORY)
    for work in plan.split.passes:
        for array, row in work.reductions:
            # No kernel runs on nothing, and every total is then the identity.
            view = plan.arrays[array]
            count = view.size * negation(work.elements)
            yield commands.fill(addresses[array], count, view.dtype, row.identity(view.dtype))
    for step, kernel in zip(plan.steps, kernels, strict=True):
        work = step.work
        pointers = [addresses[each] for each in work.inputs + work.outputs]
        sizes = [plan.arrays[each].size for each in work.outputs]
        yield from run(step, kernel, pointers, sizes, [scalars[s] for s in work.scalars], is_cuda)
    for flag in plan.split.faults:
        has_failed = commands.read(addresses[flag], "bool")
        yield commands.require(negation(has_failed), Status.DIVISION_BY_ZERO)


def run(
    step: Step, kernel: Kernel, pointers: Numbers, sizes: Numbers, scalars: Numbers, is_cuda: bool
) -> Iterator[Number]:
    """Yield the commands of one step. `sizes` holds the elements of each output."""
    (grain, most_tasks, threads, stack, fills), sinks = kernel.launch, step.work.expression.sinks
    outputs, frame = pointers[-len(sinks) :], [*pointers, *scalars, *step.arguments]
    runs = step.condition * compute(Code.LESS, 0, step.elements)
    rows = [REDUCTIONS[sink.reduction] if sink.reduction else None for sink in sinks]
    for sink, row, address, size, limit in zip(sinks, rows, outputs, sizes, fills, strict=True):
        if row:
            count = size * at_most(size, limit) * runs
            yield commands.fill(address, count, sink.dtype, row.identity(sink.dtype))
    if is_cuda:
        tasks = compute(Code.FLOOR_DIVIDE, step.elements + grain + -1, grain)
    else:
        tasks = compute(Code.MAXIMUM, compute(Code.FLOOR_DIVIDE, step.traffic, grain), 1)
        parts = step.traffic // _FIRST_TRY_BYTES
        tries = at_most(_FIRST_TRY_FROM_PARTS, parts) * runs
        if tries and len(rows) == 1 and rows[0] and rows[0].stops_early and sizes[0] == 1:
            before = commands.read(outputs[0], sinks[0].dtype)
            yield from (before, commands.launch_first(kernel.address, stack, parts * tries, frame))
            runs *= compute(Code.EQUAL, before, commands.read(outputs[0], sinks[0].dtype))
    tasks = compute(Code.MINIMUM, tasks, most_tasks) * runs
    yield commands.launch(kernel.address, stack, tasks, threads, frame)
