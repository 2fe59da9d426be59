"""Lowers a scheduled nest to `int32 kernel(int64 *frame, int64 task, int64 tasks)`."""

import itertools
from collections.abc import Sequence

from tvm import ir, tirx

from akg_compare.compiler.lowering import runs
from akg_compare.compiler.lowering.cpu import builtins, vectors
from akg_compare.compiler.lowering.cpu.counting import Bins, Ranks
from akg_compare.compiler.lowering.cpu.folding import Folded, in_parts
from akg_compare.compiler.lowering.cpu.ranking import task as ranking
from akg_compare.compiler.lowering.cpu.scanning import Scan
from akg_compare.compiler.lowering.cpu.selecting import Compaction
from akg_compare.compiler.lowering.cpu.sinks import PrunedPlace, Screen, TileSink, reducing
from akg_compare.compiler.lowering.cpu.staging import staged
from akg_compare.compiler.lowering.cpu.tile import Tile
from akg_compare.compiler.lowering.nest import Coordinates, Nest, moved
from akg_compare.ir.reductions import Form
from akg_compare.schedules.cpu import FISSION, SHARED_RESULT_ELEMENTS, STAGE, WIDE_LANES
from akg_compare.te.broadcasting import unravel
from akg_compare.te.inlined.reducers import Reducer
from akg_compare.te.tir.buffers import flat, load, pointer_type, store
from akg_compare.te.tir.expressions import Expr, int64, product
from akg_compare.te.tir.statements import Statement, repeat, sequence, when


def lower(nest: Nest, is_inlined: bool) -> tirx.PrimFunc:
    """Return the kernel as explicit loops."""
    nest.definition = nest.definition.with_joined_channels()
    tile, nest.atomic = Tile(nest), builtins.atomic
    added: Sequence[Expr] = ()
    if nest.definition.form is Form.RANKED:
        work, added = ranking.task(tile)
    elif nest.definition.form is Form.SCAN:
        work = Scan(tile).task()
    elif nest.definition.form is Form.RUNS:
        work = runs.tasks(nest, tile.among_tasks)
    else:
        work = (Compaction if nest.definition.form is Form.SELECTION else _Lowering)(tile).task()
    pointers, views = nest.pointers()
    parameters, unpack = [*pointers, *nest.definition.parameters, *added], []
    if not is_inlined:
        frame_pointer, frame = tirx.Var("frame", pointer_type("int64")), flat("arguments", "int64")
        unpack = [tirx.DeclBuffer(frame, data=frame_pointer)]
        for place, var in enumerate(parameters):
            number = load(frame, place)
            value = tirx.reinterpret(var.ty, number) if place < len(pointers) else number
            unpack.append(tirx.Bind(var, value))
        parameters = [frame_pointer]
    body = sequence(*unpack, *views, *map(tirx.AllocBuffer, nest.locals), work)
    kernel = tirx.PrimFunc([*parameters, tile.task, tile.tasks], body, ir.PrimType("int32"))
    # Only an element's own result may overwrite it, and that is stored after it is read.
    return kernel.with_attr("tirx.noalias", True)


