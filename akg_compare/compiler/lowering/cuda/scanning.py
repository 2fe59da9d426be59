"""Scans along any axis, in the units that `ir/plan/scanning.py` cuts.

A tile passes through shared memory, so that a warp loads and stores neighbours while each thread
scans a run of rows in one column. The runs' totals are scanned within teams, which are warps unless
a strip is wider, and then across those. A tile holds whole lines, or a part of one.
"""

from collections.abc import Sequence

from tvm import tirx

from akg_compare.compiler.lowering.accumulators import RunningTotals
from akg_compare.compiler.lowering.cuda.block import BARRIER, WARP, ThreadBlock, shuffle
from akg_compare.compiler.lowering.cuda.flat import Builder, Origin, Where, evaluated, lanes_of
from akg_compare.ir.plan.scanning import RUN, TOTAL_BYTES, Cut
from akg_compare.te.broadcasting import unravel
from akg_compare.te.inlined.definition import Scatter
from akg_compare.te.tir.buffers import Buffer, load, store
from akg_compare.te.tir.expressions import ZERO, Expr, int32, int64, product, smaller
from akg_compare.te.tir.statements import Statement, repeat, sequence, unrolled, when

Words = Sequence[Expr]


def scan(block: ThreadBlock, scatter: Scatter) -> Statement:
    return _Scan(block, scatter).kernel()


