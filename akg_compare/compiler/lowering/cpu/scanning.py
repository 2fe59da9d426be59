"""Scans along any axis. A chain is the tiles that follow each other along that axis.

Tasks share whole chains if there are enough, or if the order shows in the result. Otherwise they
take tiles in turn: each posts its tile's total, merges those before it, and then scans the tile
from the cache. A total that is late is worked out again, so no task waits for another.
"""

import dataclasses
from collections.abc import Callable

from tvm import tirx

from akg_compare.compiler.lowering.accumulators import from_int64, to_int64
from akg_compare.compiler.lowering.cpu import builtins, vectors
from akg_compare.compiler.lowering.cpu.tile import Tile
from akg_compare.compiler.lowering.cpu.vectors import in_lanes
from akg_compare.compiler.lowering.nest import Coordinates, Nest, moved
from akg_compare.ir.plan.layout import dense_strides
from akg_compare.te.broadcasting import unravel
from akg_compare.te.inlined.definition import Scatter
from akg_compare.te.tir.buffers import Buffer, address, load, store, view
from akg_compare.te.tir.expressions import ZERO, Expr, int64, product, smaller
from akg_compare.te.tir.statements import Statement, repeat, sequence, when

# How often a task looks for an earlier tile's total before it works that out itself.
_LOOKS = 8192


