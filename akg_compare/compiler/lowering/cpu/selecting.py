"""Lowers a selection for the CPU. The loops follow the mask's bits, and skip the dropped rows."""

from tvm import tirx

from akg_compare.compiler.lowering.cpu import builtins
from akg_compare.compiler.lowering.cpu.tile import Tile
from akg_compare.compiler.lowering.cpu.vectors import CACHE_LINE, prefetch
from akg_compare.compiler.lowering.nest import Coordinates, advanced, moved
from akg_compare.ir.reductions import BLOCK
from akg_compare.schedules.cpu import DENSE_FROM, PREFETCH
from akg_compare.te.tir.buffers import Buffer, address, load, store
from akg_compare.te.tir.expressions import ZERO, Expr, ceil_div, int64, product
from akg_compare.te.tir.statements import Statement, repeat, sequence, when

# This many of a word's bits are listed with no test, since a branch on each is often mispredicted.
_LISTED_AT_ONCE = 4
_WORD = 64
# Listed rows are prefetched once one in this many is kept.
_HINTED_FROM = 4


class Compaction:
    """A tile is a run of rows. A task's tiles follow each other, and so do the rows it keeps."""

    def __init__(self, tile: Tile) -> None:
        nest, definition = tile.nest, tile.nest.definition
        self.nest, self.tile, (self.run, *self.within) = nest, tile, tile.inside
        assert definition.scatter
        self.bits, self.ranks = (nest.arrays[slot] for slot in definition.scatter.tables)
        self.row = row = definition.selected_row
        self.row_size = product(n for a, n in enumerate(definition.extents) if row.has_stride(a, 0))
        self.places = {name: definition.memory[name] for name in definition.sinks}
        self.kept, self.limit, self.count = (nest.allocate(n, "int64") for n in ("at", "end", "n"))
        self.words = nest.allocate("words", "uint64", -(-self.run.extent // _WORD))
        self.listed = nest.allocate("listed", "int32", self.run.extent + _LISTED_AT_ONCE)
        self.dense_from = int(self.run.annotations.get(DENSE_FROM, 0))
        self.ahead = int(self.run.annotations.get(PREFETCH, 0))
        self.lanes = definition.vector_bytes // 4 if definition.vector_bytes > 16 else 1

    def task(self) -> Statement:
        total = product(loop.extent for loop in self.tile.outside)
        first, end = self.tile.share(total)
        limit = when(end < total, self._rank(end, self.limit), store(self.limit, load(self.ranks)))
        tiles = repeat("tile", end, self._tile, first)
        return when(first < end, sequence(self._rank(first, self.kept), limit, tiles))

    def _rank(self, tile: Expr, into: Buffer) -> Statement:
        """Count the rows that are kept before this tile."""
        row = self.row.index(advanced(self.nest.origin, self.tile.outside, tile))
        block, word = tirx.truncdiv(row, int64(BLOCK)), row >> int64(6)

        def add(bits: Expr) -> Statement:
            return store(into, load(into) + _ones(bits))

        before = store(into, tirx.Select(block == 0, ZERO, load(self.ranks, block)))
        words = repeat("word", word, lambda n: add(load(self.bits, n)), block * (BLOCK // _WORD))
        return sequence(before, words, add(_lowest(load(self.bits, word), row & int64(_WORD - 1))))

    def _word_at(self, row: Expr) -> Expr:
        """Return the bits of 64 rows, from any row on."""
        word, shift = row >> int64(6), (row & int64(_WORD - 1)).astype("uint64")
        above = (load(self.bits, word + 1) << _word(1)) << (shift ^ _word(_WORD - 1))
        return (load(self.bits, word) >> shift) | above

    def _tile(self, tile: Expr) -> Statement:
        corner = advanced(self.nest.origin, self.tile.outside, tile)
        at = tuple(tirx.Var(f"at{axis}", "int64") for axis in range(len(corner)))
        rows, row = int64(self.nest.trips(self.run, at)), self.row.index(at)

        def note(word: Expr) -> Statement:
            bits, left = self._word_at(row + word * _WORD), rows - word * _WORD
            own = tirx.Select(left < _WORD, _lowest(bits, left & int64(_WORD - 1)), bits)
            counted = store(self.count, load(self.count) + _ones(load(self.words, word)))
            return sequence(store(self.words, own, word), counted)

        noted = store(self.count, ZERO), repeat("word", ceil_div(rows, _WORD), note)
        copied = self._by_list(at, rows)
        if self.dense_from:
            # Whole vectors run past the last row that is kept, but never into another task's.
            has_room = load(self.kept) + load(self.count) + self.lanes <= load(self.limit)
            is_dense = tirx.all(load(self.count) * self.dense_from >= rows, has_room)
            copied = when(is_dense, self._by_vectors(at, rows), copied)
        return sequence(*map(tirx.Bind, at, corner), *noted, copied)

    def _by_list(self, at: Coordinates, rows: Expr) -> Statement:
        """List the rows first: with no branch between them, many loads are in flight."""
        bits, done, end = (self.nest.allocate("bits", n) for n in ("uint64", "int64", "int64"))

        def list_word(word: Expr) -> Statement:
            def one(number: Expr) -> Statement:
                zeros = tirx.call_llvm_pure_intrin("uint64", "llvm.cttz", load(bits), False)
                row = (word * _WORD + zeros.astype("int64")).astype("int32")
                below = tirx.call_extern("uint64", "without_lowest", load(bits))
                return sequence(store(self.listed, row, load(done) + number), store(bits, below))

            several = sequence(
                repeat("bit", _LISTED_AT_ONCE, one, unroll=True),
                store(done, load(done) + _LISTED_AT_ONCE),
            )
            start = store(bits, load(self.words, word)), store(end, load(done) + _ones(load(bits)))
            rest = tirx.While(load(done) < load(end), several)
            return sequence(*start, several, rest, store(done, load(end)))

        def copy(number: Expr) -> Statement:
            own = moved(at, self.run, load(self.listed, number).astype("int64"))
            hints = self._hints(own, 1, ahead) if self.within else None
            return sequence(hints, self._row(own, load(self.kept) + number))

        # Where few rows are kept, most lines would be fetched in vain.
        ahead = tirx.Select(load(self.count) * _HINTED_FROM >= rows, int64(self.ahead), ZERO)

        listing = store(done, ZERO), repeat("word", ceil_div(rows, _WORD), list_word)
        copying = repeat("row", load(self.count), copy), self._advance(load(self.count))
        return when(load(self.count) > 0, sequence(*listing, *copying))

    def _row(self, at: Coordinates, row: Expr) -> Statement:
        if self.tile.lanes > 1:
            return self._element(at, row, self.tile.lanes)
        return self.nest.over(self.within, at, lambda at: self._element(at, row))

    def _element(self, at: Coordinates, row: Expr, lanes: int = 1) -> Statement:
        def read(name: str, lane: Expr) -> Expr:
            place = self.nest.definition.memory[name]
            return self.nest.fetch(place, self.tile.index(place, at, lane))

        def write(name: str, lane: Expr, value: Expr) -> Statement:
            place = self.places[name]
            index = row * self.row_size * place.width + self.tile.index(place, at, lane)
            return store(self.nest.array(name), value, index)

        return self.nest.element(read, write, lanes)

    def _hints(self, at: Coordinates, rows: int, ahead: Expr) -> Statement:
        """Prefetch what lies `ahead` bytes after these rows."""
        nest, hints = self.nest, {}
        for name, place in nest.definition.moved.items():
            step = place.strides[self.run.axis or 0]
            if self.ahead and isinstance(step, int) and step > 0:
                index = place.index(at) + tirx.truncdiv(ahead, int64(place.itemsize))
                lines = range(0, rows * step, CACHE_LINE // place.itemsize)
                hints[place.slot] = [prefetch(nest.array(name), index + line) for line in lines]
        return sequence(*(hint for own in hints.values() for hint in own))

    def _by_vectors(self, at: Coordinates, rows: Expr) -> Statement:
        def one(row: Expr) -> Statement:
            place = (row & int64(_WORD - 1)).astype("uint64")
            is_kept = ((load(self.words, row >> int64(6)) >> place) & _word(1)).astype("int64")
            copied = self._row(moved(at, self.run, row), load(self.kept))
            return sequence(copied, self._advance(is_kept))

        if self.lanes == 1:
            return repeat("row", rows, one)
        turns = tirx.truncdiv(rows, int64(self.lanes))
        vectors = repeat("turn", turns, lambda turn: self._vector(at, turn * self.lanes))
        return sequence(vectors, repeat("row", rows, one, turns * self.lanes))

    def _vector(self, at: Coordinates, row: Expr) -> Statement:
        nest, at = self.nest, moved(at, self.run, row)
        held = {n: nest.allocate("held", own.dtype, self.lanes) for n, own in self.places.items()}
        mask = nest.allocate("mask", "uint64")
        word = load(self.words, row >> int64(6)) >> (row & int64(_WORD - 1)).astype("uint64")
        statements = [
            self._hints(at, self.lanes, int64(self.ahead)),
            store(mask, word),
            nest.element(
                lambda name, lane: nest.read(name, moved(at, self.run, lane)),
                lambda name, lane, value: store(held[name], value, lane),
                self.lanes,
            ),
        ]
        for name, place in self.places.items():
            bits = 8 * place.itemsize
            if self.ahead:
                # The processor's own prefetcher does little for stores.
                later = load(self.kept) + self.ahead // place.itemsize
                statements.append(prefetch(nest.arrays[place.slot], later))
            at_once = 8 * nest.definition.vector_bytes // max(bits, 32)
            for first in range(0, self.lanes, at_once):
                index = load(self.kept) + _ones(_lowest(load(mask), int64(first)))
                ends = address(nest.arrays[place.slot], index), address(held[name], first)
                rest = load(mask) >> tirx.const(first, "uint64")
                statements.append(builtins.call(f"compress.{bits}.{at_once}", *ends, rest))
        return sequence(*statements, self._advance(_ones(_lowest(load(mask), int64(self.lanes)))))

    def _advance(self, rows: Expr) -> Statement:
        return store(self.kept, load(self.kept) + rows)


def _ones(bits: Expr) -> Expr:
    return tirx.popcount(bits).astype("int64")


def _lowest(bits: Expr, count: Expr) -> Expr:
    """Return that many of the low bits, which is less than 64."""
    return bits & ~(~_word(0) << count.astype("uint64"))


def _word(number: int) -> Expr:
    return tirx.const(number, "uint64")
