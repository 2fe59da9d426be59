"""Plans the CPU's search for the keys at some ranks.

Each line has a slot of scratch memory, and is decided on and swept in turn until it is answered.
Where there are many lines a task does that alone. Otherwise each step is a launch that all share.
"""

import enum
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from akg_compare import dtypes
from akg_compare.ir.ops import Op
from akg_compare.ir.plan import commands
from akg_compare.ir.plan.commands import Code, Number, at_most, compute, negation
from akg_compare.ir.plan.steps import Signature, Step
from akg_compare.ir.program import reachable

# At most so many ranks share a search, so many brackets a sweep, and so many lines a cache's line.
BATCH, BRACKETS, GROUP = 1024, 8, 16
# The most counts that a line has at a time.
CELLS = 1 << 15
# The scratch memory starts with how many lines are answered, and whether each task's slots are
# taken. A slot starts with words of its own, and has room for vectors to overrun its keys.
_MOST_TASKS, LINE_WORDS, OVERRUN = 512, 8 + 8 * BRACKETS, 32
SHARED_WORDS = _MOST_TASKS + 8
# A line can keep one key in this many, or so many bytes. All slots then take under a tenth of the
# keys' bytes, or else the floor.
_KEPT, _KEPT_BYTES, _FLOOR_BYTES = 26, 1 << 17, 8 << 20
# Up to so many batches of a line's ranks divide that room, so that each has a slot for its tasks.
_SIDE_BY_SIDE = 32
# Tasks share a group of lines that has this many keys, and that many in a line for each group.
_SHARED_FROM, _KEYS_A_GROUP = 1 << 17, 1 << 14

_min, _max = (functools.partial(compute, code) for code in (Code.MINIMUM, Code.MAXIMUM))


class Stage(enum.IntEnum):
    """What a launch does, as bits. With the last two, it goes on until its lines are answered."""

    START, DECIDE, SWEEP, ALONE = 1, 2, 4, 7


class Search(NamedTuple):
    """The end of the kernel's frame."""

    scratch: Number
    # A slot's words, ranks, keys and counts.
    pitch: Number
    batch: Number
    room: Number
    cells: Number
    stages: Number
    # A unit is one of the parts of a group of so many lines.
    units: Number
    parts: Number
    width: Number


class Axes(NamedTuple):
    """The loops that run along a line, those that only list ranks, and those that count lines."""

    reduced: tuple[int, ...]
    listed: tuple[int, ...]
    kept: tuple[int, ...]

    @property
    def has_columns(self) -> bool:
        """Whether the innermost loop runs across the lines."""
        return bool(self.reduced) and max(self.kept, default=0) > max(self.reduced + self.listed)


def axes_of(signature: Signature) -> Axes:
    """Return what each of a kernel's loops is for. Any kind may be absent."""
    (terms, (sink, *_)), layout = signature
    taken = (terms[each] for each in reachable(terms, terms[sink.term].operands[:1]))
    keys = [layout.accesses[n.place].strides for n in taken if n.op in (Op.INPUT, Op.POSITION)]
    loops = range(layout.rank)
    reduced = tuple(axis for axis in loops if layout.accesses[-1].strides[axis] == 0)
    kept = tuple(a for a in loops if a not in reduced and any(own[a] != 0 for own in keys))
    return Axes(reduced, tuple(axis for axis in loops if axis not in reduced + kept), kept)


def launches(
    step: Step, grain: Number, runs: Number, extents: list[commands.Extent]
) -> Iterator[tuple[Number, Number, Search]]:
    """Yield each launch's tasks and numbers, after a command to run first. Adds to `extents`."""
    axes, sinks = axes_of(step.signature), step.work.expression.sinks
    length, ranks, lines = (math.prod(step.arguments[a] for a in each) for each in axes)
    itemsize = dtypes.itemsize(sinks[0].dtype)
    columns = _max(step.arguments[axes.kept[-1]], 1) if axes.has_columns else 1
    nbytes, width = lines * length * itemsize, _min(columns, GROUP)
    batch = _min(ranks * len(sinks), BATCH)
    lines *= (batches := (ranks * len(sinks) + (BATCH - 1)) // BATCH)
    groups = _max(lines // columns * ((columns + (GROUP - 1)) // GROUP), 1)
    room = length // (_KEPT * _max(_min(batches, _SIDE_BY_SIDE), 1))
    room = _min(length, _max(room, _KEPT_BYTES // itemsize >> axes.has_columns))
    cells = _min(_max(room * itemsize // 16, batch * 4), CELLS)
    pitch = batch * 4 + cells + (room + OVERRUN) * itemsize // 4 + (LINE_WORDS + 1)
    slots = _max(nbytes // 10, _FLOOR_BYTES) // (pitch * 8)
    worth = _min(_max(nbytes // grain, 1), _MOST_TASKS)
    is_long = at_most(_SHARED_FROM, length * width) * at_most(groups * _KEYS_A_GROUP, length)
    is_shared = is_long * at_most(lines, slots) * compute(Code.LESS, groups, worth) * runs
    tasks = _max(_min(_min(groups, worth), slots // width), 1)
    words = compute(Code.SELECT, is_shared, lines, tasks * width) * pitch + SHARED_WORDS
    # The first word is read even if this step does not run.
    scratch = commands.scratch(total := (words * runs + 1) * 8)
    extents.append(commands.Extent(commands.Use.WRITE, scratch, total))
    cleared = commands.fill(scratch, tasks * runs + 1, "int64", 0)
    search = Search(scratch, pitch, batch, room, cells, int(Stage.ALONE), groups, 1, width)
    yield cleared, tasks * runs * negation(is_shared), search
    if not is_shared:
        return
    parts, one_by_one = worth // groups, search._replace(units=lines, width=1)
    sweep = search._replace(stages=int(Stage.SWEEP), units=groups * parts, parts=parts)
    stages, is_open = Stage.START | Stage.DECIDE, is_shared
    yield 0, _min(lines, worth) * is_open, one_by_one._replace(stages=stages)
    # Brackets take one sweep, and counts seldom more than these. A task does the rest alone.
    for left in reversed(range(min(itemsize, 3) + 1)):
        yield 0, sweep.units * is_open, sweep
        stages = Stage.DECIDE | Stage.SWEEP * (not left)
        yield 0, _min(lines, worth) * is_open, one_by_one._replace(stages=stages)
        is_open = (
            compute(Code.LESS, commands.read(scratch, "int64", commands.Use.PEEK), lines)
            * is_shared
        )
