"""The tiles of a launch: their shape for the call's sizes, and each thread's place in one.

Sides are powers of two, so that fitting them takes shifts. They depend on the sizes alone.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tvm import tirx

from akg_compare.compiler.lowering.cuda.block import WARP, ThreadBlock
from akg_compare.compiler.lowering.cuda.groups import Space
from akg_compare.compiler.lowering.nest import Coordinates, Nest
from akg_compare.schedules import cuda
from akg_compare.te.broadcasting import unravel
from akg_compare.te.tir.buffers import load, store
from akg_compare.te.tir.expressions import ZERO, Expr, both, int32, int64, product
from akg_compare.te.tir.statements import Statement

# Up to this many rows, such as an image's channels, transposed operands are read in place.
_FEW_ROWS = 8

# A tile's number along each side, by the side's axes.
Counters = dict[tuple[int, ...], Expr]


class Tiling(NamedTuple):
    """What the schedule decided."""

    space: Space
    # The threads along a row and down the rows, the steps of each, and the steps in a batch.
    across: int
    down: int
    steps: int
    unroll: int
    walks_rows: bool
    notes: dict[str, int]
    # Whether a row is known to fit in one tile.
    has_short_rows: bool = False

    @classmethod
    def of(cls, nest: Nest) -> "Tiling":
        rank = 1 + [loop.thread for loop in nest.loops].index("blockIdx.x")
        *down, across = (loop.extent for loop in nest.loops[rank:] if loop.thread)
        batch, step, lane, *short = (loop for loop in nest.loops[rank:] if not loop.thread)
        notes = {name: int(value) for name, value in nest.loops[rank - 1].annotations.items()}
        depth = math.prod(loop.extent for loop in short)
        space = Space(nest, rank, lane.extent, depth, notes[cuda.VECTOR_BYTES])
        walk = batch.extent * step.extent, step.extent, step.axis != lane.axis
        return cls(space, across, math.prod(down), *walk, notes)

    def for_thin_planes(self) -> "tuple[Expr, Tiling] | None":
        """Return when a plane is too thin for this shape, and the shape to take then."""
        space, notes, threads = self.space, dict(self.notes), self.threads
        has_more_shared = notes.keys() & {cuda.SHARED_BINS, cuda.TABLE_BYTES}
        if self.walks_rows and not has_more_shared and notes.pop(cuda.STAGED, 0):
            # A square would be nearly empty. The cache holds a line from one row to the next.
            shape = threads, 1, _FEW_ROWS, min(self.unroll, 2)
            few = Tiling(space, *shape, True, notes | {cuda.FITTED: threads})
            return space.extents[-2] <= _FEW_ROWS, few
        is_plane = space.rank == 2 and space.depth == 1
        if is_plane and not self.walks_rows and (team := notes.pop(cuda.FITTED, 0)):
            # Rows of one batch are too little work to fit a tile to.
            shape = team, threads // team, self.unroll, self.unroll
            short = Tiling(space, *shape, False, notes, has_short_rows=True)
            return space.extents[-1] <= team * self.unroll * space.lanes, short
        return None

    @property
    def threads(self) -> int:
        """Short rows may leave the last few idle."""
        return 1 << (self.across * self.down - 1).bit_length()

    @property
    def walked(self) -> int:
        """The axis that a thread steps along."""
        return self.space.rank - 1 - self.walks_rows


class Lets:
    """Names values that are used more than once. TVM's analyzer would take seconds on `Bind`s."""

    def __init__(self, nest: Nest) -> None:
        self._nest = nest
        self.statements: list[Statement] = []

    def __call__(self, name: str, value: Expr) -> Expr:
        if isinstance(value, int | tirx.IntImm | tirx.Var):
            return value
        local = self._nest.allocate(name, str(value.ty.dtype))
        self.statements.append(store(local, value))
        return load(local)


