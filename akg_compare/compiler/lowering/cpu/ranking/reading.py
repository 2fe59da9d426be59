"""Computes the keys of a group of lines, a run at a time, and their ranks."""

from collections.abc import Sequence

from tvm import tirx

from akg_compare.compiler.lowering.cpu.ranking.state import WORD, Work
from akg_compare.compiler.lowering.cpu.vectors import CACHE_LINE, prefetch
from akg_compare.compiler.lowering.nest import Coordinates
from akg_compare.ir.plan.ranking import GROUP
from akg_compare.schedules.cpu import PREFETCH
from akg_compare.te.broadcasting import unravel
from akg_compare.te.inlined.memory import Memory
from akg_compare.te.tir.buffers import Buffer, load, store
from akg_compare.te.tir.expressions import ZERO, Expr, int64, product, smaller
from akg_compare.te.tir.statements import Statement

# The elements that are computed together along a line, and across lines.
_ALONG, _ACROSS = 16, 8


class Reader:
    """Reads the lines of one group. They are neighbours in memory, if there are several."""

    def __init__(self, work: Work, first: Expr) -> None:
        self._work, self._nest, definition = work, work.nest, work.nest.definition
        self._extents, self._outputs = definition.extents, [*definition.sinks]
        # The keys' sinks come first, then one for the rank of each.
        self._sinks = len(self._outputs) // 2
        ranks = product(self._extents[axis] for axis in work.axes.listed) * self._sinks
        batch, *at = unravel(first, [1, *(self._extents[axis] for axis in work.axes.kept)])
        self._first_rank = work.var("first_rank", batch * work.search.batch)
        self.ranks = work.var("ranks", smaller(work.search.batch, ranks - self._first_rank))
        own = {axis: work.var("at", n) for axis, n in zip(work.axes.kept, at, strict=True)}
        self._corner = tuple(own.get(axis, ZERO) for axis in range(len(self._extents)))
        self.keys = work.aligned("run", work.dtype, work.run + WORD)
        # Long rows are read as they lie, since their strides can crowd a few sets of the cache.
        self._is_tiled = work.axes.has_columns and not definition.short_axis
        self._tile = self._is_tiled and work.aligned("tile", work.dtype, work.run * GROUP)

    def key(self, column: Expr, index: Expr, to: Expr) -> None:
        """Compute one key of a line."""
        at = self._at(column, self._work.axes.reduced, index)
        self._work.add(self._keys(at, 0, 1, to.source, to.indices[0]))

    def rank(self, column: Expr, number: Expr) -> Expr:
        """Return one of a line's ranks."""
        work, (at, sink) = self._work, self._listed(column, number)
        given = {name: work.var("given") for name in self._outputs[self._sinks :]}

        def write(name: str, _: Expr, value: Expr) -> Statement | None:
            return store(given[name].source, value) if name in given else None

        work.add(self._nest.element(lambda name, _: self._nest.read(name, at), write))
        rank, *others = given.values()
        for each, other in enumerate(others, 1):
            rank = tirx.Select(sink == each, other, rank)
        return work.scatter.step("wanted", given=rank, length=work.scatter.step("length"))

    def answer(self, column: Expr, number: Expr, key: Expr) -> None:
        """Store the key of one of a line's ranks."""
        work, (at, sink) = self._work, self._listed(column, number)
        for each, name in enumerate(self._outputs[: self._sinks]):
            with work.when(sink == each):
                index = self._nest.definition.memory[name].index(at)
                work.set(load(self._nest.array(name), index), key)

    def start_run(self, column: Expr, columns: Expr, start: Expr, size: Expr) -> None:
        """Prepare to read a run of each of these lines."""
        if not self._is_tiled:
            return
        work, last = self._work, len(self._extents) - 1
        with work.each(size) as row:
            at = self._at(column, work.axes.reduced, start + row)
            for place in self._streams(last):
                # What comes next lies further down, or for short lines in the next groups.
                down = place.strides[work.axes.reduced[-1]] * int64(GROUP)
                ahead = tirx.Select(
                    work.length > work.run, down, int64(2 * GROUP * place.strides[-1])
                )
                for step in (*range(0, GROUP, CACHE_LINE // place.itemsize), GROUP - 1):
                    index = place.index(at) + ahead + step * place.strides[-1]
                    work.add(prefetch(self._nest.arrays[place.slot], index))
            self._stretch(at, last, columns, _ACROSS, self._tile, row * GROUP + column)

    def read_run(self, column: Expr, start: Expr, size: Expr) -> None:
        """Put a run of one line in `keys`."""
        work, (*outer, axis) = self._work, self._work.axes.reduced or (0,)
        if self._is_tiled:
            with work.each(size) as row:
                work.set(load(self.keys, row), load(self._tile, row * GROUP + column))
            return
        done = work.var("done")
        with work.during(done < size):
            at = [work.var("at", n) for n in self._at(column, work.axes.reduced, start + done)]
            left = self._extents[axis] - at[axis] if outer else size
            piece = work.var("piece", smaller(size - done, left))
            lanes = max(_ALONG, self._nest.definition.vector_bytes * 8 // work.bits)
            self._stretch(tuple(at), axis, piece, lanes, self.keys, done)
            work.bump(done, piece)

    def _stretch(
        self, at: Coordinates, axis: int, size: Expr, lanes: int, to: Buffer, first: Expr
    ) -> None:
        """Compute the keys along an axis. The last vector does some of them again."""
        work = self._work

        def some(step: Expr, lanes: int) -> Statement:
            moved = tuple(n + step if a == axis else n for a, n in enumerate(at))
            return self._keys(moved, axis, lanes, to, first + step)

        with work.when(size >= lanes), work.each(size, ZERO, lanes) as step:
            for place in () if self._is_tiled else self._streams(axis):
                spacing, ahead = place.strides[axis], work.choices[PREFETCH] // place.itemsize
                index = place.index(at) + step * spacing + (ahead if spacing > 0 else -ahead)
                for line in range(0, lanes * abs(spacing), CACHE_LINE // place.itemsize):
                    work.add(prefetch(self._nest.arrays[place.slot], index + line))
            work.add(some(work.var("step", smaller(step, size - lanes)), lanes))
        with work.otherwise(), work.each(size & (lanes - 1)) as step:
            work.add(some(step, 1))

    def _streams(self, axis: int) -> list[Memory]:
        arrays = (n for n in self._nest.definition.operands if not n.is_position)
        return [n for n in arrays if isinstance(n.strides[axis], int) and n.strides[axis]]

    def _keys(self, at: Coordinates, axis: int, lanes: int, to: Buffer, first: Expr) -> Statement:
        def read(name: str, lane: Expr) -> Expr:
            place = self._nest.definition.memory[name]
            # TVM makes a ramp of a difference, but not of a product with -1.
            if place.has_stride(axis, -1):
                return self._nest.fetch(place, place.index(at) - lane)
            return self._nest.fetch(place, place.index(at) + lane * place.strides[axis])

        def write(name: str, lane: Expr, value: Expr) -> Statement | None:
            return store(to, value, first + lane) if name == self._outputs[0] else None

        return self._nest.element(read, write, lanes)

    def _listed(self, column: Expr, number: Expr) -> tuple[Coordinates, Expr]:
        """Return where one of a line's ranks is, and which sink it belongs to."""
        index, sink = unravel(self._first_rank + number, [1, self._sinks])
        return self._at(column, self._work.axes.listed, index), sink

    def _at(self, column: Expr, axes: Sequence[int], index: Expr) -> Coordinates:
        own = dict(zip(axes, unravel(index, [self._extents[axis] for axis in axes]), strict=True))
        *rest, last = (own.get(axis, corner) for axis, corner in enumerate(self._corner))
        return (*rest, last + column if self._work.axes.has_columns else last)
