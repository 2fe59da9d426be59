"""The CPU's sinks that count: into bins, and into the running totals of a selection."""

from tvm import tirx

from akg_compare.compiler.lowering.cpu import builtins
from akg_compare.compiler.lowering.cpu.sinks import TileSink
from akg_compare.compiler.lowering.cpu.tile import Tile
from akg_compare.compiler.lowering.nest import Coordinates
from akg_compare.te.elements import reinterpret
from akg_compare.te.inlined.definition import Scatter
from akg_compare.te.tir.buffers import load, store
from akg_compare.te.tir.expressions import ZERO, Expr, int64
from akg_compare.te.tir.statements import Statement, repeat, sequence, when

# A task has its own counts for up to this many bins, enough for 16-bit images.
_OWN_BINS = 1 << 16
# Neighbours take turns in several copies of few bins, or each increment would wait for the last.
_COPIES, _FEW_BINS = 4, 1 << 10


class Bins(TileSink):
    """Computes a run's indices in vectors, then counts them. A spare bin takes those outside."""

    def __init__(self, tile: Tile, name: str, scatter: Scatter) -> None:
        super().__init__(tile, name)
        self.length = scatter.length
        self.indices = tile.nest.allocate("indices", "uint32", tile.capacity)
        self.counts = tile.nest.allocate("counts", "int64", _OWN_BINS + 1)
        self.is_own = self.length <= _OWN_BINS
        self.pitch = tirx.Select(self.length <= _FEW_BINS, self.length + 1, ZERO)

    def start_task(self) -> Statement:
        size = self.pitch * (_COPIES - 1) + self.length + 1
        return when(self.is_own, repeat("bin", size, lambda n: store(self.counts, ZERO, n)))

    def take(self, at: Coordinates, step: Expr, value: Expr, lane: Expr | None) -> Statement:
        unsigned = f"uint{value.ty.dtype.bits}"
        index = tirx.min(reinterpret(unsigned, value), self.length.astype(unsigned))
        return store(self.indices, index.astype("uint32"), step)

    def close(self, at: Coordinates) -> Statement:
        def count(step: Expr, copy: Expr = ZERO) -> Statement:
            place = load(self.indices, step).astype("int64") + copy * self.pitch
            return store(self.counts, load(self.counts, place) + 1, place)

        def count_several(turn: Expr) -> Statement:
            return repeat("copy", _COPIES, lambda n: count(turn * _COPIES + n, n), unroll=True)

        def count_in_result(step: Expr) -> Statement:
            index = load(self.indices, step).astype("int64")
            return when(index < self.length, self._add(index, int64(1)))

        length = int64(self.tile.length(at))
        turns = tirx.truncdiv(length, int64(_COPIES))
        own = repeat("turn", turns, count_several), repeat("lane", length, count, turns * _COPIES)
        return when(self.is_own, sequence(*own), repeat("lane", length, count_in_result))

    def end_task(self) -> Statement:
        def merge(index: Expr) -> Statement:
            copies = (load(self.counts, self.pitch * n + index) for n in range(1, _COPIES))
            total = load(self.counts, index) + tirx.Select(self.pitch == 0, ZERO, sum(copies))
            return when(total != 0, self._add(index, total))

        return when(self.is_own, repeat("bin", self.length, merge))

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
