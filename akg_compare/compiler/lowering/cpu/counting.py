"""The CPU's sinks that count: into bins, and into the running totals of a selection."""

from tvm import tirx

from akg_compare import dtypes
from akg_compare.compiler.lowering.cpu import builtins
from akg_compare.compiler.lowering.cpu.sinks import TileSink
from akg_compare.compiler.lowering.cpu.tile import Tile
from akg_compare.compiler.lowering.nest import Coordinates
from akg_compare.ir.lookups import GUESSED_BINS
from akg_compare.te.inlined.definition import Scatter
from akg_compare.te.tir.buffers import Buffer, load, store
from akg_compare.te.tir.expressions import ZERO, Expr, int64, smaller
from akg_compare.te.tir.statements import Statement, repeat, sequence, when

# A task has its own counts for up to this many bins, enough for 16-bit images.
_OWN_BINS = 1 << 16
# Neighbours take turns in several copies of few bins, or each increment would wait for the last.
_COPIES, _FEW_BINS = 4, 1 << 10
# From one copy to the next. It is no multiple of a page, whose loads would wait for each other.
_PITCH = _FEW_BINS + 136
_AT_ONCE = 8


class Bins(TileSink):
    """Computes a run's indices in vectors, then counts them. Spare bins take those outside.

    A count on a guess of the length stops at an index that is past it, and is then never read.
    """

    def __init__(self, tile: Tile, name: str, scatter: Scatter) -> None:
        super().__init__(tile, name)
        nest, self.length = tile.nest, scatter.length
        # One more than each index, with 0 for those below the bins.
        self.slots = nest.allocate("slots", "uint32", tile.capacity)
        self.counts = nest.allocate("counts", "int64", _OWN_BINS + 2)
        self.copies = nest.allocate("copies", "int64", _PITCH * (_COPIES - 1))
        self.is_own = self.length <= _OWN_BINS
        # Only a count on a guess comes with totals. It notes the highest slot so far.
        self.top = nest.allocate("top", "uint32") if nest.definition.reducers else None
        self.used = self.length if self.top is None else load(self.top).astype("int64")
        few = tirx.Select(self.length <= _FEW_BINS, self.length, ZERO)
        self.copied = few if self.top is None else int64(_FEW_BINS)
        self.earlier = nest.arrays[scatter.tables[0]] if scatter.tables else None

    def start_task(self) -> Statement:
        def clear(buffer: Buffer, size: Expr, first: int = 0) -> Statement:
            return repeat("bin", size, lambda n: store(buffer, ZERO, n + first))

        copies = (clear(self.copies, self.copied + 2, _PITCH * n) for n in range(_COPIES - 1))
        top = None if self.top is None else store(self.top, tirx.const(0, "uint32"))
        return sequence(top, when(self.is_own, clear(self.counts, self.length + 2)), *copies)

    def take(self, at: Coordinates, step: Expr, value: Expr, lane: Expr | None) -> Statement:
        most = smaller(self.length, dtypes.integer_range(str(value.ty.dtype))[1] - 1)
        index = tirx.Min(value, most.astype(value.ty.dtype))
        slot = tirx.Max(index, tirx.const(-1, value.ty.dtype)) + 1
        return store(self.slots, slot.astype("uint32"), step)

    def close(self, at: Coordinates) -> Statement:
        def count(step: Expr, copy: int = 0) -> Statement:
            counts, first = (self.copies, _PITCH * (copy - 1)) if copy else (self.counts, 0)
            place = load(self.slots, step).astype("int64") + first
            return store(counts, load(counts, place) + 1, place)

        def in_turns(copies: int) -> Statement:
            def several(turn: Expr) -> Statement:
                return sequence(*(count(turn * _AT_ONCE + n, n % copies) for n in range(_AT_ONCE)))

            rest = repeat("lane", length, count, turns * _AT_ONCE)
            return sequence(repeat("turn", turns, several), rest)

        def count_in_result(step: Expr) -> Statement:
            index = load(self.slots, step).astype("int64") - 1
            return when(tirx.all(index >= 0, index < self.length), self._add(index, int64(1)))

        def note(step: Expr) -> Statement:
            return store(self.top, tirx.Max(load(self.top), load(self.slots, step)))

        length = int64(self.tile.length(at))
        turns = tirx.truncdiv(length, int64(_AT_ONCE))
        own = when(self.used <= _FEW_BINS, in_turns(_COPIES), in_turns(1))
        counted = when(self.is_own, own, repeat("lane", length, count_in_result))
        if self.top is None:
            return counted
        return sequence(repeat("lane", length, note), when(self.used <= self.length, counted))

    def end_task(self) -> Statement:
        def gather(slot: Expr) -> Statement:
            copies = (load(self.copies, slot + _PITCH * n) for n in range(_COPIES - 1))
            return store(self.counts, sum(copies, load(self.counts, slot)), slot)

        def merge(index: Expr) -> Statement:
            total = load(self.counts, index + 1)
            return when(total != 0, self._add(index, total))

        gathered = repeat("bin", smaller(self.used, self.copied) + 1, gather, start=1)
        merged = sequence(gathered, repeat("bin", self.used, merge))
        return when(tirx.all(self.is_own, self.used <= self.length), merged)

    def unless_counted(self, task: Statement) -> Statement:
        """Copy an earlier kernel's counts, if it guessed enough bins."""
        if (earlier := self.earlier) is None:
            return task
        copied = repeat("bin", self.length, lambda n: store(self.array, load(earlier, n), n))
        return when(self.length <= GUESSED_BINS, when(self.tile.task == 0, copied), task)

    def _add(self, index: Expr, count: Expr) -> Statement:
        alone = store(self.array, load(self.array, index) + count, index)
        return when(self.tile.tasks == 1, alone, builtins.update("add", self.array, index, count))


class Ranks(TileSink):
    """Stores each count. The last task to end adds them up."""

    def take(self, at: Coordinates, step: Expr, value: Expr, lane: Expr | None) -> Statement:
        return store(self.array, value, at[-1] + step + 1)

    def end_task(self) -> Statement:
        blocks = self.tile.nest.definition.extents[-1]
        total = self.tile.nest.allocate("sum", "int64")

        def add(block: Expr) -> Statement:
            added = store(total, load(total) + load(self.array, block + 1))
            return sequence(added, store(self.array, load(total), block + 1))

        scan = store(total, ZERO), repeat("block", blocks, add), store(self.array, load(total))
        return when(builtins.is_last(self.array, blocks + 1, self.tile.tasks), sequence(*scan))