class _Lowering:
    def __init__(self, tile: Tile) -> None:
        nest = tile.nest
        self.nest, self.tile = nest, tile
        self.staged = {
            name: staged(self.tile, name, depth)
            for depth, loop in enumerate(self.tile.inside)
            for name in str(loop.annotations.get(STAGE, "")).split()
        }
        self.sinks = {name: self._sink(name) for name in nest.definition.sinks}
        for before, name in itertools.pairwise(nest.definition.sinks):
            if getattr(nest.definition.sinks[before], "is_ceiling", False):
                self.sinks[name] = PrunedPlace(self.sinks[name], self.sinks[before], self.sweep)
        self.stream = vectors.stream_of(self.tile)

    def _sink(self, name: str) -> TileSink:
        tile, sink = self.tile, self.nest.definition.sinks[name]
        if isinstance(sink, Reducer):
            is_fold = sink.finish is not None
            return Folded(tile, name, sink) if is_fold else reducing(tile, name, sink, self.sweep)
        if sink and sink.form is Form.BINS:
            return Bins(tile, name, sink)
        # A routine writes a set or an ordered result, and its sink takes nothing.
        return (Ranks if sink and sink.form is Form.RANKS else TileSink)(tile, name)

    def task(self) -> Statement:
        """Return one task's share of the tiles."""
        folded = [sink for sink in self.sinks.values() if isinstance(sink, Folded)]
        setup, tiles = in_parts(self.tile, folded, self._one_tile) if folded else self._tiles()
        fills = [each.fill_once() for each in self.staged.values()]
        starts = [sink.start_task() for sink in self.sinks.values()]
        ends = [sink.end_task() for sink in self.sinks.values()]
        work = sequence(setup, *fills, *starts, tiles, *ends)
        for bins in (sink for sink in self.sinks.values() if isinstance(sink, Bins)):
            work = bins.unless_counted(work)
        return self.stream.around(work) if self.stream else work

    def _tiles(self) -> tuple[Statement | None, Statement]:
        definition, loops = self.nest.definition, self.tile.outside
        total = product(loop.extent for loop in loops)
        shares, unit, setup = total, int64(1), None
        if definition.kept_axes:
            # With enough of the result to go round, each task owns whole elements of it.
            owned = product(loop.extent for loop in loops if loop.axis in definition.kept_axes)
            results = product(definition.extents[axis] for axis in definition.kept_axes)
            is_enough = tirx.any(owned >= self.tile.tasks, results > SHARED_RESULT_ELEMENTS)
            setup = tirx.Bind(self.tile.is_owned, is_enough)
            shares = tirx.Select(self.tile.is_owned, owned, total)
            unit = tirx.truncdiv(total, shares)
        first, end = (each * unit for each in self.tile.share(shares))
        return setup, repeat("tile", end, self._one_tile, start=first)

    def _one_tile(self, index: Expr) -> Statement:
        loops, at = self.tile.outside, self.nest.origin
        for loop in loops:
            at = moved(at, loop, loop.var)
        counters = unravel(index, [loop.extent for loop in loops])
        bound = map(tirx.Bind, (loop.var for loop in loops), counters)
        return sequence(*bound, self.sweep(0, at, self.sinks))

    def sweep(self, depth: int, at: Coordinates, sinks: dict[str, TileSink]) -> Statement:
        """Return the loops of a tile from `depth` inwards, which feed these sinks."""
        tile = self.tile
        if depth < len(tile.middle):
            loop = tile.middle[depth]
            rows = self.nest.trips(loop, at)
            inner = repeat("row", rows, lambda n: self.sweep(depth + 1, moved(at, loop, n), sinks))
        else:
            inner = self._screened(at, sinks)
        opening = [sink for sink in sinks.values() if sink.depth == depth]
        fills = [each.fill(at) for each in self.staged.values() if each.depth == depth]
        opens, closes = [sink.open(at) for sink in opening], [sink.close(at) for sink in opening]
        statements = sequence(*fills, *opens, inner, *closes)
        settled = [sink.is_settled(at) for sink in opening]
        if len(opening) < len(sinks) or any(each is None for each in settled):
            return statements
        definition = self.nest.definition
        # A later tile may hold an earlier element, unless the tiles come in the index's order.
        axes = [loop.axis or 0 for loop in tile.outside]
        bounds = [each.bound for each in definition.reducers.values() if each.bound]
        may_return = bounds and not (axes == sorted(axes) and all(each.is_dense for each in bounds))
        skip = None if definition.kept_axes or may_return else tirx.Evaluate(tirx.break_loop())
        return when(tirx.Not(tirx.all(*settled)), statements, skip)

    def _screened(self, at: Coordinates, sinks: dict[str, TileSink]) -> Statement:
        """Return the innermost loop. A search tests a narrow mask before it computes any index."""
        tile, vector = self.tile, self._vector(at, sinks)
        (name, sink), *others = self.nest.definition.sinks.items()
        if sinks is self.sinks and WIDE_LANES in tile.inside[-1].annotations:
            return self._by_width(at)
        if others or not (isinstance(sink, Reducer) and sink.bound) or tile.lanes == 1:
            # A second sweep for one sink is rare, and not worth the code of vectors.
            return self._run(at, vector, is_scalar=sinks is not self.sinks)
        screen = Screen(tile, name, sink)
        look = self._vector(at, {name: screen}, blank=sink.bound.slot)
        # A test for each vector halves the speed in cache, and pays if each row has its own answer.
        is_by_row = self.nest.definition.kept_axes and sink.bound.has_stride(-1, 1)
        if tile.is_flattened or not is_by_row:
            return screen.before(at, self._run(at, look), self._run(at, vector))

        def until_found(
            first: Expr, lanes: int = 1, _stream: vectors.Stream | None = None
        ) -> Statement:
            if lanes == 1:
                return vector(first)
            taken = sequence(vector(first, lanes), tirx.Evaluate(tirx.break_loop()))
            return screen.before(at, look(first, lanes), taken)

        return self._run(at, until_found)

    def _by_width(self, at: Coordinates) -> Statement:
        """Return the innermost loop, in which some sinks take each vector in pieces."""

        def vector_for(counts: Sequence[int]) -> vectors.Vector:
            def vector(first: Expr, lanes: int = 1, _: vectors.Stream | None = None) -> Statement:
                starts = ((most, n) for most in counts for n in range(0, lanes, most))
                return sequence(*(pieces[most](first + n, min(lanes, most)) for most, n in starts))

            return vector

        counts = sorted({sink.lane_count for sink in self.sinks.values()})
        groups = ({n: s for n, s in self.sinks.items() if s.lane_count == most} for most in counts)
        pieces = {most: self._vector(at, own) for most, own in zip(counts, groups, strict=True)}
        loops = [[n] for n in counts] if FISSION in self.tile.inside[-1].annotations else [counts]
        return sequence(*(self._run(at, vector_for(each)) for each in loops))

    def _run(self, at: Coordinates, vector: vectors.Vector, is_scalar: bool = False) -> Statement:
        tile = self.tile
        if tile.inside[-1].kind == tirx.ForKind.UNROLLED:
            return repeat("lane", tile.length(at), vector, unroll=True)
        if tile.lanes == 1 or is_scalar:
            return repeat("lane", tile.length(at), vector)
        return vectors.run(tile, at, vector, self.stream)

    def _vector(
        self, at: Coordinates, sinks: dict[str, TileSink], blank: int | None = None
    ) -> vectors.Vector:
        """Return the body of the innermost loop. The position in the slot `blank` reads as 0."""
        tile, memory = self.tile, self.nest.definition.memory

        def read(name: str, step: Expr) -> Expr:
            if memory[name].slot == blank:
                return int64(0)
            if name in self.staged:
                return self.staged[name].read(at, step)
            return self.nest.fetch(memory[name], tile.index(memory[name], at, step))

        def vector(first: Expr, lanes: int = 1, stream: vectors.Stream | None = None) -> Statement:
            def write(name: str, lane: Expr, value: Expr) -> Statement | None:
                if stream and name == stream.name:
                    return store(stream.vector, value, lane)
                sink = sinks.get(name)
                return sink and sink.take(at, first + lane, value, lane if lanes > 1 else None)

            element = self.nest.element(lambda name, lane: read(name, first + lane), write, lanes)
            return sequence(element, stream.flush(at, first) if stream else None)

        return vector