class _Scan:
    def __init__(self, block: ThreadBlock, scatter: Scatter) -> None:
        self.block, self.scatter, self.nest = block, scatter, block.nest
        definition, self.setup = block.nest.definition, Builder()
        (place,) = (definition.memory[name] for name in definition.sinks)
        self.axis = definition.scanned_axis
        extents = [*definition.extents, *[1] * (self.axis == len(place.strides))]
        self.down, self.across = extents[: self.axis + 1], extents[self.axis + 1 :]
        totals, self.is_last, *cut = definition.parameters[-2 - len(Cut._fields) :]
        self.cut = Cut(*cut) if self.across else Cut(*cut)._replace(strips=1, width=1)

        let, thread = self.setup.let, int32(block.thread)
        self.width = int32(int64(self.cut.width))
        ones = tirx.popcount((self.width - 1).astype("uint32"))
        self.shift = let("shift", int32(ones)) if self.across else int32(0)
        self.column, self.run = let("column", thread & (self.width - 1)), thread >> self.shift
        self.runs = int32(block.threads) >> self.shift
        self.is_last_run = self.run == self.runs - 1
        self._find_lines()

        starts = scatter.words("start")
        self.own, self.before = (
            RunningTotals(self.nest, name, starts) for name in ("own", "before")
        )
        # The total so far of each column, and then that of each team.
        self.posted = RunningTotals(self.nest, "posted", starts, 2 * block.threads, "shared")
        self.tile = self.nest.allocate("tile", place.dtype, block.threads * (RUN + 1), "shared")
        self.totals = [
            block.view("totals", str(each.ty.dtype), totals + 8 * n)
            for n, each in enumerate(starts)
        ]

    def _find_lines(self) -> None:
        """Find where lines start among this thread's rows, which is the same in every tile."""
        let, first = self.setup.let, self.run * RUN
        self.heads, begun, reached = None, first, first + (RUN - 1)
        if self.axis:
            length = let("length", int32(smaller(self.down[-1], (self.runs * RUN).astype("int64"))))
            begun, reached = (let("at", tirx.truncmod(row, length)) for row in (begun, reached))
            self.heads = self.nest.allocate("heads", "int32")

            def mark(row: Expr) -> Statement:
                return store(self.heads, load(self.heads) | (int32(1) << int32(row)))

            # The tile's first row takes the total so far, which is the identity if a line starts.
            head = tirx.Select(tirx.all(begun == 0, first > 0), int32(0), length - begun)
            steps = (head.astype("int64"), int64(RUN), length.astype("int64"))
            self.setup.add(store(self.heads, int32(0)), self.block.strided("head", *steps, mark))
        self.lane = int32(self.block.thread) & (WARP - 1)
        # How many lanes back the line of the run's last row goes.
        self.reach = let("reach", tirx.min(self.lane, tirx.truncdiv(reached, RUN) << self.shift))
        self.team_shift = tirx.max(self.shift, int32(WARP.bit_length() - 1))
        self.team = let("team", int32(self.block.thread) >> self.team_shift)
        # The team in which the line of the run's first row starts.
        start = tirx.truncdiv(first - begun, RUN) << self.shift
        self.first_team = let("first_team", start >> self.team_shift)

    def kernel(self) -> Statement:
        return self.setup.then(self.block.turns(self.cut.units, self._unit))

    def _unit(self, unit: Expr) -> Statement:
        code, cut = Builder(), self.cut
        numbers = unravel(unit, [ZERO, cut.parts, cut.strips])
        lines, part, strip = (code.let("of_unit", each) for each in numbers)
        start = code.let("start", lines * cut.whole)
        first = code.let("first", start + part * cut.span)
        reach = smaller(first + cut.span, start + cut.whole)
        end = code.let("end", smaller(reach, product(self.down)))
        column = code.let("column", strip * cut.width + self.column.astype("int64"))
        at = [code.let("across", each) for each in unravel(column, self.across)]

        def tile(row: Expr) -> Statement:
            return self._tile(row, end, row == start, Where(column, at))

        def earlier(other: Expr) -> Statement:
            places = self._totals_at(unit + (other - part) * cut.strips)
            return self._merge(self.own, [load(*place) for place in places])

        run, runs = self.run.astype("int64"), self.runs.astype("int64")
        gathered = self.block.strided("part", run, part, runs, earlier)
        pairs = zip(self._totals_at(unit), self.posted.get(self.column), strict=True)
        left = sequence(*(store(total, word, index) for (total, index), word in pairs))
        work = sequence(
            when(self.is_last_run, self.posted.clear(self.column)),
            when(
                tirx.all(self.is_last != 0, part > 0),
                sequence(self.own.clear(), gathered, self._across(None)),
            ),
            self.block.strided("row", first, end, runs * RUN, tile),
            when(tirx.all(self.is_last == 0, self.is_last_run), left),
        )
        # Nothing needs the total of a line's last part.
        return code.then(when(tirx.any(self.is_last != 0, part + 1 < cut.parts), work))

    def _tile(self, first: Expr, end: Expr, starts_line: Expr, column: Where) -> Statement:
        code, nest, lanes = Builder(), self.nest, lanes_of(self.nest)
        origin, columns = Origin(code, first, self.down), product(self.across)
        rows = int32(smaller(end - first, self.block.threads * RUN)) - self.run
        left = code.let("left", tirx.Select(column.flat < columns, rows, int32(0)))
        start = code.let("start", (first + self.run.astype("int64")) * columns + column.flat)
        stride = self.runs.astype("int64") * columns

        def exists(step: Expr) -> Expr:
            return int32(step) * self.runs < left

        def slot(step: Expr) -> Expr:
            """A row of padding follows each run, so that no two lanes meet in one bank."""
            thread = int32(self.block.thread)
            if not self.across:
                earlier = int32(step * (self.block.threads // RUN * (RUN + 1)))
                return thread + tirx.truncdiv(thread, RUN) + earlier
            padding = tirx.truncdiv(int32(step) * self.runs + self.run, RUN) << self.shift
            return int32(step * self.block.threads) + thread + padding

        def batch(number: Expr) -> Statement:
            def where(code: Builder, lane: Expr) -> Where:
                step = number * lanes + lane
                down = origin.at(code, int32(step) * self.runs + self.run)
                at = [*down, *column.at][: len(nest.definition.extents)]
                return Where(start + step * stride, at)

            def take(_: str, lane: Expr, value: Expr) -> Statement:
                return store(self.tile, value, slot(number * lanes + lane))

            return evaluated(nest, lanes, lambda lane: exists(number * lanes + lane), where, take)

        def sweep(total: RunningTotals, writes: bool) -> Statement:
            def one(row: Expr) -> Statement:
                code = Builder()
                at = (self.run * (RUN + 1) + int32(row) << self.shift) + self.column
                is_first = tirx.all(starts_line, self.run == 0, row == 0)
                if self.heads is not None:
                    is_head = load(self.heads) & (int32(1) << int32(row)) != 0
                    code.add(when(is_head, total.clear()))
                    is_first = tirx.any(is_first, is_head)
                value = code.let("value", load(self.tile, at))
                words = self.scatter.words("word", value=value, is_first=is_first)
                code.add(self._merge(total, words))
                result = self.scatter.step("result", total=total.get())
                return code.then(store(self.tile, result, at) if writes else None)

            return unrolled("row", RUN, one)

        def put(step: Expr) -> Statement:
            result = load(self.tile, slot(step))
            return when(exists(step), store(nest.arrays[-1], result, start + step * stride))

        return code.then(
            repeat("batch", RUN // lanes, batch),
            BARRIER,
            self.own.clear(),
            sweep(self.own, False),
            self._across(when(self.is_last != 0, sweep(self.before, True))),
            when(self.is_last != 0, unrolled("step", RUN, put)),
        )

    def _across(self, use: Statement | None) -> Statement:
        """Give `before` the total ahead of each run, from their `own`, and carry the total on."""
        code = Builder()

        def shuffled(distance: Expr) -> Words:
            return [
                code.let("other", shuffle("__shfl_up_sync", n, distance)) for n in self.own.get()
            ]

        def of_team(team: Expr) -> Words:
            return self.posted.get((int32(team) + 1 << self.shift) + self.column)

        for distance in (1, 2, 4, 8, 16):
            is_reached = tirx.all(self.width <= distance, self.reach >= distance)
            code.add(when(is_reached, self._merge(self.own, shuffled(int32(distance)))))
        neighbour = shuffled(self.width & (WARP - 1))
        ends_team = int32(self.block.thread) + self.width >> self.team_shift != self.team
        slot = (self.team + 1 << self.shift) + self.column
        code.add(when(ends_team, self.posted.set(self.own.get(), slot)), BARRIER)
        teams = self.first_team.astype("int64"), self.team.astype("int64"), 1
        code.add(
            self.before.set(of_team(-1)),
            self.block.strided("team", *teams, lambda n: self._merge(self.before, of_team(n))),
            self._merge(self.own, self.before.get()),
            when(self.lane >= self.width, self._merge(self.before, neighbour)),
        )
        carried = self.posted.set(self.own.get(), self.column)
        return code.then(use, BARRIER, when(self.is_last_run, carried))

    def _totals_at(self, unit: Expr) -> list[tuple[Buffer, Expr]]:
        cell = unit * self.cut.width + self.column.astype("int64")
        return [(each, cell * (8 * TOTAL_BYTES // each.dtype.bits)) for each in self.totals]

    def _merge(self, total: RunningTotals, words: Words) -> Statement:
        code = Builder()
        words = [code.let("word", each) for each in words]
        merged = self.scatter.words("merged", total=total.get(), word=words)
        return code.then(total.set([code.let("merged", each) for each in merged]))
