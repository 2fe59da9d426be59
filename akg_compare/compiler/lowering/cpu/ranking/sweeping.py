"""A pass over a part of some lines, which copies, brackets, counts or keeps their keys."""

from tvm import tirx

from akg_compare.compiler.lowering.cpu.ranking.reading import Reader
from akg_compare.compiler.lowering.cpu.ranking.state import WORD, Line, Way, Work, across
from akg_compare.ir.plan.ranking import BATCH, BRACKETS, CELLS, GROUP
from akg_compare.te.tir.buffers import load
from akg_compare.te.tir.expressions import ZERO, Expr, ceil_div, int64, smaller

# A task hands its kept keys over this many at a time.
_HANDED = 512
# It holds up to this many keys of a word with no test, as branches would be mispredicted.
_AT_ONCE = 4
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
        self._pitch = _HANDED + work.run + WORD
        self._lanes = lanes = work.nest.definition.vector_bytes * 8 // work.bits
        self._held = allocate("held", work.dtype, lines * self._pitch)
        self._ends = allocate("ends", "int64", lines)
        self._tops = work.aligned("tops", work.dtype, lines * lanes)
        self._tallies = work.aligned("tallies", work.wide, lines * BRACKETS * 3 * lanes)
        self._inside = allocate("inside", "int64", lines * BRACKETS)
        self._words = allocate("words", "int64", work.run // WORD)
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
            work.set(self._top(column), work.spread(work.lowest, lanes=self._lanes))
            with work.each(3 * line.opened) as each:
                work.set(self._tally(column, each), work.spread(0, work.wide, self._lanes))
                work.set(load(self._inside, column * BRACKETS + tirx.truncdiv(each, 3)), 0)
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
            with work.when(size < work.run):
                work.set(load(keys, size, WORD), work.spread(work.lowest, lanes=WORD))
            with work.each(line.opened) as bracket:
                self._bracket(line, column, bracket, size)
                self._hand_over(line, column, _HANDED)
        with work.when(way >= Way.COUNT):
            self._by_prefix(line, column, size)
            self._hand_over(line, column, _HANDED)

    def _bracket(self, line: Line, column: Expr, bracket: Expr, size: Expr) -> None:
        work, end = self._work, self._work.var("end", load(self._ends, column))
        with work.when(line.has_ties != 0):
            self._compare(line, column, bracket, size, has_ties=True)
        with work.otherwise():
            self._compare(line, column, bracket, size, has_ties=False)
        # In a loop of its own, or LLVM would put off the tallies until after its branch, and spill.
        with work.each(size, ZERO, WORD) as first:
            self._hold(first, work.var("inside", load(self._words, first >> 6)), end)
        work.bump(load(self._inside, column * BRACKETS + bracket), end - load(self._ends, column))
        work.set(load(self._ends, column), end)

    def _compare(self, line: Line, column: Expr, bracket: Expr, size: Expr, has_ties: bool) -> None:
        """Tally a run, and give a bit to each key to keep. Ties on a bound may be just counted."""
        work, lanes = self._work, self._lanes
        ends = (work.spread(line.bound(2 * bracket + n), lanes=lanes) for n in (0, 1))
        low, high = (work.var("bound", each) for each in ends)
        top, count = work.var("top", self._top(column)), 3 if has_ties else 1
        tallies = [work.var("tally", work.spread(0, lanes=lanes)) for _ in range(count)]
        with work.each(size, ZERO, WORD) as first:
            word = work.var("word")
            for lane in range(0, WORD, lanes):
                keys = work.var("keys", load(self._reader.keys, first + lane, lanes))
                work.set(top, tirx.max(top, keys))
                tests = keys > high, keys > low, tirx.EQ(keys, low)
                for tally, holds in zip(tallies, tests, strict=False):
                    work.bump(tally, work.ones(holds, work.dtype))
                inside, outside = (
                    tirx.And(keys > low, keys < high),
                    tirx.Or(keys > high, keys < low),
                )
                work.set(word, word | (work.bitmask(inside if has_ties else outside) << lane))
            work.set(load(self._words, first >> 6), word if has_ties else ~word)
        work.set(self._top(column), top)
        for number, tally in enumerate(tallies):
            work.bump(
                self._tally(column, 3 * bracket + number), tally.astype(f"{work.wide}x{lanes}")
            )

    def _hold(self, first: Expr, word: Expr, end: Expr) -> None:
        """Hold the keys that have a bit. If they are few, that is quicker one by one."""
        work, bits = self._work, self._work.var("bits", word.astype("uint64"))
        count = work.var("count", tirx.popcount(bits).astype("int64"))
        with work.when(count <= _AT_ONCE):
            for number in range(_AT_ONCE):
                lane = tirx.call_llvm_pure_intrin("uint64", "llvm.cttz", bits, False)
                work.set(
                    load(self._held, end + number),
                    load(self._reader.keys, first + lane.astype("int64")),
                )
                work.set(bits, tirx.call_extern("uint64", "without_lowest", bits))
            work.bump(end, count)
        with work.otherwise(), work.each(WORD, ZERO, work.lanes) as lane:
            keys = work.var("keys", load(self._reader.keys, first + lane, work.lanes))
            work.append(self._held, end, keys, (word >> lane) & ((1 << work.lanes) - 1))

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
                own = [across("add", self._tally(column, 3 * bracket + n)) for n in range(3)]
                own.append(load(self._inside, column * BRACKETS + bracket))
                for tally, count in zip(line.tallies, own, strict=True):
                    work.atomically("add", tally(bracket), count)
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
        return load(self._tops, column * self._lanes, self._lanes)

    def _tally(self, column: Expr, number: Expr) -> Expr:
        return load(self._tallies, (column * (3 * BRACKETS) + number) * self._lanes, self._lanes)