class TileSide(NamedTuple):
    """Axes that are tiled as one. `bits` of a thread's number, from bit `low`, go along them."""

    axes: tuple[int, ...]
    is_kept: bool
    low: Expr
    bits: Expr
    # This thread's number among those, the elements of a tile, and how many tiles there are.
    thread: Expr
    span: Expr
    tiles: Expr


class Tiles:
    """The sides are any outer axes, then the rows, then the columns. `let` has their setting up."""

    def __init__(self, block: ThreadBlock, tiling: Tiling) -> None:
        self.block, self.tiling, self.space = block, tiling, tiling.space
        self.let = Lets(block.nest)
        definition, rank = block.nest.definition, tiling.space.rank
        self._kept = definition.kept_axes if definition.has_totals else range(rank)
        self.extents = [self.let("extent", int64(each)) for each in self.space.extents]
        self.step_bits = self.let("step_bits", self._step_bits())
        x_bits, y_bits = self._thread_bits()
        outer = [[axis for axis in range(rank - 2) if (axis in self._kept) == n] for n in (0, 1)]
        outer = [axes for axes in outer if axes]
        self.sides = [self._side(axes, int32(0), int32(0)) for axes in outer[:-1]]
        z_bits = log2(block.threads) - x_bits - y_bits
        self.sides += [self._side(axes, x_bits + y_bits, z_bits) for axes in outer[-1:]]
        self.sides += [self._side([rank - 2], x_bits, y_bits)] if rank > 1 else []
        self.sides.append(self._side([rank - 1], int32(0), x_bits))
        self.kept = [side for side in self.sides if side.is_kept]
        self.swept = [side for side in self.sides if not side.is_kept]
        # A step is `factor << bits` elements of the axis that is walked.
        walked = self.sides[-1 - tiling.walks_rows]
        self.shares_rows = bool(tiling.notes.get(cuda.SHARES_ROWS))
        bits = walked.bits if rank > 1 and not self.shares_rows else int32(0)
        self.stride = self._factor(tiling.walked), bits
        # How many threads take turns where lanes are interleaved, and whether a row has so many.
        is_fitted = rank > 1 and cuda.FITTED in tiling.notes
        self.team = tiling.across if rank == 1 else WARP if is_fitted else min(tiling.across, WARP)
        self.has_team = both(x_bits >= log2(WARP) if is_fitted else True)

    @staticmethod
    def count(sides: Sequence[TileSide]) -> Expr:
        return product(side.tiles for side in sides)

    @staticmethod
    def counters(sides: Sequence[TileSide], tile: Expr, let: Lets) -> Counters:
        """Return a tile's number along each of these sides."""
        found = unravel(tile, [side.tiles for side in sides])
        return {side.axes: let("tile", n) for side, n in zip(sides, found, strict=True)}

    def corner(self, counters: Counters, let: Lets) -> Coordinates:
        """Return the coordinates of a tile's first element."""
        return self._at(counters, [ZERO] * len(self.sides), let)[0]

    def is_full(self, counters: Counters) -> Expr | None:
        """Return whether every thread has all its elements, unless tiles are fitted."""
        tiling = self.tiling
        if cuda.FITTED in tiling.notes or tiling.across * tiling.down < self.block.threads:
            return None
        sides = self.sides[-2:]
        return both(*((counters[n.axes] + 1) * n.span <= self.extents[n.axes[0]] for n in sides))

    def start(self, counters: Counters, distance: Expr, let: Lets) -> tuple[Coordinates, Expr]:
        """Return where this thread starts in a tile, and whether all but the column is inside.

        A side with no counter is left at 0. Each `distance` threads interleave their lanes.
        """
        *others, x = (side.thread for side in self.sides)
        if self.shares_rows:
            others[-1] <<= self.step_bits
        is_idle = self.space.rank == 1 and self.tiling.across < self.block.threads
        among = tirx.Select(distance == 1, 0, x) if is_idle else x & (distance - 1)
        column = (x - among) * self.space.lanes + among
        at, inside = self._at(counters, [each.astype("int64") for each in (*others, column)], let)
        return at, both(*inside[:-1], x < self.tiling.across if is_idle else True)

    def _at(
        self, counters: Counters, offsets: Sequence[Expr], let: Lets
    ) -> tuple[Coordinates, list[Expr]]:
        at, inside = [ZERO] * self.space.rank, []
        for side, offset in zip(self.sides, offsets, strict=True):
            sizes = [self.extents[axis] for axis in side.axes]
            own = counters[side.axes] * side.span + offset if side.axes in counters else ZERO
            own = let("at", own)
            inside.append(own < product(sizes) if side.axes in counters else True)
            for axis, each in zip(side.axes, unravel(own, sizes), strict=True):
                at[axis] = let("at", each)
        return tuple(at), inside

    def _step_bits(self) -> Expr:
        """Take fewer steps where there would be too few tiles to fill the card."""
        tiling, most = self.tiling, log2(self.tiling.steps)
        if cuda.FITTED not in tiling.notes or tiling.steps <= cuda.LEAST_STEPS:
            return most
        groups = log2(product(self.extents) + 1) - 1 - log2(self.space.lanes)
        enough = groups - log2(tiling.threads * tiling.notes[cuda.BLOCKS])
        return tirx.max(tirx.min(enough, most), log2(cuda.LEAST_STEPS))

    def _thread_bits(self) -> tuple[Expr, Expr]:
        """Share the threads between the columns and the rows. Outer axes get any that are left."""
        tiling, every = self.tiling, log2(self.block.threads)
        if self.space.rank == 1:
            return every, int32(0)
        if cuda.FITTED not in tiling.notes:
            return log2(tiling.across), log2(tiling.down)
        rows = log2(self.extents[-2])
        columns = log2(divided(self.extents[-1] - 1, self.space.lanes) + 1)
        # The walk takes some of each, and a row keeps its team.
        left = rows - self.step_bits if tiling.walks_rows else columns - self.step_bits
        wanted = tirx.max(
            every - left if tiling.walks_rows else left, log2(tiling.notes[cuda.FITTED])
        )
        x_bits = self.let("x_bits", tirx.min(tirx.min(wanted, columns), every))
        if self.space.rank == 2:
            return x_bits, self.let("y_bits", every - x_bits)
        rows = tirx.max(left, 0) if tiling.walks_rows else rows
        return x_bits, self.let("y_bits", tirx.min(every - x_bits, rows))

    def _factor(self, axis: int) -> int:
        """The part of a step along an axis that is compiled in."""
        if axis < self.space.rank - 1:
            return 1
        return self.space.lanes * (self.tiling.across if self.space.rank == 1 else 1)

    def _side(self, axes: Sequence[int], low: Expr, bits: Expr) -> TileSide:
        thread = (int32(self.block.thread) >> low) & ((int32(1) << bits) - 1)
        shift = bits if self.space.rank > 1 else int32(0)
        shift += self.step_bits if axes[0] == self.tiling.walked else 0
        factor, shift = self._factor(axes[0]), shift.astype("int64")
        last = divided(product(self.extents[axis] for axis in axes) - 1, factor)
        last = ZERO if self.tiling.has_short_rows and axes[0] == self.tiling.walked else last
        named = zip(
            ("thread", "span", "tiles"),
            (thread, int64(factor) << shift, (last >> shift) + 1),
            strict=True,
        )
        return TileSide(
            tuple(axes), axes[0] in self._kept, low, bits, *(self.let(*n) for n in named)
        )


def divided(number: Expr, divisor: int) -> Expr:
    """Divide a number that is not negative, which the compiler cannot tell."""
    is_power = divisor & (divisor - 1) == 0
    return number >> (divisor.bit_length() - 1) if is_power else tirx.truncdiv(number, divisor)


def log2(number: Expr) -> Expr:
    """Return the logarithm of a positive number, rounded up, as an int32."""
    if isinstance(number, int | tirx.IntImm):
        return int32((int(number) - 1).bit_length())
    return 64 - tirx.call_pure_extern("int32", "__clzll", number - 1)
