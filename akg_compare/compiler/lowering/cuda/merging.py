"""Merges totals across a block's threads, and then across the blocks that share a result.

The tiles of a result are cut into parts by the sizes alone. Each part leaves its totals in the
workspace, and the block that ends last merges them. So no timing reaches a result, and no result
needs a fill or an atomic.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

from tvm import tirx

from akg_compare.compiler.lowering.accumulators import from_int64, to_int64
from akg_compare.compiler.lowering.cuda.block import (
    BARRIER,
    BREAK,
    WARP,
    shuffle,
    uncached,
)
from akg_compare.compiler.lowering.cuda.groups import Group
from akg_compare.compiler.lowering.cuda.registers import Lanes
from akg_compare.compiler.lowering.cuda.tiles import Counters, Lets, Tiles, TileSide, log2
from akg_compare.compiler.lowering.cuda.totals import ThreadTotal
from akg_compare.compiler.lowering.nest import Coordinates
from akg_compare.schedules import cuda
from akg_compare.te.tir.buffers import address, load, store
from akg_compare.te.tir.expressions import ZERO, Expr, both, int32, int64, smaller
from akg_compare.te.tir.statements import Statement, repeat, rolled, sequence, unrolled, when

# The words of the workspace that all parts may take; and how many parts one thread may merge.
_MOST_CELLS, _PARTS_A_THREAD = 1 << 19, 64
# The words that a thread passes through shared memory at once.
_POSTED_WORDS = 4
# A merge across this many bits of the threads' numbers is written out.
_UNROLLED_BITS = 2


class Merger:
    """A unit of work is one part of one tile of the result. Each has `1 << bits` parts."""

    def __init__(self, tiles: Tiles, lanes: Lanes, totals: Sequence[ThreadTotal]) -> None:
        self._tiles, self._lanes, self._totals, self._block = tiles, lanes, totals, tiles.block
        self._slots = max(total.size for total in totals)
        self._words = sum(len(total.reducer.starts) for total in totals)
        self._keeper, self._keeper_bits = _number_among(tiles.kept)
        self._sharer, self._sharer_bits = _number_among(tiles.swept)
        self._results = tiles.let("results", tiles.count(tiles.kept))
        most = tiles.tiling.notes[cuda.BLOCKS]
        cells = max(_MOST_CELLS >> int(log2(self._words)), 1) if tiles.kept else most
        taken = log2(self._results) + self._keeper_bits + log2(self._slots)
        limits = (
            log2(most) - log2(self._results),
            log2(tiles.count(tiles.swept)),
            log2(_PARTS_A_THREAD) + self._sharer_bits,
            log2(cells) - taken if tiles.kept else log2(most),
        )
        self.may_split = bool(tiles.swept) and not tiles.tiling.has_short_rows
        bits = tirx.max(functools.reduce(tirx.min, limits), 0).astype("int64")
        bits = bits if self.may_split else ZERO
        self.bits = tiles.let("part_bits", bits)
        self.count = tiles.let("parts", int64(1) << self.bits)
        if self.may_split:
            cells *= 1 if tiles.kept else self._slots
            self._counters = self._block.zeroed("counters", "uint32", most if tiles.kept else 1)
            self._workspace = self._block.scratch("board", "int64", cells * self._words)
        stops = cuda.stops_early(self._block.nest.definition)
        self._flags = self._block.zeroed("flags", "int64", len(totals)) if stops else None
        self._stop_locals = [self._block.nest.allocate("flag", "int64") for _ in totals]

    def stop_if_settled(self, corner: Coordinates, is_together: bool) -> Statement | None:
        """Leave the loop over tiles if no element from this corner on can change a result.

        A flag holds some total that a thread has reached, xor the identity.
        """
        if self._flags is None:
            return None
        looks, tests = [], []
        for number, (total, own) in enumerate(zip(self._totals, self._stop_locals, strict=True)):
            reducer = total.reducer
            looks.append(store(own, uncached(self._flags, number)))
            if reducer.bound:
                first = self._tiles.space.index(reducer.bound, corner)
                tests.append(reducer.merge(load(own) ^ reducer.identity, first) != first)
            else:
                tests.append(load(own) != 0)
        is_settled = both(*tests)
        if is_together:
            is_settled = tirx.call_extern("int32", "__syncthreads_or", is_settled) != 0
        return sequence(*looks, when(is_settled, BREAK))

    def raise_flags(self) -> Statement | None:
        """Publish the totals so far. Overwriting a better one only delays the early exit."""
        if (flags := self._flags) is None:
            return None
        found = (n.totals.get()[0].astype("int64") ^ n.reducer.identity for n in self._totals)
        return sequence(*(when(n != 0, store(flags, n, at)) for at, n in enumerate(found)))

    def finish(self, result: Expr, part: Expr, counters: Counters) -> Statement:
        """Merge a unit's totals, and store its results if no other part is still at work."""
        alone = sequence(self._stored(counters), self._lowered_flags())
        if not self.may_split:
            return sequence(self._across_threads(), alone)
        block, workspace, is_first = self._block, self._workspace, self._sharer == 0

        def cell(word: int, slot: Expr, part: Expr) -> Expr:
            row = ((word * self._slots + slot) * self.count + part) * self._results + result
            return (row << self._keeper_bits.astype("int64")) + self._keeper.astype("int64")

        def post(slot: Expr) -> Statement:
            words = enumerate(_words(self._totals, slot))
            return sequence(*(store(workspace, to_int64(w), cell(n, slot, part)) for n, w in words))

        def gather(part: Expr) -> Statement:
            def one(slot: Expr) -> Statement:
                def read(number: int, word: Expr) -> Expr:
                    at = address(workspace, cell(number, slot, part))
                    return from_int64(tirx.call_extern("int64", "__ldcg", at), word)

                return self._merged(self._totals, slot, read)

            return unrolled("slot", self._slots, one)

        sharer, bits = (each.astype("int64") for each in (self._sharer, self._sharer_bits))
        turns = (self.count - sharer + ((int64(1) << bits) - 1)) >> bits
        last = sequence(
            *(total.clear() for total in self._totals),
            repeat("turn", turns, lambda turn: gather(sharer + (turn << bits))),
            self._across_threads(),
            self._stored(counters),
            self._lowered_flags(),
        )
        posted = when(is_first, unrolled("slot", self._slots, post))
        shared = sequence(posted, block.if_last(self._counters, result, self.count, last))
        return sequence(self._across_threads(), when(self.bits == 0, alone, shared))

    def _lowered_flags(self) -> Statement | None:
        if (flags := self._flags) is None:
            return None
        cleared = sequence(*(store(flags, ZERO, n) for n in range(len(self._totals))))
        return when(self._block.thread == 0, cleared)

    def _across_threads(self) -> Statement:
        """Give each thread the total of those that share its results: a bit of their numbers at a
        time, by shuffles within a warp and then through shared memory."""
        block, statements = self._block, list[Statement]()
        thread = int32(block.thread)

        def within_warp(distance: Expr) -> Statement:
            def take(_: int, word: Expr) -> Expr:
                return shuffle("__shfl_xor_sync", word, distance)

            return unrolled("slot", self._slots, lambda n: self._merged(self._totals, n, take))

        def between_warps(distance: Expr) -> Statement:
            size = min(self._words, _POSTED_WORDS) * block.threads
            posted = block.shared("posted", "int64", size)

            def exchange(totals: Sequence[ThreadTotal], slot: Expr) -> Iterator[Statement]:
                def take(number: int, word: Expr) -> Expr:
                    at = number * block.threads + (thread ^ distance)
                    return from_int64(load(posted, at), word)

                for number, word in enumerate(_words(totals, slot)):
                    yield store(posted, to_int64(word), number * block.threads + thread)
                yield from (BARRIER, self._merged(totals, slot, take), BARRIER)

            def other(slot: Expr) -> Statement:
                return sequence(*(n for some in self._batches() for n in exchange(some, slot)))

            return unrolled("slot", self._slots, other)

        def over(first: Expr, end: Expr, way: Callable[[Expr], Statement]) -> Statement:
            is_known = isinstance(first, tirx.IntImm) and isinstance(end, tirx.IntImm)
            if is_known and int(end - first) <= _UNROLLED_BITS:
                return sequence(*(way(int32(1 << bit)) for bit in range(int(first), int(end))))
            return rolled("bit", first, end, lambda bit: way(int32(1) << bit))

        spans = [(side.low, side.low + side.bits) for side in self._tiles.swept]
        for low, high in spans if self._tiles.kept else [(int32(0), log2(block.threads))]:
            statements.append(over(low, tirx.min(high, log2(WARP)), within_warp))
            statements.append(over(tirx.max(low, log2(WARP)), high, between_warps))
        return sequence(*statements)

    def _batches(self) -> Iterator[list[ThreadTotal]]:
        some: list[ThreadTotal] = []
        for total in self._totals:
            if sum(len(each.reducer.starts) for each in (*some, total)) > _POSTED_WORDS:
                yield some
                some = []
            some.append(total)
        yield some

    def _merged(
        self, totals: Sequence[ThreadTotal], slot: Expr, take: Callable[[int, Expr], Expr]
    ) -> Statement:
        """Merge other words into the totals. `take` is given each own word and its number."""
        let, merges, number = Lets(self._block.nest), [], 0
        for total in totals:
            words = enumerate(total.totals.get(slot), number)
            others = [let("other", take(*each)) for each in words]
            merges.append(total.merge(slot, others))
            number += len(others)
        return sequence(*let.statements, *merges)

    def _stored(self, counters: Counters) -> Statement:
        tiles, let = self._tiles, Lets(self._block.nest)
        at, is_inside = tiles.start(counters, self._lanes.distance, let)
        count = self._lanes.count(int32(smaller(tiles.extents[-1] - at[-1], 1 << 30)))
        count = count if tiles.sides[-1].is_kept else None
        group = Group(tiles.space, at, self._lanes.distance, count)
        stores = sequence(*(self._store(total, group) for total in self._totals))
        return sequence(*let.statements, when(both(self._sharer == 0, is_inside), stores))

    def _store(self, total: ThreadTotal, group: Group) -> Statement:
        if total.reducer.finds_place:
            # The CPU's kernels keep a lock after the total and its index.
            words = enumerate([*total.totals.get(), ZERO])
            return sequence(
                *(store(total.array, n.astype(total.place.dtype), at) for at, n in words)
            )
        own = self._block.nest.allocate("result", total.place.dtype, total.size)

        def move(group: Group, is_wide: bool) -> Statement:
            return group.move(total.place, own, ZERO, is_store=True, is_wide=is_wide)

        finished = unrolled("slot", total.size, lambda slot: store(own, total.result(slot), slot))
        moved = self._lanes.move(group, move) if total.size > 1 else move(group, False)
        return sequence(finished, moved)


def _words(totals: Sequence[ThreadTotal], slot: Expr) -> list[Expr]:
    return [word for total in totals for word in total.totals.get(slot)]


def _number_among(sides: Sequence[TileSide]) -> tuple[Expr, Expr]:
    """Return a thread's number among those that differ from it along these sides, and its bits."""
    number = bits = int32(0)
    for side in sides:
        number, bits = (number << side.bits) + side.thread, bits + side.bits
    return number, bits
