"""Finds the keys at some ranks by radix select, in the units that `ir/plan/digits.py` cuts.

A rank has a range of keys, which each sweep narrows by one digit, and a histogram of that digit in
shared memory. Ranks whose ranges are equal share one. A thread has two parts to play: it counts in
its line's team, and it picks the digit in one rank's crew.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tvm import tirx

from akg_compare.compiler.lowering.cuda.block import (
    BARRIER,
    WARP,
    ThreadBlock,
    atomic_add,
    shuffle,
)
from akg_compare.compiler.lowering.cuda.flat import Builder, Origin
from akg_compare.compiler.lowering.cuda.groups import Group, Space, generic, in_global
from akg_compare.compiler.lowering.cuda.tiles import Lets, log2
from akg_compare.compiler.lowering.nest import Coordinates
from akg_compare.ir.plan.digits import STATE_WORDS, Cut
from akg_compare.schedules import cuda
from akg_compare.te.broadcasting import unravel
from akg_compare.te.inlined.definition import Scatter
from akg_compare.te.inlined.memory import Memory
from akg_compare.te.tir.buffers import Buffer, address, load, store, view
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
        self.swept, self.listed, self.kept = definition.ranked_axes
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
        steps, lanes = (loop.extent for loop in nest.loops[-2:])
        self.size = steps * lanes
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
        self.team_bits = let("team_bits", every - line_bits)
        # Neighbouring threads take elements that are neighbours in memory.
        if max(self.kept, default=-1) > max(self.swept, default=-1):
            line, member = thread & (int32(cut.width) - 1), thread >> line_bits
        else:
            line, member = thread >> self.team_bits, thread & ((int32(1) << self.team_bits) - 1)
        self.line, self.member = let("line", line), let("member", member)
        self.crew_bits = let("crew_bits", self.team_bits - self.together_bits)
        self.own = let("own", thread >> self.crew_bits)
        self.hand = let("hand", thread - (self.own << self.crew_bits))
        # The bins from one histogram to the next. The first digit's run on over a line's others.
        self.stride = let("stride", int32(cut.words) - (STATE_WORDS - 1))
        self.histograms = int32(cut.width) * self.together

    def kernel(self) -> Statement:
        return sequence(*self.let.statements, self.block.turns(self.cut.units, self._unit))

    def _sizes(self, axes: Sequence[int]) -> list[Expr]:
        return [self.extents[axis] for axis in axes]

    def _at(self, let: Lets, *numbers: tuple[Sequence[int], Expr]) -> Coordinates:
        """Return coordinates, given the flat index along each of some groups of axes."""
        at = [ZERO] * len(self.extents)
        for axes, number in numbers:
            for axis, each in zip(axes, unravel(number, self._sizes(axes)), strict=False):
                at[axis] = let("at", each)
        return tuple(at)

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

        def asked(name: str, _: Expr, rank: Expr) -> Statement | None:
            clamped = self.scatter.step("wanted", given=rank, length=self.scatter.step("length"))
            return store(self.lefts, clamped, own) if name == self.rank else None

        # Unsigned differences wrap round, so one test says whether a key is in a range.
        lowest = (1 << max(self.key_bits, 32)) - (1 << self.key_bits - 1)
        started = sequence(
            store(self.lows, tirx.const(lowest, self.unsigned), own),
            when(exists, self.nest.element(lambda n, _: self.nest.read(n, own_at), asked)),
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
                thread, used = int32(self.block.thread), self.histograms * self.stride - 1
                return rolled("bin", thread, used, act, int32(self.block.threads))

            def flush(slot: Expr) -> Statement:
                count = load(self.counts, slot).astype("int64")
                return when(count != 0, atomic_add(self.totals, cell + slot, count))

            def count_of(slot: Expr) -> Expr:
                total = tirx.call_extern("int64", "__ldcg", address(self.totals, cell + slot))
                return tirx.if_then_else(is_cut, total, load(self.counts, slot).astype("int64"))

            # The last word of padding, which `each_bin` omits, counts the parts that are done.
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
        let, unsigned = Lets(self.nest), self.unsigned
        # The word after a histogram takes the keys that are out of its range, so none branches.
        outside = let("outside", (int32(1) << bits).astype(unsigned))
        size = let("batch", (int32(self.size) << self.team_bits).astype("int64"))

        def batch(space: Space, is_full: bool, first: Expr) -> Statement:
            code = Builder()
            left = int32(tirx.min(end - first, size)) - self.member
            count = code.let("count", (left - 1 >> self.team_bits) + 1)

            def exists(element: Expr) -> Expr:
                return is_full or int32(element) < count

            def in_range(rank: Expr) -> Statement:
                code, own = Builder(), (self.line << self.together_bits) + rank
                low = code.let("low", load(self.lows, own))
                bins, declared = view("bins", "uint32", address(self.counts, own * self.stride))

                def one(element: Expr) -> Statement:
                    digit = (load(self.keys, element) - low) >> shift.astype(unsigned)
                    digit = tirx.Select(both(exists(element)), tirx.min(digit, outside), outside)
                    # From sm_80 on, the threads of a warp that add 1 to one bin do so in one step.
                    return atomic_add(bins, digit.astype("int64"), _ONE)

                code.add(declared)
                is_own = load(self.sources, own) == own if self.listed else True
                return when(is_own, code.then(unrolled("element", self.size, one)))

            counted = rolled("rank", int32(0), ranks, in_range) if self.listed else in_range(0)
            return code.then(self._keys(space, at, first, exists), counted)

        whole, vectors, space = start, None, self.space
        if self.swept == (len(at) - 1,):
            is_aligned = both(*(space.misalignment(n) == 0 for n in self.nest.definition.operands))
            whole = let("whole", start + tirx.Select(is_aligned, (end - start) & -size, ZERO))
            vectors = rolled("first", start, whole, partial(batch, space, True), size)
        singly = rolled("first", whole, end, partial(batch, replace(space, lanes=1), False), size)
        return sequence(*let.statements, vectors, singly)

    def _keys(
        self, space: Space, at: Sequence[Expr], first: Expr, exists: Callable[[Expr], Expr]
    ) -> Statement:
        """Load all this thread's groups of the batch from `first` on, and then compute its keys."""
        nest, code, steps = self.nest, Builder(), self.size // space.lanes
        origin = Origin(code, first, self._sizes(self.swept) or [1])
        operands = nest.definition.operands
        # Those that are the same all along a line are loaded once.
        streams = [n for n in operands if not all(n.has_stride(axis, 0) for axis in self.swept)]
        sizes = {n.slot: space.size(n) * n.width for n in operands}
        gaps = {n.slot: sizes[n.slot] * (n in streams) for n in operands}
        held = {n.slot: nest.allocate("operand", n.dtype, steps * sizes[n.slot]) for n in operands}

        def move(place: Memory, group: Group, step: Expr) -> Statement:
            own = held[place.slot], step * gaps[place.slot]
            return group.move(place, *own, is_store=False, is_wide=space.lanes > 1)

        def at_step(code: Builder, step: Expr) -> tuple[Expr, ...]:
            along = origin.at(code, ((int32(step) << self.team_bits) + self.member) * space.lanes)
            own = dict(zip(self.swept, along, strict=False))
            return tuple(own.get(axis, each) for axis, each in enumerate(at))

        # Along one axis, an operand's address only needs a stride added.
        cursors, start = dict[int, tuple[Buffer, Expr]](), at_step(code, ZERO)
        code.add(*(move(n, Group(space, start), ZERO) for n in operands if n not in streams))
        for place in streams if len(self.swept) == 1 else ():
            stride = int64(place.strides[self.swept[0]] * place.itemsize * space.lanes)
            cursors[place.slot] = (
                (own := nest.allocate("cursor", "int64")),
                stride << self.team_bits,
            )
            code.add(store(own, in_global(nest.arrays[place.slot], place.index(start))))

        def loaded(step: Expr) -> Statement:
            code = Builder()
            cursor = (lambda place: generic(load(cursors[place.slot][0]))) if cursors else None
            group = Group(space, at_step(code, step), cursor=cursor)
            code.add(*(move(place, group, step) for place in streams))
            # Or the compiler would carry each register's old value round the loop.
            zeros = (
                store(held[n.slot], tirx.const(0, n.dtype), step * gaps[n.slot] + part)
                for n in streams
                for part in range(gaps[n.slot])
            )
            moves = (store(each, load(each) + stride) for each, stride in cursors.values())
            return sequence(when(exists(step), code.then(), sequence(*zeros)), *moves)

        def computed(element: Expr) -> Statement:
            step, lane = space.split(element, space.lanes)

            def read(name: str, _: Expr) -> Expr:
                place = nest.definition.memory[name]
                own = space.register(place, lane) * place.width + place.part
                return load(held[place.slot], step * gaps[place.slot] + own)

            def take(name: str, _: Expr, key: Expr) -> Statement | None:
                is_key = name == self.key
                return store(self.keys, key.astype(self.unsigned), element) if is_key else None

            return nest.element(read, take)

        return code.then(unrolled("step", steps, loaded), unrolled("element", self.size, computed))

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
