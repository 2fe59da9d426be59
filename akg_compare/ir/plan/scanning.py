"""Cuts a scan into tiles for the CPU, or into a unit for each block of a GPU.

The elements are rows of columns, and each column is scanned in lines of some length. A unit is a
strip of columns, and either several short lines or a part of a long one. If lines have
several parts, a first launch leaves the total of each for the second. This fixes the order of a
GPU's float scan.
"""

import math
from typing import NamedTuple

from akg_compare.ir.plan.commands import Code, Number, at_most, compute
from akg_compare.ir.plan.steps import Step
from akg_compare.ir.scans import is_associative

# The rows that a thread scans by itself.
RUN = 16
# The bytes of a part's total, which has up to two words.
TOTAL_BYTES = 16
# This many lines keep a GPU busy. Fewer are cut into about that many units.
_ENOUGH_UNITS, _UNITS = 384, 2048
# A block merges the totals of all the parts before its own.
_MOST_TOTALS = 1 << 14
# A line of up to this many tiles is not worth a second launch.
_FEW_TILES = 2
# A tile of the CPU's has this much of a line along the last axis, or else these rows and columns.
TILE_LENGTH, TILE_ROWS, TILE_COLUMNS = 1 << 14, 1024, 512
# From this many chains of tiles on, each of its tasks takes whole ones.
_ENOUGH_CHAINS = 16


class Cut(NamedTuple):
    """Units are numbered by their lines, then their part, then their strip."""

    units: Number
    parts: Number
    strips: Number
    # The columns of a strip, which is a power of two.
    width: Number
    # The rows of a unit's whole lines, and of one part.
    whole: Number
    span: Number

    @property
    def scratch_bytes(self) -> Number:
        return compute(Code.LESS, 1, self.parts) * self.units * self.width * TOTAL_BYTES


def cut(step: Step, tile: Number) -> Cut:
    """Return the units of a step, for a block that takes `tile` elements at a time."""
    layout = step.loops.layout
    extents, strides = [*step.arguments[: layout.rank], 1], (*layout.accesses[-1].strides, 0)
    axis = strides.index(0)
    lines, columns = math.prod(extents[:axis]), math.prod(extents[axis + 1 :])
    length = _at_least_one(extents[axis])
    width: Number = 1
    for doubled in (1, 2, 4, 8, 16, 32, 64, 128):
        # A strip is wider than a warp only if there are too few rows to fill its tile.
        gains = doubled < 32 or compute(Code.LESS, lines * length * doubled, tile)
        width += compute(Code.LESS, doubled, columns) * gains * doubled
    rows, strips = tile // width, _ceil_over(columns, width)
    together, tiles = _at_least_one(rows // length), _ceil_over(length, rows)
    uncut = _at_least_one(_ceil_over(lines, together) * strips)
    most = compute(Code.MINIMUM, _UNITS // uncut, _MOST_TOTALS // width)
    is_uncut = compute(Code.OR, at_most(_ENOUGH_UNITS, uncut), at_most(tiles, _FEW_TILES))
    each = _ceil_over(tiles, compute(Code.SELECT, is_uncut, 1, most))
    parts = _ceil_over(tiles, each)
    return Cut(uncut * parts, parts, strips, width, together * length, each * rows)


def posted_words(step: Step) -> Number:
    """Return the words in which the CPU's tasks post their tiles' totals, if they need to."""
    layout, (sink,) = step.loops.layout, step.work.expression.sinks
    tiles, strides = [*step.arguments[: layout.rank]], layout.accesses[-1].strides
    if 0 not in strides or not is_associative(str(sink.reduction), sink.dtype):
        return 0
    links = _ceil_over(tiles.pop(strides.index(0)), TILE_ROWS if strides[-1] != 0 else TILE_LENGTH)
    width: Number = 1
    if strides[-1] != 0:
        width = compute(Code.MINIMUM, tiles[-1], TILE_COLUMNS)
        tiles[-1] = _ceil_over(tiles[-1], TILE_COLUMNS)
    chains = math.prod(tiles)
    is_needed = compute(Code.LESS, chains, _ENOUGH_CHAINS) * compute(Code.LESS, 1, links)
    return is_needed * (chains * links * (width + 1) + 1)


def _at_least_one(number: Number) -> Number:
    return compute(Code.MAXIMUM, number, 1)


def _ceil_over(number: Number, divisor: Number) -> Number:
    return (number + divisor - 1) // divisor
