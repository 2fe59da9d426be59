"""Finds the keys at some ranks by radix select, in the units that `ir/plan/digits.py` cuts.

A rank has a range of keys, which each sweep narrows by one digit, and a histogram of that digit in
shared memory. Ranks whose ranges are equal share one. A thread has two parts to play: it counts in
its line's team, and it picks the digit in one rank's crew.
"""

from collections.abc import Callable, Sequence

from tvm import tirx

from akg_compare import dtypes
from akg_compare.compiler.lowering.cuda.block import (
    BARRIER,
    WARP,
    ThreadBlock,
    atomic_add,
    shuffle,
)
from akg_compare.compiler.lowering.cuda.flat import Builder, Origin, Where, evaluated
from akg_compare.compiler.lowering.cuda.groups import Group, Space
from akg_compare.compiler.lowering.cuda.tiles import Lets, log2
from akg_compare.ir.plan.digits import STATE_WORDS, Cut
from akg_compare.ir.plan.layout import dense_strides
from akg_compare.schedules import cuda
from akg_compare.te.broadcasting import unravel
from akg_compare.te.inlined.definition import Scatter
from akg_compare.te.tir.buffers import address, load, store
from akg_compare.te.tir.expressions import ZERO, Expr, both, ceil_div, int32, int64, product
from akg_compare.te.tir.statements import Statement, repeat, rolled, sequence, unrolled, when

_NONE, _ONE = (tirx.const(each, "uint32") for each in (0, 1))


def ranked(block: ThreadBlock, scatter: Scatter) -> Statement:
    return _RadixSelect(block, scatter).kernel()


