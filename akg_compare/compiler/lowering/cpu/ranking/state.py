"""What the search knows of a line, and the vectors in which it goes through keys."""

import enum

from tvm import tirx

from akg_compare import dtypes
from akg_compare.compiler.lowering.cpu import builtins
from akg_compare.compiler.lowering.cpu.tile import Tile
from akg_compare.compiler.lowering.cpu.vectors import CACHE_LINE
from akg_compare.ir.plan import ranking
from akg_compare.ir.plan.ranking import BRACKETS, Search
from akg_compare.ir.reductions import highest, lowest
from akg_compare.te.tir.buffers import Buffer, address, load, view
from akg_compare.te.tir.expressions import Expr, int64, product
from akg_compare.te.tir.steps import Steps

# A run is sifted this many keys at a time, with a bit for each.
WORD = 64


class Way(enum.IntEnum):
    """What the next sweep does with a line's keys. Those that lines can take together are first."""

    COPY, BRACKET, COUNT, KEEP, NONE = range(5)


class Work(Steps):
    """A kernel's statements, with its numbers, its scratch memory and its kind of key."""

    def __init__(self, tile: Tile, search: Search) -> None:
        super().__init__(tile.nest.allocate)
        self.nest, definition = tile.nest, tile.nest.definition
        assert definition.scatter
        self.scatter, self.axes = definition.scatter, definition.ranked_axes
        self.search: Expr = search
        self.choices = {name: int(value) for name, value in tile.inside[-1].annotations.items()}
        self.run: int = tile.inside[-1].extent
        self.length = product(definition.extents[axis] for axis in self.axes.reduced)
        place = definition.memory[next(iter(definition.sinks))]
        self.dtype, self.bits = place.dtype, 8 * place.itemsize
        self.lowest, self.highest = (int64(int(end(self.dtype))) for end in (lowest, highest))
        # Keys are compressed, and counted, in lanes of at least 32 bits.
        self.wide = f"int{max(self.bits, 32)}"
        self.lanes = definition.vector_bytes // max(place.itemsize, 4)
        self.words, words = view("words", "int64", self.search.scratch)
        self.keys, keys = view("keys", self.dtype, self.search.scratch)
        self.add(words, keys)

    def aligned(self, name: str, dtype: str, size: int) -> Buffer:
        """Return a local that starts a cache line, since TVM aligns none to a whole vector."""
        room = self.nest.allocate(name, "int8", size * dtypes.itemsize(dtype) + CACHE_LINE)
        start = (tirx.reinterpret("int64", address(room)) + (CACHE_LINE - 1)) & -CACHE_LINE
        made, declared = view(name, dtype, start)
        self.add(declared)
        return made

    def spread(self, value: Expr, dtype: str = "", lanes: int = 0) -> Expr:
        """Return a vector of one number."""
        return tirx.Broadcast(int64(value).astype(dtype or self.dtype), lanes or self.lanes)

    def ones(self, holds: Expr, dtype: str) -> Expr:
        """Return 1 in the lanes where a comparison holds, and 0 in the others."""
        lanes = holds.ty.dtype.lanes
        return tirx.Select(holds, *(self.spread(n, dtype, lanes) for n in (1, 0)))

    def bitmask(self, holds: Expr) -> Expr:
        """Return a bit for each lane where a comparison holds."""
        lanes = holds.ty.dtype.lanes
        signs = self.var("signs", tirx.Select(holds, *(self.spread(n, "", lanes) for n in (-1, 0))))
        name = f"signs.{self.bits}.{lanes}"
        return self.var("mask", tirx.call_extern("int64", name, address(signs.source)))

    def append(self, to: Buffer, end: Expr, keys: Expr, mask: Expr) -> None:
        """Put the lanes that have a bit at `end`, and move that on. A whole vector is written."""
        if self.nest.definition.vector_bytes > 16:
            ends = address(to, end), address(keys.source)
            self.add(builtins.call(f"compress.{self.bits}.{self.lanes}", *ends, mask))
            self.bump(end, tirx.popcount(mask.astype("uint64")).astype("int64"))
            return
        for lane in range(self.lanes):
            self.set(load(to, end), load(keys.source, lane))
            self.bump(end, (mask >> lane) & 1)

    def atomically(self, name: str, word: Expr, value: Expr) -> Expr:
        """Update a word that other tasks update too, and return what it held."""
        return self.var("old", builtins.atomic(name, tirx.address_of(word), int64(value)))


class Line:
    """A line's slot in the scratch memory. Its ranks are listed in rising order."""

    def __init__(self, work: Work, slot: Expr) -> None:
        batch, room, cells = work.search.batch, work.search.room, work.search.cells
        self._words, self._next = (
            work.words,
            work.var("slot", ranking.SHARED_WORDS + slot * work.search.pitch),
        )
        start = self._next
        # The brackets or the prefixes that are open, the keys that are kept, and the highest key.
        self.way, self.opened, self.kept, self.top = (self._list(1)(0) for _ in range(4))
        # The low bits of the keys that are not known yet, and how many of those are being counted.
        self.shift, self.digit = (self._list(1)(0) for _ in range(2))
        # Whether so many keys equal a bound that those must not be kept.
        self.has_ties = self._list(1)(0)
        # For each end of a bracket: its place in the sorted sample, and its key.
        self.edge, self.bound = (self._list(2 * BRACKETS) for _ in range(2))
        # For each bracket: the keys above it, above its low end, on that end, and kept from it.
        self.tallies = [self._list(BRACKETS) for _ in range(4)]
        self._next = start + ranking.LINE_WORDS
        # For each rank: its number, its place among the kept keys or -1, and its key so far.
        self.rank, self.number, self.place, self.found = (self._list(batch) for _ in range(4))
        self.count = self._list(cells)
        # Where the kept keys start, and as many spare ones.
        self.keys = work.var("keys", self._next * (64 // work.bits))
        self.spare = self.keys + room + ranking.OVERRUN

    def _list(self, length: Expr) -> "Listed":
        listed, self._next = Listed(self._words, self._next), self._next + length
        return listed


class Listed:
    """Some words of the scratch memory."""

    def __init__(self, words: Buffer, start: Expr) -> None:
        self._words, self._start = words, start

    def __call__(self, index: Expr) -> Expr:
        return load(self._words, self._start + index)


def across(name: str, vector: Expr) -> Expr:
    """Return the sum or the maximum of a vector's lanes."""
    dtype = str(vector.ty.dtype).partition("x")[0]
    return tirx.call_llvm_pure_intrin(dtype, f"llvm.vector.reduce.{name}", vector).astype("int64")


def log2(number: Expr) -> Expr:
    """Return the place of the highest bit, or -1."""
    return 63 - tirx.call_llvm_pure_intrin("int64", "llvm.ctlz", int64(number), False)
