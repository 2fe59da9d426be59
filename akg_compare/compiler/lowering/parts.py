"""Totals whose order is fixed, on either target.

The tiles of each total are cut into parts, by the sizes alone. One task gathers a part in order,
and the last task to end merges the parts in order. So no thread's timing reaches the result.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import tirx

from akg_compare.compiler.lowering.nest import Coordinates, Loop, Nest, counters_at, moved
from akg_compare.ir.plan.launching import PART_BYTES
from akg_compare.te.elements import reinterpret
from akg_compare.te.inlined.reducers import Reducer
from akg_compare.te.tir.buffers import Buffer, flat, load, pointer_type, store
from akg_compare.te.tir.expressions import ZERO, Expr, int64, product, smaller
from akg_compare.te.tir.statements import Statement, repeat, sequence, when


class Unit(NamedTuple):
    """One part of one tile of the result, and the tiles along the reduced axes that make it."""

    kept: Expr
    part: Expr
    first: Expr
    end: Expr


class Parts:
    """Cuts the loops over tiles. `board` has a counter, then each sink's words for each part."""

    def __init__(self, nest: Nest, tiles: Sequence[Loop]) -> None:
        self._nest, definition = nest, nest.definition
        self.kept = [loop for loop in tiles if loop.axis in definition.kept_axes]
        self.swept = [loop for loop in tiles if loop.axis not in definition.kept_axes]
        self.count, self.board = tirx.Var("part_count", "int64"), flat("shared", "int64")
        self.steps = product(loop.extent for loop in self.swept)
        self.units = product(loop.extent for loop in self.kept) * self.count
        self.results = product(definition.extents[axis] for axis in definition.kept_axes)

    def setup(self) -> Statement:
        *_, board, most = self._nest.definition.parameters
        declared = tirx.DeclBuffer(self.board, data=tirx.reinterpret(pointer_type("int64"), board))
        return sequence(declared, tirx.Bind(self.count, smaller(most, self.steps)))

    def unit(self, number: Expr) -> Unit:
        kept, part = tirx.truncdiv(number, self.count), tirx.truncmod(number, self.count)
        ends = (tirx.truncdiv(self.steps * each, self.count) for each in (part, part + 1))
        return Unit(kept, part, *ends)

    def corner(self, unit: Unit) -> Coordinates:
        """Return where a unit's tile of the result starts."""
        at: Coordinates = (ZERO,) * len(self._nest.definition.extents)
        for loop, counter in counters_at(unit.kept, self.kept):
            at = moved(at, loop, counter)
        return at

    def deliver(self, name: str, unit: Unit, index: Expr, words: Sequence[Expr]) -> Statement:
        """Store an element of the result, or its part on the board."""
        wide = (
            reinterpret("int64", w) if w.ty.dtype.bits == 64 else w.astype("int64") for w in words
        )
        first = self._cell(name, unit.part, index)
        posted = sequence(*(store(self.board, word, first + n) for n, word in enumerate(wide)))
        return when(self.count == 1, self._finish(name, index, words), posted)

    def merged(self, index: Expr, read: Callable[[Buffer, Expr], Expr]) -> Statement:
        """Give each result's element at `index` the total of its parts."""
        statements: list[Statement] = []
        for name, reducer in self._nest.definition.folds.items():
            held = [self._nest.allocate("merged", dtype) for dtype in reducer.dtypes]

            def add(part: Expr, name: str = name, held: list[Buffer] = held) -> Statement:
                cell, words = self._cell(name, part, index), []
                for n, each in enumerate(held):
                    word, dtype = read(self.board, cell + n), str(each.dtype)
                    words.append(reinterpret(dtype, word) if "64" in dtype else word.astype(dtype))
                return fold_into(self._nest.definition.folds[name], held, ZERO, words)

            statements += *map(store, held, reducer.starts), repeat("part", self.count, add)
            statements.append(self._finish(name, index, [load(each) for each in held]))
        return sequence(*statements)

    def _cell(self, name: str, part: Expr, index: Expr) -> Expr:
        number = list(self._nest.definition.folds).index(name)
        return ((self.count * number + part) * self.results + index) * int64(PART_BYTES // 8) + 1

    def _finish(self, name: str, index: Expr, words: Sequence[Expr]) -> Statement:
        definition = self._nest.definition
        array = self._nest.arrays[definition.memory[name].slot]
        return store(array, definition.folds[name].finished(words), index)


def fold_into(
    reducer: Reducer, held: Sequence[Buffer], at: Expr, words: Sequence[Expr]
) -> Statement:
    """Merge words into those that are held."""
    merged = reducer.combine([load(each, at) for each in held], words)
    pairs = zip(held, merged, strict=True)
    # The second goes first, as it depends on the total so far.
    return sequence(*reversed([store(n, word.astype(str(n.dtype)), at) for n, word in pairs]))