class _RadixSelect:
    def __init__(self, block: ThreadBlock, scatter: Scatter) -> None:
        self.block, self.nest, definition = block, block.nest, block.nest.definition
        nest, self.extents, self.scatter = self.nest, definition.extents, scatter
        self.key, self.rank = definition.sinks
        self.result = definition.memory[self.key]
        self.swept, self.listed, self.kept = cuda.axes_of_ranks(definition)
        self.lines, self.length, self.ranks = (
            product(self._sizes(each)) for each in (self.kept, self.swept, self.listed)
        )
        self.key_bits = 8 * self.result.itemsize
        self.unsigned = f"uint{max(self.key_bits, 32)}"

        scratch, self.launch, *numbers = map(block.number_given, ("counts", "launch", *Cut._fields))
        cut = Cut(*numbers)
        cut = cut if self.kept else cut._replace(width=int64(1))
        self.cut = cut = cut if self.listed else cut._replace(together=int64(1))
        self.totals = block.view("totals", "int64", scratch)
        self.counters = block.view("counters", "uint32", scratch)

        (notes,) = (loop.annotations for loop in nest.loops if loop.annotations)
        self.steps, lanes = (loop.extent for loop in nest.loops[-2:])
        self.size = self.steps * lanes
        self.space = Space(nest, len(self.extents), lanes, 1, int(notes[cuda.VECTOR_BYTES]))
        # A word of padding follows each histogram, so that lines with like digits use other banks.
        words = int(notes[cuda.SHARED_BINS]) + block.threads
        self.counts = nest.allocate("counts", "uint32", words, "shared")
        # For each rank: the lowest key of its range, its rank from there, and whose bins it uses.
        self.lows, self.lefts, self.sources = (
            nest.allocate(name, dtype, block.threads, "shared")
            for name, dtype in (("lows", self.unsigned), ("lefts", "int64"), ("sources", "int32"))
        )
        self.keys = nest.allocate("keys", self.unsigned, self.size)

        self.let = let = Lets(nest)
        thread, every = int32(block.thread), log2(block.threads)
        self.together, self.together_bits = int32(cut.together), let("bits", log2(cut.together))
        line_bits = let("bits", log2(cut.width))
        self.team = let("team", int32(1) << (every - line_bits))
        # Neighbouring threads take elements that are neighbours in memory.
        if max(self.kept, default=-1) > max(self.swept, default=-1):
            line, member = thread & (int32(cut.width) - 1), thread >> line_bits
        else:
            line, member = thread >> (every - line_bits), thread & (self.team - 1)
        self.line, self.member = let("line", line), let("member", member)
        self.crew_bits = let("crew_bits", every - line_bits - self.together_bits)
        self.own = let("own", thread >> self.crew_bits)
        self.hand = let("hand", thread - (self.own << self.crew_bits))
        # The bins from one histogram to the next. The first digit's run on over a line's others.
        self.stride = let("stride", int32(cut.words) - (STATE_WORDS - 1))
        self.histograms = int32(cut.width) * self.together

    def kernel(self) -> Statement:
        return sequence(*self.let.statements, self.block.turns(self.cut.units, self._unit))

    def _sizes(self, axes: Sequence[int]) -> list[Expr]:
        return [self.extents[axis] for axis in axes]

    def _at(self, let: Lets, *numbers: tuple[Sequence[int], Expr]) -> list[Expr]:
        """Return coordinates, given the flat index along each of some groups of axes."""
        at = [ZERO] * len(self.extents)
        for axes, number in numbers:
            for axis, each in zip(axes, unravel(number, self._sizes(axes)), strict=False):
                at[axis] = let("at", each)
        return at

    def _where(self, at: Sequence[Expr]) -> Where:
        strides = dense_strides(self.extents, range(len(at)))
        return Where(sum((n * stride for n, stride in zip(at, strides, strict=True)), ZERO), at)

    def _unit(self, unit: Expr) -> Statement:
        let, cut, own = Lets(self.nest), self.cut, self.own
        groups = ceil_div(self.ranks, cut.together) if self.listed else int64(1)
        numbers = unravel(unit, [ZERO, cut.parts, groups])
        strip, part, group = (let("of_unit", each) for each in numbers)
        # Where the unit's words of scratch memory start: its bins, and then its ranks' states.
        histograms = self.histograms.astype("int64")
        cell = let("cell", (strip * groups + group) * histograms * cut.words)
        state = let("state", cell + histograms * (cut.words - 2) + own.astype("int64") * 2)

        own_line = let("own_line", strip * cut.width + (own >> self.together_bits).astype("int64"))
        listed = let("listed", group * cut.together + (own & (self.together - 1)).astype("int64"))
        exists = let("exists", both(own_line < self.lines, listed < self.ranks))
        own_at = self._at(let, (self.kept, own_line), (self.listed, listed))

        def asked(name: str, _: Expr, rank: Expr) -> Statement:
            clamped = self.scatter.step("wanted", given=rank, length=self.scatter.step("length"))
            return store(self.lefts, clamped, own) if name == self.rank else sequence()

        lowest = tirx.const(dtypes.integer_range(self.result.dtype)[0], self.result.dtype)
        started = sequence(
            store(self.lows, self._unsigned(lowest), own),
            evaluated(self.nest, 1, lambda _: exists, lambda *_: self._where(own_at), asked),
        )
        resumed = sequence(
            store(self.lows, load(self.totals, state).astype(self.unsigned), own),
            store(self.lefts, load(self.totals, state + 1), own),
        )

        line = let("line", strip * cut.width + self.line.astype("int64"))
        at = self._at(let, (self.kept, line))
        start = let("start", part * cut.span)
        end = tirx.Select(line < self.lines, tirx.min(start + cut.span, self.length), start)
        end, is_cut = let("end", end), int64(cut.parts) > 1
        # Ranks past the last are not counted.
        asked_here = let("ranks", int32(tirx.min(self.ranks - group * cut.together, cut.together)))

        def sweep(number: Expr) -> Statement:
            let = Lets(self.nest)
            shift = let("shift", int32((cut.sweeps - 1 - number) * cut.bits))
            bits = let("bits", tirx.Select(number == 0, self.key_bits - shift, int32(cut.bits)))
            is_last = self.nest.allocate("is_last", "bool")

            def found(low: Expr, left: Expr) -> Statement:
                saved = store(self.totals, low.astype("int64"), state)
                answer = store(self.nest.array(self.key), low.astype(self.result.dtype), place)
                return sequence(
                    store(self.lows, low, own),
                    store(self.lefts, left, own),
                    when(is_cut, sequence(saved, store(self.totals, left, state + 1))),
                    when(shift == 0, answer),
                )

            def each_bin(act: Callable[[Expr], Statement]) -> Statement:
                thread, used = int32(self.block.thread), self.histograms * self.stride
                return rolled("bin", thread, used, act, int32(self.block.threads))

            def flush(slot: Expr) -> Statement:
                count = load(self.counts, slot).astype("int64")
                return when(count != 0, atomic_add(self.totals, cell + slot, count))

            def count_of(slot: Expr) -> Expr:
                total = tirx.call_extern("int64", "__ldcg", address(self.totals, cell + slot))
                return tirx.if_then_else(is_cut, total, load(self.counts, slot).astype("int64"))

            # A padding word, to which nothing is added, counts the parts that are done.
            counter = (cell + (self.histograms * self.stride - 1)) * 2
            last = self.block.if_last(self.counters, counter, cut.parts, store(is_last, True))
            place = self.result.index(own_at)
            return sequence(
                *let.statements,
                when(self.hand == 0, self._find_source()),
                each_bin(lambda slot: store(self.counts, _NONE, slot)),
                BARRIER,
                self._count(at, start, end, asked_here if self.listed else int32(1), shift, bits),
                BARRIER,
                store(is_last, tirx.Not(is_cut)),
                when(is_cut, sequence(each_bin(flush), last)),
                when(
                    load(is_last),
                    sequence(
                        self._pick(exists, count_of, shift, bits, found),
                        BARRIER,
                        when(is_cut, each_bin(lambda slot: store(self.totals, ZERO, cell + slot))),
                    ),
                ),
            )

        sweeps = self.launch, tirx.Select(is_cut, self.launch + 1, cut.sweeps)
        return sequence(
            *let.statements,
            when(self.hand == 0, when(self.launch == 0, started, resumed)),
            BARRIER,
            rolled("sweep", *sweeps, sweep),
        )

    def _unsigned(self, key: Expr) -> Expr:
        """Differences of these wrap round, and so one test says whether a key is in a range."""
        if isinstance(key, tirx.IntImm):
            return tirx.const(int(key) % (1 << max(self.key_bits, 32)), self.unsigned)
        return key.astype(self.unsigned)

    def _find_source(self) -> Statement:
        """Note the first of its line's ranks that has the same range as this crew's."""

        def look(back: Expr) -> Statement:
            is_same = load(self.lows, self.own - back) == load(self.lows, self.own)
            return when(is_same, store(self.sources, self.own - back, self.own))

        return rolled("back", int32(0), (self.own & (self.together - 1)) + 1, look)

    def _count(
        self, at: Sequence[Expr], start: Expr, end: Expr, ranks: Expr, shift: Expr, bits: Expr
    ) -> Statement:
        """Count this thread's keys of the line at `at`: in whole vectors, and then singly."""
        nest, space, let, team = self.nest, self.space, Lets(self.nest), self.team
        every = tirx.const(dtypes.integer_range(self.unsigned)[1], self.unsigned)
        reach = let("reach", every >> (every.ty.dtype.bits - shift - bits).astype(self.unsigned))
        batch = let("batch", (team * self.size).astype("int64"))

        def take(name: str, element: Expr, key: Expr) -> Statement:
            is_key = name == self.key
            return store(self.keys, self._unsigned(key), element) if is_key else sequence()

        def counted(exists: Callable[[Expr], Expr]) -> Statement:
            def in_range(rank: Expr) -> Statement:
                code, own = Builder(), (self.line << self.together_bits) + rank
                low, bins = code.let("low", load(self.lows, own)), own * self.stride

                def one(element: Expr) -> Statement:
                    offset = load(self.keys, element) - low
                    digit = int32(offset >> shift.astype(self.unsigned))
                    # From sm_80 on, a warp adds a constant 1 to one address in one step.
                    added = atomic_add(self.counts, bins + digit, _ONE)
                    return when(both(exists(element), offset <= reach), added)

                is_own = load(self.sources, own) == own if self.listed else True
                return when(is_own, code.then(unrolled("element", self.size, one)))

            return rolled("rank", int32(0), ranks, in_range) if self.listed else in_range(int32(0))

        def singly(first: Expr) -> Statement:
            code = Builder()
            origin = Origin(code, first, self._sizes(self.swept) or [1])
            left = code.let("left", int32(tirx.min(end - first, batch)) - self.member)

            def exists(element: Expr) -> Expr:
                return int32(element) * team < left

            def where(code: Builder, element: Expr) -> Where:
                along = origin.at(code, int32(element) * team + self.member)
                own = dict(zip(self.swept, along, strict=False))
                return self._where([own.get(axis, each) for axis, each in enumerate(at)])

            return code.then(evaluated(nest, self.size, exists, where, take), counted(exists))

        def in_vectors(first: Expr) -> Statement:
            operands = {place.slot: place for place in nest.definition.operands}
            sizes = {slot: space.size(place) * place.width for slot, place in operands.items()}
            held = {
                slot: nest.allocate("operand", operands[slot].dtype, self.steps * size)
                for slot, size in sizes.items()
            }

            def loaded(step: Expr) -> Statement:
                further = (int32(step) * team + self.member) * space.lanes
                group = Group(space, (*at[:-1], first + further.astype("int64")))
                return sequence(
                    *(
                        group.move(place, held[n], step * sizes[n], is_store=False, is_wide=True)
                        for n, place in operands.items()
                    )
                )

            def computed(element: Expr) -> Statement:
                step, lane = space.split(element, space.lanes)

                def read(name: str, _: Expr) -> Expr:
                    place = nest.definition.memory[name]
                    own = space.register(place, lane) * place.width + place.part
                    return load(held[place.slot], step * sizes[place.slot] + own)

                return nest.element(read, lambda name, _, value: take(name, element, value))

            loads = unrolled("step", self.steps, loaded)
            return sequence(
                loads, unrolled("element", self.size, computed), counted(lambda _: True)
            )

        whole, vectors = start, None
        if self.swept == (len(at) - 1,):
            is_aligned = both(*(space.misalignment(n) == 0 for n in nest.definition.operands))
            whole = let("whole", start + tirx.Select(is_aligned, (end - start) & -batch, ZERO))
            vectors = rolled("first", start, whole, in_vectors, batch)
        return sequence(*let.statements, vectors, rolled("first", whole, end, singly, batch))

    def _pick(
        self,
        exists: Expr,
        count_of: Callable[[Expr], Expr],
        shift: Expr,
        bits: Expr,
        found: Callable[[Expr, Expr], Statement],
    ) -> Statement:
        """Find the bin that holds this crew's rank. Each hand adds up a run of the bins."""
        let, thread, hand = Lets(self.nest), int32(self.block.thread), self.hand
        total, before, digit = (self.nest.allocate(n, "int64") for n in ("sum", "before", "digit"))
        posted = self.block.shared("posted", "int64", self.block.threads // WARP)
        run = let("run", int32(1) << tirx.max(bits - self.crew_bits, 0))
        first = let("first", hand * run)
        bins = let("bins", load(self.sources, self.own) * self.stride + first)
        low, left = let("low", load(self.lows, self.own)), let("left", load(self.lefts, self.own))
        taken = tirx.Select(both(exists, first < int32(1) << bits), run, 0).astype("int64")

        def add(turn: Expr) -> Statement:
            # Each hand starts at another bank.
            return store(total, load(total) + count_of(bins + ((int32(turn) + hand) & (run - 1))))

        def from_lanes(distance: int) -> Statement:
            code = Builder()
            other = code.let("other", shuffle("__shfl_up_sync", load(before), int32(distance)))
            return code.then(
                when(hand & (WARP - 1) >= distance, store(before, load(before) + other))
            )

        def from_warp(warp: Expr) -> Statement:
            return store(before, load(before) + load(posted, warp))

        def step(turn: Expr) -> Statement:
            passed = store(before, load(total)), store(digit, load(digit) + 1)
            return sequence(
                store(total, load(total) + count_of(bins + int32(turn))),
                when(load(total) <= left, sequence(*passed)),
            )

        narrowed = low + (load(digit).astype(self.unsigned) << shift.astype(self.unsigned))
        walked = sequence(
            store(total, load(before)),
            store(digit, first.astype("int64")),
            repeat("turn", run.astype("int64"), step),
            found(narrowed, left - load(before)),
        )
        warp = thread >> log2(WARP)
        return sequence(
            *let.statements,
            store(total, ZERO),
            repeat("turn", taken, add),
            store(before, load(total)),
            *map(from_lanes, (1, 2, 4, 8, 16)),
            when(thread & (WARP - 1) == WARP - 1, store(posted, load(before), warp)),
            BARRIER,
            rolled("warp", warp - (hand >> log2(WARP)), warp, from_warp),
            store(before, load(before) - load(total)),
            when(both(load(before) <= left, left < load(before) + load(total)), walked),
        )
