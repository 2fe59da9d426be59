"""Cuts a GPU's radix select into units, one for each block, and its keys into digits.

A sweep counts one digit of the keys that share a rank's earlier digits, and so finds the next. A
unit is some lines and some of their ranks. It makes all its sweeps in one launch, unless its lines
are cut into parts: then each sweep is a launch, and the parts add their counts in scratch memory.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from akg_compare import dtypes
from akg_compare.ir.ops import Op
from akg_compare.ir.plan import commands
from akg_compare.ir.plan.commands import Code, Extent, Number, Numbers, Use, at_most, compute
from akg_compare.ir.plan.ranking import axes_of
from akg_compare.ir.plan.steps import Step

# The most bits of a digit. The first has more, since all the ranks of a line share its bins.
_MOST_BITS, _MOST_FIRST_BITS = 11, 12
# The fewest bins that are worth a sweep, and a launch.
_FEW_BINS, _LAUNCHED_BITS = 16, 5
# A line of up to this many tiles is not worth more launches. A part's counts have 32 bits.
_FEW_TILES, _LONGEST_PART = 4, 1 << 31
# Scratch memory takes at most one byte for this many of the input.
_INPUT_A_BYTE = 12
# Beside its bins, a rank has these words there: its lowest key, its rank from there, and padding.
STATE_WORDS = 3
# A launch: its units, or 0 if it is not needed, and the end of its frame.
Sweep = tuple[Number, Numbers]


class Shares(NamedTuple):
    """What the schedule chose."""

    threads: int
    # The elements that a thread takes of a line, before the line gets more threads.
    elements: int
    blocks: int
    bins: int
    # The most ranks that share sweeps, and the fewest neighbouring lines that a block takes.
    ranks: int
    team: int


class Cut(NamedTuple):
    """Units are numbered by their lines, then their part, then their ranks."""

    units: Number
    parts: Number
    # The elements of a line in one part.
    span: Number
    # The lines of a unit, and the ranks that it finds in each. Both are powers of two.
    width: Number
    together: Number
    sweeps: Number
    # Of each digit but the first, which has the rest.
    bits: Number
    # The words of scratch memory for one rank of one line.
    words: Number


def launches(step: Step, shares: Shares, runs: Number) -> tuple[Extent, Sequence[Sweep]]:
    """Return a step's scratch memory, which must start as zeros, and the launches it may take."""
    key_bits = 8 * dtypes.itemsize(step.work.expression.sinks[0].dtype)
    found = cut(step, shares, key_bits)
    is_cut = compute(Code.LESS, 1, found.parts) * runs
    ranks = found.units // found.parts * found.width * found.together
    scratch = commands.scratch(nbytes := is_cut * ranks * found.words * 8)
    count, most = _select(is_cut, found.sweeps, runs), math.ceil(key_bits / _LAUNCHED_BITS)
    each = [(found.units * compute(Code.LESS, n, count), (scratch, n, *found)) for n in range(most)]
    return Extent(Use.WRITE, scratch, nbytes, (), is_cut), each


def cut(step: Step, shares: Shares, key_bits: int) -> Cut:
    """Return the units of a step."""
    axes, extents = axes_of(step.signature), step.arguments
    length, ranks, lines = (_larger(math.prod(extents[n] for n in each), 1) for each in axes)
    neighbours = math.prod(extents[n] for n in axes.kept if n > max(axes.reduced, default=-1))
    # The widest operand that has an element for each of a line's.
    inputs = zip(step.work.reads, step.loops.layout.accesses, strict=False)
    streams = (n for n, own in inputs if any(own.strides[axis] != 0 for axis in axes.reduced))
    itemsize = max((dtypes.itemsize(n.dtype) for n in streams if n.op is Op.INPUT), default=1)
    together, _ = _power_from(ranks, shares.ranks)
    team, _ = _power_from(_ceil_over(length, shares.elements), shares.threads)
    side_by_side, _ = _power_from(neighbours, shares.team)
    side_by_side = _smaller(side_by_side, (shares.bins >> _LAUNCHED_BITS) // together)
    # Each rank needs a thread to pick its digit. Four threads' loads fill a sector.
    width = _larger(shares.threads // _larger(team, 4), side_by_side)
    width = _smaller(width, shares.threads // together)
    tile = shares.threads // width * shares.elements
    tiles, groups = _ceil_over(length, tile), _ceil_over(ranks, together)
    uncut = _ceil_over(lines, width) * groups

    # Empty places in a unit have their scratch memory too.
    room = lines * length * itemsize // (uncut * width * together * 8 * _INPUT_A_BYTE)
    room -= STATE_WORDS
    is_worth = compute(Code.LESS, uncut, shares.blocks // 4) * compute(Code.LESS, _FEW_TILES, tiles)
    parts = _select(is_worth * at_most(1 << _LAUNCHED_BITS, room), shares.blocks // uncut, 1)
    each = _smaller(_ceil_over(tiles, parts), _LONGEST_PART // tile)
    parts = _ceil_over(tiles, each)

    # Clearing and adding up more bins than there are keys would take longer than counting.
    is_cut = compute(Code.LESS, 1, parts)
    worth = _select(is_cut, _larger(room, 1 << _LAUNCHED_BITS), _larger(length, _FEW_BINS))
    bins, bits = _power_from(
        _smaller(worth, shares.bins // (width * together)) // 2 + 1, 1 << _MOST_BITS
    )
    _, first = _power_from(bins * together, 1 << min(_MOST_FIRST_BITS, key_bits))
    sweeps = _ceil_over(key_bits - first, bits) + 1
    bits = _smaller(bits, _ceil_over(key_bits, sweeps))
    return Cut(uncut * parts, parts, each * tile, width, together, sweeps, bits, bins + STATE_WORDS)


def _power_from(number: Number, most: int) -> tuple[Number, Number]:
    """Return the least power of two from a number on, up to `most`, and its logarithm."""
    below = [compute(Code.LESS, 1 << bit, number) for bit in range(most.bit_length() - 1)]
    return 1 + sum(each * (1 << bit) for bit, each in enumerate(below)), sum(below)


def _select(condition: Number, chosen: Number, other: Number) -> Number:
    return compute(Code.SELECT, condition, chosen, other)


def _smaller(one: Number, other: Number) -> Number:
    return compute(Code.MINIMUM, one, other)


def _larger(one: Number, other: Number) -> Number:
    return compute(Code.MAXIMUM, one, other)


def _ceil_over(number: Number, divisor: Number) -> Number:
    return (number + divisor - 1) // divisor
