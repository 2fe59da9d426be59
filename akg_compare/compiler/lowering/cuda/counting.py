"""CUDA's histograms. A block counts in shared memory, and then adds to the grid's counts."""

from collections.abc import Callable

from tvm import tirx

from akg_compare.compiler.lowering.cuda.block import (
    BARRIER,
    ThreadBlock,
    atomic,
    atomic_add,
    uncached,
)
from akg_compare.compiler.lowering.cuda.groups import Group
from akg_compare.compiler.lowering.cuda.sinks import GroupSink, Locate
from akg_compare.compiler.lowering.cuda.tiles import Tiles
from akg_compare.ir.lookups import GUESSED_BINS
from akg_compare.schedules import cuda
from akg_compare.te.elements import reinterpret
from akg_compare.te.inlined.definition import Scatter
from akg_compare.te.tir.buffers import address, load, store
from akg_compare.te.tir.expressions import ZERO, Expr, all_of, both, int32, int64
from akg_compare.te.tir.statements import Statement, rolled, sequence, unrolled, when

# What a block's threads may count between them before each has flushed the 32-bit counts.
_MOST_UNFLUSHED = 1 << 31
_NONE, _ONE = (tirx.const(each, "uint32") for each in (0, 1))


class SharedBins(GroupSink):
    """If all bins fit in shared memory, one more there takes the indices that are in none.

    Otherwise it holds a direct-mapped cache: counts, then tags. The first bin to reach a slot keeps
    it, so that the common bins of skewed data seldom need an atomic in global memory.
    """

    def __init__(self, tiles: Tiles, name: str, scatter: Scatter) -> None:
        super().__init__(tiles.block, name)
        self.length, words = scatter.length, tiles.tiling.notes[cuda.SHARED_BINS]
        # Only a speculative count, made before the number of bins is known, comes with totals.
        is_guess = bool(self.nest.definition.reducers)
        self.fits, self.is_short = (is_guess or self.length <= n for n in (words, GUESSED_BINS))
        self.counts = self.nest.allocate("counts", "uint32", words + 1, "shared")
        self.slots, self.slot_bits = words // 2, int64(words.bit_length() - 2)
        self.totals = self.block.zeroed("bins", "int64", GUESSED_BINS)
        size = tiles.space.lanes * tiles.space.depth
        stores = all_of(sequence(*self.nest.statements), tirx.BufferStore)
        dtype = next(str(each.buffer.dtype) for each in stores if each.buffer.name == name)
        self.indices = self.nest.allocate("indices", dtype, size)
        self.strips = self.nest.allocate("strips", "int32")
        self.period = max(_MOST_UNFLUSHED // (self.block.threads * tiles.tiling.steps * size), 1)

    def start_kernel(self) -> Statement:
        used = tirx.Select(both(self.fits), self.length + 1, int64(2 * self.slots))
        cleared = self.block.shared_out(used, lambda n: store(self.counts, _NONE, n))
        return sequence(store(self.strips, int32(0)), cleared, BARRIER)

    def start_group(self, group: Group) -> Statement:
        outside = tirx.const(-1, str(self.indices.dtype))
        return unrolled("element", group.size, lambda n: store(self.indices, outside, n))

    def take(self, group: Group, step: Expr, element: Expr, value: Expr) -> Statement:
        return store(self.indices, value, element)

    def end_group(self, group: Group) -> Statement:
        def each(count: Callable[[Expr], Statement]) -> Statement:
            return unrolled("element", group.size, lambda n: count(load(self.indices, n)))

        return when(self.fits, each(self._count), each(self._count_cached))

    def end_strip(self, locate: Locate) -> Statement:
        """Flush the 32-bit counts before they overflow. Threads do so without a barrier."""
        flushed = store(self.strips, int32(0)), rolled("slot", ZERO, self._used, self._flush)
        counted = store(self.strips, load(self.strips) + 1)
        return sequence(counted, when(load(self.strips) == self.period, sequence(*flushed)))

    def end_kernel(self) -> Statement:
        def hand_over(index: Expr) -> Statement:
            total = uncached(self.totals, index)
            return sequence(store(self.array, total, index), store(self.totals, ZERO, index))

        block, counter = self.block, self.block.zeroed("counted", "uint32")
        last = block.if_last(counter, ZERO, block.blocks, block.shared_out(self.length, hand_over))
        flushed = block.shared_out(self._used, self._flush)
        return sequence(BARRIER, flushed, when(self.is_short, last))

    @property
    def _used(self) -> Expr:
        return tirx.Select(both(self.fits), self.length, int64(self.slots))

    def _count(self, index: Expr) -> Statement:
        unsigned = f"uint{index.ty.dtype.bits}"
        slot = tirx.min(reinterpret(unsigned, index), self.length.astype(unsigned))
        return atomic_add(self.counts, slot.astype("uint32"), _ONE)

    def _count_cached(self, index: Expr) -> Statement:
        index, owner = index.astype("int64"), tirx.Var("owner", "uint32")
        slot, tag = index & (self.slots - 1), (index >> self.slot_bits).astype("uint32") + _ONE
        claim = atomic("CAS", self._tag(slot), _NONE, tag)
        counted = when(
            tirx.any(owner == _NONE, owner == tag),
            atomic_add(self.counts, slot, _ONE),
            atomic_add(self.array, index, int64(1)),
        )
        is_inside = both(index >= 0, index < self.length)
        return when(is_inside, sequence(tirx.Bind(owner, claim), counted))

    def _flush(self, slot: Expr) -> Statement:
        """Move a slot's count to global memory. Other threads may still be counting."""
        count, owner = tirx.Var("count", "int64"), tirx.Var("owner", "int64")
        taken = atomic("Exch", address(self.counts, slot), _NONE).astype("int64")
        tag = tirx.Bind(owner, atomic("Or", self._tag(slot), _NONE).astype("int64"))
        cached = atomic_add(self.array, ((owner - 1) << self.slot_bits) + slot, count)
        longer = when(self.fits, atomic_add(self.array, slot, count), sequence(tag, cached))
        added = when(self.is_short, atomic_add(self.totals, slot, count), longer)
        return sequence(tirx.Bind(count, taken), when(count != 0, added))

    def _tag(self, slot: Expr) -> Expr:
        return address(self.counts, slot + self.slots)


def unless_counted(block: ThreadBlock, scatter: Scatter, counting: Statement) -> Statement:
    """Copy an earlier kernel's speculative counts, if it guessed enough bins."""
    arrays = block.nest.arrays
    if not scatter.tables:
        return counting

    def copy(index: Expr) -> Statement:
        return store(arrays[-1], load(arrays[scatter.tables[0]], index), index)

    first, step = block.number * block.threads + block.thread, block.blocks * block.threads
    copied = block.strided("bin", first, scatter.length, step, copy)
    return when(scatter.length <= GUESSED_BINS, copied, counting)
