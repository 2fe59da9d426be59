"""A pass over a part of some lines, which copies, brackets, counts or keeps their keys."""

from tvm import tirx

from akg_compare.compiler.lowering.cpu.ranking.reading import Reader
from akg_compare.compiler.lowering.cpu.ranking.state import Line, Way, Work, across
from akg_compare.ir.plan.ranking import BATCH, BRACKETS, CELLS, GROUP
from akg_compare.te.tir.buffers import load
from akg_compare.te.tir.expressions import ZERO, Expr, ceil_div, int64, smaller

# A task hands its kept keys over this many at a time.
_HANDED = 512
# The open prefixes are looked up by this many bits of a hash.
_HASH_BITS = 14
# A task clears and merges its own counts, so it takes this many keys for each cell.
_KEYS_A_CELL = 32
# Its counts have 32 bits, so it merges them after this many keys.
_COUNTED = 1 << 30


class Sweep:
    """What a task gathers by itself, before it adds that to the lines' slots."""

    def __init__(self, work: Work, reader: Reader, slot: Expr) -> None:
        self._work, self._reader, self._slot = work, reader, slot
        allocate, lines = work.nest.allocate, GROUP if work.axes.has_columns else 1
        self._pitch = _HANDED + work.run + work.lanes
        self._held = allocate("held", work.dtype, lines * self._pitch)
        self._ends = allocate("ends", "int64", lines)
        self._tops = allocate("tops", work.dtype, lines * work.lanes)
        self._tallies = allocate("tallies", work.wide, lines * BRACKETS * 4 * work.lanes)
        self._counts = allocate("counts", "int32", CELLS)
        # Chains of the open prefixes, which are numbered from 1.
        self._heads = allocate("heads", "int16", 1 << _HASH_BITS)
        self._links, self._prefixes = (allocate(n, "int64", BATCH + 1) for n in ("links", "prefix"))

    def over(self, columns: Expr, part: Expr) -> None:
        """Sweep the lines of a group together if their ways allow, so as to read memory once."""
        work, parts, together = (
            self._work,
            self._work.search.parts,
            self._work.var("together", columns),
        )
        with work.each(columns) as column, work.when(self._line(column).way > Way.BRACKET):
            work.set(together, 1)
        span = work.var("span", work.length)
        with work.when(parts > 1):
            work.set(span, ceil_div(work.length, parts * work.run) * work.run)
        first = work.var("first")
        with work.during(first < columns):
            way = work.var("way", self._line(first).way)
            start, end = work.var("start", part * span), work.var("end", (part + 1) * span)
            with work.when(way == Way.COUNT):
                joined = work.var("joined", ceil_div(work.search.cells * _KEYS_A_CELL, span))
                work.set(
                    end, start + tirx.Select(tirx.truncmod(part, joined) == 0, joined * span, ZERO)
                )
            work.set(end, smaller(end, work.length))
            with work.when(way != Way.NONE), work.each(end, start, _COUNTED) as at:
                self._part(first, together, at, smaller(at + _COUNTED, end))
            work.bump(first, together)

    def _line(self, column: Expr) -> Line:
        return Line(self._work, self._slot + column)

    def _part(self, first: Expr, columns: Expr, start: Expr, end: Expr) -> None:
        work = self._work
        with work.each(first + columns, first) as column:
            self._open(self._line(column), column)
        with work.each(end, start, work.run) as at:
            size = work.var("size", smaller(work.run, end - at))
            self._reader.start_run(first, columns, at, size)
            with work.each(first + columns, first) as column:
                self._reader.read_run(column, at, size)
                self._take(self._line(column), column, at, size)
        with work.each(first + columns, first) as column:
            self._close(self._line(column), column)

    def _open(self, line: Line, column: Expr) -> None:
        work = self._work
        work.set(load(self._ends, column), column * self._pitch)
        with work.when(line.way == Way.BRACKET):
            work.set(self._top(column), work.spread(work.lowest))
            with work.each(4 * line.opened) as each:
                work.set(self._tally(column, each), work.spread(0, work.wide))
        with work.when(line.way == Way.COUNT), work.each(line.opened << line.digit) as cell:
            work.set(load(self._counts, cell), 0)
        with work.when(line.way >= Way.COUNT, line.shift < work.bits):
            with work.each(1 << _HASH_BITS) as each:
                work.set(load(self._heads, each), 0)
            number = work.var("number")
            with work.each(self._reader.ranks) as each:
                prefix = work.var("prefix", line.found(each) >> line.shift)
                with work.when(tirx.any(number == 0, prefix != load(self._prefixes, number))):
                    work.bump(number)
                    work.set(load(self._prefixes, number), prefix)
                    work.set(load(self._links, number), self._head(prefix))
                    work.set(self._head(prefix), number)

    def _take(self, line: Line, column: Expr, at: Expr, size: Expr) -> None:
        work, keys, lanes = self._work, self._reader.keys, self._work.lanes
        way = work.var("way", line.way)
        with work.when(way == Way.COPY), work.each(size, ZERO, lanes) as each:
            work.set(load(work.keys, line.keys + at + each, lanes), load(keys, each, lanes))
        with work.when(way == Way.BRACKET):
            work.set(load(keys, size, lanes), work.spread(work.lowest))
            with work.each(line.opened) as bracket:
                self._bracket(line, column, bracket, size)
                self._hand_over(line, column, _HANDED)
        with work.when(way >= Way.COUNT):
            self._by_prefix(line, column, size)
            self._hand_over(line, column, _HANDED)

    def _bracket(self, line: Line, column: Expr, bracket: Expr, size: Expr) -> None:
        """Keys on a bound are only counted, so that ties take no room."""
        work, end = self._work, self._work.var("end", load(self._ends, column))
        low, high = (work.var("bound", work.spread(line.bound(2 * bracket + n))) for n in (0, 1))
        saved = [self._top(column), *(self._tally(column, 4 * bracket + n) for n in (0, 1, 3))]
        top, on_low, above_low, above = own = [work.var("tally", each) for each in saved]
        with work.each(size, ZERO, work.lanes) as each:
            keys = work.var("keys", load(self._reader.keys, each, work.lanes))
            work.set(top, tirx.max(top, keys))
            work.bump(on_low, work.ones(tirx.EQ(keys, low)))
            work.bump(above_low, work.ones(keys > low))
            work.bump(above, work.ones(keys > high))
            work.append(self._held, end, keys, work.bitmask(tirx.And(keys > low, keys < high)))
        for place, value in zip(saved, own, strict=True):
            work.set(place, value)
        inside = self._tally(column, 4 * bracket + 2)
        first_lane = load(inside.source, inside.indices[0].base)
        work.bump(first_lane, end - load(self._ends, column))
        work.set(load(self._ends, column), end)

    def _by_prefix(self, line: Line, column: Expr, size: Expr) -> None:
        """Count the next digit of the keys that have an open prefix, or keep them."""
        work, run = self._work, self._reader.keys
        shift, digit, way = (work.var("own", each) for each in (line.shift, line.digit, line.way))

        def count(number: Expr, key: Expr) -> None:
            cell = (number << digit) | ((key >> (shift - digit)) & ((int64(1) << digit) - 1))
            work.bump(load(self._counts, work.var("cell", cell)))

        with work.when(shift == work.bits), work.each(size) as each:
            count(ZERO, load(run, each).astype("int64") ^ work.lowest)
        with work.otherwise():
            # Most keys are dropped without a branch.
            left = work.var("left")
            with work.each(size) as each:
                key = work.var("key", load(run, each).astype("int64"))
                work.set(load(run, left), key)
                work.bump(left, (self._head(key >> shift) != 0).astype("int64"))
            with work.each(left) as each:
                key = work.var("key", load(run, each).astype("int64"))
                number = work.var("number", self._head(key >> shift).astype("int64"))
                with work.during(number != 0, load(self._prefixes, number) != key >> shift):
                    work.set(number, load(self._links, number))
                with work.when(number != 0):
                    with work.when(way == Way.COUNT):
                        count(number - 1, key)
                    with work.otherwise():
                        work.set(load(self._held, load(self._ends, column)), key)
                        work.bump(load(self._ends, column))

    def _hand_over(self, line: Line, column: Expr, least: int) -> None:
        """Move the keys that are held to the line's slot, if they fit. Their order is of no use."""
        work, first = self._work, column * self._pitch
        size = work.var("size", load(self._ends, column) - first)
        with work.when(size >= least):
            start = work.atomically("add", line.kept, size)
            with work.when(start + size <= work.search.room), work.each(size) as each:
                work.set(load(work.keys, line.keys + start + each), load(self._held, first + each))
            work.set(load(self._ends, column), first)

    def _close(self, line: Line, column: Expr) -> None:
        work = self._work
        self._hand_over(line, column, 1)
        with work.when(line.way == Way.BRACKET):
            work.atomically("max", line.top, across("smax", self._top(column)))
            with work.each(line.opened) as bracket:
                for number, tally in enumerate(line.tallies):
                    own = self._tally(column, 4 * bracket + number)
                    work.atomically("add", tally(bracket), across("add", own))
        with work.when(line.way == Way.COUNT), work.each(line.opened << line.digit) as cell:
            count = load(self._counts, cell).astype("int64")
            with work.when(count != 0):
                work.atomically("add", line.count(cell), count)

    def _head(self, prefix: Expr) -> Expr:
        folded = prefix
        for shift in range(_HASH_BITS, self._work.bits, _HASH_BITS):
            folded ^= prefix >> shift
        return load(self._heads, folded & ((1 << _HASH_BITS) - 1))

    def _top(self, column: Expr) -> Expr:
        return load(self._tops, column * self._work.lanes, self._work.lanes)

    def _tally(self, column: Expr, number: Expr) -> Expr:
        lanes = self._work.lanes
        return load(self._tallies, (column * (4 * BRACKETS) + number) * lanes, lanes)
