"""Reads a selection's mask: its bits, and how many are set before each."""

from tvm import tirx

from akg_compare.compiler.lowering.nest import Nest
from akg_compare.ir.reductions import BLOCK
from akg_compare.te.inlined.definition import Scatter
from akg_compare.te.tir.buffers import Buffer, load, store
from akg_compare.te.tir.expressions import ZERO, Expr, int64, product
from akg_compare.te.tir.statements import Statement, repeat, sequence

WORD = 64


class Mask:
    def __init__(self, nest: Nest, scatter: Scatter) -> None:
        self._bits, self._ranks = (nest.arrays[slot] for slot in scatter.tables)
        self.total = load(self._ranks)
        assert scatter.row
        self.row, extents = scatter.row, nest.definition.extents
        # The elements of one row.
        self.row_size = product(n for axis, n in enumerate(extents) if self.row.has_stride(axis, 0))

    def word_at(self, row: Expr) -> Expr:
        """Return the bits of 64 rows, from any row on."""
        word, shift = row >> int64(6), (row & int64(WORD - 1)).astype("uint64")
        above = (load(self._bits, word + 1) << _word(1)) << (shift ^ _word(WORD - 1))
        return (load(self._bits, word) >> shift) | above

    def rank(self, row: Expr, into: Buffer) -> Statement:
        """Count the rows that are kept before this one."""
        block, word = tirx.truncdiv(row, int64(BLOCK)), row >> int64(6)

        def add(bits: Expr) -> Statement:
            return store(into, load(into) + ones(bits))

        before = store(into, tirx.Select(block == 0, ZERO, load(self._ranks, block)))
        words = repeat("word", word, lambda n: add(load(self._bits, n)), block * (BLOCK // WORD))
        return sequence(before, words, add(lowest(load(self._bits, word), row & int64(WORD - 1))))


def ones(bits: Expr) -> Expr:
    return tirx.popcount(bits).astype("int64")


def lowest(bits: Expr, count: Expr) -> Expr:
    """Return that many of the low bits, which is less than 64."""
    return bits & ~(~_word(0) << count.astype("uint64"))


def bit(bits: Expr, place: Expr) -> Expr:
    return ((bits >> int64(place).astype("uint64")) & _word(1)).astype("int64")


def _word(number: int) -> Expr:
    return tirx.const(number, "uint64")