class Scan:
    """`carry` holds the totals so far: one for each column of a tile, or one in every lane."""

    def __init__(self, tile: Tile) -> None:
        nest, definition = tile.nest, tile.nest.definition
        ((self.name, scatter),) = definition.sinks.items()
        assert isinstance(scatter, Scatter)
        self.tile, self.nest, self.scatter = tile, nest, scatter
        self.axis = definition.scanned_axis
        self.is_along = self.axis == len(definition.extents) - 1
        _store_densely(nest, self.name)
        self.stream = vectors.stream_of(tile)
        (self.start,) = scatter.words("start")
        dtype, width = str(self.start.ty.dtype), tile.lanes if self.is_along else tile.capacity
        self.carry, self.own = (nest.allocate(name, dtype, width) for name in ("carry", "own"))
        self.words, self.moved = (nest.allocate(name, dtype, tile.lanes) for name in ("new", "old"))

    def task(self) -> Statement:
        tile, nest = self.tile, self.nest
        loops = [loop for loop in tile.outside if loop.axis != self.axis]
        along = [loop for loop in tile.outside if loop.axis == self.axis]
        chains, links = (product(loop.extent for loop in each) for each in (loops, along))
        chain, link, end = (nest.allocate(name, "int64") for name in ("chain", "link", "end"))
        first, last = tile.share(chains)

        def corner(number: Expr) -> Coordinates:
            at = nest.origin
            for loop, steps in (*((n, n.var) for n in loops), *((n, number) for n in along)):
                at = moved(at, loop, steps)
            return at

        counters = unravel(load(chain), [loop.extent for loop in loops])
        bound = [*map(tirx.Bind, (loop.var for loop in loops), counters)]
        take = sequence(store(chain, load(chain) + 1), store(link, ZERO), store(end, links))
        setup, ready = None, self._clear(self.carry, corner(ZERO))
        if self.scatter.is_associative and along:
            # The next tile to be taken, and then for each a flag and its totals.
            where, length = nest.definition.parameters[-2:]
            posts, declared = view("posts", "int64", where)
            pitch = 1 + (
                1 if self.is_along else smaller(tile.capacity, nest.definition.extents[-1])
            )
            in_turn, turn = tirx.Var("in_turn", "bool"), nest.allocate("turn", "int64")
            merged, origin = nest.allocate("merged", "int64"), load(turn) - load(link)
            is_needed = tirx.all(tile.tasks > 1, chains * links * pitch < length)
            setup = sequence(declared, tirx.Bind(in_turn, is_needed), store(merged, ZERO))
            last = tirx.Select(in_turn, chains, last)
            one = sequence(
                store(turn, builtins.atomic("add", address(posts), int64(1))),
                store(chain, tirx.truncdiv(load(turn), links)),
                store(link, load(turn) - load(chain) * links),
                store(end, load(link) + 1),
            )
            take, known = when(in_turn, one, take), tirx.max(load(merged) - origin, ZERO)

            def gather(step: Expr) -> Statement:
                # Its own total comes first, since others need that. None needs a chain's last.
                other = tirx.Select(step == 0, load(link), known + step - 1)
                cell = 1 + (origin + other) * pitch
                return when(other + 1 < links, self._gather(posts, cell, corner(other), step == 0))

            gathered = repeat("step", load(link) - known + 1, gather)
            caught_up = when(known == 0, ready), gathered, store(merged, load(turn) + 1)
            ready = when(in_turn, sequence(*caught_up), ready)
        scans = repeat("link", load(end), lambda n: self._sweep(corner(n), True), load(link))
        turns = tirx.While(load(chain) < last, sequence(*bound, ready, scans, take))
        work = sequence(setup, store(chain, first - 1), take, turns)
        return self.stream.around(work) if self.stream else work

    def _gather(self, posts: Buffer, cell: Expr, at: Coordinates, is_own: Expr) -> Statement:
        """Post a tile's total if it is the task's own, and else merge that into `carry`."""
        looks, columns = self.nest.allocate("looks", "int64"), self.tile.length(at)
        is_missing = builtins.read(address(posts, cell), "int64") == 0
        look = tirx.While(tirx.all(load(looks) > 0, is_missing), store(looks, load(looks) - 1))
        halves = vectors.halving(self.tile.lanes, lambda n, other: self._add(self.own, n, other))
        total = self._clear(self.own, at), self._sweep(at, False), halves if self.is_along else None

        def post(column: Expr) -> Statement:
            return store(posts, to_int64(load(self.own, column)), cell + 1 + column)

        def fetch(column: Expr) -> Statement:
            return store(self.own, from_int64(load(posts, cell + 1 + column), self.start), column)

        def each(act: Callable[[Expr], Statement]) -> Statement:
            return act(ZERO) if self.is_along else repeat("column", columns, act)

        def merge(column: Expr) -> Statement:
            return self._add(self.carry, column, ZERO if self.is_along else column, self.own)

        posted = sequence(each(post), builtins.update("swap", posts, cell, int64(1)))
        fetched = when(tirx.Not(is_missing), each(fetch))
        return sequence(
            store(looks, tirx.Select(is_own, ZERO, int64(_LOOKS))),
            look,
            when(is_missing, sequence(*total)),
            when(is_own, posted, sequence(fetched, self._over_columns(at, merge))),
        )

    def _sweep(self, at: Coordinates, writes: bool) -> Statement:
        """Scan a tile from `carry` on, or else only merge its elements into `own`."""

        def row(at: Coordinates) -> Statement:
            def vector(
                first: Expr, lanes: int = 1, stream: vectors.Stream | None = None
            ) -> Statement:
                return self._vector(at, first, lanes, stream if writes else None, writes)

            if self.tile.lanes == 1:
                return repeat("lane", self.tile.length(at), vector)
            return vectors.run(self.tile, at, vector, self.stream)

        return self.nest.over(self.tile.middle, at, row)

    def _vector(
        self, at: Coordinates, first: Expr, lanes: int, stream: vectors.Stream | None, writes: bool
    ) -> Statement:
        tile, memory = self.tile, self.nest.definition.memory

        def read(name: str, lane: Expr) -> Expr:
            return self.nest.fetch(memory[name], tile.index(memory[name], at, first + lane))

        def enter(_: str, lane: Expr, value: Expr) -> Statement:
            index = (*moved(at, tile.run[-1], first + lane), ZERO)[self.axis]
            (word,) = self.scatter.words("word", value=value, is_first=tirx.EQ(index, ZERO))
            return store(self.words, word, lane)

        def add(totals: Buffer) -> Statement:
            shift = ZERO if self.is_along else first
            return in_lanes(lanes, lambda n: self._add(totals, shift + n, n, self.words))

        def put(lane: Expr) -> Statement:
            total = load(self.words, lane) if self.is_along else load(self.carry, first + lane)
            result = self.scatter.step("result", total=[total])
            if stream:
                return store(stream.vector, result, lane)
            index = tile.index(memory[self.name], at, first + lane)
            return store(self.nest.array(self.name), result, index)

        entered = self.nest.element(read, enter, lanes)
        if not writes:
            return sequence(entered, add(self.own))
        scanned = self._within(lanes) if self.is_along else add(self.carry)
        flushed = stream.flush(at, first) if stream else None
        return sequence(entered, scanned, in_lanes(lanes, put), flushed)

    def _within(self, lanes: int) -> Statement:
        """Replace a vector of `words` by their running totals, and carry the last one on."""
        words, carry = self.words, self.carry

        def in_order(lane: Expr) -> Statement:
            return sequence(self._add(carry, ZERO, lane, words), store(words, load(carry), lane))

        if lanes == 1 or not self.scatter.is_associative:
            # Only a line's end is not whole vectors, so no other lane of `carry` is read again.
            return repeat("lane", lanes, in_order, unroll=True)

        def shuffled(order: list[int]) -> Statement:
            both = [load(words, lanes=lanes), tirx.Broadcast(self.start, lanes)]
            return store(self.moved, tirx.Shuffle(both, order), lanes=lanes)

        def merged(into: Buffer, other: Buffer) -> Statement:
            return in_lanes(lanes, lambda n: self._add(into, n, n, other))

        steps: list[Statement] = []
        for half in (1 << level for level in range(lanes.bit_length() - 1)):
            # The upper half of each group takes the total of the lower.
            order = [n // half * half - 1 if n & half else lanes + n for n in range(lanes)]
            steps += shuffled(order), merged(words, self.moved)
        last = shuffled([lanes - 1] * lanes)
        return sequence(*steps, last, merged(words, carry), merged(carry, self.moved))

    def _add(self, into: Buffer, at: Expr, other: Expr, source: Buffer | None = None) -> Statement:
        word = load(into if source is None else source, other)
        return store(into, self.scatter.step("merged0", total=[load(into, at)], word=[word]), at)

    def _over_columns(self, at: Coordinates, act: Callable[[Expr], Statement]) -> Statement:
        if self.is_along:
            return in_lanes(self.tile.lanes, act)
        return repeat("column", self.tile.length(at), act)

    def _clear(self, totals: Buffer, at: Coordinates) -> Statement:
        return self._over_columns(at, lambda column: store(totals, self.start, column))


def _store_densely(nest: Nest, name: str) -> None:
    """Describe the result as the plain store in C order that it is. Its strides counted lines."""
    own = nest.definition
    strides = dense_strides(own.extents, range(len(own.extents)))
    memory = own.memory | {name: dataclasses.replace(own.memory[name], strides=strides)}
    # No element may be done twice, as at the end of a row that is only stored.
    nest.definition = own._replace(memory=memory, sinks={name: None}, may_be_in_place=True)
