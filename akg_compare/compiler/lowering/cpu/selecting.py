"""Lowers a selection for the CPU. Its bits drive the loops, so dropped rows need not be read."""

from tvm import tirx

from akg_compare.compiler.lowering.cpu import builtins
from akg_compare.compiler.lowering.nest import Coordinates, Loop, Nest, counters_at, moved
from akg_compare.compiler.lowering.ranks import WORD, Mask, bit, lowest, ones
from akg_compare.schedules.cpu import DENSE_FROM
from akg_compare.te.inlined.definition import Scatter
from akg_compare.te.tir.buffers import address, load, store
from akg_compare.te.tir.expressions import ZERO, Expr, ceil_div, int64, product
from akg_compare.te.tir.statements import Statement, repeat, sequence, when

# This many of a word's bits are listed with no test, since a branch on each is often mispredicted.
_LISTED_AT_ONCE = 4


class Selection:
    """A tile is a run of rows. A task's tiles follow each other, and so do the rows it keeps."""

    def __init__(self, nest: Nest, scatter: Scatter) -> None:
        self.nest, self.mask, definition = nest, Mask(nest, scatter), nest.definition
        border = 1 + [loop.kind for loop in nest.loops].index(tirx.ForKind.PARALLEL)
        self.tiles, (self.run, *self.within) = nest.loops[:border], nest.loops[border:]
        self.places = {name: definition.memory[name] for name in definition.sinks}
        self.kept, self.limit, self.count = (nest.allocate(n, "int64") for n in ("at", "end", "n"))
        self.words = nest.allocate("words", "uint64", -(-self.run.extent // WORD))
        self.listed = nest.allocate("listed", "int32", self.run.extent + _LISTED_AT_ONCE)
        self.dense_from = int(self.run.annotations.get(DENSE_FROM, 0))
        self.lanes = definition.vector_bytes // 4 if definition.vector_bytes > 16 else 1

    def task(self, task: Expr, tasks: Expr) -> Statement:
        total = product(loop.extent for loop in self.tiles)
        first, end = (tirx.truncdiv(total * each, tasks) for each in (task, task + 1))
        start = self.mask.rank(self.mask.row.index(self._corner(first)), self.kept)
        limit = self.mask.rank(self.mask.row.index(self._corner(end)), self.limit)
        limit = when(end < total, limit, store(self.limit, self.mask.total))
        return when(first < end, sequence(start, limit, repeat("tile", end, self._tile, first)))

    def _corner(self, tile: Expr) -> Coordinates:
        at: Coordinates = (ZERO,) * len(self.nest.definition.extents)
        for loop, counter in counters_at(tile, self.tiles):
            at = moved(at, loop, counter)
        return at

    def _tile(self, tile: Expr) -> Statement:
        at = tuple(tirx.Var(f"at{axis}", "int64") for axis in range(len(self._corner(tile))))
        rows, row = int64(self.nest.trips(self.run, at)), self.mask.row.index(at)

        def note(word: Expr) -> Statement:
            bits, left = self.mask.word_at(row + word * WORD), rows - word * WORD
            own = tirx.Select(left < WORD, lowest(bits, left & int64(WORD - 1)), bits)
            counted = store(self.count, load(self.count) + ones(load(self.words, word)))
            return sequence(store(self.words, own, word), counted)

        noted = store(self.count, ZERO), repeat("word", ceil_div(rows, WORD), note)
        copied = self._by_list(at, rows)
        if self.dense_from:
            # Whole vectors run past the last row that is kept, but never into another task's.
            has_room = load(self.kept) + load(self.count) + self.lanes <= load(self.limit)
            is_dense = tirx.all(load(self.count) * self.dense_from >= rows, has_room)
            copied = when(is_dense, self._by_vectors(at, rows), copied)
        return sequence(*map(tirx.Bind, at, self._corner(tile)), *noted, copied)

    def _by_list(self, at: Coordinates, rows: Expr) -> Statement:
        """List the rows first: with no branch between them, many loads are in flight."""
        bits, done, end = (self.nest.allocate("bits", n) for n in ("uint64", "int64", "int64"))

        def list_word(word: Expr) -> Statement:
            def one(number: Expr) -> Statement:
                zeros = tirx.call_llvm_pure_intrin("uint64", "llvm.cttz", load(bits), False)
                row = (word * WORD + zeros.astype("int64")).astype("int32")
                below = tirx.call_extern("uint64", "without_lowest", load(bits))
                return sequence(store(self.listed, row, load(done) + number), store(bits, below))

            several = sequence(
                repeat("bit", _LISTED_AT_ONCE, one, unroll=True),
                store(done, load(done) + _LISTED_AT_ONCE),
            )
            start = store(bits, load(self.words, word)), store(end, load(done) + ones(load(bits)))
            rest = tirx.While(load(done) < load(end), several)
            return sequence(*start, several, rest, store(done, load(end)))

        def copy(number: Expr) -> Statement:
            own = moved(at, self.run, load(self.listed, number).astype("int64"))
            return self._row(own, load(self.kept) + number, self.within)

        listing = store(done, ZERO), repeat("word", ceil_div(rows, WORD), list_word)
        copying = repeat("row", load(self.count), copy), self._advance(load(self.count))
        return when(load(self.count) > 0, sequence(*listing, *copying))

    def _row(self, at: Coordinates, row: Expr, loops: list[Loop]) -> Statement:
        if loops:
            loop, *inner = loops
            trips = self.nest.trips(loop, at)
            is_short = loop.kind == tirx.ForKind.UNROLLED
            return repeat(
                "k", trips, lambda n: self._row(moved(at, loop, n), row, inner), 0, is_short
            )

        def write(name: str, _: Expr, value: Expr) -> Statement:
            place = self.places[name]
            index = row * self.mask.row_size * place.width + place.index(at)
            return store(self.nest.arrays[place.slot], value, index)

        return self.nest.element(lambda name, _: self.nest.read(name, at), write)

    def _by_vectors(self, at: Coordinates, rows: Expr) -> Statement:
        def one(row: Expr) -> Statement:
            is_kept = bit(load(self.words, row >> int64(6)), row & int64(WORD - 1))
            copied = self._row(moved(at, self.run, row), load(self.kept), [])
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
        word = load(self.words, row >> int64(6)) >> (row & int64(WORD - 1)).astype("uint64")
        statements = [
            store(mask, word),
            nest.element(
                lambda name, lane: nest.read(name, moved(at, self.run, lane)),
                lambda name, lane, value: store(held[name], value, lane),
                self.lanes,
            ),
        ]
        for name, place in self.places.items():
            bits = 8 * place.itemsize
            at_once = 8 * nest.definition.vector_bytes // max(bits, 32)
            for first in range(0, self.lanes, at_once):
                index = load(self.kept) + ones(lowest(load(mask), int64(first)))
                ends = address(nest.arrays[place.slot], index), address(held[name], first)
                rest = load(mask) >> tirx.const(first, "uint64")
                statements.append(builtins.call(f"compress.{bits}.{at_once}", *ends, rest))
        return sequence(*statements, self._advance(ones(lowest(load(mask), int64(self.lanes)))))

    def _advance(self, rows: Expr) -> Statement:
        return store(self.kept, load(self.kept) + rows)
