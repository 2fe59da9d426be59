"""What one task does for a line between sweeps: it takes stock, and picks the next sweep's way."""

from tvm import tirx

from akg_compare.compiler.lowering.cpu.ranking.partitioning import select
from akg_compare.compiler.lowering.cpu.ranking.reading import Reader
from akg_compare.compiler.lowering.cpu.ranking.state import Line, Way, Work, log2
from akg_compare.ir.plan.ranking import BRACKETS
from akg_compare.schedules.cpu import COPIED_UP_TO, MARGIN, SAMPLE
from akg_compare.te.tir.buffers import load
from akg_compare.te.tir.expressions import ZERO, Expr, int64, smaller

# A sample takes at most one key in this many, and brackets keep at most one in that many.
_SAMPLED, _KEPT = 16, 4


class Decision:
    """The steps for one line of a group."""

    def __init__(self, work: Work, reader: Reader, line: Line, column: Expr) -> None:
        self._work, self._reader, self._line, self._column = work, reader, line, column

    def start(self) -> None:
        """Copy a short line, and bracket the ranks of a long one, unless they are too many."""
        work, line = self._work, self._line
        self._list_ranks()
        work.set(line.way, Way.COPY)
        work.set(line.kept, work.length)
        with work.when(work.length > smaller(work.choices[COPIED_UP_TO], work.search.room)):
            size, covered = self._place_brackets()
            with work.when(size > 0):
                self._sample(size, covered)
            with work.otherwise(), work.when(work.length > work.search.room):
                self._count_anew()

    def go_on(self) -> Expr:
        """Take stock of a sweep. Returns whether that gave the answers."""
        work, line = self._work, self._line
        is_found = work.var(
            "is_found", tirx.any(line.way == Way.COPY, line.way == Way.KEEP).astype("int64")
        )
        with work.when(line.way == Way.COUNT):
            self._narrow(is_found)
        with work.when(line.way == Way.BRACKET):
            self._look_in_brackets(is_found)
            with work.when(is_found == 0):
                self._count_anew()
        with work.when(is_found != 0):
            size = smaller(line.kept, work.search.room)
            select(work, line, size, line.place, line.found, self._reader.ranks)
            with work.each(self._reader.ranks) as each:
                self._reader.answer(self._column, line.number(each), line.found(each))
            work.set(line.way, Way.NONE)
        return is_found != 0

    def _list_ranks(self) -> None:
        """Shell's sort, which takes few steps on ranks that are in order already."""
        work, line, ranks = self._work, self._line, self._reader.ranks
        with work.each(ranks) as each:
            work.set(line.place(each), self._reader.rank(self._column, each))
            work.set(line.number(each), each)
        gap = work.var("gap", ranks)
        with work.during(gap > 1):
            work.set(gap, (gap * 5 >> 4) | 1)
            with work.each(ranks, gap) as each:
                rank, number = (
                    work.var("rank", line.place(each)),
                    work.var("number", line.number(each)),
                )
                hole = work.var("hole", each)
                with work.during(hole >= gap, line.place(tirx.max(hole - gap, 0)) > rank):
                    work.set(line.place(hole), line.place(hole - gap))
                    work.set(line.number(hole), line.number(hole - gap))
                    work.bump(hole, -gap)
                work.set(line.place(hole), rank)
                work.set(line.number(hole), number)
        with work.each(ranks) as each:
            work.set(line.rank(each), line.place(each))

    def _is_top(self, each: Expr) -> Expr:
        """Any bracket's sweep finds the highest key too, which tells whether there is a NaN."""
        return tirx.all(each > 0, self._line.rank(each) == self._work.length - 1)

    def _place_brackets(self) -> tuple[Expr, Expr]:
        """Return the size of a sample with few and narrow brackets, or 0; and what they cover."""
        work, line, length = self._work, self._line, self._work.length
        margin = tirx.const(work.choices[MARGIN] / 2, "float64")
        most = work.var("most", smaller(work.search.room * 3 >> 2, tirx.truncdiv(length, _KEPT)))
        usual = (int64(1) << tirx.truncdiv(log2(length) * 2, 3)) * work.choices[SAMPLE] >> 4
        tried, size = work.var("tried", tirx.max(usual, 16)), work.var("size")
        with work.during(size == 0, tried <= work.search.room, tried * _SAMPLED <= length):
            opened, covered, reach = work.var("opened"), work.var("covered"), work.var("reach", -2)
            with work.each(self._reader.ranks) as each, work.when(tirx.Not(self._is_top(each))):
                share = work.var("share", (_real(line.rank(each)) + 0.5) / _real(length))
                centre = share * _real(tried)
                # The constant is for ranks near an end, where the sample's count is skewed.
                doubt = work.var(
                    "doubt", margin * tirx.sqrt(centre * (1 - share)) + margin * margin / 3 + 1
                )
                low = work.var("low", tirx.max(tirx.floor(centre - doubt).astype("int64"), -1))
                with work.when(low > reach):
                    work.bump(opened)
                    work.set(reach, low)
                    work.set(line.edge(2 * smaller(opened, BRACKETS) - 2), low)
                high = tirx.max(smaller((centre + doubt).astype("int64"), tried), reach)
                work.bump(covered, high - reach)
                work.set(reach, high)
                work.set(line.edge(2 * smaller(opened, BRACKETS) - 1), reach)
            is_little = _real(covered) * _real(length) <= _real(most) * _real(tried)
            work.set(size, tirx.Select(tirx.all(opened <= BRACKETS, is_little), tried, ZERO))
            work.set(line.opened, opened)
            work.bump(tried, (tried >> 1) + 1)
        return size, covered

    def _sample(self, size: Expr, covered: Expr) -> None:
        """Take one key from each equal stretch, at a hashed place, which no period can match."""
        work, line = self._work, self._line
        stretch = work.var("stretch", _real(work.length) / _real(size))
        with work.each(size) as each:
            mixed = work.var("mixed", (each & 0xFFFFFF) * int64(0x9E3779B1) & 0x7FFFFFFF)
            jitter = _real((mixed ^ (mixed >> 15)) * int64(0x85EBCA6B) >> 8 & 0xFFFFFF) * 2.0**-24
            index = smaller(((_real(each) + jitter) * stretch).astype("int64"), work.length - 1)
            self._reader.key(
                self._column, work.var("index", index), load(work.keys, line.keys + each)
            )
        with work.each(2 * line.opened) as each:
            is_past = line.edge(each) >= size
            work.set(line.bound(each), tirx.Select(is_past, work.highest, work.lowest))
            work.set(line.edge(each), tirx.Select(is_past, int64(-1), line.edge(each)))
            for tally in line.tallies:
                work.set(tally(each >> 1), 0)
        select(work, line, size, line.edge, line.bound, 2 * line.opened, keeps_all=True)
        within = work.var("within", tirx.const(0, "int32"))
        with work.each(line.opened) as bracket, work.each(size) as each:
            low, high = (line.bound(2 * bracket + n).astype(work.dtype) for n in (0, 1))
            key = load(work.keys, line.keys + each)
            work.bump(within, tirx.all(low <= key, key <= high).astype("int32"))
        work.set(line.has_ties, within > covered + (covered >> 3) + 2 * line.opened)
        work.set(line.way, Way.BRACKET)
        work.set(line.kept, 0)
        work.set(line.top, work.lowest)

    def _look_in_brackets(self, is_found: Expr) -> None:
        """Ranks are counted from the top here, so the lowest keys that pad a run do not matter."""
        work, line = self._work, self._line
        bracket, before = work.var("bracket"), work.var("before")
        above, above_low, on_low, inside = (tally(bracket) for tally in line.tallies)
        above_low = tirx.Select(line.has_ties != 0, above_low, above + inside)
        work.set(is_found, line.kept <= work.search.room)
        with work.each(self._reader.ranks) as each:
            higher = work.var("higher", work.length - 1 - line.rank(each))
            with work.during(bracket < line.opened - 1, higher < above):
                work.bump(before, inside)
                work.bump(bracket)
            is_inside = tirx.all(higher < above_low, higher >= above_low - inside)
            work.set(
                line.place(each), tirx.Select(is_inside, before + above_low - 1 - higher, int64(-1))
            )
            work.set(
                line.found(each), line.bound(2 * bracket + (higher < above_low).astype("int64"))
            )
            with work.when(higher == 0):
                work.set(line.place(each), -1)
                work.set(line.found(each), line.top)
            with (
                work.otherwise(),
                work.when(tirx.any(higher < above, higher >= above_low + on_low)),
            ):
                work.set(is_found, 0)

    def _count_anew(self) -> None:
        work, line = self._work, self._line
        with work.each(self._reader.ranks) as each:
            work.set(line.found(each), work.lowest)
        work.set(line.shift, work.bits)
        work.set(line.opened, 1)
        self._count_on()

    def _count_on(self) -> None:
        """Count as many more bits as there are cells for."""
        work, line = self._work, self._line
        work.set(
            line.digit, smaller(line.shift, log2(work.search.cells) - log2(line.opened - 1) - 1)
        )
        with work.each(line.opened << line.digit) as cell:
            work.set(line.count(cell), 0)
        work.set(line.way, Way.COUNT)

    def _narrow(self, is_found: Expr) -> None:
        """Add a digit to the prefix of each rank. Once few keys have those, they are kept."""
        work, line = self._work, self._line
        cell, passed, before, total, prefix = (
            work.var(n) for n in ("cell", "passed", "before", "total", "prefix")
        )
        last, taken = work.var("last", -1), work.var("taken", -1)
        work.bump(line.shift, -line.digit)
        work.set(line.opened, 0)
        work.set(is_found, line.shift == 0)
        with work.each(self._reader.ranks) as each:
            with work.when(tirx.any(each == 0, line.found(each) != prefix)):
                work.set(prefix, line.found(each))
                work.set(passed, 0)
                work.set(cell, last + 1)
                work.bump(last, int64(1) << line.digit)
            with work.during(cell < last, line.rank(each) >= passed + line.count(cell)):
                work.bump(passed, line.count(cell))
                work.bump(cell)
            with work.when(cell != taken):
                work.set(taken, cell)
                work.bump(line.opened)
                work.set(before, total)
                work.bump(total, line.count(cell))
            work.bump(line.rank(each), -passed)
            work.set(
                line.place(each), tirx.Select(is_found != 0, int64(-1), before + line.rank(each))
            )
            digit = cell & ((int64(1) << line.digit) - 1)
            work.set(line.found(each), (prefix ^ (digit << line.shift)).astype(work.dtype))
        work.set(line.way, Way.KEEP)
        work.set(line.kept, 0)
        with work.when(is_found == 0, total > work.search.room):
            self._count_on()


def _real(number: Expr) -> Expr:
    return int64(number).astype("float64")
